"""Updates of a block that evaluate only the factors in its Markov blanket."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix.api import SLP, Array, Backend, Capabilities, Info, Particles, Target, get_plugin_registry
from upix.graph import Program
from upix_blocks.factors import Factors

# Above this magnitude, a difference of log densities suffers from cancellation.
_MAX_MAGNITUDE = 1e9


def conditional(slp: SLP, block: np.ndarray) -> Program:
    """Return position → log prior and log likelihood, up to terms independent of `block`."""
    factors = Factors.of(slp)
    return factors.memoize("conditional", block, factors.build_conditional)


@dataclass(frozen=True)
class Local:
    """`kernel`, on a target that evaluates only the factors adjacent to its block."""

    kernel: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel", get_plugin_registry().resolve("kernel", self.kernel))
        if Capabilities.of(self.kernel).wraps_kernel:
            name = type(self.kernel).__name__
            raise TypeError(f"{name} needs the joint density. Write {name}(Local(kernel)).")

    @property
    def prefers_host(self) -> bool:
        return Capabilities.of(self.kernel).prefers_host

    @property
    def least_warmup(self) -> int:
        return Capabilities.of(self.kernel).least_warmup

    @property
    def compile_cost(self) -> float:
        return Capabilities.of(self.kernel).compile_cost

    def init(self, target: Target, particles: Particles) -> Any:
        local = _localize(target)
        return self.kernel.init(local, local.evaluate(particles.position))

    def tune(self, target: Target, state: Any, positions: np.ndarray) -> Any:
        return self.kernel.tune(_localize(target), state, positions)

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, Any, Info]:
        local = _localize(target)
        before = local.evaluate(particles.position)
        after, state, info = self.kernel.step(local, before, state, backend, learning)
        particles = Particles(
            after.position,
            particles.log_prior + (after.log_prior - before.log_prior),
            particles.log_likelihood + (after.log_likelihood - before.log_likelihood),
        )
        is_imprecise = ~(abs(before.log_prior) + abs(before.log_likelihood) < _MAX_MAGNITUDE).all()
        particles = backend.fori_loop(
            1 * is_imprecise, lambda _, stale, __: target.evaluate(stale.position), particles
        )
        return particles, state, info

    def report(self, state: Any) -> dict[str, Any]:
        return dict(Capabilities.of(self.kernel).report(state))


def _localize(target: Target) -> Target:
    if not target.is_posterior:
        return target
    factors, program = Factors.of(target.slp), conditional(target.slp, target.block)

    def gradient(position: Array, beta: Array) -> Sequence[Array]:
        program_gradient = factors.memoize("gradient", target.block, factors.build_gradient)
        return target.run(program_gradient, position, beta)

    return replace(
        target,
        density=lambda position: target.run(program, position),
        density_gradient=target.density_gradient and gradient,
        is_posterior=False,
    )
