"""The reference distribution q: independent columns, each a histogram of bins of equal mass.

A chain holds each column as its quantile u under q, so q is uniform on the unit cube. A value is
then proposed from q by drawing u, and steps in u are small where q is concentrated. A discrete
column is a continuous one that is rounded down, whose bins do not straddle an integer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from upix.api import Array, get_namespace

BIN_COUNT = 128
#: The most values that a discrete column can have while each gets bins of its own.
MAX_CELL_COUNT = 96
_POINTS_PER_BIN = 16


class Reference(NamedTuple):
    """Tables of shape [field, bin]. The bins of one value of a discrete field form a *cell*."""

    left: Array
    width: Array
    #: The quantile at which the bin's cell starts, and its mass. Both are zero without cells.
    cell_start: Array
    cell_mass: Array

    @staticmethod
    def stack(rows: Sequence[Reference]) -> Reference:
        return Reference(*map(np.stack, zip(*rows, strict=True)))

    def get_row(self, index: int) -> Reference:
        return Reference(*(table[index] for table in self))

    @property
    def has_cells(self) -> Array:
        return self.cell_mass[..., 0] > 0

    @property
    def median(self) -> Array:
        return self.left[..., BIN_COUNT // 2]

    @property
    def spread(self) -> Array:
        """The interquartile range."""
        return self.left[..., 3 * BIN_COUNT // 4] - self.left[..., BIN_COUNT // 4]

    def decode(self, quantiles: Array, fields: Array) -> tuple[Array, Array]:
        """Return the values at `quantiles`, and log q. The two outer bins are Lomax tails."""
        xp = get_namespace(quantiles)
        scaled = quantiles * BIN_COUNT
        bins = scaled.astype(np.int32)
        left, width = (_look_up(table, fields, bins) for table in (self.left, self.width))
        depth = xp.minimum(scaled, BIN_COUNT - scaled)
        is_tail = (depth < 1) & ~self.has_cells[fields]
        stretch = 1 / xp.sqrt(depth)
        fraction = xp.where(is_tail, xp.where(bins == 0, 2 - stretch, stretch - 1), scaled - bins)
        slope = xp.where(is_tail, stretch / (2 * depth), 1.0) * width
        return left + width * fraction, -xp.log(BIN_COUNT * slope)

    def encode(self, values: Array, fields: Array) -> Array:
        """Return the quantiles of `values`. Those beyond the cells go to the nearest one."""
        xp = get_namespace(values)
        bins = (values[..., None] >= self.left[fields, 1:]).sum(axis=-1, dtype=np.int32)
        left, width = (_look_up(table, fields, bins) for table in (self.left, self.width))
        fraction, has_tails = (values - left) / width, ~self.has_cells[fields]
        scaled = bins + xp.clip(fraction, 1e-9, 1 - 1e-9)
        scaled = xp.where(has_tails & (bins == 0), (2 - fraction) ** -2, scaled)
        is_last = has_tails & (bins == BIN_COUNT - 1)
        scaled = xp.where(is_last, BIN_COUNT - (1 + fraction) ** -2, scaled)
        return xp.clip(scaled / BIN_COUNT, 2.0**-53, 1 - 2.0**-53)

    def get_cells(self, quantiles: Array, fields: Array) -> tuple[Array, Array]:
        """Return the start and the mass of the cells that hold `quantiles`."""
        bins = (quantiles * BIN_COUNT).astype(np.int32)
        return _look_up(self.cell_start, fields, bins), _look_up(self.cell_mass, fields, bins)


def _look_up(table: Array, fields: Array, bins: Array) -> Array:
    indexes = (fields * BIN_COUNT).astype(np.int32) + bins
    return get_namespace(bins).take(table.ravel(), indexes, mode="clip")


def fit_cells(lowest: int, masses: np.ndarray) -> Reference:
    """Return a row for the integers from `lowest`, each with a bin at least, near to `masses`."""
    spare_count = BIN_COUNT - len(masses)
    sizes = 1 + np.diff(np.round(np.cumsum(masses) / masses.sum() * spare_count), prepend=0)
    sizes = sizes.astype(int)
    cells = np.repeat(np.arange(len(sizes)), sizes)
    starts, width = (np.cumsum(sizes) - sizes)[cells], 1 / sizes[cells]
    left = lowest + cells + (np.arange(BIN_COUNT) - starts) * width
    return Reference(left, width, starts / BIN_COUNT, sizes[cells] / BIN_COUNT)


def fit_histogram(
    draws: np.ndarray,
    prior_draws: np.ndarray,
    prior_fraction: float,
    resolution: float,
    rng: np.random.Generator,
) -> Reference:
    """Return a row for a mixture of the prior and a kernel density estimate of `draws`.

    A draw's bandwidth is its distance to the draw that is `resolution` of all ranks away.
    """
    point_count = BIN_COUNT * _POINTS_PER_BIN
    prior_count = round(prior_fraction * point_count)
    parts = [
        _smooth(part, count, fraction, rng)
        for part, count, fraction in (
            (draws, point_count - prior_count, resolution),
            (prior_draws, prior_count, 0.02),
        )
        if count
    ]
    edges = np.sort(np.concatenate(parts))[::_POINTS_PER_BIN].copy()
    widths = np.maximum(np.diff(edges[1:]), 1e-12 * np.abs(edges[2:]) + 1e-100)
    # The tails have the scale of the last three bins on their side.
    widths = np.concatenate([[widths[:3].sum()], widths, [widths[-3:].sum()]])
    left = edges[1] + np.concatenate([[-widths[0], 0.0], np.cumsum(widths[1:-1])])
    return Reference(left, widths, *np.zeros((2, BIN_COUNT)))


def _smooth(draws: np.ndarray, count: int, resolution: float, rng: np.random.Generator) -> Array:
    ordered = np.sort(draws)
    ranks = ((np.arange(count) + 0.5) / count * len(ordered)).astype(int)
    distance = max(1, round(resolution * len(ordered)))
    below, above = (np.take(ordered, ranks + step, mode="clip") for step in (-distance, distance))
    return ordered[ranks] + (above - below) / 4 * rng.standard_cauchy(count).clip(-8, 8)
