import pickle

import arviz
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import upix
from checks import assert_within
from upix import ModelError, deterministic, dist, factor, model, plate, sample
from upix.api import Draws


def test_shared_names_are_resampled_over_all_slps(result):
    tree = result.to_arviz()
    assert list(tree.posterior.data_vars) == ["level", "sloped", "mean", "return"]
    count = tree.posterior.sizes["draw"]
    assert count <= result.effective_size
    table = arviz.summary(tree, round_to=6)
    assert_within(table["mean"]["level"], result.mean("level"), result.sd("level") / count**0.5)
    assert ((tree.sample_stats.slp == "sloped=1") == (tree.posterior.sloped == 1)).all()
    assert "slope" in result.to_arviz("sloped=1").posterior


def test_loo_matches_the_closed_form(result, regression):
    x, y = regression.x, regression.y
    tree = result.to_arviz()
    terms = tree.log_likelihood.y.values[0]
    np.testing.assert_allclose(terms, stats.norm.logpdf(y, tree.posterior["mean"].values[0]))
    held_out = [regression.log_evidence(np.delete(x, i), np.delete(y, i)) for i in range(len(x))]
    exact = sum(regression.log_evidence(x, y) - np.array(held_out))
    loo = arviz.loo(tree)
    ratios = np.exp(-terms)
    error = (ratios / ratios.mean(0)).sum(1).std() * np.sqrt(2 / len(terms))
    assert_within(loo.elpd, exact, error)


def test_chains_are_kept_and_plotted(make_result):
    x = np.random.default_rng(0).normal(size=400)
    values = {"a/b": x, "a.b": 2 * x, "draw": x > 0, "kind": np.full(400, "text")}
    tree = make_result(("one", 1.0, Draws(values, np.full(400, 1 / 400), chains=4))).to_arviz()
    assert list(tree.posterior.data_vars) == ["a.b_", "a.b", "draw_"]
    np.testing.assert_array_equal(tree.posterior["a.b_"], x.reshape(4, 100))
    assert float(arviz.summary(tree)["r_hat"]["a.b"]) < 1.1
    arviz.plot_trace(tree, var_names=["a.b"])
    assert any(len(line.get_ydata()) == 100 for axes in plt.gcf().axes for line in axes.lines)
    plt.close("all")


def test_sites_are_concatenated_and_use_the_staged_data():
    @model
    def unrolled(y):
        x = sample("x", dist.Normal(0, 1))
        sample("first", dist.Normal(x, 1), observed=y[0])
        sample("rest", dist.Normal(x, 1).mask(~np.isnan(y[1:])), observed=y[1:])

    y = np.array([1.0, np.nan, 2.0])
    result = upix.infer(unrolled(y), tolerance=0.05)
    y[:] = 0
    tree = result.to_arviz()
    exact = stats.norm.logpdf([1.0, 2.0], tree.posterior.x.values[..., None])
    np.testing.assert_allclose(tree.log_likelihood.observations, exact)


def test_loaded_result_needs_fitted_model_for_log_likelihood(result, regression):
    @model
    def other():
        factor("y", -(sample("z", dist.Normal(0, 1)) ** 2))

    stored = pickle.loads(pickle.dumps(result))
    assert not hasattr(stored.to_arviz(), "log_likelihood")
    restaged = stored.to_arviz(model=regression.model(regression.x, regression.y))
    assert restaged.log_likelihood.equals(result.to_arviz().log_likelihood)
    with pytest.raises(ModelError, match="not the fitted model"):
        stored.to_arviz(model=other())


@model
def panel(y):
    with plate("years", 4, dim=-1), plate("sites", 4, dim=-2):
        effects = sample("effects", dist.Normal(0, 1))
    with plate("years", 4):
        shares = sample("shares", dist.Dirichlet(np.ones(4)))
        totals = deterministic("totals", effects.sum(0) + shares[:, 0])
        sample("y", dist.Normal(totals, 3), observed=y)
    return totals


def test_plates_and_dims_label_every_group():
    y, years = np.array([0.5, -1.0, 2.0, 0.0]), np.arange(1950, 1954)
    result = upix.infer(panel(y), tolerance=0.05, method="importance")
    tree = result.to_arviz(coords={"years": years}, dims={"return": ["years"]})
    assert {name: x.dims[2:] for name, x in tree.posterior.data_vars.items()} == {
        "effects": ("sites", "years"),
        "shares": ("years", "shares_dim_1"),
        "totals": ("years",),
        "return": ("years",),
    }
    assert tree.observed_data.y.sel(years=1952) == 2.0
    for group in (tree.log_likelihood, tree.posterior_predictive):
        np.testing.assert_array_equal(group.y.years, years)
    for arguments, message in [
        ({"coords": {"year": years}}, "Did you mean 'years'"),
        ({"coords": {"years": years[1:]}}, "length 4"),
        ({"dims": {"totals": ["a", "b"]}}, "each axis"),
        ({"dims": {"total": ["a"]}}, "Did you mean 'totals'"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.to_arviz(**arguments)


def test_log_priors_and_replicas_serve_arviz(result, regression):
    tree = result.to_arviz()
    sloped, slope = tree.posterior.sloped.values, tree.posterior["return"].values
    np.testing.assert_allclose(tree.log_prior.slope, sloped * stats.norm.logpdf(slope))
    np.testing.assert_allclose(tree.log_prior.sloped, stats.bernoulli.logpmf(sloped, 0.3))
    residuals = (tree.posterior_predictive.y.values - tree.posterior["mean"].values).ravel()
    assert stats.kstest(residuals, "norm").pvalue > 1e-3
    assert np.isfinite(arviz.psense(tree, var_names=["level"], group="prior")["level"])
    assert arviz.loo_pit(tree).y.shape == regression.y.shape
    arviz.plot_ppc_dist(tree, num_samples=3, kind="ecdf")
    plt.close("all")
