"""Tempering from Laplace fits at a pilot's modes, in place of the prior (Fan et al. 2011).

A small population lags behind a posterior that moves far from the prior, and its log Z is then
much too low. It still finds the basins, and from fits at their modes the path is short.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from upix.api import SLP, Meter, Target, log_sum
from upix.graph import Program, apply, constant
from upix_importance import Mode, Optimizer, create_mixture, is_differentiable
from upix_numerics import MAX_COVERED_LOG_WEIGHT, NEGLIGIBLE_LOG_RATIO, StudentMixture, mask_invalid

# Each round adds up to one mode for each island.
_MAX_ROUNDS = 8


def supports_reference(slp: SLP) -> bool:
    """Return whether the density is smooth, with no region of zero likelihood to approach."""
    return is_differentiable(slp) and not slp.densities.approach


def fit_modes(
    target: Target, islands: np.ndarray, known: Sequence[Mode], rng: np.random.Generator
) -> tuple[Mode, ...]:
    """Return `known` and the Laplace fits at other modes that the particles lead to.

    `islands` has the shape [island, particle, coordinate]. The first starts are each island's
    densest particle. Further ones are those of highest importance weight under the fits so far.
    """
    optimizer, island_indices = Optimizer(target, rng), np.arange(len(islands))
    log_densities = optimizer.evaluate(islands)
    modes = _add_modes(optimizer, islands[island_indices, log_densities.argmax(axis=1)], known)
    for _ in range(_MAX_ROUNDS if modes else 0):
        log_reference = create_reference(modes).log_density(np.vstack(list(islands)))
        log_weights = log_densities - log_reference.reshape(log_densities.shape)
        max_log_weight = (
            log_sum(np.array([mode.log_mass for mode in modes])) + MAX_COVERED_LOG_WEIGHT
        )
        starts = islands[island_indices, log_weights.argmax(axis=1)]
        if not len(starts := starts[log_weights.max(axis=1) > max_log_weight]):
            break
        previous_count, modes = len(modes), _add_modes(optimizer, starts, modes)
        if len(modes) == previous_count:
            break
    return modes


def _add_modes(optimizer: Optimizer, starts: np.ndarray, known: Sequence[Mode]) -> tuple[Mode, ...]:
    ends = optimizer.maximize(starts)
    log_densities = optimizer.evaluate(ends)
    min_log_density = max([*log_densities, *(x.log_density for x in known)]) - NEGLIGIBLE_LOG_RATIO
    modes = optimizer.fit_distinct_modes(ends[log_densities > min_log_density], len(ends), known)
    return tuple(mode for mode in modes if mode.log_density > min_log_density)


def create_reference(modes: Sequence[Mode]) -> StudentMixture:
    """Return the mixture of `modes`, with a heavy-tailed component at the one of highest mass."""
    largest = max(modes, key=lambda mode: mode.log_mass)
    return create_mixture(modes).add_defensive_component(create_mixture([largest]))


def create_reference_segment(slp: SLP, reference: StudentMixture, meter: Meter) -> Target:
    """Return the segment whose prior term is `reference`, and which ends at the posterior."""
    inverse_factors, degrees = np.linalg.inv(reference.factors), reference.degrees_of_freedom
    parameters = reference.log_constants, reference.means, inverse_factors, degrees
    log_reference = apply(_compute_log_mixture, slp.space.position, *map(constant, parameters))
    log_ratio = apply(_compute_log_ratio, *slp.densities.joint.outputs, log_reference)
    return Target.of(slp, meter, Program([slp.space.position], [log_reference, log_ratio]))


def _compute_log_mixture(
    position: Any, log_constants: Any, means: Any, inverse_factors: Any, degrees: Any
) -> Any:
    squared_distances = (jnp.einsum("ci,cij->cj", position - means, inverse_factors) ** 2).sum(1)
    exponents = (degrees + len(position)) / 2
    return logsumexp(log_constants - exponents * jnp.log1p(squared_distances / degrees))


def _compute_log_ratio(log_prior: Any, log_likelihood: Any, log_reference: Any) -> Any:
    return mask_invalid(log_prior + log_likelihood - log_reference)
