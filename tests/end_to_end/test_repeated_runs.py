"""Runs on new data of the same shape reuse the executables, and leak no memory."""

import gc

import jax
import numpy as np
import pytest

import upix
from checks import assert_within
from upix import dist, model, sample
from upix.graph import Node
from upix_kernels import DHMC, RW
from upix_mcmc import MCMC

ROW_COUNT = 97


@model
def regression(x, y):
    terms = int(sample("terms", dist.DiscreteUniform(1, 2)))
    slopes = sample("slopes", dist.Normal(0.0, 2.0).expand([terms]))
    sample("y", dist.Normal(x[:, :terms] @ slopes), observed=y)


@model
def smoothed(x, y):
    """NumPy cannot run a scan, so every method compiles something."""
    slope = sample("slope", dist.Normal())
    _, means = jax.lax.scan(lambda last, now: (last / 2 + now,) * 2, 0.0, slope * x[:, 0])
    sample("y", dist.Normal(means), observed=y)


@model
def groups(x, y):
    mean, spread = sample("mean", dist.Normal()), sample("spread", dist.HalfNormal())
    sample(
        "y",
        dist.Normal(sample("z", dist.Normal(mean, spread).expand([ROW_COUNT])), 0.3),
        observed=y,
    )


@model
def discrete_grid(x, y):
    sample("y", dist.Normal(sample("k", dist.DiscreteUniform(0, 20)) / 10 * x[:, 0]), observed=y)


@model
def outliers(x, y):
    is_outlier = sample("is_wild", dist.Bernoulli(0.1).expand([ROW_COUNT]))
    sample("y", dist.Normal(sample("mean", dist.Normal()), 1 + 3 * is_outlier), observed=y)


@model
def level(x, y):
    sample("y", dist.Normal(sample("mean", dist.Normal())), observed=y)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def create_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, 2))
    return x, rng.normal(x[:, 0])


def run_inference(program, method, seed):
    if method in ("smc", "vi"):
        pytest.importorskip(f"upix_{method}")
    return upix.infer(program(*create_data(seed)), method=method, tolerance=0.05, executor="serial")


@pytest.fixture
def compilations():
    events = []

    def record_event(event, *_, **__):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.mark.parametrize("method", ["auto", "importance", "anneal", "mcmc", "rjmcmc", "smc", "vi"])
def test_new_data_compile_nothing(method, compilations):
    run_inference(smoothed, method, 0)
    compilations.clear()
    run_inference(smoothed, method, 1)
    assert not compilations


@pytest.mark.parametrize("kernel", [RW(), slow(DHMC(5, 0.05, 0.1))])
def test_a_compiled_chain_is_reused_for_new_data(kernel, compilations):
    for seed in range(2):
        compilations.clear()
        result = run_inference(level, MCMC(kernel, chains=4, steps=20_000), seed)
        assert bool(compilations) == (seed == 0)
        error = result.sd("mean") / result.slps[0].diagnostics["effective_size"] ** 0.5
        assert_within(result.mean("mean"), create_data(seed)[1].sum() / (ROW_COUNT + 1), error)


def count_live_objects():
    """Return the number of SLPs and of data-sized constants that are still referenced."""
    gc.collect()
    objects = gc.get_objects()
    arrays = [x for x in objects if type(x) is Node and x.is_constant and ROW_COUNT in x.shape]
    return sum(type(x) is upix.SLP for x in objects) + sum(x.dtype == float for x in arrays)


@pytest.mark.parametrize(
    ("program", "method", "runs"),
    [
        (regression, "rjmcmc", 1),
        (outliers, "auto", 1),
        (discrete_grid, "exact", 1),
        *(slow(regression, m, 50) for m in ("auto", "anneal", "mcmc", "rjmcmc", "smc", "vi")),
        *(slow(level, m, 50) for m in ("importance", "vmp")),
        slow(groups, "mcmc", 50),
    ],
)
def test_runs_release_their_data(program, method, runs):
    run_inference(program, method, 0)
    before = count_live_objects()
    for seed in range(1, 1 + runs):
        run_inference(program, method, seed)
    assert count_live_objects() <= before
