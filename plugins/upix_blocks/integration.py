"""Pseudo-marginal integration of the groups, given the shared parameters.

Each group's integral is estimated by importance sampling from its Laplace fit. The product of the
estimates is unbiased, and the variance of its log is the sum of the groups' variances.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from upix.api import Array, Target
from upix_blocks.laplace import CHECKED_DRAW_COUNT, Conditionals, LaplaceFit, Whitener
from upix_blocks.partition import Groups, partition
from upix_numerics import mask_invalid, split_rows

# The maximum variance of the log estimate. A single point is accepted only for an exact fit.
_MAX_VARIANCE, _EXACT_VARIANCE = 0.4, 1e-8
# A point that would multiply its group's estimate by `_MAX_WEIGHT` is too rare to be relied on.
_MAX_WEIGHT, _MAX_MISSED_MASS = 10.0, 0.02
# One point means a normal draw. The other counts are prime, so that a lattice fills each axis.
# Pairs of `point_count` and `is_robust`, by cost: the iterated fit takes about 16 more evaluations.
_RULES = sorted(
    [(1, False), *itertools.product((7, 13, 29, 61, 127), (False, True))],
    key=lambda rule: rule[0] + 16 * rule[1],
)
# A standard deviation of 1.12, a little wider than the Laplace fit.
_LOGISTIC_SCALE = 0.62


@dataclass(frozen=True)
class Integrator:
    """Integrates out the continuous groups that `partition` finds by default in a whole SLP."""

    whiteners: tuple[Whitener, ...]
    point_count: int
    #: Whether the fit is iterated and the points have polynomial tails. A skewed conditional needs
    #: both, as that of the logarithm of a latent that may be near zero does.
    is_robust: bool = False

    @staticmethod
    def fit(target: Target, positions: np.ndarray, rng: np.random.Generator) -> Integrator | None:
        """Return the integrator of least cost that is accurate at `positions`, or None."""
        classes = _get_classes(target)
        whiteners = tuple(Whitener.estimate(target, groups, positions) for groups in classes)
        trial = positions[rng.choice(len(positions), CHECKED_DRAW_COUNT)]
        checked, posteriors = positions[:: 1 + len(positions) // 128], {}
        for point_count, is_robust in _RULES:
            integrator, variance = Integrator(whiteners, point_count, is_robust), 0.0
            for groups, whitener in zip(classes, whiteners, strict=True):
                conditionals = Conditionals(groups, trial, 1.0, target.run)
                first, second = (integrator._estimate(conditionals, whitener, rng)[0] for _ in "12")
                variance += ((first - second) ** 2).sum(axis=1).mean() / 2
            if variance < (_EXACT_VARIANCE if point_count == 1 else _MAX_VARIANCE):
                if is_robust not in posteriors:
                    posteriors[is_robust] = integrator._whiten_posterior(target, checked, rng)
                if integrator._covers(posteriors[is_robust]):
                    return integrator
        return None

    def _whiten_posterior(
        self, target: Target, positions: np.ndarray, rng: np.random.Generator
    ) -> list[tuple[Array, Array]]:
        """Return, for each class, the groups' values as z, and the conditional log density of z."""
        posterior = []
        for groups, whitener in zip(_get_classes(target), self.whiteners, strict=True):
            conditionals = Conditionals(groups, positions, 1.0, target.run)
            fit, values = self._fit_laplace(conditionals, whitener), conditionals.values
            log_density = conditionals(values) - self._estimate(conditionals, whitener, rng)[0]
            posterior.append((fit.whiten(values), log_density + _compute_log_jacobians(fit)))
        return posterior

    def _covers(self, posterior: list[tuple[Array, Array]]) -> bool:
        """Return whether few posterior draws have a group in a tail or mode that the points miss.

        The variance of the estimates does not show such mass, and log Z lacks its sum over groups.
        """
        log_cap = np.log(_MAX_WEIGHT * self.point_count)
        missed_counts = sum(
            (log_density - self._compute_log_proposal(z).sum(axis=1) > log_cap).sum(axis=1)
            for z, log_density in posterior
        )
        return bool(np.mean(missed_counts) <= _MAX_MISSED_MASS)

    def complete(
        self, target: Target, shared: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return positions that extend `shared`, and the log of their estimated marginal density.

        Weighted by that estimate, each position is a draw of the groups given the shared
        parameters.
        """
        space = target.slp.space
        if len(chunks := split_rows(len(shared), self.point_count * space.dimension)) > 1:
            parts = [self.complete(target, shared[chunk], rng) for chunk in chunks]
            positions, log_densities = map(np.concatenate, zip(*parts, strict=True))
            return positions, log_densities
        position, log_density = np.zeros((len(shared), space.dimension)), np.zeros(len(shared))
        position[:, partition(target.slp, target.block, default_only=True).shared] = shared
        for groups, whitener in zip(_get_classes(target), self.whiteners, strict=True):
            conditionals = Conditionals(groups, position, 1.0, target.run)
            integrals, values, log_p = self._estimate(conditionals, whitener, rng)
            position = conditionals.scatter(values)
            log_density += (integrals - log_p).sum(axis=1)
        log_density += target.log_density(target.evaluate(position))
        return position, mask_invalid(log_density)

    def _estimate(
        self, conditionals: Conditionals, whitener: Whitener, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Return each group's log integral, one point resampled by weight, and its log density."""
        fit = self._fit_laplace(conditionals, whitener)
        z = self._sample_points(conditionals.values.shape, rng)
        values = fit.unwhiten(z)
        log_p = conditionals(values)
        log_weights = log_p - self._compute_log_proposal(z).sum(axis=2)
        log_max = log_weights.max(axis=0)
        cdf = np.exp(log_weights - log_max).cumsum(axis=0)
        chosen = (cdf < cdf[-1] * rng.random(log_max.shape)).sum(axis=0, keepdims=True)
        return (
            log_max + np.log(cdf[-1] / self.point_count) + _compute_log_jacobians(fit),
            np.take_along_axis(values, chosen[:, :, None], axis=0)[0],
            np.take_along_axis(log_p, chosen, axis=0)[0],
        )

    def _sample_points(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Return a randomly shifted Korobov lattice per particle and group, on a leading axis."""
        if self.point_count == 1:
            return rng.standard_normal((1, *shape))
        base = round(0.382 * self.point_count)
        steps = [pow(base, axis, self.point_count) for axis in range(shape[1])]
        lattice = np.outer(np.arange(self.point_count), steps) % self.point_count / self.point_count
        u = lattice[:, None, :, None] + rng.random(shape)
        u -= u >= 1
        if self.is_robust:
            return (2 * u - 1) / np.sqrt(2 * u * (1 - u))
        return _LOGISTIC_SCALE * np.log(u / (1 - u))

    def _compute_log_proposal(self, z: Array) -> Array:
        """Return the log density of each coordinate: normal, Student's t(2), or logistic."""
        if self.point_count == 1:
            return -(z**2 + np.log(2 * np.pi)) / 2
        if self.is_robust:
            return -1.5 * np.log(2 + z**2)
        return -np.log(2 * _LOGISTIC_SCALE * (1 + np.cosh(z / _LOGISTIC_SCALE)))

    def _fit_laplace(self, conditionals: Conditionals, whitener: Whitener) -> LaplaceFit:
        return (whitener.iterate_laplace if self.is_robust else whitener.fit_laplace)(conditionals)


def _compute_log_jacobians(fit: LaplaceFit) -> Array:
    """Return log |dx / dz| for each particle and group."""
    return np.log(fit.scale * np.diagonal(fit.whitener.cholesky).T).sum(axis=1)


def _get_classes(target: Target) -> tuple[Groups, ...]:
    return partition(target.slp, target.block, default_only=True).classes
