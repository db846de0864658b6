"""Annealing paths that add data: in batches (Chopin 2002), or to an earlier run's posterior."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.analysis import Guard
from upix.api import SLP, Meter, Site, Target
from upix.graph import Node, Program, apply, rolled_sum, substitute
from upix_numerics import mask_invalid
from upix_smc.prefix import ObservationSequence


def create_data_path(slp: SLP, stage_count: int, meter: Meter) -> list[Target]:
    """Return one segment for each batch, with earlier data in its prior term.

    Its likelihood term is the batch. Guards, factors and pinned sites belong to the first batch.
    """
    series = [ObservationSequence(site) for site in slp.sites if site.role == "observed"]
    total = sum(data.length for data in series)
    even_boundaries = np.linspace(0, total, min(stage_count, total) + 1)
    boundaries = np.unique(even_boundaries.round().astype(int)).tolist()
    if len(boundaries) < 3:
        return [Target.of(slp, meter)]
    others = [site for site in slp.sites if site.role in ("factor", "pinned")]
    log_prior, other_terms = _create_joint(slp, [*slp.guards, *others])
    segments = []
    for start, stop in itertools.pairwise(boundaries):
        parts = _split_terms(series, start, stop)
        past_terms, batch_terms = (substitute(terms, slp.space.mapping[0]) for terms in parts)
        (past_terms if start else batch_terms).append(other_terms)
        log_past = rolled_sum([log_prior, *past_terms])
        segments.append(_create_target(slp, log_past, rolled_sum(batch_terms), meter))
    return segments


def create_update_segment(slp: SLP, earlier: SLP, meter: Meter) -> Target:
    """Return the segment from the posterior of `earlier` to that of `slp`, which extends it."""
    evidence = [site for site in earlier.sites if site.role != "latent"]
    log_prior, before = _create_joint(slp, [*earlier.guards, *evidence])
    added = apply(jnp.subtract, slp.densities.joint.outputs[1], before)
    return _create_target(slp, apply(jnp.add, log_prior, before), added, meter)


def _split_terms(
    series: Sequence[ObservationSequence], start: int, stop: int
) -> tuple[list[Node], list[Node]]:
    """Return the log density terms of the data before `start`, and from `start` to `stop`."""
    past_terms: list[Node] = []
    batch_terms: list[Node] = []
    for data in (data for data in series if data.length):
        if stop <= 0:
            break
        terms = data.get_terms(min(stop, data.length))
        if 0 < start < data.length:
            before, after = apply(_split_array, terms, static=(start,))
            past_terms.append(before)
            batch_terms.append(after)
        else:
            (past_terms if start > 0 else batch_terms).append(terms)
        start, stop = start - data.length, stop - data.length
    return past_terms, batch_terms


def _split_array(index: int, terms: Any) -> tuple[Any, Any]:
    return terms[:index], terms[index:]


def _create_joint(slp: SLP, evidence: Sequence[Guard | Site]) -> list[Node]:
    """Return the log prior and log likelihood of `slp`, conditioned on `evidence` only."""
    reduced = SLP(slp.registry, None, slp.path, (*slp.latents, *evidence), ())
    return reduced.densities.joint.outputs


def _create_target(slp: SLP, log_prior: Node, log_likelihood: Node, meter: Meter) -> Target:
    outputs = [apply(mask_invalid, x) for x in (log_prior, log_likelihood)]
    return Target.of(slp, meter, Program([slp.space.position], outputs))
