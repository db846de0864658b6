"""Importance sampling with few density evaluations and no gradient, for expensive likelihoods.

Each stage draws one batch from a mixture that is fitted to all earlier points. β rises to 1 as
fast as their ESS allows. From then on each batch, weighted against its own proposal alone, is an
unbiased estimate of Z. A fixed share of the evaluations searches for modes that were missed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from upix.analysis import Guard
from upix.api import (
    SLP,
    Draws,
    Estimate,
    Particles,
    Request,
    Site,
    Target,
    Unsuitable,
    normalised,
    resample_systematic,
    validate_slp,
)
from upix.graph import EXTERNAL_CALL, ancestors
from upix_estimators import (
    POSITION,
    WeightedSample,
    create_estimate,
    draw_prior_positions,
    is_significantly_higher,
)
from upix_importance.search.optimizer import Mode
from upix_importance.search.refutation import insert_initial_values
from upix_importance.search.symmetry import Symmetry
from upix_importance.tempered.history import History
from upix_importance.tempered.proposal import SymmetrizedMixture
from upix_importance.tempered.valleys import ValleySearch
from upix_importance.truncation import find_loop_inputs
from upix_numerics import Preconditioner, StudentMixture

# This many stages take about the evaluations of an annealed pilot.
_MAX_DIMENSION, _MAX_STAGE_COUNT = 32, 192
# Below this ESS per draw the shape needs more components, so the target ESS is up to tripled.
_LOW_EFFICIENCY = 0.2
# Annealing, the alternative, reaches an ESS per evaluation of about half this.
_MIN_EFFICIENCY = 0.02
# A mixture is fitted to about this many points, so a larger ESS does not improve it.
_MAX_FITTED_ESS = 2000
# A batch whose ESS per draw is this many times another's shows that the proposal has improved.
_EFFICIENCY_RATIO = 3.0
# The search gets a quarter of all evaluations, and starts from at most this many new prior draws.
_SEARCH_COST_PER_DRAW, _MAX_SEARCH_SIZE = 1 / 3, 4096


@dataclass(frozen=True)
class TemperedState:
    history: History
    symmetry: Symmetry
    #: The β of the last stage, and the ESS per draw of its batch.
    beta: float = 0.0
    efficiency: float = 1.0
    #: The proposal of the next batch, or None if it must be fitted again.
    proposal: SymmetrizedMixture | None = None
    modes: tuple[Mode, ...] = ()
    #: The batches at β = 1, since the last restart.
    sample: WeightedSample = field(default_factory=WeightedSample)
    #: The evaluations of all stages, and those of the search, since the last restart.
    draw_count: int = 0
    search_count: int = 0
    effort: float = 0.0

    @property
    def search_budget(self) -> float:
        return _SEARCH_COST_PER_DRAW * self.draw_count - self.search_count


def is_expensive_and_small(slp: SLP) -> bool:
    """Return whether the density has an external call or a solver, and few continuous latents."""
    statements: list[Site | Guard] = [*slp.sites, *slp.guards]
    nodes = ancestors(node for statement in statements for node in statement.nodes)
    is_expensive = any(node.kind == EXTERNAL_CALL for node in nodes) or bool(find_loop_inputs(slp))
    return is_expensive and _is_small_and_continuous(slp)


def _is_small_and_continuous(slp: SLP) -> bool:
    return 0 < slp.space.dimension <= _MAX_DIMENSION and not slp.space.is_discrete.any()


@dataclass(frozen=True)
class TemperedImportance:
    """Z and weighted draws, or `Unsuitable` if mixtures do not fit the posterior."""

    #: A first visit also gives up after this many draws with no reliable sample.
    max_draw_count: float = math.inf

    def advance(
        self, slp: SLP, state: TemperedState | None, request: Request
    ) -> tuple[TemperedState, Estimate]:
        if not _is_small_and_continuous(slp):
            raise Unsuitable(f"it has discrete latents, or over {_MAX_DIMENSION} dimensions")
        state = _Visit(slp, request, self.max_draw_count).run(state, request.effort)
        evidence, size = state.sample.estimate_evidence(), state.sample.effective_size
        return state, create_estimate(evidence, size, state.effort, "adaptive importance")

    def draws(self, slp: SLP, state: TemperedState) -> Draws:
        return state.sample.constrain(slp)


class _Visit:
    def __init__(self, slp: SLP, request: Request, max_draw_count: float) -> None:
        self._slp, self._meter, self._rng = slp, request.meter(), request.rng()
        self._target, self._tolerance = Target.of(slp, self._meter), request.tolerance
        self._starting_points = request.context or ()
        # Enough for a covariance, and to keep each of a few modes.
        self._target_ess = 50 + 10 * slp.space.dimension
        self._batch_size = 3 * self._target_ess
        self._max_stage_count = min(_MAX_STAGE_COUNT, max_draw_count / self._batch_size)

    def _create_state(self) -> TemperedState:
        particles = self._draw_from_prior(self._batch_size)
        validate_slp(self._slp, self._slp.space.constrain(particles.position))
        log_density = self._target.log_density(particles)
        if np.isfinite(log_density).sum() < self._slp.space.dimension + 5:
            raise Unsuitable("too few prior draws have a positive density")
        best = particles.position[np.argsort(-log_density)[:2]]
        symmetry = Symmetry.find(self._slp, best, self._rng)
        return TemperedState(History(particles, (), particles.log_prior), symmetry)

    def run(self, state: TemperedState | None, effort: float) -> TemperedState:
        """Spend `effort`, and go on until the sample is reliable and the search has had its share.

        The effort of a state is that of its sample. The proposal improves, so the ESS that
        `effort` is meant to buy often costs less.
        """

        def is_running(state: TemperedState) -> bool:
            has_budget = state.effort < max_effort and state.sample.effective_size < max_ess
            return has_budget or not self._is_reliable(state) or self._is_search_due(state)

        def run_step(state: TemperedState) -> TemperedState:
            stage_count = len(state.history.proposals)
            if stage_count >= max_stage_count and not self._is_reliable(state):
                raise Unsuitable("no fitted proposal is efficient and covers the posterior")
            self._meter.offer_partial(lambda: self._get_partial_result(state))
            if self._is_search_due(state) and self._is_reliable(state):
                return self._search(state)
            return self._run_stage(state)

        max_stage_count = _MAX_STAGE_COUNT if state else self._max_stage_count
        state = state or self._meter.run_once(self._create_state, self._rng)
        max_effort = state.effort + effort
        max_ess = state.sample.effective_size * max_effort / max(state.effort, 1.0)
        return self._meter.run_while(is_running, run_step, state, self._rng)

    def _is_reliable(self, state: TemperedState) -> bool:
        if not state.sample.count or state.sample.efficiency < _MIN_EFFICIENCY:
            return False
        evidence, reference = (
            state.sample.estimate_evidence(),
            state.history.estimate_evidence(self._target),
        )
        return evidence.reliable and not is_significantly_higher(reference, evidence)

    def _is_search_due(self, state: TemperedState) -> bool:
        min_budget = max(2 * self._batch_size, state.search_count / 4)
        return not state.search_count or state.search_budget >= min_budget

    def _draw_from_prior(self, count: int) -> Particles:
        return self._target.evaluate(draw_prior_positions(self._slp, count, self._rng))

    def _fit_proposal(self, state: TemperedState) -> TemperedState:
        history, symmetry, beta = state.history, state.symmetry, state.beta
        if beta < 1:
            factor = np.clip(_LOW_EFFICIENCY / max(state.efficiency, _MIN_EFFICIENCY), 1, 3)
            beta = history.find_next_beta(self._target.at(beta), factor * self._target_ess)
            log_weights = history.compute_log_weights(self._target.at(beta))
            symmetry = symmetry.choose_keys(self._slp, history.particles.position, log_weights)
        mixture = history.fit_mixture(self._target.at(beta), symmetry, self._rng)
        if state.modes:
            means, factors, _ = map(np.array, zip(*state.modes, strict=True))
            log_masses = np.array([mode.log_mass for mode in state.modes])
            log_evidence = history.estimate_evidence(self._target).log_evidence
            # The fit takes a mode over once it has draws, unless the mode's share is small.
            shares = np.exp(np.minimum(log_masses - log_evidence, 0.0)).clip(0.02, 0.3)
            normals = StudentMixture.from_normals(np.log(shares), means, factors)
            mixture = mixture.mix(normals, min(shares.sum(), 0.5))
        proposal = SymmetrizedMixture(mixture, symmetry)
        return replace(state, beta=beta, symmetry=symmetry, proposal=proposal)

    def _run_stage(self, state: TemperedState) -> TemperedState:
        is_refitted, start_cost = state.proposal is None, self._meter.cost
        state = self._fit_proposal(state) if is_refitted else state
        assert state.proposal
        positions, proposal = state.proposal.sample(self._slp, self._batch_size, self._rng)
        if len(positions) < self._batch_size:
            raise Unsuitable("no key sorts its exchangeable components")
        added, sample, effort = self._target.evaluate(positions), state.sample, state.effort
        history, is_adapting = state.history, True
        log_weights = self._target.at(state.beta).log_density(added)
        log_weights = log_weights - proposal.log_density(self._slp, positions)
        log_weights = np.where(np.isfinite(log_weights), log_weights, -np.inf)
        batch = WeightedSample().extend({POSITION: positions}, log_weights, self._rng)
        if state.beta == 1:
            if is_refitted and batch.efficiency > _EFFICIENCY_RATIO * sample.efficiency:
                # The earlier batches would add more variance than they remove.
                sample, effort = batch, 0.0
            else:
                sample = sample.extend({POSITION: positions}, log_weights, self._rng)
            effort += self._meter.cost - start_cost
            is_adapting = (
                state.sample.efficiency > _EFFICIENCY_RATIO * batch.efficiency
                or history.compute_effective_size(self._target) < _MAX_FITTED_ESS
                or not self._is_reliable(replace(state, sample=sample))
            ) and len(history.proposals) < _MAX_STAGE_COUNT
        return replace(
            state,
            history=history.extend(self._slp, proposal, added) if is_adapting else history,
            proposal=None if is_adapting else proposal,
            efficiency=batch.efficiency,
            sample=sample,
            effort=effort,
            draw_count=state.draw_count + self._batch_size,
        )

    def _search(self, state: TemperedState) -> TemperedState:
        """A mode whose share exceeds half the tolerance restarts the sample and the search.

        The first search after each start also takes the user's initial values, and candidates from
        the history.
        """
        history, slp, rng = state.history, self._slp, self._rng
        size = int(np.clip(state.search_budget * 2 / 3, self._batch_size, _MAX_SEARCH_SIZE))
        start_cost, points = self._meter.cost, self._draw_from_prior(size)
        cost_per_row = (self._meter.cost - start_cost) / size
        scales = Preconditioner.fit(points.position).sd
        rows = rng.permutation(len(history.log_density_sums))[: 2 * _MAX_SEARCH_SIZE]
        reference = history.particles.take(rows)
        if not state.search_count:
            points, reference = Particles.concatenate([points, reference]), points.take(slice(0))
        (positions, weights), proposal = state.sample.get_positions(), history.proposals[-1]
        known = positions[resample_systematic(weights, self._batch_size, rng)]
        search = ValleySearch(
            self._target,
            proposal,
            state.sample.estimate_evidence().log_evidence,
            float(np.quantile(proposal.log_density(slp, known), 0.01)),
            scales,
        )
        starting_points = () if state.search_count else self._starting_points
        given = [x for x, _ in insert_initial_values(slp, starting_points, known[:1])]
        modes = search.find_modes(points, reference, np.vstack([known[:0], *given]), rng)
        if any(x.log_mass > search.log_evidence + math.log(self._tolerance / 2) for x in modes):
            return TemperedState(history, state.symmetry, 1.0, modes=(*state.modes, *modes))
        count = state.search_count + round((self._meter.cost - start_cost) / cost_per_row)
        if modes:
            state = replace(state, modes=(*state.modes, *modes), proposal=None)
        return replace(state, search_count=count)

    def _get_partial_result(self, state: TemperedState) -> tuple[Draws, float]:
        log_weights = state.history.compute_log_weights(self._target.at(state.beta))
        rows = np.flatnonzero(np.isfinite(log_weights))
        values = self._slp.space.constrain(state.history.particles.position[rows])
        log_evidence = state.history.estimate_evidence(self._target).log_evidence
        return Draws(values, normalised(log_weights[rows])), log_evidence
