"""Square roots of large covariance matrices, measured from products with the precision H.

A form turns standard normal z into x with precision H. Its *parameters* are one vector for each
matrix. Every real vector is valid, so they can be interpolated. Each method takes one row of
parameters for each row of its other argument, or one for all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.linalg.blas import dtbsv
from scipy.linalg.lapack import dpbtrf

#: Directions [matrix, direction, coordinate] and the likelihood's power β → their products with H.
type PrecisionProduct = Callable[[np.ndarray, float], np.ndarray]

# Leaving out an eigenvalue of 1 + ε adds ε² / 2 to the variance of a log weight.
_MIN_EIGENVALUE = 0.01
# Encoded curvatures are linear below this, and logarithmic above.
_CURVATURE_UNIT = _MIN_EIGENVALUE / 10
# The range of a sketch's size, and by how much that must exceed the rank found.
_MIN_PROBE_COUNT, _MAX_PROBE_COUNT, _OVERSAMPLING = 256, 4096, 16


@dataclass(frozen=True)
class BandedForm:
    """H = U S⁻² Uᵀ, with U unit lower triangular. Parameters are U's band, with diagonal log S."""

    size: int
    bandwidth: int

    def create_parameters(self, scales: np.ndarray) -> np.ndarray:
        """Return the parameters of independent coordinates with these standard deviations."""
        return np.pad(np.log(scales)[:, None], ((0, 0), (0, self.bandwidth))).ravel()

    def get_log_scales(self, parameters: np.ndarray) -> np.ndarray:
        """Return terms that sum to log |dx / dz|."""
        return parameters[:, :: self.bandwidth + 1]

    def unwhiten(self, parameters: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self._solve(parameters, np.exp(self.get_log_scales(parameters)) * z, transpose=True)

    def whiten_gradient(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        solved = self._solve(parameters, gradient, transpose=False)
        return np.exp(self.get_log_scales(parameters)) * solved

    def measure(self, multiply: PrecisionProduct, previous: np.ndarray) -> np.ndarray:
        """Return the parameters of H, from one product for each colour (Curtis et al. 1974).

        H is made positive definite, and a scale grows at most about fourfold from `previous`.
        """
        index, colour_count = np.arange(self.size), 2 * self.bandwidth + 1
        colours = index % colour_count
        products = multiply(1.0 * (colours == np.arange(colour_count)[:, None])[None], 1.0)
        products = np.pad(products, ((0, 0), (0, 0), (0, self.bandwidth)))
        bands = products[:, colours[:, None], index[:, None] + np.arange(self.bandwidth + 1)]
        min_diagonal = np.exp(-2 * self.get_log_scales(previous)) / 16
        bands[..., 0] = np.maximum(np.abs(bands[..., 0]), min_diagonal)
        factors = np.array([_factorize_band(band) for band in bands])
        factors[..., 1:] /= factors[..., :1]
        factors[..., 0] = -np.log(factors[..., 0])
        return factors.reshape(len(factors), -1)

    def _solve(self, parameters: np.ndarray, vectors: np.ndarray, transpose: bool) -> np.ndarray:
        if not self.bandwidth:
            return vectors
        bands = np.broadcast_to(parameters, (len(vectors), parameters.shape[1]))
        options = {"lower": 1, "trans": int(transpose), "diag": 1}
        pairs = zip(bands.reshape(len(vectors), self.size, -1), vectors, strict=True)
        return np.array([dtbsv(self.bandwidth, band.T, x, **options) for band, x in pairs])


def _factorize_band(band: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor, with the diagonal inflated until there is one, or else NaN."""
    for inflation in (0.0, *np.logspace(-4, 3, 8)):
        inflated = band.copy()
        inflated[:, 0] *= 1 + inflation
        factor, failure = dpbtrf(inflated.T, lower=1, overwrite_ab=1)
        if not failure:
            return factor.T
    return np.full_like(band, np.nan)


@dataclass(frozen=True)
class LowRankForm:
    """x = D (z + Vᵀ (S − 1) V z), with diagonal D and S.

    D is the prior's scale, and the orthonormal rows of V = `basis` span the directions that the
    likelihood informs (Spantini et al. 2015). With as many rows as columns, H may be any matrix.
    The parameters are log D, and about the log of S⁻² − 1, the likelihood's curvature. In a
    linear model both are linear in the logs of the prior's and the noise's scales.
    """

    basis: np.ndarray

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def create_parameters(self, scales: np.ndarray) -> np.ndarray:
        """Return the parameters of independent coordinates with these standard deviations."""
        return np.pad(np.log(scales), (0, len(self.basis)))

    def get_log_scales(self, parameters: np.ndarray) -> np.ndarray:
        """Return terms that sum to log |dx / dz|."""
        prior, encoded = np.hsplit(parameters, [self.size])
        excess = _CURVATURE_UNIT * np.sinh(encoded)
        return np.hstack([prior, -np.where(excess > 0, np.log1p(np.abs(excess)), excess) / 2])

    def unwhiten(self, parameters: np.ndarray, z: np.ndarray) -> np.ndarray:
        return np.exp(parameters[:, : self.size]) * self._scale_basis(parameters, z)

    def whiten_gradient(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self._scale_basis(parameters, np.exp(parameters[:, : self.size]) * gradient)

    def measure(self, multiply: PrecisionProduct, previous: np.ndarray) -> np.ndarray:
        """Return the parameters that match H along each row of `basis`."""
        scales = self._measure_prior_scales(multiply)
        directions = scales[:, None] * self.basis
        curvatures = np.vecdot(directions, multiply(directions, 1.0))
        return np.hstack([np.log(scales), _encode_curvatures(curvatures)])

    def update_basis(self, multiply: PrecisionProduct) -> tuple[LowRankForm, np.ndarray] | None:
        """Return the form and parameters of a single H, or None if its rank is too high.

        The basis holds eigenvectors of D H D − I, by randomized sketching (Halko et al. 2011).
        """
        scales, rng = self._measure_prior_scales(multiply)[0], np.random.default_rng(0)

        def multiply_excess(rows: np.ndarray) -> np.ndarray:
            return scales * multiply((scales * rows)[None], 1.0)[0] - rows

        count = max(_MIN_PROBE_COUNT, len(self.basis) + 2 * _OVERSAMPLING)
        while min(count, self.size) <= _MAX_PROBE_COUNT:
            if is_complete := 2 * count > self.size:
                span, projected = None, multiply_excess(np.eye(self.size))
            else:
                sketch = multiply_excess(rng.standard_normal((count, self.size)))
                span = linalg.qr(sketch.T, mode="economic", check_finite=False)[0].T
                projected = multiply_excess(span) @ span.T
            if not np.isfinite(projected).all():
                break
            excess, vectors = np.linalg.eigh(projected)
            is_kept = np.abs(excess) > _MIN_EIGENVALUE
            if is_complete or is_kept.sum() <= count - _OVERSAMPLING:
                basis = vectors.T[is_kept] if span is None else vectors.T[is_kept] @ span
                encoded = _encode_curvatures(1 + excess[is_kept])
                return LowRankForm(basis), np.concatenate([np.log(scales), encoded])[None]
            count *= 2
        return None

    def is_singular(self, parameters: np.ndarray) -> bool:
        """Return whether a direction has next to no curvature, so that its scale is unknown."""
        return bool((parameters[:, self.size :] <= _encode_curvatures(np.zeros(1))).any())

    def _scale_basis(self, parameters: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        stretch = np.expm1(self.get_log_scales(parameters)[:, self.size :])
        return vectors + (vectors @ self.basis.T * stretch) @ self.basis

    def _measure_prior_scales(self, multiply: PrecisionProduct) -> np.ndarray:
        """Estimate the row norms of the prior's precision, exactly if it is diagonal."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (1, 4, self.size))
        norms = np.sqrt((multiply(signs, 0.0) ** 2).mean(axis=1))
        return np.where(norms > 0, norms, 1.0) ** -0.5


def _encode_curvatures(curvatures: np.ndarray) -> np.ndarray:
    """A direction with next to no curvature gets ten times the prior's scale."""
    curvatures = np.maximum(np.abs(curvatures), 0.01)
    excess = np.where(curvatures > 1, curvatures - 1, np.log(curvatures))
    return np.arcsinh(excess / _CURVATURE_UNIT)
