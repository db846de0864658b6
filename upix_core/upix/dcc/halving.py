"""Schedulers, which allocate work among the opened SLPs before the tolerance does."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol, runtime_checkable

from upix.errors import PluginError
from upix.plugins.loop_protocols import Effort
from upix.plugins.standings import Standings
from upix.slp.tree import Path


@runtime_checkable
class Scheduler(Protocol):
    def allocate(self, standings: Standings) -> dict[Path, Effort]:
        """The next round's visits. With none, work goes where the tolerance needs it."""


@dataclass(frozen=True)
class Halving:
    """Successive halving (Karnin et al. 2013), for any method.

    Each round keeps the best `1 / factor` of the SLPs by estimated log Z and multiplies the work
    on them by `factor`, until `survivors` are left. The run then goes on to its tolerance, so an
    SLP that was dropped comes back if its upper bound says that it may matter.
    """

    survivors: int = 10
    factor: float = 2.0

    def __post_init__(self) -> None:
        if not isinstance(self.survivors, Integral) or self.survivors < 1:
            raise ValueError(f"survivors must be a positive integer, not {self.survivors!r}")
        if not isinstance(self.factor, Real) or not 1 < self.factor < math.inf:
            raise ValueError(f"factor must be a number above 1, not {self.factor!r}")

    def allocate(self, standings: Standings) -> dict[Path, Effort]:
        # An SLP's visit count is its round, so there is no state, and SLPs opened later catch up.
        cohort = [entry for entry in standings if entry.log_evidence > -math.inf]
        cohort.sort(key=lambda entry: -entry.log_evidence)
        survivor_count, visits = len(cohort), 1
        while survivor_count > self.survivors:
            survivor_count = max(
                self.survivors, min(survivor_count - 1, math.ceil(survivor_count / self.factor))
            )
            efforts = {
                entry.slp.path: Effort(*[entry.estimate.effort * (self.factor - 1)] * 2)
                for entry in cohort[:survivor_count]
                if entry.visits == visits and entry.estimate.effective_size < math.inf
            }
            if efforts:
                return efforts
            visits += 1
            cohort = [entry for entry in cohort if entry.visits >= visits]
        return {}


def resolve_scheduler(choice: Any) -> Scheduler | None:
    if choice is None or (isinstance(choice, Scheduler) and not isinstance(choice, type)):
        return choice
    if choice == "halving":
        return Halving()
    raise PluginError(f'scheduler must be "halving" or an object such as Halving(), not {choice!r}')
