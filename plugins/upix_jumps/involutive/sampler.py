"""A `TraceSampler` whose chains move between SLPs by the user's involutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from upix.api import MAX_STORED, SLP, Estimate, Meter, Method, Request, Traces
from upix_jumps.involutive.diagnostics import count_round_trips, diagnose_window, rank_structures
from upix_jumps.involutive.evidence import (
    NEGLIGIBLE_FRACTION,
    Anchor,
    ClassEstimator,
    ClassEvidence,
    SLPClass,
    combine_evidences,
)
from upix_jumps.involutive.history import History
from upix_jumps.involutive.initialization import initialize_population
from upix_jumps.involutive.involution import Involution
from upix_jumps.involutive.population import Population, Sweeper
from upix_jumps.involutive.traces import create_traces, resample_classes
from upix_jumps.kernels import get_kernel
from upix_methods import Auto

# The work of one call, in a `Meter`'s units.
_CALL_COST = 5e8
# The limit on split R-hat is 1 + 5 × the tolerance, within these bounds. R-hat² is about 1 + 2 / n
# with n effective draws in each chain, so they stand for about ten draws and three.
_R_HAT_LIMITS = 1.1, 1.3
MIN_CHAIN_COUNT, _MAX_CHAIN_COUNT = 32, 1024
# Kernels are first tuned after this many sweeps, and adapt for as many after each tuning.
_ADAPTATION_LENGTH = 8
# The least number of sweeps before kernels are frozen, and before classes are weighted.
_MIN_SWEEP_COUNT = 64
_MIN_WINDOW_LENGTH = 16
# The run fails if the chains still disagree at this autocorrelation time, in sweeps.
_MAX_AUTOCORRELATION_TIME = 2048


@dataclass
class InvolutiveState:
    population: Population
    history: History
    #: The sweep after which each draw of `history` was recorded.
    recorded_sweeps: np.ndarray
    #: Whether some SLP of the initial prior runs got no chain.
    has_unstarted_slps: bool
    #: Draws count from after this sweep, and are recorded at multiples of `thinning`.
    burn_in: int = 0
    thinning: int = 1
    #: Kernels adapt until this sweep, and are tuned at `next_tuning`.
    adaptation_end: int = _ADAPTATION_LENGTH
    next_tuning: float = _ADAPTATION_LENGTH
    #: The sweep at which the draws are next diagnosed.
    target_sweep_count: int = _ADAPTATION_LENGTH
    effective_size: float = 1.0
    effort: float = 0.0
    #: From `Meter.get_savings`.
    savings: dict[int, float] = field(default_factory=dict)
    anchors: dict[int, Anchor] = field(default_factory=dict)
    #: The weight of each class of SLPs, by its label, if jumps do not connect them all.
    class_weights: dict[int, float] = field(default_factory=dict)

    @property
    def chain_labels(self) -> np.ndarray:
        return np.array(self.population.class_labels)[self.population.slp_indexes]

    def estimate_remaining_cost(self, min_window_length: int) -> float:
        """Return the cost of the sweeps that are planned, or that the window still lacks."""
        final_count = max(self.target_sweep_count, self.burn_in + min_window_length)
        return self.effort * (final_count / self.population.sweep_count - 1)

    def select_window(self) -> History | None:
        """Return the draws after the burn-in, or None if they are too few to diagnose."""
        is_kept = self.recorded_sweeps > self.burn_in
        return self.history.take(np.s_[:, is_kept]) if is_kept.sum() >= _MIN_WINDOW_LENGTH else None


@dataclass(frozen=True)
class InvolutiveChains:
    """Independent chains that alternate each SLP's kernel with involutive jumps (Green 1995).

    An SLP's weight is the fraction of draws in it. An SLP for which the request has no kernel gets
    the default kernel of "mcmc".

    Args:
        moves: The `Involution`s, of which each sweep tries a random one.
        chains: The number of chains. By default 32 to 1,024, depending on the tolerance.
        sweeps: The least number of sweeps of each chain after the burn-in.
        direct: The method that estimates Z of one SLP in each class that the jumps connect. That
            gives log Z, and the weights of the classes if there are several.
    """

    moves: Sequence[Involution]
    chains: int | None = None
    sweeps: int = 0
    direct: Method = field(default_factory=Auto)

    def sample(
        self, slp: SLP, state: InvolutiveState | None, request: Request
    ) -> tuple[InvolutiveState, Estimate]:
        call = _Call(self, slp, state, request)
        call.run_sweeps()
        estimate = call.assess_draws()
        return call.state, estimate

    def get_traces(self, slp: SLP, state: InvolutiveState) -> Traces:
        population, window = state.population, state.select_window()
        if window is None:
            window = population.copy_states()
        elif state.class_weights:
            window = resample_classes(window, state.chain_labels, state.class_weights)
        return create_traces(window, population.paths, slp.registry)


class _Call:
    """One call of `InvolutiveChains.sample`, which updates its own copy of the state."""

    def __init__(
        self, sampler: InvolutiveChains, slp: SLP, state: InvolutiveState | None, request: Request
    ) -> None:
        self._sampler, self._registry, self._request = sampler, slp.registry, request
        self._required_size = 0.25 / request.tolerance**2
        self._max_r_hat = float(np.clip(1 + 5 * request.tolerance, *_R_HAT_LIMITS))
        self._required_size_per_chain = 2 / (self._max_r_hat**2 - 1)
        remaining_cost = state.estimate_remaining_cost(sampler.sweeps) if state else 0.0
        self._meter, rng = Meter(remaining_cost, request.deadline), request.rng()
        state = state or self._create_state(rng)
        # The meter spans all calls, so that a program is compiled once the whole run repays it.
        self._meter.cost += state.effort
        self._meter.restore_savings(state.savings)
        choose_kernel = functools.partial(get_kernel, request)
        self._sweeper = Sweeper(
            state.population, slp.registry, sampler.moves, choose_kernel, self._meter, rng
        )
        population = self._sweeper.population
        self.state = replace(state, population=population, anchors=dict(state.anchors))

    def run_sweeps(self) -> None:
        """Sweep until `target_sweep_count`, or until the call's work is done."""
        state, population = self.state, self.state.population
        parts, sweeps = [state.history], state.recorded_sweeps.tolist()
        max_cost = self._meter.cost + _CALL_COST
        while population.sweep_count < state.target_sweep_count and self._meter.cost < max_cost:
            remaining_count = max(state.adaptation_end - population.sweep_count, 0)
            self._sweeper.sweep(learning=remaining_count / _ADAPTATION_LENGTH)
            if population.sweep_count % state.thinning == 0:
                parts.append(population.copy_states())
                sweeps.append(population.sweep_count)
        state.history, state.recorded_sweeps = History.concatenate(parts), np.array(sweeps)
        state.effort, state.savings = self._meter.cost, self._meter.get_savings()
        self._thin_history()

    def assess_draws(self) -> Estimate:
        """Return the estimate, after extending the burn-in and tuning kernels where needed."""
        state, sweep_count = self.state, self.state.population.sweep_count
        estimate = Estimate(None, 0.0, 1.0, state.effort, math.inf, {"method": "rjmcmc"})
        is_warm = False
        state.class_weights = {}
        if sweep_count >= _MIN_SWEEP_COUNT and (window := state.select_window()):
            estimate, burn_in = self._diagnose(window)
            if state.burn_in < min(burn_in, sweep_count // 2):
                state.burn_in = math.ceil(min(burn_in, sweep_count // 2))
                if window := state.select_window():
                    estimate, burn_in = self._diagnose(window)
            is_warm = bool(window) and state.burn_in >= burn_in
        if is_warm:
            state.next_tuning = math.inf
        elif sweep_count >= state.next_tuning:
            self._tune_kernels()
        if not is_warm:
            estimate = replace(estimate, log_upper_bound=math.inf)
        state.effective_size = estimate.effective_size
        # R-hat and the ESS improve with the window's length, so that predicts the sweeps needed.
        size = max(
            self._required_size, self._required_size_per_chain * state.population.chain_count
        )
        growth = np.clip(size / estimate.effective_size - 1, 1 / 8, 2.0) if is_warm else 1.0
        step_count = math.ceil(growth * max(sweep_count - state.burn_in, _MIN_WINDOW_LENGTH))
        state.target_sweep_count = int(min(sweep_count + step_count, state.next_tuning))
        return estimate

    def _create_state(self, rng: np.random.Generator) -> InvolutiveState:
        default_count = self._required_size / self._required_size_per_chain
        chain_count = self._sampler.chains or int(
            np.clip(default_count, MIN_CHAIN_COUNT, _MAX_CHAIN_COUNT)
        )
        groups, has_unstarted_slps = initialize_population(
            self._registry, self._request.context or (), chain_count, self._meter, rng
        )
        population = Population.create(groups)
        return InvolutiveState(
            population, population.copy_states(), np.zeros(1, int), has_unstarted_slps
        )

    def _thin_history(self) -> None:
        """Bound the number of stored draws, at a few times the ESS that is needed or reached."""
        state, history = self.state, self.state.history
        sweep_count, chain_count = state.population.sweep_count, state.population.chain_count
        affordable_count = MAX_STORED / (history.position.shape[-1] + len(History._fields))
        draw_count = max(4 * self._required_size, min(4 * state.effective_size, affordable_count))
        length = max(draw_count / chain_count, 4 * _MIN_WINDOW_LENGTH)
        while sweep_count - state.burn_in > length * state.thinning:
            state.thinning *= 2
        sweeps = state.recorded_sweeps
        is_kept = (sweeps > min(state.burn_in, sweep_count // 2)) & (sweeps % state.thinning == 0)
        state.history, state.recorded_sweeps = history.take(np.s_[:, is_kept]), sweeps[is_kept]

    def _tune_kernels(self) -> None:
        """Fit the kernels to the later half of the draws, and discard the draws up to then."""
        state, population = self.state, self.state.population
        state.next_tuning = 2 * population.sweep_count
        if jax.tree.leaves(population.kernel_states):
            is_recent = state.recorded_sweeps > population.sweep_count // 2
            self._sweeper.tune_kernels(state.history.take(np.s_[:, is_recent]))
            state.adaptation_end = population.sweep_count + _ADAPTATION_LENGTH
            state.burn_in = state.adaptation_end

    def _diagnose(self, window: History) -> tuple[Estimate, float]:
        """Return the estimate from `window`, and the burn-in that its diagnostics require."""
        state, population, request = self.state, self.state.population, self._request
        slps = {
            int(x): self._registry.follow(population.paths[x]) for x in np.unique(window.slp_index)
        }
        labels = state.chain_labels
        windows = {int(label): window.take(labels == label) for label in np.unique(labels)}
        classes = [SLPClass(label, x, diagnose_window(x, slps)) for label, x in windows.items()]
        sizes = np.array([x.diagnostics.effective_size for x in classes])
        is_connected = len(classes) == 1

        estimator = ClassEstimator(self._sampler.direct, slps, state.anchors, request)
        evidences: list[ClassEvidence] = []
        weights, weight_variance = np.ones(1), 0.0
        if not is_connected or request.estimator:
            evidences, weights = estimator.weight_classes(classes)
            variances = np.array([evidence.variance for evidence in evidences])
            # The delta method's bound on the variance of any sum of the classes' weights.
            weight_variance = float((weights * (1 - weights)) ** 2 @ variances)
        if not is_connected:
            state.class_weights = dict(zip(windows, weights.tolist(), strict=True))
        sizes = np.minimum(sizes, np.maximum(weights * window.slp_index.size, 1.0))
        effective_size = 1 / float(weights**2 @ (1 / sizes) + 4 * weight_variance)

        is_relevant = weights >= min(NEGLIGIBLE_FRACTION * request.tolerance, weights.max())
        relevant_indexes = np.flatnonzero(is_relevant)
        relevant = [classes[index] for index in relevant_indexes]
        r_hat = max(x.diagnostics.r_hat for x in relevant)
        autocorrelation_time = state.thinning * max(
            x.window.slp_index.size / x.diagnostics.effective_size for x in relevant
        )
        # The initialization bias falls as exp(−2 t / τ), and must be below half the tolerance.
        burn_in = autocorrelation_time * math.log(2 / request.tolerance) / 2
        burn_in = math.inf if any(x.diagnostics.has_drift for x in relevant) else burn_in
        is_long_enough = population.sweep_count - state.burn_in >= self._sampler.sweeps
        is_weighted = is_connected or all(evidences[x].is_reliable for x in relevant_indexes)
        is_reliable = r_hat <= self._max_r_hat and is_long_enough and is_weighted
        is_finished = (
            is_reliable and state.burn_in >= burn_in and effective_size >= self._required_size
        )
        if is_finished and not evidences:
            evidences = estimator.run_cheap_pilot(classes[0])

        diagnostics: dict[str, Any] = {
            "method": "rjmcmc",
            "chains": len(labels),
            "steps": population.sweep_count - state.burn_in,
            "slp_count": len(slps),
            "r_hat": r_hat,
            "effective_size": effective_size,
            "round_trips": sum(count_round_trips(rank_structures(x.window, slps)) for x in classes),
            "jump_rate": population.jump_count / (population.sweep_count * len(labels)),
            "acceptance": population.acceptance_sum / max(population.step_count, 1),
        }
        doubts = []
        if r_hat > self._max_r_hat:
            doubts.append(f"chains disagree (R-hat {r_hat:.2f}); try other moves or kernels")
            if autocorrelation_time > _MAX_AUTOCORRELATION_TIME and is_long_enough:
                diagnostics["failure"] = f"after {population.sweep_count} sweeps, {doubts[0]}"
        if not is_connected:
            largest_variance = max(evidences[index].variance for index in relevant_indexes)
            diagnostics["log_weight_se"] = math.sqrt(2 * largest_variance)
            doubts.append(
                f"the moves leave {len(classes)} classes of SLPs unconnected, so their weights are "
                "from direct estimates of Z; add a move between them"
            )
            if state.has_unstarted_slps and is_finished:
                diagnostics["failure"] = "the moves do not connect the SLPs, and some had no chain"
        estimate = Estimate(
            *combine_evidences(evidences, weights),
            effective_size,
            state.effort,
            None if is_reliable else math.inf,
            diagnostics,
            tuple(doubts),
        )
        return estimate, burn_in
