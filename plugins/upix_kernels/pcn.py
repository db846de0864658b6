"""Preconditioned Crank-Nicolson (pCN) steps (Cotter et al. 2013) with a Student-t reference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from upix.api import Backend, Info, Particles, Target
from upix_kernels.metropolis import metropolis
from upix_kernels.tuning import PreconditionedKernel, Tuning
from upix_numerics import adapt_log_step


@dataclass(frozen=True)
class PCN(PreconditionedKernel):
    """z' = √(1 − s²) z + s √v ε, with v drawn given z so that the fitted t is left invariant.

    The step size s is adapted between a random walk and, if the fit is good, independence sampling.
    """

    #: The fraction of steps that are shortened: long ones never cross the neck of a funnel.
    short_step_fraction: float = 0.5

    def get_initial_step(self, dimension: int) -> Any:
        return 0.8

    def step(
        self, target: Target, particles: Particles, state: Tuning, backend: Backend, learning: Any
    ) -> tuple[Particles, Tuning, Info]:
        xp, preconditioner = backend.xp, state.preconditioner
        current = preconditioner.whiten(target.read(particles.position))
        chain_count, dimension = current.shape
        degrees_of_freedom = 4.0 + dimension
        exponent = (degrees_of_freedom + dimension) / 2
        quadratic = degrees_of_freedom + xp.einsum("ij,ij->i", current, current)
        variance = quadratic / (2 * backend.gamma(exponent, chain_count))
        log_shrinkage = xp.maximum(
            0.0, 2 - 2 * (1 - backend.uniform(chain_count)) / self.short_step_fraction
        )
        step_size = xp.minimum(1.0, xp.exp(state.log_step)) * xp.exp(-log_shrinkage)
        proposed = xp.sqrt(1 - step_size**2)[:, None] * current
        proposed += (step_size * xp.sqrt(variance))[:, None] * backend.normal(
            chain_count, dimension
        )
        correction = exponent * xp.log(
            (degrees_of_freedom + xp.einsum("ij,ij->i", proposed, proposed)) / quadratic
        )
        position = target.write(
            particles.position, preconditioner.mean + preconditioner.unwhiten(proposed)
        )
        particles, info = metropolis(
            target, particles, target.evaluate(position), backend, correction
        )
        acceptance_rate = (info.accepted * (log_shrinkage == 0)).mean() / (
            1 - self.short_step_fraction
        )
        log_step = adapt_log_step(state.log_step, acceptance_rate - 0.2, 2 * learning, 0.3)
        return particles, state._replace(log_step=log_step), info
