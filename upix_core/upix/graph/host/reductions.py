"""Rules for reductions and cumulative reductions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.graph.host.registry import Rule, has_native_dtypes, has_real_dtypes, register
from upix.graph.node import Node

_UFUNCS = {
    "reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_and": np.bitwise_and,
    "reduce_or": np.bitwise_or,
}  # fmt: skip


@register(*_UFUNCS, condition=has_native_dtypes)
def _build_reduce(node: Node, axes: Sequence[int], **_: Any) -> Rule:
    return functools.partial(_UFUNCS[node.kind].reduce, axis=tuple(axes), dtype=node.dtype)


@register("reduce_max", "reduce_min", condition=has_real_dtypes)
def _build_reduce_extremum(node: Node, axes: Sequence[int], **_: Any) -> Rule:
    is_min, axis = node.kind == "reduce_min", tuple(axes)
    reduce = functools.partial((np.minimum if is_min else np.maximum).reduce, axis=axis)
    if not node.inputs[0].size:
        return functools.partial(reduce, initial=_get_range(node.dtype)[is_min])
    if node.dtype.kind != "f":
        return reduce

    def reduce_with_signed_zeros(x: np.ndarray) -> np.ndarray:
        """XLA orders -0.0 below 0.0, while NumPy returns either."""
        result = reduce(x)
        if np.count_nonzero(result == 0):
            is_negative = (np.any if is_min else np.all)(np.signbit(x), axis)
            return np.where(is_negative, -np.abs(result), np.abs(result))
        return result

    return reduce_with_signed_zeros


def _get_range(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return the least and the greatest value of `dtype`: the identities of max and min."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


@register("argmax", "argmin", condition=has_real_dtypes)
def _build_arg_extremum(node: Node, axes: Sequence[int], **_: Any) -> Rule:
    return lambda x: getattr(np, node.kind)(x, axis=axes[0]).astype(node.dtype)


@register("cumsum", "cumprod", condition=has_native_dtypes)
def _build_cumulative(node: Node, axis: int, reverse: bool) -> Rule:
    accumulate = functools.partial(getattr(np, node.kind), axis=axis, dtype=node.dtype)
    return (lambda x: np.flip(accumulate(np.flip(x, axis)), axis)) if reverse else accumulate
