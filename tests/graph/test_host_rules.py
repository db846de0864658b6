"""The interpreter's rules and optimization passes at edge cases, against XLA and known values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from upix.graph import ELEMENTWISE, Program, ancestors, batched, constant, record, variable
from upix.graph.host import has_host_rule
from upix.graph.recording.derivation import inline_bodies
from upix.graph.rewriting.gaussian import deduplicate_elements
from upix.graph.runtime.passes import optimize_graph

INF, NAN = np.inf, np.nan
INT64 = np.iinfo(np.int64)
DTYPES = ["bool", "int8", "uint8", "int64", "uint64", "float32", "float64", "complex128"]


def get_edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        negative = [-1, -2, -7, limits.min] if limits.min else []
        return np.array([0, 1, 2, 7, limits.max, *negative], dtype)
    if dtype.kind == "c":
        parts = [0.0, -0.0, 0.5, -2.5]
        return np.array([complex(real, imaginary) for real in parts for imaginary in parts])
    magnitudes = np.array([0, 1e-5, 0.5, 1, 2, 2.5, 3, 30, 300, 2**31, 2**63, 1e30, INF, NAN])
    return np.concatenate([magnitudes, -magnitudes]).astype(dtype)


def reduce_pair(function, x, y):
    return function(jnp.stack([y, x, y]))


def get_primitives():
    """Return functions of one or two vectors that cover every arithmetic rule."""
    functions = {name: getattr(lax, name, None) for name in ELEMENTWISE}
    functions |= {name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")}
    functions["clamp"] = lambda x, y: lax.clamp(x, y, x[::-1])
    functions["select_n"] = lambda x: lax.select_n(x, x + 1, x + 2, x + 3)
    functions["pow by integers"] = lambda x: lax.pow(x, jnp.arange(len(x)) % 7 - 3)
    for y in (-3, -1, 0, 1, 2, 3, 6):
        functions[f"integer_pow {y}"] = functools.partial(lax.integer_pow, y=y)
    for dtype in DTYPES:
        functions[f"to {dtype}"] = functools.partial(lax.convert_element_type, new_dtype=dtype)
    for name in ("max", "min", "and", "or"):
        reduction = functools.partial(getattr(lax, f"reduce_{name}"), axes=(0,))
        functions[f"reduce_{name}"] = functools.partial(reduce_pair, reduction)
    for name in ("argmax", "argmin"):
        reduction = functools.partial(getattr(lax, name), axis=0, index_dtype="int32")
        functions[name] = functools.partial(reduce_pair, reduction)
    return {name: function for name, function in functions.items() if function}


def find_arity(function, x):
    """Return how many copies of `x` JAX accepts as arguments of `function`, or 0."""
    for arity in (1, 2):
        try:
            jax.eval_shape(function, *[x] * arity)
            return arity
        except (TypeError, ValueError):
            continue
    return 0


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("dtype", list(map(np.dtype, DTYPES)), ids=str)
def test_primitives_match_xla_on_all_pairs_of_edge_values(dtype, x64):
    values = get_edge_values(dtype)
    pair = np.repeat(values, len(values)), np.tile(values, len(values))
    functions = get_primitives()
    if dtype.kind == "c":
        del functions["argmax"], functions["argmin"]
    arities = {name: n for name, f in functions.items() if (n := find_arity(f, pair[0]))}

    def apply_all(*pair):
        return {name: functions[name](*pair[:arity]) for name, arity in arities.items()}

    results = record(apply_all, *map(constant, pair))
    for name, expected in jax.tree.map(np.asarray, jax.jit(apply_all)(*pair)).items():
        actual = results[name].value
        assert actual.dtype == expected.dtype, name
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected, name)
            continue
        if expected.dtype.kind == "c":
            # C and XLA disagree on which part of a complex infinity is NaN.
            actual, expected = (np.where(np.isfinite(x), x, INF) for x in (actual, expected))
        else:
            is_zero = expected == 0
            assert (np.signbit(actual) == np.signbit(expected))[is_zero].all(), name
        # XLA flushes subnormal numbers to zero.
        limits = np.finfo(expected.dtype)
        rtol, atol = 300 * limits.eps, limits.eps if dtype.kind == "c" else limits.tiny
        np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=name)


def interpret(function, arrays, batch_size):
    inputs = [variable(index, x.shape, x.dtype) for index, x in enumerate(arrays)]
    program = Program(inputs, [record(function, *inputs)])
    assert program.interpretable
    return program(*(np.stack([x] * batch_size) for x in arrays))[0][-1]


def compute_naive_log_sum_exp(x, shift):
    return jnp.log(jnp.exp(x - shift).sum()) + shift


MATRIX = np.arange(72.0).reshape(8, 9)
SIGNS = np.resize([1.0, 1.0, -1.0], 99)
ZEROS = np.resize([0.0, -0.0], 100)

#: A function, its arguments and its result.
EDGE_CASES = {
    "float to integer saturates": (
        lambda x: x.astype("int32"), [[1e10, -INF, NAN, -2.7]], [2**31 - 1, -(2**31), 0, -2]),
    "float to unsigned saturates": (lambda x: x.astype("uint8"), [[-1.0, 300.0]], [0, 255]),
    "integer division": (lax.div, [[7, -7, INT64.min], [0, 2, -1]], [-1, -3, INT64.min]),
    "integer remainder": (lax.rem, [[7, -7, INT64.min], [0, 2, -1]], [7, -1, 0]),
    "exponent beyond the dtype": (lambda x: lax.integer_pow(x, 201), [np.int8([-1])], [-1]),
    "integer exponent keeps float32": (lax.pow, [np.float32([2]), [-2]], [0.25]),
    "power of one half": (lambda x: 1 / x**0.5, [[-INF, -0.0, 4.0]], [0, INF, 0.5]),
    "bfloat16 keeps its dtype": (lax.erf, [np.zeros(1, jnp.bfloat16)], [0.0]),
    "log gamma at minus infinity": (lax.lgamma, [[-INF]], [INF]),
    "maximum of zeros": (lambda x: 1 / jnp.clip(x, 0), [[-0.0, 0.0]], [INF, INF]),
    "minimum of zeros": (lambda x: 1 / x.min(), [[-0.0, 0.0]], -INF),
    "sign of zero": (lambda x: 1 / lax.sign(x), [[-0.0]], [-INF]),
    "square root on the branch cut": (lax.sqrt, [[complex(-4, -0.0)]], [2j]),
    "select among many cases": (
        lambda i: lax.select_n(i, *np.arange(70.0)), [np.uint64(68)], 68.0),
    "product in a wider type": (
        lambda x: lax.mul(x, x, out_dtype=np.dtype("int32")), [np.int8([100])], [10_000]),
    "preferred_element_type": (
        lambda x: jnp.dot(x, x, preferred_element_type="int32"), [np.int8([100, 100])], 20_000),
    "unsigned slice start": (
        lambda x, i: lax.dynamic_slice(x, (i,), (2,)), [[1.0, 2, 3], np.uint64(9)], [2, 3]),
    "transposing broadcast": (
        lambda x: lax.broadcast_in_dim(x, (3, 2), (1, 0)), [MATRIX[:2, :3]], MATRIX[:2, :3].T),
    "constant selector out of range": (lambda x: lax.select_n(np.int32(5), x, -x), [1.0], -1.0),
    "weakly typed scalar": (lambda x: x * jnp.asarray(1.5), [np.float32(2)], 3.0),
    "optimized transposing broadcast": (
        lambda x: -lax.broadcast_in_dim(x, (9, 8), (1, 0)).ravel(), [MATRIX], -MATRIX.T.ravel()),
    "constant zeros of both signs": (lambda x: x / ZEROS, [1.0], np.resize([INF, -INF], 100)),
    "normalized zeros": (lambda x: 1 / jnp.where(x == 0, 0, x), [ZEROS], np.full(100, INF)),
    "infinite factor of mixed signs": (lambda x, a: (a * x).sum(), [SIGNS, INF], NAN),
    "infinite factor of one sign": (lambda x, a: (a * x).sum(), [abs(SIGNS), -INF], -INF),
    "infinite factor along one axis": (
        lambda x, a: (a * x).sum(), [MATRIX, np.full((8, 1), INF)], NAN),
    "infinite broadcast operand of a dot": (
        lambda x, a: x @ jnp.full(3, a), [[1.0, 0.0, 1.0], INF], NAN),
    "product with a Boolean": (lambda x: (x > 0) * jnp.log(x), [[-1.0, 0.0, 1.0]], [0, 0, 0]),
    "sum of products with a Boolean": (lambda x: ((x > 0) * jnp.log(x)).sum(), [SIGNS], 0.0),
    "zero divisor": (lambda x, a: (x / a).sum(), [MATRIX, 0.0], NAN),
    "modulus of a complex sum": (
        lambda x: abs(jnp.exp(x).sum()), [np.full(40, np.pi * 1j)], 40.0),
    "log-sum-exp with an infinite shift": (
        lambda x: compute_naive_log_sum_exp(x, x.max()), [np.full(99, -INF)], NAN),
    "log-sum-exp shifted by another array": (
        lambda x, y: compute_naive_log_sum_exp(x, y.max()), [SIGNS, SIGNS * NAN], NAN),
    "empty lookup": (lambda x: x[np.zeros(0, int)] * np.zeros(0), [SIGNS], []),
}  # fmt: skip


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case_has_the_value_that_xla_gives(name, x64):
    function, arguments, expected = EDGE_CASES[name]
    arrays = list(map(np.asarray, arguments))
    compiled = np.asarray(jax.jit(function)(*arrays))
    for actual in (compiled, interpret(function, arrays, 1), interpret(function, arrays, 3)):
        assert (actual.shape, actual.dtype) == (np.shape(expected), compiled.dtype)
        if actual.dtype.kind in "iu":
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual.astype(complex), expected, rtol=1e-14)


@pytest.mark.parametrize("operation", ["set", "add"])
@pytest.mark.parametrize(
    "index", [np.s_[1:, :-1], np.s_[:, 2], np.tril_indices(3), np.s_[[2, 0], 1:3], (1, 2, 0)]
)
def test_scatter_at_constant_indexes_needs_no_compilation(operation, index, x64):
    def scatter(x, y):
        return getattr(x.at[index], operation)(y[index]).diagonal(axis1=0, axis2=1)

    inputs = [variable(name, (3, 4, 2), np.float64) for name in "xy"]
    output, arrays = record(scatter, *inputs), np.random.default_rng(0).normal(size=(2, 5, 3, 4, 2))
    assert all(has_host_rule(node) for node in ancestors([output]) if node.op)
    np.testing.assert_allclose(Program(inputs, [output])(*arrays)[0], jax.vmap(scatter)(*arrays))


def test_deduplicating_constants_keeps_the_sign_of_zero(x64):
    x, zeros = variable("x", (), float), variable("zeros", (), float)
    table = deduplicate_elements(record(lambda x: jnp.tanh(x / ZEROS), x))
    rows = batched(record(lambda x, z: jnp.tanh(x / z), x, zeros), {zeros: ZEROS}, len(ZEROS))
    for actual in Program([x], [table, rows])(np.ones(1)):
        np.testing.assert_array_equal(actual[0], np.copysign(1, ZEROS))


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("keepdims", [False, True])
def test_log_sum_exp_is_fused(axis, keepdims, x64):
    x = variable("x", MATRIX.shape, float)
    output = record(lambda x: jax.nn.logsumexp(x, axis, keepdims=keepdims), x)
    kinds = {node.kind for node in ancestors(optimize_graph(inline_bodies([output])))}
    assert kinds - {"reshape"} == {"variable", "log_sum_exp"}
