"""A proposal for a posterior with exchangeable components, fitted to one labelling of them.

A mixture that is truncated to the sorted positions, and then randomly permuted, covers all k!
labellings at the cost of one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from upix.api import SLP
from upix_importance.search.symmetry import Symmetry
from upix_numerics import StudentMixture

# The sorted share of a mixture is estimated from this many draws for each one that is evaluated,
# so that it adds little to the variance of their mean weight.
_OVERSAMPLING = 32


@dataclass(frozen=True)
class SymmetrizedMixture:
    """`mixture` truncated to the sorted positions, with their components then shuffled."""

    mixture: StudentMixture
    symmetry: Symmetry
    #: The log of the number of labellings times the mass that `mixture` has at sorted positions.
    log_normalizer: float = 0.0

    def sample(
        self, slp: SLP, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, SymmetrizedMixture]:
        """Return up to `count` draws, and this proposal with an unbiased normalizer for them."""
        if not self.symmetry.sets:
            return self.mixture.sample(count, rng), self
        points = self.mixture.sample(_OVERSAMPLING * count, rng)
        rows = np.flatnonzero(is_sorted := self.symmetry.is_sorted(slp, points))
        log_normalizer = self.symmetry.compute_log_order(slp) + np.log(is_sorted.mean())
        positions = self.symmetry.shuffle(slp, points[rng.permutation(rows)[:count]], rng)
        return positions, replace(self, log_normalizer=float(log_normalizer))

    def log_density(self, slp: SLP, positions: np.ndarray) -> np.ndarray:
        return self.mixture.log_density(self.symmetry.fold(slp, positions)) - self.log_normalizer
