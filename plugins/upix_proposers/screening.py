"""A cheap estimate of one SLP's log Z, from a normal fit with a diagonal covariance.

The fit takes about ten evaluations of the density on batches of rows. It uses finite differences,
because deriving the gradient of an SLP costs more than all of those.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from upix.api import SLP, Meter, Target, compute_log_mean, draw_prior
from upix_estimators import get_trivial_estimate
from upix_exact import summed_out

_DRAW_COUNT = 32
# The first steps all but ignore the prior, where a hierarchy has a spurious mode at scale zero.
_PRIOR_WEIGHTS = (0.01,) * 3 + (1.0,) * 12
# The line search tries these multiples of the Newton step, each with these of the previous step.
_STEP_LENGTHS, _MOMENTA = np.geomspace(4, 1 / 64, 9), np.array([0.0, 0.5, 1.0])


def estimate_screening_cost(slp: SLP) -> float:
    """Return the most that the evaluations of `screen_slp` cost, in nominal nanoseconds."""
    if not slp.latents:
        return 0.0
    return len(_PRIOR_WEIGHTS) * slp.densities.joint.cost(2 * slp.space.dimension + 1, False)


def screen_slp(slp: SLP, log_threshold: float, meter: Meter, rng: np.random.Generator) -> float:
    """Return an estimate of log Z, which is rough if it is below `log_threshold`.

    Above it, it is an importance sampling estimate, which is too high by x nats with a probability
    under exp(-x). It is too low where the posterior has strong correlations or several modes.
    """
    if trivial := get_trivial_estimate(slp):
        return trivial.log_evidence or 0.0
    slp = summed_out(slp)
    target, is_free = Target.of(slp, meter), ~slp.space.is_discrete
    draws = slp.space.unconstrain(draw_prior(slp.latents, _DRAW_COUNT, rng))
    low, median, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0, method="nearest")
    starts = target.evaluate(np.vstack([median, draws]))
    scores = np.where(starts.log_prior > -np.inf, starts.log_likelihood, -np.inf)
    start = starts.position[scores.argmax()]
    if scores.max() == -np.inf or not is_free.any():
        return float(target.log_density(starts).max())

    def evaluate(points: np.ndarray, prior_weight: float = 1.0) -> np.ndarray:
        # Discrete coordinates stay at the start, which can only lower the estimate.
        positions = np.tile(start, (len(points), 1))
        positions[:, is_free] = points
        particles = target.evaluate(positions)
        return prior_weight * particles.log_prior + particles.log_likelihood

    prior_sd = np.maximum((high - low)[is_free] / 2, np.finfo(float).tiny)
    mode, sd, log_evidence = _fit_normal(evaluate, start[is_free], prior_sd, log_threshold)
    if not log_evidence > log_threshold:
        return log_evidence
    noise = rng.standard_normal((_DRAW_COUNT, len(mode)))
    log_weights = (
        evaluate(mode + sd * noise) + np.vecdot(noise, noise) / 2 + _compute_log_volume(sd)
    )
    return compute_log_mean(log_weights)


def _fit_normal(
    evaluate: Callable[[np.ndarray, float], np.ndarray],
    point: np.ndarray,
    prior_sd: np.ndarray,
    log_threshold: float,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mode, the conditional standard deviations, and Laplace's estimate of log Z.

    Each step is a Newton step with a diagonal Hessian. They end once ten more like the last could
    not reach `log_threshold`.
    """
    sd, previous_step, log_evidence = prior_sd / 16, np.zeros(len(point)), -math.inf
    for prior_weight in _PRIOR_WEIGHTS:
        spacing = np.minimum(sd, prior_sd / 4)
        values = evaluate(
            point + np.vstack([0 * point, *np.diag(spacing), *-np.diag(spacing)]), prior_weight
        )
        above, below = np.split(values[1:] - values[0], 2)
        slope, curvature = (above - below) / (2 * spacing), -(above + below) / spacing**2
        is_finite, is_concave = np.isfinite(curvature), curvature > 0
        sd = np.minimum(np.where(is_concave, curvature**-0.5, 4 * spacing), prior_sd)
        sd = np.where(is_finite, np.maximum(sd, spacing / 16), spacing / 4)
        step = np.where(is_concave, slope / curvature, np.sign(slope) * sd)
        step = np.where(is_finite, step.clip(-2 * prior_sd, 2 * prior_sd), 0.0)
        steps = _STEP_LENGTHS[:, None, None] * step + _MOMENTA[:, None] * previous_step
        steps = np.vstack([0 * step, *steps])
        trials = evaluate(point + steps, prior_weight)
        previous_step, gain = steps[trials.argmax()], trials.max() - values[0]
        point, log_evidence = point + previous_step, float(trials.max()) + _compute_log_volume(sd)
        if prior_weight == 1 and 10 * gain < max(1.0, log_threshold - log_evidence):
            break
    return point, sd, log_evidence


def _compute_log_volume(sd: np.ndarray) -> float:
    return float(np.log(math.sqrt(2 * math.pi) * sd).sum())
