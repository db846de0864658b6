"""Samplers that are compiled once, and evaluate any SLP's density through a host callback.

A sampler takes seconds to compile, and a density a tenth of that, or nothing if it is interpreted.
So the sampler depends only on padded array shapes, and serves every SLP of that size.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from upix.api import Array, compiled

_COLUMN_MULTIPLE = 16


@dataclass
class _Call:
    callback: Callable[[np.ndarray], np.ndarray]
    error: BaseException | None = None


# XLA may call back on any thread, so each call is looked up by its ID.
_calls: dict[int, _Call] = {}
_call_ids = itertools.count()


def pad_column_count(column_count: int) -> int:
    return -(-column_count // _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE


def run_with_callback(
    key: Hashable,
    function: Callable[..., Any],
    callback: Callable[[np.ndarray], np.ndarray],
    *arguments: Any,
) -> Any:
    """Return `function(call_host, *arguments)`, compiled once for each `key` and shapes.

    `call_host(row, size)` returns `size` numbers. Under `vmap` it calls `callback` once on all
    rows.
    """

    def run_function(call_id: Array, *arguments: Any) -> Any:
        def call_host(row: Array, size: int) -> Array:
            shape = jax.ShapeDtypeStruct((size,), np.float64)
            return buffer_callback(_dispatch_callback, shape, vmap_method="broadcast_all")(
                call_id, row
            )

        return function(call_host, *arguments)

    call_id, call = next(_call_ids), _Call(callback)
    inputs = jax.tree.map(np.asarray, (call_id, *arguments))
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(inputs))
    _calls[call_id] = call
    try:
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            run = compiled((__name__, key, shapes), run_function, *inputs, sampler=True)
            outputs = jax.tree.map(np.asarray, run(*inputs))
    finally:
        del _calls[call_id]
    if call.error:
        raise call.error
    return outputs


def _dispatch_callback(context: Any, out: Any, call_id: Any, rows: Any) -> None:
    call, output = _calls[int(np.asarray(call_id).flat[0])], np.asarray(out)
    try:
        with np.errstate(all="ignore"):
            output[...] = np.nan if call.error else call.callback(np.asarray(rows))
    except BaseException as error:
        # XLA would wrap it, and a timeout or Ctrl-C must keep its type. NaN ends every loop.
        output[...], call.error = np.nan, error
