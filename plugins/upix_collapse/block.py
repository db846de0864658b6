"""A block: sites that are treated together as one vector θ, and the result of eliminating it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.analysis import compute_bounds, unwrap
from upix.api import SLP, Site, Values
from upix.graph import (
    Node,
    ancestors,
    broadcast_node,
    constant,
    record,
    reshape_node,
    substitute,
    take_rows,
)


class Block:
    """The elements of `sites`, flattened in order."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        ends = np.cumsum([0, *(site.value.size for site in sites)])
        self.size = int(ends[-1])
        #: For each site's variable, the index in θ of each of its elements.
        self.indices = {
            site.value: start + np.arange(site.value.size).reshape(site.value.shape)
            for site, start in zip(sites, ends, strict=False)
        }

    @cached_property
    def bounds(self) -> tuple[Node, Node]:
        """The lower and upper end of the support of each element."""
        pairs = [site.prior.call(compute_bounds) for site in self.sites]
        low, high = (self.join_nodes(side) for side in zip(*pairs, strict=True))
        return low, high

    @property
    def is_unbounded(self) -> bool:
        return all(x.is_constant and np.isinf(x.value).all() for x in self.bounds)

    def evaluate_at(self, output: Node, vector: Node) -> Node:
        """Return `output` where θ is `vector`."""
        values = {
            node: reshape_node(take_rows(vector, indices.ravel()), node.shape)
            for node, indices in self.indices.items()
        }
        return substitute([output], values)[0]

    def join_nodes(self, nodes: Sequence[Node]) -> Node:
        """Return as one vector `nodes`, each of which broadcasts to the shape of its site."""
        parts = [
            reshape_node(broadcast_node(node, site.value.shape), (site.value.size,))
            for node, site in zip(nodes, self.sites, strict=True)
        ]
        if all(part.is_constant for part in parts):
            return constant(np.concatenate([part.value for part in parts]))
        return parts[0] if len(parts) == 1 else record(jnp.concatenate, parts)

    def split_values(self, vectors: np.ndarray) -> Values:
        """Return the values of the sites, given θ with a leading batch axis."""
        return {site.name: vectors[:, self.indices[site.value]] for site in self.sites}


@dataclass(frozen=True)
class Elimination:
    """What replaces the prior of a block and every other term that depends on it."""

    log_factors: Sequence[Node]
    #: Functions of the latents that remain.
    parameters: Sequence[Node]
    #: Maps a random generator and the values of `parameters` to θ, all with a leading batch axis.
    draw: Callable[..., Any]


def find_blocks(slp: SLP) -> list[Block]:
    """Partition the latents: a block is from one loop, or of one family and concatenated."""
    stems = {site.value: get_stem(site.name) for site in slp.latents}
    families = {stems[site.value]: type(unwrap(site.prior.build())) for site in slp.latents}
    roots = {stem: stem for stem in stems.values()}
    for node in ancestors(x for site in slp.sites for x in site.nodes):
        if node.kind in ("concatenate", "stack") and all(x in stems for x in node.inputs):
            stems[node], joined = stems[node.inputs[0]], {roots[stems[x]] for x in node.inputs}
            if len({families[root] for root in joined}) == 1:
                roots = {stem: min(joined) if x in joined else x for stem, x in roots.items()}
        elif node.kind in ("broadcast_in_dim", "gather", "reshape") and node.inputs[0] in stems:
            stems[node] = stems[node.inputs[0]]
    groups: defaultdict[str, list[Site]] = defaultdict(list)
    for site in slp.latents:
        groups[roots[stems[site.value]]].append(site)
    return [Block(sites) for sites in groups.values()]


def find_dependents(outputs: Iterable[Node], variables: Iterable[Node]) -> set[Node]:
    """Return `variables` and the ancestors of `outputs` that depend on any of them."""
    dependents = set(variables)
    for node in ancestors(outputs):
        if not dependents.isdisjoint(node.inputs):
            dependents.add(node)
    return dependents


def get_stem(name: str) -> str:
    """Return what the names of the sites of one loop share: `level_#` for `level_12`."""
    return re.sub(r"\d+", "#", name)


def is_reweighted(site: Site) -> bool:
    """Return whether a scale or mask applies to the log density of `site`."""
    distribution = site.prior.build()
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return bool(site.scale) or distribution is not unwrap(distribution)
