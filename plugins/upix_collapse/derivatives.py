"""Forward-mode differentiation of an elementwise expression, as another such expression."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from upix.graph import Node, Op, ancestors, map_elementwise
from upix_collapse.polynomials import ONE, ZERO, add_nodes


def differentiate(expression: Node, argument: Node) -> Node:
    """Return the derivative of each element of `expression` in that element of `argument`."""
    tangents = {argument: ONE}
    for node in ancestors([expression]):
        active = [i for i, source in enumerate(node.inputs) if source in tangents]
        if not active or node.dtype.kind != "f":
            continue
        parts = [
            map_elementwise(_get_jvp(node.op, i), tangents[node.inputs[i]], *node.inputs)
            for i in active
        ]
        if (tangent := add_nodes(parts)) is not ZERO:
            tangents[node] = tangent
    return tangents.get(expression, ZERO)


@functools.lru_cache(maxsize=256)
def _get_jvp(op: Op, index: int) -> Callable[..., Any]:
    def compute_tangent(tangent: Any, *operands: Any) -> Any:
        def apply_op(operand: Any) -> Any:
            return op.bind(*operands[:index], operand, *operands[index + 1 :])

        return jax.jvp(apply_op, [operands[index]], [tangent.astype(operands[index].dtype)])[1]

    return compute_tangent
