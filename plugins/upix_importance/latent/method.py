"""Importance sampling from a conditional Laplace fit, with remedies where weights degenerate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from upix.api import (
    SLP,
    Draws,
    Estimate,
    Meter,
    Posterior,
    Request,
    Target,
    Unsuitable,
    compute_log_mean,
    normalised,
    resample_systematic,
)
from upix.graph import ancestors
from upix_estimators import (
    POSITION,
    WeightedSample,
    create_estimate,
    estimate_ess,
    extend_sample,
    validate_posterior,
    validate_prior,
)
from upix_importance.adaptive.funnels import FUNNEL_DIMENSIONS
from upix_importance.adaptive.groups import (
    GroupProposal,
    fit_group_proposal,
    has_independent_groups,
)
from upix_importance.adaptive.method import is_covered
from upix_importance.budget import is_costly
from upix_importance.latent.annealing import Annealer
from upix_importance.latent.conditional import MAX_SHARED_COUNT, find_shared
from upix_importance.latent.conflict import has_prior_conflict
from upix_importance.latent.marginal import find_marginal_mode
from upix_importance.latent.proposal import ConditionalProposal
from upix_importance.latent.tabulated import TabulatedProposal
from upix_importance.properties import is_differentiable, is_log_concave
from upix_importance.search.multistart import has_missed_mode
from upix_importance.search.refutation import check_for_missed_modes
from upix_numerics import MAX_DENSE_DIMENSION, BandedForm

# The pilot's ESS, and the ESS per draw below which annealing is cheaper than more draws.
_PILOT_ESS, _MIN_EFFICIENCY = 120, 0.15
# Each refit costs a pilot. A mixture that still fails gives way to annealing.
_MAX_REFIT_COUNT = 3

type _Sampler = ConditionalProposal | TabulatedProposal | GroupProposal | Annealer
_LABELS = {
    ConditionalProposal: "conditional Laplace fit",
    TabulatedProposal: "tabulated conditionals",
    GroupProposal: "groups integrated out",
    Annealer: "conditional Laplace fit, annealed",
}


def is_large_and_smooth(slp: SLP) -> bool:
    """Return whether `LatentGaussian` applies, and other fitted proposals would be too costly."""
    if not _has_local_coordinates(slp):
        return False
    if slp.space.dimension < FUNNEL_DIMENSIONS.stop:
        return is_costly(slp) and has_independent_groups(slp)
    return slp.space.dimension > MAX_DENSE_DIMENSION or bool(find_shared(slp).size)


def is_conditionally_concave(slp: SLP) -> bool:
    """Return whether the local coordinates are log-concave, given one or more shared ones."""
    if not _has_local_coordinates(slp):
        return False
    shared = set(find_shared(slp).tolist())
    given = tuple(site for site in slp.latents if slp.space.slices[site.name].start in shared)
    return bool(given) and is_log_concave(slp, given)


def may_miss_dominant_mode(
    slp: SLP, get_draws: Callable[[], Draws], rng: np.random.Generator
) -> bool:
    """Return whether `LatentGaussian` may find a mode of more mass than that of these draws."""
    if not _has_local_coordinates(slp) or not find_shared(slp).size:
        return False
    draws = get_draws()
    rows = resample_systematic(draws.weights, 64, rng)
    positions = slp.space.unconstrain({name: x[rows] for name, x in draws.values.items()})
    return has_prior_conflict(slp, np.median(positions, axis=0), rng)


def _has_local_coordinates(slp: SLP) -> bool:
    if slp.space.dimension <= MAX_SHARED_COUNT or not is_differentiable(slp):
        return False
    # A large matrix of the latents, as in a Gaussian process, has axes that change with them.
    nodes = ancestors(slp.densities.joint.outputs)
    if any(node.kind == "cholesky" and node.shape[-1] > MAX_SHARED_COUNT for node in nodes):
        return False
    return len(find_shared(slp)) <= MAX_SHARED_COUNT


@dataclass(frozen=True)
class LatentGaussianState:
    #: The fit that `sampler` was derived from.
    proposal: ConditionalProposal
    sampler: _Sampler
    sample: WeightedSample = field(default_factory=WeightedSample)
    #: Under annealing: the weights of all chains, and each island's log Z and ESS.
    chain_weights: WeightedSample = field(default_factory=WeightedSample)
    islands: tuple[tuple[float, float], ...] = ()
    effort: float = 0.0
    refit_count: int = 0

    @property
    def effective_size(self) -> float:
        if not self.islands:
            return self.sample.effective_size
        log_evidences, sizes = np.transpose(self.islands)
        return float(1 / (normalised(log_evidences) ** 2 / sizes).sum())

    @property
    def independent_sample(self) -> WeightedSample:
        return self.chain_weights if self.islands else self.sample

    @property
    def efficiency(self) -> float:
        return self.independent_sample.efficiency


@dataclass(frozen=True)
class LatentGaussian:
    """Z and draws for a smooth posterior with one mode in many dimensions, or else `Unsuitable`."""

    def advance(
        self, slp: SLP, state: LatentGaussianState | None, request: Request
    ) -> tuple[LatentGaussianState, Estimate]:
        meter, rng, is_pilot = request.meter(), request.rng(), state is None
        visit = _Visit(Target.of(slp, meter), request.tolerance, meter, rng)
        state = visit.extend(state, request.effort) if state else visit.run_pilot()
        if state.efficiency < _MIN_EFFICIENCY and state.refit_count < _MAX_REFIT_COUNT:
            state = visit.refit(state)
        if state.efficiency < _MIN_EFFICIENCY / 3:
            # The pilot has not seen the rare large weights.
            stage_count = state.sampler.stage_count if isinstance(state.sampler, Annealer) else 1
            state = visit.start_annealing(state.proposal, 4 * stage_count)
        check_for_missed_modes(slp, state.sample, request, meter, rng, is_pilot)
        evidence, label = state.independent_sample.estimate_evidence(), _LABELS[type(state.sampler)]
        return state, create_estimate(evidence, state.effective_size, state.effort, label)

    def draws(self, slp: SLP, state: LatentGaussianState) -> Draws:
        return state.sample.constrain(slp)


@dataclass(frozen=True)
class _Visit:
    target: Target
    tolerance: float
    meter: Meter
    rng: np.random.Generator

    def run_pilot(self) -> LatentGaussianState:
        target, slp, meter, rng = self.target, self.target.slp, self.meter, self.rng
        if not _has_local_coordinates(slp):
            raise Unsuitable("it is not smooth in many local coordinates under a few shared ones")
        validate_prior(slp, rng)
        mode = meter.run_once(lambda: find_marginal_mode(target, meter, rng), rng)
        proposal = meter.run_once(
            lambda: ConditionalProposal.create(target, mode, self.tolerance, rng), rng
        )
        particles = target.evaluate(proposal.draw(slp, 128, meter, rng)[0][POSITION])
        validate_posterior(slp, Posterior(particles, np.full(128, 1 / 128), np.arange(128)), rng)
        if not is_log_concave(slp) and has_missed_mode(slp, particles, meter, rng):
            raise Unsuitable("it has several modes")
        variance = proposal.estimate_variance(target, rng)
        states = self._iterate_pilots(proposal, variance, particles.position)
        efficient = (state for state in states if state.efficiency > _MIN_EFFICIENCY)
        return next(efficient, None) or self.start_annealing(proposal, 2 * max(variance, 1.0))

    def refit(self, state: LatentGaussianState) -> LatentGaussianState:
        """Start again with a mixture that also covers the large weights of a longer sample."""
        if not isinstance(state.sampler, ConditionalProposal) or not state.sampler.mixture:
            return state
        proposal = state.sampler.refit_mixture(*state.sample.get_positions(), self.rng)
        return replace(self._fill_pilot(proposal, proposal), refit_count=state.refit_count + 1)

    def start_annealing(
        self, proposal: ConditionalProposal, stage_count: float
    ) -> LatentGaussianState:
        arguments = self.target, proposal, stage_count, self.meter, self.rng
        annealer = self.meter.run_once(lambda: Annealer.tune(*arguments), self.rng)
        return self._fill_pilot(proposal, annealer)

    def extend(self, state: LatentGaussianState, effort: float) -> LatentGaussianState:
        """Add draws that cost about `effort`, and one batch or island at least."""
        sampler, meter, rng = state.sampler, self.meter, self.rng
        start_cost, island_count = meter.cost, len(state.islands)

        def is_running(state: LatentGaussianState) -> bool:
            return len(state.islands) == island_count or meter.cost - start_cost < effort

        if not isinstance(sampler, Annealer):
            sample = extend_sample(self.target.slp, sampler, state.sample, effort, meter, rng)
            state = replace(state, sample=sample)
        else:
            state = meter.run_while(is_running, self._add_island, state, rng)
        return replace(state, effort=state.effort + meter.cost - start_cost)

    def _iterate_pilots(
        self, proposal: ConditionalProposal, variance: float, positions: np.ndarray
    ) -> Iterator[LatentGaussianState]:
        """Yield a sample from each way that needs no annealing, the cheapest first."""
        target, meter, rng, form = self.target, self.meter, self.rng, proposal.mode.layout.form
        max_efficiency, mode = math.exp(-variance), proposal.mode
        is_diagonal = isinstance(form, BandedForm) and not form.bandwidth
        if max_efficiency > _MIN_EFFICIENCY and (state := self._adapt(proposal, max_efficiency)):
            yield state
        if is_diagonal and (
            tables := meter.run_once(lambda: TabulatedProposal.fit(target, mode, rng), rng)
        ):
            yield self._fill_pilot(proposal, tables)
        if not has_independent_groups(target.slp):
            return
        if groups := meter.run_once(lambda: fit_group_proposal(target, positions, rng), rng):
            yield self._fill_pilot(proposal, groups)

    def _adapt(
        self, proposal: ConditionalProposal, max_efficiency: float
    ) -> LatentGaussianState | None:
        """Refit the mixture until it loses little of `max_efficiency`, and covers the posterior."""
        for remaining in reversed(range(_MAX_REFIT_COUNT + 1 if proposal.mixture else 1)):
            state = self._fill_pilot(proposal, proposal)
            if not state.efficiency:
                break
            if remaining and state.efficiency < max_efficiency / 2:
                positions, weights = state.sample.get_positions()
            else:
                # Weights cannot show a tail that no draw reaches, but chains enter it.
                island = Annealer(proposal, 1, 3).run_island(self.target, self.meter, self.rng)
                positions, _, log_weights = island.posterior.particles
                weights = island.posterior.weights
                if is_covered(state.sample, log_weights, self.tolerance):
                    return state
            if remaining:
                proposal = proposal.refit_mixture(positions, weights, self.rng)
        return None

    def _fill_pilot(self, proposal: ConditionalProposal, sampler: _Sampler) -> LatentGaussianState:
        state = LatentGaussianState(proposal, sampler)
        while (sample := state.independent_sample).effective_size < _PILOT_ESS:
            if sample.count > _PILOT_ESS / _MIN_EFFICIENCY:
                break
            state = self.extend(state, 0.0)
        return state

    def _add_island(self, state: LatentGaussianState) -> LatentGaussianState:
        assert isinstance(state.sampler, Annealer)
        log_weights, posterior, _ = state.sampler.run_island(self.target, self.meter, self.rng)
        log_evidence = compute_log_mean(log_weights)
        draws = {POSITION: posterior.particles.position}
        equal_log_weights = np.full(len(posterior.weights), log_evidence)
        return replace(
            state,
            sample=state.sample.extend(draws, equal_log_weights, self.rng),
            chain_weights=state.chain_weights.extend({}, log_weights, self.rng),
            islands=(*state.islands, (log_evidence, estimate_ess(posterior))),
        )
