"""Hamiltonian Monte Carlo (Duane et al. 1987; Neal 2011)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from upix import ModelError
from upix.api import Array, Backend, Info, Particles, Target
from upix_kernels.metropolis import metropolis
from upix_kernels.tuning import PreconditionedKernel, Tuning
from upix_numerics import Preconditioner, adapt_log_step

#: An energy error of at least this is a divergence.
DIVERGENCE_THRESHOLD = 1000.0


@dataclass(frozen=True)
class HMC(PreconditionedKernel):
    """Leapfrog trajectories of about a quarter period, in at most `max_steps` steps.

    The mass matrix and the step size are adapted, and the step size is jittered for each chain.
    """

    max_steps: int = 32
    continuous_only: ClassVar[bool] = True

    def get_initial_step(self, dimension: int) -> Any:
        return 0.7 * dimension**-0.25

    def init(self, target: Target, particles: Particles) -> Tuning:
        if target.density_gradient and (problem := diagnose_gradient(target, particles.position)):
            raise ModelError(f'HMC cannot run on {target.slp}: {problem}. Use kernel="rw".')
        return self.tune(target, super().init(target, particles), particles.position)

    def tune(self, target: Target, state: Tuning, positions: np.ndarray) -> Tuning:
        return state._replace(preconditioner=fit_preconditioner(target, positions))

    def step(
        self, target: Target, particles: Particles, state: Tuning, backend: Backend, learning: Any
    ) -> tuple[Particles, Tuning, Info]:
        xp, preconditioner, chain_count = backend.xp, state.preconditioner, len(particles.position)
        # A diagonal mass matrix leaves correlated directions wider, so they need more time.
        integration_time = 1.5 if preconditioner.cholesky_factor is not None else 3.0
        step_count = xp.clip(
            xp.ceil(integration_time * xp.exp(-state.log_step)), 1, self.max_steps
        ).astype(int)
        step_size = xp.exp(state.log_step) * (0.5 + 0.8 * backend.uniform(chain_count, 1))

        def leapfrog(_: Any, carry: Any, __: Backend) -> tuple[Particles, Array, Array]:
            point, momentum, force = carry
            momentum = momentum + step_size / 2 * force
            moved = target.read(point.position) + preconditioner.unwhiten(step_size * momentum)
            point, gradient = target.gradient(target.write(point.position, moved))
            force = preconditioner.whiten_gradient(gradient)
            return point, momentum + step_size / 2 * force, force

        initial_momentum = backend.normal(chain_count, len(target.block))
        start = (
            particles,
            initial_momentum,
            preconditioner.whiten_gradient(target.gradient(particles.position)[1]),
        )
        proposed, final_momentum, _ = backend.fori_loop(step_count, leapfrog, start)
        correction = ((initial_momentum**2).sum(axis=1) - (final_momentum**2).sum(axis=1)) / 2
        energy_error = target.log_density(particles) - target.log_density(proposed) - correction
        particles, info = metropolis(target, particles, proposed, backend, correction)
        diverged = ~(energy_error < DIVERGENCE_THRESHOLD) * (1 - info.exited)
        # A path exit says little about the step size, so it counts as half an acceptance.
        acceptance_rate = (info.accepted + info.exited / 2).mean()
        log_step = adapt_log_step(state.log_step, acceptance_rate - 0.75, 1.5 * learning, 0.4)
        return particles, state._replace(log_step=log_step), info._replace(diverged=diverged)


def fit_preconditioner(target: Target, positions: np.ndarray) -> Preconditioner:
    """Return a fit to `positions`, with scales from the gradients if there are few of them.

    √(sd of x / sd of the gradient) is exact for independent Gaussians, even from a few points that
    are far from the posterior.
    """
    preconditioner = Preconditioner.fit(target.read(positions))
    if (
        len(positions) >= 8 * len(target.block)
        or not target.density_gradient
        or np.ndim(target.beta)
    ):
        return preconditioner
    points = positions[:: 1 + len(positions) // 64]
    sd = np.sqrt(target.read(points).std(axis=0) / target.gradient(points)[1].std(axis=0))
    return Preconditioner(
        preconditioner.mean, np.where((sd > 0) & (sd < np.inf), sd, preconditioner.sd)
    )


def diagnose_gradient(target: Target, positions: np.ndarray) -> str | None:
    """Return the reason why gradients are unusable at `positions`, or None if they are usable."""
    try:
        particles, gradient = target.gradient(positions)
    except (ValueError, NotImplementedError) as error:
        return f"JAX cannot differentiate it ({str(error).splitlines()[0]})"
    is_finite = target.log_density(particles) > -1e100
    if np.isnan(gradient[is_finite]).any():
        return "its gradient is NaN where its density is finite"
    return None
