"""What goes into a tempered run, and what comes out of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from upix.api import Estimate, Posterior, compute_log_mean, normalised
from upix_estimators import IMPOSSIBLE
from upix_tempering.population import Population

#: The segment of a stage that approaches a rare region, before the annealing path begins.
APPROACH = -1


@dataclass(frozen=True)
class TemperingConfig:
    """The size of a run, and how it chooses its temperatures and chain lengths."""

    island_count: int
    #: The chains on each island.
    chain_count: int
    #: Scales all chain lengths.
    chain_length_factor: float = 1.0
    #: The ESS that each rise in β leaves, as a fraction of the particles.
    target_ess: float = 0.5
    #: About the most steps at one temperature.
    max_steps: int = 120
    max_stages: float = math.inf
    #: Rising values of β to take in each segment, instead of adaptive ones.
    temperatures: tuple[float, ...] = ()
    resampling: str = "systematic"
    #: Whether only an upper bound on log Z is required.
    is_screening: bool = False
    #: Under this log Z the draws do not matter, so the last stage is as short as the others.
    negligible_log_evidence: float = -math.inf

    def scale(
        self, factor: float, dimension: int, island_count: int = 0, width_exponent: float = 0.6
    ) -> TemperingConfig:
        """Return a run of `factor` times the work, on `island_count` islands if that is given.

        The chains multiply by about `factor` ** `width_exponent`, at most 32-fold and to a
        population of 2²⁰ numbers. The rest goes to longer chains.
        """
        row_count = self.island_count * self.chain_count
        island_count = island_count or self.island_count
        widening = 2 ** min(round(width_exponent * math.log2(factor)), 5)
        max_row_count = 2 ** int(math.log2(max(2**20 / dimension, 4 * island_count)))
        chain_count = max(1, min(row_count * widening, max_row_count) // island_count)
        return replace(
            self,
            island_count=island_count,
            chain_count=chain_count,
            chain_length_factor=max(1.0, factor / widening),
        )


class Stage(NamedTuple):
    """One target, a `segment` of the annealing path at `beta`, and how its particles move."""

    segment: int
    beta: float
    kernel_state: Any
    step_count: int


class TemperingSchedule(NamedTuple):
    """What an adaptive run chose, for further runs to follow."""

    #: The prior draws for each chain.
    oversampling: int
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class TemperingResult:
    population: Population
    schedule: TemperingSchedule
    #: A heuristic upper bound on log Z, if the run stopped early because that was low enough.
    log_upper_bound: float | None
    #: What to report if `log_evidence` is minus infinity, which need not mean that Z is zero.
    zero_estimate: Estimate = IMPOSSIBLE

    @property
    def log_evidences(self) -> np.ndarray:
        return self.population.log_evidences

    @property
    def log_evidence(self) -> float:
        """The log of the islands' mean Z."""
        return compute_log_mean(self.log_evidences)

    @property
    def posterior(self) -> Posterior:
        """All particles that have weight, with each island a group weighted by its evidence."""
        log_weights = self.population.log_weights + self.log_evidences[:, None]
        rows = np.flatnonzero(log_weights > -np.inf)
        weights, groups = normalised(log_weights.ravel()[rows]), rows // log_weights.shape[1]
        return Posterior(self.population.particles.take(rows), weights, groups)
