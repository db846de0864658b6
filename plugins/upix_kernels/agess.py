"""Adaptive generalised elliptical slice sampling (Marco and Tokdar, arXiv 2605.21659)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from upix.api import Array, Backend, Info, Particles, Target
from upix_kernels.tuning import PreconditionedKernel
from upix_numerics import Preconditioner

# After this many shrinks the bracket has zero width, and the chain keeps its state.
_MAX_SHRINK_COUNT = 100
# Below this dimension, coordinate-wise sweeps add nothing to the joint step.
_MIN_SWEEP_DIMENSION = 10
# A fraction of the ellipses is inflated, so that too narrow a fit cannot trap a chain.
_INFLATED_FRACTION, _INFLATION_FACTOR = 0.03, 4.0


class AGESSState(NamedTuple):
    preconditioner: Preconditioner
    #: The number of fits averaged into `preconditioner`.
    fit_count: Any


@dataclass(frozen=True)
class AGESS(PreconditionedKernel):
    """Elliptical slice sampling with a Student-t fit to the target. It needs no gradients.

    The target is factored as t(x) · π(x) / t(x), where t has `freedom` degrees of freedom, and the
    slice is taken on the ratio (Nishihara, Murray and Adams 2014). The n-th fit has weight n^(-2/3)
    in the mean and covariance, so adaptation diminishes. In ten or more dimensions a step is
    followed by a coordinate-wise sweep with probability `sweeps`, or more during adaptation. Sweeps
    mix even if the fit is poor.
    """

    freedom: float = 6.0
    sweeps: float = 0.02
    groupwise: ClassVar[bool] = True
    compile_cost: ClassVar[float] = 8e8
    continuous_only: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not (0 < self.freedom < np.inf and 0 <= self.sweeps <= 1):
            raise ValueError(f"AGESS needs freedom > 0 and sweeps between 0 and 1, not {self}.")

    def get_initial_step(self, dimension: int) -> Any:
        return 1.0

    def init(self, target: Target, particles: Particles) -> Any:
        return AGESSState(super().init(target, particles).preconditioner, np.zeros(()))

    def tune(self, target: Target, state: Any, positions: np.ndarray) -> Any:
        old, new = state.preconditioner, Preconditioner.fit(target.read(positions))
        fit_count = state.fit_count + 1
        # A large change means that the chains were not stationary, so the average restarts.
        drift = np.abs(new.mean - old.mean) / new.sd + np.abs(old.sd / new.sd - 1)
        if drift.max() > 1:
            return AGESSState(new, np.ones(()))
        return AGESSState(_average_fits(old, new, fit_count ** (-2 / 3)), fit_count)

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, Any, Info]:
        xp = backend.xp
        preconditioner = state.preconditioner
        chain_count, dimension = target.read(particles.position).shape
        scale = xp.where(
            backend.uniform(chain_count, 1) < _INFLATED_FRACTION, _INFLATION_FACTOR, 1.0
        )
        whitened = preconditioner.whiten(target.read(particles.position)) / scale
        particles, has_moved = self._sample_ellipse(
            target,
            particles,
            whitened,
            lambda z: preconditioner.mean + preconditioner.unwhiten(scale * z),
            backend,
        )

        def update_coordinate(column: Any, current: Particles, backend: Backend) -> Particles:
            values, is_selected = target.read(current.position), xp.arange(dimension) == column
            whitened = ((values - preconditioner.mean) / preconditioner.sd)[:, column][:, None]

            def unwhiten(z: Array) -> Array:
                return xp.where(is_selected, preconditioner.mean + preconditioner.sd * z, values)

            return self._sample_ellipse(target, current, whitened, unwhiten, backend)[0]

        if dimension >= _MIN_SWEEP_DIMENSION and self.sweeps:
            is_sweep_due = backend.uniform() < self.sweeps * (1 + 10 * learning)
            particles = backend.fori_loop(dimension * is_sweep_due, update_coordinate, particles)
        return particles, state, Info(has_moved * 1.0, xp.zeros(chain_count), xp.zeros(chain_count))

    def _sample_ellipse(
        self,
        target: Target,
        current: Particles,
        whitened: Array,
        unwhiten: Callable[[Array], Array],
        backend: Backend,
    ) -> tuple[Particles, Array]:
        """Take one elliptical slice step (Murray, Adams and MacKay 2010) from `whitened`.

        The fit is a standard t in the coordinates of `whitened`, which `unwhiten` maps to those of
        the block. Returns the particles, and which of them have moved.
        """
        xp, (chain_count, dimension) = backend.xp, whitened.shape
        exponent = (self.freedom + dimension) / 2

        def compute_quadratic(z: Array) -> Array:
            return self.freedom + (z * z).sum(axis=1)

        # The auxiliary point is conditionally t, so the pair is invariant under rotation.
        variance = compute_quadratic(whitened) / (2 * backend.gamma(exponent, chain_count))
        auxiliary = xp.sqrt(variance)[:, None] * backend.normal(chain_count, dimension)
        log_threshold = target.log_density(current) + exponent * xp.log(compute_quadratic(whitened))
        log_threshold = log_threshold + xp.log(backend.uniform(chain_count))

        def shrink_bracket(carry: Any, backend: Backend) -> Any:
            accepted, is_done, angle, low, high, count = carry
            z = whitened * xp.cos(angle)[:, None] + auxiliary * xp.sin(angle)[:, None]
            proposed = target.evaluate(target.write(current.position, unwhiten(z)))
            is_in_slice = (
                target.log_density(proposed) + exponent * xp.log(compute_quadratic(z))
                > log_threshold
            )
            low, high = xp.where(angle < 0, angle, low), xp.where(angle < 0, high, angle)
            angle = low + (high - low) * backend.uniform(chain_count)
            accepted = proposed.where(is_in_slice & ~is_done, accepted)
            return accepted, is_done | is_in_slice, angle, low, high, count + 1

        angle = 2 * np.pi * backend.uniform(chain_count)
        carry = current, xp.zeros(chain_count, bool), angle, angle - 2 * np.pi, angle, 0
        return backend.while_loop(
            lambda carry: ~carry[1].all() & (carry[-1] < _MAX_SHRINK_COUNT), shrink_bracket, carry
        )[:2]


def _average_fits(old: Preconditioner, new: Preconditioner, weight: float) -> Preconditioner:
    """Return the average of the means and of the covariances, with `weight` on `new`."""
    mean = (1 - weight) * old.mean + weight * new.mean
    if old.cholesky_factor is None or new.cholesky_factor is None:
        return Preconditioner(mean, np.sqrt((1 - weight) * old.sd**2 + weight * new.sd**2))
    factors = np.sqrt(1 - weight) * old.factor, np.sqrt(weight) * new.factor
    return Preconditioner.from_factor(mean, np.vstack(factors))
