"""A multi-start search for a narrow mode that a posterior sample has missed.

A broad mode can pass every check on a sample while a narrow one holds the mass, as when heavy
tails meet a conflict with the prior, or a signal has one exact frequency. Some prior draws are
often in the narrow mode's basin, so the likeliest and the most isolated ones are optimized.
"""

from __future__ import annotations

import functools

import numpy as np

from upix.api import SLP, Meter, Particles, Target
from upix_estimators import draw_prior_positions
from upix_importance.budget import get_evaluation_cost, scale_count
from upix_importance.properties import is_differentiable
from upix_importance.search.optimizer import Optimizer
from upix_importance.search.terms import find_mixture_terms
from upix_kernels import AutoKernel, Chains
from upix_numerics import LOW_DIMENSION, Preconditioner, maximize_by_coordinates
from upix_tempering import leave_plateaus

# A single term of a mixture is simpler than the posterior, so it is optimized in more dimensions.
_MAX_TERM_DIMENSION = 128


def has_missed_mode(slp: SLP, known: Particles, meter: Meter, rng: np.random.Generator) -> bool:
    """Return whether a point is found that is far denser than the mode of `known` can be."""
    ends = search_modes(slp, known, meter, rng, start_count=scale_count(slp, 128, 16))
    return bool((compute_excess_density(known, ends) > 0).any())


def compute_excess_density(known: Particles, points: Particles) -> np.ndarray:
    """Return each point's log density, less the most that the mode of `known` can have."""
    log_density = known.log_prior + known.log_likelihood
    # A normal's mode is half a nat for each dimension above its typical draws.
    normal_mode = np.median(log_density) + known.position.shape[1] / 2 + 2
    max_log_density = max(normal_mode, np.quantile(log_density, 0.9) + 1)
    return points.log_prior + points.log_likelihood - max_log_density


def is_near_maximum(slp: SLP, log_likelihoods: np.ndarray) -> bool:
    """Return whether no mode can have a likelihood far above the top decile of these."""
    return bool(np.quantile(log_likelihoods, 0.9) > slp.densities.log_likelihood_bound - 3)


def search_modes(
    slp: SLP, known: Particles, meter: Meter, rng: np.random.Generator, start_count: int = 128
) -> Particles:
    """Return where optimization from the prior ends, if any mode could be far above `known`."""
    dimension = slp.space.dimension
    if dimension > _MAX_TERM_DIMENSION or is_near_maximum(slp, known.log_likelihood):
        return known.take(slice(0))
    terms = find_mixture_terms(slp)
    exits = leave_plateaus(slp, known.position, meter, rng)
    if not terms and not len(exits) and dimension > LOW_DIMENSION:
        return known.take(slice(0))
    target = Target.of(slp, meter)

    def search() -> Particles:
        count = int(np.clip(4e6 / get_evaluation_cost(slp), 256, 2**14))
        draws = target.evaluate(draw_prior_positions(slp, count, rng))
        scales, starts = Preconditioner.fit(draws.position[:512]).sd, [exits]
        maximize = functools.partial(
            maximize_by_coordinates,
            scales=scales,
            is_discrete=slp.space.is_discrete,
            step_count=32 + 16 * dimension if terms else min(32 + 12 * dimension, 96),
            rng=rng,
        )
        if dimension <= LOW_DIMENSION:
            scores = np.where(draws.log_prior > -np.inf, draws.log_likelihood, -np.inf)
            ranked = draws.position[np.argsort(-scores)[:768]]
            starts.append(ranked[_select_starts(ranked / scales, start_count)])
        if terms:
            # One term of a sum of densities can hide the basin of another, so each is optimized.
            (log_terms,) = meter.run(terms, draws.position[:256])
            rows = np.argsort(-log_terms, axis=0)[:4].ravel()
            own_term = np.arange(len(rows)), np.arange(len(rows)) % log_terms.shape[1]
            term_modes = maximize(lambda x: meter.run(terms, x)[0][own_term], draws.position[rows])
            if is_differentiable(slp):
                # L-BFGS, unlike coordinate search, follows an oblique ridge.
                frame = Preconditioner(np.zeros(dimension), scales)
                term_modes = Optimizer(target, rng).maximize(term_modes, frame, pass_count=1)
            starts.append(term_modes)
        ends = maximize(lambda x: target.log_density(target.evaluate(x)), np.vstack(starts))
        return target.evaluate(ends)

    return meter.run_once(search, rng)


def _select_starts(ranked: np.ndarray, count: int) -> np.ndarray:
    """Return the indexes of the first rows and, for a quarter, those furthest from earlier rows."""
    centered = ranked - ranked[0]
    norms = np.vecdot(centered, centered)
    distances = norms[:, None] + norms - 2 * centered @ centered.T
    nearest = np.min(distances, axis=1, where=np.tri(len(ranked), k=-1, dtype=bool), initial=np.inf)
    first = count - count // 4
    return np.concatenate([np.arange(first), first + np.argsort(-nearest[first:])[: count // 4]])


def sample_near_modes(
    slp: SLP, modes: Particles, meter: Meter, rng: np.random.Generator
) -> np.ndarray:
    """Return positions from short chains that start at `modes`, to fit a proposal to."""
    starts = modes.take(np.arange(256) % len(modes.position))
    chains, positions = Chains(AutoKernel(), Target.of(slp, meter), starts, meter, rng), []
    for _ in range(8):
        positions.append(chains.run(12, thin=4, learning=1.0).trace.position)
        chains.tune(chains.particles.position)
    return np.concatenate(positions[-3:], axis=1).reshape(-1, slp.space.dimension)
