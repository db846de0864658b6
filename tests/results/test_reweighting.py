"""`Result.reweight` against closed forms, and its refusals."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from replay.test_many_paths import DRAW_COUNT, PriorSampler
from traces.samplers import Delegating
from upix import ModelError, ReweightingError, deterministic, dist, model, sample

X = np.random.default_rng(0).normal(size=(20, 3))
Y = X @ [0.8, 0.3, 0.1] + 0.5 * np.random.default_rng(1).normal(size=20)


@model
def nested(sd=1.0, centre=0.0, probs=(1 / 3,) * 3, noise=0.5):
    k = 1 + int(sample("k", dist.Categorical(jnp.array(probs))))
    beta = sample("beta", dist.Normal(centre, sd).expand([k]))
    deterministic("standardized", beta[0] / sd)
    sample("y", dist.Normal(X[:, :k] @ beta, noise), observed=Y)


def compute_log_evidences(sd=1.0, probs=(1 / 3,) * 3, noise=0.5):
    covariances = (noise**2 * np.eye(20) + sd**2 * X[:, :k] @ X[:, :k].T for k in (1, 2, 3))
    logs = [stats.multivariate_normal(cov=x).logpdf(Y) for x in covariances]
    return special.xlogy(1, probs) + logs


@pytest.fixture(scope="module")
def fitted():
    return upix.infer(nested(), tolerance=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {"sd": 4.0},
        {"sd": 0.4},
        {"probs": (0.1, 0.2, 0.7)},
        {"probs": (0.5, 0.0, 0.5)},
        {"noise": 0.47},
    ],
    ids=str,
)
def test_weights_evidence_and_draws_match_the_closed_form(fitted, changes):
    result, logs = fitted.reweight(nested(**changes)), compute_log_evidences(**changes)
    assert_evidence(result, special.logsumexp(logs))
    for slp in result.slps:
        assert_within(slp.weight, special.softmax(logs)[slp.path[0]], slp.weight_se)
        probs = changes.get("probs", [1 / 3] * 3)
        assert np.exp(slp.log_prior_mass) == pytest.approx(probs[slp.path[0]], abs=1e-12)
    assert sorted(result.slps, key=lambda slp: -slp.weight) == list(result.slps)
    sd, noise, first = changes.get("sd", 1.0), changes.get("noise", 0.5), result.slp("k=0")
    precision = X[:, 0] @ X[:, 0] / noise**2 + 1 / sd**2
    error = (precision * first.diagnostics["effective_size"]) ** -0.5
    assert_within(sd * first.mean("standardized"), X[:, 0] @ Y / noise**2 / precision, error)


def test_the_same_model_changes_nothing_also_after_loading(fitted):
    loaded = pickle.loads(pickle.dumps(fitted))
    with pytest.raises(ValueError, match="Pass the fitted model"):
        loaded.reweight(nested())
    assert str(loaded.reweight(nested(), model=nested())) == str(fitted)


def test_distant_priors_new_slps_and_other_latents_are_refused(fitted):
    with pytest.raises(ReweightingError, match="Pareto k"):
        fitted.reweight(nested(sd=0.05, centre=3.0))
    with pytest.raises(ReweightingError, match="further values of 'k'"):
        fitted.reweight(nested(probs=(0.25,) * 4))

    @model
    def hierarchical():
        nested(sd=sample("sd", dist.Exponential(1.0)))

    with pytest.raises(ModelError, match="differ in sd"):
        fitted.reweight(hierarchical())


@model
def bounded(low, high):
    sample("y", dist.Normal(sample("x", dist.Uniform(low, high)), 1), observed=0.0)


def test_uniform_priors_may_shrink_and_grow_away_from_the_posterior():
    result = upix.infer(bounded(-1.0, 6.0), tolerance=0.02, estimator="bridge")
    for low, high in [(0.0, 2.0), (-1.0, 20.0)]:
        reweighted = result.reweight(bounded(low, high))
        assert_evidence(reweighted, np.log(np.ptp(stats.norm.cdf([low, high])) / (high - low)))
        assert low <= reweighted.draws("x")[0].min()
        assert ("outside the old range of x" in str(reweighted)) == (high > 6)
    with pytest.raises(ReweightingError, match="reaches a bound"):
        result.reweight(bounded(-3.0, 6.0))
    with pytest.raises(ReweightingError, match="every draw"):
        result.reweight(bounded(7.0, 8.0))


@model
def counted(rate):
    sample("y", dist.Normal(int(sample("n", dist.Poisson(rate))) / 100, 1), observed=0.0)


def test_weight_that_moves_to_unopened_slps_is_refused():
    with pytest.raises(ReweightingError, match="not opened"):
        upix.infer(counted(1.0), tolerance=0.02).reweight(counted(15.0))


@model
def flags(prob, sd=None):
    total = 0
    for index in range(10):
        if sample(f"use_{index}", dist.Bernoulli(prob)):
            total += 1
            if sd:
                sample(f"size_{index}", dist.StudentT(5.0, 0.0, sd))
                sample(f"offset_{index}", dist.Uniform(0, 1))
    return total


def test_an_exact_result_stays_exact():
    @model
    def coins(prob):
        count = sample("coins", dist.Bernoulli(prob).expand([3])).sum()
        sample("y", dist.Normal(deterministic("count", count), 1), observed=2.0)

    result = upix.infer(coins(0.5)).reweight(coins(0.1))
    masses = stats.binom.pmf(range(4), 3, 0.1) * stats.norm.pdf(2.0, range(4))
    assert list(result.pmf("count").values()) == pytest.approx(masses / masses.sum())
    assert (result.log_evidence, result.log_evidence_se) == (pytest.approx(np.log(masses.sum())), 0)


def test_draws_of_whole_traces_are_replayed():
    method = Delegating(sampler=PriorSampler())
    result = upix.infer(flags(0.5, 1.0), method=method, executor="serial")
    reweighted = result.reweight(flags(0.45, 1.1))
    assert sum(1 for _ in reweighted.registry.slps()) < 10 < 100 < len(result.slps)

    def compute_ratios(slp):
        sizes = np.array([x for name, x in slp.posterior.values.items() if "size" in name])
        terms = stats.t(5, scale=1.1).logpdf(sizes) - stats.t(5).logpdf(sizes)
        return np.exp(terms.sum(0)) * 0.9 ** len(sizes) * 1.1 ** (10 - len(sizes))

    masses = {slp.label: slp.weight * np.mean(compute_ratios(slp)) for slp in result.slps}
    total = sum(masses.values())
    assert reweighted.log_evidence == pytest.approx(np.log(total))
    assert {x.label: x.weight * total for x in reweighted.slps} == pytest.approx(masses)
    assert len(reweighted.draws("return")[0]) == DRAW_COUNT
    assert "SLPs" in str(reweighted)
    with pytest.raises(ReweightingError, match="Pareto k"):
        result.reweight(flags(0.5, 100.0))
