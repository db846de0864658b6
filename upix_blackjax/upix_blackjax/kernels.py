"""BlackJAX's kernels, vectorized over chains, in whitened coordinates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc import adjusted_mclmc, mala, metrics, nuts
from blackjax.mcmc import slice as slicing

from upix import ModelError
from upix.api import Array, Backend, Info, Particles, Target
from upix_blackjax.host_callback import pad_column_count, run_with_callback
from upix_blackjax.keys import create_key
from upix_kernels import PreconditionedKernel, diagnose_gradient, fit_preconditioner
from upix_numerics import Preconditioner

type LogDensity = Callable[[Array], Array]
# Small batches are padded to a fixed chain count, which costs less than a host callback.
_PADDED_CHAIN_COUNT, _MAX_PADDED_SIZE = 128, 4096


class AdaptationState(NamedTuple):
    preconditioner: Preconditioner
    step: DualAveragingAdaptationState


class Transition(NamedTuple):
    """The outcome of one chain's step."""

    displacement: Array
    acceptance: Array
    exited: Array
    diverged: Array


class BlackJAXKernel(PreconditionedKernel):
    """Adapts the step size by dual averaging (Hoffman and Gelman 2014), over all chains.

    The mass matrix is fitted to all chains together, and applied as a change of coordinates.
    """

    continuous_only: ClassVar[bool] = True
    uses_gradient: ClassVar[bool] = True
    #: The cost in `Meter` units of compiling the sampler together with one SLP's density.
    compile_cost: ClassVar[float] = 2.5e9
    target_acceptance: float = 0.8

    def __post_init__(self) -> None:
        if not 0 < self.target_acceptance < 1:
            raise ValueError(f"target_acceptance must lie between 0 and 1 in {self}.")

    def transition(
        self, key: Array, log_density: LogDensity, column_mask: Array, step_size: Array
    ) -> Transition:
        """Move one chain from the origin. `column_mask` is zero for padding, which is flat."""
        raise NotImplementedError

    def get_acceptance_statistic(self, transitions: Transition) -> Array:
        """Return the statistic that dual averaging drives to `target_acceptance`."""
        return transitions.acceptance

    def freeze_step_size(self, step_size: Array) -> Array:
        """Return the step size for sampling, given the adapted `step_size`."""
        return step_size

    def init(self, target: Target, particles: Particles) -> Any:
        preconditioner, log_step = super().init(target, particles)
        if self.uses_gradient and (problem := diagnose_gradient(target, particles.position)):
            name = type(self).__name__
            raise ModelError(f'{name} cannot run on {target.slp}: {problem}. Use kernel="slice".')
        return self.tune(
            target,
            AdaptationState(preconditioner, _init_dual_averaging(log_step)),
            particles.position,
        )

    def tune(self, target: Target, state: Any, positions: np.ndarray) -> Any:
        if self.uses_gradient:
            preconditioner = fit_preconditioner(target, positions)
        else:
            preconditioner = Preconditioner.fit(target.read(positions))
        if np.abs(np.log(preconditioner.sd / state.preconditioner.sd)).max() < 0.5:
            return AdaptationState(preconditioner, state.step)
        return AdaptationState(preconditioner, _init_dual_averaging(state.step.log_step_size_avg))

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, Any, Info]:
        preconditioner = state.preconditioner
        chain_count, dimension = target.read(particles.position).shape
        key_data = (backend.uniform(chain_count, 2) * 2**32).astype(np.uint32)
        run = self._step_on_host if backend.xp is np else self._step_traced
        transitions, step = run(target, particles.position, key_data, state, learning)
        displacement = preconditioner.unwhiten(transitions.displacement[:chain_count, :dimension])
        position = target.write(particles.position, target.read(particles.position) + displacement)
        acceptance, exited, diverged = (1.0 * field[:chain_count] for field in transitions[1:])
        info = Info(acceptance, exited, diverged * (1 - exited))
        return target.evaluate(position), AdaptationState(preconditioner, step), info

    def _step_on_host(
        self, target: Target, position: np.ndarray, key_data: Array, state: Any, learning: Any
    ) -> Any:
        current, preconditioner = target.read(position), state.preconditioner
        (chain_count, dimension), column_count = current.shape, pad_column_count(current.shape[1])
        # Padding repeats real chains and their keys, so that it never takes more iterations.
        chain_indices = (
            np.arange(max(chain_count, min(_PADDED_CHAIN_COUNT, _MAX_PADDED_SIZE // column_count)))
            % chain_count
        )

        def evaluate_on_host(displacements: np.ndarray) -> np.ndarray:
            points = target.write(
                position, current + preconditioner.unwhiten(displacements[:chain_count, :dimension])
            )
            outputs = np.zeros((chain_count, 1 + column_count * self.uses_gradient))
            if self.uses_gradient:
                particles, gradient = target.gradient(points)
                outputs[:, 1 : 1 + dimension] = preconditioner.whiten_gradient(gradient)
            else:
                particles = target.evaluate(points)
            outputs[:, 0] = target.log_density(particles)
            outputs[outputs[:, 0] == -np.inf, 1:] = 0.0
            return outputs[chain_indices]

        def step_all_chains(
            call_host: Any, key_data: Array, column_mask: Array, step: Any, learning: Array
        ) -> Any:
            def evaluate_with_gradient(displacement: Array) -> tuple[Array, Array]:
                outputs = call_host(displacement, 1 + column_count * self.uses_gradient)
                return outputs[0], outputs[1:]

            log_density = jax.custom_vjp(
                lambda displacement: evaluate_with_gradient(displacement)[0]
            )
            log_density.defvjp(evaluate_with_gradient, lambda gradient, scale: (scale * gradient,))
            # Adding a batched zero stops `vmap` from evaluating the shared origin only once.
            zeros = jnp.zeros(len(key_data))
            return self._step_chains(
                lambda zero, x: log_density(x + zero), zeros, key_data, column_mask, step, learning
            )

        column_mask = 1.0 * (np.arange(column_count) < dimension)
        return run_with_callback(
            self,
            step_all_chains,
            evaluate_on_host,
            key_data[chain_indices],
            column_mask,
            state.step,
            float(learning),
        )

    def _step_traced(
        self, target: Target, position: Array, key_data: Array, state: Any, learning: Any
    ) -> Any:
        dimension = len(target.block)

        def log_density(chain_data: tuple[Array, Array], displacement: Array) -> Array:
            row, chain_target = chain_data[0][None], target.at(chain_data[1])
            point = chain_target.write(
                row,
                chain_target.read(row) + state.preconditioner.unwhiten(displacement[:dimension]),
            )
            return chain_target.log_density(chain_target.evaluate(point))[0]

        chain_data = position, target.beta * jnp.ones(len(position))
        column_mask = 1.0 * (np.arange(max(dimension, 2)) < dimension)
        return self._step_chains(
            log_density, chain_data, key_data, column_mask, state.step, learning
        )

    def _step_chains(
        self,
        log_density: Any,
        chain_data: Any,
        key_data: Array,
        column_mask: Array,
        step: Any,
        learning: Any,
    ) -> tuple[Transition, DualAveragingAdaptationState]:
        frozen_size = self.freeze_step_size(jnp.exp(step.log_step_size_avg))
        step_size = jnp.where(learning > 0, jnp.exp(step.log_step_size), frozen_size)

        def step_chain(chain_data: Any, key_data: Array) -> Transition:
            key = create_key(key_data)
            return self.transition(
                key, functools.partial(log_density, chain_data), column_mask, step_size
            )

        transitions = jax.vmap(step_chain)(chain_data, key_data)
        update = dual_averaging_adaptation(self.target_acceptance)[1]
        adapted = update(step, jnp.nan_to_num(self.get_acceptance_statistic(transitions)).mean())
        # The step size would diverge if every proposal were accepted.
        adapted = adapted._replace(log_step_size=jnp.minimum(adapted.log_step_size, 1.0))
        return transitions, jax.tree.map(functools.partial(jnp.where, learning > 0), adapted, step)


def _init_dual_averaging(log_step: Any) -> DualAveragingAdaptationState:
    """Return a state that shrinks to `log_step`, not to ten times the step as usual.

    The acceptance rate is pooled over chains, so it is precise enough without that exploration.
    """
    return DualAveragingAdaptationState(*np.array([log_step, log_step, 1.0, 0.0, log_step]))


@dataclass(frozen=True)
class NUTS(BlackJAXKernel):
    """The No-U-Turn sampler (Hoffman and Gelman 2014), with at most 2^`max_depth` steps."""

    max_depth: int = 10
    target_acceptance: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.max_depth <= 20:
            raise ValueError(f"max_depth must lie between 1 and 20, not {self.max_depth}.")

    def get_initial_step(self, dimension: int) -> Any:
        return dimension**-0.25

    def freeze_step_size(self, step_size: Array) -> Array:
        """Shorten a step size at which one doubling passes a full period of a standard normal.

        The U-turn criterion then fails, and a few long trajectories delay the whole batch.
        """
        angle = 2 * jnp.arcsin(jnp.minimum(step_size / 2, 1.0))
        step_count = 2 ** jnp.ceil(jnp.log2(1 + 1.1 * np.pi / angle)) - 1
        return 2 * jnp.sin(jnp.minimum(angle, 1.8 * np.pi / step_count) / 2)

    def transition(
        self, key: Array, log_density: LogDensity, column_mask: Array, step_size: Array
    ) -> Transition:
        metric = metrics.default_metric(jnp.ones(len(column_mask)))._replace(
            sample_momentum=lambda key, _: column_mask * jax.random.normal(key, column_mask.shape)
        )
        start = nuts.init(jnp.zeros(len(column_mask)), log_density)
        end, info = nuts.build_kernel()(key, start, log_density, step_size, metric, self.max_depth)
        ends = (
            info.trajectory_leftmost_state.logdensity + info.trajectory_rightmost_state.logdensity
        )
        return Transition(end.position, info.acceptance_rate, ends == -np.inf, info.is_divergent)


@dataclass(frozen=True)
class MALA(BlackJAXKernel):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996)."""

    target_acceptance: float = 0.574
    compile_cost: ClassVar[float] = 8e8

    def get_initial_step(self, dimension: int) -> Any:
        return dimension ** (-1 / 6)

    def transition(
        self, key: Array, log_density: LogDensity, column_mask: Array, step_size: Array
    ) -> Transition:
        start = mala.init(jnp.zeros(len(column_mask)), log_density)
        end, info = mala.build_kernel()(key, start, log_density, step_size**2 / 2)
        # BlackJAX does not return the proposal. Zero acceptance implies zero density.
        return Transition(end.position, info.acceptance_rate, info.acceptance_rate == 0, False)


@dataclass(frozen=True)
class MCLMC(BlackJAXKernel):
    """Metropolis-adjusted microcanonical Langevin Monte Carlo (Robnik et al. 2025).

    A trajectory has a random length of about √dimension, in at most `max_steps` steps.
    """

    max_steps: int = 64
    target_acceptance: float = 0.9

    def get_initial_step(self, dimension: int) -> Any:
        return dimension**-0.25

    def transition(
        self, key: Array, log_density: LogDensity, column_mask: Array, step_size: Array
    ) -> Transition:
        # The velocity has unit norm over all columns, so the padding is standard normal.
        keys, radius = jax.random.split(key, 3), math.sqrt(len(column_mask))
        padding = (1 - column_mask) * jax.random.normal(keys[0], column_mask.shape)

        def compute_padded_density(displacement: Array) -> Array:
            return (
                log_density(displacement)
                - (((1 - column_mask) * displacement + padding) ** 2).sum() / 2
            )

        length = jax.random.uniform(keys[1], minval=0.5, maxval=2.0)
        step_count = jnp.clip(jnp.ceil(length / step_size), 1, self.max_steps).astype(int)
        scaled_step_size = radius * jnp.minimum(step_size, length / step_count)
        start = adjusted_mclmc.init(jnp.zeros(len(column_mask)), compute_padded_density)
        end, info = adjusted_mclmc.build_kernel()(
            keys[2], start, compute_padded_density, scaled_step_size, (step_count,)
        )
        exited = ~(info.energy < np.inf)
        return Transition(end.position, info.acceptance_rate, exited, info.is_divergent)

    def get_acceptance_statistic(self, transitions: Transition) -> Array:
        # The exit rate depends on the trajectory length, which the step size does not change.
        return jnp.where(transitions.exited, self.target_acceptance - 0.05, transitions.acceptance)


@dataclass(frozen=True)
class Slice(BlackJAXKernel):
    """Slice sampling (Neal 2003) in a random direction, stepping out by `width` times the sd."""

    width: float = 4.0
    uses_gradient: ClassVar[bool] = False

    def get_initial_step(self, dimension: int) -> Any:
        return 1.0

    def transition(
        self, key: Array, log_density: LogDensity, column_mask: Array, step_size: Array
    ) -> Transition:
        start = slicing.init(jnp.zeros(len(column_mask)), log_density)
        end, info = slicing.build_kernel(slicing.stepping_out)(
            key, start, log_density, slicing.direction_proposal(column_mask), self.width
        )
        return Transition(end.position, 1.0 * info.is_accepted, False, False)
