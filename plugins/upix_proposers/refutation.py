"""An attempt to refute an answer, by screening far values of the counts on its heaviest path.

A value can matter only if its prior probability times the saturated likelihood does. Of the values
that remain, the most probable and the smallest are screened, up to a budget.
"""

from __future__ import annotations

import math
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from upix import ModelError
from upix.api import SLP, Meter, Path
from upix.graph import ancestors
from upix_proposers.counts import Count, find_counts
from upix_proposers.screening import estimate_screening_cost, screen_slp
from upix_proposers.tree import PriorTree

# This many values of a count are screened within `_MAX_COST`, or the run's own cost if greater.
_VALUE_COUNT, _MAX_COST = 64, 4e9
# Further values, and all those of a count of components, get this fraction of the run's cost.
_RUN_FRACTION, _MIN_COST = 0.05, 1e8
# Successive screened values of a count of components have this ratio.
_VALUE_RATIO = 1.5
# In nominal nanoseconds: staging an SLP and deriving its density, plus its statements and elements.
_SLP_COST, _STATEMENT_COST, _ELEMENT_COST = 1e7, 5e5, 100.0
# A scan ends at an SLP that takes this fraction of its budget, as SLPs may grow exponentially.
_MAX_SLP_FRACTION = 1 / 8


class _Screening(NamedTuple):
    log_evidence: float
    cost: float


class CountScreen:
    """Screens each SLP at most once, so `log_threshold` should not fall from call to call."""

    def __init__(self, tree: PriorTree) -> None:
        self._tree = tree
        self._screenings: dict[SLP, _Screening] = {}

    def find_missed_slps(
        self, best: SLP, known: Container[Path], log_threshold: float, effort: float
    ) -> dict[SLP, float]:
        """Return SLPs that differ from `best` in one count, as `upix.api.Refuter` specifies."""
        found: dict[SLP, float] = {}
        for count in find_counts(self._tree, best):
            found |= _Scan(count, known, log_threshold, effort, self._screenings).run()
        return found


class _Scan:
    """The screening of one count's values. Adds to `screenings`."""

    def __init__(
        self,
        count: Count,
        known: Container[Path],
        log_threshold: float,
        effort: float,
        screenings: dict[SLP, _Screening],
    ) -> None:
        self._count, self._known, self._log_threshold = count, known, log_threshold
        self._share, self._max_cost = max(_MIN_COST, _RUN_FRACTION * effort), max(_MAX_COST, effort)
        self._screenings, self._cost = screenings, 0.0
        self._estimates: dict[SLP, float] = {}

    def run(self) -> dict[SLP, float]:
        count = self._count
        values = count.list_values(self._known)
        if values and (log_bound := count.bound_log_likelihood()) < math.inf:
            values = [x for x in values if count.log_priors[x] + log_bound > self._log_threshold]
        if values and count.adds_components():
            self._scan_sparsely(values)
        else:
            self._scan_densely(values)
        return {slp: x for slp, x in self._estimates.items() if x > self._log_threshold}

    def _scan_densely(self, values: list[int]) -> None:
        by_size = sorted(values, key=abs)
        by_prior = sorted(by_size, key=lambda value: -self._count.log_priors[value])
        for value in dict.fromkeys(x for pair in zip(by_prior, by_size, strict=True) for x in pair):
            budget = self._max_cost if len(self._estimates) < _VALUE_COUNT else self._share
            if self._cost > budget:
                return
            self._estimate_log_evidence(value)

    def _scan_sparsely(self, values: list[int]) -> None:
        """Screen values in geometric progression, and bisect between two where log Z rises."""
        last_value = self._count.value
        for value in values:
            is_due = value > last_value and (
                value >= _VALUE_RATIO * last_value or value == values[-1]
            )
            if is_due and self._cost <= self._share:
                self._bisect([last_value, *(x for x in values if last_value < x <= value)])
                last_value = value

    def _bisect(self, values: list[int]) -> None:
        """Screen the ends of `values`, and if log Z rises between them, each half likewise."""
        first, last = map(self._estimate_log_evidence, (values[0], values[-1]))
        if last > first and len(values) > 2 and self._cost <= self._max_cost:
            self._bisect(values[: len(values) // 2 + 1])
            self._bisect(values[len(values) // 2 :])

    def _estimate_log_evidence(self, value: int) -> float:
        """Return the screened log Z at `value`, or NaN if its SLP is known."""
        slp = self._count.find_slp(value)
        if slp.path in self._known:
            return math.nan
        if slp not in self._screenings:
            self._screenings[slp] = self._screen(slp)
            slp.release()
        if slp not in self._estimates:
            self._estimates[slp], cost = self._screenings[slp]
            self._cost += cost if cost < _MAX_SLP_FRACTION * self._max_cost else math.inf
        return self._estimates[slp]

    def _screen(self, slp: SLP) -> _Screening:
        nodes = ancestors(node for statement in slp.statements for node in statement.nodes)
        meter, log_evidence = Meter(), -math.inf
        meter.charge(_SLP_COST + _STATEMENT_COST * len(slp.statements))
        meter.charge(_ELEMENT_COST * sum(node.size for node in nodes))
        # A model need not be valid at values that its author takes to be out of the question.
        with suppress(ModelError):
            if (
                slp.ending == "returned"
                and slp.densities.log_likelihood_bound > self._log_threshold
            ):
                if (cost := estimate_screening_cost(slp)) > self._max_cost:
                    return _Screening(log_evidence, cost)
                log_evidence = screen_slp(slp, self._log_threshold, meter, self._count.tree.rng)
        return _Screening(log_evidence, meter.cost)
