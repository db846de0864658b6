"""The built-in routes of the default method, and the thresholds that choose among them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix.api import (
    SLP,
    Capabilities,
    Draws,
    Estimate,
    Method,
    Request,
    Route,
    Unsuitable,
    normalised,
)
from upix.graph import ancestors
from upix_estimators import PriorProposal, get_trivial_estimate
from upix_exact import Exact, SummedOut, TruncatedCounts, list_unbounded_counts
from upix_importance import (
    AdaptiveImportance,
    Importance,
    LatentGaussian,
    Multimodal,
    TemperedImportance,
    build_funnel_proposals,
    build_group_proposal,
    build_laplace_proposal,
    has_independent_groups,
    is_conditionally_concave,
    is_costly,
    is_expensive_and_small,
    is_laplace_applicable,
    is_large_and_smooth,
    is_very_costly,
    may_oscillate,
)
from upix_methods.anneal import Anneal
from upix_numerics import compute_ess

# In more dimensions, the few thousand prior draws of route "costly" are too sparse to find modes.
_MAX_COSTLY_DIMENSION = 4


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """What the routes of `Auto` are chosen by. Costs are in a meter's nominal nanoseconds."""

    #: The most table entries that variable elimination may visit, which takes some seconds.
    max_exact_work: float = 2.0**28
    #: About what an annealed pilot costs on a small SLP, and so what prior draws may cost.
    annealing_cost: float = 1e8
    #: The ESS that prior draws must reach within that cost.
    min_prior_ess: float = 150.0
    #: The least ESS per draw from a fitted proposal.
    min_efficiency: float = 0.05
    #: Prior draws are compared with a pilot of the last route once they are expected to cost this
    #: many annealed pilots, and give way if its ESS per cost is `min_speedup` times theirs.
    comparison_cost_factor: float = 15.0
    min_speedup: float = 4.0

    def get_annealing_cost(self, slp: SLP) -> float:
        """Return the cost, which grows with the dimension where guards rule out gradients."""
        growth = np.clip(slp.space.dimension / 20, 1.0, 3.0) if slp.guards else 1.0
        return float(self.annealing_cost * growth**2)


def create_routes(thresholds: Thresholds) -> dict[str, tuple[str, Route]]:
    """Return each built-in route by name, with the plugin that must be on for it to be used."""
    efficiency = thresholds.min_efficiency
    laplace = build_laplace_proposal, build_funnel_proposals
    groups = AdaptiveImportance("groups integrated out", (build_group_proposal,), efficiency)
    one_mode = AdaptiveImportance("one mode", laplace, efficiency)
    tempered = TemperedImportance()
    exact, prior = Exact(max_work=thresholds.max_exact_work), PriorPilot(thresholds)
    counts, latent = TruncatedCounts(tempered), LatentGaussian()
    return {
        "exact": ("exact", Route(10, exact, _is_discrete, "all latents are discrete")),
        "external": ("importance", _create_route(15, tempered, is_expensive_and_small, _EXPENSIVE)),
        "prior": ("importance", Route(20, prior, _is_any, "the prior covers the posterior")),
        "counts": ("exact", _create_route(22, counts, _has_counts, _COUNTS)),
        "latent Gaussian": ("importance", _create_route(25, latent, is_large_and_smooth, _LARGE)),
        "groups": ("blocks", _create_route(30, groups, has_independent_groups, _GROUPS)),
        "laplace": ("importance", _create_route(40, one_mode, _is_smooth, _SMOOTH)),
        "modes": ("importance", _create_route(47, Multimodal(), may_oscillate, "it oscillates")),
        "funnel": ("importance", _create_route(48, latent, _is_funnel, _FUNNEL)),
        "costly": ("importance", _create_route(49, tempered, _is_costly_and_small, _COSTLY)),
        "marginal anneal": ("exact", Route(50, SummedOut(Anneal()), _may_sum_out, _LAST_RESORT)),
        "anneal": ("methods", Route(60, Anneal(), _is_any, _LAST_RESORT)),
    }


_EXPENSIVE = "it calls external code or an iterative solver"
_COUNTS = "its unbounded counts can be summed out"
_LARGE = "it is smooth, with one mode in many dimensions"
_GROUPS = "it has many independent groups"
_SMOOTH = "it is smooth, with one mode"
_FUNNEL = "it is log-concave given a few shared parameters"
_COSTLY = "its density is costly, in few dimensions"
_LAST_RESORT = "no cheaper route suits it"
_TOO_FEW = "too few prior draws have weight, or they miss a mode"


def _create_route(
    priority: float, method: Method, suits: Callable[[SLP], bool], condition: str
) -> Route:
    """Return the route of a `method` that fits a proposal."""
    return Route(priority, method, functools.partial(_may_fit_proposal, suits), condition)


def _may_fit_proposal(suits: Callable[[SLP], bool], slp: SLP, request: Request) -> bool:
    """A fitted proposal would leave a kernel or an estimator that the user named unused."""
    return not (request.kernel or request.estimator or get_trivial_estimate(slp)) and suits(slp)


def _is_any(slp: SLP, request: Request) -> bool:
    return True


def _is_discrete(slp: SLP, request: Request) -> bool:
    return bool(slp.latents) and all(site.is_discrete for site in slp.latents)


def _has_counts(slp: SLP) -> bool:
    """A sampler moves a few counts well enough, but many pin the parameters that they share."""
    return sum(site.value.size for site in list_unbounded_counts(slp)) >= 4


def _is_smooth(slp: SLP) -> bool:
    """The gradient of a loop takes seconds to compile, which the route "costly" saves."""
    has_loop = any(x.kind == "scan" for x in ancestors(slp.densities.joint.outputs))
    needs_gradient = is_costly(slp) and not (has_loop and _is_costly_and_small(slp))
    return is_laplace_applicable(slp, needs_gradient)


def _is_costly_and_small(slp: SLP) -> bool:
    return slp.space.dimension <= _MAX_COSTLY_DIMENSION and is_very_costly(slp)


def _is_funnel(slp: SLP) -> bool:
    """A large one has had this method already."""
    return is_conditionally_concave(slp) and not is_large_and_smooth(slp)


def _may_sum_out(slp: SLP, request: Request) -> bool:
    """The user's kernel may be meant for the discrete sites, or name them."""
    return not request.kernel or Capabilities.of(request.kernel).continuous_only


def _passes_screening(slp: SLP, thresholds: Thresholds, request: Request) -> bool:
    """Where a first batch of 256 prior draws exhausts the budget, 32 must have an ESS over 4."""
    if get_trivial_estimate(slp):
        return True
    if slp.densities.likelihood.cost(256, False) < thresholds.annealing_cost:
        return True
    _, log_weights = PriorProposal().draw(slp, 32, request.meter(), request.rng())
    return bool(compute_ess(normalised(log_weights)) > 4)


@dataclass(frozen=True)
class PriorPilot:
    """`Importance`, if it is reliable within the cost of an annealed pilot."""

    thresholds: Thresholds

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        if not state and not _passes_screening(slp, self.thresholds, request):
            raise Unsuitable(_TOO_FEW)
        attempt_count, budget = 0 if state else 2, self.thresholds.get_annealing_cost(slp)
        state, estimate = Importance().advance(slp, state, request)
        for attempt in range(attempt_count):
            size = estimate.effective_size
            effort = estimate.effort * self.thresholds.min_prior_ess / max(size, 1.0)
            if size <= 3 or effort >= budget:
                # Where annealing is expensive, a few more draws may yet show a usable ESS.
                effort = (budget - 2 * self.thresholds.annealing_cost) / 16 - estimate.effort
            if estimate.log_upper_bound is None or effort <= 0:
                break
            further = replace(request, effort=effort, entropy=(*request.entropy, attempt))
            state, estimate = Importance().advance(slp, state, further)
        if estimate.log_upper_bound is not None:
            raise Unsuitable(_TOO_FEW)
        return state, estimate

    def draws(self, slp: SLP, state: Any) -> Draws:
        return Importance().draws(slp, state)
