"""Fitting an ensemble's reference, windows and rungs to its posterior draws."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from upix_jumps.tempered import schedule
from upix_jumps.tempered.annealing import ISLAND_COUNT
from upix_jumps.tempered.ensemble import Ensemble
from upix_jumps.tempered.exploration import explore_unused_columns
from upix_jumps.tempered.fitting import Window, get_field_draws

_MAX_DECAY_RATIO = 0.9
# About the number of further SLPs that cost half as much to compile as starting again.
_MAX_RISE = 7
_MIN_GRADIENT_DIMENSION = 4


def build_ladders(
    ensemble: Ensemble, ladder_count: int, tail_mass: float, fits_reference: bool
) -> None:
    """Fit the reference to the annealed chains, and fill each ladder from one island."""
    draws = ensemble.get_values()[0]
    if fits_reference:
        ensemble.replace_fields(explore_unused_columns(ensemble))
    ensemble.refit(
        draws, choose_windows(ensemble, draws, tail_mass, False), only_counts=not fits_reference
    )
    offset = schedule.compute_offset(ensemble.weigh_reference_draws())
    pair_count = 2 + math.ceil(math.log1p(1 / offset))
    betas = schedule.space_rungs(np.arange(2.0), np.ones(1), offset, pair_count, 1)
    islands, size = np.arange(ladder_count)[:, None] % ISLAND_COUNT, len(draws) // ISLAND_COUNT
    rows = islands * size + ensemble.rng.integers(size, size=(ladder_count, len(betas)))
    ensemble.select_rows(rows.ravel(), betas)
    # Hot rungs that start from the posterior bias log Z up, and those from the reference bias it
    # down. With ladders of both kinds, what is left of either bias shows in their spread.
    ensemble.redraw_rows(((np.arange(ladder_count)[:, None] % 2 == 1) & (betas < 1)).ravel())


def tune_ladders(
    ensemble: Ensemble,
    draws: np.ndarray,
    rejection_rates: np.ndarray,
    needs_bridges: bool,
    cold_count: int,
    windows: Mapping[str, Window] | None,
    fits_reference: bool,
    explores: bool,
) -> None:
    """Refit the reference to `draws`, and space the rungs by their rates of rejected swaps.

    With None as `windows`, the windows and the number of rungs stay, as a compiled loop needs.
    """
    old = ensemble.population.betas
    if windows is not None:
        _choose_gradient(ensemble)
    if fits_reference and explores:
        ensemble.replace_fields(explore_unused_columns(ensemble))
    ensemble.refit(
        draws,
        ensemble.get_windows() if windows is None else windows,
        only_counts=not fits_reference,
    )
    lengths = schedule.measure_lengths(rejection_rates)
    pair_count = schedule.count_pairs(lengths[old[:-1] < 1].sum(), needs_bridges)
    if windows is None:
        pair_count = max(len(old) - cold_count, len(old) * pair_count // (pair_count + cold_count))
        cold_count = len(old) - pair_count
    offset = schedule.compute_offset(ensemble.weigh_reference_draws())
    betas = schedule.space_rungs(old, lengths, offset, pair_count, cold_count)
    # Each rung takes the chain of the nearest old one, so that few are far from equilibrium.
    hot = np.abs(np.log((betas[:pair_count, None] + offset) / (old + offset))).argmin(axis=1)
    sources = np.concatenate([hot, np.resize(np.flatnonzero(old == 1), cold_count)])
    rows = np.arange(ensemble.ladder_count)[:, None] * len(old) + sources
    ensemble.select_rows(rows.ravel(), betas)


def _choose_gradient(ensemble: Ensemble) -> None:
    """Add the gradient move if the columns are strongly correlated.

    A tuned step is about four times a column's conditional scale over its marginal one.
    """
    log_steps = ensemble.measure_walks()
    if len(log_steps) >= _MIN_GRADIENT_DIMENSION and log_steps.mean() < 0:
        ensemble.population = replace(ensemble.population, uses_gradient=True)


def choose_windows(
    ensemble: Ensemble, draws: np.ndarray, tail_mass: float, is_final: bool
) -> dict[str, Window]:
    """Return each count's window. A final one has room to rise, where the prior does."""
    layout, windows = ensemble.population.layout, ensemble.get_windows()
    for name in windows:
        index = layout.field_indexes[name,]
        if (values := get_field_draws(layout, draws, index)).size:
            field, margin = (
                layout.fields[index],
                math.ceil(max(2.0, (1 + is_final / 2) * values.std())),
            )
            low, high = Window.around(field, values, tail_mass, margin)
            may_rise = is_final and np.mean(field.prior_draws > high) > 0.1
            rise = may_rise * min(high, _MAX_RISE)
            windows[name] = Window.around(field, np.array([low, high + rise]), 0.0, 0)
    return windows


def estimate_truncated_mass(ensemble: Ensemble, draws: np.ndarray) -> float:
    """Return the mass beyond the windows, if it decays as it does over their outer quarters."""
    layout, reference, total = ensemble.population.layout, ensemble.population.tables.reference, 0.0
    for index in np.flatnonzero(reference.has_cells).tolist():
        window, bounds = Window.of(reference.get_row(index)), layout.fields[index].bounds
        assert bounds
        for end in [end for end, bound in zip(window, bounds, strict=True) if end != bound]:
            distances = np.abs(np.floor(get_field_draws(layout, draws, index)) - end)
            step = max(1, (window.high - window.low + 1) // 8)
            outer, inner = ((distances // step == block).sum() for block in (0, 1))
            ratio = min(outer / (inner + 1), _MAX_DECAY_RATIO) * (distances == 0).any()
            total += outer / len(draws) * ratio / (1 - ratio)
    return min(float(total), 1.0)
