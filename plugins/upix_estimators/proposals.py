"""The importance sampler: proposals, and the one loop that draws from them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from upix.api import SLP, Meter, Values, draw_prior, validate_slp
from upix.graph import Program
from upix_estimators.weighted import POSITION, WeightedSample
from upix_numerics import StudentMixture


class Proposal(Protocol):
    """A distribution q over an SLP's latents."""

    def draw(
        self, slp: SLP, count: int, meter: Meter, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        """Return `count` draws, with log weights whose exponentials have the mean Z."""

    def get_batch_sizes(self, slp: SLP) -> tuple[int, int]:
        """Return the number of draws in a first batch, and the most in a later one."""


@dataclass(frozen=True)
class PriorProposal:
    """The prior, under which a weight is the likelihood. It draws the latents' values."""

    def draw(
        self, slp: SLP, count: int, meter: Meter, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        values = draw_prior(slp.latents, count, rng)
        meter.charge(20_000 * len(values) + count * 4 * (1 + _count_elements(slp)))
        (log_weights,) = meter.run(slp.densities.likelihood, *values.values())
        if not log_weights.max() < np.inf:
            is_invalid = ~(log_weights < np.inf)
            validate_slp(slp, {name: array[is_invalid] for name, array in values.items()})
            log_weights = np.where(is_invalid, -np.inf, log_weights)
        return values, log_weights

    def get_batch_sizes(self, slp: SLP) -> tuple[int, int]:
        return _choose_batch_sizes(slp.densities.likelihood, _count_elements(slp))


@dataclass(frozen=True)
class MixtureProposal:
    """A mixture over positions, whose discrete coordinates are rounded."""

    mixture: StudentMixture

    def draw(
        self, slp: SLP, count: int, meter: Meter, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        points, is_discrete = self.mixture.sample(count, rng), slp.space.is_discrete
        positions = np.where(is_discrete, np.round(points), points) if is_discrete.any() else points
        log_weights = np.add(*meter.run(slp.densities.joint, positions))
        rows = np.flatnonzero(log_weights > -np.inf)
        log_weights[rows] -= self.mixture.log_density(points[rows])
        meter.charge(count * self.mixture.cost_per_row)
        return {POSITION: positions}, log_weights

    def get_batch_sizes(self, slp: SLP) -> tuple[int, int]:
        return _choose_batch_sizes(slp.densities.joint, 4 * slp.space.dimension)


def draw_prior_positions(slp: SLP, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` draws from the prior, in unconstrained space."""
    return slp.space.unconstrain(draw_prior(slp.latents, count, rng))


def extend_sample(
    slp: SLP,
    proposal: Proposal,
    sample: WeightedSample,
    effort: float,
    meter: Meter,
    rng: np.random.Generator,
    log_cap: float = math.inf,
    max_count: float = math.inf,
) -> WeightedSample:
    """Return `sample` with draws from `proposal` that cost about `effort`, and one batch at least.

    Weights above `log_cap` are stored exactly. The sample grows to at most `max_count` draws.
    """
    first_size, max_size = proposal.get_batch_sizes(slp)
    start_cost, start_count = meter.cost, sample.count

    def is_running(sample: WeightedSample) -> bool:
        has_budget = sample.count == start_count or meter.cost - start_cost < effort
        return has_budget and sample.count < max_count

    def add_batch(sample: WeightedSample) -> WeightedSample:
        drawn_count, cost = sample.count - start_count, meter.cost - start_cost
        is_affordable = drawn_count and cost * (1 + max_size / drawn_count) < effort
        size = min(max_size if is_affordable else first_size, max_count - sample.count)
        values, log_weights = proposal.draw(slp, int(size), meter, rng)
        if not sample.count and isinstance(proposal, PriorProposal):
            validate_slp(slp, values)
        return sample.extend(values, log_weights, rng, log_cap)

    return meter.run_while(is_running, add_batch, sample, rng)


def _count_elements(slp: SLP) -> int:
    return sum(site.value.size for site in slp.latents)


def _choose_batch_sizes(program: Program, row_size: int) -> tuple[int, int]:
    """Return a size that costs about 30 ms, and the largest that stays in the cache."""
    max_size = 1 << int(np.clip(np.log2(2**18 / max(row_size, 1)), 8, 16))
    first_size = 1 << int(np.clip(np.log2(3e7 * 4096 / program.cost(4096, False)), 8, 12))
    return min(max_size, first_size), max_size
