"""Concurrent calls of `infer` in threads share the process and leave it unchanged."""

import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info

import upix
from parallel.subjects import HookedMethod, digest_result, run_inference
from upix.api import run_cache
from upix.executors import Threads


class Terminal(io.StringIO):
    def isatty(self):
        return True


@run_cache(1)
def create_token():
    return object()


def get_blas_thread_counts():
    return {entry["num_threads"] for entry in threadpool_info() if entry["user_api"] == "blas"}


def test_a_run_that_ends_first_leaves_the_other_unaffected(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    first_started, second_started, tokens = threading.Event(), threading.Event(), set()

    def wait_for_second(*_):
        first_started.set()
        assert second_started.wait(120)

    def wait_for_first(*_):
        tokens.add(create_token())
        second_started.set()
        first.result(120)
        assert get_blas_thread_counts() == {1}

    before = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_inference, HookedMethod(wait_for_second), seed=1)
        assert first_started.wait(120)
        second = run_inference(HookedMethod(wait_for_first), seed=2)
        assert get_blas_thread_counts() == before
    assert sys.stderr is terminal
    assert len(tokens) == 1
    assert create_token() not in tokens
    assert digest_result(first.result()) == digest_result(run_inference("importance", seed=1))
    assert digest_result(second) == digest_result(run_inference("importance", seed=2))


@pytest.mark.parametrize("executor", ["serial", Threads(2)], ids=["serial", "threads"])
def test_concurrent_runs_count_their_own_external_calls(executor):
    both_started = threading.Barrier(2, timeout=120)

    def run_and_count(observed):
        points, first_call = [], threading.Lock()

        def compute_mean(x):
            if first_call.acquire(blocking=False):
                both_started.wait()
            points.append(x)
            return x

        @upix.model
        def program():
            mean = upix.call_external(compute_mean, upix.sample("x", upix.dist.Normal()))
            upix.sample("y", upix.dist.Normal(mean, 1), observed=observed)

        result = upix.infer(program(), method="importance", tolerance=0.1, executor=executor)
        return result.external_call_count, len(points)

    with ThreadPoolExecutor(2) as pool:
        for actual, expected in pool.map(run_and_count, [0.0, 1.0]):
            assert actual == expected > 0
