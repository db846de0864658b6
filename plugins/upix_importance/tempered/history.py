"""Adaptive multiple importance sampling (Cornuet et al. 2012) along prior × likelihood^β.

Every point evaluated so far is weighted against the mixture of all proposals so far, so none is
wasted. These weights fit the next proposal. They underestimate Z, as the proposals have been
fitted to the same points.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from upix.api import SLP, Evidence, Particles, Target, compute_log_mean, log_sum, normalised
from upix_importance.search.symmetry import Symmetry
from upix_importance.tempered.proposal import SymmetrizedMixture
from upix_numerics import StudentMixture, compute_ess


class History(NamedTuple):
    """Equally many draws from the prior and from each of `proposals`, in that order."""

    particles: Particles
    proposals: tuple[SymmetrizedMixture, ...]
    #: At each particle, the log of the sum of all these densities.
    log_density_sums: np.ndarray

    def compute_log_weights(self, target: Target) -> np.ndarray:
        log_density = target.log_density(self.particles)
        log_weights = log_density - self.log_density_sums + math.log(1 + len(self.proposals))
        return np.where(log_density > -np.inf, log_weights, -np.inf)

    def compute_effective_size(self, target: Target) -> float:
        return float(compute_ess(normalised(self.compute_log_weights(target))))

    def estimate_evidence(self, target: Target) -> Evidence:
        log_weights = self.compute_log_weights(target)
        return Evidence(compute_log_mean(log_weights), self.compute_effective_size(target) ** -0.5)

    def find_next_beta(self, target: Target, target_ess: float) -> float:
        """Return the largest β ≤ 1 on a geometric grid above `target.beta` with `target_ess`."""
        log_likelihoods, beta = self.particles.log_likelihood, target.beta
        spread = np.ptp(log_likelihoods[np.isfinite(log_likelihoods)])
        while beta < 1:
            raised = min(1.0, max(1.1 * beta, 0.1 / (spread + 0.1)))
            if self.compute_effective_size(target.at(raised)) < target_ess:
                break
            beta = raised
        return beta

    def fit_mixture(
        self, target: Target, symmetry: Symmetry, rng: np.random.Generator
    ) -> StudentMixture:
        """Return a fit to the folded points.

        The largest weights are clipped, so that a covariance never rests on fewer points than it
        needs (Koblents and Míguez 2015). They mark where the proposals fall short, as at the end of
        a curved ridge, so those points get components of their own (Raftery and Bao 2010).
        """
        space, log_weights = target.slp.space, self.compute_log_weights(target)
        rows = np.argsort(-log_weights)[: space.dimension + 5]
        rows = rows[np.isfinite(log_weights[rows])]
        weights = normalised(np.minimum(log_weights, log_weights[rows[-1]]))
        positions = symmetry.fold(target.slp, self.particles.position)
        mixture = StudentMixture.fit_independent(positions, weights, rng)
        return mixture.mix(mixture.recenter(positions[rows], log_weights[rows]), 0.25)

    def extend(self, slp: SLP, proposal: SymmetrizedMixture, added: Particles) -> History:
        particles = Particles.concatenate([self.particles, added])
        earlier = [added.log_prior, *(x.log_density(slp, added.position) for x in self.proposals)]
        sums = np.append(self.log_density_sums, log_sum(np.array(earlier), 0))
        sums = np.logaddexp(sums, proposal.log_density(slp, particles.position))
        return History(particles, (*self.proposals, proposal), sums)
