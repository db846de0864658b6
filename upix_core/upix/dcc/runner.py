"""Running a batch of tasks until they finish or time is up, and saving their progress."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from upix.checkpoint.store import Checkpoint
from upix.dcc.progress import ProgressBar
from upix.dcc.running import is_overdue
from upix.devices.placement import cancellation
from upix.plugins.loop_protocols import Session
from upix.plugins.protocols import Estimate
from upix.plugins.standings import Entry
from upix.plugins.task import Outcome, Suspension, Task, TaskInterrupted
from upix.plugins.trace_protocols import Handover
from upix.sampling.draws import Draws
from upix.slp.tree import Path
from upix.timing import OutOfTime

# With a checkpoint, a running task returns its progress after this many seconds of work.
SAVE_INTERVAL = 15.0


class TaskRunner:
    def __init__(
        self,
        session: Session,
        checkpoint: Checkpoint | None,
        progress_bar: ProgressBar,
        max_seconds: float,
    ) -> None:
        self.session, self.checkpoint = session, checkpoint
        self._progress_bar, self._max_seconds = progress_bar, max_seconds
        #: The tasks of the latest batch that have not finished.
        self.unfinished: dict[Path, Task] = {}
        #: The rough draws and log Z that unfinished first visits have offered.
        self.partial_results: dict[Path, tuple[Draws, float]] = {}

    def run(
        self,
        tasks: Sequence[Task],
        status: str,
        record: Callable[[Task, Any, Estimate], Entry],
        select_batch: Callable[[list[Task]], list[Task]] = list,
    ) -> None:
        """Call `record(task, state, estimate)` for each task that finishes before its deadline.

        `select_batch` returns which of the unfinished tasks run next. Raises a task's `Handover`.
        """
        interval = SAVE_INTERVAL if self.checkpoint else None
        # The longest first, so that workers finish together.
        ordered = sorted(tasks, key=lambda task: -task.request.effort)
        self.unfinished = {x.slp.path: replace(x, save_interval=interval) for x in ordered}
        self._progress_bar.begin_round(status, len(tasks))
        if self.checkpoint:
            self.checkpoint.save_tasks(ordered)
        try:
            while batch := list(self.unfinished.values()):
                self._run_once(select_batch(batch), record)
                if self.unfinished and self.is_overdue(batch[0].request.deadline):
                    return
        except TaskInterrupted as interrupt:
            self._suspend(interrupt.task, interrupt.suspension._replace(seconds=0.0))
            raise

    def call(self, task: Task, status: str) -> tuple[Any, Estimate]:
        """Run one task, of which no progress is kept. Raises `OutOfTime` at its deadline."""
        self._progress_bar.begin_round(status, 1)
        # `choose_kernel` is a method of the loop, which cannot be sent to a worker.
        ((state, estimate),) = [task()] if task.request.choose_kernel else self.session.map([task])
        if not estimate:
            raise state if isinstance(state, Handover) else OutOfTime
        return state, estimate

    def is_overdue(self, deadline: float) -> bool:
        return is_overdue(self.session, deadline)

    def _run_once(
        self, tasks: Sequence[Task], record: Callable[[Task, Any, Estimate], Entry]
    ) -> None:
        outcomes = iter(self.session.map(tasks))
        for task, (state, estimate) in zip(tasks, outcomes, strict=True):
            if estimate:
                entry = record(task, state, estimate)
                del self.unfinished[task.slp.path]
                self.partial_results.pop(task.slp.path, None)
                if self.checkpoint:
                    self.checkpoint.save_visit(task, entry)
                self._progress_bar.finish_task()
            elif isinstance(state, Handover):
                _discard_outcomes(outcomes)
                raise state
            elif state:
                self._suspend(task, state)

    def _suspend(self, task: Task, suspension: Suspension) -> None:
        path, request = task.slp.path, task.request
        if suspension.partial and suspension.partial[1] > -math.inf:
            self.partial_results[path] = suspension.partial
        if suspension.has_advanced:
            task = replace(task, snapshots=suspension.snapshots)
        elif request.effort and suspension.seconds > self._max_seconds / 2:
            # A visit that keeps no progress must shrink until it fits into `max_seconds`.
            task = replace(task, request=replace(request, effort=request.effort / 4), snapshots=())
        else:
            return
        self.unfinished[path] = replace(
            self.unfinished[path], request=task.request, snapshots=task.snapshots
        )
        if self.checkpoint:
            self.checkpoint.save_tasks([task])


def _discard_outcomes(outcomes: Iterator[Outcome]) -> None:
    """Leave the session idle. Tasks that would run in this thread return at once."""
    (event := threading.Event()).set()
    token = cancellation.set(event)
    try:
        for _ in outcomes:
            pass
    finally:
        cancellation.reset(token)
