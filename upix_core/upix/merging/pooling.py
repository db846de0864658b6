"""One term for many sites of i.i.d. data, whose lengths may differ, as in the leaves of a tree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from upix.graph import Node, apply, constant, take_rows
from upix.merging.activity import mask_rows
from upix.slp.loops import repeat_sites
from upix.staging.distribution import StagedDistribution
from upix.staging.statements import Site
from upix.staging.supports import has_mask, unwrap


def reduce_to_scalar(site: Site) -> Site:
    """Return `site` with one placeholder observation if its data are i.i.d., or else `site`."""
    if site.role != "observed" or site.scale or not site.value.is_constant or not site.value.shape:
        return site
    if site.prior.form.has_user_code or any(x.shape for x in site.prior.parameters):
        return site
    distribution = site.prior.build()
    if has_mask(distribution) or unwrap(distribution).shape():
        return site
    if np.broadcast_shapes(distribution.shape(), site.value.shape) != site.value.shape:
        return site
    placeholder = constant(np.zeros((), site.value.dtype))
    return replace(
        site, value=placeholder, distribution=StagedDistribution.of(unwrap(distribution))
    )


def build_pooled_term(stacked: Site, data: Sequence[np.ndarray], flags: Node) -> Node:
    """Return the log density of each distinct value of each of `data`, times its multiplicity.

    Row i of `stacked` has the distribution of `data[i]`, which counts only where `flags[i]` holds.
    """
    values, counts = zip(*(np.unique(x, return_counts=True) for x in data), strict=True)
    rows = np.repeat(np.arange(len(data)), list(map(len, values)))
    if not rows.size:
        return constant(0.0)
    log_probs = repeat_sites(stacked, rows, constant(np.concatenate(values))).log_prob
    terms = apply(jnp.multiply, log_probs, constant(np.concatenate(counts).astype(float)))
    return mask_rows(take_rows(flags, rows), terms)
