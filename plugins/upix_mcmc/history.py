"""The chains' draws, thinned to fit in memory, and their convergence diagnostics."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from upix.api import Info, Particles
from upix_kernels import Chains
from upix_mcmc.diagnostics import diagnose_chains


@dataclass(frozen=True)
class History:
    """`trace` has chains on its first axis, and every `thin`-th of `steps` steps on its second."""

    trace: Particles
    thin: int = 1
    steps: int = 0
    #: Summed over all steps and chains.
    info: Info = Info(0.0, 0.0, 0.0)  # noqa: RUF009
    r_hat: float = math.inf
    effective_size: float = 1.0
    has_drift: bool = False

    @staticmethod
    def create(particles: Particles) -> History:
        """Return the history of chains before their first step, with `particles` as the draws."""
        return History(Particles(*(field[:, None] for field in particles)))

    @property
    def chain_count(self) -> int:
        return len(self.trace.position)

    def extend(self, chains: Chains, steps: int, max_draw_count: int) -> History:
        """Return this history after `steps` more steps, thinned to about `max_draw_count` draws."""
        thin = self.thin
        while (self.steps + steps) // thin > max(max_draw_count // self.chain_count, 16):
            thin *= 2
        # Thinned from the end, so that the last draw is a whole stride before the next.
        stride = thin // self.thin
        kept = np.s_[:, (self.trace.position.shape[1] - 1) % stride :: stride]
        trace, info_sums = chains.run(
            steps, thin, after=self.trace.take(kept) if self.steps else None
        )
        r_hat, ess, has_drift = diagnose_chains(chains.target.slp.space, trace)
        total_steps = self.steps + thin * math.ceil(steps / thin)
        if thin > 1 and self.steps and ess > trace.log_prior.size / 2:
            # Thinned draws that are independent underestimate the ESS, so it is extrapolated.
            ess = max(ess, self.effective_size * total_steps / self.steps)
        info = Info(*(a + float(b.sum()) for a, b in zip(self.info, info_sums, strict=True)))
        # R-hat and the ESS are undefined if a continuous coordinate has never moved.
        is_constant = (trace.position[:, 0] == trace.position[:, -1]).all(axis=0)
        if (is_constant & ~chains.target.slp.space.is_discrete).any():
            return History(trace, thin, total_steps, info)
        return History(trace, thin, total_steps, info, r_hat, ess, has_drift)

    def get_diagnostics(self) -> dict[str, float]:
        transition_count = max(self.chain_count * self.steps, 1)
        return {
            "chains": self.chain_count,
            "steps": self.steps,
            "r_hat": self.r_hat,
            "acceptance": self.info.accepted / transition_count,
            "divergences": round(self.info.diverged),
            "path_exits": self.info.exited / transition_count,
        }
