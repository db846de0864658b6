"""A normal fit to a smooth posterior, if optimization from all over the prior finds one mode."""

from __future__ import annotations

import numpy as np

from upix.api import SLP, Meter, Target
from upix_blocks import structured
from upix_estimators import draw_prior_positions
from upix_importance.budget import scale_count
from upix_importance.properties import is_differentiable, is_log_concave
from upix_kernels import diagnose_gradient
from upix_numerics import (
    MAX_DENSE_DIMENSION,
    Preconditioner,
    create_defensive_mixture,
    fit_from_gradients,
    maximize_by_lbfgs,
)

# In fewer dimensions annealing is as quick.
_MIN_DIMENSION = 8


def is_laplace_applicable(slp: SLP, allows_few_dimensions: bool = False) -> bool:
    """Return whether `fit_unimodal` applies. A hierarchy's mode is far from its typical set."""
    min_dimension = 1 if allows_few_dimensions else _MIN_DIMENSION
    is_in_range = min_dimension <= slp.space.dimension <= MAX_DENSE_DIMENSION
    return is_in_range and is_differentiable(slp) and not structured(None, slp)


def fit_unimodal(target: Target, meter: Meter, rng: np.random.Generator) -> Preconditioner | None:
    """Return a normal fit, if L-BFGS from up to 64 prior draws ends at one mode."""
    return meter.run_once(lambda: _fit_unimodal(target, rng), rng)


def _fit_unimodal(target: Target, rng: np.random.Generator) -> Preconditioner | None:
    slp, is_concave = target.slp, is_log_concave(target.slp)
    count = scale_count(slp, 64, 4 if is_concave else 8)
    draws = target.evaluate(draw_prior_positions(slp, 8 * count, rng))
    if not np.isfinite(draws.log_prior + draws.log_likelihood).mean() > 0.75:
        return None
    # Most starts are among the likeliest draws. A vague prior's worst are too far out to return.
    ranks = np.arange(count) + np.geomspace(1, 0.6 * len(draws.position), count).astype(int) - 1
    starts = draws.position[np.argsort(-draws.log_likelihood)[ranks]]
    if diagnose_gradient(target, starts[::16]):
        return None
    scales = np.minimum(Preconditioner.fit(draws.position).sd, 1e3) / 1e3
    fit, _ = _find_new_mode(target, starts[::16], Preconditioner(starts[0], scales), None, rng)
    # A few starts go first, since where there are many modes they will find one.
    batches = () if is_concave else (starts[1::16], starts)
    if not fit or any(_find_new_mode(target, x, fit, fit, rng)[1] for x in batches):
        return None
    # The normal that matches the mean gradient and curvature over its own draws, not the mode's.
    for _ in range(8):
        if not (refined := _refit(target, fit, rng)):
            return None
        shift, fit = fit.whiten(refined.mean), refined
        if shift @ shift < 0.05:
            break
    return fit if is_concave or not _has_wide_component(target, fit, rng) else None


def _has_wide_component(target: Target, fit: Preconditioner, rng: np.random.Generator) -> bool:
    """Return whether a much wider component shares the mode, as a slab does with a spike.

    Neither optimization nor chains leave the spike. So the density is probed far out along the
    coordinate and principal axes. Where it falls slowest, a Laplace fit is made, whose draws
    estimate the posterior mass with weights of over 100 Z under the proposal from `fit`.
    """
    _, scales, rotation = np.linalg.svd(fit.factor)
    conditional_sd = 1 / np.linalg.norm(np.linalg.inv(fit.factor), axis=1)
    axes = np.vstack([np.diag(conditional_sd), scales[:, None] * rotation])
    axes, proposal = np.vstack([axes, -axes]), create_defensive_mixture(fit)

    def compute_log_density(points: np.ndarray) -> np.ndarray:
        return np.fmax(target.log_density(target.evaluate(points)), -np.inf)

    log_density_at_mode = compute_log_density(fit.mean[None])[0]
    log_evidence = log_density_at_mode + np.log(np.sqrt(2 * np.pi) * scales).sum()
    for radius in (8, 32, 128):
        log_density = compute_log_density(probes := fit.mean + radius * axes)
        # A normal falls by radius² / 2.
        if log_density_at_mode - log_density.max() > radius**2 / 4:
            continue
        narrow = fit._replace(mean=probes[log_density.argmax()], sd=fit.sd / 1e3)
        if wide := _refit(target, narrow, rng, allows_saddle=True):
            points = (mixture := create_defensive_mixture(wide)).sample(256, rng)
            log_posterior = compute_log_density(points) - log_evidence
            is_uncovered = log_posterior - proposal.log_density(points) > np.log(100)
            log_weights = log_posterior - mixture.log_density(points)
            if np.exp(log_weights[is_uncovered]).sum() / len(points) > 1e-3:
                return True
    return False


def _find_new_mode(
    target: Target,
    points: np.ndarray,
    fit: Preconditioner,
    known: Preconditioner | None,
    rng: np.random.Generator,
) -> tuple[Preconditioner | None, int]:
    """Return the Laplace fit at the first mode reached besides `known`, and the points left.

    `fit` gives the coordinates to begin in. A point within one standard deviation of `known` has
    reached that mode, and is dropped.
    """

    def convert(z: np.ndarray) -> np.ndarray:
        return fit.mean + fit.unwhiten(z)

    def evaluate(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        particles, gradient = target.gradient(convert(z))
        return target.log_density(particles), fit.whiten_gradient(gradient)

    def is_known(z: np.ndarray) -> np.ndarray:
        if not known:
            return np.zeros(len(z), bool)
        return np.linalg.norm(known.whiten(convert(z)), axis=1) < 1

    for _ in range(48):
        ends = maximize_by_lbfgs(evaluate, fit.whiten(points), is_known)
        z, log_density, has_stopped = (field[~is_known(ends[0])] for field in ends)
        if not len(points := convert(z)):
            break
        # In the coordinates of the best point's curvature, a narrow valley is soon crossed.
        best = log_density.argmax()
        narrow = fit._replace(mean=points[best], sd=fit.sd / 1e3)
        if not (refitted := _refit(target, narrow, rng, allows_saddle=True)):
            break
        fit = refitted
        if has_stopped[best] and np.linalg.norm(fit.whiten(points[best])) < 0.1:
            return fit, len(points)
    return None, len(points)


def _refit(
    target: Target, fit: Preconditioner, rng: np.random.Generator, allows_saddle: bool = False
) -> Preconditioner | None:
    """Take a Newton step, with the gradient regressed on antithetic draws from `fit`."""
    noise = rng.standard_normal((scale_count(target.slp, 64, 4) + 2 * len(fit.mean), len(fit.mean)))
    noise = np.concatenate([noise, -noise])
    particles, gradients = target.gradient(fit.mean + fit.unwhiten(noise))
    if not np.isfinite(gradients.sum() + target.log_density(particles).sum()):
        return None
    newton = fit_from_gradients(noise, gradients, fit.factor)
    curvatures = np.abs(newton.curvatures) if allows_saddle else newton.curvatures
    if not curvatures.min() > 1e-14 * curvatures.max() > 0:
        return None
    return Preconditioner.from_factor(fit.mean + newton.step @ newton.factor, newton.factor)
