"""Product quadrature for posteriors that are skewed or have a hard boundary."""

import functools

import numpy as np
from scipy import special

from problems.answers import nodes


def integrate_box(log_density, bounds, node_count):
    """Return the log integral of exp(`log_density`) by a Gauss–Legendre product rule.

    `bounds` has (low, high) for each coordinate. `log_density` takes each coordinate with shape
    (batch, 1), which broadcasts against data, and returns a tuple of arrays of terms. Each is
    summed over its last axis.
    """
    axes, log_weights = zip(*(nodes(low, high, node_count) for low, high in bounds), strict=True)
    grid = np.reshape(np.meshgrid(*axes, indexing="ij"), (len(bounds), -1, 1))
    batches = np.array_split(grid, 1 + grid.shape[1] // 4000, axis=1)
    values = np.concatenate([sum(x.sum(-1) for x in log_density(*batch)) for batch in batches])
    return special.logsumexp(values + functools.reduce(np.add.outer, log_weights).ravel())
