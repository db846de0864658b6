"""Computing a log density in single precision, with its terms summed in double precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from upix.graph.host import ELEMENTWISE
from upix.graph.node import Node, Op, rewrite
from upix.graph.primitives.movements import MOVEMENTS
from upix.graph.recording.broadcasting import cast_node
from upix.graph.recording.derivation import derive
from upix.graph.recording.tracer import apply

# The operations between the terms of a log density and its total.
_SUMS = frozenset({"add", "sub", "neg", "reduce_sum", "select_n"})
# These accept both precisions. Any other operation, such as a loop, stays as it was recorded.
_POLYMORPHIC = ELEMENTWISE - {"convert_element_type"} | MOVEMENTS | {
    "cholesky", "cumsum", "dot_general", "pad", "reduce_max", "reduce_min", "reduce_prod",
    "reduce_sum", "triangular_solve",
}  # fmt: skip


def convert_to_single_precision(outputs: Sequence[Node]) -> list[Node]:
    """Return `outputs` with unchanged dtypes, computed in float32 except for the final sums."""
    sums, frontier = set(), list(outputs)
    while frontier:
        node = frontier.pop()
        if node.kind in _SUMS and node.dtype == np.float64 and node not in sums:
            sums.add(node)
            frontier += node.inputs

    def lower_precision(node: Node, inputs: list[Node]) -> Node:
        assert node.op
        if node.kind in _POLYMORPHIC and node not in sums and any(map(_is_float64, node.inputs)):
            float32_inputs = [
                cast_node(new, np.float32) if _is_float64(old) else new
                for old, new in zip(node.inputs, inputs, strict=True)
            ]
            return apply(_bind_op, *float32_inputs, static=(node.op,))
        return derive(node.op, list(map(_restore_dtype, inputs, node.inputs)), node.aval)

    return list(map(_restore_dtype, rewrite(outputs, lower_precision, {}), outputs))


def _is_float64(node: Node) -> bool:
    return not isinstance(node.aval, tuple) and node.dtype == np.float64


def _restore_dtype(new: Node, old: Node) -> Node:
    return cast_node(new, np.float64) if _is_float64(old) else new


def _bind_op(op: Op, *values: Any) -> Any:
    if op.name == "dot_general":
        # By default a GPU would multiply with ten bits of each mantissa.
        left, right = values
        return jax.lax.dot_general(left, right, op.params["dimension_numbers"], precision="highest")
    return op.bind(*values)
