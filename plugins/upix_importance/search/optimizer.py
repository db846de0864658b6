"""Local optimization of an SLP's density from many starts at once, and normal fits at modes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from upix.api import Target
from upix_estimators import draw_prior_positions
from upix_kernels import diagnose_gradient, is_smooth
from upix_numerics import (
    LOW_DIMENSION,
    NEGLIGIBLE_LOG_RATIO,
    Preconditioner,
    StudentMixture,
    fit_from_gradients,
    maximize_by_coordinates,
    maximize_by_lbfgs,
    triangularize,
)

# The nominal cost of tracing a gradient, and about how many gradients a small search takes.
_TRACING_COST, _GRADIENT_COUNT = 1e8, 256


class Mode(NamedTuple):
    """The normal distribution `mean + z @ factor`, whose factor is upper triangular."""

    mean: np.ndarray
    factor: np.ndarray
    log_density: float

    @property
    def log_mass(self) -> float:
        """The Laplace estimate of the mode's part of Z."""
        return self.log_density + np.log(math.sqrt(2 * math.pi) * np.diag(self.factor)).sum()

    def compute_distances(self, positions: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance of each row of `positions` from the mean."""
        return np.linalg.norm(np.linalg.solve(self.factor.T, (positions - self.mean).T), axis=0)


def create_mixture(modes: Sequence[Mode]) -> StudentMixture:
    """Return the mixture of `modes`, weighted by the square roots of their Laplace masses."""
    rows = ((mode.log_mass / 2, mode.mean, mode.factor) for mode in modes)
    return StudentMixture.from_normals(*map(np.array, zip(*rows, strict=True)))


class Optimizer:
    """Maximizes the density of `target` in each row, with the prior's spread as the first scale."""

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.rng, space = target, rng, target.slp.space
        self.prior_positions = draw_prior_positions(target.slp, 256, rng)
        self.prior_scales = Preconditioner.fit(self.prior_positions).sd
        self.prior_medians = np.median(self.prior_positions, axis=0)
        self._is_discrete, self._dimension = space.is_discrete, space.dimension

    @functools.cached_property
    def has_gradient(self) -> bool:
        """Whether automatic differentiation works, and is cheaper than finite differences."""
        slp, row_count = self.target.slp, 2 * self._dimension * _GRADIENT_COUNT
        is_cheaper = slp.densities.joint.cost(row_count, False) > _TRACING_COST
        is_preferred = is_cheaper or self._dimension > LOW_DIMENSION
        return is_preferred and not diagnose_gradient(self.target, self.prior_positions[:4])

    def evaluate(self, positions: np.ndarray, beta: float = 1.0) -> np.ndarray:
        """Return the log density at `positions`, which may have any leading axes."""
        particles = self.target.evaluate(positions.reshape(-1, self._dimension))
        log_density = np.fmax(self.target.at(beta).log_density(particles), -np.inf)
        return log_density.reshape(positions.shape[:-1])

    def fit_prior(self, columns: np.ndarray) -> StudentMixture:
        """Return a Student-t distribution with the prior's medians and scales in `columns`."""
        mean, scales = self.prior_medians[columns], self.prior_scales[columns]
        return StudentMixture.from_normal(mean, np.diag(scales))

    def complete(self, positions: np.ndarray, is_fixed: np.ndarray) -> np.ndarray:
        """Return `positions` with the coordinates outside the mask `is_fixed` optimized.

        Each first takes the best of its value and of eight prior quantiles, so that a phase or a
        sign can change its basin. Coordinate search follows. `is_fixed` may differ between rows.
        """
        starts, rows = positions, np.arange(len(positions))
        is_fixed = np.broadcast_to(is_fixed, positions.shape)
        ordered = np.sort(self.prior_positions, axis=0)
        if not (columns := np.flatnonzero(~is_fixed.all(axis=0))).size:
            return positions
        for column in np.tile(columns, 2):
            trials = np.repeat(positions[None], 9, axis=0)
            trials[1:, :, column] = ordered[self.rng.integers(32) :: 32, column, None]
            trials = np.where(is_fixed, starts, trials)
            positions = trials[self.evaluate(trials).argmax(axis=0), rows]

        def insert(values: np.ndarray) -> np.ndarray:
            points = starts.copy()
            points[:, columns] = values
            return np.where(is_fixed, starts, points)

        return insert(
            maximize_by_coordinates(
                lambda values: self.evaluate(insert(values)),
                positions[:, columns],
                self.prior_scales[columns],
                self._is_discrete[columns],
                5 * len(columns),
                self.rng,
            )
        )

    def maximize(
        self,
        positions: np.ndarray,
        frame: Preconditioner | None = None,
        beta: float = 1.0,
        is_fixed: np.ndarray | bool = False,
        pass_count: int = 4,
    ) -> np.ndarray:
        """Return `positions` after passes of L-BFGS at the inverse temperature `beta`.

        `frame` whitens the first pass. Otherwise the curvature at the best row does. Discrete
        coordinates and those in the mask `is_fixed` stay as they are.
        """
        points, values = positions.copy(), self.evaluate(positions, beta) / beta
        rows, is_fixed = np.arange(len(points)), is_fixed | self._is_discrete
        for _ in range(pass_count):
            if not frame or is_fixed.any():
                best = points[rows[values[rows].argmax()]]
                frame = Preconditioner(np.zeros(self._dimension), self.estimate_scales(best))
            points[rows], ends, has_stopped = self._run_lbfgs(points[rows], frame, beta, is_fixed)
            # A row goes on while it rises, unless the same gain again would leave it far behind.
            gains, values[rows], frame = ends - values[rows], ends, None
            is_rising = (
                ~has_stopped & (gains > 1) & (ends + gains > values.max() - NEGLIGIBLE_LOG_RATIO)
            )
            if not (rows := rows[is_rising]).size:
                break
        return points

    def _run_lbfgs(
        self, positions: np.ndarray, frame: Preconditioner, beta: float, is_fixed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        def convert(z: np.ndarray) -> np.ndarray:
            x = frame.mean + frame.unwhiten(z)
            return np.where(self._is_discrete, np.round(x), x)

        def evaluate(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values, gradients = self._differentiate(convert(z), frame.sd, beta)
            return values / beta, frame.whiten_gradient(gradients * ~is_fixed) / beta

        ends, values, has_stopped = maximize_by_lbfgs(evaluate, frame.whiten(positions))
        return convert(ends), values, has_stopped

    def fit_mode(self, position: np.ndarray) -> Mode:
        """Return the Laplace fit at the mode that Newton's method reaches from `position`.

        It is nowhere much wider than the prior. In many dimensions the mode is far from the typical
        set, so the fit then matches the mean gradient and curvature over its own draws.
        """
        dimension, is_discrete = self._dimension, self._is_discrete
        scales, axes = self.estimate_scales(position), np.eye(dimension) / 2
        mode = Mode(position, np.diag(scales), float(self.evaluate(position)))
        if is_discrete.any() or not is_smooth(self.target.slp):
            return mode
        for _ in range(8):
            if not (newton := self._compute_newton_step(mode, axes)):
                return mode
            trials = mode.mean + np.append(0.25 ** np.arange(6), 0)[:, None] * newton[0]
            values = self.evaluate(trials)
            gain, best = values.max() - mode.log_density, values.argmax()
            earlier, mode = mode, Mode(trials[best], newton[1], values[best])
            if gain < 0.05 and abs(mode.log_mass - earlier.log_mass) < 1:
                break
        for _ in range(4 * (dimension > LOW_DIMENSION)):
            noise = self.rng.standard_normal((64 + 2 * dimension, dimension))
            if newton := self._compute_newton_step(mode, noise):
                mean = mode.mean + newton[0]
                mode = Mode(mean, newton[1], float(self.evaluate(mean)))
        return mode

    def fit_distinct_modes(
        self, points: np.ndarray, max_count: int, known: Iterable[Mode] = ()
    ) -> list[Mode]:
        """Return `known` and up to `max_count` fits at the densest `points` that no mode holds."""
        modes = list(known)
        if len(points):
            log_density = self.evaluate(points)
            points = points[np.argsort(-log_density)[: np.count_nonzero(log_density > -np.inf)]]
        # The radius of a normal's typical set, and a margin.
        radius = math.sqrt(self._dimension) + 1
        outside = (x for x in points if all(y.compute_distances(x) > radius for y in modes))
        for mode in map(self.fit_mode, itertools.islice(outside, max_count)):
            if all(x.compute_distances(mode.mean) > 1 for x in modes):
                modes.append(mode)
        return modes

    def _compute_newton_step(
        self, mode: Mode, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the step and the new factor, from gradients at ± `offsets` in `mode`'s units."""
        offsets, scales = np.vstack([offsets, -offsets]), np.diag(mode.factor)
        values, gradients = self._differentiate(mode.mean + offsets @ mode.factor, scales, 1.0)
        if not np.isfinite(values).all():
            return None
        newton = fit_from_gradients(offsets, gradients, mode.factor, min_curvature=1e-6)
        _, widths, directions = np.linalg.svd(newton.factor / self.prior_scales)
        factor = np.minimum(widths, 2.0)[:, None] * directions * self.prior_scales
        return factor.T @ (factor @ gradients.mean(axis=0)), triangularize(factor)

    def estimate_scales(self, position: np.ndarray) -> np.ndarray:
        """Return a step along each axis over which the log density falls by at most about two."""
        # Far out in a heavy tail, the distance is the scale.
        scales = np.maximum(self.prior_scales, abs(position - self.prior_medians) / 4)
        value = self.evaluate(position)
        for _ in range(12):
            steps = np.diag(np.where(self._is_discrete, 0.0, scales))
            decreases = value - self.evaluate(position + np.stack([steps, -steps])).mean(axis=0)
            if not (is_wide := decreases > 2).any():
                break
            scales = np.where(is_wide, scales / np.sqrt(np.minimum(2 * decreases, 400)), scales)
        return np.where(self._is_discrete, 0.3, scales)

    def _differentiate(
        self, positions: np.ndarray, scales: np.ndarray, beta: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient, which is zero where it is not finite."""
        if self.has_gradient:
            particles, gradients = (target := self.target.at(beta)).gradient(positions)
            values = target.log_density(particles)
        else:
            steps = np.diag(np.where(self._is_discrete, 0.0, 1e-3 * scales))
            table = self.evaluate(positions + np.vstack([0 * scales, steps, -steps])[:, None], beta)
            values, gradients = table[0], np.subtract(*np.split(table[1:], 2)).T / (2e-3 * scales)
        return values, np.where(np.isfinite(gradients), gradients, 0.0)
