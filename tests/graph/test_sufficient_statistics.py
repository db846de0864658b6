"""The interpreter's cost of common likelihoods does not grow with the number of data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from upix import dist
from upix.graph import Program, record, variable
from upix.plugins.task import apply_numerical_settings

ROW_COUNT = 2000


def evaluate_batch(function, weights):
    """Return the values of `function`, and their cost relative to a pass over the data."""
    with apply_numerical_settings():
        node = variable("weights", weights.shape[1:], np.float64)
        program = Program([node], record(lambda x: [function(x)], node))
        one_pass = Program([node], record(lambda x: [(x[0] * np.arange(ROW_COUNT) + 1)], node))
        return program(weights)[0], program.cost(4096, False) / one_pass.cost(4096, False)


@pytest.mark.parametrize("seed", range(4))
def test_a_linear_model_is_reduced_to_its_triangular_factor(seed):
    rng = np.random.default_rng(seed)
    # The columns differ widely in scale, and one is a copy.
    design = rng.normal(size=(ROW_COUNT, 3)) * 10.0 ** rng.integers(-4, 5, 3)
    y = 1e4 + rng.normal(size=ROW_COUNT)
    weights = rng.normal(size=(5, 6)) + np.array([0, 0, 0, 0, 1e4, 0])

    def get_mean(w):
        return design @ w[:3] - w[3] * design[:, 0] / 2 + w[4]

    values, cost = evaluate_batch(
        lambda w: dist.Normal(get_mean(w), jnp.exp(w[5])).log_prob(y).sum(), weights
    )
    expected = [stats.norm.logpdf(y, get_mean(w), np.exp(w[5])).sum() for w in weights]
    np.testing.assert_allclose(values, expected, rtol=1e-9)
    assert cost < 0.25


@pytest.mark.parametrize(
    "get_mean",
    [
        lambda w, x: jnp.sin(w[0] * x) + w[1],
        lambda w, x: w[0] / (x + w[1] ** 2),
        lambda w, x: (w[0] * x) * (x + w[1]),
        lambda w, x: w[0] * np.where(x > 1.9, np.inf, x) + w[1],
    ],
)
def test_other_residuals_keep_their_value(get_mean):
    x, weights = np.linspace(1, 2, ROW_COUNT), np.random.default_rng(0).normal(size=(3, 2))
    values, _ = evaluate_batch(lambda w: ((get_mean(w, x) - x) ** 2).sum(), weights)
    with apply_numerical_settings():
        expected = [((np.asarray(get_mean(w, x)) - x) ** 2).sum() for w in weights]
    np.testing.assert_allclose(values, expected, rtol=1e-10)


def test_poisson_counts_are_reduced_to_their_distinct_values():
    counts, rates = np.random.default_rng(0).poisson(2, ROW_COUNT), np.array([[0.5], [3.0], [0.0]])
    values, cost = evaluate_batch(lambda w: dist.Poisson(w[0]).log_prob(counts).sum(), rates)
    np.testing.assert_allclose(values, stats.poisson.logpmf(counts, rates).sum(axis=1))
    assert cost < 0.25


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_of_a_lookup_is_reduced_to_counts(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(3, size=ROW_COUNT), rng.integers(4, size=ROW_COUNT)
    tables = rng.uniform(0.1, 1, (5, 12))

    def compute_log_likelihood(table):
        logs = jnp.log(table.reshape(3, 4)[rows])
        return jnp.take_along_axis(logs, columns[:, None], axis=1).sum()

    def compute_tempered_gradient(table):
        """The first element also serves as the inverse temperature."""
        return jax.vjp(compute_log_likelihood, table)[1](table[0])[0]

    values, cost = evaluate_batch(compute_tempered_gradient, tables)
    expected = tables[:, :1] * np.bincount(4 * rows + columns) / tables
    np.testing.assert_allclose(values, expected, rtol=1e-12)
    assert cost < 0.25
