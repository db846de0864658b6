"""The guide protocols and the built-in guides, all in unconstrained space."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax.lax.linalg import triangular_solve
from jax.scipy.stats import norm

from upix import PluginError
from upix.api import SLP, Array
from upix_numerics import validate_counts


class AffineMap(NamedTuple):
    """position = centre + cholesky_factor @ point, so that a guide's points have about unit scale.

    The first axis is the restart. A two-dimensional `cholesky_factor` holds diagonals.
    """

    centre: np.ndarray
    cholesky_factor: np.ndarray

    @property
    def is_dense(self) -> bool:
        return self.cholesky_factor.ndim == 3

    def unwhiten(self, points: np.ndarray) -> np.ndarray:
        factor = self.cholesky_factor
        return points @ factor.mT if self.is_dense else points * factor[:, None]

    def whiten_gradient(self, gradients: np.ndarray) -> np.ndarray:
        factor = self.cholesky_factor
        return gradients @ factor if self.is_dense else gradients * factor[:, None]

    def to_positions(self, points: np.ndarray) -> np.ndarray:
        return self.centre[:, None] + self.unwhiten(points)

    def to_points(self, positions: np.ndarray) -> np.ndarray:
        factor, offsets = self.cholesky_factor, positions - self.centre[:, None]
        if self.is_dense:
            return np.linalg.solve(factor, offsets.mT).mT
        return offsets / factor[:, None]

    def compose(self, inner: AffineMap) -> AffineMap:
        """Return the map that applies `inner` and then this one."""
        centre, factor = self.to_positions(inner.centre[:, None])[:, 0], inner.cholesky_factor
        if inner.is_dense:
            return AffineMap(centre, self.unwhiten(factor.mT).mT)
        return AffineMap(centre, self.cholesky_factor * factor)

    @property
    def log_determinant(self) -> np.ndarray:
        """The log Jacobian determinant. The factors are triangular."""
        factor = self.cholesky_factor
        diagonal = factor.diagonal(axis1=1, axis2=2) if self.is_dense else factor
        return diagonal.__array_namespace__().log(diagonal).sum(axis=1, keepdims=True)


class Family(Hashable, Protocol):
    """The densities q(point; parameters) on one SLP. Equal families share their programs."""

    #: Whether q is initially standard normal, so that the multistart search sets its location.
    is_standard: ClassVar[bool]
    #: The initial learning rate of the default optimiser.
    learning_rate: ClassVar[float]

    def init(self, rng: np.random.Generator) -> Any:
        """Return a pytree of initial parameters."""

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Return the base noise for a batch of draws of this `shape`."""

    def draw(self, parameters: Any, noise: Array) -> Array:
        """Return one reparameterized draw. It is traced by JAX, like `log_density`."""

    def log_density(self, parameters: Any, point: Array) -> Array: ...


@runtime_checkable
class Guide(Protocol):
    def family(self, slp: SLP) -> Family: ...


@dataclass(frozen=True)
class MeanField:
    """Independent normals."""

    def family(self, slp: SLP) -> Family:
        return Gaussian(slp.space.dimension, False)


@dataclass(frozen=True)
class FullRank:
    """A normal with any covariance."""

    def family(self, slp: SLP) -> Family:
        return Gaussian(slp.space.dimension, True)


@dataclass(frozen=True)
class Flow:
    """`layers` affine coupling layers (Dinh et al. 2017), each with `width` hidden units."""

    layers: int = 4
    width: int = 16

    def __post_init__(self) -> None:
        validate_counts(vars(self), layers=1, width=1)

    def family(self, slp: SLP) -> Family:
        try:
            from upix_vi.flow import CouplingFlow
        except ModuleNotFoundError as error:
            raise PluginError(f"A flow guide needs 'upix-vi[flow]' installed: {error}") from error
        return CouplingFlow(slp.space.dimension, self.layers, self.width)


@dataclass(frozen=True)
class Gaussian:
    """point = loc + scale · (noise + shear @ noise), with `shear` zero from the diagonal up."""

    dimension: int
    is_dense: bool
    is_standard: ClassVar[bool] = True
    learning_rate: ClassVar[float] = 0.15

    def init(self, rng: np.random.Generator) -> Any:
        shear = {"shear": np.zeros((self.dimension,) * 2)} if self.is_dense else {}
        return {"loc": np.zeros(self.dimension), "log_scale": np.zeros(self.dimension), **shear}

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, self.dimension))

    def draw(self, parameters: Any, noise: Array) -> Array:
        correlated = self._compute_unit_triangular(parameters) @ noise if self.is_dense else noise
        return parameters["loc"] + jnp.exp(parameters["log_scale"]) * correlated

    def log_density(self, parameters: Any, point: Array) -> Array:
        noise = (point - parameters["loc"]) * jnp.exp(-parameters["log_scale"])
        if self.is_dense:
            lower = self._compute_unit_triangular(parameters)
            noise = triangular_solve(lower, noise[:, None], left_side=True, lower=True)
        return norm.logpdf(noise).sum() - parameters["log_scale"].sum()

    def to_affine_map(self, parameters: Any) -> AffineMap:
        """Return each restart's map from the standard normal to the guide with `parameters`."""
        scale = np.exp(parameters["log_scale"])
        if self.is_dense:
            scale = scale[..., None] * self._compute_unit_triangular(parameters)
        return AffineMap(parameters["loc"], scale)

    def _compute_unit_triangular(self, parameters: Any) -> Array:
        # Scaled, so that a step in all entries changes a row about as much as a step in its scale.
        lower_mask = np.tri(self.dimension, k=-1) / math.sqrt(self.dimension)
        return parameters["shear"] * lower_mask + np.eye(self.dimension)
