"""Tracing a graph for one batch element, with its tall matrices transposed.

A mixture has a matrix [datum, component]. XLA vectorizes along the last axis, so with no batch axis
it is several times quicker on the transpose.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from upix.graph.host import ELEMENTWISE
from upix.graph.node import Node, ancestors

_MIN_ROW_COUNT = 32
_REDUCTIONS: dict[str, Any] = {"reduce_sum": jnp.sum, "reduce_max": jnp.max, "reduce_min": jnp.min}


def trace_transposed(outputs: Sequence[Node], arguments: Mapping[Node, Any]) -> list[Any]:
    """Return the values of `outputs` in JAX. XLA drops each transpose that is not used."""
    values, transposes = dict(arguments), dict[Node, Any]()

    def get_transpose(node: Node) -> Any:
        return transposes[node] if node in transposes else values[node].T

    for node in ancestors(outputs, arguments):
        if not node.op:
            values[node] = node.value
            continue
        params, shape = node.op.params, node.shape
        is_tall = len(shape) == 2 and shape[0] >= max(_MIN_ROW_COUNT, shape[1] + 1)
        if is_tall and node.kind in ELEMENTWISE:
            transposes[node] = node.op.bind(*map(get_transpose, node.inputs))
        elif is_tall and node.kind == "broadcast_in_dim":
            axes = sorted(1 - axis for axis in params["broadcast_dimensions"])
            transposes[node] = lax.broadcast_in_dim(
                get_transpose(node.inputs[0]), shape[::-1], axes
            )
        elif node.kind in _REDUCTIONS and node.inputs[0] in transposes:
            # Fused into a reduction over more than a few rows, an exponential is not vectorized.
            operand = lax.optimization_barrier(transposes[node.inputs[0]])
            reduced = _REDUCTIONS[node.kind](operand, [1 - x for x in params["axes"]])
            values[node] = reduced.astype(node.dtype)
        else:
            values[node] = node.op.bind(*(values[source] for source in node.inputs))
        if node in transposes:
            values[node] = transposes[node].T
    return [values[node] for node in outputs]
