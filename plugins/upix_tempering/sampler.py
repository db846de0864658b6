"""The loop over SMC stages, with temperatures and moves chosen adaptively or fixed in advance."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from upix.api import (
    SLP,
    Capabilities,
    Draws,
    Driver,
    Estimate,
    Kernel,
    Meter,
    Particles,
    Target,
    Usage,
    compute_log_mean,
    fetch,
    log_sum,
    on_accelerator,
    resample_systematic,
)
from upix_blocks import structured
from upix_estimators import draw_prior_positions
from upix_exact import drawn_back
from upix_kernels import AutoKernel, ChainState, get_compile_cost
from upix_numerics import StudentMixture
from upix_tempering.population import (
    Population,
    Resampler,
    choose_temperature,
    draw_tuning_sample,
    reweight,
    smc_step,
)
from upix_tempering.rejuvenation import Rejuvenation
from upix_tempering.schedule import (
    APPROACH,
    Stage,
    TemperingConfig,
    TemperingResult,
    TemperingSchedule,
)

# An approach gives up after this many stages. A region with less log prior mass counts as empty.
_MAX_APPROACH_STAGES, _MIN_LOG_PRIOR_MASS = 80, -5000.0
# The last stage gives the draws, so it is this many times as long as the others.
_LAST_STAGE_FACTOR = 3


class _RunState(NamedTuple):
    """A run between two stages. Its population may be on the device."""

    population: Population
    oversampling: int
    segment: int = 0
    beta: float = 0.0
    stages: tuple[Stage, ...] = ()
    #: The stages whose chains stopped far from decorrelated.
    slow_stage_count: int = 0
    usage: Usage = Usage()
    log_upper_bound: float | None = None

    @property
    def log_evidence(self) -> float:
        return compute_log_mean(np.asarray(self.population.log_evidences))


class SMCSampler:
    """Anneals islands of particles along `path`, by default from the SLP's prior to its posterior.

    Each segment of `path` is tempered from β = 0 to 1, and must start about where the last ends.
    With `reference`, the first segment starts at that distribution and not at the prior.
    On an accelerator the population stays on the device from stage to stage within a segment.
    """

    def __init__(
        self,
        slp: SLP,
        kernel: Kernel | None,
        config: TemperingConfig,
        meter: Meter,
        rng: np.random.Generator,
        path: Sequence[Target] = (),
        reference: StudentMixture | None = None,
    ) -> None:
        kernel = Capabilities.of(kernel).without_replicas or kernel
        self._kernel = (kernel if path else structured(kernel, slp)) or AutoKernel()
        self._slp, self._config, self._meter, self._rng = slp, config, meter, rng
        self._path, self._reference = list(path) or [Target.of(slp, meter)], reference
        self._row_count = config.island_count * config.chain_count
        #: The states of each chain that are kept.
        self._capacity = int(np.clip(2**23 // (self._row_count * slp.space.dimension), 1, 8))
        self._drivers: dict[int, Driver] = {}
        self._get_approach = lambda: slp.densities.approach

    def run_adaptively(self, log_evidence_threshold: float = -math.inf) -> TemperingResult:
        """Choose temperatures and chain lengths on the way.

        The run stops once its upper bound on log Z is under `log_evidence_threshold`.
        """
        densities, is_screening = self._slp.densities, self._config.is_screening
        max_log_likelihood = densities.log_likelihood_bound if len(self._path) == 1 else math.inf
        state = self._draw_prior(3 * self._capacity if is_screening else min(4, self._capacity))
        if _find_possible(state).mean() < 0.03 and not is_screening:
            state = self._draw_prior(4 * self._capacity)
        if _find_possible(state).sum() < 16 * self._config.island_count and densities.approach:
            is_bounded = log_evidence_threshold > -math.inf
            min_log_mass = log_evidence_threshold - max_log_likelihood if is_bounded else -math.inf
            state = self._approach(state, min_log_mass)
        result = self._temper(state, log_evidence_threshold, max_log_likelihood)
        if result.log_evidence > -math.inf or is_screening or self._is_region_empty(state):
            return result
        # The rule of three: a region that no draw has hit has a prior mass under 3 / count.
        bound = math.log(3 / (self._row_count * state.oversampling)) + max_log_likelihood
        return replace(result, zero_estimate=Estimate.create_unreached(bound))

    def _is_region_empty(self, state: _RunState) -> bool:
        """Return whether the approach has converged to a known, positive distance."""
        program = self._slp.densities.known_approach
        if len(state.stages) >= _MAX_APPROACH_STAGES:
            return False
        if not program:
            return True
        positions = fetch(state.population.particles.position)
        log_prior, negative_violation = self._meter.run(program, positions)
        return not np.any((log_prior > -np.inf) & (negative_violation == 0))

    def resume(self, positions: np.ndarray, log_evidences: np.ndarray) -> TemperingResult:
        """Run adaptively from islands of equally weighted draws of the first segment at β = 0."""
        return self._temper(self._create_state(positions, log_evidences), -math.inf, math.inf)

    def follow(self, schedule: TemperingSchedule) -> TemperingResult:
        """Run with everything fixed in advance, so that each island's Z is unbiased."""

        def is_running(state: _RunState) -> bool:
            return len(state.stages) < len(schedule.stages) and state.log_evidence > -math.inf

        def run_stage(state: _RunState) -> _RunState:
            stage = schedule.stages[len(state.stages)]
            return self._advance(self._enter(state, stage.segment), stage.beta, stage)

        start = self._draw_prior(schedule.oversampling)
        return _create_result(self._meter.run_while(is_running, run_stage, start, self._rng))

    def approach_region(self) -> TemperingResult:
        """Run only the approach, to where the log likelihood of `path[0]` is zero."""
        self._get_approach = lambda: self._path[0].program
        return _create_result(self._approach(self._draw_prior(4), -math.inf))

    def _approach(self, state: _RunState, min_log_mass: float) -> _RunState:
        """Penalize the distance from the SLP's region ever more, until a fifth are inside it."""

        def is_running(state: _RunState) -> bool:
            particles, log_weights = state.population.particles, state.population.log_weights
            is_present = np.asarray(log_weights).ravel() > -np.inf
            return (
                (np.asarray(particles.log_likelihood)[is_present] == 0).mean() < 0.2
                and state.log_evidence >= max(min_log_mass - 2, _MIN_LOG_PRIOR_MASS)
                and len(state.stages) < _MAX_APPROACH_STAGES
            )

        def run_stage(state: _RunState) -> _RunState:
            bounds = state.beta, state.beta + 1e15, self._config.target_ess / 2
            return self._advance(state, self._choose_temperature(state, *bounds)[0])

        return self._meter.run_while(is_running, run_stage, self._enter(state, APPROACH), self._rng)

    def _temper(
        self, state: _RunState, log_evidence_threshold: float, max_log_likelihood: float
    ) -> TemperingResult:
        config = self._config

        def is_running(state: _RunState) -> bool:
            has_stopped = state.log_upper_bound is not None or state.log_evidence == -math.inf
            is_finished = self._is_last(state.segment, state.beta)
            return not (has_stopped or is_finished or len(state.stages) >= config.max_stages)

        def run_stage(state: _RunState) -> _RunState:
            if state.segment == APPROACH or state.beta == 1:
                state = self._enter(state, state.segment + 1)
            given = next((beta for beta in config.temperatures if beta > state.beta), None)
            bounds = given or state.beta, given or 1.0, config.target_ess
            beta, log_evidences = self._choose_temperature(state, *bounds)
            log_evidence = compute_log_mean(log_evidences)
            bound = log_evidence + _estimate_bias(log_evidences, state.slow_stage_count)
            if log_evidence == -math.inf:
                return self._stop(state, None)
            if beta < 1:
                bound += (1 - beta) * max_log_likelihood
                if bound < log_evidence_threshold:
                    return self._stop(state, bound)
            if beta == 1 and config.is_screening:
                return self._stop(state, bound + 1)
            state = self._advance(state, beta)
            if state.segment == len(self._path) - 1:
                self._meter.offer_partial(functools.partial(self._summarize_partial, state))
            return state

        return _create_result(self._meter.run_while(is_running, run_stage, state, self._rng))

    def _advance(self, state: _RunState, beta: float, stage: Stage | None = None) -> _RunState:
        """Take one SMC step to `beta`, with the move of `stage`, or else one that is tuned now."""
        driver, config = self._get_driver(state.segment), self._config
        # The approach is no posterior, and has no gradient: a user's kernel may not suit it.
        kernel = AutoKernel() if state.segment == APPROACH else self._kernel
        rejuvenation = Rejuvenation(driver, kernel, beta)

        def move(population: Population, starts: Particles) -> tuple[Particles, np.ndarray]:
            nonlocal state
            chains = ChainState.create(starts, None, self._capacity, state.usage)
            if stage:
                parts = self._move_as_scheduled(rejuvenation, chains, stage)
                state = state._replace(stages=(*state.stages, stage))
            else:
                parts, state = self._move_adaptively(rejuvenation, chains, population, state)
            state = state._replace(usage=parts[-1].usage)
            is_filled = np.concatenate([np.arange(x.capacity) < x.record_count for x in parts])
            if len(parts) == 1:
                return parts[0].buffer, is_filled
            fields = zip(*fetch([part.buffer for part in parts]), strict=True)
            return Particles(*(np.concatenate(field, axis=1) for field in fields)), is_filled

        resampler = Resampler(config.resampling, config.chain_count)
        population = smc_step(state.population, np.float64(beta), resampler, move, driver.call)
        return state._replace(population=population, beta=beta)

    def _move_as_scheduled(
        self, rejuvenation: Rejuvenation, chains: ChainState, stage: Stage
    ) -> list[ChainState]:
        step_count = stage.step_count * self._config.chain_length_factor
        chains = chains._replace(kernel_state=stage.kernel_state)
        if not self._is_last(stage.segment, stage.beta):
            return [rejuvenation.run(chains, math.ceil(step_count))]
        return rejuvenation.run_twice(chains, math.ceil(_LAST_STAGE_FACTOR * step_count / 2))

    def _move_adaptively(
        self, rejuvenation: Rejuvenation, chains: ChainState, population: Population, run: _RunState
    ) -> tuple[list[ChainState], _RunState]:
        driver, config, beta = rejuvenation.driver, self._config, rejuvenation.beta
        earlier = [x for x in run.stages if (x.segment == APPROACH) == (run.segment == APPROACH)]
        if earlier:
            kernel_state = earlier[-1].kernel_state
        else:
            kernel_state = rejuvenation.kernel.init(driver.target.at(beta), fetch(chains.particles))
        positions = np.asarray(driver.call(draw_tuning_sample, population))
        chains = rejuvenation.tune(chains._replace(kernel_state=kernel_state), positions)
        chains, step_count, is_slow = rejuvenation.decorrelate(chains, config.max_steps)
        stage = Stage(run.segment, beta, fetch(chains.kernel_state), step_count)
        parts, factor = [chains], config.chain_length_factor
        log_evidence = run._replace(population=population).log_evidence
        if self._is_last(run.segment, beta) and log_evidence >= config.negligible_log_evidence:
            remaining_count = step_count * (_LAST_STAGE_FACTOR * factor - 1)
            parts = rejuvenation.run_twice(chains, math.ceil(remaining_count / 2))
        elif factor > 1:
            parts = [rejuvenation.run(chains, math.ceil(step_count * (factor - 1)))]
        slow_stage_count = run.slow_stage_count + int(is_slow)
        return parts, run._replace(stages=(*run.stages, stage), slow_stage_count=slow_stage_count)

    def _choose_temperature(
        self, state: _RunState, min_beta: float, max_beta: float, target_ess: float
    ) -> tuple[float, np.ndarray]:
        bounds = np.array([state.beta, min_beta, max_beta, target_ess])
        driver = self._get_driver(state.segment)
        beta, log_evidences = fetch(driver.call(choose_temperature, state.population, bounds))
        return float(beta), log_evidences

    def _stop(self, state: _RunState, log_upper_bound: float | None) -> _RunState:
        """Reweight to the end of the segment, with no move."""
        population = self._get_driver(state.segment).call(reweight, fetch(state.population), 1.0)
        return state._replace(population=population, log_upper_bound=log_upper_bound)

    def _draw_prior(self, oversampling: int) -> _RunState:
        def draw() -> _RunState:
            count, slp, rng = self._row_count * oversampling, self._slp, self._rng
            if self._reference:
                positions = rng.permutation(self._reference.sample(count, rng))
            else:
                positions = draw_prior_positions(slp, count, rng)
            return self._create_state(positions, np.zeros(self._config.island_count))

        return self._meter.run_once(draw, self._rng)

    def _create_state(self, positions: np.ndarray, log_evidences: np.ndarray) -> _RunState:
        particles, count = self._path[0].evaluate(positions), len(positions) // len(log_evidences)
        log_weights = np.full((len(log_evidences), count), -math.log(count))
        population = Population(particles, particles.log_prior, log_weights, log_evidences)
        return _RunState(population, count // self._config.chain_count)

    def _enter(self, state: _RunState, segment: int) -> _RunState:
        """Evaluate the particles under `segment`, unless they are in it."""
        if segment == state.segment:
            return state
        population = fetch(state.population)
        particles = self._get_driver(segment).target.evaluate(population.particles.position)
        population = population._replace(particles=particles)
        return state._replace(population=population, segment=segment, beta=0.0, usage=Usage())

    def _get_driver(self, segment: int) -> Driver:
        if segment not in self._drivers:
            target, kernel = self._path[segment], self._kernel
            if segment == APPROACH:
                target = Target.of(self._slp, self._meter, self._get_approach())
                target, kernel = replace(target, density_gradient=None), AutoKernel()
            # On a CPU a population is wide enough that only its density is worth compiling.
            compile_cost = get_compile_cost(kernel) if on_accelerator() else math.inf
            self._drivers[segment] = Driver(target, self._meter, self._rng, compile_cost)
        return self._drivers[segment]

    def _is_last(self, segment: int, beta: float) -> bool:
        return segment == len(self._path) - 1 and beta == 1

    def _summarize_partial(self, state: _RunState) -> tuple[Draws, float]:
        """Return draws at the temperature reached, wider than the posterior, and a low log Z."""
        posterior = _create_result(state).posterior
        particles = posterior.particles.take(resample_systematic(posterior.weights, 256, self._rng))
        log_rest = float(log_sum((1 - state.beta) * particles.log_likelihood)) - math.log(256)
        draws = Draws(self._slp.space.constrain(particles.position), np.full(256, 1 / 256))
        whole = self._slp.registry.follow(self._slp.path)
        draws = draws if whole is self._slp else drawn_back(whole, draws)
        return draws, state.log_evidence + log_rest


def _find_possible(state: _RunState) -> Any:
    particles = state.population.particles
    return particles.log_prior + particles.log_likelihood > -np.inf


def _estimate_bias(log_evidences: np.ndarray, slow_stage_count: int) -> float:
    """Return by how much the islands' log Z may be too low, which grows as chains mix slower."""
    finite = log_evidences[log_evidences > -np.inf]
    if len(finite) < 2:
        return 2.0 if len(log_evidences) == 1 else math.inf
    return float(2 + finite.var() / 2 + 2 * finite.std() + 3 * slow_stage_count)


def _create_result(state: _RunState) -> TemperingResult:
    schedule = TemperingSchedule(state.oversampling, state.stages)
    return TemperingResult(fetch(state.population), schedule, state.log_upper_bound)
