"""Predictive densities of new data that few posterior draws explain."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_within
from upix import ConvergenceWarning, dist, model, plate, sample

RNG = np.random.default_rng(0)
X = RNG.normal(size=(204, 3))
Y = X @ [1.0, -1.0, 0.7] + RNG.normal(size=204)
OLD, NEW = slice(4), slice(4, None)


@model
def regression(x, y, has_offset=False):
    """The number of predictors is random. Each data set may have an offset of its own."""
    size = int(sample("size", dist.DiscreteUniform(2, 3)))
    means = x[:, :size] @ sample("slopes", dist.Normal(0.0, 1.0).expand([size]))
    means += sample("offset", dist.Normal(0.0, 1.0)) if has_offset else 0.0
    with plate("rows", len(y)):
        sample("y", dist.Normal(means, 1.0), observed=y)


def compute_log_density(offset_rows=()):
    covariance = np.eye(len(Y))
    for rows in offset_rows:
        covariance[rows, rows] += 1
    covariances = [covariance + X[:, :size] @ X[:, :size].T for size in (2, 3)]
    joint, fitted = (
        special.logsumexp(
            [stats.multivariate_normal.logpdf(Y[i], cov=c[i, i]) for c in covariances]
        )
        for i in (slice(None), OLD)
    )
    return joint - fitted


@pytest.fixture(scope="module")
def fit():
    return upix.infer(regression(X[OLD], Y[OLD]), tolerance=0.03)


def check_density(prediction, expected):
    assert "needs inference" in str(prediction)
    assert_within(prediction.log_density, expected, prediction.log_density_se)
    assert prediction.log_density_se < 0.2
    assert f"{prediction.log_density:.2f} ±" in str(prediction)


@pytest.mark.parametrize("has_offset", [False, True], ids=["shared latents", "a new latent"])
def test_large_test_set_over_several_slps(fit, has_offset):
    prediction = fit.predict(regression(X[NEW], Y[NEW], has_offset))
    check_density(prediction, compute_log_density([NEW] * has_offset))


def test_fresh_latents_are_not_shared():
    result = upix.infer(regression(X[OLD], Y[OLD], True), tolerance=0.03)
    prediction = result.predict(regression(X[NEW], Y[NEW], True), fresh="offset")
    check_density(prediction, compute_log_density([OLD, NEW]))


def test_loaded_result_needs_the_fitted_model(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded, new = upix.load(tmp_path / "fit.nc"), regression(X[NEW], Y[NEW])
    with pytest.warns(ConvergenceWarning, match="unreliable.*fitted_model"):
        prediction = pickle.loads(pickle.dumps(loaded.predict(new)))
    assert prediction.log_density_se == np.inf
    assert "unreliable" in str(prediction)
    with pytest.warns(ConvergenceWarning, match="not the same posterior"):
        assert loaded.predict(new, fitted_model=regression(X[:2], Y[:2])).log_density_se == np.inf
    with pytest.raises(TypeError, match="fitted_model"):
        loaded.predict(new, fitted_model=regression)
    check_density(
        loaded.predict(new, fitted_model=regression(X[OLD], Y[OLD])), compute_log_density()
    )


def test_data_that_change_before_the_first_use_are_noticed(fit):
    y = Y[NEW].copy()
    prediction = fit.predict(regression(X[NEW], y))
    y += 1
    with pytest.warns(ConvergenceWarning, match="have changed"):
        assert prediction.log_density_se == np.inf
