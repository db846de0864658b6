"""Likelihood-weighting estimate of the evidence outside the opened SLPs."""

from __future__ import annotations

import math

import numpy as np

from upix.analysis import run_forward
from upix.api import Registry, Standings, log_sum

_MIN_RUNS, _MAX_RUNS, _MAX_PATHS = 2**10, 2**17, 256
# The maximum contribution of one run, as a fraction of the tolerance.
_MAX_RUN_FRACTION = 1 / 8


def estimate_unopened(
    registry: Registry, standings: Standings, tolerance: float, rng: np.random.Generator
) -> tuple[float, float] | None:
    """Return the log of the unopened evidence and of its standard error.

    Returns None if the likelihood bound is too high: both estimates would then be biased low.
    """
    runs, log_total = _MIN_RUNS, standings.log_evidence
    while runs <= _MAX_RUNS and (sample := _sample_unopened(registry, standings, runs, rng)):
        log_likelihoods, bound = sample
        required = math.exp(min(bound - log_total, 50.0)) / (_MAX_RUN_FRACTION * tolerance)
        if required <= runs:
            # Account for unsampled paths with one more run at the likelihood bound.
            log_terms = np.append(log_likelihoods, bound) - math.log(runs)
            return float(log_sum(log_terms)), float(log_sum(2 * log_terms)) / 2
        runs = math.ceil(required)
    return None


def _sample_unopened(
    registry: Registry, standings: Standings, runs: int, rng: np.random.Generator
) -> tuple[np.ndarray, float] | None:
    """Return the log likelihoods of runs in unopened SLPs, and a bound over all SLPs visited."""
    parts, bound = [np.empty(0)], -math.inf
    for slp, batch in run_forward(registry, runs, lambda _: None, rng):
        pinned = [site.log_prob for site in slp.sites if site.role == "pinned"]
        is_constant = all(term.is_constant for term in pinned)
        if slp.ending == "truncated" or slp.failure or not is_constant or len(parts) > _MAX_PATHS:
            return None
        # Pinned sites were sampled, so their probability is not part of the weight.
        log_pinned = sum(float(term.value.sum()) for term in pinned)
        bound = max(bound, slp.densities.saturated_log_likelihood)
        if slp.path not in standings:
            (log_values,) = slp.densities.likelihood(*(batch.values[s.name] for s in slp.latents))
            parts.append(np.broadcast_to(log_values - log_pinned, len(batch.runs)))
    log_likelihoods = np.concatenate(parts)
    return None if np.isnan(log_likelihoods).any() else (log_likelihoods, bound)
