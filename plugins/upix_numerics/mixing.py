"""Rank-based mixing statistics of a population of short chains, which are robust to tails."""

from __future__ import annotations

import numpy as np

from upix.api import Array, get_namespace


def compute_decorrelation(before: Array, after: Array) -> Array:
    """Return 1 − the correlation of each column between two states of the same chains.

    The correlation is that of a bivariate normal with the observed rate of median crossings
    (Blomqvist 1950). A column that is nearly constant counts as decorrelated.
    """
    xp = get_namespace(after)
    median = xp.median(after, axis=0)
    was_above, is_above = before > median, after > median
    first, second = was_above.mean(axis=0, dtype=float), is_above.mean(axis=0, dtype=float)
    independent_rate = first * (1 - second) + second * (1 - first)
    rate = (was_above != is_above).mean(axis=0, dtype=float) / xp.maximum(independent_rate, 0.05)
    return 1 - xp.cos(np.pi / 2 * xp.where(independent_rate > 0.05, xp.minimum(rate, 1.0), 1.0))


def compute_elite_replacement(before: Array, after: Array) -> Array:
    """Return how often the 7% of chains with the highest values have left the top 20%.

    It is relative to the rate for independent values, so it runs from 0 to about 1. The next SMC
    stage keeps the likeliest chains. If they are stuck, others cannot join them either, and Z is
    underestimated however well the bulk mixes.
    """
    xp = get_namespace(after)
    high, highest = xp.quantile(before, xp.array([0.8, 0.93]), method="lower")
    is_elite, top_fraction = before >= highest, (after >= high).mean(dtype=float)
    rate = (is_elite & (after < high)).sum() / is_elite.sum()
    return xp.where(top_fraction < 0.9, rate / xp.maximum(1 - top_fraction, 0.1), 1.0)
