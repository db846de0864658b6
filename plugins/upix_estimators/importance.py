"""The estimators "prior" and "importance": the mean weight of independent draws."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from upix.api import SLP, Evidence, Meter, Posterior, log_sum
from upix_estimators.proposals import MixtureProposal, PriorProposal, extend_sample
from upix_estimators.weighted import WeightedSample
from upix_numerics import StudentMixture, validate_counts


@dataclass(frozen=True)
class FittedImportance:
    """Z = E_q[p / q] for a mixture q fitted to the posterior draws, with a Pareto-k check."""

    def estimate(
        self, slp: SLP, posterior: Posterior, effort: float, meter: Meter, rng: np.random.Generator
    ) -> Evidence:
        proposal = MixtureProposal(fit_mixture(slp, posterior, rng))
        return extend_sample(
            slp, proposal, WeightedSample(), effort, meter, rng
        ).estimate_evidence()


def fit_mixture(slp: SLP, posterior: Posterior, rng: np.random.Generator) -> StudentMixture:
    draws = posterior.particles.position, posterior.weights, posterior.groups
    return StudentMixture.fit(*draws, slp.space.is_discrete, rng)


@dataclass(frozen=True)
class PriorSampling:
    """Z = E_prior[L]. It covers every mode, but is inefficient once the data are informative.

    The posterior draws only check it: one draw's relative variance is E_posterior[L] / Z − 1,
    which shows a mode that every draw from the prior has missed.

    `draws` fixes the number of draws in one estimate, whatever the effort.
    """

    draws: int | None = None

    def __post_init__(self) -> None:
        validate_counts(vars(self), allows_none=True, draws=1)

    def estimate(
        self, slp: SLP, posterior: Posterior, effort: float, meter: Meter, rng: np.random.Generator
    ) -> Evidence:
        effort, count = (math.inf, self.draws) if self.draws else (effort, math.inf)
        empty = WeightedSample()
        sample = extend_sample(slp, PriorProposal(), empty, effort, meter, rng, max_count=count)
        evidence, diagnostics = sample.estimate_evidence(), {"draws": sample.count}
        log_terms = np.log(posterior.weights) + posterior.particles.log_likelihood
        # What a single draw in the posterior's bulk would add to the estimate.
        log_contribution = float(log_sum(log_terms)) - math.log(sample.count)
        if evidence.log_evidence == -math.inf:
            # Z is not zero, since there is a posterior.
            return Evidence(log_contribution, 3.0, False, diagnostics)
        log_ratio = log_contribution - evidence.log_evidence
        if log_ratio > 0:
            return Evidence(evidence.log_evidence, 1 + log_ratio / 2, False, diagnostics)
        variance = max(math.exp(log_ratio) - 1 / sample.count, evidence.log_evidence_se**2)
        is_reliable = evidence.reliable and variance < 0.02
        diagnostics |= evidence.diagnostics
        return Evidence(evidence.log_evidence, math.sqrt(variance), is_reliable, diagnostics)
