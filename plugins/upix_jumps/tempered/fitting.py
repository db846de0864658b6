"""Fitting the reference and the tables of the moves to draws.

Draws are rows of values before rounding, with NaN in the inactive columns.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from upix_jumps.tempered.kernel import Kernel
from upix_jumps.tempered.layout import Field, Layout
from upix_jumps.tempered.moves import Tables
from upix_jumps.tempered.reference import MAX_CELL_COUNT, Reference, fit_cells, fit_histogram

# The least share of the prior in the reference. Jumps to structures that the draws lack rely on it,
# so discrete fields and components get more.
_PRIOR_FRACTION, _STRUCTURE_PRIOR_FRACTION = 0.08, 0.2
#: The prior counts as this many draws.
PRIOR_WEIGHT = 8
# A discrete field with no more values than this keeps them all.
_SMALL_WINDOW_SIZE = 12
_PARTNER_COUNT, _ARCHIVE_SIZE = 32, 256


class Window(NamedTuple):
    """The least and greatest value that the reference allows a discrete field."""

    low: int
    high: int

    @staticmethod
    def of(row: Reference) -> Window:
        return Window(int(row.left[0]), math.floor(row.left[-1]))

    @staticmethod
    def around(field: Field, values: np.ndarray, tail_mass: float, margin: int) -> Window:
        """Return the window of `values`, less `tail_mass` on each side, plus `margin`."""
        assert field.bounds
        if field.bounds[1] - field.bounds[0] < _SMALL_WINDOW_SIZE:
            return Window(*map(int, field.bounds))
        low, high = np.quantile(np.floor(values), [tail_mass, 1 - tail_mass], method="nearest")
        low, high = max(low - margin, field.bounds[0]), min(high + margin, field.bounds[1])
        low = np.clip(
            np.median(values) - MAX_CELL_COUNT // 2, low, max(low, high + 1 - MAX_CELL_COUNT)
        )
        return Window(int(low), int(min(high, int(low) + MAX_CELL_COUNT - 1)))


def get_field_draws(layout: Layout, draws: np.ndarray, index: int) -> np.ndarray:
    own = draws[:, slice(*layout.starts[index : index + 2])]
    return own[~np.isnan(own)]


def fit_field(
    field: Field, draws: np.ndarray, row_count: int, window: Window | None, rng: np.random.Generator
) -> Reference:
    """Fit one field to the `draws` from `row_count` traces. A count has a `window`."""
    least = _STRUCTURE_PRIOR_FRACTION if field.count or field.bounds else _PRIOR_FRACTION
    fraction = max(least, PRIOR_WEIGHT / (PRIOR_WEIGHT + len(draws)))
    prior_draws = field.prior_draws
    if field.bounds and not window:
        values = np.concatenate([draws, prior_draws])
        if field.bounds[1] - field.bounds[0] < MAX_CELL_COUNT:
            window = Window(*map(int, field.bounds))
        elif np.ptp(values) < MAX_CELL_COUNT / 2:
            window = Window.around(field, values, 0.0, math.ceil(2 + values.std()))
        else:
            prior_draws = prior_draws + rng.random(len(prior_draws))
    if not window:
        resolution = 0.1 / max(1.0, len(draws) / max(row_count, 1))
        return fit_histogram(draws, prior_draws, fraction, resolution, rng)

    def compute_masses(values: np.ndarray) -> np.ndarray:
        edges = np.arange(window.low, window.high + 2) - 1e-9
        counts = np.histogram(values, edges)[0] + 1e-9
        return counts / counts.sum()

    masses = (1 - fraction) * compute_masses(draws) + fraction * compute_masses(prior_draws)
    return fit_cells(window.low, masses)


def fit_tables(
    kernel: Kernel,
    reference: Reference,
    draws: np.ndarray,
    acceptance_rates: np.ndarray,
    rng: np.random.Generator,
) -> Tables:
    """Return the tables for `kernel`, given each variant's acceptance rate so far."""
    layout, variants = kernel.layout, kernel.variants
    rates = np.array([x.columns for x in variants], float)
    subset = draws[rng.integers(len(draws), size=_ARCHIVE_SIZE)]
    is_used = ~np.isnan(subset)
    is_archived = np.any([x.columns for x in variants if x.name == "archive"], axis=0)
    archive = np.zeros(subset.shape)
    if is_archived.any():
        own = reference.encode(subset[:, is_archived], layout.column_fields[is_archived])
        archive[:, is_archived] = np.where(is_used[:, is_archived], own, rng.random(own.shape))

    # Variants of one name compete by acceptance rate, and so do all jumps.
    frequencies = np.array([x.frequency for x in variants], float)
    names = np.array([x.name for x in variants])
    is_tuned = np.array([x.has_step_size for x in variants])
    scores = np.where(is_tuned, 1.0, acceptance_rates + 1e-4)
    for name in set(names[~is_tuned]):
        shares = scores[names == name] ** 2
        frequencies[names == name] *= 0.95 * shares / shares.sum() + 0.05 / len(shares)
        scores[names == name] = scores[names == name].max()
    if not is_tuned.all():
        relative = np.sqrt(scores / scores[~is_tuned].max())
        frequencies *= np.where(is_tuned, 1.0, np.maximum(relative, 0.2))
    log_probs = np.log(frequencies / frequencies.sum())
    return Tables(reference, rates, _fit_partners(kernel, draws, rng), archive, log_probs)


def _fit_partners(kernel: Kernel, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw partners for each discrete column, by the fourth power of their correlation."""
    partners = np.repeat(np.arange(kernel.layout.width)[:, None], _PARTNER_COUNT, axis=1)
    swaps = [x.columns for x in kernel.variants if x.name == "swap"]
    if not swaps:
        return partners
    columns = np.flatnonzero(swaps[0] & ~np.isnan(draws).all(axis=0))
    if len(columns) < 2:
        return partners
    values = np.floor(draws[:: 1 + len(draws) // 2048, columns])
    centered = np.nan_to_num(values - np.nansum(values, 0) / (~np.isnan(values)).sum(0))
    centered /= np.linalg.norm(centered, axis=0) + 1e-12
    rates = (centered.T @ centered) ** 4 + 1e-6
    np.fill_diagonal(rates, 0.0)
    totals = np.cumsum(rates, axis=1)
    points = (np.arange(_PARTNER_COUNT) + rng.random()) / _PARTNER_COUNT
    partners[columns] = [columns[np.searchsorted(row, points * row[-1])] for row in totals]
    return partners
