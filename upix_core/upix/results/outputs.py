"""Extend draws of an SLP's latents to all of its named values."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from upix.graph import Node
from upix.sampling.draws import Draws
from upix.slp.pointwise import evaluate_at_draws
from upix.slp.slp import SLP


def get_named_nodes(slp: SLP) -> dict[str, Node | str]:
    nodes = {site.name: site.value for site in slp.sites if site.role in ("latent", "pinned")}
    return nodes | {output.name: output.value for output in slp.outputs}


def is_part_of(name: str, parent: str) -> bool:
    """Return whether `name` is `parent` or a component of it, as "return.mean" is of "return"."""
    return name == parent or name.startswith((f"{parent}.", f"{parent}["))


def add_outputs(slp: SLP, draws: Draws, keep: Collection[str] | None = None) -> Draws:
    """Return `draws` with pinned sites, deterministics and the return value, limited to `keep`."""
    requested = {
        name: node
        for name, node in get_named_nodes(slp).items()
        if keep is None or any(is_part_of(name, parent) for parent in keep)
    }
    values, derived = {}, {}
    for name, node in requested.items():
        if isinstance(node, str) or node.is_constant:
            fixed = np.asarray(node if isinstance(node, str) else node.value)
            values[name] = np.broadcast_to(fixed, (len(draws.weights), *fixed.shape))
        elif node.name in draws.values:
            # Copy, because a view would keep the draws of all other names in memory.
            copy = None if keep is None else True
            values[name] = np.array(draws.values[str(node.name)], copy=copy)
        else:
            derived[name] = node
    if derived:
        arrays = evaluate_at_draws(slp, list(derived.values()), draws.values)
        values |= zip(derived, arrays, strict=True)
    marginals = {name: pair for name, pair in draws.marginals.items() if name in requested}
    elements = {name: pair for name, pair in draws.elements.items() if name in requested}
    values = {name: values[name] for name in requested}
    return replace(draws, values=values, marginals=marginals, elements=elements)
