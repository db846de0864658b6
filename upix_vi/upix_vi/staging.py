"""A guide's sampler, density and optimiser step as programs that are batched over restarts.

Except for a line search they take the model's density and gradient as inputs. So SLPs of one
dimension share them, and they are interpreted until compiling is cheaper.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from upix.api import SLP, Array, create_generator, run_cache
from upix.graph import Program, record, variable
from upix_vi.guides import AffineMap, Family
from upix_vi.objective import create_objective, estimate_divergence, estimate_gradient
from upix_vi.optimiser import Optimiser

#: An SLP, and whether the ELBO on it has a path derivative.
type Model = tuple[SLP, bool]


class StagedFamily:
    """Parameters and optimiser states are lists of arrays, the leaves of their pytrees."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.tree: Any
        self._leaves, self.tree = jax.tree.flatten(family.init(create_generator(0)))
        self.draw = functools.cache(self._stage_draw)
        self.log_density = functools.cache(self._stage_log_density)
        self.init = functools.lru_cache(8)(self._stage_init)
        self.update = functools.lru_cache(8)(self._stage_update)
        self.adapt = functools.lru_cache(8)(self._adapt_optimiser)

    def _stage_draw(self, draw_count: int) -> Program:
        """Parameters, noise → points."""
        return self._stage_over_draws(
            self.family.draw, self.family.noise(create_generator(0), draw_count)
        )

    def _stage_log_density(self, draw_count: int) -> Program:
        """Parameters, points → log q."""
        return self._stage_over_draws(self.family.log_density, self._create_points(draw_count))

    def _stage_init(self, optimiser: Optimiser) -> Program:
        """Parameters → the optimiser's first state."""
        return _record_program(lambda x: optimiser.init(self.tree.unflatten(x)), self._leaves)

    def _stage_update(
        self, optimiser: Optimiser, draw_count: int, model: Model | None = None
    ) -> Program:
        """Parameters, state, affine map, noise, points, log p, ∇ log p, rate → the first two.

        `model` is given only for an optimiser that evaluates the objective itself.
        """
        family = self.family
        initial = jax.eval_shape(optimiser.init, self.tree.unflatten(self._leaves))

        def step(leaves: Any, state: Any, affine_map: AffineMap, *batch: Array) -> Any:
            noise, points, log_joint, joint_gradient, learning_rate = batch
            parameters = self.tree.unflatten(leaves)
            if model:
                objective = create_objective(family, *model, affine_map, noise)
                value, gradient = jax.value_and_grad(objective)(parameters)
            else:
                objective, value = None, estimate_divergence(family, parameters, points, log_joint)
                gradient = estimate_gradient(
                    family, parameters, noise, points, log_joint, joint_gradient
                )
            updates, state = optimiser.update(gradient, state, parameters, value, objective)
            updates = jax.tree.map(
                lambda x: jnp.where(jnp.isfinite(x), learning_rate * x, 0.0), updates
            )
            return jax.tree.map(jnp.add, parameters, updates), state

        noise, points = (
            family.noise(create_generator(0), draw_count),
            self._create_points(draw_count),
        )
        affine_map = AffineMap(points[0], points[0]) if model else ()
        batch = noise, points, np.zeros(draw_count), points, np.zeros(())
        return _record_program(step, self._leaves, initial, affine_map, *batch)

    def _adapt_optimiser(self, transformation: optax.GradientTransformation) -> Optimiser:
        return Optimiser.adapt(transformation, self.tree.unflatten(self._leaves))

    def _create_points(self, draw_count: int) -> np.ndarray:
        return np.zeros(self.draw(draw_count).outputs[0].shape)

    def _stage_over_draws(
        self, function: Callable[[Any, Array], Array], batch: np.ndarray
    ) -> Program:
        batched = jax.vmap(function, (None, 0))
        return _record_program(
            lambda x, batch: batched(self.tree.unflatten(x), batch), self._leaves, batch
        )


stage_family = run_cache(128)(StagedFamily)


def _record_program(function: Callable[..., Any], *examples: Any) -> Program:
    leaves, tree = jax.tree.flatten(examples)
    inputs: Sequence[Any] = [variable(("guide", i), x.shape, x.dtype) for i, x in enumerate(leaves)]
    return Program(inputs, jax.tree.leaves(record(function, *jax.tree.unflatten(tree, inputs))))
