"""Method "mcmc": its initialization, continued runs and default estimator."""

import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from closed_forms import bimodal
from upix import dist, factor, model, sample
from upix.api import Registry, Request, Task
from upix_kernels import HMC, RW
from upix_mcmc import MCMC


@model
def half_normal():
    x = sample("x", dist.Normal(0.0, 1.0))
    if x < 0:
        factor("never", -np.inf)


def test_path_exits_are_not_divergences():
    (slp,) = upix.infer(half_normal(), method="mcmc", kernel=HMC(), tolerance=0.03).slps
    assert slp.diagnostics["path_exits"] > 0.2
    assert slp.diagnostics["divergences"] == 0
    assert slp.draws("x")[0].min() >= 0


def test_chains_start_inside_a_rare_region():
    @model
    def far():
        x = sample("x", dist.Normal(0.0, 1.0))
        factor("beyond", jnp.where(x > 6, 0.0, -jnp.inf))

    result = upix.infer(far(), method="mcmc", estimator="bridge", tolerance=0.03)
    assert_evidence(result, stats.norm.logsf(6))
    expected = stats.truncnorm(6, np.inf)
    assert_within(result.mean("x"), expected.mean(), expected.std() * 2 * 0.03)


def test_a_single_slp_skips_the_evidence_and_its_chains_continue():
    @model
    def plain():
        sample("y", dist.Normal(sample("x", dist.Normal(0.0, 1.0)), 1.0), observed=1.0)

    slp, method = Registry(plain()).follow(()), MCMC("rw", chains=8, steps=100, warmup=0)
    first = Task(method, slp, None, Request((0,), 0.01, needs_evidence=False))()
    pickled_state = pickle.dumps(first.state)
    second_request = Request((1,), 0.01, first.estimate.effort, needs_evidence=False)
    second = Task(method, slp, first.state, second_request)()
    assert pickle.dumps(first.state) == pickled_state
    assert second.estimate.log_evidence is None
    old, new = (method.draws(slp, x.state).values["x"].reshape(8, -1) for x in (first, second))
    assert new.shape[1] >= 200
    np.testing.assert_array_equal(new[:, :100], old)


def test_stored_draws_are_capped(monkeypatch):
    monkeypatch.setattr("upix_mcmc.method.MAX_STORED", 2**13)
    (slp,) = upix.infer(half_normal(), method=MCMC(chains=32)).slps
    assert len(slp.draws("x")[0]) <= 1100 < 2500 <= slp.diagnostics["effective_size"]
    assert_within(slp.mean("x"), np.sqrt(2 / np.pi), 0.6 / np.sqrt(500))


def test_evidence_is_correct_with_informative_data():
    data = np.random.default_rng(0).normal(0.03, 1.0, 5000)

    @model
    def is_centred():
        centred = sample("centred", dist.Bernoulli(0.5))
        mean = 0.0 if centred else sample("mean", dist.Normal(0.0, 1.0))
        sample("mean of data", dist.Normal(mean, len(data) ** -0.5), observed=data.mean())

    scales = np.sqrt([1 + 1 / len(data), 1 / len(data)])
    log_evidences = stats.norm.logpdf(data.mean(), 0, scales) - np.log(2)
    result = upix.infer(is_centred(), method="mcmc")
    assert_evidence(result, special.logsumexp(log_evidences))
    assert_pmf(result, "centred", dict(enumerate(special.softmax(log_evidences))))


def compute_mixture_log_evidence(data, count):
    """Summed over every way to label the data."""
    terms = []
    for labels in itertools.product(range(count), repeat=len(data)):
        covariance = 25 * np.equal.outer(labels, labels) + 0.04 * np.eye(len(data))
        quadratic = data @ np.linalg.solve(covariance, data)
        terms.append(-(quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2)
    return special.logsumexp(terms) - len(data) * np.log(count)


@pytest.mark.parametrize("count", [3, pytest.param(5, marks=pytest.mark.slow)])
def test_evidence_is_correct_under_label_switching(count):
    data = np.append(4.0 * np.arange(count) - 2 * count, 0.1 - 2 * count)

    @model
    def mixture():
        means = sample("means", dist.Normal(0.0, 5.0).expand((count,)))
        labels = sample("labels", dist.Categorical(jnp.ones(count) / count).expand(data.shape))
        sample("data", dist.Normal(means[labels], 0.2), observed=data)
        return means[0] < means[1]

    @model
    def program():
        if sample("any", dist.Bernoulli(0.5)):
            return mixture()
        factor("none", -np.inf)

    result = upix.infer(program(), method="mcmc", tolerance=0.04)
    assert_evidence(result, compute_mixture_log_evidence(data, count) - np.log(2))
    assert_within(result.mean("return"), 0.5, 0.04)
    assert result.draws("labels")[0].shape[1:] == data.shape


def test_chains_that_never_move_do_not_converge():
    method = MCMC(RW(lambda x: dist.Normal(x + 50, 0.01)), start={"x": 0.5})
    with pytest.warns(upix.ConvergenceWarning):
        result = upix.infer(bimodal(), method=method, max_seconds=0.3)
    assert "R-hat" in result.slps[0].doubts[0]


@pytest.mark.parametrize(("start", "message"), [({"y": 0.0}, "'y'"), ({"x": 2.0}, "support")])
def test_an_invalid_start_raises(start, message):
    with pytest.raises(upix.ModelError, match=message):
        upix.infer(bimodal(), method=MCMC(start=start))
