"""Keeping the logarithm of a product or sum of exponentials finite where its argument underflows.

Such an argument is held as m × exp(s), with a mantissa m of any sign, so that its logarithm is
log m + s. Each operation has a rule on these pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from upix.graph.node import Node, ancestors, constant
from upix.graph.primitives.movements import MOVEMENTS
from upix.graph.recording.broadcasting import (
    broadcast_node,
    derive_elementwise,
    map_elementwise,
    reshape_node,
)
from upix.graph.recording.derivation import derive, rebuild
from upix.graph.recording.movement import derive_movement, get_moved_inputs
from upix.graph.recording.tracer import apply

_SCALED_KINDS = MOVEMENTS | {
    "add", "div", "dot_general", "exp", "integer_pow", "max", "mul", "neg", "pow",
    "reduce_prod", "reduce_sum", "select_n", "sqrt", "square", "sub",
}  # fmt: skip
# A lower power underflows only if its base is already below 1e-38.
_MIN_EXPONENT = 8
# A smaller constant, as in log(p + 1e-300), is a floor. Log space shows how far p is below it.
_MAX_FLOOR = 1e-6


class _Scaled(NamedTuple):
    """The array `mantissa` × exp(`log_scale`). Both broadcast to its shape."""

    mantissa: Node
    log_scale: Node


# The sites of a recurrence share their ancestors, which are visited once. None means unchanged.
_stabilized: WeakKeyDictionary[Node, Node | None] = WeakKeyDictionary()
_scaled: WeakKeyDictionary[Node, _Scaled | None] = WeakKeyDictionary()


def stabilize_logs(output: Node) -> Node:
    """Return `output` with each logarithm whose argument may underflow computed in log space."""
    for node in ancestors([output], _stabilized):
        new = rebuild(node, [_stabilized[source] or source for source in node.inputs])
        if new.kind == "log" and (scaled := _find_scaled(new.inputs[0])):
            new = broadcast_node(map_elementwise(_compute_log, *scaled), node.shape)
        _stabilized[node] = None if new is node else new
    return _stabilized[output] or output


class _Boundary:
    """The nodes at which `_find_scaled` stops: those that are known, and those with no rule."""

    def __contains__(self, node: Any) -> bool:
        return node in _scaled or node.kind not in _SCALED_KINDS or node.dtype != np.float64


def _find_scaled(output: Node) -> _Scaled | None:
    for node in ancestors([output], _Boundary()):
        _scaled[node] = _build_scaled(node)
    return _scaled.get(output)


def _build_scaled(node: Node) -> _Scaled | None:
    """Return `node` as a pair, given those of its inputs, or None if it cannot underflow."""
    assert node.op
    kind, inputs, params = node.kind, node.inputs, node.op.params
    if kind == "exp":
        return None if _is_shifted_by_maximum(inputs[0]) else _Scaled(constant(1.0), inputs[0])
    exponent = {"sqrt": 0.5, "square": 2, "integer_pow": params.get("y")}.get(kind)
    is_source = kind == "reduce_prod" or abs(exponent or 0) >= _MIN_EXPONENT
    if kind == "pow":
        is_source = not inputs[1].is_constant or np.any(abs(inputs[1].value) >= _MIN_EXPONENT)
    if not is_source and not any(map(_scaled.get, inputs)):
        return None
    parts = [_scaled.get(x) or _Scaled(x, constant(0.0)) for x in inputs]
    mantissas, log_scales = zip(*parts, strict=True)
    if kind in MOVEMENTS:
        if np.nan_to_num(params.get("fill_value") or 0):
            # It would fill the mantissa and the log scale alike.
            return None
        count = len(get_moved_inputs(node))
        return _Scaled(*(derive_movement(node, x[:count]) for x in (mantissas, log_scales)))
    if kind == "select_n":
        sides = ([inputs[0], *x[1:]] for x in (mantissas, log_scales))
        return _Scaled(*(derive_elementwise(node, side) for side in sides))
    if kind in ("mul", "div", "neg"):
        combine: Any = {"mul": jnp.add, "div": jnp.subtract, "neg": jnp.positive}[kind]
        pair = _Scaled(derive_elementwise(node, mantissas), map_elementwise(combine, *log_scales))
        return _rescale_product(node, pair)
    if kind in ("add", "sub", "max"):
        if any(x.is_constant and np.all(abs(x.value) > _MAX_FLOOR) for x in inputs):
            return None
        parts = [map_elementwise(_normalize, *x) if x[0].is_constant else x for x in parts]
        *terms, shift = map_elementwise(_align_pair, *parts[0], *parts[1])
        return _Scaled(derive_elementwise(node, terms), shift)
    if kind == "dot_general":
        return _scale_contraction(node, parts)
    if kind in ("reduce_sum", "reduce_prod"):
        reduce = _sum_scaled if kind == "reduce_sum" else _multiply_scaled
        return _reduce_scaled(reduce, parts[0], inputs[0], params["axes"])
    power = inputs[-1] if exponent is None else exponent
    return _Scaled(*map_elementwise(_raise_scaled, *parts[0], power))


def _is_shifted_by_maximum(node: Node) -> bool:
    """Return whether `node` is the x − max(x) of a log-sum-exp or softmax, which is stable."""
    shift = node.inputs[1] if node.kind == "sub" else node
    while shift.kind in ("broadcast_in_dim", "reshape", "select_n", "stop_gradient"):
        shift = shift.inputs[-1]
    return node.kind == "sub" and shift.kind in ("max", "reduce_max")


def _scale_contraction(node: Node, parts: Sequence[_Scaled]) -> _Scaled | None:
    assert node.op
    contracted, batch_axes = node.op.params["dimension_numbers"]
    if batch_axes[0]:
        return None
    operands, shifts = list(node.inputs), [constant(0.0)] * 2
    for index, source in enumerate(node.inputs):
        if _scaled.get(source):
            axes = contracted[index]
            operands[index], shifts[index] = _reduce_scaled(_align_axes, parts[index], source, axes)
    # The free axes of the left operand come first in the result.
    right_rank = len(node.inputs[1].shape) - len(contracted[1])
    left = reshape_node(shifts[0], shifts[0].shape + (1,) * right_rank)
    log_scale = map_elementwise(jnp.add, left, shifts[1])
    return _rescale_product(node, _Scaled(derive(node.op, operands, node.aval), log_scale))


def _rescale_product(node: Node, pair: _Scaled) -> _Scaled:
    """In a chain of products of pairs, the mantissa may overflow although the value does not."""
    has_two_pairs = sum(bool(_scaled.get(x)) for x in node.inputs) == 2
    return _Scaled(*map_elementwise(_rescale, *pair)) if has_two_pairs else pair


def _reduce_scaled(reduce: Callable[..., Any], pair: _Scaled, source: Node, axes: Any) -> _Scaled:
    arrays = (broadcast_node(x, source.shape) for x in pair)
    return _Scaled(*apply(reduce, *arrays, static=(tuple(axes),)))


def _compute_log(mantissa: Any, log_scale: Any) -> Any:
    return jnp.log(mantissa) + log_scale


def _rescale(mantissa: Any, log_scale: Any) -> tuple[Any, Any]:
    """Return the same number, and derivatives, with a finite mantissa's magnitude at 1 or 0."""
    magnitude = jnp.abs(jax.lax.stop_gradient(mantissa))
    magnitude = jnp.where((magnitude > 0) & (magnitude < jnp.inf), magnitude, 1.0)
    return mantissa / magnitude, log_scale + jnp.log(magnitude)


def _mask_zeros(mantissa: Any, log_scale: Any) -> Any:
    return jnp.where(mantissa == 0, -jnp.inf, log_scale)


def _choose_shift(maximum: Any) -> Any:
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(maximum), maximum, 0.0))


def _align_pair(first: Any, first_scale: Any, second: Any, second_scale: Any) -> tuple[Any, ...]:
    """Return both mantissas at a common log scale, and that scale."""
    scales = _mask_zeros(first, first_scale), _mask_zeros(second, second_scale)
    shift = _choose_shift(jnp.maximum(*scales))
    return first * jnp.exp(scales[0] - shift), second * jnp.exp(scales[1] - shift), shift


def _align_axes(axes: tuple[int, ...], mantissa: Any, log_scale: Any) -> tuple[Any, Any]:
    """Return the mantissas at a log scale that is common along `axes`, and that scale."""
    log_scale = _mask_zeros(mantissa, log_scale)
    shift = _choose_shift(log_scale.max(axes, initial=-jnp.inf))
    return mantissa * jnp.exp(log_scale - jnp.expand_dims(shift, axes)), shift


def _sum_scaled(axes: tuple[int, ...], mantissa: Any, log_scale: Any) -> tuple[Any, Any]:
    aligned, shift = _align_axes(axes, mantissa, log_scale)
    return aligned.sum(axes), shift


def _normalize(mantissa: Any, log_scale: Any) -> tuple[Any, Any]:
    """Return the same number with a mantissa of −1, 0 or 1, and a finite log scale for zero."""
    is_zero = (mantissa == 0) | (log_scale == -jnp.inf)
    log_magnitude = log_scale + jnp.log(jnp.where(is_zero, 1.0, jnp.abs(mantissa)))
    return jnp.where(is_zero, 0.0, jnp.sign(mantissa)), jnp.where(is_zero, 0.0, log_magnitude)


def _multiply_scaled(axes: tuple[int, ...], mantissa: Any, log_scale: Any) -> tuple[Any, Any]:
    sign, log_magnitude = _normalize(mantissa, log_scale)
    return jax.lax.stop_gradient(sign).prod(axes), log_magnitude.sum(axes)


def _raise_scaled(mantissa: Any, log_scale: Any, exponent: Any) -> tuple[Any, Any]:
    sign, log_magnitude = _normalize(mantissa, log_scale)
    power = jax.lax.stop_gradient(sign) ** jax.lax.stop_gradient(exponent)
    return power, exponent * log_magnitude
