"""Under the accelerator's defaults, costly likelihoods go to the device and cheap ones do not."""

import gc
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from parallel.traffic import record_traffic
from upix import dist, model, sample
from upix.api import Registry, on_accelerator, place_on_host
from upix.devices import uploads
from upix_mcmc import MCMC
from upix_smc import SMC

Y = np.array([1.9, 2.4, 2.1])


@pytest.fixture
def traffic(monkeypatch):
    return record_traffic(monkeypatch)


def compute_zero(x, data):
    """Return 0, at a high nominal cost. XLA evaluates one element, which keeps the tests quick."""
    return jnp.sin(jnp.sin(jax.lax.stop_gradient(x) * data))[0]


@model
def summands(data, max_count):
    count = sample("count", dist.DiscreteUniform(1, max_count)) if max_count > 1 else 1
    total = sample("terms", dist.Normal(jnp.zeros(count), 1.5)).sum()
    sample("y", dist.Normal(total + compute_zero(total, data), 1.0), observed=Y)


@model
def switches(data):
    total = sample("offset", dist.Normal(0.0, 1.5))
    for index in range(3):
        if sample(f"switch{index}", dist.Bernoulli(0.5)):
            total = total + sample(f"term{index}", dist.Normal(0.0, 1.5))
    sample("y", dist.Normal(total + compute_zero(total, data), 1.0), observed=Y)


def compute_log_evidence(count_probs):
    """Return log Z where the mean of `Y` has 1, 2, ... terms with these probabilities."""
    covariances = (np.eye(len(Y)) + (1 + k) * 1.5**2 for k in range(len(count_probs)))
    log_evidences = [stats.multivariate_normal(cov=x).logpdf(Y) for x in covariances]
    return special.logsumexp(log_evidences, b=count_probs)


def create_case(name, data_size):
    """Return a model, a method and the log evidence."""
    data = np.linspace(0, 1, data_size)
    if name == "rjmcmc with a count":
        return summands(data, 2), "rjmcmc", compute_log_evidence([0.5, 0.5])
    if name == "rjmcmc with branches":
        return switches(data), "rjmcmc", compute_log_evidence(stats.binom.pmf(range(4), 3, 0.5))
    method = {"smc": SMC(data_stages=2), "mcmc": MCMC(chains=16, steps=400)}.get(name, name)
    return summands(data, 1), method, compute_log_evidence([1.0])


# About twice the dispatches that each method needs. These runs of "rjmcmc" are too short to repay
# a compiled loop, and make a dispatch for each step.
MAX_DISPATCH_COUNTS = {
    "auto": 60,
    "importance": 60,
    "anneal": 150,
    "smc": 350,
    "mcmc": 60,
    "vi": 500,
    "rjmcmc with a count": 1500,
    "rjmcmc with branches": 1500,
}
DATA_SIZE = 100_000


@pytest.mark.parametrize("name", MAX_DISPATCH_COUNTS)
def test_a_costly_likelihood_runs_on_the_device(name, traffic):
    program, method, expected = create_case(name, DATA_SIZE)
    result = upix.infer(program, method=method, executor="serial", tolerance=0.03)
    if name == "mcmc":
        assert_within(result.mean("terms")[0], Y.sum() / (len(Y) + 1.5**-2), 0.03)
    else:
        assert_evidence(result, expected)
    assert traffic.host_share < 0.03
    assert traffic.dispatch_count < MAX_DISPATCH_COUNTS[name]
    assert traffic.upload_sizes.count(8 * DATA_SIZE) == 1
    assert sum(traffic.upload_sizes) + traffic.result_bytes < 10e6


@pytest.mark.parametrize("name", MAX_DISPATCH_COUNTS)
def test_a_small_model_makes_no_compiled_call(name, traffic):
    program, method, _ = create_case(name, 10)
    upix.infer(program, method=method, tolerance=0.05)
    assert traffic.host_work
    assert not traffic.dispatch_count


@pytest.mark.slow
def test_a_long_run_of_tempered_chains_is_one_block_of_many_ladders(traffic):
    program, method, expected = create_case("rjmcmc with branches", DATA_SIZE // 100)
    result = upix.infer(program, method=method, executor="serial", tolerance=0.005)
    assert_evidence(result, expected)
    row_counts, dispatch_counts = zip(*traffic.sweep_calls, strict=True)
    assert set(dispatch_counts) == {1}
    assert max(row_counts) > 400
    assert traffic.dispatch_count < 50
    assert traffic.host_share < 0.03


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from([10, 1000, DATA_SIZE]), st.integers(1, 10**6))
def test_padding_costs_at_most_a_few_dispatches_or_a_few_times_the_work(data_size, row_count):
    with pytest.MonkeyPatch.context() as monkeypatch, jax.enable_x64(True):
        monkeypatch.setenv("UPIX_ACCELERATOR", "1")
        program = Registry(summands(np.linspace(0, 1, data_size), 1)).follow(()).densities.joint
        block_size = program._choose_accelerator_block_size(row_count)
        cost = math.ceil(row_count / block_size) * program.cost(block_size, True)
        assert cost < 8 * program.cost(row_count, True)


def test_only_read_only_arrays_are_uploaded_once_and_only_while_they_exist(traffic):
    device, array = jax.local_devices()[0], np.ones(2**15, np.float32)
    uploads.upload(array, device)
    array[0] = 2
    array.flags.writeable = False
    copy = uploads.upload(array, device)
    assert copy[0] == 2
    assert uploads.upload(array, device) is copy
    reference = weakref.ref(copy)
    del array, copy
    gc.collect()
    assert reference() is None


def test_the_host_placement_has_the_defaults_of_a_cpu(traffic):
    with place_on_host():
        assert not on_accelerator()
    assert on_accelerator()
