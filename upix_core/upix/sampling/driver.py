"""The loop driver: a Python loop on the host, or chunks of a compiled loop if that is cheaper."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from upix.devices.placement import batch_bytes, on_accelerator
from upix.graph import Program
from upix.graph.runtime import costs
from upix.graph.xla import compiled_blocks, compute_cache_key
from upix.sampling.backend import Backend, HostBackend, TracedBackend
from upix.sampling.meter import Meter
from upix.sampling.target import Array, Target

# In a meter's units: one call of the density inside a compiled loop, and one chunk of that loop,
# after which the deadline is checked.
_CALL_COST, _CHUNK_COST = 200.0, 2e8
# The rows that fill an accelerator.
_ACCELERATOR_ROWS = 2**16

# For each density, the cache keys of the functions that were traced around it.
_cache_keys: WeakKeyDictionary[Program, dict[Hashable, Hashable]] = WeakKeyDictionary()


class Usage(NamedTuple):
    """The steps taken on the host, their cost, and the cost that they would have had compiled."""

    step_count: int = 0
    host_cost: float = 0.0
    compiled_cost: float = 0.0
    is_compiled: bool = False


class LoopState(NamedTuple):
    """The pytrees of arrays that a loop carries. After compiled steps they are on the device."""

    #: Arrays whose first axis runs over independent rows, which may be split among devices.
    rows: Any
    #: All other arrays. Where the rows are split, each block adapts its own and the first is kept.
    shared: Any
    usage: Usage = Usage()


#: A pure function `step(target, backend, index, rows, shared)` that returns `rows, shared`.
type Step = Callable[[Target, Backend, Any, Any, Any], tuple[Any, Any]]


class Driver:
    """Runs pure functions of a target and a backend, on the host or compiled.

    The choice rests on counted work, so one seed gives one answer. The target's data are sent to
    the device once, and a state stays there from call to call if its rows fit one block.

    Args:
        target: A target on the host, from `Target.of`.
        meter: The one that `target` counts its work in.
        rng: The source of all random numbers and seeds.
        compile_cost: What the step adds to compiling its loop; infinite to stay on the host.
    """

    #: The rows that fit a CPU's cache. More are split into blocks.
    MAX_CPU_ROWS = 2**10

    def __init__(
        self, target: Target, meter: Meter, rng: np.random.Generator, compile_cost: float
    ) -> None:
        assert target.program
        self.target, self._program, self._meter, self._rng = target, target.program, meter, rng
        self._compile_cost = costs.COMPILE_LOOP + 2 * target.program.compile_cost + compile_cost
        self._host_backend = HostBackend(rng)
        self._executables: dict[Hashable, Any] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(target, backend, *arguments)`, compiled if any argument is on a device.

        Equal functions share an executable, so `function` must be hashable.
        """
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments)):
            return function(self.target, self._host_backend, *arguments)
        return self._call_compiled(function, arguments)

    def run_steps(
        self, step: Step, state: LoopState, count: int, expected_count: float = 0.0
    ) -> LoopState:
        """Return `state` after `count` steps. Deadlines and checkpoints act between chunks.

        `expected_count` is the number of steps expected in all, which decides whether to compile.
        """

        meter = self._meter

        def run_chunk(carry: tuple[int, LoopState]) -> tuple[int, LoopState]:
            first, state = carry
            usage = state.usage
            if self._compile_cost == math.inf:
                rows, shared = step(self.target, self._host_backend, first, *state[:2])
                return first + 1, LoopState(rows, shared, usage)
            if not usage.step_count and _count_rows(state.rows) > self.MAX_CPU_ROWS:
                return first, state._replace(usage=self._measure_on_subset(step, state))
            saving = (usage.host_cost - usage.compiled_cost) / max(usage.step_count, 1)
            remaining_count = max(count - first, expected_count, usage.step_count)
            is_worthwhile = saving * remaining_count > self._compile_cost
            if not (usage.is_compiled or (is_worthwhile and meter.may_compile(self._program))):
                return first + 1, self._measure_step(step, first, state)
            step_cost = usage.compiled_cost / usage.step_count
            length = min(count - first, math.ceil(_CHUNK_COST / (step_cost + 1)))
            rows, shared = self._run_compiled(_Chunk(step), first, length, state)
            meter.charge(length * step_cost)
            return first + length, LoopState(rows, shared, usage._replace(is_compiled=True))

        return meter.run_while(lambda carry: carry[0] < count, run_chunk, (0, state), self._rng)[1]

    def _measure_step(self, step: Step, index: int, state: LoopState) -> LoopState:
        """Take one step on the host, and count what it would cost inside a compiled loop."""
        target, meter, compiled_costs = self.target, self._meter, []

        def run(program: Program, call: Any, factor: float, *arrays: Array) -> Sequence[Array]:
            work = program.cost(len(arrays[0]), True) - program.cost(0, True)
            compiled_costs.append(_CALL_COST + 5 * arrays[0].size + factor * work)
            return call(*arrays)

        gradient = target.density_gradient
        counting_target = replace(
            target,
            density=functools.partial(run, self._program, target.density, 1.0),
            density_gradient=gradient and functools.partial(run, self._program, gradient, 2.5),
            run=lambda other, *arrays: run(other, functools.partial(target.run, other), 1, *arrays),
        )
        start_cost, dispatch_count = meter.cost, meter.dispatch_count
        meter.charge(30_000)
        moved = step(counting_target, self._host_backend, index, *state[:2])
        usage = Usage(
            state.usage.step_count + 1,
            state.usage.host_cost + meter.cost - start_cost,
            state.usage.compiled_cost + sum(compiled_costs),
            # A loop that already goes to the accelerator at each step is compiled, to stay there.
            meter.dispatch_count > dispatch_count and on_accelerator(),
        )
        return LoopState(*moved, usage)

    def _measure_on_subset(self, step: Step, state: LoopState) -> Usage:
        """Return the usage of one step, measured on few rows so that many need take none here."""
        subset = state._replace(
            rows=jax.tree.map(lambda x: x[: self.MAX_CPU_ROWS].copy(), state.rows)
        )
        usage = self._measure_step(step, 0, subset).usage
        factor = _count_rows(state.rows) / self.MAX_CPU_ROWS
        return Usage(1, factor * usage.host_cost, factor * usage.compiled_cost, usage.is_compiled)

    def _run_compiled(self, chunk: _Chunk, first: int, length: int, state: LoopState) -> Any:
        row_count = _count_rows(state.rows)
        max_rows = _ACCELERATOR_ROWS if on_accelerator() else self.MAX_CPU_ROWS
        max_rows = max(1, min(max_rows, batch_bytes() // (4 * self._program.row_bytes)))
        if row_count <= max_rows:
            return self._call_compiled(chunk, (first, length, *state[:2]))
        block_count = math.ceil(row_count / max_rows)
        indexes = np.arange(block_count * math.ceil(row_count / block_count)) % row_count
        blocks = [
            self._add_seed(
                (first, length, jax.tree.map(operator.itemgetter(own), state.rows), state.shared)
            )
            for own in indexes.reshape(block_count, -1)
        ]
        rows, shared = zip(*self._compile(chunk, blocks[0])(blocks), strict=True)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:row_count], *rows), shared[0]

    def _call_compiled(self, function: Callable[..., Any], arguments: Any) -> Any:
        block = self._add_seed(arguments)
        return self._compile(function, block).run_resident(block)

    def _add_seed(self, arguments: Any) -> Any:
        block = self._rng.integers(2**64, dtype=np.uint64), arguments
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), block)

    def _compile(self, function: Callable[..., Any], block: Any) -> Any:
        leaves, structure = jax.tree.flatten(block)
        target, data = self.target, self._program.staged.constants
        key = function, target.block.tobytes(), structure, *((x.shape, x.dtype) for x in leaves)
        if key not in self._executables:

            def run(data: Any, block: Any) -> Any:
                return function(target.trace(data), TracedBackend(block[0]), *block[1])

            # Functions that differ only in the data share an executable.
            known = _cache_keys.setdefault(self._program, {})
            if key not in known:
                known[key] = compute_cache_key(run, data, block)
            is_cpu = not on_accelerator()
            self._executables[key] = compiled_blocks((known[key], structure), run, data, is_cpu)
        return self._executables[key]


@dataclass(frozen=True)
class _Chunk:
    """`length` steps from the index `first`, as one function."""

    step: Step

    def __call__(
        self, target: Target, backend: Backend, first: Any, length: Any, rows: Any, shared: Any
    ) -> Any:
        def body(index: Any, carry: Any, backend: Backend) -> Any:
            return self.step(target, backend, first + index, *carry)

        return backend.fori_loop(length, body, (rows, shared))


def _count_rows(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])


def fetch[Tree](tree: Tree) -> Tree:
    """Return `tree` with each device array as a NumPy array, and everything else as it is."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)
