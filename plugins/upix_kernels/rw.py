"""Random-walk Metropolis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.api import Backend, Info, Particles, Target
from upix_kernels.metropolis import metropolis
from upix_kernels.mh import StagedProposal, propose_site, stage_proposal
from upix_kernels.sites import get_block_names
from upix_kernels.tuning import PreconditionedKernel, Tuning
from upix_numerics import adapt_log_step


@dataclass(frozen=True)
class RW(PreconditionedKernel):
    """Gaussian steps with the target's covariance and an adaptive step size.

    The step size has log-normal jitter, to suit both narrow and wide regions. With `single`, each
    chain moves one random element.

    With `proposal`, a function from a site's value to a distribution for its next value, nothing is
    adapted. It need not be symmetric, and may be discrete.
    """

    proposal: Callable[[Any], Any] | None = None
    single: bool = False

    def __post_init__(self) -> None:
        if not (self.proposal is None or callable(self.proposal)):
            raise TypeError(
                f"RW takes a function such as lambda x: dist.Normal(x, 0.1), not {self.proposal!r}."
            )

    @property
    def groupwise(self) -> bool:
        return self.proposal is None

    @property
    def continuous_only(self) -> bool:
        return self.proposal is None

    def init(self, target: Target, particles: Particles) -> Any:
        if not self.proposal:
            return super().init(target, particles)
        self._stage_proposal(target)
        return None

    def tune(self, target: Target, state: Any, positions: np.ndarray) -> Any:
        return None if self.proposal else super().tune(target, state, positions)

    def _stage_proposal(self, target: Target) -> StagedProposal:
        assert self.proposal
        return stage_proposal(
            _propose_each_site, self.proposal, target.slp, get_block_names(target)
        )

    def get_initial_step(self, dimension: int) -> Any:
        return np.ones(dimension) if self.single else 2.0 / np.sqrt(dimension)

    def step(
        self, target: Target, particles: Particles, state: Tuning, backend: Backend, learning: Any
    ) -> tuple[Particles, Tuning, Info]:
        if self.proposal:
            particles, info = self._stage_proposal(target).move(
                target, particles, backend, self.single
            )
            return particles, state, info
        xp, current = backend.xp, target.read(particles.position)
        chain_count, dimension = current.shape
        jitter = xp.exp((1.0 if self.single else 0.5) * backend.normal(chain_count, 1))
        if self.single:
            is_selected = xp.floor(dimension * backend.uniform(chain_count, 1)) == xp.arange(
                dimension
            )
            jump = (
                is_selected
                * (jitter * backend.normal(chain_count, 1))
                * (state.preconditioner.sd * xp.exp(state.log_step))
            )
        else:
            jump = state.preconditioner.unwhiten(backend.normal(chain_count, dimension)) * (
                jitter * xp.exp(state.log_step)
            )
        proposed = target.evaluate(target.write(particles.position, current + jump))
        particles, info = metropolis(target, particles, proposed, backend)
        if self.single:
            acceptance_error = (info.accepted - 0.4) @ is_selected / (is_selected.sum(axis=0) + 2)
        else:
            acceptance_error = info.accepted.mean() - (0.25 + 0.15 / dimension)
        log_step = adapt_log_step(state.log_step, acceptance_error, 2 * learning, 5.0)
        return particles, state._replace(log_step=log_step), info


def _propose_each_site(proposal: Callable[[Any], Any], names: tuple[str, ...], values: Any) -> None:
    for name in names:
        propose_site(name, proposal(values[name]), values[name])
