"""Rules for the fused operations that the optimization passes emit. They have no JAX form."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from upix.graph.host.registry import Rule, register
from upix.graph.node import Node

# NumPy's exponential is ten times slower where it underflows, so its argument is clamped.
_MIN_EXPONENT = -700.0
# A log-sum-exp of smaller magnitude is affected by neither that clamp nor overflow.
_SAFE_EXPONENT = 650.0


@register("sum_of_products")
def _build_sum_of_products(node: Node, axes: Sequence[int]) -> Rule:
    """sum(x * y, axes), for operands of equal rank."""
    all_axes = list(range(len(node.inputs[0].shape) + 1))
    output_axes = [axis for axis in all_axes if axis not in axes]
    is_broadcast = any(node.inputs[0].shape[axis] != node.inputs[1].shape[axis] for axis in axes)

    def sum_products(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = np.einsum(x, all_axes, y, all_axes, output_axes)
        # `einsum` factors a broadcast operand out of the sum, which loses the NaN of inf * 0.
        return (x * y).sum(tuple(axes)) if is_broadcast and np.isinf(result).any() else result

    return sum_products


@register("scale_sum")
def _build_scale_sum(node: Node, axes: tuple[int, ...]) -> Rule:
    """sum(coefficient * product(factors), axes), given `total`, the sum without `coefficient`."""

    def scale_sum(total: np.ndarray, coefficient: np.ndarray, *factors: np.ndarray) -> np.ndarray:
        result, is_infinite = total * coefficient, np.isinf(coefficient)
        if not np.count_nonzero(is_infinite):
            return result
        # The terms then include inf * 0 or inf - inf, unless all have the same strict sign.
        terms = functools.reduce(np.multiply, factors)
        is_defined = (terms > 0).all(axes) | (terms < 0).all(axes)
        return np.where(is_infinite & ~is_defined.reshape(*total.shape[:-1], -1), np.nan, result)

    return scale_sum


@register("shifted_exp")
def _build_shifted_exp(node: Node) -> Rule:
    """exp(x) with an absolute error of exp(`_MIN_EXPONENT`), for an x whose maximum is 0."""

    def compute_exp(x: np.ndarray) -> np.ndarray:
        powers = np.maximum(x, _MIN_EXPONENT)
        return np.subtract(np.exp(powers, out=powers), np.exp(_MIN_EXPONENT), out=powers)

    return compute_exp


@register("log_sum_exp")
def _build_log_sum_exp(
    node: Node, axes: tuple[int, ...], floor: float | None, is_guarded: bool
) -> Rule:
    """`floor`, if given, replaces NaN and infinite elements.

    An infinite maximum is the result if `is_guarded`. Otherwise it gives NaN, as x - max(x) does.
    """

    def compute_unshifted(x: np.ndarray) -> np.ndarray:
        powers = np.maximum(x, _MIN_EXPONENT)
        return np.log(np.add.reduce(np.exp(powers, out=powers), axes))

    def compute_log_sum_exp(x: np.ndarray) -> np.ndarray:
        # Most arrays need no shift, which would take two more passes.
        if abs(x[(0,) * (x.ndim - 1)].max()) < _SAFE_EXPONENT:
            result = compute_unshifted(x)
            if np.abs(result).max() < _SAFE_EXPONENT:
                return result
        x = x if floor is None else np.where(np.abs(x) < -floor, x, floor)
        maximum = x.max(axes, keepdims=True)
        result, maximum = compute_unshifted(x - maximum), maximum.squeeze(axes)
        return np.where(np.isfinite(maximum), result + maximum, maximum if is_guarded else np.nan)

    return compute_log_sum_exp
