"""NaN in data that a mask or `jnp.where` hides from the log density but not from its gradient."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from upix.graph import Node, ancestors, constant, evaluate
from upix.graph.primitives.callbacks import CALLBACKS
from upix.slp.prior import draw_prior
from upix.staging.statements import Site

_DRAW_COUNT = 16
# These may turn NaN into a number, so the model may rely on it.
_INSPECTING_PRIMITIVES = ("sort", "scan", "while", "cond", *CALLBACKS)


def fill_hidden_nans(sites: Sequence[Site], latents: Sequence[Site]) -> Sequence[Site]:
    """Return `sites` with each NaN in their data replaced by another element of the same array.

    Reverse-mode differentiation multiplies a hidden element by zero, which leaves it NaN. The data
    stay as they are if a NaN reaches the log density at prior draws of `latents`, or if the model
    inspects values computed from them, as `jnp.nansum` does.
    """
    nodes = ancestors(node for site in sites for node in site.nodes)
    replacements = {}
    for node in nodes:
        if node.is_constant and node.size > 1 and node.dtype.kind == "f":
            is_nan = np.isnan(node.value)
            if is_nan.any() and not is_nan.all() and not _is_inspected(node, nodes):
                filled = np.where(is_nan, node.value[~is_nan][0], node.value)
                replacements[node] = constant(filled)
    if not replacements:
        return sites
    filled_sites = [site.given(replacements) for site in sites]
    draws = draw_prior(latents, _DRAW_COUNT, np.random.default_rng(0))
    known = {site.value: np.moveaxis(draws[site.name], 0, -1) for site in latents}
    old, new = (evaluate([x.log_prob for x in side], known) for side in (sites, filled_sites))
    is_hidden = all((np.isnan(a) == np.isnan(b)).all() for a, b in zip(old, new, strict=True))
    return filled_sites if is_hidden else sites


def _is_inspected(data: Node, nodes: list[Node]) -> bool:
    descendants = {data}
    for node in nodes:
        if not descendants.isdisjoint(node.inputs):
            is_float = isinstance(node.aval, tuple) or node.dtype.kind == "f"
            if not is_float or node.kind in _INSPECTING_PRIMITIVES:
                return True
            descendants.add(node)
    return False
