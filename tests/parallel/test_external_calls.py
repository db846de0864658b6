"""The calls of an external function are spread over an executor's workers."""

import importlib
import os
import signal
import threading
import time

import numpy as np
import pytest

import upix
from checks import assert_evidence
from parallel.test_executors import SharedExecutor, processes  # noqa: F401
from upix import ModelError, call_external, dist, factor, model, sample
from upix.executors import Processes, Threads
from upix.parallel import auto
from upix.parallel.module_state import collect_module_globals

pytestmark = pytest.mark.usefixtures("processes")


@model
def program(function, *arguments, batched=False):
    x = sample("x", dist.Normal(0, 1))
    factor("likelihood", call_external(function, x, *arguments, batched=batched))


def log_and_sleep(x, directory, seconds):
    with open(f"{directory}/{os.getpid()}-{threading.get_ident()}", "a") as file:
        file.writelines(f"{value!r}\n" for value in np.ravel(x).tolist())
    time.sleep(seconds)
    return -(x**2) / 2


def read_calls(directory):
    """Return the arguments that each thread of each process was called with."""
    return {path.name: path.read_text().split() for path in directory.iterdir()}


def assert_each_call_is_counted_once(result, directory):
    points = [x for calls in read_calls(directory).values() for x in calls]
    assert len(points) == len(set(points)) == result.external_call_count


def assert_equals_serial_run(result, batched=False):
    problem = program(lambda x: -(x**2) / 2, batched=batched)
    expected = upix.infer(problem, executor="serial", tolerance=0.05)
    assert result.log_evidence == expected.log_evidence
    assert result.external_call_count == expected.external_call_count
    assert_evidence(result, -np.log(2) / 2)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("executor", [SharedExecutor(), Threads(2)], ids=["processes", "threads"])
def test_workers_share_the_calls_of_one_slp(executor, batched, tmp_path):
    for worker in SharedExecutor.workers if isinstance(executor, SharedExecutor) else ():
        worker.start()
    problem = program(log_and_sleep, str(tmp_path), 0.02 if batched else 2e-4, batched=batched)
    result = upix.infer(problem, executor=executor, tolerance=0.05)
    assert_equals_serial_run(result, batched)
    assert_each_call_is_counted_once(result, tmp_path)
    shares = [len(x) / result.external_call_count for x in read_calls(tmp_path).values()]
    assert sum(share > 0.1 for share in shares) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_picklable", [True, False])
def test_auto_starts_workers_for_a_slow_function(is_picklable, tmp_path, monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    lock, parent = None if is_picklable else threading.Lock(), os.getpid()
    session = auto.Auto(bytes_per_worker=1).open()

    def is_slow():
        is_waiting = len(read_calls(tmp_path)) < 3 if is_picklable else True
        return is_waiting and not any(worker._stopped for worker in session.workers)

    def simulate(x, _):
        return log_and_sleep(x, tmp_path, 0.1 * (tmp_path.with_suffix(".slow")).exists())

    def monitor_calls():
        while is_slow() and not session._closed.wait(0.05):
            pass
        tmp_path.with_suffix(".slow").unlink()

    class Executor:
        def open(self):
            return session

    tmp_path.with_suffix(".slow").touch()
    (thread := threading.Thread(target=monitor_calls)).start()
    result = upix.infer(program(simulate, lock), executor=Executor(), tolerance=0.05)
    thread.join()
    assert_equals_serial_run(result)
    assert_each_call_is_counted_once(result, tmp_path)
    process_ids = {int(name.partition("-")[0]) for name in read_calls(tmp_path)}
    assert len(process_ids - {parent}) == 2 * is_picklable


def test_an_error_in_a_worker_shows_the_arguments():
    parent = os.getpid()

    def simulate(x):
        return 1 / (os.getpid() == parent)

    with pytest.raises(ModelError, match=r"ZeroDivisionError.*call was simulate\(np.float64\(-?\d"):
        upix.infer(program(simulate), executor=SharedExecutor())


def test_a_function_that_does_not_pickle_is_named():
    with pytest.raises(ModelError, match=r"function <lambda> cannot be sent.*serial"):
        upix.infer(program(lambda x, _: -x * x, threading.Lock()), executor=SharedExecutor())


@pytest.mark.filterwarnings("ignore::upix.ConvergenceWarning")
def test_max_seconds_holds_to_about_one_call(tmp_path):
    for worker in SharedExecutor.workers:
        worker.start()
    problem = program(log_and_sleep, str(tmp_path), 0.3)
    upix.infer(problem, executor=SharedExecutor(), max_seconds=1.5)
    assert all(len(calls) <= 1.5 / 0.3 + 2 for calls in read_calls(tmp_path).values())


def test_ctrl_c_starts_no_further_call(tmp_path):
    parent = os.getpid()

    def simulate(x):
        if sum(map(len, read_calls(tmp_path).values())) >= 4 and not marker.exists():
            marker.touch()
            os.kill(parent, signal.SIGINT)
        return log_and_sleep(x, tmp_path, 0.3)

    marker = tmp_path.with_suffix(".sent")
    with pytest.raises(upix.Interrupted):
        upix.infer(program(simulate), executor=SharedExecutor())
    assert sum(map(len, read_calls(tmp_path).values())) <= 8


SIMULATOR_SOURCE = """
import numpy as np
SETTINGS, UNUSED, is_ready = {"precision": 1.0}, 1, False

def get_precision():
    global is_ready
    is_ready = True
    return SETTINGS["precision"]

class Simulator:
    def __call__(self, x):
        return -get_precision() * np.square(x) / 2 if is_ready or get_precision() else 0
"""


def test_a_worker_gets_module_settings_that_changed_after_the_import(tmp_path, monkeypatch):
    (tmp_path / "configured_simulator.py").write_text(SIMULATOR_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("configured_simulator")
    module.SETTINGS["precision"] = 8.0
    expected = {("configured_simulator", "SETTINGS"): {"precision": 8.0}}
    assert collect_module_globals([module.Simulator()]) == expected
    executor = Processes(1)
    result = upix.infer(program(module.Simulator()), executor=executor, tolerance=0.05)
    assert_evidence(result, -np.log(9) / 2)
