"""Executor "auto": this process, and worker processes once they would repay their startup time."""

from __future__ import annotations

import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from upix.devices.placement import on_accelerator
from upix.parallel.devices import Devices
from upix.parallel.pool import Pool
from upix.plugins.task import Outcome, SamplerMethod, Task

# A shorter task costs the caller nearly as much to send as to run.
_MIN_REMOTE_SECONDS = 0.05
# A run whose pilots are each worth sending takes about this many times as long as its first few.
_PILOT_TIME_FACTOR = 4


@dataclass(frozen=True)
class Auto:
    """Serial for a small job; on a CPU a larger one gains processes, and on accelerators devices.

    Workers start in the background while this process goes on, and it takes over from any that
    fails, so whatever runs serially runs here.
    """

    #: About what a worker takes to import JAX, which it does on a core that would be idle.
    seconds_per_worker: float = 1.0
    #: A run shorter than this ends before a worker has repaid its start and the draws sent back.
    min_run_seconds: float = 5.0
    #: The free memory that each worker needs.
    bytes_per_worker: int = 2**30
    #: A process that gets less than this fraction of one core starts no worker.
    min_cpu_fraction: float = 0.7

    def __post_init__(self) -> None:
        for name in ("seconds_per_worker", "bytes_per_worker"):
            if not (value := getattr(self, name)) > 0:
                raise ValueError(f"{name} must be positive, not {value!r}")

    def open(self) -> Pool:
        return _GrowingPool(self, Devices().open() if on_accelerator() else None)


class _GrowingPool(Pool):
    """Clocks decide only where a task runs, which its outcome does not depend on.

    If there is a `device_pool`, it gets the tasks, and processes get only external calls.
    """

    def __init__(self, options: Auto, device_pool: Pool | None) -> None:
        super().__init__(caller_works=True)
        self._options, self._device_pool = options, device_pool
        self._start_time, self._start_cpu_time = time.perf_counter(), time.process_time()
        self._remaining_seconds = 0.0
        #: What each first visit has taken here. The loop cannot foresee that.
        self._pilot_seconds: deque[float] = deque(maxlen=8)
        # A thread of its own, so that a worker can start while the caller is in a long task.
        self._monitor = threading.Thread(target=self._monitor_load, daemon=True)
        self._monitor.start()

    def map(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        if self.has_external_function:
            return super().map(tasks)
        return self._device_pool.map(tasks) if self._device_pool else self._map_and_time(tasks)

    def _map_and_time(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        if any(isinstance(task.method, SamplerMethod) for task in tasks):
            # A sampler's calls come one at a time, so no further worker would get a task.
            self._pilot_seconds.clear()
        remaining_seconds = [task.request.expected_remaining_cost / 1e9 for task in tasks]
        # The longest task is no reason for a second worker.
        planned = sum(remaining_seconds) - max(remaining_seconds, default=0.0)
        pilots, outcomes = sum(task.state is None for task in tasks), super().map(tasks)
        for task in tasks:
            self._remaining_seconds, start = (
                planned + pilots * self._estimate_seconds_per_slp(),
                time.process_time(),
            )
            outcome = next(outcomes)
            if task.state is None:
                pilots -= 1
                self._pilot_seconds.append(time.process_time() - start)
            yield outcome

    def close(self) -> None:
        super().close()
        self._monitor.join()
        if self._device_pool:
            self._device_pool.close()

    def _estimate_seconds_per_slp(self) -> float:
        """The seconds that a new SLP is expected to take: its pilot's, and as many again."""
        # The very first pilots also import and compile, so it takes a few to tell.
        median = statistics.median_low(self._pilot_seconds) if len(self._pilot_seconds) > 2 else 0.0
        return 2 * median if median > _MIN_REMOTE_SECONDS else 0.0

    def _monitor_load(self) -> None:
        while not self._closed.wait(0.1):
            while len(self.workers) < self._compute_worker_count() and not self._closed.is_set():
                # Imported late, so that a small job does not pay for them.
                import loky
                import psutil

                from upix.parallel.processes import ProcessWorker

                count = len(self.workers) + 1
                memory_slots = psutil.virtual_memory().available // self._options.bytes_per_worker
                # The caller keeps a core, unless it only waits for external calls.
                core_count = loky.cpu_count()
                max_count = core_count - (core_count == 1 or not self.has_external_function)
                if count > min(max_count, memory_slots):
                    break
                self.add(ProcessWorker())

    def _compute_worker_count(self) -> float:
        if self.has_external_function or self._device_pool:
            # As many calls are expected to follow as there have been.
            is_long = 2 * self.planned_call_seconds > self._options.min_run_seconds
            return self.planned_call_seconds // self._options.seconds_per_worker * is_long
        used = time.process_time() - self._start_cpu_time
        if used < self._options.min_cpu_fraction * (time.perf_counter() - self._start_time):
            return 0
        # A run that has lasted is expected to last as long again.
        expected = max(
            used,
            self._remaining_seconds,
            _PILOT_TIME_FACTOR * used * bool(self._estimate_seconds_per_slp()),
        )
        # Pilots that come one at a time are followed by rounds of many.
        tasks = max(len(self._tasks), len(self._pilot_seconds) // 2)
        return min(expected // self._options.seconds_per_worker, tasks - 1) * (
            expected > self._options.min_run_seconds
        )
