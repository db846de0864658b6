"""Dispersed initial states: chains in each SLP that a starting point or a prior run reaches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from upix import ModelError
from upix.analysis import draw_site
from upix.api import SLP, Estimate, Meter, Particles, Registry, Site, Target, run_with_values
from upix_estimators import get_trivial_estimate
from upix_jumps.involutive.routing import Bindings, draw_runs
from upix_mcmc import draw_candidates, initialize_chains

_MAX_SLP_COUNT = 32
_BATCH_SIZE, _BATCH_COUNT = 256, 4
# With this probability, a discrete scalar with a small support is drawn uniformly from it.
_UNIFORM_PROBABILITY, _MAX_SUPPORT_SIZE = 1 / 16, 16


def initialize_population(
    registry: Registry,
    starting_points: Sequence[tuple[Mapping[str, Any], float]],
    chain_count: int,
    meter: Meter,
    rng: np.random.Generator,
) -> tuple[list[tuple[SLP, Particles]], bool]:
    """Return `chain_count` states divided equally among SLPs, and whether any SLP was left out.

    The division ignores the SLPs' weights, so that chains which do not mix disagree.
    """
    candidates: dict[SLP, dict[str, Any]] = {}
    for trace, _ in sorted(starting_points, key=lambda point: -point[1])[:_MAX_SLP_COUNT]:
        slp, values = run_with_values(registry, trace, rng)
        candidates.setdefault(slp, {x.name: values[x.name] for x in slp.latents if x.name in trace})
    for slp in _find_slps(registry, meter, rng):
        candidates.setdefault(slp, {})
    slps = [slp for slp in candidates if slp.ending != "truncated"]
    max_count = min(_MAX_SLP_COUNT, chain_count // 2)
    group_size = math.ceil(chain_count / max(min(len(slps), max_count), 1))
    groups: list[tuple[SLP, Particles]] = []
    while slps and len(groups) < max_count:
        slp = slps.pop(0)
        if particles := _initialize_group(slp, candidates[slp], group_size, meter, rng):
            if slp.failure:
                raise slp.failure
            groups.append((slp, particles))
    if not groups:
        raise ModelError(
            f"No run of the model was found with positive probability, in {len(candidates)} SLP(s)."
        )
    sizes = np.bincount(np.arange(chain_count) % len(groups))
    return [
        (slp, particles.take(np.arange(size) % group_size))
        for (slp, particles), size in zip(groups, sizes, strict=True)
    ], bool(slps)


def _find_slps(registry: Registry, meter: Meter, rng: np.random.Generator) -> list[SLP]:
    """Return the SLPs of runs from a slightly flattened prior, by their highest log likelihood."""

    def draw_latent(site: Site, known: Bindings, draw_count: int) -> np.ndarray:
        draws = draw_site(site, known, draw_count, rng)
        if not site.is_discrete or site.value.shape:
            return draws
        low, high = site.bounds
        if not 0 < high - low < _MAX_SUPPORT_SIZE:
            return draws
        uniform = rng.integers(int(low), int(high) + 1, draw_count)
        return np.where(rng.random(draw_count) < _UNIFORM_PROBABILITY, uniform, draws)

    scores: dict[SLP, float] = {}
    for _ in range(_BATCH_COUNT):
        for slp, _, bindings in draw_runs(registry, {}, _BATCH_SIZE, draw_latent, meter.run):
            values = (np.moveaxis(bindings[site.value], -1, 0) for site in slp.latents)
            (log_likelihoods,) = meter.run(slp.densities.likelihood, *values)
            scores[slp] = np.fmax.reduce(log_likelihoods, initial=scores.get(slp, -np.inf))
        if len(scores) > _MAX_SLP_COUNT:
            break
    return sorted(scores, key=lambda slp: -scores[slp])


def _initialize_group(
    slp: SLP, values: Mapping[str, Any], size: int, meter: Meter, rng: np.random.Generator
) -> Particles | None:
    """Return `size` states in `slp`, or None if no point with positive density was found."""
    if trivial := get_trivial_estimate(slp):
        if trivial.log_evidence == -math.inf:
            return None
        return Target.of(slp, meter).evaluate(np.empty((size, 0)))
    if not values:
        draws = draw_candidates(slp, size, None, rng)
        particles = Target.of(slp, meter).evaluate(slp.space.unconstrain(draws))
        is_possible = particles.log_prior + particles.log_likelihood > -np.inf
        if is_possible.sum() >= size:
            # Importance resampling without replacement, by the Gumbel top-k trick.
            keys = np.where(is_possible, particles.log_likelihood, -np.inf)
            return particles.take(np.argsort(-keys - rng.gumbel(size=len(keys)))[:size])
    start = initialize_chains(slp, size, values, -math.inf, meter, rng)
    return None if isinstance(start, Estimate) else start.particles
