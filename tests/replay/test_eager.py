"""Concrete arrays against JAX's own eager results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from upix.graph.eager import Concrete, as_concrete, evaluating

DATA = np.array([2.0, -1.0, 0.5])
EXPRESSIONS = {
    "floats": lambda x, k: (1 - DATA * x) / x[0] + 2.0 / x,
    "comparison": lambda x, k: (x > 0) & ~(x == x[k]) | (k < 0.5),
    "integers": lambda x, k: (k * 3 - 7) // 2 % 5 + k / 2,
    "powers": lambda x, k: x**2 + 2**x + abs(x) ** 0.5 + x**k,
    "mask_times_infinity": lambda x, k: (x > 9) * (x / 0.0),
    "narrow": lambda x, k: (x.astype(jnp.float32) * 2.0 + k).astype(int),
    "indexes": lambda x, k: x[-1] + x[1:].sum() + x[k] + x[:, None][np.array([2, 0]), 0],
    "sampled_slice": lambda x, k: x[: int(k)].sum() + jnp.ones(k) + jnp.arange(k),
    "update": lambda x, k: x.at[k].set(5.0) @ x + DATA @ x,
    "lists": lambda x, k: jnp.array([[x[0], 0], [k, True]]) + jnp.stack([x[1], 2.0]),
    "integer_list": lambda x, k: jnp.asarray([k, 0, True]),
    "joins": lambda x, k: jnp.concatenate([jnp.sort(x), DATA, jnp.hstack([k, x])]),
    "keywords": lambda x, k: jnp.stack([x, x], axis=1).max(axis=0, keepdims=True),
    "custom_derivative": lambda x, k: jax.grad(lambda y: jax.nn.relu(y).sum() * k)(x),
    "transformations": lambda x, k: jax.vmap(jax.jit(lambda y: jnp.exp(y) * x[0]))(x),
    "loop": lambda x, k: jax.lax.scan(lambda a, b: (a * b + k, a), x[0], x)[1],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_results_equal_jax_and_keep_their_sources(name, x64):
    values = np.random.default_rng(0).normal(size=3), np.int64(2)
    expected = EXPRESSIONS[name](*map(jnp.asarray, values))
    for _ in range(2):
        x, k = map(as_concrete, values)
        x.sources = k.sources = 1
        with evaluating(None):
            actual = EXPRESSIONS[name](x, k)
        assert type(actual) is Concrete
        assert actual.sources == 1
        assert actual.value.dtype == actual.dtype == expected.dtype
        np.testing.assert_allclose(actual.value, expected, rtol=1e-12, strict=True)
