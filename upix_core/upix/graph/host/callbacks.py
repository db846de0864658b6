"""The rule for a `jax.pure_callback` that takes a whole batch, which needs no executable."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from upix.graph.host.registry import Rule, register
from upix.graph.host.shapes import broadcast_batch
from upix.graph.node import Node


def _takes_batches(node: Node) -> bool:
    return bool(node.inputs and node.op and node.op.params["vmap_method"] == "broadcast_all")


@register("pure_callback", condition=_takes_batches)
def _build_callback(node: Node, callback: Any, result_avals: Any, **_: Any) -> Rule:
    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        size = max(array.shape[-1] for array in arrays)
        operands = [np.moveaxis(broadcast_batch(array, size), -1, 0).copy() for array in arrays]
        with jax.core.eval_context(), jax.enable_x64(True):
            results = list(map(np.asarray, callback(*jax.device_put(operands))))
        actual, expected = [x.shape for x in results], [(size, *x.shape) for x in result_avals]
        if actual != expected:
            raise ValueError(f"a callback returned shapes {actual}, but declared {expected}")
        return [
            np.moveaxis(result.astype(aval.dtype, casting="same_kind"), 0, -1)
            for result, aval in zip(results, result_avals, strict=True)
        ]

    return call
