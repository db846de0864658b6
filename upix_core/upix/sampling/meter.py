"""Counting a task's work, and compiling a program once interpreting it costs more."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from upix.devices.placement import cancellation, on_accelerator
from upix.graph import Program, ancestors
from upix.graph.primitives.callbacks import has_sequential_callback
from upix.sampling.draws import Draws
from upix.sampling.progress import current_progress
from upix.timing import OutOfTime, check_deadline

# The interpreter often takes only this fraction of its nominal cost.
_MIN_ACTUAL_FRACTION = 0.55
# The nominal cost of interpreting between two checks of the deadline.
_MAX_CHUNK_COST = 1e8
# Any method evaluates a density on at least this many rows.
_MIN_ROW_COUNT = 256
_is_compilable: WeakKeyDictionary[Program, bool] = WeakKeyDictionary()


class Meter:
    """Runs programs and loops for one task. `cost` is in nominal nanoseconds, the unit of effort.

    `expected_remaining_cost` is that of the whole SLP. A meter's decisions depend on counts alone,
    so a task gives the same numbers in any process.
    """

    def __init__(self, expected_remaining_cost: float = 0.0, deadline: float = math.inf) -> None:
        self.cost = 0.0
        #: The number of calls of compiled programs, each a round trip on an accelerator.
        self.dispatch_count = 0
        self._expected_remaining_cost, self._deadline = expected_remaining_cost, deadline
        #: The cost that compiling each program would have saved so far.
        self._savings: dict[Program, float] = {}
        self._restored_savings: dict[int, float] = {}

    def run(self, program: Program, *arrays: np.ndarray) -> list[np.ndarray]:
        """Return `program(*arrays)` and count its cost. It is compiled once that is cheaper."""
        row_count = len(arrays[0]) if arrays else 1
        host_cost, compiled_cost = _estimate_costs(program, row_count)
        if program not in self._savings:
            self._savings[program] = self._restored_savings.get(_hash_program(program), 0.0)
        self._savings[program] += _MIN_ACTUAL_FRACTION * host_cost - compiled_cost
        saving = self._savings[program]
        if saving > 0.02 * program.compile_cost:
            # The remaining work is expected to be distributed as the work so far was.
            saving *= 1 + self._expected_remaining_cost / (self.cost + host_cost)
        if on_accelerator() and saving > 0:
            # A costly program goes to the device at once, and not again in each task after a delay.
            min_host, min_compiled = _estimate_costs(program, _MIN_ROW_COUNT)
            saving = max(saving, _MIN_ACTUAL_FRACTION * min_host - min_compiled)
        if saving > program.compile_cost and self.may_compile(program):
            self.charge(compiled_cost)
            self.dispatch_count += 1
            return program(*arrays, compiled=True)
        self.charge(host_cost)
        self.dispatch_count += not program.interpretable
        chunk_count = (
            min(row_count, int(host_cost / _MAX_CHUNK_COST)) if program.interpretable else 1
        )
        if chunk_count < 2:
            return program(*arrays)
        outputs = []
        for chunk in zip(*(np.array_split(array, chunk_count) for array in arrays), strict=True):
            self.charge(0.0)
            outputs.append(program(*chunk))
        return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]

    def get_savings(self) -> dict[int, float]:
        """Return what compiling each program would have saved so far, as plain data."""
        savings = {_hash_program(program): saving for program, saving in self._savings.items()}
        return self._restored_savings | savings

    def restore_savings(self, savings: dict[int, float]) -> None:
        """Continue from `get_savings` of this meter or of an earlier task's."""
        self._restored_savings = savings
        self._savings.clear()

    @staticmethod
    def may_compile(program: Program) -> bool:
        """False if it calls Python for each row: compiled, no deadline could stop it in between."""
        if program not in _is_compilable:
            operations = (node.op for node in ancestors(program.outputs) if node.op)
            has_callback = any(has_sequential_callback(op.name, op.params) for op in operations)
            _is_compilable[program] = not has_callback
        return _is_compilable[program]

    def interpret(self, program: Program, *arrays: np.ndarray) -> list[np.ndarray]:
        """`run` for a few long rows in and out, which XLA on a CPU is slower to copy and pad."""
        if on_accelerator():
            return self.run(program, *arrays)
        self.charge(program.cost(len(arrays[0]), False))
        return program(*arrays)

    def charge(self, cost: float) -> None:
        """Count work done elsewhere. Raises `OutOfTime` past the deadline, or if cancelled."""
        self.cost += cost
        if time.time() > self._deadline or cancellation.get().is_set():
            raise OutOfTime
        check_deadline(cost)

    def run_while[State](
        self,
        condition: Callable[[State], object],
        step: Callable[[State], State],
        state: State,
        rng: np.random.Generator | None = None,
    ) -> State:
        """`state = step(state)` while `condition(state)`. A checkpoint keeps each finished step.

        `state` is plain data, like a method's state. A step may change nothing but this meter and
        `rng`, since a resumed task skips it. Whether a task enters a loop, and at what `cost`, must
        not depend on a cache.
        """
        progress = current_progress.get()
        if not progress or not progress.is_recording:
            while condition(state):
                state = step(state)
            return state
        bits = rng.bit_generator if rng else np.random.PCG64(0)
        index = progress.enter_loop((step.__qualname__, self.cost, repr(bits.state)))
        if saved := progress.snapshots[index].state:
            state, bits.state, self.cost, savings = saved
            self.restore_savings(savings)
        while condition(state):
            state = step(state)
            progress.record_step(index, (state, bits.state, self.cost, self.get_savings()))
        return state

    def run_once[T](self, function: Callable[[], T], rng: np.random.Generator | None = None) -> T:
        """`function()` as a single step of `run_while`, so that a checkpoint keeps its result."""
        results: tuple[T, ...] = ()
        return self.run_while(lambda done: not done, lambda _: (function(),), results, rng)[0]

    def offer_partial(self, compute: Callable[[], tuple[Draws, float] | None]) -> None:
        """Offer rough draws and log Z, computed only if the run ends during this first visit."""
        if progress := current_progress.get():
            progress.compute_partial = compute


def _estimate_costs(program: Program, row_count: int) -> tuple[float, float]:
    """Return the costs of one call from the host, interpreted and compiled."""
    compiled_cost = program.cost(row_count, True) + program.estimate_transfer_cost(row_count)
    return program.cost(row_count, False), compiled_cost


def _hash_program(program: Program) -> int:
    """Equal in every process."""
    return hash(tuple(node.fingerprint for node in program.outputs))
