"""An affine coupling flow (Dinh et al. 2017). Only this module needs flax."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from upix.api import Array


class _Conditioner(nn.Module):
    """A shift and a log scale for each coordinate."""

    width: int

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        hidden = jnp.tanh(nn.Dense(self.width, name="hidden")(inputs))
        shift = nn.Dense(len(inputs), name="shift")(jnp.concatenate([inputs, hidden]))
        return shift, 2 * jnp.tanh(nn.Dense(len(inputs), name="log_scale")(hidden) / 2)


@dataclass(frozen=True)
class CouplingFlow:
    """Each layer transforms half of the coordinates by an affine map conditioned on the rest."""

    dimension: int
    layers: int
    width: int
    is_standard: ClassVar[bool] = True
    learning_rate: ClassVar[float] = 0.04

    def init(self, rng: np.random.Generator) -> Any:
        """Return parameters of the identity map, built on the host to avoid a compilation."""
        network = _Conditioner(self.width)
        shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), np.zeros(self.dimension)))
        layers = [jax.tree.map(lambda x: np.zeros(x.shape), shapes) for _ in range(self.layers)]
        for weights in (x for layer in layers for x in layer["params"]["hidden"].values()):
            weights += rng.standard_normal(weights.shape) / np.sqrt(self.dimension)
        return layers

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, self.dimension))

    def draw(self, parameters: Any, noise: Array) -> Array:
        point = noise
        for index, layer in enumerate(parameters):
            shift, log_scale = self._compute_affine(index, layer, point)
            point = point * jnp.exp(log_scale) + shift
        return point

    def log_density(self, parameters: Any, point: Array) -> Array:
        log_determinant = 0.0
        for index, layer in reversed(list(enumerate(parameters))):
            shift, log_scale = self._compute_affine(index, layer, point)
            point = (point - shift) * jnp.exp(-log_scale)
            log_determinant = log_determinant + log_scale.sum()
        return norm.logpdf(point).sum() - log_determinant

    def _compute_affine(self, index: int, layer: Any, point: Array) -> tuple[Array, Array]:
        # Each pair of layers partitions the coordinates by the next bit of their index.
        bit = index // 2 % max(1, (self.dimension - 1).bit_length())
        mask = 1.0 * ((np.arange(self.dimension) >> bit) % 2 == index % 2)
        shift, log_scale = _Conditioner(self.width).apply(layer, point * (1 - mask))
        return shift * mask, log_scale * mask  # type: ignore[operator]
