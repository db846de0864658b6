"""Gradients of roots and powers of distances, some of which are zero in the data."""

import jax.numpy as jnp
import numpy as np
import pytest

from upix import dist, factor, model, sample
from upix.api import Meter, Registry, Target
from upix.plugins.task import apply_numerical_settings

DISTANCES = np.abs(np.arange(4.0) - np.arange(4.0)[:, None])
POWERS = {
    "latent exponent": lambda length, exponent: (DISTANCES / length) ** exponent,
    "constant exponent": lambda length, exponent: (DISTANCES / length) ** 0.3,
    "square root": lambda length, exponent: jnp.sqrt((DISTANCES / length) ** 2),
    "norm": lambda length, exponent: jnp.linalg.norm(DISTANCES[..., None] / length, axis=-1),
    "scalar": lambda length, exponent: jnp.sqrt(DISTANCES[0, 0] / length),
}


@pytest.mark.parametrize("name", POWERS)
def test_the_gradient_equals_central_differences(name):
    @model
    def program():
        length, exponent = sample("length", dist.LogNormal()), sample("exponent", dist.Uniform())
        factor("correlations", jnp.exp(-POWERS[name](length, exponent)).sum())

    positions, step = np.random.default_rng(0).normal(size=(5, 2)), 1e-6
    with apply_numerical_settings():
        target = Target.of(Registry(program()).follow(()), Meter())
        _, gradient = target.gradient(positions)
        for column, offset in enumerate(step * np.eye(2)):
            sides = (target.evaluate(positions + sign * offset) for sign in (1, -1))
            expected = np.subtract(*map(target.log_density, sides)) / (2 * step)
            np.testing.assert_allclose(gradient[:, column], expected, atol=1e-6)
