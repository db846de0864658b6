"""Smooth posteriors are optimized, and sampled from a Laplace fit only where that is reliable."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, factor, model, sample
from upix.api import Meter, Registry, Target
from upix.plugins.task import apply_numerical_settings
from upix_importance import fit_unimodal
from upix_importance.search.terms import find_mixture_terms
from upix_kernels import is_smooth

TOLERANCE = 0.02


def get_only_slp(program):
    return Registry(program, 10).follow(())


@model
def regression(x, y):
    sample(
        "y", dist.Normal(x @ sample("slopes", dist.Normal(0, 3).expand([x.shape[1]]))), observed=y
    )


def create_regression_data(seed, width):
    """Correlated covariates of unlike scales, the data, and the posterior's mean and covariance."""
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(200, width)) + 3 * rng.normal(size=(200, 1))) * rng.lognormal(size=width)
    y = rng.normal(x @ rng.normal(size=width))
    covariance = np.linalg.inv(x.T @ x + np.eye(width) / 9)
    return x, y, covariance @ x.T @ y, covariance


@pytest.mark.parametrize(("seed", "width"), [(0, 8), (1, 20), (2, 45)])
def test_the_fit_to_a_normal_posterior_is_exact(seed, width):
    x, y, mean, covariance = create_regression_data(seed, width)
    with apply_numerical_settings():
        laplace_fit = fit_unimodal(
            Target.of(get_only_slp(regression(x, y)), meter := Meter()),
            meter,
            np.random.default_rng(0),
        )
    whitened_factor = laplace_fit.whiten(laplace_fit.mean + np.linalg.cholesky(covariance).T)
    np.testing.assert_allclose(laplace_fit.whiten(mean), 0, atol=1e-6)
    np.testing.assert_allclose(whitened_factor.T @ whitened_factor, np.eye(width), atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "mcmc"])
def test_a_wide_regression_needs_no_annealing(method):
    x, y, mean, covariance = create_regression_data(3, 50)
    result = upix.infer(regression(x, y), method=method, tolerance=TOLERANCE)
    assert_within(result.mean("slopes"), mean, 2 * TOLERANCE * np.sqrt(np.diag(covariance)))
    assert not result.slps[0].doubts
    if method == "auto":
        assert result.slps[0].diagnostics["method"] == "one mode"
        assert_evidence(result, stats.multivariate_normal(cov=9 * x @ x.T + np.eye(200)).logpdf(y))


@pytest.mark.parametrize("method", ["auto", "mcmc"])
def test_a_second_mode_is_kept(method):
    @model
    def signed():
        x = sample("x", dist.Normal(0.6).expand([10]))
        sample("square", dist.Normal(x[0] ** 2, 0.3), observed=1.0)
        sample("rest", dist.Normal(x[1:], 0.2), observed=np.zeros(9))

    grid = np.linspace(-3, 3, 6001)
    probabilities = special.softmax(
        stats.norm(0.6).logpdf(grid) + stats.norm(grid**2, 0.3).logpdf(1.0)
    )
    values, weights = upix.infer(signed(), method=method, tolerance=TOLERANCE).draws("x")
    assert_within(weights @ (values[:, 0] > 0), probabilities @ (grid > 0), TOLERANCE)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("rank", "width", "is_rotated"), [(1, 0.05, False), (1, 0.3, True), (4, 0.02, True)]
)
def test_a_slab_around_a_spike_is_kept(rank, width, is_rotated, seed):
    axes = stats.ortho_group.rvs(10, random_state=seed) if is_rotated else np.eye(10)
    spike_at_zero = stats.norm(0, np.hypot(3, width)).logpdf(0)

    @model
    def spike_and_slab():
        z = sample("x", dist.Normal(0.0, 3.0).expand([10])) @ axes
        sample("rest", dist.Normal(z[rank:], 0.2), observed=np.zeros(10 - rank))
        spike = (dist.Normal(0.0, width).log_prob(z[:rank]) - spike_at_zero).sum()
        factor("spike", jnp.logaddexp(0.0, spike + np.log(9)))

    result = upix.infer(spike_and_slab(), tolerance=TOLERANCE, seed=seed)
    values, weights = result.draws("x")
    spike_sd = 3 * width / np.hypot(3, width)
    expected = 0.2 * stats.norm.sf(1.5 / 3) + 1.8 * stats.norm.sf(1.5 / spike_sd)
    assert_within(weights @ (abs(values @ axes[:, 0]) > 1.5), expected, TOLERANCE / 2)


@pytest.mark.parametrize("indexes", [False, True])
def test_a_logistic_density_is_smooth_and_an_index_is_not(indexes):
    @model
    def program():
        x = sample("x", dist.Normal())
        logit = jnp.array([0.0, 1.0])[(x > 0).astype(int)] if indexes else x
        sample("y", dist.Bernoulli(logits=logit), observed=1)

    assert is_smooth(get_only_slp(program())) != indexes


def test_a_clipped_scale_under_a_guard_is_no_mixture():
    @model
    def guarded():
        x = sample("x", dist.Normal(0, 1))
        if x > 0:
            sample("y", dist.Cauchy(0.0, jnp.maximum(x, 0.1)), observed=1.0)

    @model
    def spike_on_a_background():
        factor("y", jnp.logaddexp(-(sample("x", dist.Normal(0, 1)) ** 2), -3.0))

    with apply_numerical_settings():
        assert find_mixture_terms(Registry(guarded()).follow((1,))) is None
        assert find_mixture_terms(get_only_slp(spike_on_a_background())).outputs[0].size == 2
