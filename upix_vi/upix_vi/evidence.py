"""Estimates of Z from a guide's draws: the ELBO, a lower bound, and importance sampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from upix import PluginError, Result
from upix.api import SLP, Evidence, HostBackend, Meter, Posterior, compute_log_mean, normalised
from upix_estimators import POSITION, MixtureProposal, WeightedSample
from upix_numerics import StudentMixture, compute_ess, solve_ess_increment

# A later visit adapts the proposal further, with more draws.
_MAX_ADAPTATION_ROUNDS = 3


@dataclass(frozen=True)
class ELBO:
    """Estimator "elbo": weight the SLPs by their guides' ELBOs, and report the guides' draws."""

    def estimate(
        self, slp: SLP, posterior: Posterior, effort: float, meter: Meter, rng: np.random.Generator
    ) -> Evidence:
        raise PluginError('The estimator "elbo" needs a guide, so use it with method="vi".')


def elbo_weights(result: Result) -> np.ndarray:
    """Return the weights of `result.slps` by their ELBOs, whichever estimator the run used."""
    if missing := [slp.label for slp in result.slps if "elbo" not in slp.diagnostics]:
        raise ValueError(f'SLP {missing[0]!r} has no ELBO: it was not inferred by method "vi".')
    return normalised(np.array([slp.diagnostics["elbo"] for slp in result.slps]))


class ELBOEstimate(NamedTuple):
    """A running estimate of the ELBO of q truncated to the SLP (Reichelt et al. 2022).

    The ELBO is E[log(p / q) given inside] + log q(inside).
    """

    draw_count: int = 0
    inside_count: int = 0
    mean: float = 0.0
    #: The sum of squared deviations from the mean.
    squared_deviations: float = 0.0

    def extend(self, log_weights: np.ndarray) -> ELBOEstimate:
        finite = log_weights[log_weights > -np.inf]
        inside_count = self.inside_count + len(finite)
        mean = self.mean + (finite - self.mean).sum() / max(inside_count, 1)
        squared_deviations = (
            self.squared_deviations
            + self.inside_count * (self.mean - mean) ** 2
            + ((finite - mean) ** 2).sum()
        )
        draw_count = self.draw_count + len(log_weights)
        return ELBOEstimate(draw_count, inside_count, float(mean), float(squared_deviations))

    @property
    def value(self) -> float:
        if not self.inside_count:
            return -math.inf
        return self.mean + math.log(self.inside_count / self.draw_count)

    @property
    def standard_error(self) -> float:
        count, inside_fraction = max(self.inside_count, 1), self.inside_count / self.draw_count
        return math.sqrt((self.squared_deviations / count + 1 - inside_fraction) / count)


def estimate_evidence_with_tail(sample: WeightedSample) -> Evidence:
    """Return the mean weight, with an error that includes the tail beyond the largest weight.

    That tail has probability about 1 / n, and for a Pareto shape k the mean w_max / (1 − k).
    Most samples miss it, so both their mean and their variance are too low.
    """
    evidence = sample.estimate_evidence()
    shape = np.clip(evidence.diagnostics["pareto_k"], 0.0, 0.7)
    tail_error = math.exp(sample.log_weights.max() - sample.log_total) / (1 - shape)
    error = math.hypot(evidence.log_evidence_se, tail_error - 1 / sample.count)
    return replace(evidence, log_evidence_se=error)


def adapt_proposal(
    slp: SLP, proposal: StudentMixture, draw_count: int, meter: Meter, rng: np.random.Generator
) -> StudentMixture:
    """Refit `proposal` to `draw_count` of its own draws, until their ESS is half their number.

    This is population Monte Carlo with a mixture proposal (Cappé et al. 2008). The draws are not
    thinned, since tempering their weights needs those of low weight too.
    """

    def refit(state: tuple[StudentMixture, int]) -> tuple[StudentMixture, int]:
        proposal, remaining_rounds = state
        values, log_weights = MixtureProposal(proposal).draw(slp, draw_count, meter, rng)
        if not compute_ess(normalised(log_weights)) <= draw_count / 2:
            return proposal, 0
        return fit_to_modes([(values[POSITION], log_weights)], rng), remaining_rounds - 1

    return meter.run_while(lambda x: x[1], refit, (proposal, _MAX_ADAPTATION_ROUNDS), rng)[0]


def fit_to_modes(
    samples: Sequence[tuple[np.ndarray, np.ndarray]], rng: np.random.Generator
) -> StudentMixture:
    """Fit a Student-t mixture to sets of positions with log weights, one set for each mode."""
    samples = [sample for sample in samples if sample[1].max() > -np.inf]
    positions = np.concatenate([points for points, _ in samples])
    masses = normalised(np.array([compute_log_mean(x) for _, x in samples]))
    min_ess = 20 + 10 * positions.shape[1]
    # The modes' masses are noisy, so they are shrunk towards uniform.
    mode_weights = masses + 0.3 / len(samples)
    tempered = (_temper_weights(log_weights, min_ess, rng) for _, log_weights in samples)
    weights = np.concatenate([x * y for x, y in zip(mode_weights, tempered, strict=True)])
    rows = np.flatnonzero(weights)
    return StudentMixture.fit_independent(positions[rows], weights[rows] / weights.sum(), rng)


def _temper_weights(
    log_weights: np.ndarray, min_ess: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the weights raised to the largest power up to 1 that gives an ESS of `min_ess`."""
    fraction = min_ess / np.count_nonzero(log_weights > -np.inf)
    power = solve_ess_increment(log_weights, fraction, 1.0, HostBackend(rng))
    return normalised(power * log_weights)
