"""Masks and scales on latents, and what they do to the evidence."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from scipy import stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from upix import ModelError, dist, model, plate, sample
from upix.api import Registry


def infer(program, **options):
    return upix.infer(model(program)(), **{"estimator": "bridge", "tolerance": 0.02} | options)


@pytest.mark.parametrize("mask", [False, np.array(False), np.array([False])])
def test_a_masked_latent_that_is_read_has_a_flat_prior(mask):
    result = infer(lambda: sample("y", dist.Normal(sample("x", dist.Normal().mask(mask)), 0.5), 2))
    assert_evidence(result, 0.0)
    assert_within(result.mean("x"), 2.0, 0.5 / np.sqrt(result.effective_size))


def test_each_masked_element_is_flat_only_if_it_is_read():
    def program():
        x = sample("x", dist.Normal().expand([3]).mask(np.array([True, False, False])).to_event(1))
        sample("y", dist.Normal(x[:2], 0.5), observed=np.ones(2))

    assert_evidence(infer(program), stats.norm.logpdf(1, 0, np.sqrt(1.25)))


@pytest.mark.parametrize("is_observed", [True, False, np.array([True, False])])
@pytest.mark.parametrize("family", [dist.Normal, lambda x: dist.Bernoulli(logits=x)])
def test_obs_mask_leaves_the_evidence_of_the_observed_part(is_observed, family):
    def program():
        x = sample("x", dist.Normal())
        with plate("rows", 2):
            y = sample("y", family(x), np.where(is_observed, 1.0, np.nan), obs_mask=is_observed)
        sample("total", dist.Normal(0 * y.sum(), 1.0), observed=0.0)

    grid = np.linspace(-8, 8, 1601)
    terms = stats.norm.pdf(1 - grid) if family is dist.Normal else stats.logistic.cdf(grid)
    likelihood = terms ** np.broadcast_to(is_observed, 2).sum() * stats.norm.pdf(0)
    assert_evidence(infer(program), np.log(np.trapezoid(stats.norm.pdf(grid) * likelihood, grid)))


def test_padding_under_a_sampled_mask_has_no_effect():
    def program():
        is_active = jnp.arange(3) <= sample("k", dist.DiscreteUniform(0, 2))
        with handlers.mask(mask=is_active):
            terms = sample("terms", dist.Normal(0, 2).expand([3]))
        sample("y", dist.Normal(jnp.sum(terms * is_active), 1.0), observed=4.0)

    evidences = stats.norm.pdf(4, 0, np.sqrt([5, 9, 13]))
    assert_pmf(infer(program), "k", dict(enumerate(evidences / evidences.sum())), 0.02)


def test_a_masked_latent_that_a_decision_reads_is_flat():
    result = infer(lambda: int(sample("b", dist.Bernoulli(0.1).mask(np.array(False)))))
    assert result.pmf("b") == pytest.approx({0: 0.5, 1: 0.5})


def test_a_scale_wider_than_its_latent_counts_each_entry():
    def program():
        with handlers.scale(scale=np.array([1.0, 3.0])):
            sample("x", dist.Normal())

    assert_evidence(infer(program), -1.5 * np.log(2 * np.pi) - np.log(2))


def test_a_masked_event_keeps_the_support_of_its_other_elements():
    y = np.array([1.0, 4.0, np.nan])

    def program():
        uniform = dist.Uniform(0.0, sample("upper", dist.Uniform(0.5, 10.0)))
        sample("y", uniform.expand([3]).mask(~np.isnan(y)).to_event(1), observed=y)

    assert_evidence(infer(program), np.log(0.15 / 9.5))


def test_a_masked_row_may_have_a_missing_predictor():
    x, y = np.array([1.0, np.nan, 2.0]), np.array([1.0, 9.0, 3.0])

    def program():
        sample("y", dist.Normal(sample("slope", dist.Normal()) * x).mask(~np.isnan(x)), observed=y)

    covariance = np.eye(2) + np.outer(x[::2], x[::2])
    assert_evidence(infer(program), stats.multivariate_normal(cov=covariance).logpdf(y[::2]))


def test_a_flat_prior_on_a_point_mass_is_refused():
    with pytest.raises(ModelError, match=r"'x\..*point mass"):
        infer(
            lambda: sample("y", dist.Normal(sample("x", dist.HurdleGamma(0.5, 1).mask(False))), 1)
        )


MISSING_X, Y = np.array([1.0, np.nan, 2.0]), np.array([1.0, 9.0, 3.0])


def regress(x, y, predict=lambda slope, x: slope * x):
    loc = sample("intercept", dist.Normal()) + predict(sample("slope", dist.Normal()), x)
    sample("y", dist.Normal(loc, sample("scale", dist.HalfNormal())).mask(~np.isnan(x)), y)


@pytest.mark.parametrize(
    "predict",
    [lambda slope, x: slope * x, lambda slope, x: jnp.where(np.isnan(x), 0, jnp.exp(slope * x))],
)
def test_a_missing_predictor_in_a_masked_row_leaves_the_gradient_finite(predict, x64):
    actual, expected = (
        Registry(model(regress)(x, y, predict))
        .follow(())
        .densities.gradient(np.ones((1, 3)), np.ones(1))
        for x, y in ((MISSING_X, Y), (MISSING_X[::2], Y[::2]))
    )
    np.testing.assert_allclose(actual[2], expected[2])


def test_a_model_may_inspect_missing_values(x64):
    def program():
        sample("y", dist.Normal(jnp.nansum(sample("slope", dist.Normal()) * MISSING_X)), 3.0)

    densities = Registry(model(program)()).follow(()).densities
    assert densities.joint(np.ones((1, 1)))[1] == pytest.approx(stats.norm.logpdf(0))


def test_masked_rows_with_a_missing_predictor_are_simulated_as_nan():
    runs = upix.simulate(model(regress)(MISSING_X, Y), draws=5)
    np.testing.assert_array_equal(np.isnan(runs[0]["y"]), np.isnan(MISSING_X))
