"""Program slicing: graphs that compute only some elements of a node."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.graph import (
    ELEMENTWISE,
    MOVEMENTS,
    Node,
    ancestors,
    apply,
    constant,
    derive,
    evaluate,
    substitute,
    take_rows,
)

# Keeps the recursion within Python's limit.
_MAX_DEPTH = 100


def take_elements(node: Node, indices: np.ndarray) -> Node:
    """Return `node.ravel()[indices]`, with the indexing pushed as far upstream as possible."""
    return _Slicer().take(node, indices, 0)


def replace_elements(output: Node, vector: Node, indices: np.ndarray, values: Node) -> Node:
    """Return `output` with `vector[indices]` replaced by `values`. Independent nodes are reused."""
    flat, sources = apply(jnp.ravel, values), np.arange(vector.size)
    sources[indices] = vector.size + np.arange(len(indices))
    memo = {vector: take_rows(apply(_append, vector, flat), sources)}
    for node in ancestors([output]):
        if node.inputs[:1] == (vector,) and (read := _trace_sources(node)) is not None:
            offsets = sources[read] - vector.size
            if (offsets < 0).all():
                memo[node] = node
            elif (offsets >= 0).all():
                memo[node] = apply(_reshape, take_rows(flat, offsets), static=(node.shape,))
    return substitute([output], memo)[0]


class _Slicer:
    def __init__(self) -> None:
        self._memo: dict[tuple[Node, bytes], Node] = {}

    def take(self, node: Node, indices: np.ndarray, depth: int) -> Node:
        key = node, indices.tobytes()
        if key not in self._memo:
            self._memo[key] = self._take(node, indices, depth + 1)
        return self._memo[key]

    def _take(self, node: Node, indices: np.ndarray, depth: int) -> Node:
        if node.is_constant:
            return constant(node.value.ravel()[indices])
        if node.size == 1:
            return apply(_repeat, node, static=(len(indices),))
        distinct, inverse = np.unique(indices, return_inverse=True)
        if not node.op or not node.inputs or depth > _MAX_DEPTH or 2 * len(distinct) > node.size:
            return take_rows(apply(jnp.ravel, node), indices)
        if len(distinct) < len(indices):
            return self.take(self.take(node, distinct, depth), inverse, depth)
        first = node.inputs[0]
        if node.kind in ELEMENTWISE:
            inputs = [self._take_operand(source, node, indices, depth) for source in node.inputs]
            return derive(node.op, inputs, node.aval.update(shape=indices.shape))
        if (sources := _trace_sources(node)) is not None:
            return self.take(first, sources[indices], depth)
        if node.kind == "reduce_sum":
            axes = node.op.params["axes"]
            terms = np.moveaxis(_index_elements(first), axes, range(-len(axes), 0))
            taken = self.take(first, terms.reshape(node.size, -1)[indices].ravel(), depth)
            return apply(_sum_rows, taken, static=(len(indices),))
        if node.kind == "dot_general" and _is_matrix_by_vector(node):
            return apply(jnp.matmul, constant(first.value[indices]), node.inputs[1])
        return take_rows(apply(jnp.ravel, node), indices)

    def _take_operand(self, source: Node, node: Node, indices: np.ndarray, depth: int) -> Node:
        if not source.shape:
            return source
        source_indices = np.broadcast_to(_index_elements(source), node.shape).ravel()[indices]
        return self.take(source, source_indices, depth)


def _index_elements(node: Node) -> np.ndarray:
    return np.arange(node.size).reshape(node.shape)


def _trace_sources(node: Node) -> np.ndarray | None:
    """Return each element's source index if `node` only moves its first input, else None."""
    first, *others = node.inputs
    is_static = all(x.is_constant for x in others)
    if node.kind not in MOVEMENTS or first.dtype != float or not is_static:
        return None
    labels = _index_elements(first)[..., None].astype(float)
    sources, shifted = (evaluate([node], {first: x})[0].ravel() for x in (labels, labels + 1))
    # An out-of-bounds gather returns a fill value, which does not shift with its input.
    return sources.astype(int) if (shifted == sources + 1).all() else None


def _is_matrix_by_vector(dot: Node) -> bool:
    assert dot.op
    matrix, vector = dot.inputs
    is_matmul = dot.op.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
    return is_matmul and matrix.is_constant and (len(matrix.shape), len(vector.shape)) == (2, 1)


def _repeat(count: int, array: Any) -> Any:
    return jnp.broadcast_to(array.reshape(()), (count,))


def _sum_rows(rows: int, array: Any) -> Any:
    return array.reshape(rows, -1).sum(axis=1)


def _append(first: Any, second: Any) -> Any:
    return jnp.concatenate([first, second])


def _reshape(shape: tuple[int, ...], array: Any) -> Any:
    return array.reshape(shape)
