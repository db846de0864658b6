"""A mixture of Student-t distributions fitted to posterior draws, to serve as a proposal."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg.blas import dtrsm
from scipy.special import gammaln

from upix.api import log_sum, normalised, resample_systematic
from upix_numerics.constants import MAX_DENSE_DIMENSION
from upix_numerics.preconditioner import Preconditioner, estimate_cholesky_factor, triangularize


@dataclass(frozen=True)
class StudentMixture:
    """Component c draws `means[c] + t @ factors[c]`, for a standard multivariate t.

    Factors are upper triangular, and in over 512 dimensions their diagonals. A discrete coordinate
    is treated as a continuous one that is rounded.
    """

    log_weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    degrees_of_freedom: np.ndarray

    @staticmethod
    def fit(
        positions: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray,
        is_discrete: np.ndarray,
        rng: np.random.Generator,
        sample_size: int = 2000,
    ) -> StudentMixture:
        """Return an EM fit, with as many components as help on held-out groups of draws."""
        is_held_out, dimension = groups % 4 == 3, len(is_discrete)

        def resample(weights: np.ndarray, max_count: int) -> np.ndarray:
            rows = resample_systematic(weights, min(int(np.count_nonzero(weights)), max_count), rng)
            return dequantize(positions[rows], is_discrete, rng)

        points = resample(weights, sample_size + 40 * dimension)
        best = single = _maximize_likelihood(points, np.ones((1, len(points))))
        if dimension <= 64 and 0.02 < weights[is_held_out].sum() < 0.8:
            train = resample(weights * ~is_held_out, sample_size)
            test = resample(weights * is_held_out, sample_size // 3)
            score = _maximize_likelihood(train, np.ones((1, len(train)))).log_density(test).mean()
            for size in (n for n in (3, 8, 16, 32) if 6 * n * (8 + dimension) < len(train)):
                mixture = _run_em(train, _seed_clusters(train, size, rng), iteration_count=6)
                if not (new_score := mixture.log_density(test).mean()) > score + 0.03:
                    break
                best, score = mixture, new_score
            if best is not single:
                best = _run_em(points, best._compute_responsibilities(points), iteration_count=2)
        return best.add_defensive_component(single)

    @staticmethod
    def fit_independent(
        positions: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        is_discrete: np.ndarray | bool = False,
    ) -> StudentMixture:
        """As `fit`, with each draw a group of its own."""
        groups, mask = np.arange(len(weights)), np.full(positions.shape[1], is_discrete)
        return StudentMixture.fit(positions, weights, groups, mask, rng)

    @staticmethod
    def from_normals(
        log_weights: np.ndarray, means: np.ndarray, factors: np.ndarray
    ) -> StudentMixture:
        """Return the mixture with slightly heavier tails than these normal components."""
        degrees_of_freedom = np.full(len(means), 8.0 + means.shape[1])
        normalized = log_weights - log_sum(log_weights)
        return StudentMixture(normalized, means, factors, degrees_of_freedom)

    @staticmethod
    def from_normal(mean: np.ndarray, factor: np.ndarray) -> StudentMixture:
        """As `from_normals`, for a single component."""
        return StudentMixture.from_normals(np.zeros(1), mean[None], factor[None])

    def add_defensive_component(self, single: StudentMixture) -> StudentMixture:
        """Add a wide, heavy-tailed form of `single`, which bounds the weights (Hesterberg 1995)."""
        wide = StudentMixture(np.zeros(1), single.means, 1.5 * single.factors, np.full(1, 2.0))
        return self.mix(wide, 0.06)

    def recenter(self, points: np.ndarray, log_weights: np.ndarray) -> StudentMixture:
        """Return heavy-tailed components at `points`, each shaped as its nearest one here.

        The last component is taken to be the defensive one, and is left out.
        """
        factors = self.factors[self.compute_log_terms(points)[:-1].argmax(axis=0)]
        normalized = log_weights - log_sum(log_weights)
        return StudentMixture(normalized, points, factors, np.full(len(points), 4.0))

    def mix(self, other: StudentMixture | None, weight: float = 1 / 3) -> StudentMixture:
        """Return the mixture of this one and, with probability `weight`, `other`."""
        if other is None:
            return self
        return StudentMixture(
            np.append(self.log_weights + math.log1p(-weight), other.log_weights + math.log(weight)),
            np.concatenate([self.means, other.means]),
            np.concatenate([self.factors, other.factors]),
            np.concatenate([self.degrees_of_freedom, other.degrees_of_freedom]),
        )

    def marginalize(self, columns: np.ndarray) -> StudentMixture:
        """Return the distribution of the coordinates `columns`. The factors must be dense."""
        factors = np.array([triangularize(factor[:, columns]) for factor in self.factors])
        return replace(self, means=self.means[:, columns], factors=factors)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` draws, ordered by component."""
        parts, sizes = [], rng.multinomial(count, normalised(self.log_weights))
        components = zip(sizes, self.means, self.factors, self.degrees_of_freedom, strict=True)
        for size, mean, factor, df in components:
            noise = rng.standard_normal((len(mean), size))
            noise *= np.sqrt(df / rng.chisquare(df, size))
            offsets = factor.T @ noise if factor.ndim == 2 else factor[:, None] * noise
            parts.append(offsets + mean[:, None])
        return np.concatenate(parts, axis=1).T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return log_sum(self.compute_log_terms(points), axis=0)

    @property
    def cost_per_row(self) -> float:
        """The cost of a draw and its density, in a meter's units."""
        return 30 + 8 * sum(self.means.shape) + 1.5 * self.means.size + 0.05 * self.factors.size

    @property
    def log_constants(self) -> np.ndarray:
        """The weighted log density of each component at its own mean."""
        df, dimension, factors = self.degrees_of_freedom, self.means.shape[1], self.factors
        diagonals = factors.diagonal(axis1=1, axis2=2) if factors.ndim == 3 else factors
        log_volumes = dimension / 2 * np.log(df * np.pi) + np.log(diagonals).sum(axis=1)
        return self.log_weights + gammaln((df + dimension) / 2) - gammaln(df / 2) - log_volumes

    def compute_log_terms(self, points: np.ndarray) -> np.ndarray:
        """Return the weighted log density of each component (rows) at each point (columns)."""
        terms, columns = np.empty((len(self.means), len(points))), np.ascontiguousarray(points.T)
        dimension, is_dense = len(columns), self.factors.ndim == 3
        constants = self.log_constants
        for index, df in enumerate(self.degrees_of_freedom):
            factor, centered = self.factors[index], columns - self.means[index][:, None]
            z = dtrsm(1.0, factor, centered.T, side=1).T if is_dense else centered / factor[:, None]
            log_kernel = (df + dimension) / 2 * np.log1p(np.einsum("ij,ij->j", z, z) / df)
            terms[index] = constants[index] - log_kernel
        return terms

    def _compute_responsibilities(self, points: np.ndarray) -> np.ndarray:
        terms = self.compute_log_terms(points)
        return np.exp(terms - log_sum(terms, axis=0))


def create_defensive_mixture(fit: Preconditioner) -> StudentMixture:
    """Return `fit` with slightly heavier tails, and a small share of much heavier ones."""
    mixture = StudentMixture.from_normal(fit.mean, fit.factor)
    return mixture.add_defensive_component(mixture)


def dequantize(
    positions: np.ndarray, is_discrete: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `positions` with each discrete coordinate uniform in the cell that rounds to it."""
    if not is_discrete.any():
        return positions
    return positions + is_discrete * (rng.random(positions.shape) - 0.5)


def _seed_clusters(points: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return hard assignments to `size` centers chosen by k-means++."""
    standardized = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-300)
    distances, nearest = [], np.ones(len(points))
    for _ in range(size):
        center = standardized[resample_systematic(nearest + 1e-12, 1, rng)[0]]
        distances.append(((standardized - center) ** 2).sum(axis=1))
        nearest = np.min(distances, axis=0)
    return 1.0 * (np.argmin(distances, axis=0) == np.arange(size)[:, None])


def _run_em(
    points: np.ndarray, responsibilities: np.ndarray, iteration_count: int
) -> StudentMixture:
    mixture = _maximize_likelihood(points, responsibilities)
    for _ in range(iteration_count - 1):
        mixture = _maximize_likelihood(points, mixture._compute_responsibilities(points))
    return mixture


def _maximize_likelihood(points: np.ndarray, responsibilities: np.ndarray) -> StudentMixture:
    """Run the M-step of a normal mixture, dropping components with too few points."""
    dimension, totals = points.shape[1], responsibilities.sum(axis=1)
    is_kept = totals >= min(dimension + 5, totals.max())
    responsibilities, totals = responsibilities[is_kept], totals[is_kept]
    means = responsibilities @ points / totals[:, None]
    jitter = 1e-12 * points.var(axis=0) + 1e-28 * means[0] ** 2 + 1e-280
    factors = []
    for own, total, mean in zip(responsibilities, totals, means, strict=True):
        residuals = (points - mean) * np.sqrt(own / total)[:, None]
        variances = np.einsum("ij,ij->j", residuals, residuals) + jitter
        if dimension > MAX_DENSE_DIMENSION:
            factors.append(np.sqrt(variances))
        else:
            residuals = np.vstack([residuals, np.diag(np.sqrt(jitter))])
            factors.append(estimate_cholesky_factor(residuals, total, variances))
    return StudentMixture.from_normals(np.log(totals), means, np.array(factors))
