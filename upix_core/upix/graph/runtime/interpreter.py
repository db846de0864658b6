"""The NumPy interpreter: each operation runs on a block of the batch at once."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.devices.threads import map_in_threads
from upix.graph.host import ELEMENTWISE, Rule, build_host_rule
from upix.graph.host.shapes import broadcast_batch
from upix.graph.node import Node, ancestors
from upix.graph.runtime import costs
from upix.graph.runtime.dense import Step, build_batch_loop, find_sequential_operations, run_steps
from upix.graph.xla import concatenate_batches

_HOST_BLOCK_ELEMENTS = 2**17
# Scalar operations that take some tens of times as long as starting threads does.
_MIN_THREADED_WORK = 1e7

# Until it has once freed a block this large, glibc hands the interpreter's temporaries back to the
# system after each call, and the page faults triple its time. The block is never touched.
np.empty(3 * 2**20)


class Interpreter:
    """Evaluates `outputs`, whose ancestors below `inputs` are `order`, on batches.

    `is_numpy_only` says that no operation calls XLA or Python code, so blocks may run in threads.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        order: Sequence[Node],
        is_numpy_only: bool,
    ) -> None:
        self._inputs, self._outputs, self._order = inputs, outputs, order
        self._operations, self._is_numpy_only = [node for node in order if node.op], is_numpy_only
        self._work = sum(map(costs.estimate_work, self._operations))
        #: The operations that run for one batch element at a time.
        self.sequential = find_sequential_operations(self._operations)
        vectorized = {*self._operations, *inputs}.difference(self.sequential)
        self._max_batched_size = max([1, *(node.size for node in vectorized)])

    def estimate_cost(self, batch_size: int) -> float:
        """Return the nominal nanoseconds of one `run`."""
        block_count = 1 + batch_size * self._max_batched_size // _HOST_BLOCK_ELEMENTS
        call_count = (10 + len(self._operations)) * block_count + batch_size * len(
            self.sequential
        ) / 2
        return costs.HOST_PER_OP * call_count + costs.HOST_PER_ELEMENT * self._work * batch_size

    @functools.cached_property
    def _schedule(self) -> tuple[list[Any], list[Step], list[int]]:
        """Initial registers; each step's rule, sources, target and dead registers; the outputs."""
        register_of = {node: index for index, node in enumerate([*self._inputs, *self._order])}
        registers = [node.value[..., None] if node.is_constant else None for node in register_of]
        order, sequential = self._operations, set(self.sequential)
        if sequential:
            before = set(ancestors(self.sequential)) - sequential
            order = sorted(order, key=lambda node: (node not in before, node not in sequential))
        last_use = {source: node for node in order for source in node.inputs}
        outputs = set(self._outputs)
        use_counts = Counter(
            [*outputs, *self._inputs, *(source for node in order for source in node.inputs)]
        )
        steps = [
            (
                build_host_rule(node) if sequential else _build_in_place_rule(node, use_counts),
                [register_of[source] for source in node.inputs],
                register_of[node],
                [register_of[x] for x in node.inputs if last_use[x] is node and x not in outputs],
            )
            for node in order
        ]
        if sequential:
            first = order.index(self.sequential[0])
            span = slice(first, first + len(sequential))
            steps[span] = build_batch_loop(steps[span], len(registers))
            registers.append(None)
        return registers, steps, [register_of[node] for node in self._outputs]

    def run(self, arguments: list[np.ndarray], batch_size: int) -> list[np.ndarray]:
        """Evaluate on `arguments`, whose last axis is the batch axis, as that of the results is."""
        initial, steps, output_registers = self._schedule
        block_size = max(1, min(_HOST_BLOCK_ELEMENTS // self._max_batched_size, 2**14))
        # With the batch axis last, a small batch of long arrays gives NumPy short inner loops.
        has_long_arrays = self._max_batched_size >= 2048 and not self.sequential
        count = min(block_size, batch_size)
        call_overhead = costs.HOST_PER_OP * len(self._operations) * (count - 1)
        is_unbatched = (
            has_long_arrays
            and count < 20
            and call_overhead < costs.HOST_PER_INNER_LOOP * self._work
        )
        block_size = 1 if is_unbatched else block_size

        def run_block(start: int) -> list[np.ndarray]:
            registers = initial.copy()
            registers[: len(arguments)] = [
                np.ascontiguousarray(argument[..., start : start + block_size])
                for argument in arguments
            ]
            with np.errstate(all="ignore"):
                run_steps(steps, registers)
            count = min(block_size, batch_size - start)
            return [broadcast_batch(registers[i], count) for i in output_registers]

        starts = range(0, batch_size, block_size)
        is_threaded = (
            has_long_arrays and self._is_numpy_only and self._work * batch_size > _MIN_THREADED_WORK
        )
        chunks = map_in_threads(run_block, starts) if is_threaded else list(map(run_block, starts))
        join = _stack_elements if is_unbatched and batch_size > 1 else concatenate_batches
        return [join(parts) for parts in zip(*chunks, strict=True)]


def evaluate(outputs: Sequence[Node], values: dict[Node, Any]) -> list[np.ndarray]:
    """Interpret `outputs` once. `values` has the batch axis last, and gains every intermediate."""
    with np.errstate(all="ignore"):
        for node in ancestors(outputs, values):
            if node.is_constant:
                values[node] = node.value[..., None]
            elif node.op and node.op.body:
                values[node] = evaluate(node.op.body(node.inputs), values)
            else:
                values[node] = build_host_rule(node)(*(values[source] for source in node.inputs))
    return [values[node] for node in outputs]


def _build_in_place_rule(node: Node, use_counts: Counter[Node]) -> Rule:
    """Return the rule of `node`, writing into a large input with no other use if there is one."""
    rule = build_host_rule(node)
    if node.size < costs.MIN_ARRAY_SIZE or not isinstance(rule, np.ufunc):
        return rule
    for index, source in enumerate(node.inputs):
        if source.kind not in ELEMENTWISE or use_counts[source] > 1:
            continue
        is_same_type = (source.shape, source.dtype) == (node.shape, node.dtype)
        if is_same_type and isinstance(build_host_rule(source), np.ufunc):
            return functools.partial(_apply_in_place, rule, index)
    return rule


def _apply_in_place(rule: np.ufunc, index: int, *arrays: np.ndarray) -> np.ndarray:
    buffer = arrays[index]
    return rule(*arrays, out=buffer) if buffer.shape[-1] > 1 else rule(*arrays)


def _stack_elements(parts: Sequence[np.ndarray]) -> np.ndarray:
    """As `concatenate_batches` for batches of one, but with each element contiguous in memory."""
    return np.moveaxis(np.stack(parts)[..., 0], 0, -1)
