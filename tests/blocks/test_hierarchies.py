"""End-to-end runs on hierarchical models, against quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, model, plate, sample
from upix.api import Meter, Registry, Target
from upix_blocks import Integrator

GROUPS, TOLERANCE = 40, 0.025
RNG = np.random.default_rng(0)
Y = RNG.normal(0.0, 1.3, GROUPS)
COUNTS = RNG.poisson(np.exp(RNG.normal(1.0, 0.6, GROUPS)))
SCALES = np.linspace(0.002, 4.0, 1000)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(100)


@model
def hierarchy(kind):
    scale = sample("scale", dist.HalfNormal())
    with plate("groups", GROUPS):
        if kind == "non-centred":
            x = scale * sample("z", dist.Normal())
        else:
            x = sample("x", dist.Normal(0.0, scale))
        if kind == "counts":
            sample("y", dist.Poisson(jnp.exp(1 + x)), observed=COUNTS)
        else:
            sample("y", dist.Normal(x), observed=Y)


def compute_log_joint(kind):
    """Return the log joint density of the data and each of `SCALES`."""
    if kind == "counts":
        rates = np.exp(1 + SCALES[:, None, None] * NODES)
        terms = np.log(stats.poisson(rates).pmf(COUNTS[:, None]) @ WEIGHTS / WEIGHTS.sum())
    else:
        terms = stats.norm(0, np.hypot(1, SCALES[:, None])).logpdf(Y)
    return terms.sum(axis=1) + stats.halfnorm.logpdf(SCALES)


def assert_quantiles(result, kind):
    cdf = special.softmax(compute_log_joint(kind)).cumsum()
    values, weights = result.draws("scale")
    for level in (0.2, 0.5, 0.8):
        assert_within(weights @ (values < np.interp(level, cdf, SCALES)), level, TOLERANCE)


@pytest.mark.parametrize("kind", ["centred", "non-centred", "counts"])
def test_the_default_integrates_the_groups_out(kind):
    result = upix.infer(hierarchy(kind), tolerance=TOLERANCE)
    assert result.slps[0].diagnostics["method"] == "groups integrated out"
    log_step = np.log(SCALES[1] - SCALES[0])
    assert_evidence(result, special.logsumexp(compute_log_joint(kind)) + log_step)
    assert_quantiles(result, kind)
    if kind == "centred":
        shrinkage = special.softmax(compute_log_joint(kind)) @ (1 - 1 / (1 + SCALES**2))
        assert_within(result.mean("x"), shrinkage * Y, 2 * TOLERANCE * result.sd("x"))


@pytest.mark.parametrize("kind", ["centred", "counts"])
def test_mcmc_uses_group_updates_by_default(kind):
    result = upix.infer(hierarchy(kind), method="mcmc", tolerance=TOLERANCE)
    assert result.slps[0].diagnostics["acceptance"] > 0.8
    assert_quantiles(result, kind)


def test_groups_of_two_are_integrated_without_bias():
    times, y = np.array([[0.0], [1.0], [3.0]]), RNG.normal(size=(3, GROUPS))

    @model
    def lines():
        scale = sample("scale", dist.LogNormal())
        with plate("groups", GROUPS):
            level, slope = sample("level", dist.Normal(0.0, scale)), sample("slope", dist.Normal())
            sample("y", dist.Normal(level + slope * times), observed=y)

    rng, slp = np.random.default_rng(1), Registry(lines(), 10).follow(())
    target, design = Target.of(slp, Meter()), np.hstack([np.ones((3, 1)), times])
    covariance = np.linalg.inv(np.eye(2) + design.T @ design)
    noise = rng.multivariate_normal([0, 0], covariance, (256, GROUPS)).mT
    samples = noise + covariance @ design.T @ y
    integrator = Integrator.fit(target, np.c_[np.zeros(256), samples.reshape(256, -1)], rng)
    _, log_densities = integrator.complete(target, np.zeros((1024, 1)), rng)
    expected = stats.multivariate_normal(cov=np.eye(3) + design @ design.T).logpdf(y.T).sum()
    ratios = np.exp(log_densities - expected - stats.norm.logpdf(0))
    assert_within(ratios.mean(), 1.0, ratios.std() / np.sqrt(len(ratios)))


def test_bimodal_groups_keep_both_modes():
    @model
    def signs():
        sample("y", dist.Normal(sample("x", dist.Normal(0.3).expand([32])) ** 2, 0.3), observed=1.0)

    grid = np.linspace(-3, 3, 6001)
    log_density = stats.norm(0.3).logpdf(grid) + stats.norm(grid**2, 0.3).logpdf(1.0)
    result = upix.infer(signs(), tolerance=TOLERANCE)
    assert_evidence(result, 32 * (special.logsumexp(log_density) + np.log(0.001)))
    values, weights = result.draws("x")
    assert_within(weights @ (values > 0), special.softmax(log_density) @ (grid > 0), TOLERANCE)
