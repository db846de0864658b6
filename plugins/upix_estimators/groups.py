"""Errors from the spread between independent groups, such as chains or islands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from upix.api import Evidence, Particles, Posterior, compute_log_mean, log_sum, normalised
from upix_numerics import compute_ess


def average_evidences(log_evidences: np.ndarray) -> Evidence:
    """Return the mean of independent unbiased estimates; reliable unless a few dominate it."""
    count, weights = len(log_evidences), normalised(log_evidences)
    if not weights.any():
        return Evidence(-math.inf, 0.0, False)
    ess = compute_ess(weights)
    # An error from few groups is itself noisy, as in Student's t.
    error = math.sqrt(max((count / ess - 1) / (count - 1), 0.0)) * (1 + 1.5 / ess)
    return Evidence(compute_log_mean(log_evidences), error, bool(ess > count / 3))


def pool_evidence(estimates: Sequence[Evidence], efforts: Sequence[float]) -> Evidence:
    """Return their mean, weighted by effort. Weighting by errors would favour low estimates."""
    terms = np.log(np.divide(efforts, sum(efforts))) + [e.log_evidence for e in estimates]
    error = float(np.linalg.norm(normalised(terms) * [e.log_evidence_se for e in estimates]))
    return Evidence(float(log_sum(terms)), error, estimates[-1].reliable, estimates[-1].diagnostics)


def is_significantly_higher(evidence: Evidence, other: Evidence, margin: float = 0.05) -> bool:
    """Return whether log Z exceeds `other`'s by `margin` and 3.5 errors of their difference.

    An estimate that has missed a mode is too low, so then it is `other` that is in doubt.
    """
    error = math.hypot(evidence.log_evidence_se, min(other.log_evidence_se, 1.0))
    return evidence.log_evidence - other.log_evidence > margin + 3.5 * error


def count_effective_groups(posterior: Posterior) -> float:
    return float(compute_ess(np.bincount(posterior.groups, posterior.weights)))


def estimate_variance_of_mean(posterior: Posterior, columns: np.ndarray) -> np.ndarray:
    """Return the cluster-robust variance of the weighted mean of each of `columns`."""
    deviations = posterior.weights[:, None] * (columns - posterior.weights @ columns)
    order = np.argsort(posterior.groups, kind="stable")
    starts = np.flatnonzero(np.diff(posterior.groups[order], prepend=-1))
    group_sums = np.add.reduceat(deviations[order], starts)
    group_count = count_effective_groups(posterior)
    # More than unbiased: few groups leave the variance itself in doubt, as in Student's t.
    return (group_sums**2).sum(axis=0) * (group_count + 3) / max(group_count - 1, 0.05)


def estimate_ess(posterior: Posterior, fractions: np.ndarray | float = 1.0) -> float:
    """Return how many independent draws would give probabilities as exact as `posterior` does.

    With `fractions`, each particle stands for only that part of its weight.
    """
    particles, weights = posterior.particles, posterior.weights
    columns = particles.position[:, :: 1 + particles.position.shape[1] // 256]
    features = np.column_stack([columns, particles.log_likelihood])
    events = features > np.median(features[:: 1 + len(features) // 2048], axis=0)
    probabilities = weights @ events
    residuals = (events - probabilities) * np.reshape(fractions, (-1, 1))
    inverses = estimate_variance_of_mean(posterior, residuals)
    inverses /= np.maximum(probabilities * (1 - probabilities), 0.05)
    # The largest of many noisy variances overstates the largest true one.
    inflation = 1 + 2 * math.sqrt(math.log(len(inverses)) / count_effective_groups(posterior))
    independent = np.sum((weights * fractions) ** 2)
    return float(1 / max(inverses.mean(), inverses.max() / inflation, independent, 1e-300))


def equalize_group_weights(posterior: Posterior) -> Posterior:
    """Weight the groups equally, if each has an ESS of 40 and so all have met the same modes."""
    totals = np.bincount(posterior.groups, posterior.weights)
    count = np.count_nonzero(totals)
    weights = posterior.weights / np.maximum(totals, 1e-300)[posterior.groups] / count
    equalized = replace(posterior, weights=weights)
    return equalized if count > 3 and estimate_ess(equalized) > 40 * count else posterior


def select_particles(
    posterior: Posterior, mask: np.ndarray | bool = True, max_count: float = math.inf
) -> Posterior:
    """Return the particles in `mask` that have weight, thinned evenly to at most `max_count`."""
    rows = np.flatnonzero(mask & (posterior.weights > 0))
    # An odd stride, so as not to keep hitting the same chains or slots.
    rows = rows[:: math.ceil(len(rows) / max_count) | 1]
    weights, groups = posterior.weights[rows], posterior.groups[rows]
    groups = np.unique(groups, return_inverse=True)[1]
    return Posterior(posterior.particles.take(rows), weights / weights.sum(), groups)


def flatten_chains(trace: Particles, groups: np.ndarray | None = None) -> Posterior:
    """Return the draws of `trace[chain, draw]`. `groups` has each chain's, by default its own."""
    (chain_count, draw_count), size = trace.log_prior.shape, trace.log_prior.size
    particles = Particles(*(x.reshape(size, *x.shape[2:]) for x in trace))
    groups = np.arange(chain_count) if groups is None else groups
    return Posterior(particles, np.full(size, 1 / size), groups.repeat(draw_count))


def merge_samples(posteriors: Sequence[Posterior], efforts: Sequence[float]) -> Posterior:
    """Return independent posteriors as one, each weighted by its effort."""
    offsets = np.cumsum([0, *(part.groups.max() + 1 for part in posteriors[:-1])])
    weights = np.concatenate([p.weights * e for p, e in zip(posteriors, efforts, strict=True)])
    groups = np.concatenate([p.groups + n for p, n in zip(posteriors, offsets, strict=True)])
    particles = Particles.concatenate([part.particles for part in posteriors])
    return Posterior(particles, weights / weights.sum(), groups)
