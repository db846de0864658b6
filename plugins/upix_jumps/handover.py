"""When the default method stops inferring SLPs one by one, and runs chains over whole traces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from upix.analysis import mask_unused
from upix.api import (
    SLP,
    Draws,
    Estimate,
    FactorGraph,
    Handover,
    Request,
    Route,
    Space,
    Standings,
    Target,
    Unsuitable,
    draw_prior,
    log_sum,
)
from upix_exact import summed_out
from upix_importance import (
    LikelihoodWeighting,
    Multimodal,
    TemperedImportance,
    fit_unimodal,
    has_narrow_peaks,
    is_differentiable,
)
from upix_jumps.tempered import TemperedChains, find_growth
from upix_methods import Auto

# After the routes that need no annealing, and before those that do.
_ROUTE_PRIORITY = 45
# About as many as the chains start from.
_PRIOR_DRAW_COUNT = 128


@dataclass(frozen=True, kw_only=True)
class HandoverThresholds:
    """Any one of these signs means that inferring each SLP is the slower way, or has no end."""

    #: Minus the log prior probability of one prior run's path, which estimates their entropy.
    max_path_surprisal: float = 12.0
    #: An SLP that is not smooth or has several modes has this dimension, and a count this range.
    min_dimension: int = 5
    min_count_range: int = 6
    #: The only SLP has this many binary latents, which mask coefficients or cannot be summed out.
    min_indicator_count: int = 12
    #: Among this many SLPs of a tree this deep, the later half has this many times the evidence.
    min_slp_count: int = 16
    min_depth: int = 6
    max_evidence_growth: float = 20.0
    #: Paths with no latent to infer are more than this and than 1 / tolerance², and their weights
    #: are as diffuse as `min_slp_count` equal ones. Chains take seconds, as staging these would.
    min_path_count: int = 4096
    #: In a model with a count, the nominal nanoseconds that further visits are expected to take.
    max_remaining_cost: float = 2e10
    #: In a loop with guards, the cost of all visits above which runs from the prior are tried.
    min_loop_cost: float = 1e9
    #: With external code, the calls that the chains take for a warm-up and for each effective draw.
    warm_up_calls: float = 2e5
    calls_per_effective_draw: float = 1e3

    def estimate_chain_calls(self, tolerance: float) -> float:
        return max(self.warm_up_calls, self.calls_per_effective_draw * 0.25 / tolerance**2)

    def get_max_remaining_cost(self, slp: SLP, tolerance: float) -> float:
        if not slp.densities.likelihood.external_call_count:
            return self.max_remaining_cost
        return slp.densities.likelihood.cost(round(self.estimate_chain_calls(tolerance)), False)


@dataclass(frozen=True)
class AutoJumps(Auto):
    """Method "auto": `Auto` in each SLP, unless chains that move between SLPs are quicker."""

    handover: HandoverThresholds = field(default_factory=HandoverThresholds)

    def __post_init__(self) -> None:
        super().__post_init__()
        method = _HandoverMethod(self.handover)
        route = Route(_ROUTE_PRIORITY, method, method.applies, "its structure is large")
        loop = _LoopHandover(self.handover)
        loop_route = Route(_ROUTE_PRIORITY, loop, loop.applies, "it is a loop over discrete sites")
        routes = {**self.routes, "rjmcmc": route, "forward": loop_route}
        if (external := routes.get("external")) and external.method == TemperedImportance():
            routes["external"] = replace(external, method=_BudgetedImportance(method))
        ordered = sorted(routes.items(), key=lambda item: item[1].priority)
        object.__setattr__(self, "routes", dict(ordered))

    def choose_sampler(
        self, standings: Standings, waiting: Sequence[SLP], request: Request
    ) -> TemperedChains | LikelihoodWeighting | None:
        if not _allows_chains(request) or not waiting:
            return None
        limits, slp = self.handover, waiting[0]
        if _prefers_forward_runs(standings, waiting, request, limits):
            return LikelihoodWeighting(limits.max_remaining_cost)
        is_chosen = (
            request.context == "forced"
            or (not standings and _compute_surprisal(slp) > limits.max_path_surprisal)
            or _is_still_rising(standings, waiting, limits)
            or _has_many_exact_slps(standings, waiting, request.tolerance, limits)
            or (
                request.expected_remaining_cost > limits.max_remaining_cost
                and _get_count_range(slp) > 1
                # Chains start from the prior, and would lose a mode that only a search finds.
                and not any(
                    x.estimate.diagnostics.get("method") == Multimodal.label for x in standings
                )
                and request.expected_remaining_cost
                > limits.get_max_remaining_cost(slp, request.tolerance)
            )
        )
        return TemperedChains(needs_evidence=bool(slp.path)) if is_chosen else None


@dataclass(frozen=True)
class _HandoverMethod:
    limits: HandoverThresholds

    def applies(self, slp: SLP, request: Request) -> bool:
        if not _allows_chains(request) or slp.failure:
            return False
        space, limits = summed_out(slp).space, self.limits
        if not slp.path:
            # Summing out an indicator leaves its coefficient a mixture of prior and posterior.
            return _count_binary(space) >= limits.min_indicator_count or (
                _count_binary(slp.space) >= limits.min_indicator_count
                and mask_unused(slp).is_masked
            )
        return (
            space.dimension >= limits.min_dimension
            and _get_count_range(slp) >= limits.min_count_range
            and not _has_separate_components(slp)
        )

    def advance(self, slp: SLP, state: Any, request: Request) -> NoReturn:
        marginal, meter = summed_out(slp), request.meter()
        draws = draw_prior(marginal.latents, _PRIOR_DRAW_COUNT, request.rng())
        if not (meter.run(marginal.densities.likelihood, *draws.values())[0] > -np.inf).any():
            raise Unsuitable("no prior draw has positive likelihood, so chains could not start")
        if has_narrow_peaks(marginal, meter, request.rng()):
            raise Unsuitable("births from the prior would miss the peaks of its likelihood")
        target = Target.of(marginal, meter)
        if slp.path and is_differentiable(marginal) and fit_unimodal(target, meter, request.rng()):
            raise Unsuitable("it is smooth with one mode, so annealing is quick")
        raise Handover(f"{slp} is left to chains over whole traces")

    def draws(self, slp: SLP, state: Any) -> NoReturn:
        raise NotImplementedError("no visit finishes, so there is no state")


@dataclass(frozen=True)
class _LoopHandover:
    """Annealing into the guards of a loop moves discrete latents one by one, which is slow."""

    limits: HandoverThresholds

    def applies(self, slp: SLP, request: Request) -> bool:
        is_loop = len(slp.guards) >= self.limits.min_depth and not slp.failure
        return is_loop and _allows_chains(request) and any(x.is_discrete for x in slp.latents)

    def advance(self, slp: SLP, state: Any, request: Request) -> NoReturn:
        if not LikelihoodWeighting(self.limits.min_loop_cost).is_suitable(slp.registry, request):
            raise Unsuitable("whole runs from the prior are too costly")
        raise Handover(f"{slp} is left to runs from the prior")

    def draws(self, slp: SLP, state: Any) -> NoReturn:
        raise NotImplementedError("no visit finishes, so there is no state")


@dataclass(frozen=True)
class _BudgetedImportance:
    """The route for external code, which leaves an SLP to the chains once they take fewer calls."""

    handover: _HandoverMethod

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        budget = math.inf
        if not state and slp.path and self.handover.applies(slp, request):
            # The calls grow with the count, so this SLP is taken to stand for several such.
            limits = self.handover.limits
            budget = limits.estimate_chain_calls(request.tolerance) / limits.min_count_range
        return TemperedImportance(budget).advance(slp, state, request)

    def draws(self, slp: SLP, state: Any) -> Draws:
        return TemperedImportance().draws(slp, state)


def _allows_chains(request: Request) -> bool:
    """They would leave a strategy that the user named unused."""
    return not (request.needs_slp_estimates or request.kernel or request.estimator)


def _prefers_forward_runs(
    standings: Standings, waiting: Sequence[SLP], request: Request, limits: HandoverThresholds
) -> bool:
    """Return whether the SLPs of a loop with guards cost more than likelihood weighting would.

    Only while the search goes on: later visits go to the few SLPs that have weight.
    """
    if request.context == "forced":
        cost, is_loop = math.inf, any(slp.guards for slp in waiting)
    else:
        new_slps = [slp for slp in waiting if slp.path not in standings]
        efforts = [entry.estimate.effort for entry in standings]
        cost = sum(efforts) * (1 + len(new_slps) / max(len(efforts), 1))
        is_loop = cost > limits.min_loop_cost and any(
            len(slp.guards) >= limits.min_depth for slp in new_slps
        )
    # The margin keeps the noise of this one batch from starting a sampler that then gives up.
    sampler = LikelihoodWeighting(min(cost, limits.max_remaining_cost / 4))
    return is_loop and sampler.is_suitable(waiting[0].registry, request)


def _count_binary(space: Space) -> int:
    return int((space.is_discrete & (space.upper - space.lower == 1)).sum())


def _compute_surprisal(slp: SLP) -> float:
    """One improbable decision is no sign of many paths, so it takes several."""
    terms = (site.log_prob for site in slp.sites if site.role == "pinned" and len(slp.path) > 2)
    return -sum(float(term.value.sum()) for term in terms if term.is_constant)


def _get_count_range(slp: SLP) -> float:
    """Return the most values that any count of components in `slp` can take."""
    counts = find_growth(slp).counts
    bounds = [site.bounds for site in slp.sites if site.name in counts]
    return max((float(high - low) + 1 for low, high in bounds), default=0.0)


def _has_separate_components(slp: SLP) -> bool:
    """Return whether each factor reads at most one of the several elements that grow with a count.

    The count alone then assigns the data to them, as a period does, and a jump reassigns all data.
    """
    locate = find_growth(slp).locate
    sites = [site for site in slp.latents if locate(site.name, (0,) * len(site.value.shape))[2]]
    if sum(site.value.size for site in sites) < 2:
        return False
    graph = FactorGraph(slp, sites)
    return all(len(x) < 2 for term in graph.terms for x in graph.dependence.scopes(term.node).flat)


def _has_many_exact_slps(
    standings: Standings, waiting: Sequence[SLP], tolerance: float, limits: HandoverThresholds
) -> bool:
    """Return whether the weight is spread over more paths without latents than chains would run.

    A path of zero weight is a sign of hard constraints, which chains may be unable to cross.
    """
    is_exact = all(math.isinf(entry.estimate.effective_size) for entry in standings)
    if not (standings and is_exact and all(x.log_evidence > -math.inf for x in standings)):
        return False
    if any(slp.latents or slp.path in standings for slp in waiting):
        return False
    surprisal = float(np.median([_compute_surprisal(slp) for slp in waiting]))
    return bool(
        standings.weights @ standings.weights < 1 / limits.min_slp_count
        and surprisal > math.log(max(limits.min_path_count, 1 / tolerance**2))
    )


def _is_still_rising(
    standings: Standings, waiting: Sequence[SLP], limits: HandoverThresholds
) -> bool:
    """A chain of decisions, as a loop makes, has as many SLPs as its depth. A tree has far more."""
    if len(standings) < limits.min_slp_count or all(slp.path in standings for slp in waiting):
        return False
    slps = [entry.slp for entry in standings]
    depths = {len(slp.path) for slp in slps}
    is_branching = max(depths) >= limits.min_depth and len(slps) >= 2 * len(depths)
    if not is_branching or all(math.isinf(entry.estimate.effective_size) for entry in standings):
        return False
    earlier, later = map(log_sum, np.array_split([entry.log_evidence for entry in standings], 2))
    return bool(later - earlier > math.log(limits.max_evidence_growth))
