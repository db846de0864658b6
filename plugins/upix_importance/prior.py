"""Method "importance": draws from the prior, weighted by their likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from upix.api import SLP, Draws, Estimate, Meter, Posterior, Request, Target, resample_systematic
from upix_estimators import (
    PriorProposal,
    WeightedSample,
    create_estimate,
    extend_sample,
    get_trivial_draws,
    get_trivial_estimate,
    prefer_estimate,
)
from upix_exact import summed_out
from upix_importance.search.multistart import has_missed_mode, is_near_maximum
from upix_importance.search.refutation import find_missed_modes, search_again


@dataclass(frozen=True)
class ImportanceState:
    sample: WeightedSample
    effort: float
    #: Whether a search has found no mode that the draws miss. It first runs once there are enough.
    has_passed_search: bool = False


@dataclass(frozen=True)
class Importance:
    """The cheapest method where the prior covers the posterior, and inefficient where it does not.

    The estimate stays provisional while a mode can be found that no draw has hit.
    """

    def advance(
        self, slp: SLP, state: ImportanceState | None, request: Request
    ) -> tuple[ImportanceState | None, Estimate]:
        if trivial := get_trivial_estimate(slp):
            return None, trivial
        meter, rng = request.meter(), request.rng()
        state = state or ImportanceState(WeightedSample(), 0.0)
        sample = extend_sample(slp, PriorProposal(), state.sample, request.effort, meter, rng)
        state = replace(state, sample=sample, effort=state.effort + meter.cost)
        evidence = sample.estimate_evidence()
        if evidence.reliable:
            is_missing = _misses_mode(slp, state, evidence.log_evidence, request, meter, rng)
            state = replace(state, has_passed_search=not is_missing)
            evidence = replace(evidence, reliable=state.has_passed_search)
        if request.estimator and evidence.reliable:
            draws = sample.draws()
            particles = Target.of(slp, meter).evaluate(slp.space.unconstrain(draws.values))
            posterior = Posterior(particles, draws.weights, np.arange(len(draws.weights)) % 64)
            estimated = request.estimator.estimate(slp, posterior, state.effort, meter, rng)
            evidence = prefer_estimate(estimated, evidence)
        estimate = create_estimate(evidence, sample.effective_size, state.effort, "importance")
        max_log_likelihood = slp.densities.log_likelihood_bound
        if estimate.log_upper_bound is None or max_log_likelihood == math.inf:
            return state, estimate
        # The rule of three: a region that no draw has hit has a prior mass under 3 / count.
        log_unseen = math.log(3 / sample.count) + max_log_likelihood
        bound = float(np.logaddexp(estimate.log_upper_bound, log_unseen))
        return state, replace(estimate, log_upper_bound=bound)

    def draws(self, slp: SLP, state: ImportanceState | None) -> Draws:
        return state.sample.draws() if state else get_trivial_draws(slp)


def _misses_mode(
    slp: SLP,
    state: ImportanceState,
    log_evidence: float,
    request: Request,
    meter: Meter,
    rng: np.random.Generator,
) -> bool:
    # Weights are likelihoods here, and this saves building the density in most cases.
    if is_near_maximum(slp, state.sample.log_weights.max(keepdims=True)):
        return False
    # A search would flip an indicator at once, and never reach a mode behind its worse value.
    slp = summed_out(slp)

    def get_draws() -> tuple[np.ndarray, np.ndarray]:
        draws = state.sample.draws()
        rows = resample_systematic(draws.weights, 512, rng)
        positions = slp.space.unconstrain({name: x[rows] for name, x in draws.values.items()})
        return positions, np.full(512, 1 / 512)

    if state.has_passed_search:
        return bool(search_again(slp, get_draws, log_evidence, request, rng))
    known = Target.of(slp, meter).evaluate(get_draws()[0])
    return has_missed_mode(slp, known, meter, rng) or bool(
        find_missed_modes(slp, known, log_evidence, request, meter, rng)
    )
