"""The sampler's course: annealing, rounds of tuning that double in length, and sampling."""

from __future__ import annotations

import copy
import functools
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix import ModelError
from upix.api import SLP, Estimate, Kernel, Meter, Request, Traces, create_generator, on_accelerator
from upix_jumps.tempered.annealing import ISLAND_COUNT, run_annealing_stage
from upix_jumps.tempered.ensemble import Ensemble
from upix_jumps.tempered.family import NeedsReplay
from upix_jumps.tempered.history import History, Record
from upix_jumps.tempered.kernel import STEPS_PER_SWEEP
from upix_jumps.tempered.reference import MAX_CELL_COUNT
from upix_jumps.tempered.selection import Choice, choose_family, create_family
from upix_jumps.tempered.state import TemperedState
from upix_jumps.tempered.tuning import (
    build_ladders,
    choose_windows,
    estimate_truncated_mass,
    tune_ladders,
)
from upix_jumps.tempered.user_kernel import UNUSED_KERNEL_DOUBT, UserKernel, drop_reparameterization

_logger = logging.getLogger("upix.jumps")

# The nominal nanoseconds of one call.
_CALL_COST = 1.5e9
# Errors are trusted once each chain at β = 1 has made this many effective draws.
_MIN_SIZE_PER_CHAIN = 8
# The reference is refitted until it rests on this many effective draws.
_MAX_FIT_SIZE = 300
# An effective draw takes at least this many steps for each active column.
_MIN_STEPS_PER_COLUMN = 3
# Stored draws for each effective draw that the tolerance needs, and the most stored numbers.
_STORED_PER_EFFECTIVE, _MAX_STORED_ELEMENTS = 16, 2**24
# The least nominal nanoseconds of one call of a compiled loop.
_MIN_BATCH_COST = 6e7
# About how many stages it takes at least to raise β by a factor of e.
_STAGES_PER_E_FOLD = 3
_MAX_IMPOSSIBLE_STAGES, _VERIFIED_COUNT = 20, 2


@dataclass(frozen=True)
class TemperedChains:
    """A `TraceSampler`: non-reversible parallel tempering from a reference fitted to the posterior.

    Args:
        min_chain_count: About how many chains there are at least, over all ladders.
        min_sweep_count: The least number of sweeps of each chain.
        fits_reference: False keeps the reference at the prior, except for the counts.
        needs_evidence: Whether to go on until log Z meets the tolerance too.
        kernel: The user's kernel, as a further move at β = 1, if `supports_user_kernel`.
    """

    min_chain_count: int = 0
    min_sweep_count: int = 0
    fits_reference: bool = True
    needs_evidence: bool = True
    kernel: Kernel | None = None

    def sample(self, slp: SLP, state: Any, request: Request) -> tuple[TemperedState, Estimate]:
        rng = request.rng()
        if state is None:
            choice = choose_family(slp, rng)
            choice = drop_reparameterization(choice) if self.kernel else choice
            starts = _collect_starts(request.context or (), slp)
            is_precise = 0.25 / request.tolerance**2 > 4 * _MIN_SIZE_PER_CHAIN * ISLAND_COUNT
            # A ladder has about as many rungs as there are islands.
            per_island = max(1 + is_precise, self.min_chain_count // ISLAND_COUNT**2)
            state = TemperedState(choice, starts, ISLAND_COUNT * per_island)
        try:
            return _Call(self, slp, state, request.tolerance, request.meter(), rng).run()
        except NeedsReplay:
            state = TemperedState(Choice("replay"), {}, state.group_count)
            return _Call(self, slp, state, request.tolerance, request.meter(), rng).run()

    def get_traces(self, slp: SLP, state: TemperedState) -> Traces:
        assert state.population
        rng = create_generator(state.population.sweep_index, len(state.history.records))
        ensemble = _create_ensemble(slp, state, Meter(), rng)
        if state.history.records:
            values = state.history.drop_burn_in().convert(state.population.layout).stack_values()
        else:
            values, log_joint = ensemble.get_values()
            values = values[log_joint > -np.inf][None]
        rows = ensemble.kernel.round_values(np.nan_to_num(values.reshape(-1, values.shape[2])))
        return Traces(ensemble.family.group_traces(rows), len(values), len(rows))


def _collect_starts(context: Any, slp: SLP) -> dict[str, np.ndarray]:
    starts = {
        name: np.array([float(trace[name]) for trace, _ in context if name in trace])
        for name in slp.pinned
    }
    return {name: values for name, values in starts.items() if values.size}


def _estimate_stage_count(old_beta: float, beta: float) -> float:
    """Return the stages from `beta` to 1, if none raises log β by more than the last one did."""
    last_rate = 1 / math.log(beta / old_beta) if 0 < old_beta < beta else 0.0
    return -max(_STAGES_PER_E_FOLD, last_rate) * math.log(beta)


def _create_ensemble(slp: SLP, state: TemperedState, meter: Meter, rng: Any) -> Ensemble:
    factory = functools.partial(create_family, slp, state.choice, set(), meter, rng)
    return Ensemble(state.population, factory, state.choice.growth, state.starts, meter, rng)


class _Call:
    """One call of `TemperedChains.sample`, which updates its own copy of the state."""

    def __init__(
        self,
        sampler: TemperedChains,
        slp: SLP,
        state: TemperedState,
        tolerance: float,
        meter: Meter,
        rng: np.random.Generator,
    ) -> None:
        state = replace(state, kernel_states=copy.deepcopy(state.kernel_states))
        self._sampler, self._state, self._meter = sampler, state, meter
        self._tolerance, self._target_size = tolerance, 0.25 / tolerance**2
        #: The most posterior mass that may lie beyond the windows.
        self._max_tail_mass = tolerance / 2
        meter.restore_savings(state.savings)
        self._ensemble = _create_ensemble(slp, state, meter, rng)
        kernel = sampler.kernel if state.choice.kind == "slps" else None
        self._user_kernel = UserKernel(kernel, self._ensemble, state, meter) if kernel else None

    def run(self) -> tuple[TemperedState, Estimate]:
        ensemble, meter, estimate = self._ensemble, self._meter, None
        if not self._state.population:
            ensemble.start(self._state.choice.particle_count)
        elif len(ensemble.population.betas) == 1:
            # Staging new SLPs is not counted, so a stage is a call of its own.
            self._anneal()
        while not np.isfinite(ensemble.population.chains.log_weight).any():
            self._anneal()
        while len(ensemble.population.betas) > 1 and meter.cost < _CALL_COST and not estimate:
            if self._user_kernel:
                self._state = self._user_kernel.advance(self._state)
            self._record()
            if self._state.round.sweep_count >= self._state.round.next_check:
                estimate = self._check()
        estimate, cost = estimate or self._estimate(), self._state.cost + meter.cost
        if estimate.log_upper_bound is None and max(self._compute_shortfalls(estimate)) <= 1:
            self._verify_family()
        savings = meter.get_savings() if on_accelerator() else {}
        state = replace(self._state, population=ensemble.population, cost=cost, savings=savings)
        doubts = (UNUSED_KERNEL_DOUBT,) if self._sampler.kernel and not self._user_kernel else ()
        return state, replace(estimate, effort=cost, doubts=doubts)

    def _anneal(self) -> None:
        ensemble = self._ensemble
        first_index, old_beta = ensemble.population.sweep_index, ensemble.population.betas[0]
        run_annealing_stage(ensemble)
        self._state = state = replace(self._state, stage_count=self._state.stage_count + 1)
        beta = ensemble.population.betas[0]
        _logger.debug("annealed to β = %.3g, in %s", beta, ensemble.get_windows())
        if not beta and state.stage_count > _MAX_IMPOSSIBLE_STAGES:
            raise ModelError(
                "No run of the model was found with positive probability, by chains that started "
                "from the prior. If few runs meet its constraints, build them into the priors."
            )
        # Windows move at each stage, so only a model without them can keep a compiled loop.
        sweep_count = ensemble.population.sweep_index - first_index
        is_compiled = (
            0 < beta < 1
            and not ensemble.get_windows()
            and (
                ensemble.population.is_compiled
                or ensemble.is_worth_compiling(
                    self._meter.cost / sweep_count,
                    _estimate_stage_count(old_beta, beta) * sweep_count,
                    0.0,
                )
            )
        )
        ensemble.population = replace(ensemble.population, is_compiled=bool(is_compiled))
        if beta == 1:
            build_ladders(
                ensemble, state.group_count, self._max_tail_mass, self._sampler.fits_reference
            )

    def _record(self) -> None:
        """Run some strides, and after each record a random chain at β = 1 from each ladder."""
        ensemble, state, start_cost = self._ensemble, self._state, self._meter.cost
        history, current, count = state.history, state.round, ensemble.ladder_count
        results = ensemble.advance(history.stride, current.sweep_count < current.min_length)
        layout, betas = ensemble.population.layout, ensemble.population.betas
        copy_count = count // state.group_count
        for chains, statistics in results:
            rungs = ensemble.rng.choice(np.flatnonzero(betas == 1), count)
            draws = ensemble.get_values(chains.take(np.arange(count) * len(betas) + rungs))
            records = list(map(Record, *(np.split(x, copy_count) for x in draws)))
            sums = np.array([statistics.forward, statistics.backward])[..., betas[:-1] < 1]
            history = history.extend(layout, records, np.split(sums, copy_count, axis=1))
            current = current.add(history.stride, statistics)
        cost, sweep_count = self._meter.cost - start_cost, len(results) * history.stride
        size = max(self._target_size, self._get_warm_size())
        max_count = np.clip(
            _MAX_STORED_ELEMENTS / layout.width, 4 * size, _STORED_PER_EFFECTIVE * size
        )
        is_short = len(results) > 1 and cost < _MIN_BATCH_COST
        if is_short or len(history.records) * state.group_count >= max_count:
            history = history.thin(copy_count)
        self._state = replace(state, history=history, round=current, sweep_cost=cost / sweep_count)

    def _check(self) -> Estimate | None:
        """Return the estimate if it meets the tolerance. Otherwise plan the further work."""
        self._state = replace(self._state, history=self._state.history.drop_trend())
        state, ensemble, estimate = self._state, self._ensemble, self._estimate()
        _logger.debug("%s: %s", ensemble, estimate)
        sweep_count, is_trusted = state.round.sweep_count, estimate.log_upper_bound is None
        growth, is_first = max(*self._compute_shortfalls(estimate), 1.0), not state.round.index
        if is_first:
            self._verify_family()
        if is_trusted and growth == 1:
            return estimate
        next_check = math.ceil(sweep_count * np.clip(growth, 1.1, 1.5))
        # Among many checks, one shows a trend by chance. That must delay the end, but not cause a
        # refit or a compilation, so the work is planned from the round's largest ESS.
        size = max(estimate.effective_size, state.round.max_size)
        estimate = replace(estimate, effective_size=size)
        growth = max(*self._compute_shortfalls(estimate), 1.0)
        # One excursion inflates an early estimate, and wider windows would need compiling again.
        allowance = growth if ensemble.population.is_compiled else 1.0
        is_truncated = estimate.diagnostics["unexplored"] > self._max_tail_mass * allowance
        # A refit discards the round's estimate of log Z, so most of the work must be still to come.
        is_rough = estimate.effective_size < _MAX_FIT_SIZE and growth > 2
        is_rough |= state.round.has_risen(state.history.estimate_log_evidence())
        is_due = sweep_count >= state.round.min_length
        will_compile = not is_first and self._is_worth_compiling(estimate, growth)
        if (
            is_first
            or is_truncated
            or ensemble.population.stale_keys
            or (is_rough and (is_due or will_compile))
        ):
            self._tune(estimate, is_truncated, will_compile)
        else:
            history = state.history.drop_burn_in() if is_trusted else state.history
            current = replace(state.round, next_check=next_check, max_size=size * is_trusted)
            self._state = replace(state, history=history, round=current)
        if will_compile:
            ensemble.population = replace(ensemble.population, is_compiled=True)
        is_tuned = is_trusted or state.round.index > 1
        if is_tuned and estimate.effective_size > self._get_warm_size() / 3:
            self._copy_ladders(
                growth * min(1.0, 2 * estimate.effective_size / self._get_warm_size()),
                math.inf if will_compile else (growth - 1) * sweep_count * state.sweep_cost,
            )
        return None

    def _is_worth_compiling(self, estimate: Estimate, growth: float) -> bool:
        """A run that is not over is expected to last at least half as long again."""
        if self._ensemble.population.is_compiled:
            return False
        history, count = self._state.history, self._ensemble.ladder_count
        sweep_count = len(history.records) * history.stride * self._state.group_count / count
        warm_growth = min(max(self._get_warm_size() / estimate.effective_size, 1.0), growth)
        counts = max(warm_growth - 1, 0.5) * sweep_count, (growth - warm_growth) * sweep_count
        return self._ensemble.is_worth_compiling(self._state.sweep_cost, *counts)

    def _verify_family(self) -> None:
        self._ensemble.validate_paths()
        values = self._state.history.records[-1].values[:_VERIFIED_COUNT]
        if not self._ensemble.family.verify(
            self._ensemble.kernel.round_values(np.nan_to_num(values))
        ):
            raise NeedsReplay

    def _tune(self, estimate: Estimate, is_truncated: bool, will_compile: bool) -> None:
        """Start a new round. A compiled loop keeps its shapes unless its windows cut off mass."""
        state, ensemble = self._state, self._ensemble
        betas, history = ensemble.population.betas, state.history
        size_shortfall, evidence_shortfall = self._compute_shortfalls(estimate)
        # Further rungs at β = 1 give draws more cheaply, but each has a burn-in of its own.
        factor = np.clip(size_shortfall / (evidence_shortfall + 1e-9), 0.5, 3)
        max_count = self._target_size / (_MIN_SIZE_PER_CHAIN * state.group_count)
        cold_count = min((betas == 1).sum() * factor, max_count, (betas < 1).sum() + 1)
        evidence = history.estimate_log_evidence()
        history = replace(history, records=history.records[len(history.records) // 4 :])
        draws = np.concatenate(
            [x.values for x in history.convert(ensemble.population.layout).records]
        )
        widths = [high - low + 1 for low, high in ensemble.get_windows().values()]
        if is_truncated and state.round.index > 2 and MAX_CELL_COUNT in widths:
            raise NeedsReplay
        is_compiled = ensemble.population.is_compiled
        windows = None
        if is_truncated or not is_compiled:
            windows = choose_windows(
                ensemble, draws, self._max_tail_mass / 2, is_compiled or will_compile
            )
        rejection_rates = state.round.rejections / state.round.sweep_count
        fits_reference = self._sampler.fits_reference
        tune_ladders(
            ensemble,
            draws,
            rejection_rates,
            evidence_shortfall > size_shortfall / 2,
            max(1, int(cold_count)),
            windows,
            fits_reference,
            state.round.has_risen(evidence),
        )
        history = replace(history, bridges=())
        if estimate.diagnostics["unexplored"] > self._tolerance:
            # Draws under windows that cut off this much mass are not the posterior's.
            history = History(stride=history.stride)
        self._state = replace(state, round=state.round.create_next(evidence), history=history)

    def _copy_ladders(self, growth: float, remaining_cost: float) -> None:
        """Multiply the ladders as far as each still runs long enough to be trusted."""
        ensemble, population = self._ensemble, self._ensemble.population
        row_count = len(population.chains.log_weight)
        copy_count = int(min(growth / 2, ensemble.get_max_row_count(remaining_cost) / row_count))
        is_first = ensemble.ladder_count == self._state.group_count
        if is_first and copy_count > 1 and self._state.choice.kind != "replay":
            ensemble.select_rows(np.tile(np.arange(row_count), copy_count), population.betas)

    def _get_warm_size(self) -> int:
        cold_count = int((self._ensemble.population.betas == 1).sum())
        return _MIN_SIZE_PER_CHAIN * self._state.group_count * cold_count

    def _compute_shortfalls(self, estimate: Estimate) -> tuple[float, float]:
        """Return the factors by which the variances of the draws and of log Z must fall."""
        target = max(self._target_size, self._get_warm_size())
        error = min(estimate.log_evidence_se, 100.0) * self._sampler.needs_evidence
        return target / estimate.effective_size, (error / (5 * self._tolerance)) ** 2

    def _estimate(self) -> Estimate:
        state, ensemble = self._state, self._ensemble
        history = state.history.drop_burn_in().convert(ensemble.population.layout)
        mixing, (log_evidence, error) = history.diagnose(), history.estimate_log_evidence()
        unexplored, size = 0.0, mixing.effective_size
        if history.records:
            draws = np.concatenate([x.values for x in history.records])
            unexplored = estimate_truncated_mass(ensemble, draws)
            # A state that no chain has reached adds no variance, so moves of each column bound it.
            cold_count = (ensemble.population.betas == 1).sum()
            step_count = len(draws) * cold_count * history.stride * STEPS_PER_SWEEP
            size = min(
                size, step_count / (_MIN_STEPS_PER_COLUMN * np.isfinite(draws).sum(1).mean())
            )
        is_trusted = (
            state.round.index > 0
            and not ensemble.population.stale_keys
            and not state.round.has_risen((log_evidence, error))
            and state.round.sweep_count >= state.round.min_length / 2
            and size >= self._get_warm_size()
            and unexplored <= self._max_tail_mass
            and ensemble.population.sweep_index >= self._sampler.min_sweep_count
        )
        diagnostics = {
            "method": "rjmcmc",
            "r_hat": mixing.r_hat,
            "round_trips": state.round.round_trip_count,
            "jump_rate": ensemble.compute_jump_rate(),
            "sweeps": ensemble.population.sweep_index,
            "unexplored": unexplored,
        }
        is_reported = self._sampler.needs_evidence or error <= 5 * self._tolerance
        return Estimate(
            log_evidence if is_reported and error < math.inf else None,
            error if is_reported else 0.0,
            float(size),
            0.0,
            None if is_trusted else math.inf,
            diagnostics,
        )
