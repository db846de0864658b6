"""The steps that all standard methods have in common."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from upix.api import (
    SLP,
    Draws,
    Estimate,
    Evidence,
    Posterior,
    Values,
    draw_prior,
    resample_systematic,
    validate_slp,
)

IMPOSSIBLE = Estimate(-math.inf, 0.0, math.inf, 1.0)


def get_trivial_estimate(slp: SLP) -> Estimate | None:
    """Return the exact answer if `slp` has a constant weight of zero, or nothing to infer."""
    if any(guard.condition.is_constant for guard in slp.guards):
        return IMPOSSIBLE
    if not slp.space.dimension:
        validate_slp(slp, _get_only_point(slp))
    if slp.densities.log_likelihood_bound == -math.inf:
        return IMPOSSIBLE
    if slp.space.dimension:
        return None
    log_evidence = slp.densities.log_likelihood_bound
    if slp.latents:
        log_evidence = float(slp.densities.likelihood(*_get_only_point(slp).values())[0][0])
    return Estimate(log_evidence, 0.0, math.inf, 1.0, diagnostics={"method": "exact"})


def get_trivial_draws(slp: SLP) -> Draws:
    return Draws(_get_only_point(slp), np.ones(1))


def _get_only_point(slp: SLP) -> Values:
    """Return the values of an SLP without coordinates: empty arrays, or simplices of one entry."""
    return slp.space.constrain(np.empty((1, 0))) if slp.latents else {}


def prefer_estimate(estimated: Evidence, own: Evidence) -> Evidence:
    """Return an estimator's Z, unless it is zero where a method's `own` draws have weight."""
    return estimated if estimated.log_evidence > -math.inf else replace(own, reliable=False)


def create_estimate(
    evidence: Evidence, effective_size: float, effort: float, method: str
) -> Estimate:
    """Return an estimate that is provisional, with a wide bound, unless `evidence` is reliable."""
    value, error = evidence.log_evidence, evidence.log_evidence_se
    # A rough estimate of Z is biased low, and by far when a few draws carry all the weight.
    bound = None if evidence.reliable else value + 0.2 + 3 * error + 8 * min(error, 1.0) ** 4
    diagnostics = {"method": method, **evidence.diagnostics}
    return Estimate(value, error, effective_size, effort, bound, diagnostics)


def validate_prior(slp: SLP, rng: np.random.Generator) -> None:
    """Raise `ModelError` if `slp` is invalid at draws from its prior."""
    count = int(np.clip(2**20 // slp.space.dimension, 16, 1024))
    validate_slp(slp, draw_prior(slp.latents, count, rng))


def validate_posterior(slp: SLP, posterior: Posterior, rng: np.random.Generator) -> None:
    """Validate `slp` at posterior draws and at perturbed ones, which a move would reject."""
    count = int(np.clip(2**18 // slp.space.dimension, 16, 256))
    rows = rng.permutation(resample_systematic(posterior.weights, count, rng))
    positions, is_shifted = posterior.particles.position[rows], np.arange(count)[:, None] % 2
    shifts = positions.std(axis=0) * rng.standard_normal(positions.shape) * is_shifted
    shifts = np.where(slp.space.is_discrete, np.round(shifts), shifts)
    validate_slp(slp, slp.space.constrain(positions + shifts))
