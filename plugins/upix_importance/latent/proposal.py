"""A proposal: shared coordinates from a mixture, and local ones from their conditional fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import linalg

from upix.api import SLP, Meter, Target, Unsuitable, Values
from upix_estimators import POSITION
from upix_importance.adaptive.laplace import list_marginal_axes
from upix_importance.budget import COST_PER_COORDINATE
from upix_importance.latent.conditional import Fits
from upix_importance.latent.marginal import MarginalMode
from upix_numerics import (
    StudentMixture,
    create_defensive_mixture,
    mask_invalid,
    split_rows,
    triangularize,
)

# An interpolated fit that changes a log weight by more than this is unusable.
_MAX_INTERPOLATION_ERROR = 2.0
# A tail is followed in geometric steps. A normal one ends at this many standard deviations.
_GROWTH, _MAX_TAIL_STEPS, _NORMAL_RANGE = 1.5, 12, 4.0
# The draws from the bulk at which interpolated fits are compared with exact ones.
_BULK_COUNT = 16

type _Correction = Literal["none", "step", "fit"]


@dataclass(frozen=True)
class ConditionalProposal:
    """Maps shared values and standard normal noise to a position."""

    mode: MarginalMode
    #: Of the shared coordinates, if there are any.
    mixture: StudentMixture | None
    #: Added to the noise, to move each fit from the conditional mode towards the mean.
    shift: np.ndarray
    #: What follows interpolation, at each shared value: nothing, a Newton step, or a whole fit.
    correction: _Correction = "none"

    @staticmethod
    def create(
        target: Target, mode: MarginalMode, tolerance: float, rng: np.random.Generator
    ) -> ConditionalProposal:
        proposal = ConditionalProposal(mode, None, np.zeros(len(mode.layout.local)))
        proposal = proposal._shift_to_mean(target, rng)
        return proposal._fit_shared(target, tolerance, rng) if mode.center.size else proposal

    def draw(
        self, slp: SLP, count: int, meter: Meter, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        target, shared = Target.of(slp, meter), self.draw_shared(count, rng)
        positions, log_weights = np.empty((count, slp.space.dimension)), np.empty(count)
        for rows in split_rows(count, 4 * self.mode.coefficients.parameters.shape[1]):
            noise = rng.standard_normal((rows.stop - rows.start, len(self.shift)))
            meter.charge(COST_PER_COORDINATE * noise.size)
            fits = self.get_fits(target, shared[rows])
            positions[rows], log_weights[rows] = self.weigh(target, shared[rows], fits, noise)
        return {POSITION: positions}, log_weights

    def get_batch_sizes(self, slp: SLP) -> tuple[int, int]:
        return 128, 128

    def draw_shared(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if not self.mixture:
            return np.empty((count, 0))
        return rng.permutation(self.mixture.sample(count, rng))

    def get_fits(self, target: Target, shared: np.ndarray) -> Fits:
        layout, fits = self.mode.layout, self.mode.interpolate(shared)
        if self.correction == "step":
            _, gradient = layout.differentiate(target, layout.join(shared, fits.mean))
            z = layout.form.whiten_gradient(fits.parameters, gradient)
            return fits._replace(mean=fits.mean + layout.form.unwhiten(fits.parameters, z))
        return layout.fit(target, shared, fits)[0] if self.correction == "fit" else fits

    def transform(
        self, shared: np.ndarray, fits: Fits, noise: np.ndarray, log_density: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and their log density, given that of `noise` unless it is normal."""
        layout = self.mode.layout
        local = fits.mean + layout.form.unwhiten(fits.parameters, noise + self.shift)
        if log_density is None:
            log_density = -(np.vecdot(noise, noise) + noise.shape[1] * np.log(2 * np.pi)) / 2
        log_density = log_density - layout.form.get_log_scales(fits.parameters).sum(axis=1)
        if self.mixture:
            log_density += self.mixture.log_density(shared)
        return layout.join(shared, local), log_density

    def weigh(
        self,
        target: Target,
        shared: np.ndarray,
        fits: Fits,
        noise: np.ndarray,
        log_density: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `transform`, with log weights for log densities."""
        positions, log_proposal = self.transform(shared, fits, noise, log_density)
        log_posterior = target.log_density(target.evaluate(positions))
        return positions, mask_invalid(log_posterior - log_proposal)

    def differentiate(
        self, target: Target, shared: np.ndarray, fits: Fits, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `weigh`, with the gradient of each log weight in `noise`."""
        layout, (positions, log_proposal) = self.mode.layout, self.transform(shared, fits, noise)
        log_density, gradient = layout.differentiate(target, positions)
        gradient = layout.form.whiten_gradient(fits.parameters, gradient) + noise
        return positions, mask_invalid(log_density - log_proposal), gradient

    def estimate_variance(self, target: Target, rng: np.random.Generator) -> float:
        """Return that of the log weights at fixed shared values, which no mixture can reduce."""
        shared, noise = self.mode.center[None], rng.standard_normal((64, len(self.shift)))
        _, log_weights = self.weigh(target, shared, self.mode.interpolate(shared), noise)
        return float(np.nan_to_num(log_weights.var(), nan=np.inf))

    def refit_mixture(
        self, positions: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> ConditionalProposal:
        """Return the proposal with its mixture fitted to these weighted draws."""
        fitted = StudentMixture.fit_independent(positions[:, self.mode.layout.shared], weights, rng)
        return replace(self, mixture=fitted.mix(self.mixture, 0.1))

    def _shift_to_mean(self, target: Target, rng: np.random.Generator) -> ConditionalProposal:
        """Step towards a mean gradient of zero, as long as the mean log weight rises."""
        shared = self.mode.center[None]
        fits, noise = self.get_fits(target, shared), rng.standard_normal((32, len(self.shift)))
        noise = np.vstack([noise, -noise])
        best, best_score, proposal, length = self, -np.inf, self, 1.0
        for _ in range(6):
            _, log_weights, gradient = proposal.differentiate(target, shared, fits, noise)
            if (score := log_weights.mean()) > best_score:
                best, best_score, step = proposal, score, gradient.mean(axis=0)
            elif best_score == -np.inf:
                raise Unsuitable("its density is zero near its mode")
            else:
                length /= 2
            if not step @ step > 0.01:
                break
            proposal = replace(best, shift=best.shift + length * step)
        return best

    def _fit_shared(
        self, target: Target, tolerance: float, rng: np.random.Generator
    ) -> ConditionalProposal:
        """Add the mixture, and the cheapest correction that fails on no material mass.

        Weights cannot show that failure, as in a funnel's neck: they are almost always tiny there.
        So exact fits are made in the bulk, and along each shared coordinate to its tail's end.
        """
        mode, fit, min_mass = self.mode, self.mode.normal, tolerance / 4
        bulk = fit.mean + fit.unwhiten(rng.standard_normal((_BULK_COUNT, len(fit.mean))))
        failures = self._compare_with_exact(target, bulk, rng)[1].mean(axis=1)
        mixture, tail_mass = create_defensive_mixture(fit), 0.0
        axes = list_marginal_axes(fit)
        for distance in 2 * _GROWTH ** np.arange(_MAX_TAIL_STEPS):
            points, width = fit.mean + distance * axes, distance * np.log(_GROWTH)
            log_marginals, is_failure = self._compare_with_exact(target, points, rng)
            relative_densities = np.exp(np.minimum(log_marginals - mode.log_marginal, 0))
            masses = relative_densities * width / np.sqrt(2 * np.pi)
            failures += is_failure @ masses
            is_material = masses > min_mass / 4
            if distance > _NORMAL_RANGE:
                tail_mass += masses.sum()
                for index in np.flatnonzero(is_material):
                    factor = triangularize(np.vstack([fit.factor, width / 2 * axes[index]]))
                    tail = StudentMixture.from_normal(points[index], factor)
                    mixture = mixture.mix(tail, masses[index] / (1 + tail_mass))
            if not len(axes := axes[is_material]):
                break
            if distance > _NORMAL_RANGE:
                axes = np.array([self._center_on_ridge(target, distance * x) for x in axes])
                axes /= distance
        correction: _Correction = (
            "none" if failures[0] < min_mass else "step" if failures[1] < min_mass else "fit"
        )
        return replace(self, mixture=mixture, correction=correction)

    def _center_on_ridge(self, target: Target, offset: np.ndarray) -> np.ndarray:
        """Return `offset` from the mode after a Newton step of the marginal across its direction.

        A straight line leaves a long tail that is curved, or whose slope the normal fit misjudges.
        """
        mode, point = self.mode, self.mode.center + offset
        across = linalg.null_space(mode.standardize(point)[None]).T @ mode.factor
        points = np.vstack([point, point + across, point - across])
        log_marginals = mode.layout.fit(target, points, mode.interpolate(points))[1]
        above, below = log_marginals[1:].reshape(2, -1)
        curvatures = np.maximum(2 * log_marginals[0] - above - below, 1.0)
        steps = np.nan_to_num((above - below) / (2 * curvatures))
        return offset + steps.clip(-_NORMAL_RANGE, _NORMAL_RANGE) @ across

    def _compare_with_exact(
        self, target: Target, shared: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log marginals, and where the corrections "none" and "step" each fail."""
        mode, cheaper = self.mode, (self, replace(self, correction="step"))
        log_marginals, errors = np.empty(len(shared)), np.empty((2, len(shared)))
        for rows in split_rows(len(shared), mode.coefficients.parameters.shape[1]):
            points = shared[rows]
            exact, log_marginals[rows] = mode.layout.fit(target, points, mode.interpolate(points))
            noise = rng.standard_normal(exact.mean.shape)
            fits = exact, *(proposal.get_fits(target, points) for proposal in cheaper)
            log_weights = np.array([self.weigh(target, points, x, noise)[1] for x in fits])
            errors[:, rows] = log_weights[0] - log_weights[1:]
        return log_marginals, ~(np.abs(errors) < _MAX_INTERPOLATION_ERROR)
