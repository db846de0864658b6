"""Newton steps towards a Laplace approximation, in coordinates that the last step whitened.

A normal distribution is written center + z @ factor. The factor may have fewer rows than columns,
for a fit within a subspace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from upix_numerics.preconditioner import Preconditioner


class LaplaceStep(NamedTuple):
    """The normal distribution with the measured curvature."""

    #: Its factor, in the original coordinates.
    factor: np.ndarray
    #: The Newton step to its mean is `step @ factor`.
    step: np.ndarray
    #: The eigenvalues of the precision in the former coordinates; ones once the fit has converged.
    curvatures: np.ndarray

    def get_displacement(self, max_step: float) -> np.ndarray:
        """Return the step in the original coordinates, within a trust region of `max_step`."""
        return self.step @ self.factor / max(np.linalg.norm(self.step) / max_step, 1.0)

    def has_converged(self, max_step: float) -> bool:
        """Return whether the former coordinates had about the right scale, and were near."""
        is_scaled = self.curvatures.min() > 0.4 and self.curvatures.max() < 2.5
        return bool(is_scaled and np.linalg.norm(self.step) < max_step)


def _compute_newton_step(
    gradient: np.ndarray, precision: np.ndarray, factor: np.ndarray, min_curvature: float
) -> LaplaceStep:
    """Return the step for a log density's `gradient` and negative Hessian along `factor`'s rows.

    Negative curvatures count by their magnitude (Nocedal and Wright 2006, section 3.4).
    """
    curvatures, directions = np.linalg.eigh((precision + precision.T) / 2)
    whitening = (directions / np.sqrt(np.maximum(np.abs(curvatures), min_curvature))).T
    return LaplaceStep(whitening @ factor, whitening @ gradient, curvatures)


def fit_from_gradients(
    offsets: np.ndarray, gradients: np.ndarray, factor: np.ndarray, min_curvature: float = 0.0
) -> LaplaceStep:
    """Return the step from `gradients` at center + `offsets` @ `factor`, by linear regression.

    The offsets must sum to zero. On the axes this is central differences. With normal draws it
    matches the mean gradient and curvature, which is the fixed point of Gaussian variational
    inference (Opper and Archambeau 2009).
    """
    gradients = gradients @ factor.T
    precision = -np.linalg.solve(offsets.T @ offsets, offsets.T @ gradients)
    return _compute_newton_step(gradients.mean(axis=0), precision, factor, min_curvature)


def create_stencil(size: int, is_symmetric: bool = False) -> np.ndarray:
    """Return the offsets 0, eᵢ, eᵢ + eⱼ for i < j, and −eᵢ, which determine a quadratic.

    A symmetric stencil also has −eᵢ − eⱼ, which makes mixed derivatives accurate to second order.
    """
    axes, (first, second) = np.eye(size), np.triu_indices(size, 1)
    forward = np.vstack([axes, axes[first] + axes[second]])
    return np.vstack([np.zeros(size), forward, -(forward if is_symmetric else axes)])


def fit_from_stencil(values: np.ndarray, factor: np.ndarray) -> LaplaceStep | None:
    """Return the step from log densities at center + `create_stencil` @ `factor`, if all finite.

    The fit widens at most tenfold.
    """
    if not np.isfinite(values).all():
        return None
    size = len(factor)
    first, second = np.triu_indices(size, 1)
    forward, backward = np.split(values[1:] - values[0], [size + len(first)])
    sides = (forward, backward) if len(backward) > size else (forward,)
    precision = np.diag(-forward[:size] - backward[:size])
    mixed = np.mean([x[first] + x[second] - x[size:] for x in sides], axis=0)
    precision[first, second] = precision[second, first] = mixed
    return _compute_newton_step((forward[:size] - backward[:size]) / 2, precision, factor, 0.01)


def fit_from_values(
    offsets: np.ndarray, values: np.ndarray, factor: np.ndarray, min_curvature: float = 0.0
) -> LaplaceStep:
    """Return the step from log densities at center + `offsets` @ `factor`, by least squares."""
    size = len(factor)
    polynomial = np.linalg.lstsq(compute_monomials(offsets), values - values.mean())[0]
    quadratic = np.zeros((size, size))
    quadratic[np.triu_indices(size)] = polynomial[1 + size :]
    return _compute_newton_step(polynomial[1 : 1 + size], -2 * quadratic, factor, min_curvature)


def fit_by_newton(
    log_density: Callable[[np.ndarray], np.ndarray], fit: Preconditioner, max_step_count: int = 5
) -> Preconditioner | None:
    """Return the Laplace fit, or None without convergence. `fit` gives the start and the scales."""
    stencil = create_stencil(len(fit.mean))
    for _ in range(max_step_count):
        newton = fit_from_stencil(log_density(fit.mean + fit.unwhiten(stencil)), fit.factor)
        if not newton or newton.curvatures.max() <= 0:
            return None
        fit = Preconditioner.from_factor(fit.mean + newton.step @ newton.factor, newton.factor)
        if newton.has_converged(max_step=0.5):
            return fit
    return None


def compute_monomials(points: np.ndarray) -> np.ndarray:
    """Return the monomials of degrees 0, 1 and 2 in each row."""
    first, second = np.triu_indices(points.shape[1])
    return np.hstack([np.ones((len(points), 1)), points, points[:, first] * points[:, second]])
