"""One scheduler for every kind of worker, which also retries the tasks of lost workers."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from upix.devices.placement import cancellation
from upix.graph.external.batch import CallBatch
from upix.graph.external.counting import CallCounter, current_counter
from upix.plugins.task import Outcome, Task
from upix.slp.tree import Path
from upix.timing import check_deadline

_MAX_ATTEMPTS = 3
type Job = Task | CallBatch
"""What a worker runs. Each is a callable with no arguments."""


class WorkerLost(RuntimeError):
    """A worker died. Its task is run again, and this reaches the user only if that never ends."""


class Worker(Protocol):
    """Runs one task at a time. A thread of the pool calls `start` and `run`, and waits on them."""

    def start(self) -> None:
        """Become ready. Called before the first task, and again after a `WorkerLost`."""

    def run(self, task: Job) -> Any:
        """Return `task()`."""

    def stop(self) -> None:
        """Terminate, from another thread, so that `start` or `run` returns at once."""


class Pool:
    """A `Session` over workers, each started only once there is a task for it.

    An SLP returns to the worker that has compiled it, unless that one is busy and another idle.
    With `caller_works`, the calling thread works too and takes over from any worker that
    fails, for whatever reason.

    If the model calls an external function, tasks run in the calling thread, and the workers
    make the calls.
    """

    def __init__(self, workers: Sequence[Worker] = (), caller_works: bool = False) -> None:
        self.workers, self.caller_works = list(workers), caller_works
        self.has_external_function = False
        #: The estimated duration of all external calls submitted so far, on one worker.
        self.planned_call_seconds = 0.0
        self._threads: list[threading.Thread] = []
        self._closed, self._changed = threading.Event(), threading.Condition()
        # Workers are identified by their index, and the calling thread by -1.
        self._affinity: dict[Path, int] = {}
        self._busy: set[int] = set()
        self._waiting: defaultdict[int | None, deque[int]] = defaultdict(deque)
        self._tasks: Sequence[Job] = ()
        self._call_counter: CallCounter | None = None
        #: The workers that have started and not failed, and those of them that are in `run`.
        self._ready: set[int] = set()
        self._running: set[int] = set()
        self._unread_count = 0
        self._finished: dict[int, Any] = {}
        self._failure_counts: Counter[int] = Counter()
        self._start_errors: list[BaseException] = []

    @property
    def is_idle(self) -> bool:
        """Whether every submitted job has had its result read."""
        return not self._unread_count

    def map(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Yield the outcome of each task, in order. The task of a lost worker is run again."""
        if self.has_external_function:
            return (task() for task in tasks)
        self._submit(tasks)
        return map(self._wait_for_outcome, range(len(tasks)))

    def map_calls(self, batches: Sequence[CallBatch]) -> list[list[Any]]:
        """Return the results of each batch. After an exception, no batch is left running."""
        try:
            self._submit(batches)
            return list(map(self._wait_for_outcome, range(len(batches))))
        finally:
            with self._changed:
                self._waiting.clear()
                while self._running:
                    self._changed.wait(0.1)
                    self._waiting.clear()
                self._finished.clear()
                self._busy.discard(-1)
                self._unread_count = 0

    def close(self) -> None:
        """Stop the workers, and wait for their threads."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        for worker in self.workers:
            worker.stop()
        for thread in self._threads:
            thread.join()

    def add(self, worker: Worker) -> None:
        """Add a worker, from any thread."""
        with self._changed:
            if not self._closed.is_set():
                self.workers.append(worker)
                self._start_threads()

    def _submit(self, tasks: Sequence[Job]) -> None:
        with self._changed:
            self._tasks, self._failure_counts, self._unread_count = tasks, Counter(), len(tasks)
            self._call_counter = current_counter.get()
            for index, task in enumerate(tasks):
                owner = None if isinstance(task, CallBatch) else self._affinity.get(task.slp.path)
                self._waiting[owner].append(index)
            self._start_threads()
            self._changed.notify_all()

    def _wait_for_outcome(self, index: int) -> Any:
        task = self._tasks[index]
        while True:
            with self._changed:
                if isinstance(task, CallBatch):
                    check_deadline()
                elif self._cancel_if_overdue(index, task):
                    self._finished[index] = Outcome(None, None)
                if index in self._finished:
                    break
                if not self.caller_works and len(self._start_errors) == len(self._threads):
                    raise self._start_errors[0]
                # A call that holds the GIL would keep the pool's threads from feeding the workers.
                is_working = self.caller_works and not (isinstance(task, CallBatch) and self._ready)
                if not is_working or (own_index := self._dequeue_task(-1)) is None:
                    # Some systems deliver Ctrl-C only between waits.
                    self._changed.wait(0.1)
                    continue
            self._store_outcome(-1, own_index, self._tasks[own_index]())
        self._unread_count -= 1
        if isinstance(outcome := self._finished.pop(index), BaseException):
            raise outcome
        return outcome

    def _cancel_if_overdue(self, index: int, task: Task) -> bool:
        """A task that no worker has taken by its deadline does not wait for one to start."""
        if time.time() > task.request.deadline:
            for queue in self._waiting.values():
                if index in queue:
                    queue.remove(index)
                    return True
        return False

    def _start_threads(self) -> None:
        for worker_index in range(len(self._threads), min(len(self.workers), len(self._tasks))):
            thread = threading.Thread(target=self._run_worker, args=(worker_index,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def _dequeue_task(self, worker_index: int) -> int | None:
        """A worker's next task: its own, or a new one, or the last of a busy worker's."""
        if queue := self._waiting[worker_index] or self._waiting[None]:
            index = queue.popleft()
        elif queue := max((self._waiting[other] for other in self._busy), key=len, default=deque()):
            index = queue.pop()
        else:
            return None
        self._busy.add(worker_index)
        if not isinstance(task := self._tasks[index], CallBatch):
            self._affinity[task.slp.path] = worker_index
        self._changed.notify_all()
        return index

    def _store_outcome(self, worker_index: int, index: int, outcome: Any) -> None:
        with self._changed:
            self._running.discard(worker_index)
            self._busy.discard(worker_index)
            self._finished[index] = outcome
            self._changed.notify_all()

    def _run_worker(self, worker_index: int) -> None:
        """A worker's thread. One that leaves stays busy, so that the others take its tasks."""
        cancellation.set(self._closed)
        worker = self.workers[worker_index]
        while self._start_worker(worker) and self._run_tasks(worker_index, worker):
            pass

    def _start_worker(self, worker: Worker) -> bool:
        for _ in range(1 if self.caller_works else _MAX_ATTEMPTS):
            try:
                worker.start()
                return True
            except Exception as error:
                failure = error
        with self._changed:
            self._start_errors.append(failure)
            self._changed.notify_all()
        return False

    def _run_tasks(self, worker_index: int, worker: Worker) -> bool:
        """Run tasks until the worker fails or the pool closes. True if it should start again."""
        while True:
            with self._changed:
                self._ready.add(worker_index)
                while (
                    not self._closed.is_set()
                    and (index := self._dequeue_task(worker_index)) is None
                ):
                    self._changed.wait()
                if self._closed.is_set():
                    return False
                self._running.add(worker_index)
            assert index is not None
            current_counter.set(self._call_counter)
            try:
                self._store_outcome(worker_index, index, worker.run(self._tasks[index]))
            except BaseException as error:
                if self.caller_works:
                    self._requeue(worker_index, index)
                    worker.stop()
                    return False
                if not isinstance(error, WorkerLost):
                    self._store_outcome(worker_index, index, error)
                elif self._failure_counts[index] + 1 < _MAX_ATTEMPTS:
                    self._requeue(worker_index, index)
                    return not self._closed.is_set()
                else:
                    label = _describe_job(self._tasks[index])
                    error.add_note(f"{_MAX_ATTEMPTS} workers in turn died on {label}.")
                    self._store_outcome(worker_index, index, error)

    def _requeue(self, worker_index: int, index: int) -> None:
        with self._changed:
            self._ready.discard(worker_index)
            self._running.discard(worker_index)
            self._failure_counts[index] += 1
            self._waiting[None].appendleft(index)
            self._changed.notify_all()


def _describe_job(job: Job) -> str:
    if not isinstance(job, CallBatch):
        return f"the SLP {job.slp.label}"
    first_call = job.function.format_call([x[0] for x in job.arrays])
    return f"{job.size} external call(s), of which the first was {first_call}"


def check_count(name: str, count: int | None) -> None:
    """Raise `ValueError` unless `count` is None or a positive integer."""
    if count is not None and (not isinstance(count, int) or count < 1):
        raise ValueError(f"{name} must be a positive integer or None, not {count!r}")
