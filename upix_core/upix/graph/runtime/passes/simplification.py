"""Removing identity operations, and applying the others before broadcasts and table lookups."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from upix.graph.host import ELEMENTWISE, has_host_rule
from upix.graph.host.elementwise import is_nonzero_constant
from upix.graph.node import Node, constant, get_aval
from upix.graph.recording.derivation import derive
from upix.graph.runtime.passes.builders import (
    build_broadcast,
    build_reshape,
    build_take,
    get_host_op,
    get_scalar_value,
    strip_broadcast,
    strip_reshapes,
)
from upix.graph.runtime.passes.lookups import (
    find_common_lookup,
    resolve_lookup,
    shorten_scatter_add,
)


def simplify_operation(node: Node, inputs: list[Node]) -> Node:
    """Rebuild `node` on `inputs`, without identities and with broadcasts deferred."""
    assert node.op
    if node.kind in ("stop_gradient", "copy"):
        return inputs[0]
    params = node.op.params
    if node.kind == "squeeze" or (node.kind == "reshape" and params["dimensions"] is None):
        return build_reshape(inputs[0], node.shape)
    if node.kind not in ELEMENTWISE or not has_host_rule(node) or not node.size:
        node = derive(node.op, inputs, node.aval)
        if node.kind == "scatter-add":
            return shorten_scatter_add(node)
        source, indices = resolve_lookup(node) if node.kind == "gather" else (node, np.empty(0))
        return node if source is node else build_take(source, indices)
    inputs = [strip_broadcast(source) for source in inputs]
    if simplified := _apply_identities(node.kind, inputs):
        return build_broadcast(simplified, node.shape)
    op = get_host_op(node.kind, **{k: x for k, x in params.items() if k in ("y", "new_dtype")})
    if lookup := find_common_lookup(inputs):
        tables, indices = lookup
        table = derive(op, tables, get_aval(max(x.shape for x in tables), node.dtype))
        return build_broadcast(build_take(table, indices), node.shape)
    shape = np.broadcast_shapes(*(source.shape for source in inputs))
    return build_broadcast(derive(op, inputs, get_aval(shape, node.dtype)), node.shape)


def _apply_identities(kind: str, inputs: Sequence[Node]) -> Node | None:
    """Simplify what JAX and NumPyro emit for the sake of gradients, empty arrays and any dtype."""
    first = inputs[0]
    if kind == "max" and get_scalar_value(first) == -math.inf:
        return inputs[1]
    if kind == "rem" and first.dtype.kind == "i" and get_scalar_value(inputs[1]) == 1:
        return constant(np.zeros((), first.dtype))
    if (
        kind == "and"
        and first.dtype == bool
        and (scalars := [x for x in inputs if get_scalar_value(x) is not None])
    ):
        return inputs[first is scalars[0]] if scalars[0].value.all() else scalars[0]
    if kind == "select_n" and first.dtype == bool and get_scalar_value(first) is not None:
        return inputs[-1] if first.value.item() else inputs[1]
    if kind == "abs" and (total := strip_reshapes(first)).kind == "reduce_sum":
        return first if total.inputs[0].kind == "exp" and first.dtype.kind == "f" else None
    if kind == "select_n" and first.kind == "eq" and first.inputs == tuple(inputs[1:]):
        # where(x == c, c, x) is x, unless it changes the sign of a zero.
        return inputs[1] if any(map(is_nonzero_constant, first.inputs)) else None
    return None
