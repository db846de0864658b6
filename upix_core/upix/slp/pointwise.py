"""The log likelihood of each observation at each draw, as cross-validation needs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from upix.graph import Node, Program
from upix.slp.slp import SLP
from upix.staging.distribution import compute_checked_log_density
from upix.staging.statements import Site
from upix.staging.supports import get_mask, unwrap


def evaluate_at_draws(
    slp: SLP, nodes: Sequence[Node], values: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """Evaluate `nodes` at draws of the latents, batch axis first; one draw if there are none."""
    program = Program([site.value for site in slp.latents], nodes)
    arrays = [values[site.name] for site in slp.latents]
    draw_count = len(arrays[0]) if arrays else 1
    compiled = (
        program.cost(draw_count, False) > program.cost(draw_count, True) + program.compile_cost
    )
    return program(*arrays, compiled=compiled)


def pointwise_log_likelihood(
    slp: SLP, values: Mapping[str, np.ndarray], roles: Sequence[str] = ("observed",)
) -> dict[str, np.ndarray]:
    """Return log p(observation | draw) for each observed site, of shape (draws, *batch shape).

    `values` holds draws of the SLP's latents; with no latents there is one draw. A site with
    observations that a fixed mask hides is flattened to the others. Add "factor" to `roles` for
    the factors too. Call it with 64-bit JAX, as holds inside a run.
    """
    # A masked or scaled latent has a factor of its own name, which is a part of its prior.
    priors = {site.name for site in slp.sites if site.role in ("latent", "pinned")}
    priors |= {output.name for output in slp.outputs}
    sites = [site for site in slp.sites if site.role in roles and site.name not in priors]
    terms = evaluate_at_draws(slp, [site.log_prob for site in sites], values) if sites else []
    return {site.name: _drop_masked(site, term) for site, term in zip(sites, terms, strict=True)}


def build_checked_log_prob(site: Site) -> Node:
    """Return `site.log_prob` for any value: that of a continuous latent assumes its support."""
    if site.role != "latent" or site.is_discrete:
        return site.log_prob
    return site.prior.call(compute_checked_log_density, site.value)


def find_counted_terms(distribution: Any) -> Any:
    """Return which batch elements have at least one element that no mask hides."""
    mask = get_mask(distribution)
    event_dim = distribution.event_dim - unwrap(distribution).event_dim
    return mask.any(tuple(range(-min(event_dim, mask.ndim), 0)))


def _drop_masked(site: Site, term: np.ndarray) -> np.ndarray:
    mask = site.distribution.call(find_counted_terms) if site.distribution else None
    if mask is None or not mask.is_constant or mask.value.all():
        return term
    is_counted: np.ndarray = np.broadcast_to(mask.value, term.shape[1:])
    return term[:, is_counted]
