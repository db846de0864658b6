"""Finding the highest mode of an oscillating likelihood, and the modes related to it."""

from __future__ import annotations

import math

import numpy as np

from upix.api import Meter, Request, Unsuitable
from upix_importance.search.domain import FundamentalDomain
from upix_importance.search.optimizer import Mode, Optimizer
from upix_importance.search.refutation import optimize_initial_values
from upix_importance.search.scans import (
    MAX_SCAN_DIMENSION,
    count_affordable_peaks,
    find_rough_coordinates,
    group_coordinates,
    remove_components,
    scan_rough_coordinates,
)
from upix_numerics import NEGLIGIBLE_LOG_RATIO
from upix_tempering import SMCSampler, TemperingConfig

#: Each mode is a term of the proposal, whose density every step of the chains evaluates.
MAX_MODE_COUNT = 128
# The perturbed starts of one kind, which are optimized together.
_BATCH_SIZE = 48
# A major mode is within this many nats of the highest log density.
_MAJOR_RANGE = 2.0
# A short run that only supplies starts, made where it takes under a nominal second.
_TEMPERING = TemperingConfig(1, 256, max_steps=12, max_stages=24)
_MAX_TEMPERING_COST = 1e9


def search_oscillating(optimizer: Optimizer, request: Request, meter: Meter) -> np.ndarray:
    """Return optimized points, from scans that go on until none of them improves the best."""

    def optimize_starts() -> np.ndarray:
        starts = optimizer.prior_positions
        starts = starts[np.argsort(-optimizer.evaluate(starts))[:8]]
        rough = np.concatenate([find_rough_coordinates(optimizer, x) for x in starts[:2]])
        if not rough.size:
            raise Unsuitable("its likelihood oscillates along no coordinate")
        starts = remove_components(optimizer, starts, rough.tolist())[:2]
        given = optimize_initial_values(optimizer, request.context or (), starts)
        return np.vstack([starts, given])

    points = meter.run_once(optimize_starts, optimizer.rng)
    slp, rng = optimizer.target.slp, optimizer.rng
    evaluation_count = int(_TEMPERING.chain_count * _TEMPERING.max_steps * _TEMPERING.max_stages)
    if slp.densities.joint.cost(evaluation_count, False) < _MAX_TEMPERING_COST:
        # Tempering follows a slope in many coordinates at once, which no scan does.
        run = SMCSampler(slp, None, _TEMPERING, meter, rng).run_adaptively()
        particles = run.posterior.particles
        starts = particles.position[np.argsort(-optimizer.target.log_density(particles))[::64][:8]]
        points = np.vstack([points, optimizer.maximize(starts)])
    return scan_rough_coordinates(optimizer, points, math.inf, meter)


def enumerate_modes(
    optimizer: Optimizer, points: np.ndarray
) -> tuple[list[Mode], FundamentalDomain | None]:
    """Return the modes at and related to `points`, in the fundamental domain of any symmetry.

    A related mode differs from the highest in a sign or a phase, or in the order of components
    that are not exactly exchangeable. Changes to different components are then combined.
    """
    slp, rng = optimizer.target.slp, optimizer.rng
    if not (modes := optimizer.fit_distinct_modes(points, 1)):
        raise Unsuitable("optimization found no point of positive density")
    best, domain = modes[0], FundamentalDomain.find(optimizer, modes[0])
    diffuse = []
    if slp.space.dimension <= MAX_SCAN_DIMENSION:
        rough = find_rough_coordinates(optimizer, best.mean)
        points = np.vstack([points, _perturb(optimizer, best, rough, domain is None)])
        groups = group_coordinates(optimizer, best.mean, rough.tolist())
        groups += [rough.tolist()] * (len(groups) > 1)
        diffuse = [_fit_diffuse_mode(optimizer, best, columns) for columns in groups]

    def add_modes(points: np.ndarray, log_range: float, max_count: int) -> list[Mode]:
        log_density = optimizer.evaluate(points)
        highest = max(log_density.max(), *(mode.log_density for mode in modes))
        points = points[log_density > highest - log_range]
        points = domain.fold(slp, points) if domain and len(points) else points
        return optimizer.fit_distinct_modes(points, max_count, modes)

    count, modes = 1, add_modes(points, _MAJOR_RANGE, MAX_MODE_COUNT)
    while count < len(modes) < MAX_MODE_COUNT:
        means, count = np.array([mode.mean for mode in modes]), len(modes)
        sums = (means[1:, None] + means[1:] - best.mean)[np.triu_indices(count - 1, 1)]
        if len(sums):
            modes = add_modes(rng.permutation(sums)[:4096], _MAJOR_RANGE, MAX_MODE_COUNT - count)
    if len(modes) >= MAX_MODE_COUNT:
        raise Unsuitable(f"it has over {MAX_MODE_COUNT} modes of like density")
    modes = add_modes(
        points, NEGLIGIBLE_LOG_RATIO, min(count_affordable_peaks(slp), MAX_MODE_COUNT // 2)
    )
    min_log_mass = max(mode.log_mass for mode in modes) - 2 * NEGLIGIBLE_LOG_RATIO
    return modes + [mode for mode in diffuse if mode.log_mass > min_log_mass], domain


def _fit_diffuse_mode(optimizer: Optimizer, mode: Mode, columns: list[int]) -> Mode:
    """Return the region where the component of `columns` fits noise, anywhere in their prior."""
    position = remove_components(optimizer, mode.mean, columns)[0]
    scales, log_density = optimizer.estimate_scales(position), float(optimizer.evaluate(position))
    position[columns] = optimizer.prior_medians[columns]
    scales[columns] = optimizer.prior_scales[columns]
    return Mode(position, np.diag(scales), log_density)


def _perturb(
    optimizer: Optimizer, mode: Mode, rough: np.ndarray, permutes_components: bool
) -> np.ndarray:
    """Return optima with one smooth coordinate redrawn, or with the rough ones permuted."""
    rng, dimension = optimizer.rng, len(mode.mean)
    is_rough = np.isin(np.arange(dimension), rough)
    is_redrawn = np.eye(dimension, dtype=bool)[np.resize(np.flatnonzero(~is_rough), _BATCH_SIZE)]
    starts = np.where(is_redrawn, optimizer.prior_positions[:_BATCH_SIZE], mode.mean)
    is_fixed = is_redrawn | is_rough
    if permutes_components and rough.size > 1:
        permuted = np.tile(mode.mean, (_BATCH_SIZE, 1))
        permuted[:, rough] = rng.permuted(permuted[:, rough], axis=1)
        permuted = np.unique(permuted, axis=0)
        starts = np.vstack([starts, permuted])
        is_fixed = np.vstack([is_fixed, np.broadcast_to(is_rough, permuted.shape)])
    starts = optimizer.complete(starts, is_fixed)
    return optimizer.maximize(np.vstack([mode.mean, starts]))
