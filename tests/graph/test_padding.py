"""A padded program equals each of its members, whatever its padding holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upix.graph import Program, compute_topology, pad_programs, record, variable

POINTS = np.linspace(-2, 2, 40)
COUNTS = [5, 6, 7]


def solve_kernel_system(a, b):
    matrix = jnp.exp(-((a[:, None] - a) ** 2)) + jnp.eye(len(a))
    factor = jax.lax.linalg.cholesky(matrix)
    return jax.scipy.linalg.solve_triangular(factor, b[1:], lower=True) @ a


#: Each takes k and k + 1 numbers.
FUNCTIONS = {
    "mixture": lambda a, b: jax.nn.logsumexp(b[1:] - (POINTS[:, None] - a) ** 2, axis=1).sum(),
    "steps": lambda a, b: b[jnp.searchsorted(jnp.sort(a), POINTS)] @ POINTS,
    "unsorted edges": lambda a, b: b[jnp.searchsorted(a, POINTS, side="right")] @ POINTS,
    "nearest": lambda a, b: b[jnp.abs(POINTS[:, None] - a).argmin(1)] @ POINTS,
    "last element": lambda a, b: a[-1] * b[-2] + a[::-1] @ b[1:] / len(a),
    "differences": lambda a, b: jnp.diff(jnp.concatenate([jnp.zeros(1), a, jnp.ones(1)])) @ b,
    "cumulative": lambda a, b: (jnp.cumsum(a) * np.arange(len(a))).max() + jnp.prod(b),
    "argsort": lambda a, b: b[jnp.argsort(a)] @ np.arange(len(a)),
    "clamped index": lambda a, b: b.at[(POINTS * 9 + a[0]).astype(int)].get(mode="clip").sum(),
    "filled index": lambda a, b: jnp.take(b, (POINTS * 9 + a[0]).astype(int), fill_value=3).sum(),
    "scatter": lambda a, b: jnp.zeros(len(b)).at[(a * 4).astype(int)].add(a, mode="drop") @ b,
    "flattened": lambda a, b: jnp.outer(a, b).ravel() @ np.arange(a.size * b.size),
    "any and all": lambda a, b: 1.0 * (a > 1).any() + 2.0 * (b > -1).all() + (a > 0).sum(),
    "basis": lambda a, b: (np.vander(POINTS, len(a), increasing=True) @ a) @ POINTS,
    "cholesky": solve_kernel_system,
}


def create_program(function, count):
    position = variable(("position",), (2 * count + 1,), np.float64)
    return Program([position], [record(lambda x: function(x[:count], x[count:]), position)])


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32 - 1), fill=st.sampled_from([np.nan, np.inf, -1e3, 0.0]))
def test_padded_program_equals_each_member(name, seed, fill):
    members = [create_program(FUNCTIONS[name], count) for count in COUNTS]
    assert len(set(map(compute_topology, members))) == 1
    padded = pad_programs(members)
    for index, count in enumerate(COUNTS):
        positions = np.full((4, 2 * COUNTS[-1] + 1), fill)
        own = positions[:, : 2 * count + 1]
        own[...] = np.random.default_rng(seed).normal(size=own.shape)
        actual = padded(positions, np.full(len(positions), index))
        np.testing.assert_allclose(actual, members[index](own), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("compiled", [False, True])
def test_unsorted_edges_are_padded_across_depths_of_bisection(compiled):
    counts = [2, 3, 4, 9, 17]
    members = [create_program(FUNCTIONS["unsorted edges"], count) for count in counts]
    assert len(set(map(compute_topology, members))) == 1
    positions = np.random.default_rng(0).normal(size=(len(counts), 2 * counts[-1] + 1))
    expected = [
        FUNCTIONS["unsorted edges"](x[:count], x[count : 2 * count + 1])
        for x, count in zip(positions, counts, strict=True)
    ]
    (actual,) = pad_programs(members)(positions, np.arange(len(counts)), compiled=compiled)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("name", ["mixture", "steps", "nearest"])
def test_compiled_padded_program_equals_the_interpreted_one(name):
    padded = pad_programs([create_program(FUNCTIONS[name], count) for count in COUNTS])
    arguments = np.random.default_rng(0).normal(size=(3, 15)), np.arange(3)
    np.testing.assert_allclose(padded(*arguments, compiled=True), padded(*arguments), rtol=1e-10)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: jax.lax.scan(lambda total, x: (total * x, None), b[0], a)[0],
        lambda a, b: jax.lax.cumsum(a, reverse=True)[0],
        lambda a, b: jnp.sin(a[0] * POINTS[len(a) :]).sum(),
    ],
    ids=["scan", "reverse sum", "shrinking axis"],
)
def test_operation_without_a_rule_is_not_padded(function):
    assert pad_programs([create_program(function, count) for count in COUNTS]) is None


@pytest.mark.parametrize("expand", [lambda a: a, lambda a: jnp.broadcast_to(a, (2, 3))])
def test_axis_that_only_a_smaller_member_broadcasts_is_not_padded(expand):
    """So it is with one parameter for all groups, against one for each."""
    members = [create_program(lambda a, b: (expand(a) * POINTS[:3]).sum(), k) for k in (1, 3)]
    assert pad_programs(members) is None
