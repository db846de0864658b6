"""NumPy implementations of the common JAX primitives, so that short jobs compile nothing.

Every array here has one more axis than its node: the last, which is the batch axis. A value that
is constant over the batch has length one there. Axis numbers thus mean what they mean in JAX.
"""

from __future__ import annotations

import numpy as np

# Importing these modules registers their rules.
from upix.graph.host import callbacks, fused, indexing, linalg, reductions, shapes  # noqa: F401
from upix.graph.host.elementwise import ELEMENTWISE
from upix.graph.host.fallback import compile_operation
from upix.graph.host.registry import Rule, find_builder
from upix.graph.node import Node

__all__ = ["ELEMENTWISE", "Rule", "build_host_rule", "evaluate_operation", "has_host_rule"]


def has_host_rule(node: Node) -> bool:
    """Return whether NumPy implements the operation of `node` for its dtypes and parameters."""
    return find_builder(node) is not None


def build_host_rule(node: Node) -> Rule:
    """Return the function from the values of `node.inputs` to the value of `node`."""
    assert node.op
    if (build_rule := find_builder(node)) is None:
        return compile_operation(node)
    if not isinstance(node.aval, tuple) and 0 in node.shape:
        return lambda *_: np.empty((*node.shape, 1), node.dtype)
    return build_rule(node, **node.op.params)


def evaluate_operation(node: Node, *arrays: np.ndarray) -> np.ndarray:
    """Apply the operation of `node` to unbatched `arrays`. Any further inputs must be constants."""
    operands = [*arrays, *(source.value for source in node.inputs[len(arrays) :])]
    return build_host_rule(node)(*(array[..., None] for array in operands))[..., 0]
