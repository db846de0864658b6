"""The pure SMC step, on a population of independent islands.

Every recorded state of each short chain joins the next reweighting (waste-free SMC, Dau and Chopin
2022). Islands are resampled apart, so with a fixed schedule each has an unbiased estimate of Z.
Each function here runs on the host or compiled, as `function(target, backend, *arrays)`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from upix.api import Array, Backend, Particles, Target, invert_cdf, log_sum
from upix_numerics import RESAMPLING_SCHEMES, solve_ess_increment


class Population(NamedTuple):
    """Weighted particles from π = prior × likelihood^β. The rows run island after island."""

    particles: Particles
    #: log π of each row.
    log_density: Array
    #: Of shape [island, particle], normalized within each island.
    log_weights: Array
    #: Each island's estimate of the log normalizing constant of π.
    log_evidences: Array


def smc_step(
    population: Population,
    beta: Array,
    resample: Resampler,
    move: Callable[[Population, Particles], tuple[Particles, Array]],
    call: Callable[..., Any],
) -> Population:
    """Return the population at `beta`. On each island, from π to π′ = prior × likelihood^`beta`:

        wᵢ′ ∝ wᵢ π′(xᵢ) / π(xᵢ),    Z′ = Z Σᵢ wᵢ π′(xᵢ) / π(xᵢ),

    chains start from draws by w′, and their recorded states are the new particles.

    Args:
        population: The particles at the former temperature.
        beta: The new inverse temperature.
        resample: Reweights, and draws the starts.
        move: Maps the reweighted population and the starts to states of shape [chain, slot], from
            a kernel that leaves π′ invariant, and to which slots are filled.
        call: Applies a function of this module to arrays, as `Driver.call` does.
    """
    population, starts = call(resample, population, beta)
    states, is_filled = move(population, starts)
    return call(collect_states, states, is_filled, population.log_evidences, beta)


def reweight(target: Target, backend: Backend, population: Population, beta: Array) -> Population:
    """Return the same particles with their weights and evidences at `beta`."""
    xp, log_density = backend.xp, target.at(beta).log_density(population.particles)
    old = population.log_density
    log_ratios = xp.where(old > -np.inf, log_density - old, -np.inf)
    log_weights = population.log_weights + log_ratios.reshape(population.log_weights.shape)
    log_increments = log_sum(log_weights, axis=1)
    log_weights = log_weights - xp.where(log_increments > -np.inf, log_increments, 0.0)[:, None]
    log_evidences = population.log_evidences + log_increments
    return Population(population.particles, log_density, log_weights, log_evidences)


class Resampler(NamedTuple):
    """Reweights to a temperature, and draws `chain_count` starts on each island by `scheme`."""

    scheme: str
    chain_count: int

    def __call__(
        self, target: Target, backend: Backend, population: Population, beta: Array
    ) -> tuple[Population, Particles]:
        population, xp = reweight(target, backend, population, beta), backend.xp
        weights = xp.exp(population.log_weights)
        points = RESAMPLING_SCHEMES[self.scheme](backend, len(weights), self.chain_count)
        rows, is_extinct = invert_cdf(weights, points), ~weights.any(axis=1)
        # An extinct island borrows particles to keep the arrays whole. Its Z stays zero.
        rows = xp.where(is_extinct[:, None], rows[xp.argmin(is_extinct)], rows)
        return population, population.particles.take(rows.ravel())


def collect_states(
    target: Target,
    backend: Backend,
    states: Particles,
    is_filled: Array,
    log_evidences: Array,
    beta: Array,
) -> Population:
    """Return the filled slots of `states` as equally weighted particles."""
    xp, chain_count = backend.xp, len(states.log_prior) // len(log_evidences)
    particles = Particles(*(x.reshape(-1, *x.shape[2:]) for x in states))
    log_weights = xp.log(is_filled / (chain_count * is_filled.sum()))
    log_weights = xp.tile(log_weights, (len(log_evidences), chain_count))
    return Population(particles, target.at(beta).log_density(particles), log_weights, log_evidences)


def choose_temperature(
    target: Target, backend: Backend, population: Population, bounds: Array
) -> tuple[Array, Array]:
    """Return the next β and the islands' log evidences there.

    `bounds` holds the present β, the least and the greatest next one, and the target ESS.
    """
    xp, (beta, min_beta, max_beta, target_ess) = backend.xp, bounds
    is_present = population.log_weights.ravel() > -np.inf
    log_likelihood = xp.where(is_present, population.particles.log_likelihood, -np.inf)
    if xp is np:
        log_likelihood = log_likelihood[log_likelihood > -np.inf]
        log_likelihood = log_likelihood[:: (len(log_likelihood) // 4096) | 1]
    increment = solve_ess_increment(log_likelihood, target_ess, max_beta - beta, backend)
    next_beta = xp.where(increment < max_beta - beta, beta + increment, max_beta)
    next_beta = xp.maximum(next_beta, min_beta)
    return next_beta, reweight(target, backend, population, next_beta).log_evidences


def draw_tuning_sample(target: Target, backend: Backend, population: Population) -> Array:
    """Return enough positions to fit a kernel to, with all islands weighted equally."""
    weights = backend.xp.exp(population.log_weights).reshape(1, -1)
    count = min(weights.size, 2048 + 16 * len(target.block))
    rows = invert_cdf(weights, RESAMPLING_SCHEMES["systematic"](backend, 1, count))
    return population.particles.position[rows[0]]
