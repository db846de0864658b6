"""Moves written as involutions (Cusumano-Towner et al. 2020)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.api import SLP, HostBackend, Info, Particles, Registry, Target, run_cache
from upix_jumps.involutive.routing import Run
from upix_jumps.involutive.staging import Proposal, Trace, stage_move
from upix_kernels import metropolis


@dataclass(frozen=True)
class Involution:
    """A move that draws `auxiliary(trace)`, then applies `function(trace, drawn)`.

    A trace is a dict of the model's latent sites, where one that the path fixes is an int.
    `auxiliary` is a UPIX program, and `drawn` has its sites. `function` returns the new trace and
    the draws that would lead back, and is its own inverse. Both may branch as a model may.

    It serves as a jump of `RJMCMC`, and as a kernel, which rejects steps that leave the SLP.
    """

    auxiliary: Callable[[Trace], Any]
    function: Callable[[Trace, Trace], tuple[Trace, Trace]]

    prefers_host = True

    def propose(
        self,
        slp: SLP,
        position: np.ndarray,
        run: Run,
        rng: np.random.Generator,
        checks_inverse: bool = True,
    ) -> Iterator[Proposal]:
        """Yield the proposals from `position`, in SLPs of `slp.registry`.

        A chain whose proposal leaves a support is in none. With `checks_inverse`, the function is
        applied a second time, and `ModelError` is raised unless that restores its arguments.
        """
        move = stage_move(self.auxiliary, self.function, slp)
        return move.propose(position, run, rng, checks_inverse)

    def init(self, target: Target, particles: Particles) -> tuple[()]:
        return ()

    def tune(self, target: Target, state: tuple[()], positions: np.ndarray) -> tuple[()]:
        return state

    def step(
        self, target: Target, particles: Particles, state: Any, backend: HostBackend, learning: Any
    ) -> tuple[Particles, Any, Info]:
        slp = _copy_registry(target.slp.registry).follow(target.slp.path)
        position = particles.position.copy()
        log_correction = np.full(len(position), -np.inf)
        for proposal in self.propose(slp, particles.position, target.run, backend.rng):
            if proposal.slp is slp:
                position[proposal.indexes] = proposal.position
                log_correction[proposal.indexes] = proposal.log_correction
        proposed = target.evaluate(position)
        particles, info = metropolis(target, particles, proposed, backend, log_correction)
        return particles, state, info


@run_cache(2)
def _copy_registry(registry: Registry) -> Registry:
    """Proposals find SLPs. In the run's own tree, its search would then depend on the executor."""
    return Registry(registry.model, *registry.options)
