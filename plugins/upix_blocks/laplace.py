"""Conditional Laplace fits, which make each group's conditional approximately standard normal.

Values have the shape (particles, coordinates of a group, groups), which is fastest to compute on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from upix.api import Array, Target
from upix_blocks.partition import Groups
from upix_numerics import estimate_location_and_scale

# The draws that give each group's moments, and those at which its Laplace fit is checked.
_MAX_DRAWS, _MAX_CHECKED_DRAWS = 512, 32
#: The posterior draws at which a surrogate or an integrator is validated.
CHECKED_DRAW_COUNT = 8
# The maximum scale of a conditional, in whitened units.
_MAX_SCALE = 1e4
# Each step may double the scale or divide it by four.
_NEWTON_STEP_COUNT = 6


class Conditionals:
    """The conditional log densities of a class's groups, given the rest of `position`."""

    def __init__(self, groups: Groups, position: Array, beta: Any, run: Callable[..., Any]) -> None:
        self.xp = position.__array_namespace__()
        self._groups, self._position, self._run = groups, position, run
        self._beta = beta * self.xp.ones(len(position))
        self._columns = convert_to_index(groups.columns.T.ravel())
        self.values = position[:, self._columns].reshape(-1, *groups.columns.T.shape)

    def __call__(self, values: Array) -> Array:
        """Return the log densities at `values`, which may have one extra leading axis."""
        if values.ndim == 3:
            return self._run(self._groups.density, self._position, values, self._beta)[0]
        return np.stack(list(map(self, values))) if self.xp is np else jax.vmap(self)(values)

    def scatter(self, values: Array) -> Array:
        """Return the position with the groups set to `values`."""
        return set_columns(self._position, self._columns, values.reshape(len(values), -1))


def convert_to_index(columns: np.ndarray) -> Any:
    """Return a slice if `columns` are consecutive, since that indexes without a copy."""
    is_contiguous = (np.diff(columns) == 1).all()
    return slice(int(columns[0]), int(columns[-1]) + 1) if is_contiguous else columns


def set_columns(position: Array, columns: Any, values: Array) -> Array:
    xp = position.__array_namespace__()
    if isinstance(columns, slice):
        parts = position[:, : columns.start], values, position[:, columns.stop :]
        return xp.concatenate(parts, axis=1)
    sources = np.arange(position.shape[1])
    sources[columns] = len(sources) + np.arange(len(columns))
    return xp.concatenate([position, values], axis=1)[:, sources]


class Whitener(NamedTuple):
    """Per-group whitening from past draws: x = mean + u @ cholesky makes u near standard."""

    mean: Array
    cholesky: Array
    inverse_cholesky: Array
    #: Whether the group's log conditional is close enough to quadratic for a Laplace fit.
    is_quadratic: Array

    @staticmethod
    def estimate(target: Target, groups: Groups, positions: np.ndarray) -> Whitener:
        positions = positions[:: 1 + len(positions) // _MAX_DRAWS]
        values, (count, size) = positions[:, groups.columns.T], groups.columns.shape
        mean, sd = estimate_location_and_scale(values, default_sd=0.1)
        cholesky, inverse = sd[None], 1 / sd[None]
        if size > 1:
            scores = np.clip((values - mean) / sd, -8, 8).transpose(2, 0, 1)
            shrinkage = min(1.0, (2 * size / len(values)) ** 2 + 1e-8)
            moments = (1 - shrinkage) * scores.mT @ scores / len(values)
            upper = np.linalg.cholesky(moments + shrinkage * np.eye(size)).mT * sd.T[:, None]
            cholesky = np.moveaxis(upper, 0, -1).copy()
            inverse = np.moveaxis(np.linalg.inv(upper), 0, -1).copy()
        whitener = Whitener(mean, cholesky, inverse, np.ones(count, bool))
        checked = positions[:: -(-len(positions) // min(_MAX_CHECKED_DRAWS, 2 + 2**14 // sd.size))]
        # The check is too short to justify compilation.
        beta = np.ravel(target.beta)[0]
        return whitener._check_quadratic(Conditionals(groups, checked, beta, Target.run))

    def fit_laplace(self, conditionals: Conditionals) -> LaplaceFit:
        """Take one finite-difference Newton step from `mean`, ignoring the current values."""
        xp = conditionals.xp
        offsets = xp.concatenate([0 * self.cholesky[:1], self.cholesky, -self.cholesky])
        points = self.mean + offsets[:, None]
        points = xp.broadcast_to(points, (len(points), *conditionals.values.shape))
        shift, scale = _fit_parabola(conditionals(points).swapaxes(0, 1))
        usable = self.is_quadratic & (scale < _MAX_SCALE) & (scale > 0)
        return LaplaceFit(self, xp.where(usable, shift, 0.0), xp.where(usable, scale, 1.0))

    def iterate_laplace(self, conditionals: Conditionals) -> LaplaceFit:
        """Take Newton steps from `mean` within a trust region, since one alone may overshoot."""
        shape, steps = conditionals.values.shape, np.eye(len(self.mean))
        fit = LaplaceFit(self, np.zeros(shape), np.ones(shape))
        offsets = np.concatenate([steps, -steps])[:, None, :, None]
        log_p = conditionals(fit.unwhiten(0.0))[:, None]
        for _ in range(_NEWTON_STEP_COUNT):
            around = conditionals(fit.unwhiten(offsets)).swapaxes(0, 1)
            shift, scale = _fit_parabola(np.concatenate([log_p, around], axis=1))
            forward, backward = np.split(around, 2, axis=1)
            is_concave = np.isfinite(shift) & np.isfinite(scale)
            shift = np.where(is_concave, shift.clip(-2, 2), np.where(forward > backward, 1, -1))
            scale = np.where(np.isnan(scale), 2.0, scale.clip(0.25, 2))
            new_log_p = conditionals(fit.unwhiten(shift))[:, None]
            is_accepted = new_log_p >= log_p
            shift, log_p = (
                np.where(is_accepted, shift, 0.0),
                np.where(is_accepted, new_log_p, log_p),
            )
            fit = LaplaceFit(self, fit.shift + fit.scale * shift, fit.scale * scale)
        return fit

    def _check_quadratic(self, conditionals: Conditionals) -> Whitener:
        """Set `is_quadratic` for the groups whose fit a second Newton step changes little."""
        steps = np.eye(len(self.mean))
        offsets = np.concatenate([0 * steps[:1], steps, -steps])[:, None, :, None]
        points = self.fit_laplace(conditionals).unwhiten(offsets)
        shift, scale = _fit_parabola(conditionals(points).swapaxes(0, 1))
        agrees = (np.abs(shift) < 2) & (scale > 0.4) & (scale < 2.5)
        return self._replace(is_quadratic=agrees.all(axis=1).mean(axis=0) >= 0.6)


def _fit_parabola(log_p: Array) -> tuple[Array, Array]:
    """Return the mode and scale along each axis, from log densities at 0 and at ±1 on each axis."""
    size = log_p.shape[1] // 2
    centre, forward, backward = log_p[:, :1], log_p[:, 1 : 1 + size], log_p[:, 1 + size :]
    variance = 1 / (2 * centre - forward - backward)
    return (forward - backward) * variance / 2, log_p.__array_namespace__().sqrt(variance)


class LaplaceFit(NamedTuple):
    """x = mean + (shift + scale · z) @ cholesky, with a shift and scale per particle and group."""

    whitener: Whitener
    shift: Array
    scale: Array

    def unwhiten(self, z: Array) -> Array:
        return self.whitener.mean + _multiply(self.shift + self.scale * z, self.whitener.cholesky)

    def whiten(self, values: Array) -> Array:
        whitened = _multiply(values - self.whitener.mean, self.whitener.inverse_cholesky)
        return (whitened - self.shift) / self.scale

    @property
    def log_det(self) -> Array:
        """log |dx / dz| for each particle, up to a constant."""
        return self.scale.__array_namespace__().log(self.scale).sum(axis=(1, 2))


def _multiply(vectors: Array, matrices: Array) -> Array:
    """Return each group's vector times its matrix."""
    products = (vectors[..., index : index + 1, :] * row for index, row in enumerate(matrices))
    return sum(products, next(products))
