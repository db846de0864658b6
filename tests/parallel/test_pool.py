"""The scheduler, on fake workers."""

import contextlib
import math
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upix.api import Pool, WorkerLost


class FakeTask:
    def __init__(self, name):
        self.slp = SimpleNamespace(path=(name,), label=f"job {name}")
        self.request = SimpleNamespace(deadline=math.inf)

    def __call__(self):
        return self.slp.path[0]


class FakeWorker:
    """Dies on the calls, counted from zero, that are in `failing_calls`."""

    def __init__(self, failing_calls=(), barrier=None):
        self.failing_calls, self.barrier, self.seen, self.starts = failing_calls, barrier, [], 0

    def start(self):
        self.starts += 1

    def run(self, task):
        self.seen.append(task())
        if len(self.seen) - 1 in self.failing_calls:
            raise WorkerLost("died")
        if self.barrier:
            self.barrier.wait(60)
        return task()

    def stop(self):
        pass


def collect_outcomes(pool, names):
    return list(pool.map([FakeTask(name) for name in names]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rounds=st.lists(st.lists(st.integers(0, 9), unique=True), max_size=4),
    failing_calls=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=2),
    count=st.integers(1, 4),
    caller_works=st.booleans(),
)
def test_outcomes_are_in_order_whichever_worker_is_lost(rounds, failing_calls, count, caller_works):
    workers = [FakeWorker([call for who, call in failing_calls if who == n]) for n in range(count)]
    threads = threading.active_count()
    with contextlib.closing(Pool(workers, caller_works)) as pool:
        assert [collect_outcomes(pool, names) for names in rounds] == rounds
    assert threading.active_count() <= threads


def test_an_slp_returns_to_its_worker():
    barrier = threading.Barrier(3)
    workers = [FakeWorker(barrier=barrier) for _ in range(3)]
    with contextlib.closing(Pool(workers)) as pool:
        for names in ([0, 1, 2], [2, 0, 1], [1, 2, 0], [2, 1, 0]):
            collect_outcomes(pool, names)
    assert [len(set(worker.seen)) for worker in workers] == [1, 1, 1]


def test_an_idle_worker_steals_tasks_from_a_busy_one():
    workers = [FakeWorker(), FakeWorker()]
    with contextlib.closing(Pool(workers)) as pool:
        collect_outcomes(pool, [0])
        collect_outcomes(pool, [1])
        assert [worker.starts for worker in workers] == [1, 0]
        workers[0].barrier = workers[1].barrier = threading.Barrier(2)
        assert collect_outcomes(pool, [0, 1]) == [0, 1]


def test_a_task_that_kills_every_worker_is_an_error():
    worker = FakeWorker(failing_calls=range(100))
    with contextlib.closing(Pool([worker])) as pool, pytest.raises(WorkerLost, match="job 7"):
        collect_outcomes(pool, [7])
    assert worker.seen == [7, 7, 7]


class FailingWorker(FakeWorker):
    def start(self):
        raise OSError("no room")


def test_workers_that_cannot_start_are_an_error_only_if_all_are_so():
    with contextlib.closing(Pool([FailingWorker(), FakeWorker()])) as pool:
        assert collect_outcomes(pool, range(4)) == [0, 1, 2, 3]
    with (
        contextlib.closing(Pool([FailingWorker()] * 2)) as pool,
        pytest.raises(OSError, match="room"),
    ):
        collect_outcomes(pool, range(4))
