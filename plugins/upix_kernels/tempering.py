"""Non-reversible parallel tempering, with the schedule adaptation of Syed et al. (2022)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from upix.api import (
    Array,
    Backend,
    Capabilities,
    Info,
    Kernel,
    Particles,
    Target,
    get_plugin_registry,
)

_MIN_ADAPTATION_STEPS = 8


class TemperingState(NamedTuple):
    betas: Array
    #: The positions at every level but the first, which is the chain itself.
    replicas: tuple[Array, ...]
    kernel_states: tuple[Any, ...]
    #: For each adjacent pair of levels, the sum of its swap probabilities over `step_count` steps.
    swap_probability_sums: Array
    step_count: Any


@dataclass(frozen=True)
class Tempering:
    """Runs `kernel` on prior × likelihood^β at several β, and swaps adjacent levels' positions.

    `betas` decreases from 1. Without it there are `levels` values down to 0, adapted in warm-up to
    equalize the swap rates. The rates are in the SLP's diagnostics as "swap_rates".
    """

    kernel: Any = "auto"
    betas: Sequence[float] | None = None
    levels: int = 8
    wraps_kernel: ClassVar[bool] = True
    #: The replicas start at β = 1, and the schedule needs several adaptation rounds.
    least_warmup: ClassVar[int] = 120

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel", get_plugin_registry().resolve("kernel", self.kernel))
        if self.betas is not None:
            betas = tuple(map(float, self.betas))
            if (
                len(betas) < 2
                or betas[0] != 1
                or not (np.all(np.diff(betas) < 0) and betas[-1] >= 0)
            ):
                raise ValueError(f"betas must start at 1 and decrease to at least 0, not {betas}.")
            object.__setattr__(self, "betas", betas)
        elif self.levels < 2:
            raise ValueError(f"Tempering needs at least two levels, not {self.levels}.")

    @property
    def prefers_host(self) -> bool:
        return Capabilities.of(self.kernel).prefers_host

    @property
    def compile_cost(self) -> float:
        levels = len(self.betas) if self.betas else self.levels
        return levels * 2 * Capabilities.of(self.kernel).compile_cost

    @property
    def without_replicas(self) -> Kernel:
        """The kernel for an SMC population, which is tempered already."""
        return self.kernel

    def init(self, target: Target, particles: Particles) -> TemperingState:
        betas = np.array(self.betas or np.linspace(1, 0, self.levels) ** 4)
        states = tuple(self.kernel.init(_temper_target(target, beta), particles) for beta in betas)
        replicas = (particles.position,) * (len(betas) - 1)
        return TemperingState(betas, replicas, states, np.zeros(len(replicas)), np.zeros(()))

    def tune(self, target: Target, state: TemperingState, positions: np.ndarray) -> TemperingState:
        levels = zip(state.betas, state.kernel_states, (positions, *state.replicas), strict=True)
        tuned = tuple(
            self.kernel.tune(_temper_target(target, beta), kernel_state, x)
            for beta, kernel_state, x in levels
        )
        state = state._replace(kernel_states=tuned)
        if state.step_count < _MIN_ADAPTATION_STEPS:
            return state
        if self.betas is None:
            state = state._replace(
                betas=_adapt_schedule(
                    state.betas, 1 - state.swap_probability_sums / state.step_count
                )
            )
        return state._replace(
            swap_probability_sums=np.zeros_like(state.swap_probability_sums),
            step_count=np.zeros(()),
        )

    def step(
        self,
        target: Target,
        particles: Particles,
        state: TemperingState,
        backend: Backend,
        learning: Any,
    ) -> tuple[Particles, TemperingState, Info]:
        xp, chain_count = backend.xp, len(particles.position)
        levels = [particles, *map(target.evaluate, state.replicas)]
        results = [
            self.kernel.step(
                _temper_target(target, state.betas[index]), level, kernel_state, backend, learning
            )
            for index, (level, kernel_state) in enumerate(
                zip(levels, state.kernel_states, strict=True)
            )
        ]
        levels, swap_probabilities = [result[0] for result in results], {}
        for cold in (*range(0, len(levels) - 1, 2), *range(1, len(levels) - 1, 2)):
            colder, hotter = levels[cold : cold + 2]
            beta_difference = target.beta * (state.betas[cold] - state.betas[cold + 1])
            log_ratio = beta_difference * (hotter.log_likelihood - colder.log_likelihood)
            is_swapped = xp.log(backend.uniform(chain_count)) < log_ratio
            levels[cold : cold + 2] = (
                hotter.where(is_swapped, colder),
                colder.where(is_swapped, hotter),
            )
            swap_probabilities[cold] = xp.exp(xp.minimum(log_ratio, 0.0)).mean()
        state = TemperingState(
            state.betas,
            tuple(level.position for level in levels[1:]),
            tuple(result[1] for result in results),
            state.swap_probability_sums
            + xp.stack([swap_probabilities[cold] for cold in sorted(swap_probabilities)]),
            state.step_count + 1,
        )
        return levels[0], state, results[0][2]

    def report(self, state: TemperingState) -> dict[str, Any]:
        rates = state.swap_probability_sums / max(state.step_count, 1)
        return {"betas": state.betas.tolist(), "swap_rates": rates.tolist()}


def _temper_target(target: Target, beta: Any) -> Target:
    return replace(target, beta=target.beta * beta)


def _adapt_schedule(betas: np.ndarray, rejection_rates: np.ndarray) -> np.ndarray:
    """Return the β that divide the communication barrier equally (Syed et al. 2022)."""
    # A rejection rate saturates at one, so the distance of two levels is −log(1 − rate).
    barrier = np.cumsum([0.0, *(1e-3 - np.log1p(-np.minimum(rejection_rates, 0.99)))])
    # Near the posterior the barrier grows with log β, and only the last level is at zero.
    offset = betas[-2] / 4
    spaced = np.interp(np.linspace(0, barrier[-1], len(betas)), barrier, np.log(betas + offset))
    return np.concatenate([[1.0], np.exp(spaced[1:-1]) - offset, [0.0]])
