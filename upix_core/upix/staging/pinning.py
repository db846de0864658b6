"""Restricting the domain of a discrete site to the values that satisfy the decisions on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from upix.caching import run_cache
from upix.graph import Node, evaluate, variable
from upix.staging.distribution import StagedDistribution, build_latent_log_mass
from upix.staging.statements import Site

_WINDOW_SIZES = (2**11, 2**16, 2**21)


@dataclass(frozen=True)
class Candidates:
    """The values that a scalar discrete site can still take.

    An unbounded support is truncated to a window far wider than its prior. `log_probs` is known
    only where the site's distribution is fixed.
    """

    values: np.ndarray
    log_probs: np.ndarray | None
    #: A value of larger magnitude indicates further candidates outside the window.
    completeness_limit: float

    @staticmethod
    def of(site: Site) -> Candidates:
        low, high = site.bounds
        # One placeholder for all sites, so that those with equal priors share a cache entry.
        value = variable(("candidate",), (), site.value.dtype)
        return _enumerate_candidates(site.prior, value, float(low), float(high))

    @property
    def is_complete(self) -> bool:
        return (
            bool(self.values.size) and np.abs(self.values[[0, -1]]).max() <= self.completeness_limit
        )

    def outcomes(self, site: Site, condition: Node) -> np.ndarray:
        """Return `condition` evaluated at each candidate value of `site`."""
        (outcomes,) = evaluate([condition], {site.value: self.values})
        return np.broadcast_to(outcomes, self.values.shape).astype(np.int64)

    def where(self, is_selected: np.ndarray) -> Candidates:
        log_probs = None if self.log_probs is None else self.log_probs[is_selected]
        return Candidates(self.values[is_selected], log_probs, self.completeness_limit)


@run_cache(256)
def _enumerate_candidates(
    staged: StagedDistribution, value: Node, low: float, high: float
) -> Candidates:
    log_probs = None
    for width in _WINDOW_SIZES if staged.is_constant else _WINDOW_SIZES[1:2]:
        first = low if np.isfinite(low) else min(high - width + 1, -width // 2)
        values = np.arange(int(first), int(min(high, first + width - 1)) + 1)
        covers_support = high - low < width
        completeness_limit = (
            np.inf if covers_support else np.abs(values[[len(values) // 4, len(values) // 2]]).max()
        )
        if staged.is_constant:
            (log_probs,) = evaluate([build_latent_log_mass(staged, value)], {value: values})
            log_probs = np.broadcast_to(log_probs, values.shape)
            if (
                covers_support
                or not np.exp(log_probs[np.abs(values) <= completeness_limit]).sum() < 1 - 1e-9
            ):
                break
    candidates = Candidates(values, log_probs, float(completeness_limit))
    # NaN is kept, so that validation reports the invalid parameter on the path that has it.
    return candidates if log_probs is None else candidates.where(log_probs != -np.inf)
