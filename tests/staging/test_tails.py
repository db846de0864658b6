"""Truncated and censored distributions, and vague priors, where the plain formulas underflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, model, sample
from upix.api import Registry
from upix.graph import Program, record, variable
from upix.staging.tails import compute_log_tails

pytestmark = pytest.mark.usefixtures("x64")


def create_mixture(*components):
    return dist.Mixture(dist.Categorical(jnp.array([0.5, 0.5])), list(components))


#: For each family, a point where its cdf underflows and one where its survival does, if any.
FAR_POINTS = {
    "normal": (lambda a: dist.Normal(1.0, a), -90.0, 120.0),
    "cauchy": (lambda a: dist.Cauchy(1.0, a), -1e20, 1e20),
    "laplace": (lambda a: dist.Laplace(1.0, a), -2e3, 2e3),
    "logistic": (lambda a: dist.Logistic(1.0, a), -2e3, 2e3),
    "soft laplace": (lambda a: dist.SoftLaplace(1.0, a), -2e3, 2e3),
    "asymmetric laplace": (lambda a: dist.AsymmetricLaplace(1.0, a, 2.0), -5e3, 2e3),
    "student": (lambda a: dist.StudentT(500 * a, 1.0, 1.0), -70.0, 90.0),
    "nearly normal student": (lambda a: dist.StudentT(1e6 * a, 1.0, 1.0), -70.0, 90.0),
    "half normal": (lambda a: dist.HalfNormal(a), 1e-30, 100.0),
    "half cauchy": (lambda a: dist.HalfCauchy(a), 1e-30, 1e30),
    "levy": (lambda a: dist.Levy(0.0, a), 1e-3, 1e40),
    "exponential": (lambda a: dist.Exponential(a), 1e-30, 1e3),
    "weibull": (lambda a: dist.Weibull(a, 3.0), 1e-120, 30.0),
    "gumbel": (lambda a: dist.Gumbel(0.0, a), -14.0, 2e3),
    "gompertz": (lambda a: dist.Gompertz(a, 1.0), 1e-30, 7.0),
    "dagum": (lambda a: dist.Dagum(a, 3.0, 1.0), 1e-70, 1e120),
    "gamma": (lambda a: dist.Gamma(300 * a, 1.0), 50.0, 2500.0),
    "log normal": (lambda a: dist.LogNormal(0.0, a / 10), 1e-5, 1e5),
    "inverse gamma": (lambda a: dist.InverseGamma(a, 1.0), 1e-3, 1e30),
    "beta": (lambda a: dist.Beta(400 * a, 900.0), 0.02, 0.97),
    "mixture": (lambda a: create_mixture(dist.Normal(0.0, a), dist.Normal(3.0, 1.0)), -90.0, 120.0),
    "truncated": (lambda a: dist.TruncatedNormal(0.0, a, low=1.0), 1 + 1e-9, 120.0),
}


def create_program(function, create_distribution):
    inputs = [variable(name, (), np.float64) for name in "ax"]
    return Program(inputs, record(lambda a, x: list(function(create_distribution(a), x)), *inputs))


def integrate_log_tail(log_density, start, sign, bound):
    """Integrate from `start` towards `bound` over log distance, on which any tail is smooth."""
    extent = np.log(min(abs(bound - start), 1e30 * max(abs(start), 1)))
    log_distance = np.linspace(np.log(abs(start)) - 33, extent - 1e-13, 40_001)
    terms = log_density(start + sign * np.exp(log_distance)) + log_distance
    maximum = np.nanmax(terms)
    return maximum + np.log(
        integrate.simpson(np.nan_to_num(np.exp(terms - maximum)), x=log_distance)
    )


@pytest.mark.parametrize("name", FAR_POINTS)
def test_log_tails_equal_the_integral_of_the_density(name):
    create_distribution, low, high = FAR_POINTS[name]
    density = create_program(lambda d, x: [d.log_prob(x)], create_distribution)
    lower_bound = {"truncated": 1.0}.get(name, 0.0 if low > 0 else -np.inf)
    upper_bound = 1.0 if name == "beta" else np.inf

    def log_density(x):
        return density(np.full(x.shape, 2.0), x)[0]

    tails = create_program(compute_log_tails, create_distribution)
    log_cdf, log_survival = tails(np.full(2, 2.0), np.array([low, high]))
    expected = [
        integrate_log_tail(log_density, low, -1, lower_bound),
        integrate_log_tail(log_density, high, 1, upper_bound),
    ]
    np.testing.assert_allclose([log_cdf[0], log_survival[1]], expected, rtol=1e-6, atol=1e-4)
    np.testing.assert_allclose(np.logaddexp(log_cdf, log_survival), 0, atol=1e-7)


@pytest.mark.parametrize(
    ("create_distribution", "reference"),
    [
        (lambda a: dist.Poisson(500 * a), stats.poisson(1000)),
        (lambda a: dist.NegativeBinomial(1000 * a, probs=1 / 3), stats.nbinom(2000, 2 / 3)),
    ],
)
def test_log_tails_of_counts_equal_the_sum_of_the_pmf(create_distribution, reference):
    counts = np.array([3, 1000, 4000])
    log_cdf, log_survival = create_program(compute_log_tails, create_distribution)(
        np.full(3, 2.0), counts
    )
    log_pmf = reference.logpmf(np.arange(20_000))
    np.testing.assert_allclose(log_cdf, np.logaddexp.accumulate(log_pmf)[counts], 1e-7, 1e-9)
    expected = np.logaddexp.accumulate(log_pmf[::-1])[::-1][counts + 1]
    np.testing.assert_allclose(log_survival, expected, 1e-7, 1e-9)


def stage_likelihood(create_distribution, data):
    def program():
        sample("y", create_distribution(sample("a", dist.Normal(0, 1e3))), observed=data)

    return Registry(model(program)()).follow(()).densities


@pytest.mark.parametrize("loc", [-0.5, -50.0, -1e5, -1e12])
@pytest.mark.parametrize("high", [None, 2.0, np.inf])
def test_a_truncated_normal_is_normalized_at_any_distance(loc, high):
    y = -1 / loc / 2
    densities = stage_likelihood(lambda a: dist.TruncatedNormal(a, 1.0, low=0.0, high=high), y)
    end = min(high or np.inf, -60 / loc)
    mass = integrate.quad(lambda x: np.exp(loc * x - x**2 / 2), 0, end, epsabs=0)[0]
    expected = loc * y - y**2 / 2 - np.log(mass)
    assert densities.likelihood(np.array([loc]))[0] == pytest.approx(expected, abs=1e-6)


def test_a_very_wide_truncated_normal_is_uniform():
    densities = stage_likelihood(lambda a: dist.TruncatedNormal(3.0, a, low=0.0, high=2.0), 0.5)
    np.testing.assert_allclose(densities.likelihood(np.logspace(5, 40, 36))[0], -np.log(2), 1e-8)


CENSORED = {
    "right": (
        lambda a: dist.RightCensoredDistribution(dist.Weibull(a, 2.0), np.array([1, 0, 1], bool)),
        np.array([0.0, 1.0, 90.0]),
        lambda a: stats.weibull_min.logpdf(1, 2, scale=a) - (90 / a) ** 2,
    ),
    "left": (
        lambda a: dist.LeftCensoredDistribution(dist.Normal(a, 1.0), np.array([1, 0], bool)),
        np.array([-70.0, 1.0]),
        lambda a: special.log_ndtr(-70 - a) + stats.norm.logpdf(1 - a),
    ),
    "interval": (
        lambda a: dist.IntervalCensoredDistribution(
            dist.Exponential(a), np.array([0, 1, 0, 0, 1], bool), np.array([0, 0, 1, 0, 1], bool)
        ),
        np.array([[0, 1], [-np.inf, 1], [400, np.nan], [900, 901], [1, 2]]),
        lambda a: 3 * np.log1p(-np.exp(-a)) - 1300 * a + np.log1p(np.exp(-2 * a) - np.exp(-a)),
    ),
    "narrow interval far from zero": (
        lambda a: dist.IntervalCensoredDistribution(dist.Normal(1e6, a), False, False),
        np.array([1e6, 1e6 + 2]),
        lambda a: np.log(stats.norm.cdf(2 / a) - 0.5),
    ),
    "ordinal": (
        lambda a: dist.OrderedLogistic(-50 * a, np.array([0.0, 1.0])),
        np.array([0, 1, 2]),
        lambda a: np.log1p(-np.exp(-1)) - 100 * a - 1,
    ),
    "student with unknown degrees of freedom": (
        lambda a: dist.RightCensoredDistribution(dist.StudentT(a), np.array([1, 1, 0], bool)),
        np.array([-1.0, 9.0, 0.0]),
        lambda a: stats.t.logsf([-1, 9], a).sum() + stats.t.logpdf(0, a),
    ),
}


@pytest.mark.parametrize("name", CENSORED)
def test_censored_likelihood_and_gradient(name):
    create_distribution, data, expected = CENSORED[name]
    _, log_likelihood, gradient = stage_likelihood(create_distribution, data).gradient(
        np.array([[2.0]]), np.ones(1)
    )
    assert log_likelihood == pytest.approx(expected(2.0), rel=1e-10)
    assert gradient == pytest.approx((expected(2.00001) - expected(1.99999)) / 2e-5, abs=1e-4)


@pytest.mark.parametrize(
    ("create_distribution", "mean"),
    [
        (lambda: dist.TruncatedNormal(0.0, 1.0, low=100.0), stats.truncnorm.mean(100, np.inf)),
        (lambda: dist.TruncatedNormal(1e9, 1.0, low=-1.0, high=0.0), -1e-9),
        (lambda: dist.TruncatedNormal(0.0, 1e20, low=1.0, high=2.0), 1.5),
        (lambda: dist.TruncatedDistribution(dist.Laplace(), high=-900.0), -901.0),
        (lambda: dist.TruncatedGamma(1.0, 1.0, low=900.0), 901.0),
    ],
)
def test_truncated_draws_far_in_a_tail(create_distribution, mean):
    values = upix.simulate(model(lambda: sample("x", create_distribution()))(), draws=2000).draws(
        "x"
    )[0]
    assert abs(values.mean() - mean) < 4 * values.std() / np.sqrt(len(values))


@pytest.mark.parametrize("method", ["auto", "anneal"])
def test_a_vague_gamma_prior_with_zero_counts(method):
    counts, a = np.array([0, 0, 4]), 0.001

    def program():
        rates = sample("rates", dist.Gamma(a, a).expand([3]))
        sample("counts", dist.Poisson(rates), observed=counts)

    result = upix.infer(model(program)(), method=method, estimator="bridge", tolerance=0.02)
    assert_evidence(result, stats.nbinom.logpmf(counts, a, a / (1 + a)).sum())


@pytest.mark.parametrize("method", ["auto", "anneal"])
def test_a_sparse_dirichlet_prior_with_zero_counts(method):
    counts, concentration = np.array([7, 0, 0, 2]), np.full(4, 0.002)

    def program():
        sample("counts", dist.Multinomial(9, sample("p", dist.Dirichlet(concentration))), counts)

    result = upix.infer(model(program)(), method=method, estimator="bridge", tolerance=0.02)
    assert_evidence(result, stats.dirichlet_multinomial.logpmf(counts, concentration, 9))
    assert_within(result.mean("p")[0], 7 / 9, 0.14 / np.sqrt(result.effective_size))


def test_an_unused_vague_inverse_gamma_prior_integrates_to_one():
    def program():
        variances = sample("variances", dist.InverseGamma(0.001, 0.001).expand([2]))
        sample("y", dist.Normal(0.0, jnp.sqrt(variances[0])), observed=1.0)

    result = upix.infer(model(program)(), method="anneal", estimator="bridge", tolerance=0.02)
    assert_evidence(result, stats.t.logpdf(1.0, 0.002))


def test_the_density_of_a_position_is_exact_where_the_value_underflows():
    slp = Registry(model(lambda: sample("x", dist.Gamma(0.001, 1.0)))()).follow(())
    positions = np.array([[-5.0], [-700.0], [-9000.0]])
    expected = stats.loggamma.logpdf(positions[:, 0], 0.001)
    np.testing.assert_allclose(slp.densities.joint(positions)[0], expected)
    np.testing.assert_allclose(slp.space.unconstrain(slp.space.constrain(positions)), positions)
    assert np.isfinite(jax.tree.leaves(slp.densities.gradient(positions, np.ones(3)))[2]).all()
