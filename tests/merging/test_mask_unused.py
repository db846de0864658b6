"""Single SLPs in which indicators switch continuous elements off."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from upix import deterministic, dist, factor, model, sample
from upix.analysis import mask_unused
from upix.api import Registry, draw_prior

X = np.random.default_rng(0).normal(size=(20, 5))
Y = np.random.default_rng(1).normal(size=20)


@model
def regression(compute_mean, create_prior):
    use = sample("use", dist.Bernoulli(0.4).expand([5]))
    scale = sample("scale", dist.LogNormal(0.0, 0.5))
    beta = sample("beta", create_prior(scale).expand([5]))
    deterministic("doubled", 2 * beta)
    sample("y", dist.Normal(compute_mean(use, beta), 1.5), observed=Y)


def mask_regression(compute_mean, create_prior=lambda scale: dist.Normal(1.0, scale), count=16):
    program = mask_unused(Registry(regression(compute_mean, create_prior)).follow(()))
    draws = draw_prior(program.latents, count, np.random.default_rng(2))
    return program, program.space.unconstrain(draws), draws


@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda use, beta: X @ (use * beta),
        lambda use, beta: X @ jnp.where(use, beta, 0.0),
        lambda use, beta: X @ jnp.where(use == 0, 0.0, beta),
        lambda use, beta: (X * use) @ beta,
        lambda use, beta: (X * beta) @ use,
        lambda use, beta: (X * beta * use).sum(1),
        lambda use, beta: sum(use[j] * X[:, j] * beta[j] for j in range(5)),
    ],
)
def test_density_omits_the_prior_of_unused_elements(compute_mean):
    program, positions, draws = mask_regression(compute_mean, lambda s: dist.Exponential(s))
    use, scale, beta = draws["use"], draws["scale"][:, None], draws["beta"]
    terms = stats.bernoulli(0.4).logpmf(use) + use * (np.log(scale * beta) - scale * beta)
    expected = terms.sum(1) + stats.norm(0, 0.5).logpdf(np.log(draws["scale"]))
    expected += stats.norm(use * beta @ X.T, 1.5).logpdf(Y).sum(1)
    expected_active = np.hstack([np.ones((len(use), 6)), use]).astype(bool)
    log_joint, is_active = program.density(np.where(expected_active, positions, np.nan))
    np.testing.assert_array_equal(is_active, expected_active)
    np.testing.assert_allclose(log_joint, expected, rtol=1e-10)


def test_element_with_another_read_stays_active():
    program, positions, draws = mask_regression(lambda use, beta: X @ (use * beta) + beta[0])
    is_active = program.density(positions)[1][:, 6:]
    np.testing.assert_array_equal(is_active, draws["use"] | (np.arange(5) == 0))


def test_without_the_pattern_density_equals_that_of_the_slp():
    @model
    def guarded():
        use, x = sample("use", dist.Bernoulli(0.5).expand([2])), sample("x", dist.Gamma(2.0))
        if sample("pinned", dist.Bernoulli(0.3)) and x > 1:
            factor("weight", -x * use.sum())

    slp = Registry(guarded()).follow((1, 1))
    program = mask_unused(slp)
    positions = slp.space.unconstrain(draw_prior(slp.latents, 32, np.random.default_rng(0)))
    log_joint, is_active = program.density(positions)
    assert is_active.all()
    np.testing.assert_allclose(log_joint, sum(slp.densities.joint(positions)))
    (group,) = program.group_traces(positions)
    assert (group.path, group.label) == (slp.path, slp.label)
    np.testing.assert_array_equal(group.values["pinned"], np.ones(32))


def test_separately_named_sites_are_masked():
    @model
    def program():
        uses = [sample(f"use_{j}", dist.Bernoulli(0.5)) for j in range(5)]
        terms = [(1 - uses[j]) * sample(f"b_{j}", dist.Normal()) * X[:, j] for j in range(5)]
        sample("y", dist.Normal(sum(terms)), observed=Y)

    masked = mask_unused(Registry(program()).follow(()))
    positions = masked.space.unconstrain(draw_prior(masked.latents, 8, np.random.default_rng(0)))
    np.testing.assert_array_equal(masked.density(positions)[1][:, 5:], 1 - positions[:, :5])
    assert masked.verify(positions)


def test_unused_elements_are_drawn_from_their_conditional_prior():
    program, positions, draws = mask_regression(lambda use, beta: X @ (use * beta), count=2000)
    is_active = program.density(positions)[1]
    (group,) = program.group_traces(np.where(is_active, positions, 9.0), np.random.default_rng(3))
    is_used, beta = draws["use"] == 1, group.values["beta"]
    np.testing.assert_array_equal(beta[is_used], draws["beta"][is_used])
    np.testing.assert_array_equal(group.values["doubled"], 2 * beta)
    standardized = (beta - 1) / draws["scale"][:, None]
    assert stats.kstest(standardized[~is_used], "norm").pvalue > 1e-3
