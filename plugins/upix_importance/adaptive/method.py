"""Adaptive importance sampling: proposals are built until one passes the acceptance test."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from upix.api import (
    SLP,
    Draws,
    Estimate,
    Evidence,
    Meter,
    Posterior,
    Request,
    Target,
    Unsuitable,
    resample_systematic,
)
from upix_estimators import (
    MixtureProposal,
    Proposal,
    WeightedSample,
    compute_log_weights,
    create_estimate,
    extend_sample,
    flatten_chains,
    is_significantly_higher,
    validate_posterior,
    validate_prior,
)
from upix_importance.budget import scale_count
from upix_importance.search.multistart import has_missed_mode
from upix_importance.search.refutation import check_for_missed_modes
from upix_kernels import HMC, Chains, Tuning
from upix_numerics import Preconditioner


class Candidate(NamedTuple):
    """A proposal, with the means to check that it covers the posterior."""

    proposal: Proposal
    #: The number of coordinates that it was fitted in.
    dimension: int
    #: For a `MixtureProposal`, the scales by which chains can explore from its draws.
    preconditioner: Preconditioner | None = None
    #: An independent estimate of Z.
    reference: Evidence | None = None


#: Yields the candidates that it can fit to a posterior, the cheapest first.
type Builder = Callable[[Target, Meter, np.random.Generator], Iterator[Candidate]]


@dataclass(frozen=True)
class AdaptiveState:
    proposal: Proposal
    sample: WeightedSample
    #: The least ESS per draw at which the proposal is kept.
    min_efficiency: float
    effort: float = 0.0


@dataclass(frozen=True)
class AdaptiveImportance:
    """Z and weighted draws from the best proposal of `builders`, or else `Unsuitable`.

    Attributes:
        label: The method's name in the diagnostics.
        builders: Tried in order.
        min_efficiency: The least ESS per draw that is accepted. Past 32 dimensions it falls as
            one over their square, since annealing, the alternative, slows down likewise.
        sufficient_efficiency: With this ESS per draw, no further candidate is built.
    """

    label: str
    builders: tuple[Builder, ...]
    min_efficiency: float = 0.05
    sufficient_efficiency: float = 0.15

    def advance(
        self, slp: SLP, state: AdaptiveState | None, request: Request
    ) -> tuple[AdaptiveState, Estimate]:
        meter, rng, is_pilot = request.meter(), request.rng(), state is None
        if state:
            state = _extend(slp, state, request.effort, meter, rng)
        else:
            state = self._run_pilot(Target.of(slp, meter), request.tolerance, meter, rng)
        if not state or state.sample.efficiency <= state.min_efficiency:
            raise Unsuitable("no fitted proposal is efficient and covers the posterior")
        evidence, size = state.sample.estimate_evidence(), state.sample.effective_size
        check_for_missed_modes(slp, state.sample, request, meter, rng, is_pilot)
        return state, create_estimate(evidence, size, state.effort, self.label)

    def draws(self, slp: SLP, state: AdaptiveState) -> Draws:
        return state.sample.constrain(slp)

    def _run_pilot(
        self, target: Target, tolerance: float, meter: Meter, rng: np.random.Generator
    ) -> AdaptiveState | None:
        slp, accepted = target.slp, []
        validate_prior(slp, rng)
        for candidate in (x for build in self.builders for x in build(target, meter, rng)):
            min_efficiency = self.min_efficiency * min(1.0, 32 / max(candidate.dimension, 1)) ** 2
            state = AdaptiveState(candidate.proposal, WeightedSample(), min_efficiency)
            # Until the efficiency is known well enough. Few draws overestimate it.
            while state.sample.effective_size < 600 and state.sample.count < 4096:
                state = _extend(slp, state, 0.0, meter, rng)
                if state.sample.efficiency <= min_efficiency:
                    break
            if _is_acceptable(target, candidate, state, tolerance, meter, rng):
                accepted.append(state)
                if state.sample.efficiency > self.sufficient_efficiency:
                    break
        return max(accepted, key=lambda state: state.sample.efficiency, default=None)


def _extend(
    slp: SLP, state: AdaptiveState, effort: float, meter: Meter, rng: np.random.Generator
) -> AdaptiveState:
    start_cost = meter.cost
    sample = extend_sample(slp, state.proposal, state.sample, effort, meter, rng)
    return replace(state, sample=sample, effort=state.effort + meter.cost - start_cost)


def _is_acceptable(
    target: Target,
    candidate: Candidate,
    state: AdaptiveState,
    tolerance: float,
    meter: Meter,
    rng: np.random.Generator,
) -> bool:
    """Return whether the proposal is efficient, and no independent check finds mass it misses."""
    slp, evidence = target.slp, state.sample.estimate_evidence()
    if state.sample.efficiency <= state.min_efficiency:
        return False
    if candidate.reference and is_significantly_higher(candidate.reference, evidence, margin=1.0):
        return False
    if not (candidate.preconditioner and isinstance(candidate.proposal, MixtureProposal)):
        return True
    # Weights cannot show a tail or a funnel's neck that no draw reaches, but chains enter it.
    explored = _explore(target, candidate.preconditioner, state.sample, meter, rng)
    validate_posterior(slp, explored, rng)
    log_weights = compute_log_weights(slp, candidate.proposal.mixture, explored, rng)
    if not is_covered(state.sample, log_weights, tolerance):
        return False
    return not has_missed_mode(slp, explored.particles, meter, rng)


def is_covered(sample: WeightedSample, log_weights: np.ndarray, tolerance: float) -> bool:
    """Return whether few posterior draws have `log_weights` too high for `sample` to represent."""
    # In a sample that meets the tolerance, one draw of this weight would be worth all of it.
    log_cap = sample.log_total - math.log(sample.effective_size) + math.log(0.25 / tolerance)
    return bool(-np.expm1(-np.maximum(log_weights - log_cap, 0.0)).mean() <= tolerance / 2)


def _explore(
    target: Target,
    preconditioner: Preconditioner,
    sample: WeightedSample,
    meter: Meter,
    rng: np.random.Generator,
) -> Posterior:
    """Return the states of up to 64 HMC chains of 24 steps that start from `sample`."""
    (positions, weights), kernel = sample.get_positions(), HMC()
    starts = target.evaluate(
        positions[resample_systematic(weights, scale_count(target.slp, 64, 4), rng)]
    )
    tuning = Tuning(preconditioner, np.log(kernel.get_initial_step(len(target.block))))
    trace = Chains(kernel, target, starts, meter, rng, tuning).run(24, learning=0.5).trace
    return flatten_chains(trace)
