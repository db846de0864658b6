"""Kernel "barker" (Livingstone and Zanella 2022), as an example of a whole plugin."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from upix import hookimpl
from upix.api import Backend, Info, Particles, Register, Target
from upix_kernels import metropolis
from upix_numerics import Preconditioner

#: The preconditioner, and the log step size.
type State = tuple[Preconditioner, Any]


@dataclass(frozen=True)
class Barker:
    """A Gaussian step, each element of which is flipped to favour the gradient's sign."""

    acceptance: float = 0.5

    def init(self, target: Target, particles: Particles) -> State:
        if target.slp.space.is_discrete[target.block].any():
            raise ValueError(f"Barker moves continuous sites, but {target.slp} has others.")
        return Preconditioner.fit(target.read(particles.position)), np.float64(0.0)

    def tune(self, target: Target, state: State, positions: np.ndarray) -> State:
        return Preconditioner.fit(target.read(positions)), state[1]

    def step(
        self, target: Target, particles: Particles, state: State, backend: Backend, learning: Any
    ) -> tuple[Particles, State, Info]:
        xp, (preconditioner, log_step), current = backend.xp, state, target.read(particles.position)
        current_gradient = preconditioner.whiten_gradient(target.gradient(particles.position)[1])
        jump = xp.exp(log_step) * backend.normal(*current.shape)
        keeps_sign = xp.log(backend.uniform(*current.shape)) < -xp.logaddexp(
            0.0, -jump * current_gradient
        )
        jump = xp.where(keeps_sign, jump, -jump)
        position = target.write(particles.position, current + preconditioner.unwhiten(jump))
        proposed, gradient = target.gradient(position)
        # log q(current | proposed) − log q(proposed | current)
        reverse = xp.logaddexp(0.0, jump * preconditioner.whiten_gradient(gradient))
        correction = (xp.logaddexp(0.0, -jump * current_gradient) - reverse).sum(axis=1)
        particles, info = metropolis(target, particles, proposed, backend, correction)
        log_step = log_step + learning * (info.accepted.mean() - self.acceptance)
        return particles, (preconditioner, log_step), info


@hookimpl
def upix_register_kernels(register: Register) -> None:
    register("barker", Barker)
