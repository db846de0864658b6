"""A proposal that follows a funnel along its whole length, however little of it chains have seen.

Given its scale, a hierarchy is often near normal. So the scale is stepped through its range, and a
conditional Laplace fit at each step gives a component of a mixture and that component's weight, as
in INLA (Rue, Martino and Chopin 2009).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from upix.api import Meter, Particles, Target
from upix_estimators import MixtureProposal, draw_prior_positions
from upix_importance.adaptive.method import Candidate
from upix_importance.properties import is_differentiable
from upix_kernels import diagnose_gradient
from upix_numerics import (
    LOW_DIMENSION,
    NEGLIGIBLE_LOG_RATIO,
    LaplaceStep,
    Preconditioner,
    StudentMixture,
    fit_from_gradients,
    triangularize,
)

#: In fewer dimensions any mixture follows a funnel, and in more the covariances are too expensive.
FUNNEL_DIMENSIONS = range(4, 257)
# In standard deviations: a larger skew is past the first order.
_MAX_SKEW = 3.0


class _ConditionalFit(NamedTuple):
    """With the scale held, the other coordinates are about `center + z @ factor`."""

    center: np.ndarray
    #: One row fewer than there are coordinates, and zero in the scale's column.
    factor: np.ndarray
    log_mass: float
    #: The mean of z, to first order in the density's third derivatives.
    skew: np.ndarray


def fit_funnel(target: Target, draws: Particles) -> StudentMixture | None:
    """Return the mixture, if posterior `draws` show a funnel and the mixture covers them."""
    axes = _rank_scale_axes(target, draws, target.log_density(draws)[:, None], min_correlation=0.25)
    if not axes:
        return None
    axis, scales = axes[0], Preconditioner.fit(draws.position).sd
    median = draws.position[np.argsort(draws.position[:, axis])[len(draws.position) // 2]]
    first = _fit_conditional(target, median, np.delete(np.diag(0.1 * scales), axis, axis=0))
    if not first or not (funnel := _create_mixture(target, first, axis, scales[axis] / 2)):
        return None
    log_weights = target.log_density(draws) - funnel.log_density(draws.position)
    # A wide spread shows other modes, or conditionals that are far from normal.
    return funnel if np.ptp(np.quantile(log_weights, [0.25, 0.9])) < 4 else None


def build_funnel_proposals(
    target: Target, meter: Meter, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Yield a proposal for each of up to three scalars that can serve as a funnel's scale.

    In few dimensions there are none: annealing is quick there, and `fit_funnel` follows it.
    """
    slp = target.slp
    if slp.space.dimension <= LOW_DIMENSION:
        return
    draws = target.evaluate(draw_prior_positions(slp, 512, rng))
    log_densities = np.column_stack([draws.log_prior, draws.log_likelihood])
    for axis in _rank_scale_axes(target, draws, log_densities, min_correlation=0.0)[:3]:
        if funnel := meter.run_once(lambda: _fit_from_prior(target, draws, axis), rng):  # noqa: B023
            preconditioner = Preconditioner.fit(funnel.sample(4096, rng))
            yield Candidate(MixtureProposal(funnel), slp.space.dimension, preconditioner)


def _fit_from_prior(target: Target, draws: Particles, axis: int) -> StudentMixture | None:
    """Return the mixture, if Newton's method from eight prior draws finds one conditional mode."""
    scales, order = Preconditioner.fit(draws.position).sd, np.argsort(draws.position[:, axis])
    factor = np.delete(np.diag(0.01 * np.minimum(scales, 1.0)), axis, axis=0)
    starts = draws.position[order[np.linspace(10, len(order) - 10, 8, dtype=int)]]
    fits = [fit for start in starts if (fit := _fit_conditional(target, start, factor))]
    if 2 * len(fits) < len(starts):
        return None
    best = max(fits, key=lambda fit: fit.log_mass)
    starts[:, axis], inverse = best.center[axis], np.linalg.pinv(best.factor)
    for start in starts:
        fit = _fit_conditional(target, start, best.factor)
        if not fit or np.linalg.norm((fit.center - best.center) @ inverse) > 1:
            return None
    if not (funnel := _create_mixture(target, best, axis, scales[axis] / 4)):
        return None
    if funnel.log_weights[[0, -1]].max() > funnel.log_weights.max() - NEGLIGIBLE_LOG_RATIO + 2:
        return None
    # The grid ends at a local minimum, past which another start may have found a high density.
    low, high = funnel.means[[0, -1], axis]
    min_log_mass = best.log_mass - NEGLIGIBLE_LOG_RATIO / 2
    others = (x for x in fits if x is not best and x.log_mass > min_log_mass)
    return funnel if all(low <= x.center[axis] <= high for x in others) else None


def _rank_scale_axes(
    target: Target, draws: Particles, log_densities: np.ndarray, min_correlation: float
) -> list[int]:
    """Return the scalar coordinates by their rank correlation with a column of `log_densities`.

    Under a normal posterior that correlation is zero.
    """
    slp, space = target.slp, target.slp.space
    scalars = [span.start for span in space.slices.values() if span.stop == span.start + 1]
    if not scalars or space.dimension not in FUNNEL_DIMENSIONS:
        return []
    columns = np.column_stack([log_densities, draws.position[:, scalars]])
    count = log_densities.shape[1]
    ranks = columns.argsort(axis=0).argsort(axis=0)
    correlations = abs(np.asarray(np.corrcoef(ranks.T))[:count, count:]).max(axis=0)
    if correlations.max() < min_correlation or not is_differentiable(slp):
        return []
    if diagnose_gradient(target, draws.position[:64]):
        return []
    return [scalars[index] for index in np.argsort(-correlations)]


def _create_mixture(
    target: Target, first: _ConditionalFit, axis: int, max_step: float
) -> StudentMixture | None:
    below, above = (list(_extend_grid(target, first, axis, sign * max_step)) for sign in (-1, 1))
    if not below or not above:
        return None
    fits = [_shift_to_mean(target, fit) for fit in (*reversed(below), first, *above)]
    centers = np.array([fit.center for fit in fits])
    steps = np.gradient(centers, axis=0)
    log_weights = np.log(steps[:, axis]) + [fit.log_mass for fit in fits]
    kept = np.flatnonzero(log_weights > log_weights.max() - 2 * NEGLIGIBLE_LOG_RATIO)
    factors = np.array([triangularize(np.vstack([fits[i].factor, steps[i] / 2])) for i in kept])
    degrees_of_freedom = np.full(len(kept), 8.0 + 2 * len(first.center))
    mixture = StudentMixture.from_normals(log_weights[kept], centers[kept], factors)
    return replace(mixture, degrees_of_freedom=degrees_of_freedom)


def _extend_grid(
    target: Target, fit: _ConditionalFit, axis: int, max_step: float
) -> Iterator[_ConditionalFit]:
    """Yield up to 160 fits to one side, so near each other that neighbours overlap."""
    max_log_mass, step = fit.log_mass, np.eye(len(fit.center))[axis] * max_step / 8
    for _ in range(160):
        if not (following := _fit_conditional(target, fit.center + step, fit.factor)):
            return
        yield following
        max_log_mass = max(max_log_mass, following.log_mass)
        if following.log_mass < max_log_mass - NEGLIGIBLE_LOG_RATIO:
            return
        # How far the new fit is from the extrapolated one, in its standard deviations.
        inverse = np.linalg.pinv(following.factor)
        log_ratios = np.log(np.linalg.svd(fit.factor @ inverse, compute_uv=False))
        offset = np.linalg.norm((following.center - fit.center - step) @ inverse)
        rise = (following.log_mass - fit.log_mass) / 1.5
        distance = np.sqrt(2 * log_ratios @ log_ratios + offset / 2 + rise**2)
        growth = min(np.clip(1.2 / distance, 0.5, 2.0), max_step / step[axis])
        step, fit = growth * (following.center - fit.center), following


def _fit_conditional(
    target: Target, center: np.ndarray, factor: np.ndarray
) -> _ConditionalFit | None:
    """Run Newton's method with a line search, along the rows of `factor`."""
    for _ in range(12):
        if not (local := _differentiate(target, center, factor)):
            return None
        log_density, newton, skew = local
        factor, gain = newton.factor, newton.step @ newton.step / 2
        trials = target.evaluate(center + 0.25 ** np.arange(8)[:, None] * (newton.step @ factor))
        center = trials.position[target.log_density(trials).argmax()]
        if gain < 0.1 and np.abs(newton.curvatures - 1).max() < 0.9:
            log_volume = np.log(np.linalg.svd(factor, compute_uv=False)).sum()
            gain += min(skew @ skew, _MAX_SKEW**2) / 2
            return _ConditionalFit(center, factor, log_density + gain + log_volume, skew)
    return None


def _differentiate(
    target: Target, center: np.ndarray, factor: np.ndarray
) -> tuple[float, LaplaceStep, np.ndarray] | None:
    """Return the log density, Newton step and skew, from gradients half a row to each side."""
    identity = np.eye(len(factor))
    offsets = np.vstack([0 * identity[:1], identity / 2, -identity / 2])
    particles, gradients = target.gradient(center + offsets @ factor)
    log_density = target.log_density(particles)[0]
    if not np.isfinite(log_density + gradients.sum()):
        return None
    # Far from the mode the curvature may have either sign, or be next to none.
    newton = fit_from_gradients(offsets, gradients, factor, min_curvature=1e-4)
    skew = 2 * newton.factor @ (gradients - gradients[0]).sum(0)
    return log_density, newton._replace(step=newton.factor @ gradients[0]), skew


def _shift_to_mean(target: Target, fit: _ConditionalFit) -> _ConditionalFit:
    """A second scale, such as the noise's, has its mode well below its mean."""
    if (length := np.linalg.norm(fit.skew)) < 0.3:
        return fit
    center = fit.center + fit.skew * min(1.0, _MAX_SKEW / length) @ fit.factor
    local = _differentiate(target, center, fit.factor)
    return fit._replace(center=center, factor=local[1].factor) if local else fit
