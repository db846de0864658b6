"""Method "smc"."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from upix.api import (
    MAX_STORED,
    SLP,
    Draws,
    Estimate,
    Evidence,
    Particles,
    Posterior,
    Request,
    Target,
    normalised,
)
from upix_estimators import (
    IMPOSSIBLE,
    average_evidences,
    create_estimate,
    estimate_ess,
    get_trivial_draws,
    get_trivial_estimate,
    merge_samples,
    pool_evidence,
    prefer_estimate,
    select_particles,
    validate_posterior,
    validate_prior,
)
from upix_importance import Mode
from upix_numerics import RESAMPLING_SCHEMES, validate_counts
from upix_smc.paths import create_data_path
from upix_smc.reference import (
    create_reference,
    create_reference_segment,
    fit_modes,
    supports_reference,
)
from upix_tempering import SMCSampler, TemperingConfig, TemperingResult, TemperingSchedule


@dataclass(frozen=True)
class Run:
    """The end of one run: equally many particles on each island, and each island's log Z."""

    particles: Particles
    log_evidences: np.ndarray
    evidence: Evidence
    effort: float
    chain_count: int
    #: The number of times that it was updated with more data.
    updates: int = 0

    @property
    def posterior(self) -> Posterior:
        island_count = len(self.log_evidences)
        groups = np.repeat(np.arange(island_count), len(self.particles.position) // island_count)
        weights = normalised(self.log_evidences[groups])
        return select_particles(Posterior(self.particles, weights, groups))


@dataclass(frozen=True)
class SMCState:
    runs: tuple[Run, ...]
    #: What the last adaptive run chose, unless the data have changed since, and what the run cost
    #: at `size_factor` times the usual size.
    schedule: TemperingSchedule | None
    pilot_effort: float
    size_factor: float
    #: True while the only run is the one that made the schedule.
    is_pilot: bool
    #: The Laplace fits that `schedule` starts from. With none, it starts from the prior.
    modes: tuple[Mode, ...] = ()

    @property
    def efforts(self) -> list[float]:
        return [run.effort for run in self.runs]

    @property
    def posterior(self) -> Posterior:
        return merge_samples([run.posterior for run in self.runs], self.efforts)

    @property
    def evidence(self) -> Evidence:
        return pool_evidence([run.evidence for run in self.runs], self.efforts)

    def estimate(self) -> Estimate:
        evidence = self.evidence
        diagnostics = {**evidence.diagnostics, "updates": self.runs[0].updates}
        is_reliable = evidence.reliable and not self.is_pilot
        evidence = replace(evidence, reliable=is_reliable, diagnostics=diagnostics)
        return create_estimate(evidence, estimate_ess(self.posterior), sum(self.efforts), "smc")


@dataclass(frozen=True, kw_only=True)
class SMC:
    """An SMC sampler (Del Moral, Doucet and Jasra 2006), rejuvenated by the run's `kernel`.

    A pilot chooses the temperatures and tunes the kernel. Further runs, as large as the tolerance
    needs, follow its choices, so each island gives an unbiased estimate of Z.

    Attributes:
        particles: The size of the pilot, over all islands.
        islands: The number of independent populations. Their variance gives the error of log Z.
        temperatures: Rising values of β, the last of them 1. Adaptive by default.
        data_stages: The number of batches in which the data are added, site by site and along
            each site's first axis. Each batch is tempered from β = 0 to 1.
        resampling: "systematic", "stratified" or "multinomial".
        max_steps: The approximate maximum of kernel steps at one temperature of a pilot.
        reference: Where runs start: "prior", or "laplace" for Laplace fits at the modes that a
            run from the prior leads to. An SLP that is not smooth always starts at its prior.
    """

    particles: int = 512
    islands: int = 16
    temperatures: Sequence[float] | None = None
    data_stages: int = 1
    resampling: str = "systematic"
    max_steps: int = 120
    reference: str = "prior"

    def __post_init__(self) -> None:
        validate_counts(vars(self), islands=4, particles=self.islands, data_stages=1, max_steps=1)
        if self.resampling not in RESAMPLING_SCHEMES:
            raise ValueError(
                f"resampling must be one of {list(RESAMPLING_SCHEMES)}, not {self.resampling!r}"
            )
        if self.reference not in ("prior", "laplace"):
            raise ValueError(f'reference must be "prior" or "laplace", not {self.reference!r}')
        if self.temperatures is not None:
            given = tuple(map(float, self.temperatures))
            betas = given[1:] if given[:1] == (0,) else given
            if betas[-1:] != (1,) or not all(a < b for a, b in itertools.pairwise((0, *betas))):
                raise ValueError(f"temperatures must rise from 0 and end at 1, not {given}")
            object.__setattr__(self, "temperatures", betas)

    def advance(
        self, slp: SLP, state: SMCState | None, request: Request
    ) -> tuple[SMCState | None, Estimate]:
        if trivial := get_trivial_estimate(slp):
            return None, trivial
        visit = Visit(self, slp, request)
        if not state:
            state = visit.run_pilot(1.0)
        elif not state.evidence.reliable:
            # A few islands hold all the evidence.
            growth = max(2.0, (sum(state.efforts) + request.effort) / state.pilot_effort)
            state = visit.run_pilot(state.size_factor * growth, state.modes) or state
        elif not state.schedule:
            # The runs were updated from earlier data, and new runs need a schedule.
            if pilot := visit.run_pilot(state.size_factor):
                state = replace(pilot, runs=state.runs, is_pilot=state.is_pilot)
        else:
            state = visit.run_fixed_schedule(state)
        return (state, state.estimate()) if state else (None, visit.zero_estimate)

    def draws(self, slp: SLP, state: SMCState | None) -> Draws:
        if state is None:
            return get_trivial_draws(slp)
        posterior = select_particles(state.posterior, max_count=MAX_STORED // slp.space.dimension)
        return Draws(slp.space.constrain(posterior.particles.position), posterior.weights)


class Visit:
    """The runs of one visit to an SLP."""

    def __init__(self, method: SMC, slp: SLP, request: Request) -> None:
        self.method, self.slp, self.request = method, slp, request
        self.meter, self.rng = request.meter(), request.rng()
        #: What to report if `run_pilot` returns None.
        self.zero_estimate = IMPOSSIBLE
        self.config = TemperingConfig(
            method.islands,
            method.particles // method.islands,
            max_steps=method.max_steps,
            temperatures=tuple(method.temperatures or ()),
            resampling=method.resampling,
            negligible_log_evidence=request.log_evidence_threshold,
        )

    def run_pilot(self, size_factor: float, modes: tuple[Mode, ...] = ()) -> SMCState | None:
        """Run adaptively at `size_factor` times the usual size. Returns None if Z is zero."""
        slp, start_cost = self.slp, self.meter.cost
        validate_prior(slp, self.rng)
        config = self._scale_config(size_factor, self.method.islands)
        if self.method.reference == "laplace" and supports_reference(slp):
            modes = self._search_modes(modes)
        result = self._create_sampler(config, modes).run_adaptively()
        if not (run := self.summarize(result, config, start_cost, 4096)):
            self.zero_estimate = result.zero_estimate
            return None
        validate_posterior(slp, run.posterior, self.rng)
        return SMCState((run,), result.schedule, run.effort, size_factor, True, modes)

    def run_fixed_schedule(self, state: SMCState) -> SMCState:
        assert state.schedule
        factor = max(2.0 if state.is_pilot else 1.0, self.request.effort / state.pilot_effort)
        island_count = self.method.islands * (1 if factor < 4 else 2)
        config = self._scale_config(state.size_factor * factor, island_count)
        result = self._create_sampler(config, state.modes).follow(state.schedule)
        if not (run := self.summarize(result, config, 0.0, 2**16)):
            return self.run_pilot(3 * state.size_factor, state.modes) or state
        return replace(state, runs=(*(() if state.is_pilot else state.runs), run), is_pilot=False)

    def summarize(
        self, result: TemperingResult, config: TemperingConfig, start_cost: float, max_count: int
    ) -> Run | None:
        """Keep about `max_count` particles of a run that began when the meter read `start_cost`."""
        if result.log_evidence == -math.inf:
            return None
        population, slp = result.population, self.slp
        is_filled = (population.log_weights > -np.inf).any(axis=0)
        indices = np.arange(population.log_weights.size).reshape(config.island_count, -1)
        indices = indices[:, is_filled]
        max_count = max(1, min(max_count, MAX_STORED // 4 // slp.space.dimension) // len(indices))
        # An odd stride, so as not to keep hitting the same slots.
        stride = indices.shape[1] // max_count | 1
        particles = population.particles.take(indices[:, ::stride].ravel())
        evidence = average_evidences(result.log_evidences)
        run = Run(particles, result.log_evidences, evidence, 0.0, config.chain_count)
        if estimator := self.request.estimator:
            effort, posterior = (self.meter.cost - start_cost) / 2, run.posterior
            # The last segment counts earlier data as prior, and an estimator must not.
            particles = Target.of(slp, self.meter).evaluate(posterior.particles.position)
            posterior = replace(posterior, particles=particles)
            estimated = estimator.estimate(slp, posterior, effort, self.meter, self.rng)
            evidence = prefer_estimate(estimated, evidence)
        return replace(run, evidence=evidence, effort=self.meter.cost - start_cost)

    def _scale_config(self, factor: float, island_count: int) -> TemperingConfig:
        """Return a run of `factor` times the pilot's work, with no fewer chains than the pilot."""
        if factor == 1:
            return self.config
        config = self.config.scale(factor, self.slp.space.dimension, island_count, 0.7)
        chain_count = max(config.chain_count, self.method.particles // island_count)
        length_factor = max(1.0, factor * self.method.particles / (chain_count * island_count))
        return replace(config, chain_count=chain_count, chain_length_factor=length_factor)

    def _search_modes(self, known: tuple[Mode, ...]) -> tuple[Mode, ...]:
        """Run from the prior, and add the modes that the particles lead to."""
        config = replace(self.config, negligible_log_evidence=math.inf)
        result = self._create_sampler(config, ()).run_adaptively()
        if result.log_evidence == -math.inf:
            return known
        population, target = result.population, Target.of(self.slp, self.meter)
        is_filled = (population.log_weights > -np.inf).any(axis=0)
        positions = population.particles.position.reshape(*population.log_weights.shape, -1)
        islands = positions[:, is_filled]
        return self.meter.run_once(lambda: fit_modes(target, islands, known, self.rng), self.rng)

    def _create_sampler(self, config: TemperingConfig, modes: tuple[Mode, ...]) -> SMCSampler:
        slp, meter, reference = self.slp, self.meter, create_reference(modes) if modes else None
        if reference:
            path = [create_reference_segment(slp, reference, meter)]
        else:
            path = create_data_path(slp, self.method.data_stages, meter)
        return SMCSampler(slp, self.request.kernel, config, meter, self.rng, path, reference)
