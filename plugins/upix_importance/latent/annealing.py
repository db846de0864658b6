"""Annealed importance sampling (Neal 2001) from a `ConditionalProposal` q to the posterior.

The path is q wᵝ, where w is the importance weight. Chains move the noise by split HMC (Shahbaba et
al. 2014), which integrates the normal part exactly, and draw the shared values anew from q.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upix.api import (
    Meter,
    Particles,
    Posterior,
    Target,
    Unsuitable,
    normalised,
    resample_systematic,
)
from upix_importance.budget import COST_PER_COORDINATE
from upix_importance.latent.conditional import Fits
from upix_importance.latent.proposal import ConditionalProposal
from upix_numerics import compute_ess

# The chains of one island, and the draws that each gives at β = 1.
_CHAIN_COUNT, _SWEEP_COUNT = 32, 8
# The variance of an annealed log weight that is aimed at. Twice that is accepted.
_TARGET_VARIANCE = 0.5
# Beyond these limits the fit is too poor a start, and the next route takes over.
_MAX_STAGE_COUNT, _MAX_LEAPFROG_COUNT, _MAX_TUNING_ROUNDS = 2048, 64, 12
# Near the optimum of 0.65 for HMC (Beskos et al. 2013).
_MIN_ACCEPTANCE_RATE = 0.7


class _Chains(NamedTuple):
    shared: np.ndarray
    mean: np.ndarray
    parameters: np.ndarray
    noise: np.ndarray
    position: np.ndarray
    log_weight: np.ndarray
    gradient: np.ndarray

    @property
    def fits(self) -> Fits:
        return Fits(self.mean, self.parameters)


class Island(NamedTuple):
    #: One for each chain. Their exponentials are independent, with mean Z.
    log_weights: np.ndarray
    #: Equally weighted draws, grouped by the chain that they descend from.
    posterior: Posterior
    #: At β = 1, of the moves of the noise and of the shared values.
    acceptance_rates: np.ndarray


@dataclass(frozen=True)
class Annealer:
    proposal: ConditionalProposal
    stage_count: int
    leapfrog_count: int

    @staticmethod
    def tune(
        target: Target,
        proposal: ConditionalProposal,
        stage_count: float,
        meter: Meter,
        rng: np.random.Generator,
    ) -> Annealer:
        """Adapt the moves on islands with few stages, and then raise `stage_count` as needed."""
        leapfrog_count, is_mixing = 2, False
        for _ in range(_MAX_TUNING_ROUNDS):
            if stage_count > _MAX_STAGE_COUNT or leapfrog_count > _MAX_LEAPFROG_COUNT:
                break
            count = math.ceil(stage_count if is_mixing else min(stage_count, 8))
            annealer = Annealer(proposal, count, leapfrog_count)
            log_weights, draws, (noise_rate, shared_rate) = annealer.run_island(target, meter, rng)
            if noise_rate < _MIN_ACCEPTANCE_RATE:
                leapfrog_count = math.ceil(leapfrog_count * (2 if noise_rate < 0.2 else 1.4))
                continue
            if shared_rate < _MIN_ACCEPTANCE_RATE and not is_mixing:
                proposal = proposal.refit_mixture(draws.particles.position, draws.weights, rng)
            is_mixing = is_mixing or shared_rate > _MIN_ACCEPTANCE_RATE / 2
            if count < stage_count:
                continue
            # The variance of the logs of log-normal weights. It ignores a long left tail.
            variance = math.log(_CHAIN_COUNT / compute_ess(normalised(log_weights)))
            if variance < 2 * _TARGET_VARIANCE and is_mixing:
                return Annealer(proposal, count, leapfrog_count)
            stage_count *= max(variance / _TARGET_VARIANCE, 1.0)
        raise Unsuitable("it is too far from normal, given its shared coordinates")

    def run_island(self, target: Target, meter: Meter, rng: np.random.Generator) -> Island:
        """Anneal independent chains, resample them, and go on moving them at β = 1.

        The likelihood of a returned draw is its importance weight.
        """
        noise = rng.standard_normal((_CHAIN_COUNT, len(self.proposal.shift)))
        chains = self._draw_shared(target, noise, rng)
        log_weights = chains.log_weight / self.stage_count
        for stage in range(1, self.stage_count):
            chains, _ = self._move(target, chains, stage / self.stage_count, meter, rng)
            log_weights += chains.log_weight / self.stage_count
        ancestors = resample_systematic(normalised(np.fmax(log_weights, -1e300)), _CHAIN_COUNT, rng)
        chains = _Chains(*(x[ancestors] if len(x) > 1 else x for x in chains))
        draws, rates = [], np.zeros(2)
        for _ in range(_SWEEP_COUNT):
            chains, accepted = self._move(target, chains, 1.0, meter, rng)
            draws.append(Particles(chains.position, np.zeros(_CHAIN_COUNT), chains.log_weight))
            rates += accepted / _SWEEP_COUNT
        groups = np.tile(ancestors, _SWEEP_COUNT)
        weights = np.full(len(groups), 1 / len(groups))
        return Island(log_weights, Posterior(Particles.concatenate(draws), weights, groups), rates)

    def _move(
        self, target: Target, chains: _Chains, beta: float, meter: Meter, rng: np.random.Generator
    ) -> tuple[_Chains, np.ndarray]:
        meter.charge(COST_PER_COORDINATE * (self.leapfrog_count + 2) * chains.noise.size)
        chains, noise_rate = _accept(chains, *self._integrate(target, chains, beta, rng), rng)
        shared_rate = 1.0
        if self.proposal.mixture:
            moved = self._draw_shared(target, chains.noise, rng)
            log_ratio = beta * (moved.log_weight - chains.log_weight)
            chains, shared_rate = _accept(chains, moved, log_ratio, rng)
        return chains, np.array([noise_rate, shared_rate])

    def _draw_shared(self, target: Target, noise: np.ndarray, rng: np.random.Generator) -> _Chains:
        shared = self.proposal.draw_shared(len(noise), rng)
        return self._evaluate(target, shared, self.proposal.get_fits(target, shared), noise)

    def _evaluate(
        self, target: Target, shared: np.ndarray, fits: Fits, noise: np.ndarray
    ) -> _Chains:
        position, log_weight, gradient = self.proposal.differentiate(target, shared, fits, noise)
        return _Chains(shared, *fits, noise, position, log_weight, gradient)

    def _integrate(
        self, target: Target, start: _Chains, beta: float, rng: np.random.Generator
    ) -> tuple[_Chains, np.ndarray]:
        """Return the end of a quarter period, where normal noise is new, and the log ratio."""
        step = np.pi / 2 / self.leapfrog_count * rng.uniform(0.9, 1.1)
        chains, momentum = start, rng.standard_normal(start.noise.shape)
        start_energy = _compute_energy(start, momentum, beta)
        for index in range(self.leapfrog_count):
            momentum += beta * (step if index else step / 2) * chains.gradient
            noise = np.cos(step) * chains.noise + np.sin(step) * momentum
            momentum = np.cos(step) * momentum - np.sin(step) * chains.noise
            chains = self._evaluate(target, start.shared, start.fits, noise)
        momentum += beta * step / 2 * chains.gradient
        return chains, start_energy - _compute_energy(chains, momentum, beta)


def _compute_energy(chains: _Chains, momentum: np.ndarray, beta: float) -> np.ndarray:
    squares = np.vecdot(chains.noise, chains.noise) + np.vecdot(momentum, momentum)
    return squares / 2 - beta * chains.log_weight


def _accept(
    chains: _Chains, moved: _Chains, log_ratio: np.ndarray, rng: np.random.Generator
) -> tuple[_Chains, float]:
    """Take the Metropolis step, in the arrays of `moved`. Return the share that is accepted too."""
    is_rejected = ~(np.log(rng.random(len(log_ratio))) < log_ratio)
    for old, new in zip(chains, moved, strict=True):
        if new is not old:
            new[is_rejected] = old[is_rejected]
    return moved, float(1 - is_rejected.mean())
