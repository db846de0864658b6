"""Banded and low-rank square roots of covariances, and tabulated densities."""

import numpy as np
import pytest
from scipy import stats

from checks import assert_within
from upix.plugins.task import apply_numerical_settings
from upix_numerics import BandedForm, DensityTable, LowRankForm


def create_product(precisions, prior_precision=None):
    return lambda directions, beta: directions @ (precisions if beta else prior_precision)


def assert_whitens(form, parameters, precision):
    identity = np.eye(len(precision))
    factor = form.unwhiten(parameters, identity)
    np.testing.assert_allclose(factor @ precision @ factor.T, identity, atol=1e-7)
    np.testing.assert_allclose(form.whiten_gradient(parameters, identity), factor.T, atol=1e-9)
    log_determinant = np.linalg.slogdet(factor)[1]
    np.testing.assert_allclose(form.get_log_scales(parameters).sum(), log_determinant)


@pytest.mark.parametrize("seed", range(8))
def test_a_banded_form_whitens_a_random_band(seed):
    rng = np.random.default_rng(seed)
    size, bandwidth = rng.integers(12, 40), seed % 4
    factor = np.triu(np.tril(rng.normal(size=(size, size)), -1), -bandwidth) + 3 * np.eye(size)
    form, precision = BandedForm(size, bandwidth), factor @ factor.T
    previous = form.create_parameters(np.ones(size))[None]
    assert_whitens(form, form.measure(create_product(precision[None]), previous), precision)


@pytest.mark.parametrize(("size", "rank"), [(20, 3), (30, 30), (520, 40), (520, 300)])
@apply_numerical_settings()
def test_a_low_rank_form_whitens_a_regression(size, rank):
    rng = np.random.default_rng(size)
    design, prior_precision = rng.normal(size=(rank + 5, size)), np.diag(rng.lognormal(size=size))
    precision = prior_precision + design.T @ design
    multiply = create_product(precision[None], prior_precision[None])
    form, parameters = LowRankForm(np.empty((0, size))).update_basis(multiply)
    assert len(form.basis) == min(rank + 5, size)
    assert_whitens(form, parameters, precision)
    np.testing.assert_allclose(form.measure(multiply, parameters), parameters, atol=1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_a_table_draws_from_the_density_that_it_reports(seed):
    rng = np.random.default_rng(seed)
    nodes = np.sort(rng.uniform(-3, 3, 5 + 7 * seed))
    table = DensityTable.create(nodes, rng.normal(-(nodes**2) / 4, 0.3, (2, len(nodes))))
    values, log_densities = table.sample(40_000, rng)
    weights = np.exp(stats.norm.logpdf(values, 0.5).sum(1) - log_densities)
    assert_within(weights.mean(), 1.0, stats.sem(weights))
    assert_within(weights @ values / len(weights), 0.5, stats.sem(weights[:, None] * values))
