"""Predictions and log likelihoods of a result with about as many SLPs as draws."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from replay.test_replayer import draw_traces
from traces.samplers import Delegating
from upix import ModelError, deterministic, dist, factor, model, sample
from upix.analysis import Replayer
from upix.api import Estimate, Registry, Traces
from upix.results import inference_data, prediction

DRAW_COUNT, PREDICTOR_COUNT = 200, 12
X = np.random.default_rng(0).normal(size=(5, PREDICTOR_COUNT))
Y = np.array([0.5, -1.0, np.nan, 2.0, 0.0])
IS_PRESENT = ~np.isnan(Y)


@dataclass(frozen=True)
class PriorSampler:
    """Returns prior draws as the posterior, under paths that are only identifiers."""

    draw_count: int = DRAW_COUNT

    def sample(self, slp, state, request):
        return "done", Estimate(0.0, 0.0, 1e6, self.draw_count)

    def get_traces(self, slp, state):
        groups = Replayer(slp.registry).group_traces(draw_traces(self.draw_count))
        groups = [replace(group, path=(99, index)) for index, group in enumerate(groups)]
        return Traces(groups, 1, self.draw_count)


@model
def regression(x, y=None, extend=None):
    slopes = [
        sample(f"slope_{j}", dist.Normal()) if sample(f"use_{j}", dist.Bernoulli(0.5)) else 0.0
        for j in range(x.shape[1])
    ]
    mean = x @ deterministic("slopes", jnp.array(slopes))
    if y is None:
        sample("y", dist.Normal(mean, 2.0))
    else:
        sample("y", dist.Normal(mean, 2.0).mask(~np.isnan(y)), observed=y)
    if extend:
        extend(mean)


def fit(**options):
    method = Delegating(sampler=PriorSampler())
    return upix.infer(regression(X, Y), method=method, executor="serial", **options)


@pytest.fixture(scope="module")
def result():
    return fit()


@pytest.fixture
def staged_paths(monkeypatch):
    paths, run = [], Registry._run
    monkeypatch.setattr(Registry, "_run", lambda *args: paths.append(slp := run(*args)) or slp)
    return paths


def compute_terms(slopes):
    return stats.norm(slopes @ X[IS_PRESENT].T, 2.0).logpdf(Y[IS_PRESENT])


@pytest.mark.parametrize("is_replayed", [True, False])
def test_log_likelihoods_need_no_path(result, staged_paths, monkeypatch, is_replayed):
    if not is_replayed:
        monkeypatch.setattr(inference_data, "prefers_replay", lambda *counts: False)
    tree = result.to_arviz(draws=DRAW_COUNT if is_replayed else 5)
    np.testing.assert_allclose(tree.log_likelihood.y, compute_terms(tree.posterior.slopes.values))
    assert len(staged_paths) <= 1 or not is_replayed


def test_log_likelihoods_need_the_latents_and_the_fitted_model(result):
    with pytest.warns(UserWarning, match="`keep` excluded"):
        assert "log_likelihood" not in fit(keep=["slopes"]).to_arviz(draws=DRAW_COUNT)
    with pytest.raises(ModelError, match="not the fitted model"):
        result.to_arviz(draws=DRAW_COUNT, model=regression(np.hstack([X, X]), Y))


def test_prediction_scores_and_replicates_each_draw(result, staged_paths):
    predicted = result.predict(regression(X, Y), draws=DRAW_COUNT)
    assert len(staged_paths) < 10 < 100 < len(predicted.slps)
    assert {slp.label for slp in predicted.slps} == {slp.label for slp in result.slps}
    slopes = predicted.draws("slopes")[0]
    terms = compute_terms(slopes)
    offset = np.log(DRAW_COUNT)
    assert predicted.log_density == pytest.approx(special.logsumexp(terms.sum(1)) - offset)
    np.testing.assert_allclose(predicted.pointwise["y"], special.logsumexp(terms, 0) - offset)
    residuals = predicted.draws("y")[0] - slopes @ X.T
    assert stats.kstest(residuals.ravel(), stats.norm(0, 2).cdf).pvalue > 1e-3


def test_prediction_draws_new_and_fresh_sites_and_rejects_by_factors(result):
    def extend(mean):
        factor("positive", jnp.where(sample("z", dist.StudentT(5.0)) > 0, 0.0, -jnp.inf))

    predicted = result.predict(regression(X, None, extend), draws=DRAW_COUNT, fresh="slope_*")
    z, slopes = predicted.draws("z")[0], predicted.draws("slopes")[0]
    assert stats.binomtest(len(z), DRAW_COUNT).pvalue > 1e-3
    assert predicted.log_density == pytest.approx(np.log(len(z) / DRAW_COUNT))
    assert stats.kstest(z, lambda x: 2 * stats.t(5).cdf(x) - 1).pvalue > 1e-3
    assert not np.isin(slopes[slopes != 0], result.draws("slopes")[0]).any()
    assert predicted.fixed == {f"use_{j}" for j in range(PREDICTOR_COUNT)}


def test_runs_of_another_model_are_grouped_by_its_own_slps(result, monkeypatch):
    @model
    def comparison():
        return (
            "both"
            if sample("use_0", dist.Bernoulli(0.5)) + sample("use_1", dist.Bernoulli(0.5)) == 2
            else "not"
        )

    actual = result.predict(comparison(), draws=DRAW_COUNT)
    monkeypatch.setattr(prediction, "prefers_replay", lambda *counts: False)
    expected = result.predict(comparison(), draws=DRAW_COUNT)
    assert actual.pmf("return") == pytest.approx(expected.pmf("return"))
    assert [(x.path, x.label) for x in actual.slps] == [(x.path, x.label) for x in expected.slps]


def test_prediction_reports_invalid_models_and_missing_draws(result):
    def observe_invalid(mean):
        sample("flag", dist.Bernoulli(1.5 + mean[0] ** 2), observed=1)

    with pytest.raises(ModelError, match="invalid probs"):
        result.predict(regression(X, Y, observe_invalid), draws=DRAW_COUNT)
    with pytest.raises(ValueError, match="Add it to `keep`"):
        fit(keep=["slopes"]).predict(regression(X), draws=DRAW_COUNT)
