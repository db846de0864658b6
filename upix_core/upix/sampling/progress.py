"""The progress inside one task, from which a later call of that task continues.

A task is deterministic. So it is resumed by running it again, while each of its loops skips to the
state that it last reached. Only the code between loops is repeated.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from upix.sampling.draws import Draws
from upix.timing import OutOfTime


class Snapshot(NamedTuple):
    """A loop's `state` after its latest step, or None before the first."""

    #: Identifies the loop by the conditions at its entry.
    key: Any
    state: Any = None


class Progress:
    """The snapshots of a task's loops, in order of entry. A step supersedes the loops inside it.

    The task is suspended after a step once `deadline` passes, or `save_interval` seconds after its
    first new step. With no `save_interval`, nothing is recorded.
    """

    def __init__(
        self,
        snapshots: Iterable[Snapshot] = (),
        save_interval: float | None = None,
        deadline: float = math.inf,
    ) -> None:
        self.snapshots, self.has_advanced = list(snapshots), False
        self.is_recording = save_interval is not None
        #: Computes rough draws and log Z, for a run that ends before any visit has finished.
        self.compute_partial: Callable[[], tuple[Draws, float] | None] = lambda: None
        self._save_interval, self._deadline, self._cursor = save_interval or 0.0, deadline, 0

    def enter_loop(self, key: Any) -> int:
        """Return the index of this loop's snapshot, which is a saved one only if `key` matches."""
        index, self._cursor = self._cursor, self._cursor + 1
        if index >= len(self.snapshots) or self.snapshots[index].key != key:
            self.snapshots[index:] = [Snapshot(key)]
        return index

    def record_step(self, index: int, state: Any) -> None:
        self.snapshots[index:] = [self.snapshots[index]._replace(state=state)]
        self._cursor = index + 1
        if not self.has_advanced:
            self.has_advanced = True
            self._deadline = min(self._deadline, time.time() + self._save_interval)
        if time.time() > self._deadline:
            raise OutOfTime


#: That of the task which this thread is running.
current_progress: ContextVar[Progress | None] = ContextVar("current_progress", default=None)
