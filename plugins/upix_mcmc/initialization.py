"""Overdispersed initial states for the chains, inside the SLP."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix import ModelError
from upix.analysis import draw_site
from upix.api import (
    SLP,
    Estimate,
    Evidence,
    Meter,
    Particles,
    Site,
    Target,
    Values,
    draw_prior,
    normalised,
    resample_systematic,
    validate_slp,
)
from upix.graph import Node
from upix_estimators import average_evidences
from upix_importance import fit_unimodal, is_laplace_applicable
from upix_numerics import Preconditioner
from upix_tempering import SMCSampler, TemperingConfig

#: Above this dimension gradient-free moves mix too slowly, in SMC initialization and in chains.
MAX_GRADIENT_FREE_DIMENSION = 64


@dataclass(frozen=True)
class Initialization:
    """The chains' initial states, and the by-products of computing them."""

    particles: Particles
    #: For each chain, its island. Chains from one island share ancestors, and so modes.
    islands: np.ndarray | None = None
    evidence: Evidence | None = None
    #: A larger posterior sample, for tuning the kernel.
    positions: np.ndarray | None = None
    #: Set if SMC stopped early: an upper bound on log Z below `log_evidence_threshold`.
    log_upper_bound: float | None = None
    #: If optimization found a single mode, the ESS per draw of its Laplace fit.
    laplace_ess_fraction: float | None = None


def initialize_chains(
    slp: SLP,
    chain_count: int,
    initial_values: Mapping[str, Any] | None,
    log_evidence_threshold: float,
    meter: Meter,
    rng: np.random.Generator,
) -> Initialization | Estimate:
    """Return initial states, or the SLP's estimate if no point with positive density was found."""
    values = draw_candidates(slp, chain_count, initial_values, rng)
    if (
        not initial_values
        and is_laplace_applicable(slp)
        and (start := _initialize_by_laplace(slp, chain_count, meter, rng))
    ):
        return start
    if initial_values or slp.space.dimension > MAX_GRADIENT_FREE_DIMENSION:
        particles = Target.of(slp, meter).evaluate(slp.space.unconstrain(values))
        finite_indices = np.flatnonzero(particles.log_prior + particles.log_likelihood > -np.inf)
        if len(finite_indices) >= chain_count:
            # Chains do not return from the extreme draws of a vague prior.
            best = np.argsort(-particles.log_likelihood[finite_indices], kind="stable")[
                :chain_count
            ]
            return Initialization(particles.take(finite_indices[best]))
        if initial_values and len(finite_indices):
            return Initialization(particles.take(np.resize(finite_indices, chain_count)))
        # `initial_values` are impossible in this SLP, so they are ignored.
    return _initialize_by_smc(slp, chain_count, log_evidence_threshold, meter, rng)


def draw_candidates(
    slp: SLP, chain_count: int, initial_values: Mapping[str, Any] | None, rng: np.random.Generator
) -> Values:
    """Return validated prior draws, from which to choose `chain_count` initial states."""
    draw_count = max(2 * chain_count, int(np.clip(2**17 // slp.space.dimension, 16, 1024)))
    values = (
        _draw_with_initial_values(slp, initial_values, draw_count, rng)
        if initial_values
        else draw_prior(slp.latents, draw_count, rng)
    )
    validate_slp(slp, values)
    return values


def _draw_with_initial_values(
    slp: SLP, initial_values: Mapping[str, Any], draw_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw from the prior, with the sites in `initial_values` fixed."""
    node_values: dict[Node, Any] = {}
    for site in slp.latents:
        if not _has_initial_value(site, initial_values):
            node_values[site.value] = draw_site(site, node_values, draw_count, rng)
            continue
        value = np.asarray(initial_values[site.name], site.value.dtype)[..., None]
        node_values[site.value] = np.broadcast_to(value, (*site.value.shape, draw_count))
    values = {site.name: np.moveaxis(node_values[site.value], -1, 0) for site in slp.latents}
    if not slp.path:
        (positions,) = slp.space.unconstrainer(*values.values())
        matched = {site.name for site in slp.latents if _has_initial_value(site, initial_values)}
        for name in initial_values:
            if name not in matched:
                raise ModelError(f"start gives {name!r}, but no latent has that name and shape.")
            if np.isnan(positions[:, slp.space.slices[name]]).any(axis=1).all():
                raise ModelError(f"start puts {name!r} outside its support.")
    return values


def _has_initial_value(site: Site, values: Mapping[str, Any]) -> bool:
    return site.name in values and np.shape(values[site.name]) in ((), site.value.shape)


def _initialize_by_laplace(
    slp: SLP, chain_count: int, meter: Meter, rng: np.random.Generator
) -> Initialization | None:
    """Initialize by importance resampling from a Laplace fit, if there is a single mode."""
    target = Target.of(slp, meter)
    if not (laplace_fit := fit_unimodal(target, meter, rng)):
        return None
    noise = rng.standard_normal((max(2 * chain_count, 4096), slp.space.dimension))
    # Whitened, so that the sample moments of `positions` are those of the Laplace fit.
    noise = Preconditioner.fit(noise).whiten(noise)
    positions = laplace_fit.mean + laplace_fit.unwhiten(noise)
    particles = target.evaluate(positions[: max(2 * chain_count, 512)])
    weights = normalised(
        target.log_density(particles) + (noise[: len(particles.position)] ** 2).sum(1) / 2
    )
    if np.count_nonzero(weights) < chain_count:
        return None
    # Without replacement, so that the initial states are distinct.
    indices = rng.choice(len(weights), chain_count, replace=False, p=weights)
    ess_fraction = 1 / (weights @ weights) / len(weights)
    return Initialization(
        particles.take(indices), positions=positions, laplace_ess_fraction=ess_fraction
    )


def _initialize_by_smc(
    slp: SLP,
    chain_count: int,
    log_evidence_threshold: float,
    meter: Meter,
    rng: np.random.Generator,
) -> Initialization | Estimate:
    """Initialize by resampling a short SMC run, or return its estimate if that is zero."""
    island_count = 8 if chain_count <= 128 else 32
    is_cheap = slp.densities.joint.cost(4096, False) < 4096 * 2000
    island_size = max(64 if is_cheap and island_count == 8 else 16, 2 * chain_count // island_count)
    config = TemperingConfig(island_count, island_size, target_ess=0.35, max_steps=40)
    run = SMCSampler(slp, None, config, meter, rng).run_adaptively(log_evidence_threshold)
    if run.log_evidence == -math.inf:
        return run.zero_estimate
    posterior = run.posterior
    # Shuffled within each island, so that systematic resampling mixes the lineages.
    order = np.argsort(posterior.groups + rng.random(len(posterior.groups)))
    indices, tuning_indices = (
        order[resample_systematic(posterior.weights[order], n, rng)] for n in (chain_count, 4096)
    )
    return Initialization(
        posterior.particles.take(indices),
        np.unique(posterior.groups[indices], return_inverse=True)[1],
        average_evidences(run.log_evidences),
        posterior.particles.position[tuning_indices],
        run.log_upper_bound,
    )
