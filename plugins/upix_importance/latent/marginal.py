"""The mode of the shared coordinates' marginal density in Laplace's approximation, as in INLA.

See Rue, Martino and Chopin (2009). One finite-difference stencil gives both the Newton step and a
quadratic interpolant of the conditional fits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from upix.api import Meter, Target, Unsuitable
from upix_estimators import draw_prior_positions
from upix_importance.budget import MAX_NEWTON_STEPS
from upix_importance.latent.conditional import Fits, Layout
from upix_importance.latent.conflict import has_prior_conflict, iterate_fitted_starts
from upix_importance.properties import is_log_concave
from upix_kernels import diagnose_gradient
from upix_numerics import (
    NEGLIGIBLE_LOG_RATIO,
    LaplaceStep,
    LowRankForm,
    Preconditioner,
    compute_monomials,
    create_stencil,
    estimate_location_and_scale,
    fit_from_stencil,
)

# In standard deviations: the interpolant's terms of each degree are constant beyond these.
_QUADRATIC_RANGE, _LINEAR_RANGE = 5.0, 15.0
# The distance at which the basis of a low-rank form is checked.
_CHECKED_SDS = 3.0

#: Rows of shared values → the conditional fit at each, and its log marginal density.
type Fitter = Callable[[np.ndarray], tuple[Fits, np.ndarray]]


@dataclass(frozen=True)
class MarginalMode:
    """The shared coordinates are about `center + u @ factor`, for a standard normal u."""

    layout: Layout
    center: np.ndarray
    factor: np.ndarray
    log_marginal: float
    #: Of the conditional fits, as polynomials in u.
    coefficients: Fits

    @staticmethod
    def expand(
        layout: Layout, center: np.ndarray, factor: np.ndarray, fit: Fitter
    ) -> tuple[MarginalMode, LaplaceStep] | None:
        """Return the interpolant around `center` and the Newton step, unless a fit fails."""
        stencil = create_stencil(len(center))
        fits, values = fit(center + stencil @ factor)
        if not (newton := fit_from_stencil(values, factor)):
            return None
        solver = np.linalg.inv(compute_monomials(stencil))
        coefficients = Fits(*(solver @ x for x in fits))
        return MarginalMode(layout, center, factor, values[0], coefficients), newton

    @property
    def normal(self) -> Preconditioner:
        return Preconditioner.from_factor(self.center, self.factor)

    def standardize(self, shared: np.ndarray) -> np.ndarray:
        return (shared - self.center) @ np.linalg.inv(self.factor)

    def interpolate(self, shared: np.ndarray) -> Fits:
        """Return approximate conditional fits; with no shared coordinates, one for all rows."""
        if not self.center.size:
            return self.coefficients
        u = self.standardize(shared)
        monomials = compute_monomials(np.clip(u, -_QUADRATIC_RANGE, _QUADRATIC_RANGE))
        monomials[:, 1 : 1 + u.shape[1]] = np.clip(u, -_LINEAR_RANGE, _LINEAR_RANGE)
        return Fits(*(monomials @ x for x in self.coefficients))

    @property
    def log_mass(self) -> float:
        return self.log_marginal + np.linalg.slogdet(self.factor)[1]


def find_marginal_mode(target: Target, meter: Meter, rng: np.random.Generator) -> MarginalMode:
    """Return the mode that most starts reach. There are more starts the cheaper each one is.

    Raises:
        Unsuitable: The starts disagree, or the density has no usable derivatives.
    """
    slp, layout = target.slp, Layout.of(target.slp)
    draws = draw_prior_positions(slp, 32, rng)
    scales = estimate_location_and_scale(draws)[1]
    # A vague prior's draws are too far out to return from, so each start is the best of four.
    near_origin = rng.uniform(-0.1, 0.1, draws[:3].shape)
    candidates = np.vstack([np.median(draws, axis=0), near_origin, draws])
    candidates = candidates[: len(draws)].reshape(-1, 4, slp.space.dimension)
    log_densities = target.log_density(target.evaluate(np.vstack(list(candidates)))).reshape(-1, 4)
    starts = candidates[np.arange(len(candidates)), log_densities.argmax(axis=1)]
    if reason := diagnose_gradient(target, starts):
        raise Unsuitable(reason)
    # As much as the importance draws that follow.
    budget = meter.cost + slp.densities.joint.cost(4096, False)
    min_count, modes = 1 if is_log_concave(slp) else 2, list[MarginalMode]()
    for start in starts:
        if mode := _optimize(target, layout, start, scales, modes):
            modes.append(mode)
        is_unanimous = len(modes) >= min_count and all(mode is modes[0] for mode in modes)
        if is_unanimous and (min_count == 1 or meter.cost > budget):
            break
    if len(modes) < min_count:
        raise Unsuitable("too few optimizations of its marginal density converge")
    best = max(modes, key=lambda mode: mode.log_mass)
    is_common = 2 * sum(mode is best for mode in modes) > len(modes)
    fit = best.interpolate(best.center[None])
    if has_prior_conflict(slp, layout.join(best.center, fit.mean)[0], rng):
        for start in iterate_fitted_starts(target, best.layout, best.center, fit, scales, rng):
            if mode := _optimize(target, layout, start, scales, modes):
                modes.append(mode)
        best = max(modes, key=lambda mode: mode.log_mass)
    gaps = [best.log_mass - mode.log_mass for mode in modes if mode is not best]
    if not is_common or min(gaps, default=np.inf) < NEGLIGIBLE_LOG_RATIO:
        raise Unsuitable("it has several modes")
    if isinstance(layout.form, LowRankForm):
        _check_basis(target, best)
    return best


def _check_basis(target: Target, mode: MarginalMode) -> None:
    """Raise `Unsuitable` if the Hessian's eigenvectors turn with the shared coordinates.

    A fit in the mode's basis understates the log marginal by its divergence from the exact fit. If
    that grows faster than a quarter of the squared distance, weights have infinite variance.
    """
    for point in mode.center + _CHECKED_SDS * np.vstack([mode.factor, -mode.factor]):
        fit, (log_marginal,) = mode.layout.fit(target, point[None], mode.interpolate(point[None]))
        if mode.layout.adapt(target, point[None], fit)[2] > log_marginal + _CHECKED_SDS**2 / 4:
            raise Unsuitable("the axes of its local coordinates depend on the shared ones")


def _optimize(
    target: Target, layout: Layout, start: np.ndarray, scales: np.ndarray, known: list[MarginalMode]
) -> MarginalMode | None:
    """Run Newton's method from the position `start`. Return the mode, which may be in `known`."""
    center, prior_scales = start[layout.shared], scales[layout.shared]
    size, factor = len(center), np.diag(0.01 * np.minimum(prior_scales, 1.0))
    parameters = layout.form.create_parameters(np.minimum(scales[layout.local], 1.0))
    fit = Fits(start[None, layout.local], parameters[None])
    for _ in range(MAX_NEWTON_STEPS):
        layout, fit, value = layout.adapt(target, center[None], fit)
        if value == -np.inf:
            return None
        if reached := [mode for mode in known if _is_near(target, mode, center, fit)]:
            return reached[0]
        if not size:
            return MarginalMode(layout, center, factor, value, fit)
        fitter = functools.partial(layout.fit, target, starts=fit)
        if not (expansion := MarginalMode.expand(layout, center, factor, fitter)):
            factor = factor / 4
            continue
        mode, newton = expansion
        if newton.has_converged(max_step=0.5):
            return mode
        for trial in _list_trials(center, newton.step @ newton.factor, prior_scales):
            moved, moved_value = layout.fit(target, trial[None], fit)
            if moved_value[0] > value:
                center, fit = trial, moved
                break
        else:
            # On a skewed density, the stencil's maximum is beside the mode.
            if newton.has_converged(max_step=2.0):
                return mode
        excess = np.abs(newton.factor / prior_scales).max(axis=1, keepdims=True)
        factor = newton.factor / np.maximum(excess / 2, 1.0)
    return None


def _list_trials(center: np.ndarray, step: np.ndarray, scales: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the points of a line search, within twice the prior's `scales` of `center`."""
    step = step / max(np.abs(step / scales).max() / 2, 1.0)
    return (center + step / 3**power for power in range(6))


def _is_near(target: Target, mode: MarginalMode, center: np.ndarray, fit: Fits) -> bool:
    """Return whether `center` is in the bulk of `mode`, with the same conditional mode there."""
    if np.linalg.norm(mode.standardize(center)) > 2:
        return False
    layout, expected = mode.layout, mode.interpolate(center[None])
    if layout.shared.size:
        expected, _ = layout.fit(target, center[None], expected)
    # Two distinct modes have a valley or a slope between them.
    points = expected.mean + np.array([[0.0], [0.3], [0.5], [1.0]]) * (fit.mean - expected.mean)
    return bool(np.ptp(target.log_density(target.evaluate(layout.join(center, points)))) < 0.1)
