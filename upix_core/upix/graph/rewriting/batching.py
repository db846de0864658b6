"""Vectorizing a node over constant values of some variables, with broadcasts deferred.

`sqrt(variances[labels])` at K settings of N equal labels is K square roots, not K × N. The
*unbroadcast* form of a node has length one on each axis along which the node is constant.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix.graph.bits import are_identical
from upix.graph.host import ELEMENTWISE, build_host_rule
from upix.graph.node import Node, Op, ancestors, constant
from upix.graph.primitives.movements import LOOKUPS, VIEWS
from upix.graph.recording.broadcasting import broadcast_node, reshape_node
from upix.graph.recording.derivation import derive, list_results
from upix.graph.recording.tracer import apply
from upix.graph.rewriting.rolling import vmap_op


def batched(node: Node, assignments: Mapping[Node, np.ndarray | Node], count: int) -> Node:
    """Return `node` with a leading axis of size `count`, along which `assignments` vary."""
    mapped: dict[Node, Any] = {
        source: x if isinstance(x, Node) else constant(x) for source, x in assignments.items()
    }
    for step in ancestors([node], assignments):
        axes = tuple(0 if source in mapped else None for source in step.inputs)
        if step.op and 0 in axes:
            inputs = [mapped.get(source, source) for source in step.inputs]
            is_pick = step.kind == "pick"
            mapped[step] = (
                step.op.bind(*inputs)
                if is_pick
                else apply(vmap_op, *inputs, static=(step.op, axes, count))
            )
    return (
        _defer_broadcasts(mapped[node])
        if node in mapped
        else broadcast_node(node, (count, *node.shape))
    )


def move_labels(node: Node, *values: np.ndarray) -> Any:
    """Apply the data movement `node` to float `values` with a trailing batch axis."""
    float_node = Node(jax.core.ShapedArray(node.shape, float), 0)
    float_node.op, float_node.inputs = node.op, node.inputs
    return build_host_rule(float_node)(*values)


def _defer_broadcasts(output: Node) -> Node:
    unbroadcast: dict[Node, Node] = {}

    def materialize(node: Node) -> Node:
        return node if node.is_constant else broadcast_node(unbroadcast[node], node.shape)

    for node in ancestors([output]):
        result = None
        if node.is_constant:
            result = constant(_unbroadcast_array(node.value), node.aval.weak_type)
        elif not node.op:
            result = node
        elif node.kind == "pick":
            result = list_results(unbroadcast[node.inputs[0]])[node.op.params["index"]]
        elif node.kind in ELEMENTWISE:
            inputs = [unbroadcast[source] for source in node.inputs]
            if np.broadcast_shapes(*(source.shape for source in inputs)) != node.shape:
                result = apply(_bind_broadcast, *inputs, static=(node.op,))
        elif node.kind == "cholesky":
            matrices = unbroadcast[node.inputs[0]]
            matrices = broadcast_node(matrices, (*matrices.shape[:-2], *node.shape[-2:]))
            result = apply(_bind_broadcast, matrices, static=(node.op,))
        elif node.kind in VIEWS | LOOKUPS and node.size:
            result = _unbroadcast_movement(node, unbroadcast[node.inputs[0]])
        if result is None:
            assert node.op
            result = derive(node.op, list(map(materialize, node.inputs)), node.aval)
        unbroadcast[node] = result
    return materialize(output)


def _unbroadcast_movement(node: Node, source: Node) -> Node | None:
    """Return the unbroadcast form of `node` given that of its operand, or None if no cheaper."""
    if not all(start.is_constant for start in node.inputs[1:]):
        return None
    operand_shape = node.inputs[0].shape
    positions = np.arange(source.size, dtype=float).reshape(source.shape)
    positions = np.broadcast_to(positions, operand_shape)[..., None]
    starts = [index.value[..., None] for index in node.inputs[1:]]
    indices, shifted = (move_labels(node, positions + offset, *starts) for offset in (0, 1))
    # The `fill_value` of a gather that is out of bounds does not shift with the operand.
    if not (shifted == indices + 1).all():
        return None
    indices = _unbroadcast_array(indices[..., 0].astype(int))
    if np.array_equal(indices.ravel(), np.arange(source.size)):
        return reshape_node(source, indices.shape)
    if indices.shape == node.shape and source.shape == operand_shape:
        return None
    return apply(_take_flat, source, constant(indices))


def _unbroadcast_array(array: np.ndarray) -> np.ndarray:
    for axis in range(array.ndim if array.size else 0):
        if are_identical(array, first := array.take([0], axis)):
            array = first
    return array


def _bind_broadcast(op: Op, *arguments: Any) -> Any:
    return op.bind(*jnp.broadcast_arrays(*arguments))


def _take_flat(array: Any, indices: Any) -> Any:
    return array.ravel().at[indices].get(mode="promise_in_bounds")
