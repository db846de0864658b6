"""Convergence diagnostics of chains that move between SLPs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from upix.api import SLP
from upix_jumps.involutive.history import History
from upix_mcmc import Diagnostics, diagnose_draws

# An SLP's indicator is monitored if its frequency is at least this far from 0 and 1.
_MIN_FREQUENCY = 0.05
_MAX_SCALAR_COUNT = 32


def diagnose_window(window: History, slps: Mapping[int, SLP]) -> Diagnostics:
    """Return the worst diagnostics over the structure, the shared scalars and the log density."""
    visited, inverse, counts = np.unique(window.slp_index, return_inverse=True, return_counts=True)
    is_monitored = np.abs(counts / inverse.size - 0.5) <= 0.5 - _MIN_FREQUENCY
    columns = [
        rank_structures(window, slps),
        *(inverse == index for index in np.flatnonzero(is_monitored)),
        *_read_shared_scalars(window.position, inverse, [slps[index] for index in visited]),
    ]
    draws = np.stack(columns, axis=-1, dtype=float)
    return diagnose_draws(draws, window.log_density, np.arange(len(columns)))


def rank_structures(window: History, slps: Mapping[int, SLP]) -> np.ndarray:
    """Return the rank of each draw's SLP among `slps`, by dimension and then by path."""
    order = sorted(slps, key=lambda index: (slps[index].space.dimension, slps[index].path))
    ranks = np.zeros(max(order) + 1, int)
    ranks[order] = np.arange(len(order))
    return ranks[window.slp_index]


def count_round_trips(values: np.ndarray) -> int:
    """Return the round trips of `values[chain, draw]` between its 10% and 90% quantiles."""
    low, high = np.quantile(values, [0.1, 0.9], method="nearest")
    if low == high:
        sides = np.where(values == low, -1, 1)
    else:
        sides = (values >= high).astype(int) - (values <= low)
    return sum(int(np.count_nonzero(np.diff(chain[chain != 0]))) // 2 for chain in sides)


def _read_shared_scalars(
    position: np.ndarray, slp_indexes: np.ndarray, slps: list[SLP]
) -> list[np.ndarray]:
    """Return the values of the sites that all `slps` pin, or have as one coordinate."""
    pinned = [slp.pinned for slp in slps]
    coordinates = [
        {name: x.start for name, x in slp.space.slices.items() if x.stop - x.start == 1}
        for slp in slps
    ]

    def gather_shared(tables: list[dict[str, int]]) -> list[np.ndarray]:
        names = [name for name in tables[0] if all(name in table for table in tables)]
        return [
            np.array([table[name] for table in tables])[slp_indexes]
            for name in names[:_MAX_SCALAR_COUNT]
        ]

    return gather_shared(pinned) + [
        np.take_along_axis(position, columns[..., None], axis=-1)[..., 0]
        for columns in gather_shared(coordinates)
    ]
