"""The JAX primitive that calls an `ExternalFunction`, and its rules.

Its first operand says where to call, and its shape is that of any enclosing `vmap`. The other
operands are the sampled arguments, with those axes in front.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax.interpreters import ad, batching, mlir

from upix.graph.external.function import ExternalFunction
from upix.graph.host.registry import Rule, register
from upix.graph.host.shapes import broadcast_batch
from upix.graph.node import Node
from upix.graph.primitives.callbacks import EXTERNAL_CALL, call_with_bytes

external_call = jex.Primitive(EXTERNAL_CALL)


@external_call.def_impl
def evaluate_call(is_valid: Any, *arrays: Any, function: ExternalFunction) -> np.ndarray:
    shape = np.shape(is_valid)
    if not (count := math.prod(shape)):
        return np.empty((*shape, *function.shape))
    rows = [np.asarray(x).reshape(count, *np.shape(x)[len(shape) :]) for x in arrays]
    return function.evaluate(np.ravel(is_valid), rows).reshape((*shape, *function.shape))


@external_call.def_abstract_eval
def _compute_aval(is_valid: Any, *_: Any, function: ExternalFunction) -> Any:
    return jax.core.ShapedArray((*is_valid.shape, *function.shape), np.float64)


@register(EXTERNAL_CALL)
def _build_call_rule(node: Node, function: ExternalFunction) -> Rule:
    def call_on_host(*arrays: np.ndarray) -> np.ndarray:
        size = max(array.shape[-1] for array in arrays)
        operands = (np.moveaxis(broadcast_batch(array, size), -1, 0) for array in arrays)
        return np.moveaxis(evaluate_call(*operands, function=function), 0, -1)

    return call_on_host


def _call_from_xla(*operands: Any, function: ExternalFunction) -> Any:
    call = functools.partial(evaluate_call, function=function)
    params = {
        "callback": lambda *arrays: [call(*arrays)],
        "result_avals": [_compute_aval(*operands, function=function)],
        "sharding": None,
    }
    return call_with_bytes(params, *operands)[0]


def _batch_call(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return external_call.bind(*(batching.bdim_at_front(*x, size) for x in pairs), **params), 0


def _refuse_derivative(*_: Any, **params: Any) -> Any:
    raise NotImplementedError("upix.call_external has no derivative")


mlir.register_lowering(external_call, mlir.lower_fun(_call_from_xla, multiple_results=False))
batching.primitive_batchers[external_call] = _batch_call
ad.primitive_jvps[external_call] = _refuse_derivative
