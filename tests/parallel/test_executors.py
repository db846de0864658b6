"""One seed gives one answer on every executor, and workers' faults lose nothing."""

import contextlib
import functools
import itertools
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import upix
from checks import assert_evidence
from parallel import subjects
from parallel.subjects import (
    DATA,
    METHODS,
    CountingExecutor,
    HookedMethod,
    digest_result,
    interrupt_after,
    is_alive,
    is_first,
    list_workers,
    run_inference,
    start_process,
    summands,
    wait_until,
)
from upix import dist, model, sample
from upix.api import Pool
from upix.executors import Devices, Processes, Threads
from upix.parallel import auto
from upix.parallel.processes import ProcessWorker


@functools.cache
def digest_serial_run(method):
    return digest_result(run_inference(method))


class PersistentWorker(ProcessWorker):
    """Outlives its pools, so that tests share its start. What it ran before must not matter."""

    def start(self):
        if not (self._process and self._process.is_alive()):
            super().start()

    def stop(self):
        pass


class SharedExecutor:
    workers = (PersistentWorker(), PersistentWorker())

    def open(self):
        return Pool(self.workers)


@pytest.fixture(scope="module")
def processes():
    yield SharedExecutor()
    for worker in SharedExecutor.workers:
        ProcessWorker.stop(worker)


def test_the_posterior_matches_its_closed_form():
    assert_evidence(run_inference(), subjects.log_evidence(DATA))


@pytest.mark.parametrize("method", METHODS)
def test_one_answer_on_every_executor(method, processes):
    for executor in (processes, Threads(3)):
        assert digest_result(run_inference(method, executor=executor)) == digest_serial_run(method)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_killed_worker_changes_no_answer(method):
    others = list_workers()

    def kill_all(number):
        for worker in set(list_workers()) - set(others) if number == 1 else ():
            worker.kill()

    assert digest_result(
        run_inference(method, executor=CountingExecutor(Processes(1), kill_all))
    ) == digest_serial_run(method)


def test_a_killed_workers_task_is_run_again(tmp_path):
    others = list_workers()

    def die_once(slp, state, request):
        if slp.path == (2,) and is_first(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    assert digest_result(
        run_inference(HookedMethod(die_once), executor=Processes(1))
    ) == digest_serial_run("importance")
    assert (tmp_path / "died").exists()
    assert list_workers() == others


def test_an_error_in_a_worker_arrives_with_its_traceback(processes):
    class Unpicklable(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def divide(*_):
        return 1 // 0

    def refuse(*_):
        raise Unpicklable("this", "that")

    for executor in (processes, "threads"):
        with pytest.raises(ZeroDivisionError) as caught:
            run_inference(HookedMethod(divide), executor=executor)
        assert "in divide" in str(caught.getrepr(style="native"))
    with pytest.raises(RuntimeError, match="Unpicklable: this and that"):
        run_inference(HookedMethod(refuse), executor=processes)


def test_a_model_error_in_a_worker_names_its_site(processes):
    @model
    def faulty():
        sample("y", dist.Normal(0.0, sample("scale", dist.Normal())), observed=0.3)

    with pytest.raises(upix.ModelError, match=r"(?s)'y'.*test_executors.py"):
        upix.infer(faulty(), executor=processes)


def test_a_worker_keeps_a_strategy_between_visits(processes, tmp_path):
    seen = []

    def count_visits(*_):
        seen.append(None)
        (tmp_path / f"{len(seen)}").touch()

    run_inference(HookedMethod(count_visits), executor=processes)
    assert (tmp_path / "2").exists()


def make_locked_model():
    lock = threading.Lock()

    @model
    def locked():
        with lock:
            summands(DATA)

    return locked()


def test_a_model_that_does_not_pickle_is_explained(processes):
    with pytest.raises(upix.ModelError, match="cannot be sent to another process"):
        upix.infer(make_locked_model(), executor=processes)


def test_a_model_that_differs_in_the_worker_is_refused(processes, monkeypatch):
    @model
    def with_a_global():
        summands(subjects.DATA)

    monkeypatch.setattr(subjects, "DATA", DATA + 1)
    with pytest.raises(upix.ModelError, match="global variable"):
        upix.infer(with_a_global(), executor=processes)


def test_auto_starts_nothing_for_a_small_job():
    # Compiling for the first time is no part of the job's size.
    expected = digest_serial_run("auto")
    executor = CountingExecutor("auto")
    assert digest_result(run_inference(executor=executor)) == expected
    assert not executor.session.workers


@pytest.fixture
def eager_auto(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    return auto.Auto(seconds_per_worker=1e-9, min_run_seconds=0.0, min_cpu_fraction=0.0)


def test_auto_shares_a_long_job_with_a_worker(eager_auto, tmp_path):
    parent, others = os.getpid(), list_workers()

    def wait_for_worker(slp, state, request):
        if os.getpid() == parent:
            wait_until((tmp_path / "helped").exists)
        (tmp_path / "helped").touch()

    assert digest_result(
        run_inference(HookedMethod(wait_for_worker), executor=eager_auto)
    ) == digest_serial_run("importance")
    assert list_workers() == others


@pytest.mark.parametrize(("seconds", "is_long"), [(0.3, True), (0.01, False)])
def test_auto_predicts_a_long_round_of_pilots(seconds, is_long, monkeypatch):
    clock = [0.0]
    fake = SimpleNamespace(process_time=lambda: clock[0], perf_counter=lambda: clock[0])
    monkeypatch.setattr(auto, "time", fake)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)

    class Pilot:
        method = None
        state, request, slp = (
            None,
            SimpleNamespace(expected_remaining_cost=0.0, deadline=np.inf),
            SimpleNamespace(path=()),
        )

        def __call__(self):
            clock[0] += seconds

    with contextlib.closing(auto.Auto().open()) as pool:
        list(itertools.islice(pool.map([Pilot()] * 400), 4))
        assert bool(pool._compute_worker_count()) == is_long


@pytest.mark.slow
def test_auto_takes_over_what_a_worker_cannot_run(eager_auto):
    others = list_workers()

    def wait_for_worker_to_stop(*_):
        wait_until(lambda: any(worker._stopped for worker in executor.session.workers))

    executor, method = CountingExecutor(eager_auto), HookedMethod(wait_for_worker_to_stop)
    result = upix.infer(make_locked_model(), method=method, executor=executor, tolerance=0.04)
    assert digest_result(result) == digest_serial_run("importance")
    assert list_workers() == others


@pytest.mark.parametrize("method", METHODS)
def test_ctrl_c_keeps_the_work_so_far(method):
    with pytest.raises(upix.Interrupted) as caught:
        run_inference(method, executor=interrupt_after(1 if method == "rjmcmc" else 2))
    result = caught.value.result
    assert not result.converged
    # A task is one SLP, or one call of a sampler over all of them.
    assert len(result.slps) == 2 or method == "rjmcmc"
    assert sum(result.pmf("count").values()) == pytest.approx(1)


def test_ctrl_c_before_any_work_is_still_a_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt) as caught:
        run_inference(executor=interrupt_after(0))
    assert caught.value.result is None


def run_forever(executor):
    def stall(slp, state, request):
        if state:
            print("stalled", flush=True)
        while state:
            time.sleep(0.01)
            request.meter().charge(0)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run_inference(
            HookedMethod(stall),
            executor=Processes(1) if executor == "one" else executor,
            tolerance=0.003,
        )
    except upix.Interrupted as interrupt:
        print("kept", len(interrupt.result.slps), len(list_workers()), threading.active_count())


posix = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")


@posix
@pytest.mark.parametrize(
    "executor", ["one", *(pytest.param(n, marks=pytest.mark.slow) for n in ("threads", "auto"))]
)
def test_a_real_ctrl_c_stops_tasks_that_would_never_end(executor):
    with start_process(run_forever, executor) as process:
        assert "stalled" in process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert subjects.read_output(process, 60)[-1] == "kept 3 0 1"


@posix
@pytest.mark.slow
def test_no_process_outlives_a_killed_run():
    with start_process(run_forever, "one") as process:
        assert "stalled" in process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        assert list_workers(process.pid)
        process.kill()
        wait_until(lambda: not any(map(is_alive, children)), 60)


def test_a_state_has_the_same_memory_layout_after_pickling():
    from upix.plugins.task import Outcome, _make_contiguous

    table = np.arange(24.0).reshape(4, 6)
    state = Outcome({"views": [table[:, ::2], table.T]}, None)
    strided, transposed = _make_contiguous(state).state["views"]
    assert strided.flags.c_contiguous
    assert np.array_equal(strided, table[:, ::2])
    assert transposed is state.state["views"][1]


@pytest.mark.parametrize(
    "make", [lambda: Processes(0), lambda: Threads(1.5), lambda: Devices([]), lambda: Devices(2)]
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be a"):
        make()
