"""A graph as a function of batches, which is interpreted or compiled, and the cost of each."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.devices.placement import batch_bytes, get_placement, on_accelerator
from upix.graph.host import has_host_rule
from upix.graph.node import Node, ancestors
from upix.graph.primitives.callbacks import EXTERNAL_CALL
from upix.graph.recording.derivation import inline_bodies
from upix.graph.rewriting.nearest import is_nearest_search, vectorize_nearest_searches
from upix.graph.rewriting.singularities import detach_zero_bases
from upix.graph.runtime import costs
from upix.graph.runtime.interpreter import Interpreter
from upix.graph.runtime.passes import optimize_graph
from upix.graph.runtime.transposition import trace_transposed
from upix.graph.xla import BatchedExecutable, StagedGraph, has_prng_keys

_XLA_BLOCK_ELEMENTS = 2**20
_ACCELERATOR_BLOCK_SIZES = (4, 64, 1024, 2**14, 2**17)


class Program:
    """A function from `inputs` to `outputs`, applied to each element of a batch."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._differentiable, self._inlined = self.outputs, inline_bodies(outputs)
        order = ancestors(self._inlined, set(inputs))
        if any(map(is_nearest_search, order)) and not any(x.op for x in inputs):
            self._differentiable = vectorize_nearest_searches(outputs)
            self._inlined = inline_bodies(self._differentiable)
            order = ancestors(self._inlined, set(inputs))
        recorded = [node for node in order if node.op]
        self._max_size = max([1, *(node.size for node in (*recorded, *inputs))])
        #: An upper bound on the memory that one batch element takes.
        self.row_bytes = 8 * sum(node.size for node in (*recorded, *inputs)) or 1
        self._transferred_bytes = 8 * sum(node.size for node in (*inputs, *outputs))
        self._axis_lengths = {length for node in order for length in node.shape}
        self.compile_cost = costs.COMPILE + costs.COMPILE_PER_OP * len(recorded)
        unsupported = {node.op for node in recorded if not has_host_rule(node)}
        #: False if compiling the program costs no more than compiling the operations NumPy lacks.
        self.interpretable = len(unsupported) < 3 and not any(
            has_prng_keys(x.aval) for x in recorded
        )
        is_numpy_only = not unsupported and not any(
            x.kind == EXTERNAL_CALL or "callback" in x.kind for x in recorded
        )
        #: The calls of external functions for one batch element.
        self.external_call_count = sum(
            x.inputs[0].size for x in recorded if x.kind == EXTERNAL_CALL
        )
        self._xla_work = sum(map(costs.estimate_work, recorded))
        sizes = [costs.count_elements(x) for x in recorded if x.kind in costs.UNFUSED]
        self._unfused_size = sum(size for size in sizes if size >= costs.MIN_ARRAY_SIZE)

        optimized, has_arrays = self._inlined, self._max_size >= costs.MIN_ARRAY_SIZE
        if self.interpretable and has_arrays and not any(x.op for x in inputs):
            optimized = optimize_graph(self._inlined)
            order = ancestors(optimized, set(inputs))
        self._interpreter = Interpreter(self.inputs, optimized, order, is_numpy_only)
        self._executables: dict[int, BatchedExecutable] = {}

    def __call__(self, *arrays: np.ndarray, compiled: bool = False) -> list[np.ndarray]:
        """Evaluate on `arrays`, whose first axis is the batch axis."""
        batch_size = len(arrays[0]) if arrays else 1
        arguments = [
            np.asarray(array, node.dtype).transpose(*range(1, array.ndim), 0)
            for array, node in zip(arrays, self.inputs, strict=True)
        ]
        if not batch_size:
            return [np.empty((0, *node.shape), node.dtype) for node in self.outputs]
        if compiled or not self.interpretable or get_placement().plate_size in self._axis_lengths:
            outputs = self._get_executable(batch_size)(*arguments)
        else:
            outputs = self._interpreter.run(arguments, batch_size)
        return [output.transpose(-1, *range(output.ndim - 1)) for output in outputs]

    @functools.cached_property
    def staged(self) -> StagedGraph:
        """The program as a differentiable JAX function of its constants and one batch element."""
        return StagedGraph(self.inputs, detach_zero_bases(self._differentiable, self.inputs))

    def trace(self, *arguments: Any) -> list[Any]:
        """Apply the program to one batch element inside other JAX code."""
        return self.staged.function(self.staged.constants, *arguments)

    def trace_unbatched(self, *arguments: Any) -> list[Any]:
        """As `trace`, for code that is neither vectorized nor differentiated."""
        return trace_transposed(self._inlined, dict(zip(self.inputs, arguments, strict=True)))

    def cost(self, batch_size: int, compiled: bool) -> float:
        """Return the nominal nanoseconds of one call on `batch_size` elements."""
        external_cost = costs.PER_EXTERNAL_CALL * self.external_call_count * batch_size
        return external_cost + self._estimate_arithmetic_cost(batch_size, compiled)

    def estimate_transfer_cost(self, batch_size: int) -> float:
        """Return what a compiled call from the host adds to `cost` for its inputs and outputs."""
        if not on_accelerator():
            return 0.0
        return costs.ACCELERATOR_PER_BYTE * self._transferred_bytes * batch_size

    def _estimate_arithmetic_cost(self, batch_size: int, compiled: bool) -> float:
        if compiled or not self.interpretable:
            elements = self._xla_work * batch_size
            if on_accelerator():
                return costs.ACCELERATOR_PER_CALL + costs.ACCELERATOR_PER_ELEMENT * elements
            # Around LAPACK, which is the same either way, XLA copies more than NumPy does.
            if self._interpreter.sequential:
                return costs.XLA_PER_CALL + 1.5 * costs.HOST_PER_ELEMENT * elements
            unfused = costs.XLA_PER_UNFUSED * self._unfused_size * batch_size
            return costs.XLA_PER_CALL + costs.XLA_PER_ELEMENT * elements + unfused
        return self._interpreter.estimate_cost(batch_size)

    def _get_executable(self, batch_size: int) -> BatchedExecutable:
        # A few fixed block sizes, so that a larger batch rarely needs another compilation.
        max_block_size = 1 << max(0, (_XLA_BLOCK_ELEMENTS // self._max_size).bit_length() - 1)
        block_size = min(max_block_size, _choose_block_size((8, 64, 512), batch_size))
        if batch_size >= 2**14 and self._max_size < 64:
            block_size = 2**14
        if on_accelerator():
            block_size = self._choose_accelerator_block_size(batch_size)
        is_sequential = bool(self._interpreter.sequential and self.inputs) and not on_accelerator()
        memory_limit = 1 << max(0, (batch_bytes() // self.row_bytes).bit_length() - 1)
        block_size = min(8 if is_sequential else block_size, memory_limit)
        if block_size not in self._executables:
            staged = StagedGraph(self.inputs, self._inlined)
            self._executables[block_size] = BatchedExecutable(
                staged, block_size, self._max_size, is_sequential
            )
        return self._executables[block_size]

    def _choose_accelerator_block_size(self, batch_size: int) -> int:
        """Return a block size whose dispatches and padding cost at most twice the least."""

        def estimate_cost(size: int) -> float:
            block_cost = self.cost(size, True) + self.estimate_transfer_cost(size)
            return math.ceil(batch_size / size) * block_cost

        # Each size is a compilation, so a smaller one is used only where padding is costly.
        sizes = _ACCELERATOR_BLOCK_SIZES
        padded_size = _choose_block_size(sizes[1:], batch_size)
        best_size = min((size for size in sizes if size <= padded_size), key=estimate_cost)
        is_wasteful = estimate_cost(padded_size) > 2 * estimate_cost(best_size)
        return best_size if is_wasteful else padded_size


def _choose_block_size(sizes: Sequence[int], batch_size: int) -> int:
    return next((size for size in sizes if batch_size < 2 * size), sizes[-1])
