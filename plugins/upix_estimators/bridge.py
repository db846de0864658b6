"""Bridge sampling (Meng and Wong 1996), in the form of truncated importance sampling.

With weights w = p / q and a cap c, Z = E_q[min(w, c)] / E_posterior[min(1, c / w)]. Draws from
q measure what q covers, with bounded weights. Posterior draws measure the fraction that it misses.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from upix.api import SLP, Evidence, Meter, Posterior, log_sum, normalised
from upix_estimators.groups import (
    estimate_ess,
    estimate_variance_of_mean,
    pool_evidence,
    select_particles,
)
from upix_estimators.importance import fit_mixture
from upix_estimators.proposals import MixtureProposal, extend_sample
from upix_estimators.weighted import WeightedSample
from upix_numerics import StudentMixture, dequantize


@dataclass(frozen=True)
class Bridge:
    """Z from the overlap of the posterior draws with draws from a mixture fitted to them.

    It needs only some overlap, where importance sampling needs full cover. Each half of the
    groups is held out from a fit to the other. The draws must visit every mode.
    """

    def estimate(
        self, slp: SLP, posterior: Posterior, effort: float, meter: Meter, rng: np.random.Generator
    ) -> Evidence:
        halves = [select_particles(posterior, posterior.groups % 2 == side) for side in (0, 1)]
        if not all(half.weights.size for half in halves):
            return Evidence(-math.inf, math.inf, False)
        estimates = []
        for training, held_out in (halves, halves[::-1]):
            mixture = fit_mixture(slp, training, rng)
            log_weights = compute_log_weights(slp, mixture, held_out, rng)
            proposal, log_cap = MixtureProposal(mixture), get_initial_cap(log_weights)
            sample = extend_sample(slp, proposal, WeightedSample(), effort / 2, meter, rng, log_cap)
            estimates.append(compute_bridge(sample, held_out, log_weights).evidence)
        pooled, is_reliable = pool_evidence(estimates, [1, 1]), all(e.reliable for e in estimates)
        # The halves share draws, through the fits, so their errors are not quite independent.
        return replace(pooled, log_evidence_se=1.15 * pooled.log_evidence_se, reliable=is_reliable)


@dataclass(frozen=True)
class BridgeEstimate:
    """A bridge's Z, and how the posterior is divided between its two sets of draws."""

    evidence: Evidence
    log_cap: float
    #: For each held-out draw, the fraction of its weight that the proposal's draws leave to it.
    uncovered_fractions: np.ndarray
    #: From the proposal's draws and from the held-out ones: the variance of log Z, and one over
    #: the ESS of the draws taken together.
    variances: tuple[float, float]
    inverse_sizes: tuple[float, float]


def compute_log_weights(
    slp: SLP, mixture: StudentMixture, posterior: Posterior, rng: np.random.Generator
) -> np.ndarray:
    """Return the log importance weights that the particles would have as draws from `mixture`."""
    particles = posterior.particles
    points = dequantize(particles.position, slp.space.is_discrete, rng)
    return particles.log_prior + particles.log_likelihood - mixture.log_density(points)


def get_initial_cap(log_weights: np.ndarray) -> float:
    """Return a log cap under any that a bridge to draws with these weights will need."""
    return float(np.quantile(log_weights, 0.02))


def combine_draws(
    sample: WeightedSample, held_out: Posterior, bridge: BridgeEstimate | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return positions, weights and groups: the proposal's, and `held_out` for what it misses."""
    if not bridge or not sample.batches:
        return held_out.particles.position, held_out.weights, held_out.groups
    rows = np.flatnonzero(bridge.uncovered_fractions)
    positions, weights = sample.get_positions(bridge.log_cap)
    uncovered = held_out.weights[rows] * bridge.uncovered_fractions[rows]
    return (
        np.concatenate([held_out.particles.position[rows], positions]),
        np.concatenate([uncovered, weights * max(0.0, 1 - uncovered.sum())]),
        np.concatenate([held_out.groups[rows], np.arange(len(weights))]),
    )


def compute_bridge(
    sample: WeightedSample, held_out: Posterior, log_weights: np.ndarray
) -> BridgeEstimate:
    """Bridge a proposal's `sample` to posterior draws `held_out` from its fit.

    `log_weights` is what `compute_log_weights` gives for those.
    """
    stored, ess = sample.log_weights, estimate_ess(held_out)
    if not stored.size:
        evidence, fractions = Evidence(-math.inf, math.inf, False), np.ones(len(log_weights))
        return BridgeEstimate(evidence, -math.inf, fractions, (0.0, math.inf), (0.0, 1 / ess))
    # The cap lies where one kind of draw becomes denser than the other. Slow chains are all short
    # of the same tails, so an independent draw counts six times as much.
    log_density_ratio, min_cap = math.log(6 * sample.count / ess), sample.log_thinning_threshold
    next_cap = max(get_initial_cap(log_weights), sample.log_mean_weight, min_cap)
    for _ in range(30):
        log_cap, log_coverages = next_cap, np.minimum(0.0, next_cap - log_weights)
        log_coverage = float(log_sum(np.log(held_out.weights) + log_coverages))
        log_numerator = float(log_sum(np.minimum(stored, log_cap))) - math.log(sample.count)
        next_cap = max(log_numerator - log_coverage + log_density_ratio, min_cap)
        if abs(next_cap - log_cap) < 0.2:
            break

    capped, uncapped = normalised(np.minimum(stored, log_cap)), normalised(stored)
    # A store that was thinned for memory stands for the draws that it came from.
    inverse_ess = float(capped @ capped * min(1, 1 / sample.effective_size / (uncapped @ uncapped)))
    # The proposal's draws also measure the mass above the cap. What the held-out draws do not see
    # of that counts as error.
    excess_mass = float(uncapped @ -np.expm1(np.minimum(0.0, log_cap - stored)))
    inverse_ess += max(0.0, excess_mass + math.expm1(log_coverage)) ** 2
    relative = np.exp(log_coverages - log_coverage)
    # A region of about one held-out draw's weight may have been seen by neither kind of draw.
    unseen_mass = min(1 / ess, 0.015)
    held_out_variance = float(estimate_variance_of_mean(held_out, relative[:, None])[0])
    variances = max(inverse_ess - 1 / sample.count, 0.0), held_out_variance + unseen_mass**2
    group_weights = np.bincount(held_out.groups, held_out.weights * relative)
    has_enough_groups = 1 / (group_weights @ group_weights) > min(3, len(group_weights) / 2)
    coverage, fractions = math.exp(log_coverage), -np.expm1(log_coverages)
    evidence = Evidence(
        log_numerator - log_coverage,
        math.sqrt(sum(variances)),
        bool(has_enough_groups and inverse_ess < 1 / 50),
        {"covered": coverage},
    )
    inverse_sizes = coverage**2 * inverse_ess, 1 / estimate_ess(held_out, fractions)
    return BridgeEstimate(evidence, log_cap, fractions, variances, inverse_sizes)
