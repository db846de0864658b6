"""JAX functions that the recorder replaces give what JAX gives, and only those are replaced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from upix.graph import Program, ancestors, record, variable

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("method", ["scan", "compare_all", "sort"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("edge_count", [0, 1, 2, 5, 8, 40])
def test_searchsorted_with_ties_nan_and_unsorted_edges(edge_count, side, method):
    rng = np.random.default_rng(edge_count)
    pool = [-np.inf, -1.0, -0.0, 0.0, 1.0, 2.0, np.inf, np.nan]
    edges, values = rng.choice(pool, (200, edge_count)), rng.choice(pool, (200, 6))
    edges[:100].sort()
    search = functools.partial(jnp.searchsorted, side=side, method=method)
    inputs = [variable(name, x.shape[1:], float) for name, x in (("e", edges), ("v", values))]
    output = record(search, *inputs)
    (actual,) = Program(inputs, [output])(edges, values)
    np.testing.assert_array_equal(actual, jax.jit(jax.vmap(search))(edges, values))
    traced = jax.jit(jax.vmap(Program(inputs, [output]).trace))(edges, values)
    np.testing.assert_array_equal(actual, traced[0])
    assert all(node.kind != "scan" for node in ancestors([output]))


def test_a_users_function_of_the_same_name_is_kept():
    @jax.jit
    def searchsorted(edges, values):
        return jnp.searchsorted(edges, values) + 1

    @jax.jit
    def _betaln(a, b):
        return jax.lax.lgamma(a) + b

    assert record(searchsorted, np.arange(3.0), np.array([0.5])).value == [2]
    assert record(_betaln, np.array(1.0), np.array(3.0)).value == 3


def test_betaln_is_replaced_by_a_short_form():
    output = record(jax.scipy.special.betaln, *(variable(name, (), float) for name in "ab"))
    assert len(ancestors([output])) < 100


def test_betaln_has_the_limits_of_jax_at_infinity():
    pairs = [(np.inf, x) for x in (np.inf, np.nan, -0.5, 0.0, 0.3, 2.0, 1e6)]
    a, b = np.array(pairs + [pair[::-1] for pair in pairs]).T
    inputs = [variable(name, (), float) for name in "ab"]
    (actual,) = Program(inputs, [record(jax.scipy.special.betaln, *inputs)])(a, b)
    np.testing.assert_array_equal(actual, jax.scipy.special.betaln(a, b))
