"""Hand-written log weights: logarithms of values that underflow, and sentinels for impossible."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from upix.graph import Program, record, variable
from upix.graph.rewriting.log_space import stabilize_logs
from upix.staging.sentinels import replace_sentinels

X = variable("x", (3,), np.float64)
WEIGHTS = np.array([[0.5, 0.0], [0.25, 2.0], [0.25, 1.0]])
# Each is positive, and homogeneous of the given degree in `p`, a vector of exponentials.
ARGUMENTS = {
    "product": (3, lambda p, x: p.prod()),
    "signed product": (3, lambda p, x: (p * np.array([-1.0, -2.0, 3.0])).prod()),
    "sum": (1, lambda p, x: (p * x**2).sum()),
    "difference": (1, lambda p, x: 2 * p.sum() - p[0]),
    "python loop": (1, lambda p, x: sum(0.3 * p[i] for i in range(3))),
    "quotient": (1, lambda p, x: p[0] * p[1] / p[2]),
    "right matrix": (1, lambda p, x: (p @ WEIGHTS)[1]),
    "left matrix": (2, lambda p, x: (WEIGHTS.T @ jnp.stack([p, 2 * p], 1))[:, 1].prod()),
    "outer matrix": (2, lambda p, x: (jnp.stack([p, 2 * p]) @ (p[:, None] * WEIGHTS))[1, 0]),
    "selection": (1, lambda p, x: jnp.where(x >= x.max(), p, 0.0).sum()),
    "lookup": (2, lambda p, x: p[np.array([2, 2])].prod()),
    "powers": (4.5, lambda p, x: jnp.sqrt(p[0]) * p[1] ** 2 * jnp.power(p[2], 2.0)),
}


def evaluate_rewritten(rewrite, function, rows):
    return Program([X], [rewrite(record(function, X))])(np.asarray(rows, float))[0]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_logarithm_keeps_its_value_and_gradient_where_the_argument_underflows(name):
    degree, argument = ARGUMENTS[name]
    rows = np.random.default_rng(0).normal(size=(5, 3))

    def compute_log(x, shift=0.0):
        return jnp.log(argument(jnp.exp(x - shift), x))

    program = Program([X], [stabilize_logs(record(lambda x: compute_log(x, 2000.0), X))])
    plain = Program([X], [record(compute_log, X)])
    np.testing.assert_allclose(program(rows)[0] + 2000 * degree, plain(rows)[0], atol=1e-9)
    actual, expected = (
        Program([X], [record(jax.grad(lambda x, p=p: p.trace(x)[0]), X)])(rows)[0]
        for p in (program, plain)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("combine", "oracle"), [(jnp.add, np.logaddexp), (jnp.maximum, np.maximum)]
)
def test_floor_is_kept(combine, oracle):
    rows = np.array([[-900.0, -20.0, 3.0]])
    actual = evaluate_rewritten(stabilize_logs, lambda x: jnp.log(combine(jnp.exp(x), 1e-9)), rows)
    np.testing.assert_allclose(actual, oracle(rows, np.log(1e-9)))


def multiply_poisson_terms(rate, counts):
    return math.prod(jnp.exp(-rate) * rate**k / float(math.factorial(k)) for k in counts)


@pytest.mark.parametrize(
    "argument",
    [
        lambda x: sum(x[1] * jnp.exp(x[0]) ** k for k in range(3)),
        lambda x: jnp.take(jnp.exp(x), x.astype(int), fill_value=1.0).sum(),
        lambda x: multiply_poisson_terms(x[2], range(25, 37)),
        lambda x: math.prod(jnp.exp(-x[2]) * (1e12 * x[2]) for _ in range(30)),
    ],
    ids=["zeroth power", "fill value", "mantissa underflow", "mantissa overflow"],
)
def test_logarithm_of_a_representable_argument_keeps_its_value(argument):
    rows = np.array([[0.3, 0.5, 30.0]])
    node = record(lambda x: jnp.log(argument(x)), X)
    expected, actual = Program([X], [node, stabilize_logs(node)])(rows)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected)


def test_high_powers_and_zeros():
    rows = [[0.1, 0.0, 0.0], [0.0, 0.0, 1.0], [-0.1, 2.0, 0.0]]
    actual = evaluate_rewritten(stabilize_logs, lambda x: jnp.log(x[0] ** 400 * 0.5 ** x[1]), rows)
    expected = 400 * np.log(0.1) + np.array([0.0, -np.inf, 2 * np.log(0.5)])
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.logsumexp,
        jax.nn.log_softmax,
        lambda x: jnp.log(1 + x**2),
        lambda x: jnp.log(jnp.exp(x) + 1),
    ],
)
def test_logarithms_that_cannot_underflow_are_unchanged(function):
    node = record(function, X)
    assert stabilize_logs(node) is node


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(x[0] > 0, x[1], -1e300),
        lambda x: jnp.where(x > 0, x[1], np.finfo(np.float32).min).mean(),
        lambda x: -0.5 * jnp.where(x[0] > 0, -2 * x[1], 1e30),
        lambda x: jax.lax.cond(x[0] > 0, lambda: x[1], lambda: -1e300),
        lambda x: x[1] - 1e30 * (x[0] <= 0),
        lambda x: x[1] + jnp.nan_to_num(jnp.log(1.0 * (x[0] > 0))),
        lambda x: jnp.maximum(x[1] + jnp.log(1.0 * (x[0] > 0)), -1e100),
        lambda x: x[1] + jnp.array([-1e30, 0.0])[(x[0] > 0).astype(int)],
    ],
)
def test_sentinel_becomes_minus_infinity(function):
    actual = evaluate_rewritten(replace_sentinels, function, [[1, 2, 3], [-1, 2, 3]])
    np.testing.assert_allclose(actual, [2.0, -np.inf])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[0] * 1e30 - 2e30) * 1e-30,
        lambda x: x[0] * jnp.where(x[1] > 0, 1.0, -1e30),
        lambda x: (np.array([0.0, 1.0, 1.0]) * jnp.where(x > 0, x, -1e30)).sum(),
        lambda x: jnp.where(x[0] > 0, x[1], -1e6),
        lambda x: jnp.where(x[0] > 0, x[1], -1e30) - jnp.where(x[0] > 0, x[2], -1e30),
    ],
)
def test_other_large_constants_are_unchanged(function):
    node = record(function, X)
    assert replace_sentinels(node) is node
