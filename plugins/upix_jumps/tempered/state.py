"""What `TemperedChains` carries from one call to the next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from upix.api import Path
from upix_jumps.tempered.ensemble import Population
from upix_jumps.tempered.history import History
from upix_jumps.tempered.kernel import Statistics
from upix_jumps.tempered.selection import Choice

_FIRST_ROUND_SWEEPS = 12


@dataclass(frozen=True)
class Round:
    """Sums over the sweeps since the reference and the rungs last changed."""

    index: int = 0
    #: The value of `sweep_count` at which the estimate is next checked.
    next_check: int = _FIRST_ROUND_SWEEPS
    sweep_count: int = 0
    rejections: Any = 0.0
    round_trip_count: int = 0
    #: The largest ESS since the last estimate that was not trusted.
    max_size: float = 0.0
    #: log Z and its standard error in the round before.
    previous_evidence: tuple[float, float] = (-math.inf, math.inf)

    @property
    def min_length(self) -> int:
        """The sweeps in which step sizes adapt, and after which a refit may follow."""
        return _FIRST_ROUND_SWEEPS << self.index

    def add(self, sweep_count: int, statistics: Statistics) -> Round:
        return replace(
            self,
            sweep_count=self.sweep_count + sweep_count,
            rejections=self.rejections + statistics.rejections.mean(axis=0),
            round_trip_count=self.round_trip_count + int(statistics.round_trip_counts.sum()),
        )

    def create_next(self, evidence: tuple[float, float]) -> Round:
        return Round(self.index + 1, self.min_length, previous_evidence=evidence)

    def has_risen(self, evidence: tuple[float, float]) -> bool:
        """Return whether log Z is significantly above the last round's, so mass is being found."""
        (new, new_error), (old, old_error) = evidence, self.previous_evidence
        return new - old > 2 * math.hypot(new_error, old_error)


@dataclass(frozen=True)
class TemperedState:
    choice: Choice
    #: The starting values of the sites that decisions pin.
    starts: Mapping[str, np.ndarray]
    group_count: int
    population: Population | None = None
    stage_count: int = 0
    history: History = field(default_factory=History)
    round: Round = field(default_factory=Round)
    #: In nominal nanoseconds: all work, and the latest sweep.
    cost: float = 0.0
    sweep_cost: float = 0.0
    #: The state of the user's kernel in each SLP, and the part of `cost` that it has taken.
    kernel_states: dict[Path, Any] = field(default_factory=dict)
    kernel_cost: float = 0.0
    #: From `Meter.get_savings`, so that a program stays on an accelerator from call to call.
    savings: dict[int, float] = field(default_factory=dict)
