"""The mean and covariance of a target, as the affine map that whitens it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from upix.api import Array
from upix_numerics.constants import MAX_DENSE_DIMENSION

# A preconditioner is fitted again at every stage, so its limit is half that of a single fit.
_MAX_DENSE_DIMENSION = MAX_DENSE_DIMENSION // 2


class Preconditioner(NamedTuple):
    """x = mean + sd · (z @ cholesky_factor) makes z about standard normal.

    The factor is upper triangular, or None for the identity, as in over 256 dimensions.
    """

    mean: Array
    sd: Array
    cholesky_factor: Array | None = None
    inverse_factor: Array | None = None

    @staticmethod
    def fit(points: np.ndarray) -> Preconditioner:
        """Return the moments of `points`, made robust to a few far draws from a heavy tail."""
        count, dimension = points.shape
        mean, sd = estimate_location_and_scale(points)
        if dimension > _MAX_DENSE_DIMENSION:
            return Preconditioner(mean, sd)
        residuals = np.clip((points - mean) / sd, -8, 8) / np.sqrt(count)
        factor = estimate_cholesky_factor(residuals, count, np.ones(dimension))
        return Preconditioner(mean, sd, factor, np.linalg.inv(factor))

    @staticmethod
    def from_factor(mean: np.ndarray, factor: np.ndarray) -> Preconditioner:
        """Return that of the normal distribution mean + z @ `factor`."""
        sd = np.linalg.norm(factor, axis=0)
        cholesky_factor = triangularize(factor / sd)
        return Preconditioner(mean, sd, cholesky_factor, np.linalg.inv(cholesky_factor))

    @property
    def factor(self) -> np.ndarray:
        """The matrix of `unwhiten`."""
        return self.unwhiten(np.eye(len(self.mean)))

    def whiten(self, points: Array) -> Array:
        """Return z for the points x."""
        standardized = (points - self.mean) / self.sd
        return standardized if self.inverse_factor is None else standardized @ self.inverse_factor

    def unwhiten(self, step: Array) -> Array:
        """Return the displacement of x for a displacement of z."""
        return self.sd * (step if self.cholesky_factor is None else step @ self.cholesky_factor)

    def whiten_gradient(self, gradient: Array) -> Array:
        """Return the gradient in z for a gradient in x."""
        scaled = self.sd * gradient
        return scaled if self.cholesky_factor is None else scaled @ self.cholesky_factor.T


def estimate_location_and_scale(
    points: np.ndarray, default_sd: float = 1e-3
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and sd along the first axis, or quantiles where outliers dominate the sd.

    A constant column gets a scale of at least `default_sd`.
    """
    mean, sd = points.mean(axis=0), points.std(axis=0)
    ordered = np.sort(points[:: 1 + len(points) // 512], axis=0)
    low, median, high = ordered[np.array([1, 10, 19]) * len(ordered) // 20]
    is_heavy_tailed = (sd > high - low) & (high > low)
    mean = np.where(is_heavy_tailed, median, mean)
    sd = np.where(is_heavy_tailed, (high - low) / 2, sd)
    is_constant = ~(sd > 1e-14 * np.abs(mean))
    return mean, np.where(is_constant, np.maximum(1e-3 * np.abs(mean), default_sd), sd)


def estimate_cholesky_factor(
    residuals: np.ndarray, sample_size: float, variances: np.ndarray
) -> np.ndarray:
    """Return the upper Cholesky factor of `residuals.T @ residuals`, shrunk towards `variances`.

    The shrinkage is (4 d / n)⁴ in d dimensions with a `sample_size` of n: total where the sample
    covariance is useless, and small enough elsewhere to keep a narrow ridge.
    """
    shrinkage = min(1.0, (4 * len(variances) / sample_size) ** 4 + 1e-10)
    covariance = (1 - shrinkage) * residuals.T @ residuals + np.diag(shrinkage * variances)
    return np.linalg.cholesky(covariance).T


def triangularize(factor: np.ndarray) -> np.ndarray:
    """Return the upper Cholesky factor of `factor.T @ factor`, without forming that product."""
    upper = np.linalg.qr(factor, mode="r")
    return upper * np.sign(np.diag(upper))[:, None]
