"""Pilot runs on paths next to the posterior's, to learn the sites that its draws lack.

A jump proposes such a site from the reference. If that were the prior, paths that need several new
sites at once would hardly be found, and the reference would go on leaving them out. So chains are
forced onto those paths, where the sites' conditionals are sampled (Carlin and Chib 1995).
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from upix.api import HostBackend
from upix_jumps.tempered import moves
from upix_jumps.tempered.ensemble import Ensemble
from upix_jumps.tempered.kernel import STEPS_PER_SWEEP, Chains, Density
from upix_jumps.tempered.layout import Field

# A column is explored if less than this fraction of the chains use it.
_MAX_ACTIVE_FRACTION = 0.1
_STEPS_PER_COLUMN, _STEP_SIZE = 12, 0.3
_MIN_DRAW_COUNT, _PRIOR_FRACTION = 3, 0.25


def explore_unused_columns(ensemble: Ensemble) -> list[Field]:
    """Return fields whose `prior_draws` are mixed with draws from their conditionals."""
    population, kernel, rng = ensemble.population, ensemble.kernel, ensemble.rng
    names = [variant.name for variant in kernel.variants]
    if names[0] != "walk" or "flip" not in names:
        return []
    cold = np.flatnonzero(np.tile(population.betas == 1, ensemble.ladder_count))
    is_unused = population.chains.is_active[cold].mean(axis=0) < _MAX_ACTIVE_FRACTION
    is_unused &= np.array([not (x.count or x.is_explored) for x in kernel.layout.fields])[
        kernel.layout.column_fields
    ]
    is_unused &= ~kernel.has_cells
    if not is_unused.any():
        return []
    rows = rng.choice(cold, ensemble.family.pilot_count)
    chains = _force_jumps(ensemble, population.chains.take(rows), is_unused)

    log_probs = np.where(np.arange(len(names)) == 0, 0.0, -np.inf)
    rates = np.broadcast_to(1.0 * is_unused, population.tables.rates.shape)
    tables = population.tables._replace(rates=rates, log_probs=log_probs)
    step_count = _STEPS_PER_COLUMN * (chains.is_active & is_unused).sum(axis=1).mean()
    arguments = tables, np.ones(1), np.full((1, len(names)), _STEP_SIZE), chains
    sweep_count = math.ceil(step_count / STEPS_PER_SWEEP)
    chains, _ = kernel.run_sweeps(
        Density(ensemble.family.evaluate), *arguments, sweep_count, HostBackend(rng)
    )
    values, _ = tables.reference.decode(chains.quantiles, kernel.layout.column_fields)
    columns = np.flatnonzero(is_unused & (chains.is_active.sum(axis=0) >= _MIN_DRAW_COUNT))
    fields = [kernel.layout.fields[index] for index in kernel.layout.column_fields[columns]]
    return [
        _add_draws(field, values[chains.is_active[:, column], column], rng)
        for field, column in zip(fields, columns, strict=True)
    ]


def _force_jumps(ensemble: Ensemble, chains: Chains, is_unused: np.ndarray) -> Chains:
    """Try flips of each active discrete column, and keep those that activate unused columns."""
    kernel, tables, backend = ensemble.kernel, ensemble.population.tables, HostBackend(ensemble.rng)
    variant = [x.name for x in kernel.variants].index("flip")
    quantiles, log_weight, is_active, is_returning = chains
    for _ in range(math.ceil(2 * (is_active & kernel.has_cells).sum(axis=1).mean())):
        quantiles = np.where(is_active, quantiles, backend.uniform(*quantiles.shape))
        column, _ = moves.pick_index(tables.rates[variant] * is_active, backend)
        context = moves.Context(quantiles, is_active, variant, 0, None, kernel.layout, tables)
        proposed, _ = moves.flip_column(context, quantiles, column, backend)
        is_needed = np.ones(len(quantiles), bool)
        weight, active = kernel.weigh(
            ensemble.family.evaluate, tables.reference, proposed, is_needed, np
        )
        is_kept = np.isfinite(weight) & (
            (active & is_unused).sum(1) > (is_active & is_unused).sum(1)
        )
        # With `Any` arguments, the stub of `np.where` resolves to its one-argument overload.
        quantiles[is_kept] = proposed[is_kept]  # type: ignore[index]
        log_weight[is_kept] = weight[is_kept]
        is_active[is_kept] = active[is_kept]
    return Chains(quantiles, log_weight, is_active, is_returning)


def _add_draws(field: Field, draws: np.ndarray, rng: np.random.Generator) -> Field:
    """Replace most of the field's `prior_draws` by a Student-t distribution fitted to `draws`."""
    center, size = np.median(draws), len(field.prior_draws)
    fitted = center + 1.5 * np.median(np.abs(draws - center)) * rng.standard_t(3, size)
    return replace(
        field,
        is_explored=True,
        prior_draws=np.where(rng.random(size) < _PRIOR_FRACTION, field.prior_draws, fitted),
    )
