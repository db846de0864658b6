"""Checkpoints of a sampler over whole traces."""

import math

import numpy as np
import pytest

from checks import assert_evidence
from parallel.subjects import (
    DATA,
    CountingExecutor,
    digest_result,
    ignore_convergence_warnings,
    interrupt_after,
    summands,
)
from traces.samplers import LOG_EVIDENCE, Delegating, LazySampler, run_chains
from upix import CheckpointError, dist, model, plate, sample
from upix.api import TraceGroup, Traces
from upix.checkpoint.neutral import export_traces, import_traces


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.upix"


@pytest.mark.parametrize("stop", range(9))
def test_an_interrupted_run_resumes_to_the_same_answer(stop, path):
    method = Delegating(LazySampler(steps=1500), math.inf, handover_path=(2,))
    with pytest.raises(KeyboardInterrupt):
        run_chains(method, tolerance=0.005, checkpoint=path, executor=interrupt_after(stop))
    resumed = run_chains(method, tolerance=0.005, checkpoint=path)
    assert digest_result(resumed) == digest_result(run_chains(method, tolerance=0.005))


def test_a_finished_run_repeats_no_call_and_continues_to_a_tighter_tolerance(path):
    first = run_chains(checkpoint=path)
    again = run_chains(checkpoint=path, executor=(executor := CountingExecutor()))
    assert (digest_result(again), executor.count) == (digest_result(first), 0)
    tighter = run_chains(checkpoint=path, tolerance=0.01, executor=executor)
    assert digest_result(tighter) == digest_result(run_chains(tolerance=0.01))
    assert executor.count == tighter.slps[0].diagnostics["calls"] - 6


def test_slices_shorter_than_a_call_finish_the_job(path):
    method = Delegating(LazySampler(steps=300, seconds=0.7))
    with ignore_convergence_warnings():
        slices = [run_chains(method, checkpoint=path, max_seconds=0.1) for _ in range(3)]
    assert [result.converged for result in slices] == [False, False, True]


def test_another_version_continues_from_the_traces(path):
    first, changed = run_chains(checkpoint=path), Delegating(LazySampler(state_version=1))
    assert digest_result(run_chains(changed, checkpoint=path)) == digest_result(first)
    # The stored traces serve until the new chains are better.
    with pytest.raises(KeyboardInterrupt) as caught:
        run_chains(changed, checkpoint=path, tolerance=0.01, executor=interrupt_after(2))
    assert caught.value.result.pmf("count") == first.pmf("count")
    result = run_chains(changed, checkpoint=path, tolerance=0.01)
    assert result.converged
    assert_evidence(result, LOG_EVIDENCE)
    starts = result.slps[0].diagnostics["starts"]
    assert len(starts) == 64
    for trace, _ in starts:
        assert trace["terms"] in first.slp(f"count={trace['count']}").draws("terms")[0]


def test_a_strategy_that_needs_slp_estimates_starts_without_the_chains(path):
    run_chains(checkpoint=path)
    result = run_chains(checkpoint=path, scheduler="halving")
    assert result.slp_ranks is None
    assert_evidence(result, LOG_EVIDENCE)


@pytest.mark.parametrize("edited_count", [1, 2, 3])
def test_an_edit_of_any_leading_slp_is_refused(edited_count, path):
    @model
    def edited(y):
        count = int(sample("count", dist.DiscreteUniform(1, 3)))
        terms = sample("terms", dist.Normal(np.zeros(count), 1.5 + (count == edited_count)))
        with plate("data", len(y)):
            sample("y", dist.Normal(terms.sum(), 1.0), observed=y)

    edited(DATA).function.__name__ = summands(DATA).function.__name__
    run_chains(checkpoint=path)
    with pytest.raises(CheckpointError, match="another model"):
        run_chains(subject=edited(DATA), checkpoint=path)


@pytest.mark.parametrize("width", [1, 3000])
def test_neutral_traces_keep_the_order_of_each_chain(width):
    rng, indexes = np.random.default_rng(width), np.arange(4 * 501)
    labels = rng.integers(0, 50, indexes.size)
    groups = [
        TraceGroup((k, 1), str(k), rows, {"i": rows, f"x{k % 3}": np.ones((len(rows), width + k))})
        for k in range(50)
        for rows in [indexes[labels == k]]
    ]
    record, size = export_traces(Traces(groups, 4, indexes.size), 500.0)
    traces = import_traces(record)
    restored = np.empty(traces.draw_count, int)
    for group in traces.groups:
        restored[group.indexes] = group.values["i"]
        assert (labels[group.values["i"]] == group.path[0]).all()
        assert group.values[f"x{group.path[0] % 3}"].shape[1] == width + group.path[0]
    expected = indexes.reshape(4, -1)[:, slice(None) if width == 1 else slice(2, None, 3)]
    np.testing.assert_array_equal(restored, expected.ravel())
    assert size == pytest.approx(500 if width == 1 else 1 / (1 / 500 + 1 / expected.size))
