"""Reducing a residual sum of squares to its sufficient statistics.

For a constant n × p matrix A = QR, ‖A w‖² = ‖R w‖², which has p terms instead of n. The columns of
A are the data and the predictors of a linear model.
"""

from __future__ import annotations

import numpy as np

from upix.graph.node import Node, ancestors, constant, get_aval
from upix.graph.recording.derivation import derive
from upix.graph.runtime.passes.builders import build_elementwise, strip_broadcast

# The factorization is repaid only if it shortens the residual by about this factor.
_MIN_ROWS_PER_COLUMN = 4
# The column that a scalar term multiplies.
_ONE = constant(1.0)


def compress_residual(residual: Node, shared: set[Node]) -> Node:
    """Return a shorter vector of the same norm, or `residual` itself.

    It must be a linear combination of constant vectors and of the columns of constant matrices.
    No part of it may be in `shared`, since such a part is computed anyway.
    """
    is_vector = len(residual.shape) == 1 and residual.dtype == np.float64
    if not is_vector or not (operations := _list_linear_operations(residual, shared)):
        return residual
    operands = (x for node in operations for x in _list_linear_operands(node))
    blocks = {
        x: np.broadcast_to(x.value, (residual.size, *x.shape[1:])).reshape(residual.size, -1)
        for x in (x if x.shape else _ONE for x in operands)
        if x.is_constant
    }
    widths = [block.shape[1] for block in blocks.values()]
    if not 1 < sum(widths) <= residual.size / _MIN_ROWS_PER_COLUMN:
        return residual
    if not np.isfinite(matrix := np.hstack(list(blocks.values()))).all():
        return residual
    parts = np.split(np.linalg.qr(matrix, mode="r"), np.cumsum(widths)[:-1], axis=1)
    short = {
        node: constant(part.reshape(len(part), *node.shape[1:]))
        for node, part in zip(blocks, parts, strict=True)
    }

    def shorten(node: Node) -> Node:
        return short[node] if node.shape else build_elementwise("mul", short[_ONE], node)

    for node in operations:
        assert node.op
        inputs = [shorten(x) for x in _list_linear_operands(node)]
        if node.kind == "dot_general":
            inputs.append(node.inputs[1])
        elif node.kind in ("mul", "div"):
            inputs += [x for x in map(strip_broadcast, node.inputs) if not x.shape]
        short[node] = derive(node.op, inputs, get_aval((sum(widths),), node.dtype))
    return short[residual]


def _list_linear_operations(residual: Node, shared: set[Node]) -> list[Node]:
    """Return the vector operations of `residual` in topological order; none if one is nonlinear."""
    found, pending = set(), [residual]
    while pending:
        if (node := pending.pop()).shape and not node.is_constant:
            operands = _list_linear_operands(node)
            if not operands or node in shared or node.shape != residual.shape:
                return []
            found.add(node)
            pending += operands
    return [node for node in ancestors([residual]) if node in found]


def _list_linear_operands(node: Node) -> list[Node]:
    """Return the operands whose rows `node` is linear in; none for any other operation."""
    operands = [strip_broadcast(x) for x in node.inputs]
    if node.kind in ("add", "sub", "neg"):
        return operands
    if node.kind in ("mul", "div") and not operands[1].shape:
        return operands[:1]
    if node.kind == "mul" and not operands[0].shape:
        return operands[1:]
    if node.op and node.kind == "dot_general" and (matrix := node.inputs[0]).is_constant:
        is_product = node.op.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
        return [matrix] if is_product and len(matrix.shape) == 2 else []
    return []
