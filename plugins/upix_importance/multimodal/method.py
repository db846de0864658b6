"""Z and draws from modes that a search has found, with no tempering from the prior.

A mixture q starts as the Laplace fits at the modes. Chains that jump between its components reach
what those miss, q is fitted to them again, and a bridge between q and new chains gives Z. If
components are exchangeable, all this happens in one labelling of them.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from upix.api import (
    MAX_STORED,
    SLP,
    Draws,
    Estimate,
    Evidence,
    Meter,
    Particles,
    Posterior,
    Request,
    Target,
    Unsuitable,
    Values,
    create_generator,
    resample_systematic,
)
from upix_estimators import (
    POSITION,
    BridgeEstimate,
    MixtureProposal,
    WeightedSample,
    combine_draws,
    compute_bridge,
    compute_log_weights,
    create_estimate,
    extend_sample,
    flatten_chains,
    get_initial_cap,
    is_significantly_higher,
    validate_posterior,
    validate_prior,
)
from upix_importance.multimodal.enumeration import (
    MAX_MODE_COUNT,
    enumerate_modes,
    search_oscillating,
)
from upix_importance.multimodal.jumping import JumpingChains
from upix_importance.multimodal.product import ProductMixture
from upix_importance.search.domain import FundamentalDomain
from upix_importance.search.optimizer import Mode, Optimizer, create_mixture
from upix_importance.search.refutation import optimize_initial_values, search_again
from upix_numerics import MAX_DENSE_DIMENSION, StudentMixture

# Many short chains, since errors come from the spread between them; and the refits of a pilot.
_CHAIN_COUNT, _DRAW_COUNT, _MAX_PILOT_ROUNDS = 256, 3, 4
# One draw with this share of all weights limits the ESS to 10,000.
_OUTLIER_WEIGHT = 0.01


@dataclass(frozen=True)
class _FoldedProposal(MixtureProposal):
    """Weights a draw by the number of its copies inside the fundamental domain, else by zero."""

    domain: FundamentalDomain | None = None

    def draw(
        self, slp: SLP, count: int, meter: Meter, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        values, log_weights = super().draw(slp, count, meter, rng)
        if self.domain:
            meter.charge(count * self.domain.cost_per_row)
            log_weights[~self.domain.contains(slp, values[POSITION])] = -np.inf
        return values, log_weights


@dataclass(frozen=True)
class MultimodalState:
    """All positions are in `domain`, and so is the Z of `bridge`."""

    modes: tuple[Mode, ...]
    domain: FundamentalDomain | None
    proposal: ProductMixture
    sample: WeightedSample = field(default_factory=WeightedSample)
    #: The draws [chain, draw] of chains that `proposal` was not fitted to.
    trace: Particles | None = None
    bridge: BridgeEstimate | None = None
    #: The bridge's estimate with the previous proposal.
    earlier: Evidence | None = None
    #: The work since `proposal` was fitted.
    effort: float = 0.0

    @property
    def held_out(self) -> Posterior:
        assert self.trace
        return flatten_chains(self.trace)

    @property
    def evidence(self) -> Evidence:
        """Reliable once a new fit no longer raises Z, and covers most of the chains' draws."""
        assert self.bridge
        evidence = self.bridge.evidence
        is_stable = self.earlier and not is_significantly_higher(evidence, self.earlier)
        is_reliable = evidence.reliable and is_stable and evidence.diagnostics["covered"] > 0.5
        log_evidence = evidence.log_evidence + (self.domain.log_copy_count if self.domain else 0)
        return replace(evidence, log_evidence=log_evidence, reliable=bool(is_reliable))

    def collect_draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return combine_draws(self.sample, self.held_out, self.bridge)


@dataclass(frozen=True)
class Multimodal:
    """Searches along the coordinates in which the likelihood oscillates, and samples the modes.

    Raises `Unsuitable` if there is no such coordinate, or too many modes have weight.
    """

    #: The method's name in the diagnostics.
    label: ClassVar[str] = "modes and bridge"

    def advance(
        self, slp: SLP, state: MultimodalState | None, request: Request
    ) -> tuple[MultimodalState, Estimate]:
        meter, rng = request.meter(), request.rng()
        if state:
            return _Visit(slp, request, meter, rng).refine(state)
        validate_prior(slp, rng)
        points = search_oscillating(Optimizer(Target.of(slp, meter), rng), request, meter)
        return _Visit(slp, request, meter, rng).run_pilot(points, None)

    def draws(self, slp: SLP, state: MultimodalState) -> Draws:
        positions, weights, _ = state.collect_draws()
        if state.domain:
            rng = create_generator(slp.digest, len(weights))
            positions = state.domain.symmetry.shuffle(slp, positions, rng)
        return Draws(slp.space.constrain(positions), weights)


def sample_missed_modes(
    slp: SLP,
    missed: list[Mode],
    known: np.ndarray,
    evidence: Evidence,
    request: Request,
    meter: Meter,
    rng: np.random.Generator,
) -> tuple[MultimodalState, Estimate] | None:
    """Start `Multimodal` from the modes that another method's draws `known` have `missed`.

    Returns None unless its Z is higher than that method's `evidence`, or reliable and no lower.
    """
    with contextlib.suppress(Unsuitable):
        points = np.array([mode.mean for mode in missed])
        state, estimate = _Visit(slp, request, meter, rng).run_pilot(points, known)
        own = state.evidence
        is_credible = own.reliable and not is_significantly_higher(evidence, own)
        if is_credible or is_significantly_higher(own, evidence):
            return state, estimate
    return None


def sample_from_initial_values(
    slp: SLP, request: Request, meter: Meter, rng: np.random.Generator
) -> tuple[MultimodalState, Estimate] | None:
    """Start `Multimodal` from the user's values alone, if any has a positive density in `slp`."""
    if not request.context or slp.space.dimension > MAX_DENSE_DIMENSION:
        return None
    optimizer = Optimizer(Target.of(slp, meter), rng)
    points = optimize_initial_values(optimizer, request.context, optimizer.prior_positions)
    with contextlib.suppress(Unsuitable):
        return _Visit(slp, request, meter, rng).run_pilot(points, None)
    return None


class _Visit:
    def __init__(self, slp: SLP, request: Request, meter: Meter, rng: np.random.Generator) -> None:
        self.slp, self.request, self.meter, self.rng = slp, request, meter, rng
        self.optimizer = Optimizer(Target.of(slp, meter), rng)

    def run_pilot(
        self, points: np.ndarray, known: np.ndarray | None
    ) -> tuple[MultimodalState, Estimate]:
        def is_running(carry: tuple[int, MultimodalState]) -> bool:
            return carry[0] < _MAX_PILOT_ROUNDS and not carry[1].evidence.reliable

        def run_round(carry: tuple[int, MultimodalState]) -> tuple[int, MultimodalState]:
            return carry[0] + 1, self._refit(carry[1], 0.0)

        state = self.meter.run_once(lambda: self._create_state(points, known), self.rng)
        _, state = self.meter.run_while(is_running, run_round, (0, state), self.rng)
        validate_posterior(self.slp, state.held_out, self.rng)
        return self._report(state)

    def refine(self, state: MultimodalState) -> tuple[MultimodalState, Estimate]:
        slp, request, effort = self.slp, self.request, self.request.effort
        log_evidence = state.evidence.log_evidence
        if found := search_again(slp, state.collect_draws, log_evidence, request, self.rng):
            missed, known = found
            with contextlib.suppress(Unsuitable):
                return self.run_pilot(np.array([x.mean for x in (*state.modes, *missed)]), known)
        if len(modes := self._fit_outliers(state)) > len(state.modes):
            return self._report(self._refit(replace(state, modes=modes), state.effort))
        if not state.evidence.reliable:
            return self._report(self._refit(state, 2 * effort))
        if request.expected_remaining_cost > 3 * state.effort:
            state = self._refit(self._extend(state, effort / 4), effort)
            return self._report(state)
        return self._report(self._extend(state, effort))

    def _fit_outliers(self, state: MultimodalState) -> tuple[Mode, ...]:
        """Add the modes at the draws of extreme weight (Raftery and Bao 2010)."""
        positions, weights = state.sample.get_positions()
        rows = np.argsort(-weights)[:8]
        rows = rows[weights[rows] > _OUTLIER_WEIGHT]
        if not rows.size or len(state.modes) >= MAX_MODE_COUNT:
            return state.modes
        points = self.optimizer.maximize(positions[rows])
        points = state.domain.fold(self.slp, points) if state.domain else points
        return tuple(self.optimizer.fit_distinct_modes(points, len(points), state.modes))

    def _create_state(self, points: np.ndarray, known: np.ndarray | None) -> MultimodalState:
        slp, rng = self.slp, self.rng
        modes, domain = enumerate_modes(self.optimizer, points)
        mixture = create_mixture(modes)
        if known is not None:
            known = domain.fold(slp, known) if domain else known
            weights, is_discrete = np.full(len(known), 1 / len(known)), slp.space.is_discrete
            mixture = mixture.mix(StudentMixture.fit_independent(known, weights, rng, is_discrete))
        blocks = domain.list_blocks(slp) if domain else []
        product = ProductMixture(mixture, tuple((x, self._cover_block(mixture, x)) for x in blocks))
        state = MultimodalState(tuple(modes), domain, product)
        proposal = _FoldedProposal(mixture, domain)
        sample = WeightedSample()
        while sample.count < 8 * _CHAIN_COUNT:
            sample = extend_sample(slp, proposal, sample, 0.0, self.meter, rng, -math.inf)
        if not sample.batches:
            raise Unsuitable("no draw near its modes has a positive density")
        # Truncated weights (Ionides 2008), so that the chains do not all start at one draw.
        positions, weights = sample.get_positions(sample.log_total - math.log(sample.count) / 2)
        return self._restart(state, positions, weights, 0.0)

    def _cover_block(self, mixture: StudentMixture, columns: np.ndarray) -> StudentMixture:
        return mixture.marginalize(columns).mix(self.optimizer.fit_prior(columns))

    def _refit(self, state: MultimodalState, effort: float) -> MultimodalState:
        """Fit the proposal to all draws so far, and replace those by new ones."""
        assert state.bridge
        positions, weights, groups = state.collect_draws()
        size = int(np.clip(effort / 1e5, 4000, 16000))
        modes = create_mixture(state.modes)

        def fit(columns: np.ndarray | slice) -> StudentMixture:
            points, is_discrete = positions[:, columns], self.slp.space.is_discrete[columns]
            return StudentMixture.fit(points, weights, groups, is_discrete, self.rng, size)

        blocks = tuple(
            (x, fit(x).mix(self._cover_block(modes, x), 0.2)) for x, _ in state.proposal.blocks
        )
        proposal = ProductMixture(fit(slice(None)).mix(modes), blocks)
        state = MultimodalState(state.modes, state.domain, proposal, earlier=state.bridge.evidence)
        return self._restart(state, positions, weights, effort)

    def _restart(
        self, state: MultimodalState, positions: np.ndarray, weights: np.ndarray, effort: float
    ) -> MultimodalState:
        starts = positions[resample_systematic(weights, _CHAIN_COUNT, self.rng)]
        return self._extend(state, effort, self.optimizer.target.evaluate(starts))

    def _extend(
        self, state: MultimodalState, effort: float, starts: Particles | None = None
    ) -> MultimodalState:
        """Divide `effort` between the chains, which warm up first if new, and the proposal."""
        slp, meter, rng, start_cost = self.slp, self.meter, self.rng, self.meter.cost
        chains = JumpingChains(self.optimizer, state.proposal, state.domain, meter)

        def add_draws(trace: Particles) -> Particles:
            added = chains.run(trace.take(np.s_[:, -1]), _DRAW_COUNT)
            if trace.position.size > MAX_STORED:
                trace = trace.take(np.s_[:, ::2])
            return Particles(*(np.hstack(pair) for pair in zip(trace, added, strict=True)))

        if starts:
            # The warm-up also decorrelates the chains from the draws that the proposal fits.
            trace = chains.run(chains.run(starts, _DRAW_COUNT).take(np.s_[:, -1]), _DRAW_COUNT)
        else:
            assert state.trace
            trace = state.trace
        # The chains' share of the effort follows their share of the variance.
        bridge = state.bridge
        variances = np.add(bridge.inverse_sizes, bridge.variances) if bridge else np.array([3, 1])
        max_cost = start_cost + effort * np.fmin(variances[1] / variances.sum(), 0.8)
        trace = meter.run_while(lambda _: meter.cost < max_cost, add_draws, trace, rng)
        held_out, chain_effort = flatten_chains(trace), meter.cost - start_cost
        log_weights = compute_log_weights(slp, state.proposal, held_out, rng)  # type: ignore[arg-type]
        log_cap = bridge.log_cap if bridge else get_initial_cap(log_weights)
        proposal = _FoldedProposal(state.proposal, state.domain)  # type: ignore[arg-type]
        effort = max(chain_effort / 2, effort - chain_effort)
        sample = extend_sample(slp, proposal, state.sample, effort, meter, rng, log_cap)
        effort = state.effort + meter.cost - start_cost
        bridge = compute_bridge(sample, held_out, log_weights)
        return replace(state, sample=sample, trace=trace, bridge=bridge, effort=effort)

    def _report(self, state: MultimodalState) -> tuple[MultimodalState, Estimate]:
        assert state.bridge
        size = 1 / sum(state.bridge.inverse_sizes)
        return state, create_estimate(state.evidence, size, state.effort, Multimodal.label)
