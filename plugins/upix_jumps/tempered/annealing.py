"""Finding the posterior from the prior, by sequential Monte Carlo in independent islands.

This only supplies starting points and a first reference, so it need not be exact.
"""

from __future__ import annotations

import math

import numpy as np

from upix.api import HostBackend, normalised, resample_systematic
from upix_jumps.tempered.ensemble import Ensemble
from upix_jumps.tempered.fitting import Window, get_field_draws
from upix_jumps.tempered.kernel import STEPS_PER_SWEEP
from upix_numerics import solve_ess_increment

ISLAND_COUNT = 8
_TARGET_ESS, _MAX_SWEEPS_PER_STAGE = 0.4, 32


def run_annealing_stage(ensemble: Ensemble) -> None:
    """Raise β, resample each island, and move each active column about once."""
    population, rng = ensemble.population, ensemble.rng
    log_weights, beta = population.chains.log_weight, float(population.betas[0])
    if np.isfinite(log_weights).any():
        increment = solve_ess_increment(log_weights, _TARGET_ESS, 1 - beta, HostBackend(rng))
        rows = []
        for island in np.split(np.arange(len(log_weights)), ISLAND_COUNT):
            # An island with no possible trace starts again from the others.
            sources = (
                island if np.isfinite(log_weights[island]).any() else np.arange(len(log_weights))
            )
            weights = normalised(increment * log_weights[sources])
            rows.append(sources[resample_systematic(weights, len(island), rng)])
        beta = 1.0 if increment == 1 - beta else beta + float(increment)
        ensemble.select_rows(np.concatenate(rows), np.array([beta]))
    # The reference of each count follows the chains, so that few SLPs are in play at a time.
    layout, draws, windows = population.layout, ensemble.get_values()[0], ensemble.get_windows()
    for name, window in windows.items():
        index = layout.field_indexes[name,]
        values, margin = get_field_draws(layout, draws, index), 1 + window.high // 50
        if not beta:
            values, margin = np.array(window), window.high - window.low + 1
        if values.size:
            windows[name] = Window.around(layout.fields[index], values, 0.0, margin)
    ensemble.refit(draws, windows, only_counts=True)
    active_count = ensemble.population.chains.is_active.sum(axis=1).mean()
    sweep_count = min(1 + math.ceil(active_count / STEPS_PER_SWEEP), _MAX_SWEEPS_PER_STAGE)
    stop = ensemble.population.sweep_index + sweep_count
    while ensemble.population.sweep_index < stop:
        ensemble.advance(1, is_tuning=True)
