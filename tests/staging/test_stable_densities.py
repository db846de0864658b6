"""Families with a limit keep their density all the way to it."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upix import dist, model, sample
from upix.api import Registry

CHOLESKY, PROBABILITIES, COUNTS = (
    np.array([[1.5, 0.0], [0.4, 0.7]]),
    np.array([0.3, 0.7]),
    np.array([0, 2, 7]),
)
PAIRS = np.array([[2, 8], [0, 10]])
#: The distribution at a parameter c, its limit, and data.
FAMILIES = {
    "student": (lambda c: dist.StudentT(c, 1.0, 2.0), lambda: dist.Normal(1.0, 2.0), 1.0 * COUNTS),
    "multivariate student": (
        lambda c: dist.MultivariateStudentT(c, PROBABILITIES, CHOLESKY),
        lambda: dist.MultivariateNormal(PROBABILITIES, scale_tril=CHOLESKY),
        0.3 * PAIRS,
    ),
    "by mean": (lambda c: dist.NegativeBinomial2(3.0, c), lambda: dist.Poisson(3.0), COUNTS),
    "by logits": (
        lambda c: dist.NegativeBinomialLogits(c, jnp.log(3 / c)),
        lambda: dist.Poisson(3.0),
        COUNTS,
    ),
    "zero-inflated": (
        lambda c: dist.ZeroInflatedNegativeBinomial2(3.0, c, gate=0.2),
        lambda: dist.ZeroInflatedPoisson(0.2, 3.0),
        COUNTS,
    ),
    "in a mixture": (
        lambda c: dist.MixtureSameFamily(
            dist.Categorical(PROBABILITIES), dist.StudentT(c, PROBABILITIES)
        ),
        lambda: dist.MixtureSameFamily(dist.Categorical(PROBABILITIES), dist.Normal(PROBABILITIES)),
        1.0 * COUNTS,
    ),
    "beta-binomial": (
        lambda c: dist.BetaBinomial(0.3 * c, 0.7 * c, 7),
        lambda: dist.Binomial(7, 0.3),
        COUNTS,
    ),
    "beta-negative-binomial": (
        lambda c: dist.BetaNegativeBinomial(0.3 * c, 0.7 * c, 4.0),
        lambda: dist.NegativeBinomialProbs(4.0, 0.3),
        COUNTS,
    ),
    "Dirichlet-multinomial": (
        lambda c: dist.DirichletMultinomial(c * PROBABILITIES, 10),
        lambda: dist.Multinomial(10, PROBABILITIES),
        PAIRS,
    ),
}


def stage_densities(name):
    @model
    def program():
        sample("y", FAMILIES[name][0](sample("c", dist.LogNormal())), observed=FAMILIES[name][2])

    return Registry(program()).follow(()).densities


@pytest.mark.parametrize("name", FAMILIES)
def test_the_limit_is_reached(name, x64):
    _, limit, data = FAMILIES[name]
    logs, densities = np.array([25.0, 35.0, 40.0, 60.0, 200.0]), stage_densities(name)
    (actual,) = densities.likelihood(np.exp(logs))
    np.testing.assert_allclose(actual, float(limit().log_prob(data).sum()), atol=1e-7)
    # Only the prior still has a gradient there.
    gradients = densities.gradient(logs[:, None], np.ones(len(logs)))[2][:, 0]
    np.testing.assert_allclose(gradients, -logs, atol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_moderate_parameters_give_what_numpyro_gives(name, x64):
    (family, _, data), densities = FAMILIES[name], stage_densities(name)

    @settings(max_examples=8, deadline=None, derandomize=True)
    @given(st.floats(-6, 10))
    def check(log_c):
        (actual,) = densities.likelihood(np.exp([log_c]))
        np.testing.assert_allclose(actual, family(jnp.exp(log_c)).log_prob(data).sum(), atol=1e-6)

    check()
