"""Prior draws, and the maps to unconstrained space, for the common families."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions.transforms import OrderedTransform
from scipy import stats

from checks import SIGMAS, assert_within
from upix import dist, model, sample
from upix.api import Registry, draw_prior

PAIR = np.array([0.4, 2.5])
SCALE_MATRIX = np.diag([0.5, 1.0, 2.0]) + 0.3
FAMILIES = {
    "normal": lambda: dist.Normal(PAIR, 2.0).expand([3, 2]),
    "uniform": lambda: dist.Uniform(-PAIR, 3.0),
    "log normal": lambda: dist.LogNormal(0.3, PAIR / 4),
    "half normal": lambda: dist.HalfNormal(PAIR),
    "cauchy": lambda: dist.Cauchy(1.0, PAIR),
    "half cauchy": lambda: dist.HalfCauchy(PAIR),
    "laplace": lambda: dist.Laplace(1.0, PAIR),
    "student": lambda: dist.StudentT(PAIR + 1, 1.0, 2.0),
    "exponential": lambda: dist.Exponential(PAIR),
    "gamma": lambda: dist.Gamma(PAIR, 3.0).to_event(1),
    "inverse gamma": lambda: dist.InverseGamma(PAIR + 4, 3.0),
    "beta": lambda: dist.Beta(PAIR, 2.0),
    "dirichlet": lambda: dist.Dirichlet(np.array([0.3, 1.0, 4.0])).expand([2]),
    "bernoulli": lambda: dist.Bernoulli(PAIR / 3),
    "bernoulli logits": lambda: dist.Bernoulli(logits=PAIR),
    "categorical": lambda: dist.Categorical(np.array([0.2, 0.7, 0.1])).expand([2]),
    "categorical logits": lambda: dist.Categorical(logits=np.array([PAIR, -PAIR])),
    "binomial": lambda: dist.Binomial(7, PAIR / 3),
    "discrete uniform": lambda: dist.DiscreteUniform(-2, 3),
    "geometric": lambda: dist.Geometric(PAIR / 3),
    "poisson": lambda: dist.Poisson(PAIR),
    "truncated normal": lambda: dist.TruncatedNormal(PAIR, 1.0, low=0.5),
    "weibull": lambda: dist.Weibull(2.0, PAIR + 1),
    "von mises": lambda: dist.VonMises(4.0, PAIR),
    "log uniform": lambda: dist.LogUniform(PAIR, 9.0).expand([2, 2]),
    "ordered": lambda: dist.TransformedDistribution(dist.Normal(0.0, PAIR / 3), OrderedTransform()),
    "zero sum": lambda: dist.ZeroSumNormal(2.0, (3,)),
    "lkj": lambda: dist.LKJ(3, 1.5),
    "lkj cholesky": lambda: dist.LKJCholesky(3, PAIR + 1),
    "wishart": lambda: dist.Wishart(PAIR + 4, SCALE_MATRIX),
    "inverse wishart": lambda: dist.InverseWishart(9.0, SCALE_MATRIX).expand([2]),
    "by JAX": lambda: dist.Gumbel(PAIR, 2.0),
}
DRAW_COUNT = 4000


def stage_latent(create_prior):
    return Registry(model(lambda: sample("x", create_prior()))()).follow(())


@pytest.mark.parametrize("name", FAMILIES)
def test_draws_follow_the_density(name, x64):
    """Stein's identity, E[f' + f · (log p)'] = 0, or for counts the probabilities themselves."""
    slp = stage_latent(FAMILIES[name])
    values = draw_prior(slp.latents, DRAW_COUNT, np.random.default_rng(0))
    position = slp.space.unconstrain(values)
    np.testing.assert_allclose(slp.space.constrain(position)["x"], values["x"], rtol=1e-6)
    if slp.latents[0].is_discrete:
        for value in (0, 1):
            probability, hits = (
                np.exp(FAMILIES[name]().log_prob(value)),
                (values["x"] == value).sum(0),
            )
            low, high = stats.binom.ppf(
                stats.norm.cdf([[-SIGMAS], [SIGMAS]]), DRAW_COUNT, probability
            )
            assert np.all((low <= hits) & (hits <= high))
        return
    score = slp.densities.gradient(position, np.ones(DRAW_COUNT))[2]
    for terms in (score, 1 - np.tanh(position) ** 2 + np.tanh(position) * score):
        assert_within(terms.mean(0), 0.0, terms.std(0) / np.sqrt(DRAW_COUNT))


def test_the_jacobian_of_a_simplex_is_that_of_its_map(x64):
    space = stage_latent(lambda: dist.Dirichlet(jnp.ones(4))).space
    position = np.array([0.3, -2.0, 1.0])
    jacobian = jax.jacobian(lambda x: space.constrainer.trace(x)[0][:-1])(position)
    assert space.log_jacobian(position[None])[0][0] == pytest.approx(np.linalg.slogdet(jacobian)[1])
