"""Each numerical building block against an independent implementation or a closed form."""

import jax
import numpy as np
import pytest
from arviz_stats.base import array_stats
from blackjax.smc import ess
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from checks import assert_within
from upix.api import HostBackend, TracedBackend, invert_cdf, log_sum
from upix_numerics import (
    RESAMPLING_SCHEMES,
    Preconditioner,
    StudentMixture,
    adapt_log_step,
    compute_decorrelation,
    compute_elite_replacement,
    compute_ess,
    create_stencil,
    estimate_location_and_scale,
    estimate_pareto_k,
    fit_by_newton,
    fit_from_gradients,
    fit_from_stencil,
    fit_generalized_pareto,
    maximize_by_coordinates,
    maximize_by_lbfgs,
    solve_ess_increment,
    split_rows,
)

pytestmark = pytest.mark.usefixtures("x64")
COVARIANCE = np.array([[4.0, 1.9, 0.0], [1.9, 1.0, 0.01], [0.0, 0.01, 0.01]])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run_on_both_backends(function):
    host = function(HostBackend(np.random.default_rng(0)))
    return host, jax.jit(lambda seed: function(TracedBackend(seed)))(np.uint64(0))


def test_log_sum_equals_scipys_with_numpy_and_jax(rng):
    terms = np.vstack([rng.normal(0, 500, (3, 5)), np.full(5, -np.inf)])
    for actual in (log_sum(terms, 1), jax.jit(log_sum, static_argnums=1)(terms, 1)):
        np.testing.assert_allclose(actual, special.logsumexp(terms, 1))


@pytest.mark.parametrize("scale", [1e-3, 5.0, 1e7])
def test_the_ess_and_its_solver_equal_blackjaxs(scale, rng):
    log_likelihood = -scale * rng.chisquare(3, 500)
    expected = 1.0
    if scale > 1:
        expected = (
            optimize.brentq(lambda x: ess.ess(x * log_likelihood / scale) - 250, 0, 10) / scale
        )
    assert compute_ess(special.softmax(log_likelihood)) == pytest.approx(
        ess.ess(log_likelihood).item()
    )
    padded = np.append(log_likelihood, np.full(100, -np.inf))

    def solve(backend):
        return solve_ess_increment(backend.xp.asarray(padded), 0.5, np.float64(1.0), backend)

    np.testing.assert_allclose(run_on_both_backends(solve), expected, rtol=0.021)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(RESAMPLING_SCHEMES)), st.lists(st.integers(0, 9), min_size=1).filter(any)
)
def test_resampling_is_unbiased_within_each_row(scheme, counts):
    weights, row_count = np.divide(counts, sum(counts)), 300
    points = RESAMPLING_SCHEMES[scheme](HostBackend(np.random.default_rng(0)), row_count, 7)
    rows, columns = np.divmod(invert_cdf(np.tile(counts, (row_count, 1)), points), len(counts))
    assert (rows == np.arange(row_count)[:, None]).all()
    frequencies = np.bincount(columns.ravel(), minlength=len(counts)) / columns.size
    assert_within(frequencies, weights, np.sqrt(weights * (1 - weights) / columns.size))


@pytest.mark.parametrize("shape", [0.1, 0.6, 1.2])
def test_pareto_k_equals_arvizs(shape, rng):
    log_weights = np.log(stats.genpareto(shape).rvs(4000, rng))
    assert estimate_pareto_k(log_weights) == pytest.approx(
        array_stats.psislw(-log_weights)[1], 0.02
    )
    excesses = np.sort(stats.genpareto(shape).rvs(4000, rng))
    assert_within(fit_generalized_pareto(excesses / excesses[-1])[0], shape, (1 + shape) / 63)


def test_a_preconditioner_whitens_its_sample(rng):
    points = rng.multivariate_normal([1.0, -2.0, 3.0], COVARIANCE, 5000)
    fit = Preconditioner.fit(points)
    np.testing.assert_allclose(fit.factor.T @ fit.factor, np.cov(points.T, bias=True), atol=1e-8)
    np.testing.assert_allclose(fit.mean + fit.unwhiten(fit.whiten(points)), points)
    np.testing.assert_allclose(fit.whiten_gradient(points), points @ fit.factor.T)


def test_a_mixtures_density_equals_scipys_and_its_fit_finds_two_modes(rng):
    labels = rng.random(4000) < 0.3
    points = rng.multivariate_normal(np.zeros(3), COVARIANCE, 4000) + 20 * labels[:, None]
    weights, groups = np.full(4000, 1 / 4000), np.arange(4000)
    mixture = StudentMixture.fit(points, weights, groups, np.zeros(3, bool), rng)
    components = zip(mixture.means, mixture.factors, mixture.degrees_of_freedom, strict=True)
    terms = [stats.multivariate_t(m, f.T @ f, df).logpdf(points[:50]) for m, f, df in components]
    expected = special.logsumexp(np.transpose(terms) + mixture.log_weights, 1)
    np.testing.assert_allclose(mixture.log_density(points[:50]), expected, rtol=1e-6)
    draws = mixture.sample(20_000, rng)
    normal = stats.multivariate_normal(np.full(3, 20), COVARIANCE)
    ratios = 0.3 * normal.pdf(draws) / np.exp(mixture.log_density(draws))
    assert_within(ratios.mean(), 0.3, stats.sem(ratios))
    assert ratios.std() < 1


def test_one_newton_step_fits_a_normal_exactly(rng):
    mean, factor = np.array([1.0, -2.0, 3.0]), rng.normal(size=(3, 3))
    offsets = rng.normal(size=(4, 3))
    offsets = np.vstack([offsets, -offsets])
    gradients = np.linalg.solve(COVARIANCE, (mean - offsets @ factor).T).T
    newton = fit_from_gradients(offsets, gradients, factor)
    np.testing.assert_allclose(newton.step @ newton.factor, mean)
    np.testing.assert_allclose(newton.factor.T @ newton.factor, COVARIANCE, atol=1e-9)


def test_the_optimizers_find_scipys_optimum(rng):
    def compute_value(x):
        return -np.logaddexp(0, x @ COVARIANCE).sum(-1) - ((x - 1) ** 2).sum(-1)

    def evaluate(x):
        return compute_value(x), -special.expit(x @ COVARIANCE) @ COVARIANCE - 2 * (x - 1)

    starts = rng.normal(0, 3, (6, 3))
    expected = np.tile(optimize.minimize(lambda x: -compute_value(x), starts[0]).x, (6, 1))
    points, _, has_stopped = maximize_by_lbfgs(evaluate, starts)
    assert has_stopped.all()
    np.testing.assert_allclose(points, expected, atol=5e-3)
    points = maximize_by_coordinates(compute_value, starts, np.ones(3), np.zeros(3, bool), 600, rng)
    np.testing.assert_allclose(points, expected, atol=5e-3)


def test_step_size_adaptation_rests_at_the_target_acceptance():
    """A random walk with step s on a standard normal accepts (2 / π) arctan(2 / s) of moves."""
    log_step = 3.0
    for _ in range(100):
        acceptance = 2 / np.pi * np.arctan(2 / np.exp(log_step))
        log_step = adapt_log_step(log_step, acceptance - 0.44, 1.0, 5.0)
    assert np.exp(log_step) == pytest.approx(2 / np.tan(0.22 * np.pi))


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_mixing_statistics_of_a_bivariate_normal(correlation, rng):
    count, normal = 40_000, stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]])
    before, after = normal.rvs(count, rng).T
    actual = compute_decorrelation(before[:, None], after[:, None])
    assert_within(actual, 1 - correlation, np.pi / 2 / np.sqrt(count))
    stayed = normal.cdf(-stats.norm.ppf([0.93, 0.8])) / 0.07
    error = 0.5 / np.sqrt(0.07 * count) / 0.8
    assert_within(compute_elite_replacement(before, after), (1 - stayed) / 0.8, error)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 3000), st.integers(0, 2**21))
def test_chunks_cover_the_rows_in_bounded_memory(row_count, row_size):
    chunks = [range(row_count)[chunk] for chunk in split_rows(row_count, row_size)]
    assert [row for chunk in chunks for row in chunk] == list(range(row_count))
    assert all(len(chunk) == 1 or 0 <= len(chunk) * row_size <= 2**20 for chunk in chunks)


def test_location_and_scale_are_moments_unless_the_tail_is_heavy(rng):
    normal, cauchy = rng.normal(2, 3, 500), rng.standard_cauchy(500) ** 3
    mean, sd = estimate_location_and_scale(np.c_[normal, cauchy, 0 * normal], default_sd=0.1)
    low, median, high = np.quantile(cauchy, [0.05, 0.5, 0.95], method="higher")
    assert mean == pytest.approx([normal.mean(), median, 0.0])
    assert sd == pytest.approx([normal.std(), (high - low) / 2, 0.1])


@pytest.mark.parametrize("seed", range(5))
def test_newton_fit_to_normal_is_exact_from_any_start(seed):
    rng, size = np.random.default_rng(seed), 1 + 2 * seed
    factor = rng.normal(size=(size, size)) * np.exp(rng.normal(size=size))
    normal = stats.multivariate_normal(rng.normal(size=size), factor.T @ factor)
    fit = fit_by_newton(normal.logpdf, Preconditioner.fit(rng.normal(3, 2, (8, size))))
    whitening = fit.unwhiten(np.eye(size))
    np.testing.assert_allclose(fit.mean, normal.mean, atol=1e-6)
    np.testing.assert_allclose(whitening.T @ whitening, normal.cov, atol=1e-6)
    np.testing.assert_allclose(fit.whiten(fit.mean + whitening), np.eye(size), atol=1e-6)


def test_newton_fit_rejects_saddle_point():
    start = Preconditioner.fit(np.random.default_rng(0).normal(size=(8, 2)))
    assert fit_by_newton(lambda x: x[:, 0] ** 2 - x[:, 1] ** 2, start) is None


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_stencil_fits_a_normal_exactly(size, is_symmetric, rng):
    normal = stats.multivariate_normal(rng.normal(size=size), COVARIANCE[:size, :size])
    factor = np.linalg.cholesky(normal.cov).T + 0.1 * rng.normal(size=(size, size))
    newton = fit_from_stencil(normal.logpdf(create_stencil(size, is_symmetric) @ factor), factor)
    np.testing.assert_allclose(newton.step @ newton.factor, normal.mean)
    np.testing.assert_allclose(newton.factor.T @ newton.factor, normal.cov, atol=1e-9)
