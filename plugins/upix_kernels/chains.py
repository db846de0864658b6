"""Many chains of one kernel, stepped by the loop driver."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from upix.api import (
    Array,
    Backend,
    Capabilities,
    Driver,
    Info,
    Kernel,
    LoopState,
    Meter,
    Particles,
    Target,
    Usage,
    fetch,
    on_accelerator,
)

# The fractions of the warm-up after which the kernel is tuned.
_WARMUP_WINDOWS = (0.1, 0.1, 0.2, 0.35)
# A buffer is downloaded whole, and this many steps make a round trip negligible.
_MAX_ACCELERATOR_CAPACITY = 256


class ChainState(NamedTuple):
    """Chains with a ring buffer of their recent states. Its arrays may be on the device."""

    particles: Particles
    kernel_state: Any
    #: Chains on the first axis and slots on the second.
    buffer: Particles
    #: The number of states recorded so far. The n-th is in slot n modulo the capacity.
    record_count: int
    usage: Usage

    @staticmethod
    def create(
        particles: Particles, kernel_state: Any, capacity: int, usage: Usage | None = None
    ) -> ChainState:
        """Return chains at `particles`, with a copy of those in each of `capacity` slots."""
        buffer = Particles(*(x[:, None].repeat(capacity, axis=1) for x in particles))
        return ChainState(particles, kernel_state, buffer, 0, usage or Usage())

    @property
    def capacity(self) -> int:
        return self.buffer.log_prior.shape[1]


def advance_chains(
    driver: Driver,
    kernel: Kernel,
    state: ChainState,
    beta: Any,
    step_count: int,
    record_count: int,
    learning: float = 0.0,
    expected_step_count: float = 0.0,
) -> tuple[ChainState, Array]:
    """Take `step_count` steps at `beta`, and record `record_count` evenly spaced states.

    Returns the new state, and the sums of each chain's `Info` fields in a row. `learning` goes to
    the kernel, and `expected_step_count` to the driver.
    """
    # The host writes the buffer in place, and a checkpoint may still hold the old one.
    buffer = Particles(*(x.copy() if isinstance(x, np.ndarray) else x for x in state.buffer))
    info_sums = np.zeros((len(state.particles.position), len(Info._fields)))
    row_beta, shared_beta = (beta, None) if np.ndim(beta) else (None, np.float64(beta))
    counts = np.array([state.record_count, record_count, step_count])
    start = LoopState(
        (state.particles, buffer, info_sums, row_beta),
        (state.kernel_state, shared_beta, np.float64(learning), counts),
        state.usage,
    )
    rows, shared, usage = driver.run_steps(
        _KernelStep(kernel), start, step_count, expected_step_count
    )
    particles, buffer, info_sums, _ = rows
    total_count = state.record_count + record_count
    return ChainState(particles, shared[0], buffer, total_count, usage), info_sums


class _KernelStep:
    """One step of `advance_chains`. Equal kernels compare equal, even if they hold arrays."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __call__(self, target: Target, backend: Backend, index: Any, rows: Any, shared: Any) -> Any:
        (particles, buffer, info_sums, row_beta), (state, beta, learning, counts) = rows, shared
        tempered = target.at(row_beta if beta is None else beta)
        particles, state, info = self.kernel.step(tempered, particles, state, backend, learning)
        # The last write to a slot is the state that is kept.
        slot = (counts[0] + index * counts[1] // counts[2]) % buffer.log_prior.shape[1]
        written = (
            backend.set_item(old, np.s_[:, slot], new)
            for old, new in zip(buffer, particles, strict=True)
        )
        info_sums = info_sums + backend.xp.array(info).T
        return (particles, Particles(*written), info_sums, row_beta), (state, *shared[1:])

    def __hash__(self) -> int:
        return hash(type(self.kernel))

    def __eq__(self, other: Any) -> bool:
        try:
            return self.kernel is other.kernel or bool(self.kernel == other.kernel)
        except ValueError:
            return False


def get_compile_cost(kernel: Kernel) -> float:
    """Return the `compile_cost` for a `Driver` of this kernel."""
    capabilities = Capabilities.of(kernel)
    return math.inf if capabilities.prefers_host else capabilities.compile_cost


class Run(NamedTuple):
    """`trace` has chains on its first axis and draws on its second; `info` is summed over steps."""

    trace: Particles
    info: Info


class Chains:
    """One chain for each row of `particles`.

    `target` is `Target.of(slp, meter)`, on any block and at any β. `state` is the kernel's, if it
    has one already. `expected_step_count` is for the whole run, and decides whether to compile.
    """

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        particles: Particles,
        meter: Meter,
        rng: np.random.Generator,
        state: Any = None,
        expected_step_count: float = 0.0,
    ) -> None:
        self.kernel, self.target = kernel, target
        self._meter, self._rng, self._expected_step_count = meter, rng, expected_step_count
        # Replicas are in the kernel's state, which a driver cannot split into blocks of rows.
        is_unsplittable = Capabilities.of(kernel).without_replicas and (
            len(particles.position) > Driver.MAX_CPU_ROWS
        )
        compile_cost = math.inf if is_unsplittable else get_compile_cost(kernel)
        self._driver = Driver(target.at(1.0), meter, rng, compile_cost)
        capacity = 2**16 // particles.position.size
        if on_accelerator():
            capacity = min(2**20 // particles.position.size, _MAX_ACCELERATOR_CAPACITY)
        state = kernel.init(target, particles) if state is None else state
        self._chains = ChainState.create(particles, state, max(capacity, 1))

    @property
    def particles(self) -> Particles:
        """The chains' present states, on the host."""
        return fetch(self._chains.particles)

    @property
    def state(self) -> Any:
        """The kernel's present state, on the host."""
        return fetch(self._chains.kernel_state)

    def warm_up(self, steps: int, posterior_positions: np.ndarray | None = None) -> None:
        """Adapt in expanding windows, tuning the kernel after each, and then adapt step sizes.

        The kernel is tuned to the window's draws, or to `posterior_positions` if those are given.
        """
        if posterior_positions is not None:
            self.tune(posterior_positions)
        chain_count, dimension = self._chains.particles.position.shape
        sample_size = max(min(4096 + 16 * dimension, 2**19 // dimension), 4 * chain_count)
        for fraction in _WARMUP_WINDOWS:
            length = math.ceil(fraction * steps)
            thin = min(math.ceil(length * chain_count / sample_size), length)
            positions = self.run(length, thin, learning=1.0).trace.position
            late_positions = positions[:, positions.shape[1] // 4 :].reshape(-1, dimension)
            self.tune(late_positions if posterior_positions is None else posterior_positions)
        self.adapt_step_sizes(math.ceil((1 - sum(_WARMUP_WINDOWS)) * steps))

    def tune(self, positions: np.ndarray) -> None:
        tuned = self.kernel.tune(self.target, self.state, positions)
        self._chains = self._chains._replace(kernel_state=tuned)

    def adapt_step_sizes(self, steps: int) -> None:
        """Adapt step sizes for `steps` steps, with a decreasing learning rate."""
        for learning in (0.7, 0.3, 0.1):
            self.run(math.ceil(steps / 3), math.ceil(steps / 3), learning)

    def run(
        self, steps: int, thin: int = 1, learning: float = 0.0, after: Particles | None = None
    ) -> Run:
        """Take at least `steps` steps, and return every `thin`-th appended to the trace `after`."""
        first = after.position.shape[1] if after else 0
        length = first + math.ceil(steps / thin)
        # Filled in place: for a large SLP, copying the draws costs as much as making them.
        trace = Particles(
            *(np.zeros((len(x), length, *x.shape[1:])) for x in self._chains.particles)
        )
        for field, earlier in zip(trace, after or (), strict=False):
            field[:, :first] = earlier
        expected_step_count = max(self._expected_step_count, steps)

        def fill_buffer(carry: Any) -> Any:
            start, trace, info_sums, chains = carry
            count = min(length - start, chains.capacity)
            counts = count * thin, count, learning, expected_step_count
            chains, sums = advance_chains(
                self._driver,
                self.kernel,
                chains._replace(record_count=0),
                self.target.beta,
                *counts,
            )
            for field, recorded in zip(trace, chains.buffer, strict=True):
                field[:, start : start + count] = np.asarray(recorded)[:, :count]
            return start + count, trace, info_sums + np.asarray(sums), chains

        carry = first, trace, np.zeros((len(trace.position), len(Info._fields))), self._chains
        _, trace, info_sums, self._chains = self._meter.run_while(
            lambda carry: carry[0] < length, fill_buffer, carry, self._rng
        )
        return Run(trace, Info(*info_sums.T))
