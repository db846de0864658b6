"""The density that a kernel leaves invariant, and the points that it moves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from upix.devices.sharding import shard_along_plate
from upix.graph import Program
from upix.sampling.meter import Meter
from upix.slp.densities import compute_tempered_gradient, create_gradient_program
from upix.slp.slp import SLP

#: A NumPy array on the host, a JAX array inside compiled code.
Array = Any


class Particles(NamedTuple):
    """Positions x, one in each row, with log p(x) and log L(x). Off the path log L is −∞."""

    position: Array
    log_prior: Array
    log_likelihood: Array

    def take(self, rows: Any) -> Particles:
        """Return the particles at the indexes `rows`."""
        return Particles(*(field[rows] for field in self))

    def where(self, chosen: Array, other: Particles) -> Particles:
        """Return these particles where `chosen` is true, and `other` elsewhere."""
        xp = chosen.__array_namespace__()
        return Particles(
            xp.where(chosen[:, None], self.position, other.position),
            xp.where(chosen, self.log_prior, other.log_prior),
            xp.where(chosen, self.log_likelihood, other.log_likelihood),
        )

    @staticmethod
    def concatenate(parts: Sequence[Particles]) -> Particles:
        """Join the rows of `parts`, on the host."""
        return Particles(*map(np.concatenate, zip(*parts, strict=True)))


def map_program(program: Program, *arrays: Array) -> Sequence[Array]:
    """Apply `program` to each row of `arrays`, on the host or inside JAX code."""
    if any(isinstance(array, jax.Array) for array in arrays):
        return jax.vmap(program.trace)(*arrays)
    return program(*arrays)


@dataclass(frozen=True)
class Target:
    """prior(x) · likelihood(x)^β on the positions x of an SLP, of which `block` may move.

    `beta` is a number or has one entry for each row.
    """

    slp: SLP
    #: Positions → log prior, log likelihood.
    density: Callable[[Array], Sequence[Array]]
    #: Positions, β for each row → log prior, log likelihood, tempered gradient.
    density_gradient: Callable[[Array, Array], Sequence[Array]] | None
    block: np.ndarray
    beta: Any = 1.0
    #: Applies any other program to rows, and counts the work where `density` does.
    run: Callable[..., Sequence[Array]] = map_program
    #: Whether `density` is the SLP's own, so that the SLP's factors may stand in for it.
    is_posterior: bool = False
    #: As `run`, where `Meter.interpret` is the quicker.
    interpret: Callable[..., Sequence[Array]] = map_program
    #: The program behind `density`, from which a compiled loop rebuilds the target.
    program: Program | None = None

    @staticmethod
    def of(slp: SLP, meter: Meter, program: Program | None = None) -> Target:
        """Return the SLP's posterior on the host, or the target of another `program`.

        `program` maps a position to a log prior and a log likelihood.
        """
        joint = program or slp.densities.joint
        get_gradient = functools.cache(
            lambda: create_gradient_program(joint) if program else slp.densities.gradient
        )

        def gradient(position: Array, beta: Array) -> Sequence[Array]:
            return meter.run(get_gradient(), position, beta)

        def density(position: Array) -> Sequence[Array]:
            # Handling a row costs about this much, whatever the kernel.
            meter.charge(100_000 + 40 * len(position) + 15 * position.size)
            return meter.run(joint, position)

        block = np.arange(slp.space.dimension)
        interpret = map_program if program else meter.interpret
        return Target(slp, density, gradient, block, 1.0, meter.run, not program, interpret, joint)

    def trace(self, data: Sequence[Array] | None = None) -> Target:
        """Return this target for use inside `jax.jit`.

        `data` is `program.staged.constants`, if those are arguments of the jitted function.
        """
        assert self.program
        staged = self.program.staged
        joint = functools.partial(staged.function, shard_along_plate(data or staged.constants))
        gradient = self.density_gradient and jax.vmap(
            functools.partial(compute_tempered_gradient, joint)
        )
        traced: dict[str, Any] = {"run": map_program, "interpret": map_program}
        return replace(self, density=jax.vmap(joint), density_gradient=gradient, **traced)

    def at(self, beta: Any) -> Target:
        """Return this target at the inverse temperature `beta`."""
        return replace(self, beta=beta)

    def on(self, block: np.ndarray) -> Target:
        """Return this target with only the coordinates `block` free to move."""
        return replace(self, block=block)

    def evaluate(self, position: Array) -> Particles:
        """Return the particles at `position`, of shape (rows, dimension)."""
        return Particles(position, *self.density(position))

    def gradient(self, position: Array) -> tuple[Particles, Array]:
        """Return the particles, and the gradient of `log_density` along the block."""
        assert self.density_gradient, "this target has no gradient"
        beta = self.beta * position.__array_namespace__().ones(len(position))
        log_prior, log_likelihood, gradient = self.density_gradient(position, beta)
        return Particles(position, log_prior, log_likelihood), self.read(gradient)

    def log_density(self, particles: Particles) -> Array:
        """Return log p + β log L for each row; −∞ off the path, also at β = 0."""
        xp = particles.log_likelihood.__array_namespace__()
        on_path = particles.log_likelihood > -np.inf
        # At β = 0 the plain product would be NaN off the path.
        tempered = self.beta * xp.where(on_path, particles.log_likelihood, 0.0)
        return xp.where(on_path, particles.log_prior + tempered, -np.inf)

    def read(self, position: Array) -> Array:
        """Return the block's columns of `position`."""
        return position if len(self.block) == position.shape[1] else position[:, self.block]

    def write(self, position: Array, columns: Array) -> Array:
        """Return `position` with the block's columns replaced by `columns`."""
        if len(self.block) == position.shape[1]:
            return columns
        if not isinstance(position, np.ndarray):
            return position.at[:, self.block].set(columns)
        written = position.copy()
        written[:, self.block] = columns
        return written
