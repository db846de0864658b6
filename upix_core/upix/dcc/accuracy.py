"""The error bounds that `tolerance` sets, and the allocation of work that meets them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.plugins.loop_protocols import Allocator, Combiner, Effort
from upix.plugins.protocols import Estimate
from upix.plugins.standings import Standings
from upix.slp.slp import SLP
from upix.slp.tree import Path

# The SLPs of highest Z get a log Z accurate enough for Bayes factors, whatever their weights.
_TOP_SLP_COUNT, _TOP_SLP_MAX_SE = 5, 0.25
# A fraction of the allowed variance, so that noise in the errors seldom forces another round.
_VARIANCE_TARGET = 0.88
_MIN_GROWTH, _MAX_GROWTH, _MAX_VISIT_EFFORT = 1.25, 100.0, 4e9
UNFINISHED_SEARCH = "the search was not finished, so unopened SLPs may have any weight"


class _PrecisionShortfall(str):
    """The message that a standard error is above its bound."""

    __slots__ = ()


def describe_shortfalls(messages: Sequence[str]) -> dict[str, Any]:
    """Return the fields of a `Result` that say why it has not converged."""
    imprecise = (x for x in messages if isinstance(x, _PrecisionShortfall))
    return {
        "shortfalls": tuple(map(str, messages)),
        "precision_shortfalls": tuple(map(str, imprecise)),
    }


@dataclass(frozen=True)
class Goal:
    """A variance made of one part for each SLP, and a `fixed` part that no visit can reduce."""

    name: str
    parts: np.ndarray
    fixed: float
    allowed: float

    @property
    def error(self) -> float:
        return math.sqrt(self.parts.sum() + self.fixed)

    @property
    def is_met(self) -> bool:
        return self.error <= self.allowed

    def compute_growth(self, efforts: np.ndarray) -> np.ndarray:
        """The cheapest factors, none below one, on the SLPs' efforts that meet the goal."""
        growth = np.ones(len(efforts))
        if self.is_met or not self.parts.any():
            return growth
        budget = _VARIANCE_TARGET * max(self.allowed**2 - self.fixed, self.allowed**2 / 4)
        # Neyman's allocation, among those SLPs that gain by it.
        priority = np.sqrt(self.parts / efforts)
        order = np.argsort(-priority)
        remaining = budget - (self.parts.sum() - np.cumsum(self.parts[order]))
        scales = np.cumsum((priority * efforts)[order]) / np.maximum(remaining, 1e-300)
        is_sufficient = (remaining > 0) & (scales * np.append(priority[order][1:], 0.0) <= 1)
        return np.maximum(growth, priority * scales[is_sufficient.argmax()])


def list_goals(standings: Standings, tolerance: float) -> list[Goal]:
    variances, remainder_variance = standings.errors**2, standings.remainder_error**2
    sums = _split_weight_sum_variance(standings)
    return [
        Goal("a sum of SLP weights", sums, remainder_variance / 4, tolerance),
        Goal("a probability from the draws", standings.draw_variances / 4, 0.0, tolerance),
        Goal("log Z", variances + standings.common_variances, remainder_variance, 5 * tolerance),
    ]


def _split_weight_sum_variance(standings: Standings) -> np.ndarray:
    """The variance of the least certain sum of weights, split among the SLPs."""
    weights, variances = standings.weights, standings.errors**2
    order = np.argsort(-variances / np.maximum(weights, 1e-250))
    subset_weight, subset_variance = np.cumsum(weights[order]), np.cumsum(variances[order])
    worst = np.max(
        (1 - subset_weight) ** 2 * subset_variance
        + subset_weight**2 * (subset_variance[-1] - subset_variance)
    )
    worst = max(worst, standings.weight_errors.max() ** 2 - standings.remainder_error**2)
    parts = variances * (1 - weights) ** 2
    return parts * (worst / parts.sum()) if parts.any() else parts


def _find_top_slps(standings: Standings) -> np.ndarray:
    log_evidences = np.array([entry.log_evidence for entry in standings])
    indices = np.argsort(-log_evidences, kind="stable")[:_TOP_SLP_COUNT]
    return indices[log_evidences[indices] > -math.inf]


def _find_relevant_provisional(standings: Standings, tolerance: float) -> np.ndarray:
    """The provisional SLPs, except those whose upper weights sum to under `tolerance / 2`."""
    order = np.argsort(standings.upper_weights)
    is_relevant = np.zeros(len(standings), bool)
    is_relevant[order] = np.cumsum(standings.upper_weights[order]) > tolerance / 2
    is_relevant[_find_top_slps(standings)] = True
    return is_relevant & standings.provisional


def list_shortfalls(standings: Standings, tolerance: float) -> list[str]:
    """A message for each error bound that is not met."""
    messages = [
        _describe_unmet_goal(goal.name, goal.error, goal.allowed)
        for goal in list_goals(standings, tolerance)
        if not goal.is_met
    ]
    if count := _find_relevant_provisional(standings, tolerance).sum():
        messages.append(f"{count} SLP(s) that may matter have only a rough estimate")
    elif (worst := standings.log_errors[_find_top_slps(standings)].max()) > _TOP_SLP_MAX_SE:
        messages.append(
            f"a leading SLP's log Z has standard error {worst:.2g}, not {_TOP_SLP_MAX_SE}"
        )
    if unreached := _find_unreached(standings, tolerance):
        messages.append(
            f"the weight of {len(unreached)} SLP(s), such as {unreached[0].label}, is unknown and "
            "reported as zero, because no point of positive likelihood was found there (state the "
            "constraint as a comparison, or build it into the prior)"
        )
    if standings.remainder.is_unknown:
        messages.append(UNFINISHED_SEARCH)
    elif not standings.remainder.settled:
        messages.append(f"unopened SLPs may matter (estimated mass {standings.unexplored:.2g})")
    return messages


def has_unknown_weights(standings: Standings, tolerance: float) -> bool:
    """Whether an SLP of unknown evidence may outweigh all those with one."""
    is_rough = (standings.upper_weights >= 1).any()
    return bool(is_rough or standings.remainder.is_unknown or _find_unreached(standings, tolerance))


def _find_unreached(standings: Standings, tolerance: float) -> list[SLP]:
    negligible = standings.log_evidence + math.log(tolerance / 2)
    return [x.slp for x in standings if x.estimate.log_unreached_bound > negligible]


def get_probability_error(estimate: Estimate) -> float:
    """The largest standard error of a probability from a `TraceSampler`'s draws."""
    is_trusted = estimate.log_upper_bound is None and estimate.effective_size > 1
    return 0.5 / math.sqrt(estimate.effective_size if is_trusted else 1.0)


def list_sampler_shortfalls(estimate: Estimate, tolerance: float) -> list[str]:
    """`list_shortfalls` for a `TraceSampler`'s estimate."""
    if failure := estimate.diagnostics.get("failure"):
        return [failure]
    if estimate.log_upper_bound is not None:
        return ["the chains are still in warm-up, so these may not be posterior draws"]
    errors = [("a probability from the draws", get_probability_error(estimate), tolerance)]
    if estimate.log_evidence is not None:
        errors.append(("log Z", estimate.log_evidence_se, 5 * tolerance))
    return [_describe_unmet_goal(*row) for row in errors if not row[1] <= row[2]]


def _describe_unmet_goal(name: str, error: float, allowed: float) -> str:
    return _PrecisionShortfall(f"the standard error of {name} is {error:.2g}, not {allowed:.2g}")


def allocate(standings: Standings, tolerance: float) -> dict[Path, Effort]:
    """The next round's visits; none if the tolerance is met."""
    efforts = np.array([max(entry.estimate.effort, 1.0) for entry in standings])
    growth = np.max(
        [goal.compute_growth(efforts) for goal in list_goals(standings, tolerance)], axis=0
    )
    for index in _find_top_slps(standings):
        if not standings.provisional[index] and standings.log_errors[index] > _TOP_SLP_MAX_SE:
            needed = (standings.log_errors[index] / _TOP_SLP_MAX_SE) ** 2 / _VARIANCE_TARGET
            growth[index] = max(growth[index], min(needed, _MAX_GROWTH))

    is_provisional = _find_relevant_provisional(standings, tolerance)
    visits = {}
    # Provisional estimates can still change all weights, so they are refined first and alone.
    for index in np.flatnonzero(is_provisional if is_provisional.any() else growth > 1):
        effort = efforts[index]
        expected_remaining_cost = effort * (max(growth[index], _MIN_GROWTH) - 1)
        now = (
            effort if is_provisional[index] else min(expected_remaining_cost, _MAX_GROWTH * effort)
        )
        now = min(now, max(_MAX_VISIT_EFFORT, effort))
        visits[standings.entries[index].slp.path] = Effort(now, max(now, expected_remaining_cost))
    return visits


def allocate_for_combiner(
    combiner: Combiner, standings: Standings, tolerance: float
) -> dict[Path, Effort]:
    return combiner.allocate(standings, tolerance) if isinstance(combiner, Allocator) else {}
