"""Compiling a single operation that has no NumPy rule."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from upix.graph.host.registry import Rule
from upix.graph.node import Node, operation, variable
from upix.graph.primitives.callbacks import has_sequential_callback
from upix.graph.xla import BatchedExecutable, StagedGraph, has_prng_keys


def compile_operation(node: Node) -> Rule:
    """Return a rule that runs the operation of `node` as its own executable, compiled lazily."""
    assert node.op
    free = [i for i, x in enumerate(node.inputs) if not x.is_constant and not has_prng_keys(x.aval)]
    inputs = list(node.inputs)
    for index in free:
        inputs[index] = variable(("operand", index), inputs[index].shape, inputs[index].dtype)
    arguments = [inputs[index] for index in free]
    staged = StagedGraph(arguments, [operation(node.op, inputs, node.aval)])
    nested, has_multiple_results = staged.function, isinstance(node.aval, tuple)
    if has_multiple_results:
        staged.function = lambda constants, *values: list(nested(constants, *values)[0])
    size = max(source.size for source in (node, *inputs))
    # A sequential callback would also be called for each element that pads the batch.
    is_vectorized = free and not has_sequential_callback(node.kind, node.op.params)
    block_size = max(1, min(512, 2 ** (18 - size.bit_length()))) if is_vectorized else 1
    get_executable = functools.cache(lambda: BatchedExecutable(staged, int(block_size), size))

    def run_executable(*values: np.ndarray) -> Any:
        outputs = get_executable()(*(values[index] for index in free))
        return outputs if has_multiple_results else outputs[0]

    return run_executable
