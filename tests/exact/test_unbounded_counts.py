"""The route that sums out unbounded counts, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import upix
from checks import assert_evidence
from upix import dist, model, sample
from upix.api import Registry
from upix.plugins.task import apply_numerical_settings
from upix_exact import TruncatedCounts, summed_out
from upix_importance import TemperedImportance

METHOD = TruncatedCounts(TemperedImportance())


@model
def thinned(y, prior):
    """Each of `y` is Poisson with mean 0.3 × density."""
    animals = sample("animals", dist.Poisson(sample("density", prior)).expand([len(y)]))
    sample("y", dist.Binomial(animals, 0.3), observed=y)


@settings(derandomize=True, deadline=None, max_examples=4)
@given(st.integers(1, 6), st.floats(0.5, 20))
def test_the_truncated_sum_equals_the_thinned_poisson(size, density):
    y = np.random.default_rng(size).poisson(0.3 * density, size)
    with apply_numerical_settings():
        marginal = summed_out(Registry(thinned(y, dist.Gamma(2.0, 1.0))).follow(()), 100)
        (actual,) = marginal.densities.likelihood(np.array([density]))
    np.testing.assert_allclose(actual, stats.poisson.logpmf(y, 0.3 * density).sum())


def test_the_limit_grows_to_counts_far_above_the_prior():
    y, shape, rate = np.random.default_rng(0).poisson(150, 8), 2.0, 0.2
    result = upix.infer(thinned(y, dist.Gamma(shape, rate)), tolerance=0.03)
    assert result.slps[0].diagnostics["route"] == "counts"
    new_shape, new_rate = shape + y.sum(), rate + 0.3 * len(y)
    expected = (y * np.log(0.3) - special.gammaln(y + 1)).sum() + shape * np.log(rate)
    expected += special.gammaln(new_shape) - special.gammaln(shape) - new_shape * np.log(new_rate)
    assert_evidence(result, expected)
    unseen = 0.7 * new_shape / new_rate
    error = np.sqrt(unseen + unseen**2 / new_shape) * 2 * 0.03
    np.testing.assert_allclose(result.mean("animals"), y + unseen, atol=4 * error)


def test_repeated_visits_with_geometric_abundances_match_quadrature():
    rng = np.random.default_rng(1)
    y = rng.binomial(rng.geometric(0.1, 6) - 1, 0.4, (2, 6))

    @model
    def program():
        stop, detection = (sample(name, dist.Beta(3.0, 9.0)) for name in ("stop", "detection"))
        animals = sample("animals", dist.Geometric(stop).expand([6]))
        sample("y", dist.Binomial(animals, detection), observed=y)

    nodes, weights = special.roots_sh_jacobi(80, 11, 3)
    counts = np.arange(3000)
    priors = stats.geom.pmf(counts + 1, nodes[:, None])
    visits = stats.binom.pmf(y[..., None, None], counts[:, None], nodes).prod(0)
    expected = weights @ (priors @ visits).prod(0) @ weights / weights.sum() ** 2
    result = upix.infer(program(), tolerance=0.03, method=METHOD)
    assert_evidence(result, np.log(expected))


def test_a_distant_mode_of_a_count_is_not_cut_off():
    """Each count is near 5 or near 300, and the data fit both."""
    y = np.array([0.1, -0.3, 0.6, 0.2])

    @model
    def program():
        mean, is_large = sample("mean", dist.Normal(0, 1)), sample("z", dist.Bernoulli(0.05))
        counts = sample("counts", dist.Poisson(jnp.where(is_large, 300.0, 5.0)).expand([4]))
        sample("y", dist.Normal(mean + 0 * counts, 1), observed=y)

    result = upix.infer(program(), tolerance=0.02, method=METHOD)
    assert result.slps[0].diagnostics["count_limit"] > 300
    assert result.pmf("z")[1] == pytest.approx(0.05, abs=4 * np.sqrt(0.05 * 0.95) * 2 * 0.02)


def test_counts_that_are_too_large_are_refused(monkeypatch):
    monkeypatch.setattr("upix_exact.marginalization._MAX_COUNT_ENTRIES", 2**12)
    with pytest.raises(upix.api.Unsuitable, match="cannot be summed out"):
        upix.infer(thinned(np.full(4, 5000), dist.Gamma(2.0, 0.1)), method=METHOD)
