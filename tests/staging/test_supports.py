"""Latents whose prior mass lies outside NumPyro's `biject_to(support)`, or on single values."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from jax.scipy.special import logsumexp, softmax
from scipy import integrate, stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from upix import ModelError, dist, factor, model, plate, sample
from upix.api import Registry

Affine, Exp = dist.transforms.AffineTransform, dist.transforms.ExpTransform
HALVES = np.full(2, 0.5)
REAL, POSITIVE = dist.constraints.real, dist.constraints.positive


def convolve(reference, y):
    """Return the density at `y` of a draw from `reference` plus normal noise of scale 0.3."""
    return integrate.quad(
        lambda x: reference.pdf(x) * stats.norm.pdf(y, x, 0.3),
        max(reference.support()[0], y - 3),
        min(reference.support()[1], y + 3),
    )[0]


def mix(*components, **options):
    return dist.MixtureGeneral(dist.Categorical(HALVES), list(components), **options)


NOISE = stats.norm(0, 0.3).pdf
#: The prior of x, an observation of it with noise, and the evidence.
PRIORS = {
    "components with different supports": (
        lambda: mix(dist.Uniform(0.0, 1.0), dist.Uniform(2.0, 3.0)),
        1.6,
        (convolve(stats.uniform(0, 1), 1.6) + convolve(stats.uniform(2, 1), 1.6)) / 2,
    ),
    "a declared support that is too narrow": (
        lambda: mix(dist.Exponential(), dist.Normal(), support=POSITIVE),
        -0.2,
        (convolve(stats.expon(), -0.2) + convolve(stats.norm(), -0.2)) / 2,
    ),
    "hurdle": (
        lambda: dist.HurdleGamma(0.4, 2.0, 1.0),
        0.3,
        0.4 * NOISE(0.3) + 0.6 * convolve(stats.gamma(2), 0.3),
    ),
    "spike and slab": (
        lambda: mix(dist.Delta(0.0), dist.Normal(), support=REAL),
        0.3,
        (NOISE(0.3) + convolve(stats.norm(), 0.3)) / 2,
    ),
    "hurdle below a discrete support": (
        lambda: dist.HurdleDistribution(dist.DiscreteUniform(1, 2), gate=0.5),
        0.4,
        NOISE([0.4, 0.6, 1.6]) @ [0.5, 0.25, 0.25],
    ),
    "shifted count": (
        lambda: dist.TransformedDistribution(dist.Poisson(1.0), Affine(1, 1)),
        1.4,
        stats.poisson.pmf(np.arange(20), 1) @ NOISE(np.arange(20) - 0.4),
    ),
    "infinite upper bound": (
        lambda: dist.TruncatedNormal(low=0.0, high=np.inf),
        0.2,
        convolve(stats.halfnorm(), 0.2),
    ),
    "two infinite bounds": (
        lambda: dist.TruncatedNormal(low=-np.inf, high=np.inf),
        0.2,
        convolve(stats.norm(), 0.2),
    ),
    "negative scale": (
        lambda: dist.TransformedDistribution(dist.Exponential(), Affine(0.0, -1.0, POSITIVE)),
        -0.2,
        convolve(stats.expon(), 0.2),
    ),
    "shifted log normal": (
        lambda: dist.TransformedDistribution(dist.Normal(), [Exp(), Affine(1.0, 1.0)]),
        1.1,
        convolve(stats.lognorm(1, 1), 1.1),
    ),
}


@pytest.mark.parametrize("method", ["auto", "anneal"])
@pytest.mark.parametrize("name", PRIORS)
def test_no_prior_mass_is_lost(name, method):
    create_distribution, y, evidence = PRIORS[name]

    def program():
        sample("y", dist.Normal(sample("x", create_distribution()), 0.3), observed=y)

    result = upix.infer(model(program)(), method=method, estimator="bridge", tolerance=0.02)
    assert_evidence(result, np.log(evidence))


def test_a_mixture_has_a_gradient_outside_the_support_of_a_component(x64):
    def program():
        components = dist.LogNormal(loc := sample("loc", dist.Normal())), dist.Normal(loc)
        sample("y", mix(*components, support=REAL), observed=-1.0)

    densities = Registry(model(program)()).follow(()).densities
    assert densities.gradient(np.ones((1, 1)), np.ones(1))[2] == pytest.approx(-3.0)


def test_a_branch_on_a_hurdle_latent():
    def program():
        with plate("items", 2):
            amounts = sample("amounts", dist.HurdleLogNormal(0.3))
        return "none" if amounts.sum() == 0 else "some"

    assert_pmf(upix.infer(model(program)()), "return", {"none": 0.09})


class Mislabelled(dist.Normal):
    support = POSITIVE


def test_a_prior_that_draws_outside_its_declared_support_is_refused():
    with pytest.raises(ModelError, match=r"'x'.*outside the support"):
        upix.infer(model(lambda: sample("x", Mislabelled()))())


def test_an_unobserved_censored_site_is_drawn_from_its_base():
    def program(y):
        sample("y", dist.RightCensoredDistribution(dist.Exponential(2.0), np.ones(2, bool)), y)

    for y in (None, np.ones(2)):
        assert_within(upix.simulate(model(program)(y), draws=2500).mean("y"), 0.5, 0.01)


@pytest.mark.parametrize("create_plate", [plate, numpyro.plate])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: jnp.max(x, initial=-1.0),
        lambda x: jnp.exp(logsumexp(x)),
        lambda x: jnp.sum(jnp.sin(x) * softmax(x)),
    ],
)
def test_a_plate_may_be_empty(create_plate, reduce):
    def program():
        with create_plate("items", sample("k", dist.Bernoulli(0.25))):
            return reduce(sample("x", dist.Normal()))

    result = upix.infer(model(program)(), tolerance=0.05)
    assert result.pmf("k") == pytest.approx({0: 0.75, 1: 0.25})
    assert result.quantile("return", 0.5) == reduce(jnp.zeros(0))


@pytest.mark.parametrize(
    "create_distribution",
    [
        lambda k: dist.LKJCholesky(k),
        lambda k: dist.LKJ(k),
        lambda k: dist.ZeroSumNormal(1.0, (k,)),
        lambda k: dist.GaussianRandomWalk(1.0, k),
        lambda k: dist.GaussianStateSpace(k, jnp.eye(1), jnp.eye(1)),
    ],
)
def test_a_dimension_may_be_sampled(create_distribution):
    def program():
        sample("x", create_distribution(sample("k", dist.DiscreteUniform(2, 3))))

    slp = Registry(model(program)()).follow((), lambda fork: fork.decision.outcomes[-1])
    assert slp.pinned == {"k": 3}
    assert np.isfinite(slp.densities.joint(np.zeros((1, slp.space.dimension)))).all()


def test_a_distribution_may_close_over_latents():
    def program():
        k = sample("k", dist.DiscreteUniform(1, 2))
        drift = sample("drift", dist.Normal(jnp.zeros(k), 1.0)).sum()
        sde = dist.EulerMaruyama(jnp.arange(3.0), lambda x, t: (drift + k, 1.0), dist.Normal())
        sample("y", dist.Normal(sample("path", sde)[-1], 1.0), observed=1.0)

    result = upix.infer(model(program)(), tolerance=0.02)
    evidences = stats.norm.pdf(1.0, [2, 4], np.sqrt([8, 12])) / 2
    assert_evidence(result, np.log(evidences.sum()))
    assert_pmf(result, "k", {1: evidences[0] / evidences.sum()}, 0.02)


def test_unit_vectors_may_be_stored_in_float32():
    angles = np.random.default_rng(0).normal(size=20)
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=-1)

    def program(y):
        sample("y", dist.ProjectedNormal(sample("c", dist.Normal().expand([2]))), observed=y)

    single, double = (
        Registry(model(program)(y)).follow(()).densities.likelihood(np.ones((1, 2)))[0]
        for y in (vectors.astype(np.float32), vectors)
    )
    assert single == pytest.approx(double, rel=1e-6)


def test_a_complex_operand():
    def program():
        factor("phase", jnp.abs(1 + jnp.exp(sample("x", dist.Uniform(0, np.pi)) * 1j) - 0j) ** 2)

    expected = integrate.quad(lambda x: np.exp(2 + 2 * np.cos(x)) / np.pi, 0, np.pi)[0]
    assert_evidence(upix.infer(model(program)(), estimator="prior"), np.log(expected))
