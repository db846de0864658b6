"""Ladders of chains together with all that their moves depend on, and how they are advanced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from upix.api import HostBackend, Meter, on_accelerator
from upix_jumps.tempered import compilation
from upix_jumps.tempered.family import PRIOR_DRAW_COUNT, Family, Traceable, validate_once
from upix_jumps.tempered.fitting import PRIOR_WEIGHT, Window, fit_field, fit_tables, get_field_draws
from upix_jumps.tempered.gradient_move import count_leapfrog_steps
from upix_jumps.tempered.growth import Growth
from upix_jumps.tempered.kernel import STEPS_PER_SWEEP, Chains, Density, Kernel, Statistics
from upix_jumps.tempered.layout import Field, Key, Layout
from upix_jumps.tempered.moves import Tables
from upix_jumps.tempered.reference import Reference

# In nominal nanoseconds, a step on the host: its fixed cost, and that of each column of each row.
_HOST_STEP_COST, _HOST_ELEMENT_COST = 2e5, 20.0
#: The rows at which a step on the host no longer costs mostly overhead.
MAX_HOST_ROWS = 1024
# Each extension of the layout lets chains get further, and there they may need another.
_MAX_EXTENSIONS = 8
_MAX_VALIDATED_COUNT = 3


@dataclass(frozen=True)
class VariantTuning:
    #: For each rung.
    log_step_sizes: np.ndarray
    try_count: float = 0.0
    #: Over the rungs, with more weight on those nearer the posterior.
    acceptance_rate: float = 0.1


@dataclass(frozen=True)
class Population:
    """The plain data of an `Ensemble`."""

    layout: Layout
    tables: Tables
    betas: np.ndarray
    chains: Chains
    tunings: Mapping[Key, VariantTuning] = field(default_factory=dict)
    sweep_index: int = 0
    is_compiled: bool = False
    #: Whether the moves include Hamiltonian trajectories, as long as the family allows them.
    uses_gradient: bool = False
    #: The fields that have met further priors since their reference was fitted.
    stale_keys: frozenset[Key] = frozenset()


class Ensemble:
    """A `Population` with the family that evaluates it. Its methods replace `population`.

    `starts` has starting values of discrete scalar sites.
    """

    def __init__(
        self,
        population: Population | None,
        create_family: Callable[[Layout], Family],
        growth: Growth,
        starts: Mapping[str, np.ndarray],
        meter: Meter,
        rng: np.random.Generator,
    ) -> None:
        self._create_family, self._growth, self._starts = create_family, growth, starts
        self._meter, self.rng = meter, rng
        self._traceable: Traceable | None = None
        if population:
            self.population = population
            self._set_layout(population.layout, population.tables.reference)

    def __repr__(self) -> str:
        betas, is_compiled = self.population.betas, self.population.is_compiled
        rungs = f"{(betas < 1).sum()} + {(betas == 1).sum()} rungs"
        return f"Ensemble({self.ladder_count} × {rungs}, {self.get_windows()}, {is_compiled=})"

    @property
    def ladder_count(self) -> int:
        return len(self.population.chains.log_weight) // len(self.population.betas)

    def start(self, row_count: int) -> None:
        """Draw `row_count` chains of one rung from a reference that is fitted to the prior."""
        self.family = self._create_family(Layout())
        self.family.evaluate(np.empty((row_count, 0)), np.ones(row_count, bool))
        chains = Chains(*(np.empty((row_count, 0)),) * 3, np.zeros(row_count, bool))
        empty = Reference(*np.empty((4, 0, 0)))
        self.population = Population(Layout(), Tables(empty, *[None] * 4), np.zeros(1), chains)
        self._add_missing_fields()
        while self.population.stale_keys:
            width = self.population.layout.width
            self.refit(np.full((1, width), np.nan), self.get_windows(), only_counts=True)
            self.redraw_rows(np.ones(row_count, bool))
        # Adjacent rows form islands, so the chains at a starting value do not compete with others.
        values, is_elsewhere = np.floor(self.get_values()[0]), np.zeros(row_count, bool)
        for name, starts in self._starts.items():
            if (column := self.population.layout.find_column((name,))) >= 0:
                is_elsewhere |= ~np.isin(values[:, column], starts)
        self.select_rows(np.argsort(is_elsewhere, kind="stable"), self.population.betas)

    def get_values(self, chains: Chains | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of `chains` or of all, NaN where inactive, and their log joints."""
        chains, reference = chains or self.population.chains, self.population.tables.reference
        values, logs = reference.decode(chains.quantiles, self.kernel.layout.column_fields)
        is_active = chains.is_active
        log_joint = chains.log_weight + np.where(is_active, logs, 0.0).sum(axis=1)
        return np.where(is_active, values, np.nan), log_joint

    def select_rows(self, rows: np.ndarray, betas: np.ndarray) -> None:
        """Keep the chains `rows`, as ladders with the rungs `betas`."""
        population = self.population
        nearest = np.abs(np.sqrt(betas)[:, None] - np.sqrt(population.betas)).argmin(axis=1)
        tunings = {
            key: replace(x, log_step_sizes=x.log_step_sizes[nearest])
            for key, x in population.tunings.items()
        }
        chains = population.chains.take(rows)
        self.population = replace(population, chains=chains, betas=betas, tunings=tunings)

    def redraw_rows(self, is_selected: np.ndarray) -> None:
        """Replace the selected chains by draws from the reference."""
        population = self.population
        fresh = self.rng.random(population.chains.quantiles.shape)
        quantiles = np.where(is_selected[:, None], fresh, population.chains.quantiles)
        self._install(population.layout, population.tables.reference, quantiles, None)
        self.population = replace(self.population, tables=population.tables)
        self._add_missing_fields()

    def replace_fields(self, fields: Sequence[Field]) -> None:
        """Use `fields` from the next refit on, instead of those with the same keys."""
        self.population = replace(self.population, layout=self.population.layout.add_fields(fields))

    def refit(self, draws: np.ndarray, windows: Mapping[str, Window], only_counts: bool) -> None:
        """Fit the reference and the tables to `draws`. The chains keep their values."""
        population, values = self.population, self.get_values()[0]
        old = population.layout
        rows = list(map(population.tables.reference.get_row, range(len(old.fields))))
        for index, x in enumerate(old.fields):
            if (window := self._get_window(x, windows)) or not only_counts:
                own = get_field_draws(old, draws, index)
                rows[index] = fit_field(x, own, len(draws), window, self.rng)
            elif x.key in population.stale_keys:
                rows[index] = fit_field(x, np.empty(0), 0, None, self.rng)
        self.population = replace(population, stale_keys=frozenset())
        # Draws beyond a window are still the posterior's, and keep their slots.
        capacities = self._compute_capacities(windows)
        is_used = ~np.isnan(draws).all(axis=0)
        for index, slot in zip(old.column_fields[is_used], old.column_slots[is_used], strict=True):
            if count := old.fields[index].count:
                capacities[count] = max(capacities[count], int(slot) + 1)
        layout = replace(old, capacities=capacities)
        values, draws = (
            layout.copy_columns(old, x, np.full((len(x), layout.width), np.nan))
            for x in (values, draws)
        )
        reference = Reference.stack(rows)
        quantiles = self.rng.random(values.shape)
        is_active = np.nonzero(~np.isnan(values))
        quantiles[is_active] = reference.encode(
            values[is_active], layout.column_fields[is_active[1]]
        )
        self._install(layout, reference, quantiles, draws)
        self._add_missing_fields()

    def weigh_reference_draws(self) -> np.ndarray:
        """Return the log weights of some fresh draws from the reference."""
        quantiles = self.rng.random((32, self.population.layout.width))
        reference, is_needed = self.population.tables.reference, np.ones(len(quantiles), bool)
        return self.kernel.weigh(self.family.evaluate, reference, quantiles, is_needed, np)[0]

    def validate_paths(self) -> None:
        """Validate the SLPs of a chain, and of a few impossible draws from the reference."""
        population, kernel = self.population, self.kernel
        quantiles = self.rng.random((PRIOR_DRAW_COUNT, population.layout.width))
        quantiles[0] = population.chains.quantiles[-1]
        values = population.tables.reference.decode(quantiles, kernel.layout.column_fields)[0]
        values = kernel.round_values(values)
        log_joint = self.family.evaluate(values, np.ones(len(values), bool), False)[0]
        for index in [0, *np.flatnonzero(log_joint == -np.inf)[:_MAX_VALIDATED_COUNT]]:
            if slp := self.family.find_slp(values[index]):
                validate_once(slp)

    def get_windows(self) -> dict[str, Window]:
        indexes, reference = self.population.layout.field_indexes, self.population.tables.reference
        known = (name for name in self._growth.counts if (name,) in indexes)
        return {name: Window.of(reference.get_row(indexes[name,])) for name in known}

    def advance(self, sweep_count: int, is_tuning: bool) -> list[tuple[Chains, Statistics]]:
        """Run `sweep_count` sweeps once, or several times if compiled. Return each time's result.

        With `is_tuning`, then adapt the step sizes.
        """
        population = self.population
        step_sizes = np.exp([x.log_step_sizes for x in self._get_tunings()]).T
        arguments = population.tables, population.betas, step_sizes
        chains = population.chains
        if population.is_compiled and (traceable := self.trace_family()):
            results = compilation.run_compiled_sweeps(
                self.kernel, traceable, arguments, chains, sweep_count, self.rng
            )
            sweep_cost = compilation.estimate_sweep_cost(traceable, chains)
        else:
            is_coldest = np.tile(population.betas == population.betas[-1], self.ladder_count)
            evaluate = functools.partial(self.family.evaluate, is_extendable=is_coldest)
            density, backend = Density(evaluate, self.family.differentiate), HostBackend(self.rng)
            results = [self.kernel.run_sweeps(density, *arguments, chains, sweep_count, backend)]
            sweep_cost = STEPS_PER_SWEEP * (
                _HOST_STEP_COST + _HOST_ELEMENT_COST * chains.quantiles.size
            )
        sweep_count *= len(results)
        self._meter.charge(sweep_count * sweep_cost)
        self.population = replace(
            population, chains=results[-1][0], sweep_index=population.sweep_index + sweep_count
        )
        if is_tuning:
            self._adapt(sum(np.array(statistics[:2]) for _, statistics in results))
        if self.family.missing_fields:
            self._add_missing_fields()
            results[-1] = self.population.chains, results[-1][1]
        return results

    def compute_jump_rate(self) -> float:
        """Return the acceptance rate of the moves that change a discrete column."""
        rates = np.array([tuning.acceptance_rate for tuning in self._get_tunings()])
        is_jump = np.array([not variant.has_step_size for variant in self.kernel.variants])
        weights = np.exp(self.population.tables.log_probs) * is_jump
        return float(weights @ rates / max(weights.sum(), 1e-300))

    def measure_walks(self) -> np.ndarray:
        """Return the log step size of the walk at β = 1, for each continuous column of a chain."""
        is_used = self.population.chains.is_active[-1] & ~self.population.layout.is_discrete
        steps = [
            np.full((variant.columns & is_used).sum(), tuning.log_step_sizes[-1])
            for variant, tuning in zip(self.kernel.variants, self._get_tunings(), strict=True)
            if variant.name == "walk"
        ]
        return np.concatenate([np.empty(0), *steps])

    def trace_family(self) -> Traceable | None:
        """Return the compiled form, with the mean costs of a step's evaluations."""
        if not self._traceable and (traceable := self.family.trace()):
            parts = self.kernel.variants, self._get_tunings(), self.population.tables.log_probs
            for variant, tuning, log_prob in zip(*parts, strict=True):
                if variant.name == "gradient":
                    step_count = count_leapfrog_steps(np.exp(tuning.log_step_sizes[-1]), np)
                    traceable = traceable.add_gradients(np.exp(log_prob) * step_count)
            self._traceable = traceable
        return self._traceable

    def get_max_row_count(self, remaining_cost: float) -> float:
        """Return the rows up to which a step costs mostly overhead.

        A compiled loop is compiled again for more rows, which `remaining_cost` must repay.
        """
        if not self.population.is_compiled:
            return MAX_HOST_ROWS
        traceable = self.trace_family() if on_accelerator() else None
        if not traceable or remaining_cost < compilation.estimate_compile_cost(
            self.kernel, traceable
        ):
            return 0.0
        return compilation.count_accelerator_rows(traceable, self.population.chains)

    def is_worth_compiling(
        self, sweep_cost: float, sweep_count: float, spread_count: float
    ) -> bool:
        """Return whether a compiled loop would repay its compilation.

        Args:
            sweep_cost: That of a sweep on the host now.
            sweep_count: The further sweeps that these very ladders need.
            spread_count: The sweeps that copies of the ladders could share, with little overhead.
        """
        chains, total_count = self.population.chains, sweep_count + spread_count
        if sweep_cost * total_count < compilation.MOVES_COST or not (
            traceable := self.trace_family()
        ):
            return False
        row_count, width = chains.quantiles.shape
        row_cost = _HOST_ELEMENT_COST * width + traceable.host_row_cost
        spread_cost = STEPS_PER_SWEEP * row_count * row_cost
        spread_cost += max(sweep_cost - spread_cost, 0.0) * row_count / MAX_HOST_ROWS
        saving = sweep_count * sweep_cost + spread_count * spread_cost
        saving -= total_count * compilation.estimate_sweep_cost(traceable, chains)
        return saving > compilation.estimate_compile_cost(self.kernel, traceable)

    def _set_layout(self, layout: Layout, reference: Reference) -> None:
        if getattr(self, "family", None) is None or self.family.layout is not layout:
            self.family = self._create_family(layout)
        self.family.set_reference(reference)
        uses_gradient = self.population.uses_gradient and self.family.is_differentiable
        self.kernel = Kernel(layout, reference.has_cells[layout.column_fields], uses_gradient)
        self._traceable = None

    def _install(
        self, layout: Layout, reference: Reference, quantiles: np.ndarray, draws: np.ndarray | None
    ) -> None:
        """Weigh the chains at `quantiles` under a new layout or reference."""
        self._set_layout(layout, reference)
        is_needed = np.ones(len(quantiles), bool)
        log_weight, is_active = self.kernel.weigh(
            self.family.evaluate, reference, quantiles, is_needed, np
        )
        if draws is None:
            draws = np.where(
                is_active, reference.decode(quantiles, layout.column_fields)[0], np.nan
            )
        chains = Chains(quantiles, log_weight, is_active, self.population.chains.is_returning)
        rates = np.array([x.acceptance_rate for x in self._get_tunings()])
        tables = fit_tables(self.kernel, reference, draws, rates, self.rng)
        self.population = replace(self.population, layout=layout, tables=tables, chains=chains)

    def _add_missing_fields(self) -> None:
        """Give columns to sites that were met for the first time. They start from the reference."""
        for _ in range(_MAX_EXTENSIONS):
            if not (missing := self.family.missing_fields):
                return
            old, old_reference = self.population.layout, self.population.tables.reference
            windows = self.get_windows() | {
                name: self._choose_first_window(missing[name,])
                for name in self._growth.counts
                if (name,) in missing.keys() - old.field_indexes.keys()
            }
            layout = replace(
                old, capacities={**self._compute_capacities(windows), **old.capacities}
            )
            layout = layout.add_fields(missing.values())
            stale_keys = self.population.stale_keys | (missing.keys() & old.field_indexes.keys())
            self.population = replace(self.population, stale_keys=stale_keys)
            rows = [
                fit_field(x, self._get_starts(x), 0, self._get_window(x, windows), self.rng)
                if x.key not in old.field_indexes
                else old_reference.get_row(old.field_indexes[x.key])
                for x in layout.fields
            ]
            quantiles = self.population.chains.quantiles
            fresh = self.rng.random((len(quantiles), layout.width))
            self._install(
                layout, Reference.stack(rows), layout.copy_columns(old, quantiles, fresh), None
            )

    def _choose_first_window(self, count: Field) -> Window:
        """Cover the prior, and above all the starting values."""
        starts = np.repeat(self._get_starts(count), len(count.prior_draws))
        return Window.around(count, np.concatenate([count.prior_draws, starts]), 0.0, 0)

    def _get_starts(self, field: Field) -> np.ndarray:
        """Return starting values of a field, as many as weigh the same as its prior."""
        starts = self._starts.get(str(field.key[0])) if len(field.key) == 1 else None
        return (
            np.empty(0)
            if starts is None
            else np.quantile(starts, np.linspace(0, 1, PRIOR_WEIGHT), method="nearest")
        )

    @staticmethod
    def _get_window(field: Field, windows: Mapping[str, Window]) -> Window | None:
        return windows.get(str(field.key[0])) if len(field.key) == 1 else None

    def _compute_capacities(self, windows: Mapping[str, Window]) -> dict[str, int]:
        rules = [*self._growth.arrays.values(), *self._growth.patterns.values()]
        return {
            name: max(1, window.high + max(x.offset for x in rules if x.site == name))
            for name, window in windows.items()
        }

    def _get_tunings(self) -> list[VariantTuning]:
        initial = VariantTuning(np.full(len(self.population.betas), -1.0))
        return [self.population.tunings.get(key, initial) for key in self.kernel.variant_keys]

    def _adapt(self, counts: Any) -> None:
        """Move each rung's step sizes toward the target rate, given accepted and tried `counts`."""
        betas, tunings = self.population.betas, dict(self.population.tunings)
        counts = counts.reshape(2, self.ladder_count, len(betas), -1).mean(axis=1)
        parts = self.kernel.variant_keys, self.kernel.variants, self._get_tunings()
        for key, variant, tuning, accepted, tried in zip(
            *parts, counts[0].T, counts[1, 0], strict=True
        ):
            if tried:
                rates, total = accepted / tried, min(tuning.try_count, 30) + tried
                log_steps = tuning.log_step_sizes + 1.5 * (rates - variant.target_rate)
                rate = np.average(rates, weights=betas + 1e-9)
                rate = tuning.acceptance_rate + tried / total * (rate - tuning.acceptance_rate)
                tunings[key] = VariantTuning(log_steps.clip(-30, 2), total, float(rate))
        self.population = replace(self.population, tunings=tunings)
