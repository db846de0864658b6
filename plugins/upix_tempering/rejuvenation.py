"""The move of an SMC stage: chains that run until they have decorrelated from their starts."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from upix.api import Array, Backend, Driver, Kernel, Particles, Target, fetch
from upix_kernels import ChainState, advance_chains
from upix_numerics import compute_decorrelation, compute_elite_replacement

# For the decision to compile: a run has about this many stages.
_EXPECTED_STAGE_COUNT = 20


@dataclass(frozen=True)
class Rejuvenation:
    """A kernel at one temperature of the driver's target."""

    driver: Driver
    kernel: Kernel
    beta: float

    def run(self, chains: ChainState, step_count: int, learning: float = 0.0) -> ChainState:
        """Return `chains` after `step_count` steps, with as many recorded as the buffer holds."""
        counts = step_count, min(step_count, chains.capacity)
        expected_count = step_count * _EXPECTED_STAGE_COUNT
        arguments = self.driver, self.kernel, chains, self.beta, *counts
        return advance_chains(*arguments, learning, expected_count)[0]

    def tune(self, chains: ChainState, positions: np.ndarray) -> ChainState:
        target = self.driver.target.at(self.beta)
        tuned = self.kernel.tune(target, fetch(chains.kernel_state), positions)
        return chains._replace(kernel_state=tuned)

    def decorrelate(self, chains: ChainState, max_steps: int) -> tuple[ChainState, int, bool]:
        """Adapt and move in growing rounds, until the chains have decorrelated or stop doing so.

        Returns the chains, the steps taken, and whether the limit left them far from decorrelated.
        """
        starts, step_count, previous = chains.particles, 0, 0.0
        max_steps = min(max_steps, 16 + 3 * starts.position.shape[1])
        while True:
            round_length = math.ceil(step_count / 2) or 4
            chains, step_count = self.run(chains, round_length, 1.0), step_count + round_length
            statistics = self.driver.call(_measure_mixing, starts, chains.particles)
            decorrelation, elite_replacement = np.asarray(statistics)
            has_stalled = decorrelation < 1.15 * previous
            if (decorrelation > 0.55 or has_stalled) and elite_replacement > 0.75:
                return chains, step_count, False
            if step_count >= max_steps:
                return chains, step_count, decorrelation < 0.3
            previous = decorrelation

    def run_twice(self, chains: ChainState, step_count: int) -> list[ChainState]:
        """Return the chains after each of two runs of `step_count` steps, with its own records."""
        first = self.run(chains._replace(record_count=0), step_count)
        return [first, self.run(first._replace(record_count=0), step_count)]


def _measure_mixing(_: Target, backend: Backend, starts: Particles, ends: Particles) -> Array:
    """Return the decorrelation of the positions, and the elite replacement of the likelihood."""
    xp, columns = backend.xp, compute_decorrelation(starts.position, ends.position)
    replacement = compute_elite_replacement(starts.log_likelihood, ends.log_likelihood)
    return xp.array([xp.minimum(columns.mean(), 2 * columns.min()), replacement])
