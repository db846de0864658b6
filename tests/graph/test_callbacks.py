"""`jax.pure_callback` in a graph: batched without a `vmap_method`, and in 64 bits on any thread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from upix import dist, infer, model, sample
from upix.graph import Program, record, variable


def call_host(function, x, vmap_method=None):
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(function, result, x, vmap_method=vmap_method)


def compute_sine(x):
    assert x.shape == ()
    return np.sin(np.asarray(x))


@jax.custom_jvp
def call_sine(x):
    return call_host(compute_sine, x)


call_sine.defjvps(lambda tangent, _, x: tangent * call_host(np.cos, x))

#: Ways to compute sin(x) with a callback.
NESTINGS = {
    "plain": lambda x: call_host(compute_sine, x),
    "jit": jax.jit(lambda x: call_host(compute_sine, x)),
    "cond": lambda x: lax.cond(x < 9, lambda: call_host(compute_sine, x), lambda: x),
    "scan": lambda x: lax.scan(lambda _, y: (call_sine(y), None), x, x[None])[0],
    "custom_jvp": call_sine,
}


@pytest.mark.parametrize("name", NESTINGS)
def test_default_vmap_method_reaches_nested_callbacks(name, x64):
    x, batch = variable("x", (), float), np.linspace(0.1, 1, 3)
    program = Program([x], [record(NESTINGS[name], x)])
    for compiled in (False, True):
        np.testing.assert_allclose(program(batch, compiled=compiled)[0], np.sin(batch), 1e-15)
    np.testing.assert_allclose(jax.vmap(program.trace)(batch)[0], np.sin(batch), 1e-15)


def test_default_vmap_method_reaches_a_custom_derivative(x64):
    x, batch = variable("x", (), float), np.linspace(0.1, 1, 3)
    mapped = jax.vmap(lambda y: Program([x], [record(call_sine, x)]).trace(y)[0])
    program = Program([x], [record(jax.grad(lambda x: mapped(x * batch).sum()), x)])
    np.testing.assert_allclose(program(np.ones(1))[0], batch @ np.cos(batch), 1e-15)


@pytest.mark.parametrize("vmap_method", ["sequential", "broadcast_all"])
@pytest.mark.parametrize("dtype", ["float64", "int64", "complex128", "float32"])
def test_callbacks_keep_their_dtype_on_xla_threads(vmap_method, dtype, x64):
    """XLA runs small programs on the calling thread, so the arrays are large."""

    def function(x):
        return call_host(jnp.negative, jnp.cumsum(x), vmap_method)

    batch = np.zeros((9, 3000), dtype)
    batch[:, 0] = 2**40 + 1
    x = variable("x", batch.shape[1:], dtype)
    for compiled in (False, True):
        (actual,) = Program([x], [record(function, x)])(batch, compiled=compiled)
        np.testing.assert_array_equal(actual, -batch.cumsum(1), strict=True)


def test_sequential_callback_is_not_called_on_padding(x64):
    arguments = []

    def record_argument(x):
        arguments.append(float(x))
        return x

    x = variable("x", (), float)
    Program([x], [record(lambda x: call_host(record_argument, x, "sequential"), x)])(np.arange(3.0))
    assert sorted(arguments) == [0, 1, 2]


def test_callback_result_of_another_shape_is_an_error(x64):
    x = variable("x", (2, 3), float)
    program = Program([x], [record(lambda x: call_host(np.transpose, x, "sequential"), x)])
    with pytest.raises(Exception, match=r"returned shapes \[\(3, 2\)\], but declared \[\(2, 3\)\]"):
        program(np.zeros((1, 2, 3)))


def test_a_model_may_call_back_without_a_vmap_method():
    @model
    def program():
        x = sample("x", dist.Normal())
        sample("y", dist.Normal(call_host(np.negative, x), 1.0), observed=2.0)

    assert infer(program(), tolerance=0.03, seed=0).mean("x") == pytest.approx(-1.0, abs=0.1)


def test_a_batched_callback_gets_the_rows_and_no_padding():
    sizes = []

    def double(x):
        sizes.append(len(x))
        return 2 * np.asarray(x)

    def function(x):
        return jax.pure_callback(double, x, x, vmap_method="broadcast_all")

    x, rows = variable("x", (2,), np.float64), np.arange(10.0).reshape(5, 2)
    (actual,) = Program([x], [record(function, x)])(rows)
    np.testing.assert_array_equal(actual, 2 * rows)
    assert sizes == [5]
