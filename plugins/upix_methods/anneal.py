"""Method "anneal": annealed islands find the posterior, and a bridge measures it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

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
    resample_systematic,
)
from upix_estimators import (
    BridgeEstimate,
    MixtureProposal,
    WeightedSample,
    average_evidences,
    combine_draws,
    compute_bridge,
    compute_log_weights,
    create_estimate,
    equalize_group_weights,
    estimate_ess,
    extend_sample,
    get_initial_cap,
    get_trivial_draws,
    get_trivial_estimate,
    is_significantly_higher,
    merge_samples,
    pool_evidence,
    prefer_estimate,
    select_particles,
    validate_posterior,
    validate_prior,
)
from upix_importance import (
    Multimodal,
    MultimodalState,
    compute_excess_density,
    find_missed_modes,
    fit_funnel,
    sample_from_initial_values,
    sample_missed_modes,
    sample_near_modes,
    search_again,
    search_modes,
)
from upix_numerics import LOW_DIMENSION, MAX_LOG_OVERESTIMATE, StudentMixture
from upix_tempering import (
    SCREENING_MARGIN,
    SMCSampler,
    TemperingConfig,
    TemperingSchedule,
    screen_negligible_slp,
)


@dataclass(frozen=True)
class Batch:
    """Islands that are held out from the proposal's fit, with their own estimate of Z."""

    posterior: Posterior
    evidence: Evidence
    effort: float


@dataclass(frozen=True)
class AnnealState:
    pilot: Batch
    #: How many times the usual size the pilot was.
    size_factor: float
    #: None if the pilot was cut short, or is to be run again.
    schedule: TemperingSchedule | None = None
    #: Fitted to a mode that the pilot missed, and a part of every proposal.
    missed_mode: StudentMixture | None = None
    #: Follows a funnel, and is the larger part of every proposal.
    funnel: StudentMixture | None = None
    batches: tuple[Batch, ...] = ()
    #: False while the only batch is half of the pilot, whose tuning was not frozen.
    has_frozen_batches: bool = False
    proposal: StudentMixture | None = None
    #: The remaining cost that was expected when the proposal was fitted.
    cost_at_fit: float = 0.0
    sample: WeightedSample = field(default_factory=WeightedSample)
    sample_effort: float = 0.0
    bridge: BridgeEstimate | None = None
    #: Whether the estimate of Z is the bridge's.
    uses_bridge: bool = False

    @property
    def batch_efforts(self) -> list[float]:
        return [batch.effort for batch in self.batches]

    @property
    def held_out(self) -> Posterior:
        if not self.batches:
            return self.pilot.posterior
        return merge_samples([batch.posterior for batch in self.batches], self.batch_efforts)

    def replace_proposal(self, fitted: StudentMixture) -> AnnealState:
        mixture = self.funnel.mix(fitted) if self.funnel else fitted
        return replace(self, proposal=mixture.mix(self.missed_mode))

    def collect_draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return combine_draws(self.sample, self.held_out, self.bridge)


type State = AnnealState | MultimodalState


@dataclass(frozen=True)
class Anneal:
    """An adaptively tempered pilot finds the posterior, and a mixture is fitted to it.

    Draws from the mixture measure all that it covers. Fresh islands, annealed with the pilot's
    tuning frozen, measure the rest; work goes to whichever reduces the error more. If a search
    finds a mode that tempering from the prior misses, `Multimodal` takes over.
    """

    def advance(
        self, slp: SLP, state: State | None, request: Request
    ) -> tuple[State | None, Estimate]:
        if trivial := get_trivial_estimate(slp):
            return None, trivial
        if isinstance(state, MultimodalState):
            return Multimodal().advance(slp, state, request)
        if state and state.schedule:
            return _Visit(slp, request).refine(state)
        return _Visit(slp, request).run_pilot(state.size_factor if state else 1.0)

    def draws(self, slp: SLP, state: State | None) -> Draws:
        if isinstance(state, MultimodalState):
            return Multimodal().draws(slp, state)
        if state is None:
            return get_trivial_draws(slp)
        positions, weights, _ = state.collect_draws()
        return Draws(slp.space.constrain(positions), weights)


class _Visit:
    def __init__(self, slp: SLP, request: Request) -> None:
        self.slp, self.request = slp, request
        self.meter, self.rng = request.meter(), request.rng()

    def run_pilot(self, size_factor: float) -> tuple[State | None, Estimate]:
        slp, rng, threshold = self.slp, self.rng, self.request.log_evidence_threshold
        validate_prior(slp, rng)
        start_cost = self.meter.cost
        if not (run := screen_negligible_slp(slp, threshold, self.meter, rng)):
            start_cost = self.meter.cost
            run = self._create_sampler(size_factor, island_count=8).run_adaptively(threshold)
        if run.log_evidence == -math.inf:
            outcome = sample_from_initial_values(slp, self.request, self.meter, rng)
            return outcome or (None, run.zero_estimate)
        posterior, effort = equalize_group_weights(run.posterior), self.meter.cost - start_cost
        pilot = Batch(posterior, Evidence(run.log_evidence, math.inf, False), effort)
        if (bound := run.log_upper_bound) is not None:
            error, diagnostics = max(1.0, (bound - run.log_evidence) / 2), {"method": "anneal"}
            estimate = Estimate(run.log_evidence, error, 1.0, effort, bound, diagnostics)
            return AnnealState(_thin(pilot, 256), size_factor), estimate
        validate_posterior(slp, posterior, rng)
        pilot = replace(pilot, evidence=average_evidences(run.log_evidences))
        # Small islands are biased low: by half the variance of their logs, if those are normal.
        finite = run.log_evidences[run.log_evidences > -np.inf]
        bound = max(run.log_evidence, finite.mean() + finite.var() / 2) + 0.7
        bound += 3 * min(pilot.evidence.log_evidence_se, 1.0)
        estimate = create_estimate(pilot.evidence, estimate_ess(posterior), effort, "anneal")
        state = AnnealState(pilot, size_factor, run.schedule)
        return self._check_pilot(state, replace(estimate, log_upper_bound=float(bound)))

    def _check_pilot(self, state: AnnealState, provisional: Estimate) -> tuple[State, Estimate]:
        """Compare a whole pilot with draws from a proposal, and report theirs if all agree."""
        slp, rng, pilot = self.slp, self.rng, state.pilot
        posterior = pilot.posterior
        negligible = self.request.log_evidence_threshold + SCREENING_MARGIN
        known = posterior.particles.take(resample_systematic(posterior.weights, 1024, rng))
        modes = search_modes(slp, known, self.meter, rng)
        context, evidence = (self.request, self.meter, rng), pilot.evidence
        if missed := find_missed_modes(slp, known, evidence.log_evidence, *context, modes):
            if outcome := sample_missed_modes(slp, missed, known.position, evidence, *context):
                return outcome
            means = np.array([mode.mean for mode in missed])
            modes = Particles.concatenate([modes, Target.of(slp, self.meter).evaluate(means)])
        excess = compute_excess_density(known, modes)
        if _get_bound(provisional) < negligible and not np.any(excess > 0):
            # Slow chains can leave a pilot's Z many nats too low, which a few draws show.
            proposal = MixtureProposal(self._fit_equally_weighted(known.position, are_grouped=True))
            sample = extend_sample(slp, proposal, WeightedSample(), 0.0, self.meter, rng)
            if (
                _get_bound(provisional := _raise_bound(provisional, sample.estimate_evidence()))
                < negligible
            ):
                return replace(state, pilot=_thin(pilot, 256), schedule=None), provisional

        state = replace(state, pilot=_thin(pilot, 4096))
        training, held_out = (
            select_particles(posterior, posterior.groups % 2 == side, 2048) for side in (0, 1)
        )
        if self.request.estimator or not training.weights.size or not held_out.weights.size:
            return replace(state, missed_mode=self._fit_modes(modes.take(excess > 0))), provisional
        fitted = self._fit_mixture(training.particles.position, training.weights, training.groups)
        funnel = self.meter.run_once(lambda: fit_funnel(Target.of(slp, self.meter), known), rng)
        state = replace(state, funnel=funnel)
        mixture = state.replace_proposal(fitted).proposal
        assert mixture
        # A mode is also missed where its weight is 4 nats above log Z, unless it is 9 nats lower.
        log_weights = modes.log_prior + modes.log_likelihood - mixture.log_density(modes.position)
        is_uncovered = (log_weights > pilot.evidence.log_evidence + 4) & (excess > -9)
        state = replace(state, missed_mode=self._fit_modes(modes.take((excess > 0) | is_uncovered)))
        batch = Batch(held_out, pilot.evidence, pilot.effort / 2)
        trial = replace(state.replace_proposal(fitted), batches=(batch,))
        trial = self._add_draws(trial, min(pilot.effort / 5, 2e8))
        assert trial.bridge
        bridged = trial.bridge.evidence
        # A proposal that covers nearly all of the held-out islands needs no fresh ones.
        if (
            (slp.space.dimension <= LOW_DIMENSION or funnel)
            and bridged.reliable
            and bridged.diagnostics["covered"] > 0.985
            and not is_significantly_higher(pilot.evidence, bridged)
        ):
            return self._report(replace(trial, pilot=_thin(pilot, 256)))
        return state, _raise_bound(provisional, bridged)

    def refine(self, state: AnnealState) -> tuple[State | None, Estimate]:
        effort, expected_cost = self.request.effort, self.request.expected_remaining_cost
        if self.request.estimator:
            return self._conclude(self._add_islands(state, effort))
        if bridge := state.bridge:
            slp, request, rng, evidence = self.slp, self.request, self.rng, bridge.evidence
            found = search_again(slp, state.collect_draws, evidence.log_evidence, request, rng)
            outcome = found and sample_missed_modes(slp, *found, evidence, request, self.meter, rng)
            if outcome:
                return outcome
        efforts = np.array([state.sample_effort, sum(state.batch_efforts)])
        # Fit again, and drop the draws so far, when five times their work is still to come.
        sunk_cost = max(efforts.sum(), 3 * state.pilot.effort, state.cost_at_fit)
        if not state.bridge or expected_cost > 5 * sunk_cost:
            # Most of the work waits until the new proposal has shown where it is needed.
            effort = min(effort, max(expected_cost / 8, state.pilot.effort))
            state = self._add_islands(self._refit(state, effort), effort / 2)
            return self._conclude(self._add_draws(state, sum(state.batch_efforts) / 2))

        # Neyman allocation: each kind of draw in proportion to √(variance × its cost so far).
        variances = state.bridge.variances if state.uses_bridge else (0, 1e9)
        shares = np.sqrt(np.add(state.bridge.inverse_sizes, variances) * efforts)
        island_total = (efforts.sum() + effort) * shares[1] / shares.sum()
        island_effort = min(effort, island_total - efforts[1])
        if island_effort > min(state.pilot.effort, effort / 2):
            state, effort = self._add_islands(state, island_effort), effort - island_effort
        return self._conclude(self._add_draws(state, effort))

    def _fit_modes(self, modes: Particles) -> StudentMixture | None:
        if not len(modes.position):
            return None
        return self._fit_equally_weighted(sample_near_modes(self.slp, modes, self.meter, self.rng))

    def _fit_equally_weighted(
        self, positions: np.ndarray, are_grouped: bool = False
    ) -> StudentMixture:
        """In one group, nothing is held out, and the fit has a single component."""
        groups = np.arange(len(positions)) * (not are_grouped)
        return self._fit_mixture(positions, np.full(len(groups), 1 / len(groups)), groups)

    def _fit_mixture(
        self, positions: np.ndarray, weights: np.ndarray, groups: np.ndarray, size: int = 2000
    ) -> StudentMixture:
        arguments = positions, weights, groups, self.slp.space.is_discrete, self.rng, size
        return self.meter.run_once(lambda: StudentMixture.fit(*arguments), self.rng)

    def _refit(self, state: AnnealState, effort: float) -> AnnealState:
        """Fit a better proposal to all draws so far, which are then no longer held out."""
        size = int(np.clip(effort / 1e5, 2000, 16000))
        state = state.replace_proposal(self._fit_mixture(*state.collect_draws(), size))
        state = replace(state, batches=(), sample=WeightedSample(), sample_effort=0.0, bridge=None)
        return replace(state, cost_at_fit=self.request.expected_remaining_cost)

    def _add_draws(self, state: AnnealState, effort: float) -> AnnealState:
        assert state.proposal
        slp, rng, held_out, start_cost = self.slp, self.rng, state.held_out, self.meter.cost
        log_weights = compute_log_weights(slp, state.proposal, held_out, rng)
        bridge, proposal = state.sample.batches and state.bridge, MixtureProposal(state.proposal)
        log_cap = bridge.log_cap if bridge else get_initial_cap(log_weights)
        sample = extend_sample(slp, proposal, state.sample, effort, self.meter, rng, log_cap)
        return replace(
            state,
            sample=sample,
            sample_effort=state.sample_effort + self.meter.cost - start_cost,
            bridge=compute_bridge(sample, held_out, log_weights),
        )

    def _add_islands(self, state: AnnealState, effort: float) -> AnnealState:
        assert state.schedule
        start_cost, factor = self.meter.cost, max(2.0, effort / state.pilot.effort)
        sampler = self._create_sampler(state.size_factor * factor, 16 if factor < 6 else 32)
        run = sampler.follow(state.schedule)
        if run.log_evidence == -math.inf:
            return replace(state, schedule=None)
        max_count = max(2048, min(2**16, MAX_STORED // 4 // self.slp.space.dimension))
        posterior = select_particles(equalize_group_weights(run.posterior), max_count=max_count)
        evidence = average_evidences(run.log_evidences)
        if estimator := self.request.estimator:
            effort = (self.meter.cost - start_cost) / 2
            estimated = estimator.estimate(self.slp, posterior, effort, self.meter, self.rng)
            evidence = prefer_estimate(estimated, evidence)
        earlier = state.batches if state.has_frozen_batches else ()
        batch = Batch(posterior, evidence, self.meter.cost - start_cost)
        return replace(state, batches=(*earlier, batch), has_frozen_batches=True)

    def _conclude(self, state: AnnealState) -> tuple[State | None, Estimate]:
        if not state.schedule:
            return self.run_pilot(3 * state.size_factor)
        state, estimate = self._report(state)
        bound, pilot_value = estimate.log_upper_bound, state.pilot.evidence.log_evidence
        if bound is not None or (estimate.log_evidence or 0.0) < pilot_value - MAX_LOG_OVERESTIMATE:
            estimate = replace(estimate, log_upper_bound=max(bound or -math.inf, pilot_value + 1))
        if estimate.log_upper_bound is not None and len(state.batches) == 1:
            # The chains mix too slowly for this schedule: start again, three times as large.
            state = replace(state, schedule=None, size_factor=3 * state.size_factor)
        return state, estimate

    def _report(self, state: AnnealState) -> tuple[AnnealState, Estimate]:
        annealed = pool_evidence([batch.evidence for batch in state.batches], state.batch_efforts)
        effort = state.sample_effort + sum(state.batch_efforts)
        if not state.bridge:
            return state, create_estimate(annealed, estimate_ess(state.held_out), effort, "anneal")
        bridged = state.bridge.evidence
        is_more_precise = (
            bridged.log_evidence_se < 1.5 * annealed.log_evidence_se or not annealed.reliable
        )
        is_better = is_significantly_higher(bridged, annealed) or (
            is_more_precise and not is_significantly_higher(annealed, bridged)
        )
        uses_bridge = bridged.reliable and (is_better or not state.has_frozen_batches)
        evidence, label = (bridged, "anneal and bridge") if uses_bridge else (annealed, "anneal")
        estimate = create_estimate(evidence, 1 / sum(state.bridge.inverse_sizes), effort, label)
        return replace(state, uses_bridge=uses_bridge), estimate

    def _create_sampler(self, size_factor: float, island_count: int) -> SMCSampler:
        """Return a run of `size_factor` times the work of a pilot of 512 chains or more."""
        dimension = self.slp.space.dimension
        # In many dimensions, chains tuned on their own covariance contract, unless there are more.
        doublings = sum(dimension > factor * LOW_DIMENSION for factor in (1.5, 2.5))
        pilot = TemperingConfig(8, 64 * 2**doublings)
        config = pilot.scale(size_factor, dimension, island_count, width_exponent=0.4)
        return SMCSampler(self.slp, self.request.kernel, config, self.meter, self.rng)


def _thin(batch: Batch, max_count: int) -> Batch:
    return replace(batch, posterior=select_particles(batch.posterior, max_count=max_count))


def _get_bound(pilot: Estimate) -> float:
    assert pilot.log_upper_bound is not None
    return pilot.log_upper_bound


def _raise_bound(pilot: Estimate, sampled: Evidence) -> Estimate:
    """Return a pilot's estimate with its upper bound raised to cover the evidence `sampled`."""
    bound = max(_get_bound(pilot), sampled.log_evidence + 3 * min(sampled.log_evidence_se, 1.0))
    value = max(pilot.log_evidence or 0.0, sampled.log_evidence if sampled.reliable else -math.inf)
    return replace(pilot, log_evidence=value, log_upper_bound=bound)
