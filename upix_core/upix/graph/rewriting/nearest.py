"""`argmin` and `argmax` over a short axis of a long array, as in a search for the nearest centre.

XLA reduces one output element at a time. A chain of selections over the candidates, with the long
axis last, uses vector instructions instead.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from upix.graph.host import ELEMENTWISE
from upix.graph.node import Node, Op, rewrite
from upix.graph.recording.broadcasting import broadcast_node, derive_elementwise, map_elementwise
from upix.graph.recording.derivation import derive
from upix.graph.recording.tracer import apply

# The chain has operations for each candidate, and a sum is unrolled for each coordinate.
_MAX_CANDIDATES, _MAX_COORDINATES, _MIN_OUTPUT_SIZE, _MAX_DEPTH = 128, 4, 32, 32

#: For each axis of an array, the axis that it becomes, or the one index that is kept, in a tuple.
type Layout = tuple[int | tuple[int], ...]


def is_nearest_search(node: Node) -> bool:
    if not node.op or node.kind not in ("argmin", "argmax") or node.size < _MIN_OUTPUT_SIZE:
        return False
    operand = node.inputs[0]
    return operand.dtype.kind == "f" and operand.size <= _MAX_CANDIDATES * node.size


def vectorize_nearest_searches(outputs: Sequence[Node]) -> list[Node]:
    """Return nodes with the values of `outputs`, in which each search is over a leading axis."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        assert node.op
        if not is_nearest_search(node):
            return derive(node.op, inputs, node.aval)
        (axis,), shape = node.op.params["axes"], inputs[0].shape
        layout = tuple(0 if i == axis else i + (i < axis) for i in range(len(shape)))
        operand = broadcast_node(
            _rearrange(inputs[0], layout, len(shape)), (shape[axis], *node.shape)
        )
        return derive(_get_chain_op(node.kind, node.dtype), [operand], node.aval)

    return rewrite(outputs, rule, {})


def _rearrange(output: Node, layout: Layout, rank: int) -> Node:
    """Return `output` in `layout`, by rearranging the small arrays that it is computed from."""

    @functools.cache
    def visit(node: Node, layout: Layout, depth: int) -> Node:
        if not node.shape:
            return node
        if node.op and depth < _MAX_DEPTH and node.size >= output.size:
            params, first = node.op.params, node.inputs[0]
            if node.kind in ELEMENTWISE:
                return derive_elementwise(node, [visit(x, layout, depth + 1) for x in node.inputs])
            if node.kind == "broadcast_in_dim":
                kept = tuple(layout[axis] for axis in params["broadcast_dimensions"])
                return visit(first, kept, depth + 1)
            is_short_sum = node.kind == "reduce_sum" and len(params["axes"]) == 1
            if is_short_sum and 0 < (count := first.size // node.size) <= _MAX_COORDINATES:
                before, after = layout[: params["axes"][0]], layout[params["axes"][0] :]
                terms = [visit(first, (*before, (i,), *after), depth + 1) for i in range(count)]
                return functools.reduce(functools.partial(map_elementwise, jnp.add), terms)
        return apply(_rearrange_array, node, static=(layout, rank))

    return visit(output, layout, 0)


def _rearrange_array(layout: Layout, rank: int, array: Any) -> Any:
    for axis, entry in reversed(list(enumerate(layout))):
        if isinstance(entry, tuple):
            array = lax.index_in_dim(array, min(entry[0], array.shape[axis] - 1), axis, False)
    targets = [entry for entry in layout if isinstance(entry, int)]
    sizes = dict(zip(targets, array.shape, strict=True))
    array = lax.transpose(array, [targets.index(target) for target in sorted(targets)])
    return lax.reshape(array, [sizes.get(axis, 1) for axis in range(rank)])


@functools.cache
def _get_chain_op(kind: str, dtype: Any) -> Op:
    return Op(kind, {"axes": (0,)}, functools.partial(_select_extremum, kind == "argmin", dtype))


def _select_extremum(is_min: bool, dtype: Any, array: Any) -> Any:
    """Return the index along axis 0 of the first NaN, or else of the first extremum."""
    best, *rows = jnp.unstack(lax.stop_gradient(array if is_min else -array))
    index = jnp.zeros(best.shape, dtype)
    for row_index, row in enumerate(rows, 1):
        best, index = _update_minimum(best, index, row, row_index)
    return index


@jax.jit
def _update_minimum(best: Any, index: Any, row: Any, row_index: Any) -> tuple[Any, Any]:
    is_kept = (row >= best) | (best != best)
    return jnp.where(is_kept, best, row), jnp.where(is_kept, index, row_index)
