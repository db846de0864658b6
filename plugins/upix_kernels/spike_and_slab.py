"""Joint updates of a binary indicator and the coefficient that it masks, as in spike and slab.

A masked coefficient follows its prior. An update of the indicator alone is then accepted only when
the coefficient happens to have a high likelihood.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from upix.api import (
    SLP,
    Array,
    Backend,
    Info,
    Particles,
    Target,
    create_generator,
    draw_prior,
    run_cache,
)
from upix_kernels.metropolis import metropolis

_MAX_PROBE_SIZE, _TUNING_POINT_COUNT, _NEWTON_STEPS = 2**22, 9, 3
# The least proposal probability of either indicator value, in case its fit is poor.
_MIN_PROBABILITY = 0.01
_STENCIL = np.array([0.0, 1.0, -1.0])


@run_cache(256)
def find_indicator_pairs(slp: SLP) -> np.ndarray:
    """Return rows of two columns: an indicator, and the only coefficient that it masks.

    A coefficient is masked if the likelihood is constant in it while the indicator is off.
    """
    space = slp.space
    binary = np.flatnonzero(space.upper - space.lower == 1)
    continuous = np.flatnonzero(~space.is_discrete)
    if binary.size and 0 < len(continuous) * space.dimension <= _MAX_PROBE_SIZE:
        draw = space.unconstrain(draw_prior(slp.latents, 1, create_generator(slp.digest)))[0]
        for on, off in ((space.upper, space.lower), (space.lower, space.upper)):
            if len(pairs := _find_masked_pairs(slp, draw, binary, continuous, on, off)):
                return pairs
    return np.empty((0, 2), int)


def _find_masked_pairs(
    slp: SLP,
    draw: np.ndarray,
    binary: np.ndarray,
    continuous: np.ndarray,
    on: np.ndarray,
    off: np.ndarray,
) -> np.ndarray:
    def are_masked(columns: np.ndarray, turned_off: np.ndarray) -> np.ndarray:
        positions = np.tile(draw, (1 + len(columns), 1))
        positions[:, binary], positions[:, turned_off] = on[binary], off[turned_off]
        positions[1 + np.arange(len(columns)), columns] += 0.5
        log_likelihoods = slp.densities.joint(positions)[1]
        baseline, perturbed = log_likelihoods[0], log_likelihoods[1:]
        return np.abs(perturbed - baseline) <= 1e-13 * np.abs(baseline)

    masked = continuous[are_masked(continuous, binary) & ~are_masked(continuous, binary[:0])]
    if not 0 < len(binary) * len(masked) * len(draw) <= 8 * _MAX_PROBE_SIZE:
        return np.empty((0, 2), int)
    candidates = ((column, masked[are_masked(masked, column[None])]) for column in binary)
    pairs = [(column, indices[0]) for column, indices in candidates if len(indices) == 1]
    return np.array(pairs, int).reshape(-1, 2)


class Stencils(NamedTuple):
    """The finite-difference stencil of the coefficient, for each pair and indicator value."""

    centres: Array
    widths: Array


@dataclass(frozen=True)
class SpikeAndSlab:
    """An independence sampler for each pair, with a Laplace fit for each indicator value.

    Each fit is a parabola through three points, so for a normal conditional this is a Gibbs step.
    """

    def init(self, target: Target, particles: Particles) -> Stencils:
        return self.tune(target, None, particles.position)

    def tune(self, target: Target, state: Stencils | None, positions: np.ndarray) -> Stencils:
        pairs, target = get_block_pairs(target), target.at(np.ravel(target.beta)[0])
        values = np.stack([positions[:, pairs[:, 1]]] * 2, axis=-1)
        centres, widths = state or (np.median(values, axis=0), np.maximum(values.std(axis=0), 0.1))
        centres, widths = np.array(centres), np.array(widths)
        subsample = positions[:: 1 + len(positions) // _TUNING_POINT_COUNT]
        for index, pair in enumerate(pairs):
            for _ in range(1 if state else _NEWTON_STEPS):
                means, sds, _ = _fit_conditionals(
                    target, subsample, pair, centres[index], widths[index]
                )
                centres[index], widths[index] = np.median(means, axis=1), np.median(sds, axis=1)
        return Stencils(centres, widths)

    def step(
        self, target: Target, particles: Particles, state: Stencils, backend: Backend, learning: Any
    ) -> tuple[Particles, Stencils, Info]:
        xp, pairs, chain_count = backend.xp, get_block_pairs(target), len(particles.position)

        def update_pair(index: Any, carry: tuple[Particles, Info], backend: Backend) -> Any:
            (current, total), pair = carry, xp.asarray(pairs)[index]
            means, sds, upper_probability = _fit_conditionals(
                target, current.position, pair, *(x[index] for x in state)
            )

            def compute_log_proposal(is_upper: Array, value: Array) -> Array:
                mean, sd = (xp.where(is_upper, x[1], x[0]) for x in (means, sds))
                probability = xp.where(is_upper, upper_probability, 1 - upper_probability)
                return xp.log(probability / sd) - ((value - mean) / sd) ** 2 / 2

            is_upper = backend.uniform(chain_count) < upper_probability
            draw = means + sds * backend.normal(chain_count)
            value = xp.where(is_upper, draw[1], draw[0])
            was_upper = current.position[:, pair[0]] == xp.asarray(target.slp.space.upper)[pair[0]]
            correction = compute_log_proposal(was_upper, current.position[:, pair[1]])
            proposed = target.evaluate(_set_pair(target, current.position, pair, is_upper, value))
            correction = correction - compute_log_proposal(is_upper, value)
            moved, info = metropolis(target, current, proposed, backend, correction)
            return moved, Info(*(a + b / len(pairs) for a, b in zip(total, info, strict=True)))

        start = particles, Info(*xp.zeros((len(Info._fields), chain_count)))
        particles, info = backend.fori_loop(len(pairs), update_pair, start)
        return particles, state, info


def get_block_pairs(target: Target) -> np.ndarray:
    """Return the pairs whose two coordinates are both in the block."""
    pairs = find_indicator_pairs(target.slp)
    return pairs[np.isin(pairs, target.block).all(axis=1)] if pairs.size else pairs


def _set_pair(target: Target, position: Array, pair: Array, is_upper: Array, value: Array) -> Array:
    xp, space = position.__array_namespace__(), target.slp.space
    columns, indicator = xp.arange(space.dimension), xp.asarray(space.lower)[pair[0]] + is_upper
    rest = xp.where(columns == pair[1], value[..., None], position)
    return xp.where(columns == pair[0], indicator[..., None], rest)


def _fit_conditionals(
    target: Target, position: Array, pair: Array, centres: Array, widths: Array
) -> tuple[Array, Array, Array]:
    """Return the coefficient's Laplace fit, and the probability of the indicator's upper value.

    The means and standard deviations are indexed by indicator value and then by chain.
    """
    xp, (chain_count, dimension) = position.__array_namespace__(), position.shape
    centres, widths = centres[:, None], widths[:, None]
    values = centres + widths * _STENCIL[:, None, None]
    points = _set_pair(target, position, pair, xp.arange(2)[:, None], values)
    _, *densities = target.evaluate(points.reshape(-1, dimension))
    at_centre, forward, backward = target.log_density(
        Particles(points, *(x.reshape(3, 2, chain_count) for x in densities))
    )
    curvature = 2 * at_centre - forward - backward
    is_concave = (curvature > 1e-8) & (curvature < np.inf)
    variance = xp.where(is_concave, 1 / curvature, 1.0)
    shift = xp.where(is_concave, (forward - backward) * variance / 2, 0.0)
    sds = widths * xp.sqrt(variance)
    log_masses = at_centre + shift**2 / variance / 2 + xp.log(sds)
    upper_probability = xp.nan_to_num(1 / (1 + xp.exp(log_masses[0] - log_masses[1])), nan=0.5)
    upper_probability = xp.clip(upper_probability, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return centres + widths * shift, sds, upper_probability
