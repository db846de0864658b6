"""What one run has found so far, and its deadline."""

from __future__ import annotations

import math
import time
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from upix.dcc.runner import TaskRunner
from upix.dcc.running import is_multi_host
from upix.dcc.sampler_run import SamplerRun
from upix.dcc.settings import Settings
from upix.graph.external.counting import CallCounter
from upix.plugins.protocols import Estimate
from upix.plugins.standings import Entry
from upix.plugins.task import SamplerMethod, Task
from upix.results.record import Round
from upix.seeds import create_generator
from upix.slp.slp import SLP, Registry
from upix.slp.tree import Path
from upix.timing import OutOfTime, Stopwatch, limit_time_to

#: A run may take this long for its first answer, or after restoring, whatever `max_seconds` is.
MIN_SECONDS = 0.6
# Of `max_seconds`, this much for each SLP is reserved for assembling the result.
_SECONDS_PER_RESULT = 5e-4
# Beyond this many SLPs, what is derived from one is dropped after each visit.
_MAX_CACHED_SLPS = 200
# The position of each name is part of the entropy of its random stream.
_STREAMS = (
    "search",
    "steps",
    "error",
    "partial",
    "sampler",
    "prior_run",
    "starting_points",
    "initial_values",
)


class RunState:
    #: Set once the executor and the checkpoint are open.
    runner: TaskRunner

    def __init__(self, registry: Registry, settings: Settings, entropy: tuple[int, ...]) -> None:
        self.registry, self.settings, self.entropy = registry, settings, entropy
        self.stopwatch, self.call_counter = Stopwatch(), CallCounter()
        self._start_time, self._min_deadline = time.time(), -math.inf
        self.entries: dict[Path, Entry] = {}
        #: The SLPs of the current round.
        self.waiting: list[SLP] = []
        self.history: list[Round] = []
        #: The limit that the run has reached, as `keyword=value`.
        self.limit: str | None = None
        self.is_searching = self.is_overdue = False
        #: Set once a `TraceSampler` has taken over.
        self.sampler_run: SamplerRun | None = None

    @property
    def has_posterior(self) -> bool:
        return any(entry.log_evidence > -math.inf for entry in self.entries.values())

    def get_entropy(self, stream: str) -> tuple[int, ...]:
        return *self.entropy, _STREAMS.index(stream)

    def create_rng(self, stream: str) -> np.random.Generator:
        return create_generator(*self.get_entropy(stream))

    def record_visit(self, task: Task, state: Any, estimate: Estimate) -> Entry:
        assert not isinstance(task.method, SamplerMethod)
        slp = task.slp
        if slp.failure and estimate.log_evidence != -math.inf:
            raise slp.failure
        visits = self.entries[slp.path].visits if slp.path in self.entries else 0
        self.entries[slp.path] = entry = Entry(slp, task.method, state, estimate, visits + 1)
        if len(self.entries) > _MAX_CACHED_SLPS:
            slp.release()
        return entry

    def get_deadline(self) -> float:
        seconds = self.settings.max_seconds
        seconds -= min(_SECONDS_PER_RESULT * len(self.entries), seconds / 4)
        seconds = seconds if self.has_posterior else max(seconds, MIN_SECONDS)
        return max(self._start_time + seconds, self._min_deadline)

    def extend_deadline(self) -> None:
        """Leave time for some progress, however long restoring a checkpoint has taken."""
        self._min_deadline = time.time() + min(self.settings.max_seconds, MIN_SECONDS)

    def check_deadline(self) -> None:
        if self.runner.is_overdue(self.get_deadline()):
            raise OutOfTime

    def limit_search(self) -> AbstractContextManager[None]:
        """Apply the deadline to work outside tasks, unless hosts must stay in step."""
        return limit_time_to(
            math.inf if is_multi_host(self.runner.session) else self.get_deadline()
        )
