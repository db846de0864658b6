"""Many independent scalar distributions, each with a piecewise linear log density on one grid."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# The least rate of decay of a tail, and the least magnitude of a slope that is divided by.
_MIN_TAIL_RATE, _MIN_SLOPE = 0.1, 1e-9


class DensityTable(NamedTuple):
    """Arrays have one row for each distribution, and one column for each cell.

    The outer cells are exponential tails. A cell's anchor is its left node, except for the first.
    """

    anchors: np.ndarray
    #: At each anchor.
    cdf: np.ndarray
    density: np.ndarray
    #: Of the log density in each cell.
    slope: np.ndarray

    @staticmethod
    def create(nodes: np.ndarray, log_densities: np.ndarray) -> DensityTable:
        """Interpolate unnormalized `log_densities`, whose columns are at the ascending `nodes`."""
        log_densities = np.fmax(log_densities - np.nanmax(log_densities, 1, keepdims=True), -600.0)
        density, inner = np.exp(log_densities), np.diff(log_densities) / np.diff(nodes)
        inner[np.abs(inner) < _MIN_SLOPE] = _MIN_SLOPE
        left = np.maximum(inner[:, :1], _MIN_TAIL_RATE)
        right = np.minimum(inner[:, -1:], -_MIN_TAIL_RATE)
        inner_masses = density[:, :-1] * np.expm1(inner * np.diff(nodes)) / inner
        cdf = np.hstack([density[:, :1] / left, inner_masses]).cumsum(axis=1)
        total, anchors = cdf[:, -1:] - density[:, -1:] / right, np.r_[0, : len(nodes)]
        cdf, density = (np.take(x / total, anchors, axis=1) for x in (cdf, density))
        return DensityTable(nodes[anchors], cdf, density, np.hstack([left, inner, right]))

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` rows of one draw from each distribution, and their joint log densities."""
        size, cell_count = self.cdf.shape
        values, log_density = np.empty((count, size)), np.zeros(count)
        # Blocks of distributions, whose part of the table stays in the cache.
        step = max(1, 2**14 // count)
        for start in range(0, size, step):
            cdf, density, slope = (x[start : start + step].ravel() for x in self[1:])
            first = np.arange(0, len(cdf), cell_count)
            uniform = rng.random((count, len(first)))
            # Bisection for the last cell whose anchor is below, in all distributions at once.
            index, width = np.tile(first, (count, 1)), cell_count
            while width > 1:
                index += width // 2 * (cdf.take(index + width // 2) <= uniform)
                width -= width // 2
            # In an exponential cell, the density is linear in the cdf.
            rate, anchor_density = slope.take(index), density.take(index)
            log_ratio = np.log1p(rate * (uniform - cdf.take(index)) / anchor_density)
            values[:, start : start + step] = self.anchors.take(index - first) + log_ratio / rate
            log_density += (np.log(anchor_density) + log_ratio).sum(axis=1)
        return values, log_density
