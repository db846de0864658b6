"""Interpreting, compiling and rolling a graph all give the same values as JAX."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upix.graph import Program, ancestors, record, roll, rolled_sum, variable
from upix.graph.host import has_host_rule

TABLE = np.arange(120.0).reshape(10, 4, 3) / 7


@jax.custom_vjp
def sin_with_doubled_gradient(x):
    return jnp.sin(x)


sin_with_doubled_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))

# Of a float matrix x of shape (4, 3) and an integer vector i of shape (2,), which may be negative.
FUNCTIONS = {
    "arithmetic": lambda x, i: (x + 1) * x - x / 3 + (-x) ** 2 + jnp.abs(x) ** 0.3 + x % 0.7 - 2**x,
    "trigonometry": lambda x, i: jnp.sin(x) * jnp.cosh(x) + jnp.arctan2(x, 2.0) + jnp.tanh(x),
    "inverses": lambda x, i: jnp.arcsin(x / 9) - jnp.arccos(x / 9) * jnp.arctan(x) + jnp.sinh(x),
    "logs": lambda x, i: jnp.log1p(jnp.exp(x)) + jnp.expm1(x) + jnp.log(x) + jax.lax.rsqrt(x),
    "special": lambda x, i: jsp.special.gammaln(x) + jsp.special.erfc(x) + jsp.special.erf(x),
    "custom derivatives": lambda x, i: jnp.logaddexp(x, 1.0) + jsp.special.xlogy(2.0, x**2),
    "rounding": lambda x, i: jnp.floor(x) + jnp.ceil(x) * jnp.sign(x) + jnp.clip(x, -0.3, 0.5),
    "integers": lambda x, i: i // 3 + i % 3 + jax.lax.div(i, 2) + (i & 5) - (i | 2) + (i ^ 3),
    "logic": lambda x, i: ((x > 0) & ~(x >= 1) | (x == 2) ^ (x != x)).any(0) & (x < 1).all(),
    "reductions": lambda x, i: x.sum(0) + x.prod(0) + x.max() - x.min(0) + x.argmax(0) + x.var(),
    "cumulative": lambda x, i: x.cumsum(0) + x.cumprod(1) + jax.lax.cumsum(x, 1, reverse=True),
    "shapes": lambda x, i: x.T.reshape(2, 6)[::-1, 1::2] + x[None, 1] + jnp.arange(3),
    "joins": lambda x, i: jnp.stack(jnp.split(jnp.concatenate([x, TABLE[0]]), 2), 1),
    "padding": lambda x, i: jax.lax.pad(x, x[0, 0], [(-1, 2, 1), (2, -1, 0)]),
    "products": lambda x, i: jnp.einsum("nij,ij->ni", TABLE, x) @ x @ x.T + x[:, 0] @ x[:, 1],
    "constant matrix products": lambda x, i: (
        (matrix := np.cos(np.arange(144.0)).reshape(12, 12)) @ x.ravel() * (x.ravel() @ matrix)
        + jnp.einsum("ij,i->j", matrix, jnp.full(12, x[0, 0]))
    ),
    "batched products": lambda x, i: (
        jnp.einsum("ij,ij->i", x, x) + jnp.einsum("ij,nij->in", x, TABLE).T
    ),
    "index": lambda x, i: x[i[0]] + x[i, 1:2] + x[np.array([3, 0])] + jnp.asarray(TABLE)[i[1], 2],
    "index pairs": lambda x, i: x[i, i[::-1]] + jnp.take_along_axis(x[:2], i[:, None] % 3, 1)[:, 0],
    "fill": lambda x, i: jnp.take(x, i * 3, axis=0),
    "choice": lambda x, i: jnp.where(x > 0, x, 0.5) + jax.lax.select_n(i[0] % 3, x, -x, x * x),
    "search": lambda x, i: (
        jnp.searchsorted(jnp.arange(4.0) - 1, jnp.round(x), "right")
        + 5 * jnp.searchsorted(jnp.arange(4.0) - 1, jnp.round(x))
    ),
    "scan": lambda x, i: jax.lax.scan(lambda c, row: (c * row + x[0], c), x[1], x)[1],
    "linear algebra": lambda x, i: jnp.linalg.cholesky(x.T @ x + jnp.eye(3)),
    "update": lambda x, i: x.at[i].add(1.0) + jnp.sort(x, axis=0),
    "transforms": lambda x, i: jax.vmap(lambda row: row * x[0])(x) + jax.jit(lambda y: y * x)(x),
    "constant key": lambda x, i: x + jax.random.normal(jax.random.key(1), (3,)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_programs_agree_with_jax(name, x64):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(37, 4, 3)), rng.integers(-3, 3, size=(37, 2))
    inputs = [variable("x", (4, 3), float), variable("i", (2,), int)]
    program = Program(inputs, [record(FUNCTIONS[name], *inputs)])
    expected = jax.jit(jax.vmap(FUNCTIONS[name]))(*arrays)
    for compiled in (False, True):
        (actual,) = program(*arrays, compiled=compiled)
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


INDICES = np.arange(96).reshape(8, 12) ** 2 % 11 % 8
TERMS = [
    lambda total, x, v: total + x,
    lambda total, x, v: v[:, None] - total,
    lambda total, x, v: total * v[0] - x[0],
    lambda total, x, v: x[:1] * total + TABLE[:8].reshape(8, 12),
    lambda total, x, v: total / (1 + v[:, None] ** 2),
    lambda total, x, v: v[1] / (1 + total**2),
    lambda total, x, v: -0.5 * (total - x.mean()) ** 2,
    lambda total, x, v: jnp.broadcast_to(total[0], (8, 12)) - 3.0,
    lambda total, x, v: jnp.where(v[:, None] > 1, jnp.ones((8, 12)), total),
    lambda total, x, v: jnp.full(96, total[0, 0])[None, :].reshape(8, 12),
    lambda total, x, v: jnp.broadcast_to(jnp.full(12, v[3])[None, :], (8, 12)) * total[:, :1],
    lambda total, x, v: jnp.where(((3 * x).astype(int) % 1 == 0) & (x > -1), total, 5.0),
    lambda total, x, v: (
        total + jnp.take_along_axis(jnp.broadcast_to(x[0], (8, 12)), 3 * (x > 0), 1)
    ),
    lambda total, x, v: jsp.special.gammaln(INDICES + 1 + v[0] ** 2) * (INDICES % 3 - v[1]),
    lambda total, x, v: (
        total + jnp.where(INDICES > 2, v[INDICES] * INDICES, INDICES.T.reshape(8, 12))
    ),
    lambda total, x, v: total - 900 * v[2],
    lambda total, x, v: -(total * x) * jnp.cos(total) * x[:, :1],
    lambda total, x, v: jnp.exp(v[INDICES]) / (2 + v[INDICES] ** 2) * 3,
    lambda total, x, v: total + jnp.take_along_axis(x[INDICES[:, 0]], INDICES, 1),
    lambda total, x, v: total * jnp.take(v, INDICES + 1, fill_value=2.0),
]
REDUCTIONS = [
    lambda table, axis: table.sum(axis),
    lambda table, axis: jax.nn.logsumexp(table, axis, keepdims=True) + table,
    lambda table, axis: jax.nn.logsumexp(jnp.where(table > 0, table, -jnp.inf), axis),
    lambda table, axis: jax.nn.log_softmax(table, axis),
    lambda table, axis: table.sum(axis) * (table**2).sum(),
    lambda table, axis: jax.grad(lambda x: jax.nn.logsumexp(x * table, axis).sum())(table[0]),
]


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(TERMS), max_size=5),
    st.sampled_from(REDUCTIONS),
    st.sampled_from([0, 1, None]),
)
def test_optimization_changes_no_value(terms, reduction, axis):
    def function(x, v):
        table = x
        for term in terms:
            table = term(table, x, v)
        return reduction(table, axis)

    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(5, 8, 12)), rng.normal(size=(5, 8))
    inputs = [variable("x", (8, 12), float), variable("v", (8,), float)]
    (actual,) = Program(inputs, [record(function, *inputs)])(*arrays)
    with jax.enable_x64(True):
        expected = jax.vmap(function)(*arrays)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-8)


def test_a_sum_counts_every_element_of_a_broadcast_scalar(x64):
    x = variable("x", (), float)
    (total,) = Program([x], [record(lambda x: jnp.full(100, x)[None, :].sum(), x)])(np.array([2.0]))
    assert total == 200.0


def test_custom_derivatives_survive_recording(x64):
    x = variable("x", (), float)
    program = Program([x], [record(sin_with_doubled_gradient, x)])
    assert jax.grad(lambda value: program.trace(value)[0])(0.0) == 2.0


def test_equal_expressions_are_one_node():
    x = variable("x", (3,), float)
    first, second = (
        record(lambda v: jax.lax.scan(lambda c, a: (c + a, c), 0.0, v)[0], x) for _ in "ab"
    )
    assert first is second
    assert first is not record(lambda v: jax.lax.scan(lambda c, a: (c - a, c), 0.0, v)[0], x)


def test_programs_that_differ_in_constants_share_a_structure():
    x = variable("x", (3,), float)
    a, b = (Program([x], [record(lambda v, s=s: v * np.arange(3) + s, x)]) for s in (3.3, 4.4))
    assert a.staged.structure == b.staged.structure
    assert b(np.zeros((1, 3)), compiled=True)[0][0, 0] == 4.4
    assert a(np.zeros((1, 3)), compiled=True)[0][0, 0] == 3.3


STEPS = [
    lambda value, last, x, offset: value + offset,
    lambda value, last, x, offset: value * x[0],
    lambda value, last, x, offset: jnp.logaddexp(value, last),
    lambda value, last, x, offset: jnp.where(value > offset, last, x[1]),
    lambda value, last, x, offset: (value * x).sum() / 9,
    lambda value, last, x, offset: jnp.tanh(value) if offset > 0 else value,
]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.permutations(range(9)))
def test_rolling_a_loop_changes_no_value(steps, order):
    def run_loop(x):
        values = [x[0]]
        for index in order:
            value = x[index]
            for step in steps:
                value = step(value, values[-1], x, index - 3.5)
            values.append(value)
        return values

    x = variable("x", (9,), float)
    nodes = record(run_loop, x)
    *unrolled, rolled = Program([x], [*nodes, roll(nodes)])(
        np.random.default_rng(0).normal(size=(5, 9))
    )
    np.testing.assert_allclose(rolled, np.stack(unrolled, 1), rtol=1e-12)


def test_rolling_visits_a_shared_subexpression_once():
    def iterate_map(x):
        for _ in range(28):
            x = jnp.sin(x) + jnp.cos(x)
        return x

    x = variable("x", (4,), float)
    nodes = record(lambda x: [iterate_map(x[index]) for index in range(4)], x)
    *unrolled, rolled = Program([x], [*nodes, roll(nodes)])(np.arange(4.0)[None])
    np.testing.assert_allclose(rolled, np.stack(unrolled, 1), rtol=1e-12)


def test_a_rolled_loop_does_not_grow_with_its_length():
    x = variable("x", (2,), float)

    def count_operations(count):
        terms = record(lambda v: [((y - v[0]) / v[1]) ** 2 for y in np.linspace(3, 4, count)], x)
        nodes = [node for node in ancestors([rolled_sum(terms)]) if node.op]
        assert all(map(has_host_rule, nodes))
        return len(nodes)

    assert count_operations(300) == count_operations(10)
