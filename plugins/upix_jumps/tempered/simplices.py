"""A simplex whose length follows a count, held as the logs of positive numbers.

The model sees the numbers divided by their sum. That sum is an auxiliary variable, which for n
entries is Gamma(n × `_CONCENTRATION`, `_CONCENTRATION`). A birth then needs no rescaling.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import special

from upix.api import Array, get_namespace
from upix_jumps.tempered.layout import Layout

_CONCENTRATION = 2.0


def add_auxiliary(coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the columns for rows of log ratios to the last entry, with a sum drawn for each."""
    logs = special.log_softmax(np.pad(coordinates, ((0, 0), (0, 1))), axis=1)
    shape = _CONCENTRATION * logs.shape[1]
    return logs + np.log(rng.gamma(shape, 1 / _CONCENTRATION, (len(logs), 1)))


def compute_log_auxiliary(layout: Layout, values: Array, is_active: Array) -> Array:
    """Return the log density of the logs of the sums."""
    xp, total = get_namespace(values), 0.0
    for span, sizes, entries in _iterate_simplices(layout, values, is_active):
        # Where the sum overflows or underflows, its density is zero to that precision.
        scaled = xp.minimum(_CONCENTRATION * entries.sum(axis=1), 1e300)
        log_gammas = special.gammaln(_CONCENTRATION * np.arange(span.stop - span.start + 1))
        term = _CONCENTRATION * sizes * xp.log(scaled) - scaled - xp.asarray(log_gammas)[sizes]
        total += xp.where(sizes > 0, term, 0.0)
    return total


def complete_gradient(layout: Layout, values: Array, is_active: Array, gradient: Array) -> Array:
    """Add the derivatives in each simplex's last entry, and those of `compute_log_auxiliary`."""
    xp = get_namespace(values)
    for span, sizes, entries in _iterate_simplices(layout, values, is_active):
        terms = _CONCENTRATION * entries * (sizes / entries.sum(axis=1) - 1)[:, None]
        is_last = np.arange(1, span.stop - span.start + 1) == sizes[:, None]
        terms -= is_last * gradient[:, span].sum(axis=1, keepdims=True)
        gradient = gradient + xp.pad(terms, ((0, 0), (span.start, layout.width - span.stop)))
    return gradient


def _iterate_simplices(
    layout: Layout, values: Array, is_active: Array
) -> Iterator[tuple[slice, Array, Array]]:
    """Yield the columns of each simplex, its length in each row, and the numbers, padded by 0."""
    xp = get_namespace(values)
    for index, field in enumerate(layout.fields):
        if field.is_simplex:
            span = slice(*layout.starts[index : index + 2].tolist())
            own = is_active[:, span]
            yield span, own.sum(axis=1), xp.where(own, xp.exp(values[:, span]), 0.0)
