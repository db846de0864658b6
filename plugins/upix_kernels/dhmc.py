"""Discontinuous Hamiltonian Monte Carlo (Nishimura, Dunson and Lu 2020)."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix import ModelError, dist
from upix.analysis import StagedDistribution, is_in_support
from upix.api import SLP, Array, Backend, Info, Particles, Site, Target, run_cache
from upix_kernels.hmc import DIVERGENCE_THRESHOLD, diagnose_gradient
from upix_kernels.metropolis import metropolis
from upix_kernels.sites import constrain_position, get_block_names


@dataclass(frozen=True)
class DHMC:
    """Trajectories of `steps` steps, whose size is uniform between `eps_min` and `eps_max`.

    A discontinuous coordinate has Laplace momentum. It moves by one step if its kinetic energy
    exceeds the rise in potential energy, and otherwise reflects, as it does at the boundary of the
    SLP. Smooth coordinates take leapfrog steps. Discrete ones are discontinuous, with step size
    one.

    `discontinuous` is a regular expression for sites, or a mapping from names to element masks; by
    default it is every site. A fully discontinuous site whose only constraints are bounds is
    integrated in constrained space, and all others in unconstrained space.
    """

    steps: int = 10
    eps_min: float = 0.1
    eps_max: float = 0.3
    discontinuous: str | Mapping[str, Any] = ".*"

    def __post_init__(self) -> None:
        if self.steps < 1 or not 0 < self.eps_min < self.eps_max < np.inf:
            raise ValueError(
                "DHMC needs steps >= 1 and 0 < eps_min < eps_max (one fixed size would keep each "
                f"chain on a grid), not {self.steps}, {self.eps_min}, {self.eps_max}."
            )

    def init(self, target: Target, particles: Particles) -> None:
        smooth = target.on(target.block[~self._get_discontinuous_mask(target)[target.block]])
        if smooth.block.size and (problem := diagnose_gradient(smooth, particles.position)):
            raise ModelError(f"DHMC needs every site discontinuous on {target.slp}: {problem}.")

    def tune(self, target: Target, state: None, positions: np.ndarray) -> None:
        return None

    def step(
        self, target: Target, particles: Particles, state: None, backend: Backend, learning: Any
    ) -> tuple[Particles, None, Info]:
        mask, slices = self._get_discontinuous_mask(target), target.slp.space.slices
        discontinuous_names = tuple(
            name for name in get_block_names(target) if mask[slices[name]].all()
        )
        view = _create_untransformed_view(target.slp, discontinuous_names)
        if target.density_gradient is None or view is target.slp:
            # A target without a gradient is not the SLP's own density, so it has no such view.
            smooth = ~mask if target.density_gradient else np.zeros_like(mask)
            proposed, correction = self._integrate_trajectory(target, particles, smooth, backend)
            return self._accept_or_reject(target, particles, proposed, correction, backend)

        # The view only generates the proposal. The Metropolis test uses `target`.
        run, space = target.run, view.space
        view_target = replace(
            target,
            slp=view,
            density=lambda position: run(view.densities.joint, position),
            density_gradient=lambda *arrays: run(view.densities.gradient, *arrays),
        )
        values = constrain_position(target, particles.position)
        (start,) = run(space.unconstrainer, *values.values())
        end, correction = self._integrate_trajectory(
            view_target, view_target.evaluate(start), ~mask, backend
        )
        (position,) = run(
            target.slp.space.unconstrainer, *constrain_position(view_target, end.position).values()
        )
        position = target.write(particles.position, target.read(position))
        for sign, target_position, view_position in (
            (1, particles.position, start),
            (-1, position, end.position),
        ):
            jacobians = (
                run(target.slp.space.log_jacobian, target_position),
                run(space.log_jacobian, view_position),
            )
            correction = correction + sign * (jacobians[0][0] - jacobians[1][0])
        return self._accept_or_reject(
            target, particles, target.evaluate(position), correction, backend
        )

    def _get_discontinuous_mask(self, target: Target) -> np.ndarray:
        """Return which coordinates of the SLP are discontinuous."""
        space, selection = target.slp.space, self.discontinuous
        mask = space.is_discrete.copy()
        for name, columns in space.slices.items():
            site_mask: Any = (
                re.fullmatch(selection, name) if isinstance(selection, str) else selection.get(name)
            )
            mask[columns] |= np.ravel(site_mask).astype(bool)
        return mask

    def _integrate_trajectory(
        self, target: Target, start: Particles, is_smooth: np.ndarray, backend: Backend
    ) -> tuple[Particles, Array]:
        """Return the end of one trajectory, and its initial minus its final kinetic energy."""
        xp, (chain_count, dimension) = backend.xp, start.position.shape
        smooth = target.on(target.block[is_smooth[target.block]])
        discontinuous = target.block[~is_smooth[target.block]]
        step_size = self.eps_min + (self.eps_max - self.eps_min) * backend.uniform(chain_count, 1)
        step_sizes = xp.where(target.slp.space.is_discrete, 1.0, step_size)
        laplace_momentum = xp.log(
            backend.uniform(chain_count, dimension) / backend.uniform(chain_count, dimension)
        )
        # Reversibility needs a coordinate order and its reverse to be equally probable.
        order = xp.where(backend.uniform() < 0.5, discontinuous, discontinuous[::-1])

        def update_coordinate(index: Any, carry: Any, _: Backend) -> tuple[Particles, Array]:
            point, momentum = carry
            column = order[index]
            is_selected, component = xp.arange(dimension) == column, momentum[:, column]
            jump = xp.sign(component) * step_sizes[:, column]
            proposed = target.evaluate(point.position + xp.where(is_selected, jump[:, None], 0.0))
            kinetic_energy = (
                xp.abs(component) + target.log_density(proposed) - target.log_density(point)
            )
            component = xp.where(
                kinetic_energy > 0, xp.sign(component) * kinetic_energy, -component
            )
            return proposed.where(kinetic_energy > 0, point), xp.where(
                is_selected, component[:, None], momentum
            )

        def sweep_coordinates(_: Any, carry: Any, backend: Backend) -> tuple[Particles, Array]:
            return (
                backend.fori_loop(len(discontinuous), update_coordinate, carry)
                if len(discontinuous)
                else carry
            )

        def take_half_step(position: Array, velocity: Array) -> Array:
            return smooth.write(position, smooth.read(position) + step_size / 2 * velocity)

        def leapfrog(index: Any, carry: Any, backend: Backend) -> Any:
            point, momentum, velocity, force = carry
            velocity = velocity + step_size / 2 * force
            midpoint = target.evaluate(take_half_step(point.position, velocity))
            point, momentum = sweep_coordinates(index, (midpoint, momentum), backend)
            point, force = smooth.gradient(take_half_step(point.position, velocity))
            # A midpoint of zero density does not conserve energy, so the trajectory is rejected.
            is_invalid = target.log_density(midpoint)[:, None] == -np.inf
            return (
                point,
                momentum,
                xp.where(is_invalid, np.inf, velocity + step_size / 2 * force),
                force,
            )

        if smooth.block.size:
            initial_velocity = backend.normal(chain_count, len(smooth.block))
            carry = start, laplace_momentum, initial_velocity, smooth.gradient(start.position)[1]
            end, momentum, final_velocity, _ = backend.fori_loop(self.steps, leapfrog, carry)
            correction = (initial_velocity**2 - final_velocity**2).sum(axis=1) / 2
        else:
            end, momentum = backend.fori_loop(
                self.steps, sweep_coordinates, (start, laplace_momentum)
            )
            correction = 0.0
        return end, correction + (xp.abs(laplace_momentum) - xp.abs(momentum)).sum(axis=1)

    def _accept_or_reject(
        self,
        target: Target,
        current: Particles,
        proposed: Particles,
        correction: Array,
        backend: Backend,
    ) -> tuple[Particles, None, Info]:
        energy_error = target.log_density(current) - target.log_density(proposed) - correction
        particles, info = metropolis(target, current, proposed, backend, correction)
        exited = backend.xp.where(backend.xp.isfinite(correction), info.exited, 1.0)
        return (
            particles,
            None,
            Info(info.accepted, exited, ~(energy_error < DIVERGENCE_THRESHOLD) * (1 - exited)),
        )


class _Untransformed(dist.Distribution):
    """`inner` with real support, so that it is not transformed, and zero density out of bounds."""

    support = dist.constraints.real

    def __init__(self, inner: dist.Distribution) -> None:
        self.inner = inner
        super().__init__(inner.batch_shape, inner.event_shape, validate_args=False)

    def log_prob(self, value: Any) -> Any:
        return jnp.where(is_in_support(self.inner, value), self.inner.log_prob(value), -jnp.inf)


def _has_bounds_only(distribution: dist.Distribution) -> np.ndarray:
    support = getattr(distribution.support, "base_constraint", distribution.support)
    return np.asarray(not support.event_dim and support is not dist.constraints.real)


@run_cache(256)
def _create_untransformed_view(slp: SLP, names: tuple[str, ...]) -> SLP:
    """Return `slp` with the bounded sites among `names` left untransformed."""
    replacements: dict[Any, Site] = {
        site: replace(site, distribution=StagedDistribution.of(_Untransformed(site.prior.build())))
        for site in slp.latents
        if site.name in names and not site.is_discrete and site.prior.call(_has_bounds_only).value
    }
    statements = tuple(replacements.get(statement, statement) for statement in slp.statements)
    return SLP(slp.registry, None, slp.path, statements, ()) if replacements else slp
