"""`max_seconds` and Ctrl-C stop a run inside any task, and a checkpoint keeps its progress."""

import contextlib
import itertools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import upix
from parallel.subjects import (
    DATA,
    METHODS,
    HookedMethod,
    ignore_convergence_warnings,
    run_inference,
    summands,
)
from upix import dist, model, sample
from upix.api import Meter, Pool
from upix.dcc import runner
from upix.executors import Threads
from upix_exact import Exact

SAMPLING_METHODS = [case for case in METHODS if case.values[0] not in ("exact", "vmp")]


@model
def expensive(y):
    loc = sample("loc", dist.Laplace(0.0, 1.0).expand([y.shape[1]]))
    sample("y", dist.Cauchy(jnp.floor(20 * loc) / 20, 1.0), observed=y)


@pytest.fixture
def interrupt_every(monkeypatch):
    """Press Ctrl-C at every `period`-th charge of a meter, and return the list of all charges."""

    def install(period):
        charge, costs = Meter.charge, []

        def charge_or_interrupt(meter, cost):
            costs.append(cost)
            if len(costs) % period == 0:
                raise KeyboardInterrupt
            charge(meter, cost)

        monkeypatch.setattr(Meter, "charge", charge_or_interrupt)
        return costs

    return install


@pytest.mark.parametrize("method", SAMPLING_METHODS)
def test_max_seconds_stops_the_first_pilot(method, tmp_path):
    y, start = np.random.default_rng(0).standard_t(3, size=(100, 1000)), time.perf_counter()
    with pytest.warns(upix.ConvergenceWarning, match="max_seconds"):
        result = upix.infer(expensive(y), method=method, max_seconds=1, tolerance=0.001)
    assert time.perf_counter() - start < 20
    assert not result.converged
    assert result.mean("loc").shape == (1000,)
    assert "NOT converged" in str(result)
    result.save(tmp_path / "result.nc")


@pytest.mark.parametrize("executor", ["serial", "auto", Threads(2)])
def test_a_run_with_no_finished_visit_claims_no_accuracy(executor):
    def stall(slp, state, request):
        while True:
            time.sleep(0.01)
            request.meter().charge(0)

    with pytest.warns(upix.ConvergenceWarning, match="no visit finished"):
        result = run_inference(HookedMethod(stall), max_seconds=0.1, executor=executor)
    assert result.log_evidence_se == math.inf
    assert result.slps[0].weight_se >= 0.5
    assert result.slps[0].is_rough
    assert "not posterior draws" in result.slps[0].doubts[0]


@pytest.mark.parametrize("method", ["auto", "mcmc"])
def test_max_seconds_holds_between_the_calls_of_a_slow_callback(method):
    calls = []

    def simulate(x):
        time.sleep(0.02)
        calls.append(x)
        return np.asarray(x)

    @model
    def program():
        x, shape = sample("x", dist.Normal(0.0, 5.0)), jax.ShapeDtypeStruct((), float)
        mean = jax.pure_callback(simulate, shape, x, vmap_method="sequential")
        sample("y", dist.Normal(mean, 0.05), observed=1.0)

    with pytest.warns(upix.ConvergenceWarning, match="max_seconds"):
        upix.infer(program(), method=method, max_seconds=1)
    assert len(calls) < 100


def test_a_worker_that_never_starts_does_not_delay_the_result():
    class Stalled:
        is_stopped = False

        def open(self):
            return Pool([self])

        def start(self):
            while not self.is_stopped:
                time.sleep(0.01)

        def stop(self):
            self.is_stopped = True

    with pytest.warns(upix.ConvergenceWarning, match="no visit finished"):
        run_inference(max_seconds=0.1, executor=Stalled())


def test_max_seconds_stops_a_search_that_finds_nothing():
    @model
    def program():
        time.sleep(0.05)
        flips = [int(sample(f"flip_{i}", dist.Bernoulli(0.5))) for i in range(8)]
        sample("y", dist.Uniform(sum(flips), sum(flips) + 1.0), observed=-1.0)

    with pytest.warns(upix.ConvergenceWarning, match="no visit finished"):
        result = upix.infer(program(), max_seconds=0.1)
    assert (result.slps, result.log_evidence, result.converged) == ((), None, False)
    assert "NOT converged" in str(result)


def test_ctrl_c_in_the_first_pilot_returns_the_tempered_draws(interrupt_every):
    interrupt_every(30)
    with pytest.raises(upix.Interrupted) as caught:
        run_inference("anneal")
    result = caught.value.result
    assert (result.converged, result.log_evidence_se) == (False, math.inf)
    assert abs(result.slps[0].mean("terms").sum() - DATA.mean()) < 1


# A call of a trace sampler is kept whole or not at all.
@pytest.mark.parametrize("method", [x for x in SAMPLING_METHODS if x.values[0] != "rjmcmc"])
def test_slices_shorter_than_a_visit_finish_the_run(method, interrupt_every, monkeypatch, tmp_path):
    def run_sharp(**options):
        options |= {"tolerance": 0.0005 if method == "importance" else 0.03, "executor": "serial"}
        return upix.infer(
            summands(DATA, scale=1.0 if method == "importance" else 1e4), method=method, **options
        )

    costs = interrupt_every(math.inf)
    expected = run_sharp()
    monkeypatch.undo()
    interrupt_every(len(costs) // 12)
    for slice_count in itertools.count(1):
        assert slice_count < 24
        try:
            result = run_sharp(checkpoint=tmp_path / "run")
            break
        except upix.Interrupted:
            continue
    assert result.log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)


@model
def spins():
    values = [sample(f"spin_{i}", dist.Bernoulli(0.4)) for i in range(12)]
    for i, j in itertools.combinations(range(12), 2):
        upix.factor(f"bond_{i}_{j}", 0.2 * (values[i] == values[j]))


@model
def clusters(y):
    means = sample("means", dist.Normal(jnp.zeros(2), 3.0))
    labels = sample("labels", dist.Categorical(jnp.full(2, 0.5)).expand([len(y)]))
    sample("y", dist.Normal(means[labels], 1.0), observed=y)


@pytest.mark.parametrize(
    ("subject", "method"), [(spins(), Exact(memory=32)), (clusters(DATA), "vmp")]
)
def test_deterministic_methods_keep_their_progress(
    subject, method, interrupt_every, monkeypatch, tmp_path
):
    monkeypatch.setattr("upix_exact.method.NEGLIGIBLE_WORK", 0)
    expected, results = upix.infer(subject, method=method), []
    interrupt_every(40)
    for _ in range(100):
        with contextlib.suppress(upix.Interrupted):
            results.append(upix.infer(subject, method=method, checkpoint=tmp_path / "run"))
            break
    assert results[0].log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)
    assert results[0].mean(name := expected.names[0]) == pytest.approx(expected.mean(name))


@pytest.mark.parametrize("executor", ["serial", "processes"])
def test_saving_in_the_middle_of_visits_does_not_change_the_answer(executor, monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "SAVE_INTERVAL", 0.02)
    result = run_inference("anneal", checkpoint=tmp_path / "run", executor=executor)
    assert result.log_evidence == pytest.approx(run_inference("anneal").log_evidence, abs=1e-9)


@pytest.mark.slow
def test_a_visit_that_keeps_no_progress_shrinks_to_fit(tmp_path):
    def wait_in_proportion(slp, state, request):
        for _ in range(int(request.effort / 1e6)):
            time.sleep(0.001 if request.effort < 2e7 else 1)
            request.meter().charge(0)

    options = {"tolerance": 0.0005, "max_seconds": 1, "checkpoint": tmp_path / "run"}
    with ignore_convergence_warnings():
        results = (run_inference(HookedMethod(wait_in_proportion), **options) for _ in range(8))
        first = next(results)
        assert any(result.effective_size > first.effective_size for result in results)
