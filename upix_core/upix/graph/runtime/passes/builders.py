"""Building nodes for the interpreter, whose operands broadcast as in NumPy."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from upix.graph.bits import are_identical
from upix.graph.host.shapes import get_aligned_shape, get_permutation
from upix.graph.node import Node, Op, constant, get_aval
from upix.graph.primitives.movements import RESHAPES
from upix.graph.recording.derivation import derive

#: For a smaller array, one more NumPy call costs more than the traversal that it saves.
MIN_REWRITE_SIZE = 64


def strip_broadcast(node: Node) -> Node:
    """Return the smallest node that NumPy would broadcast to `node`."""
    if node.is_constant and node.size and are_identical(node.value, node.value.flat[0]):
        return constant(node.value.flat[0])
    if node.kind not in ("broadcast_in_dim", "reshape") or not node.size or get_permutation(node):
        return node
    shape = node.shape if node.kind == "reshape" else get_aligned_shape(node)
    while shape[:1] == (1,):
        shape = shape[1:]
    return build_reshape(node.inputs[0], shape)


def strip_reshapes(node: Node) -> Node:
    """Return the deepest node that has the elements of `node` in the same order."""
    while node.kind in RESHAPES:
        if get_permutation(node) or node.inputs[0].size != node.size:
            break
        node = node.inputs[0]
    return node


def build_broadcast(node: Node, shape: tuple[int, ...]) -> Node:
    if node.size == math.prod(shape):
        return build_reshape(node, shape)
    trailing_axes = tuple(range(len(shape) - len(node.shape), len(shape)))
    op = get_host_op("broadcast_in_dim", shape=shape, broadcast_dimensions=trailing_axes)
    return derive(op, [node], get_aval(shape, node.dtype))


def build_reshape(node: Node, shape: tuple[int, ...]) -> Node:
    if node.shape == shape:
        return node
    if (node := strip_reshapes(node)).shape == shape:
        return node
    if node.kind == "take":
        return build_take(node.inputs[0], node.inputs[1].value.reshape(shape))
    op = get_host_op("reshape", new_sizes=shape, dimensions=None)
    return derive(op, [node], get_aval(shape, node.dtype))


def build_take(source: Node, indices: np.ndarray) -> Node:
    """Build `source.ravel()[indices]`."""
    aval = get_aval(indices.shape, source.dtype)
    return derive(get_host_op("take"), [source, constant(indices)], aval)


def build_elementwise(kind: str, *inputs: Node) -> Node:
    shape = np.broadcast_shapes(*(source.shape for source in inputs))
    return derive(get_host_op(kind), inputs, get_aval(shape, inputs[0].dtype))


def pad_shape(node: Node, reference: Node) -> tuple[int, ...]:
    """Return `node.shape` with leading ones, up to the rank of `reference`."""
    return (1,) * (len(reference.shape) - len(node.shape)) + node.shape


def get_scalar_value(node: Node) -> float | None:
    return node.value.item() if node.is_constant and node.size == 1 else None


@functools.cache
def get_host_op(name: str, **params: Any) -> Op:
    return Op(name, params, _refuse_binding)


def _refuse_binding(*_: Any) -> Any:
    raise TypeError("an optimized graph can only be interpreted")
