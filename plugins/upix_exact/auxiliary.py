"""Decompose wide factors by making integer partial results into auxiliary variables.

A factor on the sum of 40 dice has 6⁴⁰ entries. With each partial sum as a variable, tied to the
previous one by a deterministic factor, the graph is a chain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.api import Meter, Site
from upix.graph import Node, apply, derive, rewrite, variable
from upix_exact.grids import MAX_ENTRIES, Domains, Grid, Variables

_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "maximum",
    "reduce_or": "maximum",
    "reduce_min": "minimum",
    "reduce_and": "minimum",
}


def add_auxiliary_variables(
    domains: Domains, nodes: Sequence[Node], memo: dict[Node, Node], min_states: int = 64
) -> list[Node]:
    """Return terms equivalent to `nodes` over auxiliary variables, which are added to `domains`.

    `memo` is filled for `substitute`. Nodes with under `min_states` joint states are unchanged.
    """
    constraints: list[Node] = []

    def rewrite_node(node: Node, inputs: list[Node]) -> Node:
        assert node.op
        node = derive(node.op, inputs, node.aval)
        is_reduction = node.kind in _REDUCTIONS and node.inputs[0].size > 2 * node.size
        if isinstance(node.aval, tuple) or not (is_reduction or node.size == 1):
            return node
        scope = max(_get_free_scopes(domains, node), key=domains.count_states)
        if len(scope) < 2 or (state_count := domains.count_states(scope)) < min_states:
            return node
        axes = tuple(node.op.params["axes"]) if node.op and is_reduction else ()
        operands = apply(_flatten_reduction, node.inputs[0] if axes else node, static=(axes,))
        if (bounds := _compute_integer_bounds(domains, operands)) is None:
            return node
        ufunc = _REDUCTIONS[node.kind] if axes else "add"
        low, high = (getattr(np, ufunc).accumulate(side, axis=1) for side in bounds)
        if (width := int((high - low).max()) + 1) > MAX_ENTRIES or 4 * width > 3 * state_count:
            return node
        first = domains.get_sites(scope)[0]
        partials = variable(("intermediate", len(domains.size)), operands.shape, np.int64)
        # It takes the name of a parent site, for use in error messages.
        domains.add(Site(first.name, "latent", partials, None, first.source), low, high)
        constraints.append(apply(_log_recurrence_indicator, partials, operands, static=(ufunc,)))
        return apply(_take_last, partials, static=(node.shape, node.dtype))

    return rewrite(nodes, rewrite_node, memo) + constraints


def _get_free_scopes(domains: Domains, node: Node) -> list[Variables]:
    return list(map(domains.select_free, dict.fromkeys(domains.dependence.scopes(node).flat)))


def _compute_integer_bounds(domains: Domains, node: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the minimum and maximum of each element, or None if non-integer or too costly."""
    scopes = _get_free_scopes(domains, node)
    if max(map(domains.count_states, scopes)) * node.size > MAX_ENTRIES // 64:
        return None
    grid = Grid(domains, scopes)
    if grid.row_count * node.size > MAX_ENTRIES // 64:
        return None
    values = grid.evaluate(node, Meter()).astype(float)
    if not ((values == values.round()) & (np.abs(values) < 2**24)).all():
        return None
    return values.min(axis=0).astype(np.int64), values.max(axis=0).astype(np.int64)


def _flatten_reduction(axes: tuple[int, ...], array: Any) -> Any:
    """Reshape `array` into a matrix with one row per output of a reduction over `axes`."""
    length = math.prod(array.shape[axis] for axis in axes)
    return jnp.moveaxis(array, axes, range(array.ndim - len(axes), array.ndim)).reshape(-1, length)


def _log_recurrence_indicator(ufunc: str, partials: Any, operands: Any) -> Any:
    updated = getattr(jnp, ufunc)(partials[:, :-1], operands[:, 1:].astype(int))
    expected = jnp.concatenate([operands[:, :1].astype(int), updated], axis=1)
    return jnp.where(partials == expected, 0.0, -jnp.inf)


def _take_last(shape: tuple[int, ...], dtype: Any, partials: Any) -> Any:
    return partials[:, -1].reshape(shape).astype(dtype)
