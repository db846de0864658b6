"""Importance samples that can grow without bound in bounded memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from upix.api import MAX_STORED, SLP, Draws, Evidence, Values, log_sum, normalised
from upix_numerics import estimate_pareto_k

#: The key under which a sample holds positions, unless its proposal draws the latents' values.
POSITION = "position"


@dataclass(frozen=True)
class WeightedSample:
    """Sums over all weights drawn, and those draws that carry weight.

    Draws of low weight are thinned without bias (rejection control, Liu, Chen and Wong 1998).
    """

    count: int = 0
    log_total: float = -math.inf
    log_squares: float = -math.inf
    #: The same two sums over the draws that were kept, before any thinning for memory.
    log_kept_total: float = -math.inf
    log_kept_squares: float = -math.inf
    batches: tuple[tuple[Values, np.ndarray], ...] = field(default=(), repr=False)
    #: Stored log weights above this are as they were drawn.
    log_thinning_threshold: float = -math.inf
    #: The least log weight that a stored draw may have, raised when `MAX_STORED` is exceeded.
    log_storage_threshold: float = -math.inf

    def extend(
        self,
        values: Values,
        log_weights: np.ndarray,
        rng: np.random.Generator,
        log_cap: float = math.inf,
    ) -> WeightedSample:
        """Return the sample with more draws. Weights above `log_cap` are stored exactly."""
        count = self.count + len(log_weights)
        rows = np.flatnonzero(log_weights > min(log_weights.max(), log_cap) - 50)
        if not rows.size:
            return replace(self, count=count)
        total, squares = _add_to_sums(log_weights[rows], self.log_total, self.log_squares)
        # A fifth of the typical weight costs a few percent of the ESS.
        threshold = min(squares - total, log_cap) - math.log(5)
        rows, log_weights = _thin(rows, log_weights[rows], threshold, rng)
        kept_sums = _add_to_sums(log_weights, self.log_kept_total, self.log_kept_squares)
        rows, log_weights = _thin(rows, log_weights, self.log_storage_threshold, rng)
        batches = (*self.batches, ({name: x[rows] for name, x in values.items()}, log_weights))
        thresholds = max(threshold, self.log_thinning_threshold), self.log_storage_threshold
        extended = WeightedSample(count, total, squares, *kept_sums, batches, *thresholds)
        return extended._limit_memory(rng, log_cap)

    def _limit_memory(self, rng: np.random.Generator, log_cap: float) -> WeightedSample:
        row_count = sum(len(weights) for _, weights in self.batches)
        row_size = 1 + sum(math.prod(x.shape[1:]) for x in self.batches[0][0].values())
        if row_count * row_size <= MAX_STORED or row_count <= 4096:
            return self
        threshold = float(log_sum(np.minimum(self.log_weights, log_cap))) - math.log(row_count / 2)
        batches = []
        for values, log_weights in self.batches:
            rows, log_weights = _thin(np.arange(len(log_weights)), log_weights, threshold, rng)
            batches.append(({name: x[rows] for name, x in values.items()}, log_weights))
        return replace(
            self,
            batches=tuple(batches),
            log_storage_threshold=threshold,
            log_thinning_threshold=max(threshold, self.log_thinning_threshold),
        )

    @property
    def log_weights(self) -> np.ndarray:
        """Those of the stored draws."""
        return np.concatenate([weights for _, weights in self.batches] or [np.empty(0)])

    @property
    def effective_size(self) -> float:
        if self.log_kept_total == -math.inf:
            return 0.0
        return math.exp(2 * self.log_kept_total - self.log_kept_squares)

    @property
    def efficiency(self) -> float:
        """The ESS per draw."""
        return self.effective_size / max(self.count, 1)

    @property
    def log_mean_weight(self) -> float:
        return self.log_total - math.log(self.count)

    def estimate_evidence(self) -> Evidence:
        """Return the mean weight; unreliable under an ESS of 100, or if a heavy tail dominates."""
        if self.log_total == -math.inf:
            return Evidence(-math.inf, 0.0, False)
        variance = math.exp(self.log_squares - 2 * self.log_total) - 1 / self.count
        k = estimate_pareto_k(log_weights := self.log_weights)
        is_dominated = k > 0.7 and math.exp(2 * log_weights.max() - self.log_kept_squares) > 0.05
        is_reliable = self.effective_size >= 100 and not is_dominated
        error = math.sqrt(max(variance, 0.0))
        return Evidence(self.log_mean_weight, error, is_reliable, {"pareto_k": k})

    def draws(self, log_cap: float = math.inf) -> Draws:
        """Return the stored draws, with their weights truncated at `log_cap`."""
        names = self.batches[0][0]
        values = {name: np.concatenate([x[name] for x, _ in self.batches]) for name in names}
        return Draws(values, normalised(np.minimum(self.log_weights, log_cap)))

    def get_positions(self, log_cap: float = math.inf) -> tuple[np.ndarray, np.ndarray]:
        """As `draws`, for a sample of positions. Returns them and their weights."""
        draws = self.draws(log_cap)
        return draws.values[POSITION], draws.weights

    def constrain(self, slp: SLP) -> Draws:
        """Return a sample of positions as draws of the latents of `slp`."""
        positions, weights = self.get_positions()
        return Draws(slp.space.constrain(positions), weights)


def _add_to_sums(
    log_weights: np.ndarray, log_total: float, log_squares: float
) -> tuple[float, float]:
    total = np.logaddexp(log_total, log_sum(log_weights))
    return float(total), float(np.logaddexp(log_squares, log_sum(2 * log_weights)))


def _thin(
    rows: np.ndarray, log_weights: np.ndarray, log_threshold: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Keep a row with probability min(1, weight / threshold), and raise its weight to that."""
    if log_threshold == -math.inf:
        return rows, log_weights
    kept = np.flatnonzero(rng.random(len(rows)) < np.exp(log_weights - log_threshold))
    return rows[kept], np.maximum(log_weights[kept], log_threshold)
