"""Fusing the operations of a log-sum-exp or a softmax."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from upix.graph.node import Node, operation
from upix.graph.recording.derivation import derive
from upix.graph.runtime.passes.builders import (
    MIN_REWRITE_SIZE,
    build_reshape,
    get_host_op,
    get_scalar_value,
    pad_shape,
    strip_broadcast,
    strip_reshapes,
)

_MAX_FLOOR = -1e100


def fuse_log_sum_exp(node: Node, inputs: list[Node], shared: set[Node]) -> Node:
    """Rebuild `node` on `inputs`, as `shifted_exp` or `log_sum_exp` where the pattern matches."""
    assert node.op
    if node.kind == "exp" and node.size >= MIN_REWRITE_SIZE and _match_shift(inputs[0]):
        return operation(get_host_op("shifted_exp"), inputs, node.aval)
    fused = _match_log_sum_exp(inputs, shared) if node.kind == "add" else None
    return fused or derive(node.op, inputs, node.aval)


def _match_shift(node: Node) -> Node | None:
    """Return m if `node` is x - m or x - where(isfinite(m), m, 0), and m is a maximum of x."""
    if node.kind != "sub" or node.dtype != np.float64:
        return None
    maximum = strip_reshapes(node.inputs[1])
    if maximum.kind == "select_n" and (predicate := maximum.inputs[0]).kind == "is_finite":
        fallback, maximum = maximum.inputs[1], strip_reshapes(maximum.inputs[-1])
        if get_scalar_value(fallback) != 0 or strip_reshapes(predicate.inputs[0]) is not maximum:
            return None
    if maximum.kind != "reduce_max":
        return None
    return maximum if strip_broadcast(maximum.inputs[0]) is node.inputs[0] else None


def _match_log_sum_exp(inputs: Sequence[Node], shared: set[Node]) -> Node | None:
    """Return log Σ exp(x − shift) + shift as one operation, unless a gradient needs its parts."""
    if inputs[0].kind != "log":
        return None
    total, shift = strip_reshapes(inputs[0].inputs[0]), strip_reshapes(inputs[1])
    if total.kind != "reduce_sum" or (powers := total.inputs[0]).kind != "shifted_exp":
        return None
    difference, maximum = powers.inputs[0], _match_shift(powers.inputs[0])
    if powers in shared or strip_reshapes(difference.inputs[1]) is not shift:
        return None
    assert total.op and maximum and maximum.op  # noqa: PT018
    operand, axes = difference.inputs[0], tuple(total.op.params["axes"])
    if maximum.inputs[0].shape != operand.shape or set(maximum.op.params["axes"]) != set(axes):
        return None
    reduced_shape = tuple(1 if axis in axes else size for axis, size in enumerate(operand.shape))
    shapes = difference.shape, pad_shape(difference.inputs[1], operand), inputs[1].shape
    if shapes != (operand.shape, reduced_shape, inputs[0].shape):
        return None
    operand, floor = _match_floor(operand)
    op = get_host_op("log_sum_exp", axes=axes, floor=floor, is_guarded=shift is not maximum)
    return build_reshape(operation(op, [operand], total.aval), inputs[0].shape)


def _match_floor(node: Node) -> tuple[Node, float | None]:
    """Return x and f if `node` is `where(abs(x) < -f, x, f)` with f below `_MAX_FLOOR`."""
    if node.kind == "select_n" and (predicate := node.inputs[0]).kind == "lt":
        floor, (magnitude, limit) = get_scalar_value(node.inputs[1]), predicate.inputs
        is_abs = magnitude.kind == "abs" and magnitude.inputs[0] is node.inputs[-1]
        if is_abs and floor and floor < _MAX_FLOOR and get_scalar_value(limit) == -floor:
            return node.inputs[-1], floor
    return node, None
