"""Attempts to refute a posterior sample, by finding a mode with mass where it has no draws."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from upix.api import (
    SLP,
    Meter,
    Particles,
    Request,
    StartingPoint,
    Target,
    Unsuitable,
    compute_log_mean,
    resample_systematic,
)
from upix_estimators import WeightedSample
from upix_importance.properties import is_log_concave
from upix_importance.search.domain import FundamentalDomain
from upix_importance.search.multistart import compute_excess_density, is_near_maximum, search_modes
from upix_importance.search.optimizer import Mode, Optimizer, create_mixture
from upix_importance.search.scans import MAX_SCAN_DIMENSION, may_oscillate, scan_rough_coordinates
from upix_numerics import LOW_DIMENSION, MAX_DENSE_DIMENSION, Preconditioner

# The share of a later visit's effort that goes to searching again, and the least that one costs.
_SEARCH_SHARE, _MIN_SEARCH_COST = 0.1, 1e8
# A sample of some hundred independent draws is all but certain to enter a region with this share.
_MIN_MISSED_SHARE = 0.02
# A mode that fits the data gains n log r on one that has r times its noise, and pays c in a normal
# log prior. It needs c < n log r to matter, and no barrier is left from β = 2 c / n < 2 log r.
_BETA = 64.0


def find_missed_modes(
    slp: SLP,
    known: Particles,
    log_evidence: float,
    request: Request,
    meter: Meter,
    rng: np.random.Generator,
    ends: Particles | None = None,
) -> list[Mode]:
    """Return modes that the equally weighted draws `known` miss.

    The search starts from the user's initial values, from the maximum of the likelihood, from scans
    of rough coordinates, and from `ends`, which are optimized prior draws. It costs about as much
    as the visit so far. Exchangeable copies of a mode count towards its mass.
    """
    if slp.space.dimension > MAX_DENSE_DIMENSION or is_near_maximum(slp, known.log_likelihood):
        return []
    is_external, starting_points = slp.densities.joint.external_call_count > 0, request.context
    if is_external and not starting_points:
        return []
    budget = math.inf if may_oscillate(slp) else max(meter.cost, _MIN_SEARCH_COST)
    dimension, target = slp.space.dimension, Target.of(slp, meter)
    # Probing the tails and testing for roughness each take about 32 points along each axis.
    is_affordable = slp.densities.joint.cost(32 * dimension, False) < budget / 4
    optimizer, frame = Optimizer(target, rng), Preconditioner.fit(known.position)

    def optimize_starts() -> np.ndarray:
        parts = [optimize_initial_values(optimizer, starting_points or (), known.position)]
        if not is_external:
            parts.append(_search_from_likelihood(optimizer, known, frame, is_affordable))
        return np.vstack([*parts, *([ends.position] if ends else [])])

    def test_points() -> list[Mode]:
        novel = _select_novel(optimizer, target.evaluate(points), known, frame)
        max_count = 4 if slp.space.dimension <= LOW_DIMENSION else 1
        modes = optimizer.fit_distinct_modes(novel, max_count)
        threshold = log_evidence + math.log(_MIN_MISSED_SHARE)
        return [x for x in modes if _estimate_missed_mass(optimizer, x, known) > threshold]

    points = meter.run_once(optimize_starts, rng)
    if dimension <= MAX_SCAN_DIMENSION and is_affordable and not is_external:
        best_known = known.position[target.log_density(known).argmax()]
        points = scan_rough_coordinates(optimizer, np.vstack([best_known, points]), budget, meter)
    return meter.run_once(test_points, rng) if len(points) else []


def search_again(
    slp: SLP,
    get_draws: Callable[[], tuple[np.ndarray, ...]],
    log_evidence: float,
    request: Request,
    rng: np.random.Generator,
) -> tuple[list[Mode], np.ndarray] | None:
    """Repeat the whole search from new random starts, for a tenth of the visit's effort.

    `get_draws` gives positions and weights first. Returns any missed modes, with resampled draws.
    """
    budget, meter = _SEARCH_SHARE * request.effort, request.meter()
    cost = _MIN_SEARCH_COST + slp.densities.joint.cost(2**14, False)
    for _ in range(int(budget / cost) if slp.space.dimension <= MAX_DENSE_DIMENSION else 0):
        positions, weights, *_ = get_draws()
        known = _resample(Target.of(slp, meter), positions, weights, rng)
        ends = search_modes(slp, known, meter, rng)
        if missed := find_missed_modes(slp, known, log_evidence, request, meter, rng, ends):
            return missed, known.position
        if meter.cost > budget:
            break
    return None


def check_for_missed_modes(
    slp: SLP,
    sample: WeightedSample,
    request: Request,
    meter: Meter,
    rng: np.random.Generator,
    is_pilot: bool,
) -> None:
    """Raise `Unsuitable` if a search finds a mode that the positions in `sample` miss."""
    if slp.space.dimension > MAX_DENSE_DIMENSION or is_log_concave(slp):
        return
    log_evidence = sample.log_mean_weight
    if is_pilot:
        known = _resample(Target.of(slp, meter), *sample.get_positions(), rng)
        is_missed = bool(find_missed_modes(slp, known, log_evidence, request, meter, rng))
    else:
        is_missed = bool(search_again(slp, sample.get_positions, log_evidence, request, rng))
    if is_missed:
        raise Unsuitable("a search found a mode that the proposal misses")


def _resample(
    target: Target, positions: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> Particles:
    """Return equally weighted draws: 512, or fewer where the density is expensive."""
    count = np.clip(512 * _MIN_SEARCH_COST / target.slp.densities.joint.cost(512, False), 64, 512)
    return target.evaluate(positions[resample_systematic(weights, int(count), rng)])


def insert_initial_values(
    slp: SLP, starting_points: Sequence[StartingPoint], positions: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `positions` with each of the user's dicts that fits `slp`, and the columns it sets."""
    space = slp.space
    for trace, _ in starting_points:
        given = {
            site.name: np.asarray(trace[site.name], site.value.dtype)
            for site in slp.latents
            if site.name in trace and np.shape(trace[site.name]) == site.value.shape
        }
        if not given or any(np.any(trace.get(name, x) != x) for name, x in slp.pinned.items()):
            continue
        values, is_given = space.constrain(positions), np.zeros(space.dimension, bool)
        for name, value in given.items():
            values[name] = np.repeat(value[None], len(positions), axis=0)
            is_given[space.slices[name]] = True
        yield space.unconstrain(values), is_given


def optimize_initial_values(
    optimizer: Optimizer, starting_points: Sequence[StartingPoint], others: np.ndarray
) -> np.ndarray:
    """Return the ends of optimization from those of the user's values that fit the SLP.

    Omitted sites start at prior draws and at rows of `others`, and are optimized first.
    """
    ends = [others[:0]]
    if starting_points:
        others = np.vstack([optimizer.rng.choice(others, 4), optimizer.prior_positions[:4]])
    for starts, is_fixed in insert_initial_values(optimizer.target.slp, starting_points, others):
        if np.count_nonzero(~is_fixed) <= LOW_DIMENSION:
            starts = optimizer.complete(starts, is_fixed)
        starts = starts[np.argsort(-optimizer.evaluate(starts))]
        ends.append(optimizer.maximize(optimizer.maximize(starts, is_fixed=is_fixed)))
    return np.vstack(ends)


def _search_from_likelihood(
    optimizer: Optimizer, known: Particles, frame: Preconditioner, probes_tails: bool
) -> np.ndarray:
    """Return the modes nearest to maxima of the likelihood that are far above those of `known`.

    With the prior tempered away, noise scales shrink and the other latents must explain the data.
    """
    if known.position.shape[1] > LOW_DIMENSION and not optimizer.has_gradient:
        return known.position[:0]
    # Under a normal posterior the maximum is above the mean by the variance.
    bound = known.log_likelihood.mean() + 2 * known.log_likelihood.var() + 2

    def select(points: np.ndarray) -> np.ndarray:
        return points[optimizer.target.evaluate(points).log_likelihood > bound]

    starts: np.ndarray = known.position[optimizer.rng.integers(len(known.position), size=2)]
    points = select(optimizer.maximize(starts, frame, _BETA))
    if probes_tails and len(distant := select(_probe_tails(optimizer, starts[0]))):
        points = np.vstack([points, optimizer.maximize(distant, None, _BETA)])
    return select(optimizer.maximize(points)) if len(points) else points


def _probe_tails(optimizer: Optimizer, position: np.ndarray) -> np.ndarray:
    """Return `position` moved far along the axis, and along all axes, where the likelihood rises.

    Against a prior with heavy tails, the pull of distant data is too weak for any moderate β.
    """
    target, multiples = optimizer.target, np.append(0, np.outer([1, -1], 3.0 ** np.arange(2, 17)))
    scales = optimizer.prior_scales * ~target.slp.space.is_discrete
    steps = multiples[:, None, None] * np.diag(scales)
    probes = target.evaluate((position + steps).reshape(-1, len(position)))
    log_likelihoods = np.where(probes.log_prior > -np.inf, probes.log_likelihood, -np.inf)
    table = log_likelihoods.reshape(steps.shape[:2])
    gains = table.max(axis=0) - table[0]
    best_steps = steps[table.argmax(axis=0), np.arange(len(position))]
    return position + np.array([best_steps[gains.argmax()], best_steps[gains > 1].sum(axis=0)])


def _select_novel(
    optimizer: Optimizer, points: Particles, known: Particles, frame: Preconditioner
) -> np.ndarray:
    """Return the points that are denser than `known` can be, or that a valley sets apart from it.

    The hill-valley test (Ursem 1999) is made on the segment to the nearest of `known`.
    """
    log_density = optimizer.target.log_density
    points = points.take(log_density(points) > np.median(log_density(known)))
    if not len(points.position):
        return points.position
    whitened = frame.whiten(known.position)
    distances = np.vecdot(whitened, whitened) - 2 * frame.whiten(points.position) @ whitened.T
    nearest = known.take(distances.argmin(axis=1))
    fractions = np.array([0.1, 0.3, 0.5, 0.7, 0.9])[:, None, None]
    inner = optimizer.evaluate(points.position + fractions * (nearest.position - points.position))
    has_valley = inner.min(axis=0) < np.minimum(log_density(points), log_density(nearest)) - 1
    is_denser = compute_excess_density(known, points) > 0
    return points.position[has_valley | is_denser]


def _estimate_missed_mass(optimizer: Optimizer, mode: Mode, known: Particles) -> float:
    """Estimate the mass in the largest ellipsoid around `mode` that holds none of `known`."""
    slp, mixture = optimizer.target.slp, create_mixture([mode])
    points = mixture.sample(512, optimizer.rng)
    positions = np.where(slp.space.is_discrete, points.round(), points)
    log_weights = optimizer.evaluate(positions) - mixture.log_density(points)
    others, distances = known.position, mode.compute_distances(positions)

    def sum_weights(others: np.ndarray) -> float:
        is_inside = distances < mode.compute_distances(others).min()
        return compute_log_mean(np.where(is_inside, log_weights, -np.inf))

    if sum_weights(others) > -np.inf and (domain := FundamentalDomain.find(optimizer, mode)):
        log_weights[~domain.contains(slp, positions)] = -np.inf
        return sum_weights(domain.fold(slp, others)) + domain.log_copy_count
    return sum_weights(others)
