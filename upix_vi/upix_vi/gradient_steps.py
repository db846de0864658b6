"""Gradient steps on the ELBO, on the host or in a compiled loop that is sharded by restart."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from upix.api import SLP, Array, Meter, Target, batch_bytes, compiled_blocks, on_accelerator
from upix.graph import Program
from upix_vi.guides import AffineMap

#: The maximum number of steps in one call. Between calls the host updates the `AffineMap`.
CHUNK_SIZE = 10


class GuideState(NamedTuple):
    """The training state of a batch of guides. The first axis of each array is the restart."""

    affine_map: AffineMap
    parameters: list[Array]
    optimiser_state: list[Array] | None = None

    def take(self, rows: list[int] | np.ndarray) -> GuideState:
        return jax.tree.map(lambda array: array[rows], self)


@dataclass(frozen=True)
class GradientStepper:
    """`draw` and `update` come from `StagedFamily`. Noise is indexed by restart and step."""

    draw: Program
    update: Program
    has_gradient: bool
    #: Whether `update` evaluates the model itself, and so takes the affine map.
    takes_affine_map: bool = False

    def run_on_host(
        self,
        slp: SLP,
        meter: Meter,
        guides: GuideState,
        noise: np.ndarray,
        learning_rates: np.ndarray,
    ) -> GuideState:
        target = Target.of(slp, meter)
        for step, learning_rate in enumerate(learning_rates):
            guides = self._take_step(target, guides, noise[:, step], learning_rate)
        return guides

    def run_on_devices(
        self,
        slp: SLP,
        meter: Meter,
        guides: GuideState,
        noise: np.ndarray,
        learning_rates: np.ndarray,
    ) -> GuideState:
        def run_loop(shared: Any, block: Any) -> GuideState:
            (data, count, learning_rates), (guides, noise) = shared, block
            target = Target.of(slp, Meter()).trace(data)

            def take_step(index: Array, guides: GuideState) -> GuideState:
                return self._take_step(target, guides, noise[:, index], learning_rates[index])

            return jax.lax.fori_loop(0, count, take_step, guides)

        programs, restart_count = self._list_programs(slp), len(noise)
        row_bytes = sum(rows * program.row_bytes for program, rows in programs)
        # A short chunk is padded, so that it reuses the same executable.
        padded_indices = np.arange(CHUNK_SIZE) % len(learning_rates)
        joint = slp.densities.joint.staged
        shared = joint.constants, np.asarray(len(learning_rates)), learning_rates[padded_indices]
        run = compiled_blocks((self._get_cache_key(), joint.structure), run_loop, shared)
        meter.charge(len(learning_rates) * self._estimate_cost(slp, restart_count, compiled=True))
        block_size = max(1, batch_bytes() // row_bytes)
        return run.over_rows((guides, noise[:, padded_indices]), block_size)

    def should_compile(self, slp: SLP, restart_count: int, step_count: int) -> bool:
        """Return whether compiling the loop saves time. On a CPU it never does."""
        host_cost = self._estimate_cost(slp, restart_count, False)
        saving = host_cost - self._estimate_cost(slp, restart_count, True)
        compile_cost = sum(program.compile_cost for program, _ in self._list_programs(slp))
        return on_accelerator() and step_count * saving > compile_cost

    def _get_cache_key(self) -> Hashable:
        """Return a key that is equal for equivalent programs, so that executables are reused."""
        parts = self.draw.staged, self.update.staged
        constants = tuple(value.tobytes() for part in parts for value in part.constants)
        return tuple(part.structure for part in parts), constants, self.has_gradient

    def _estimate_cost(self, slp: SLP, restart_count: int, compiled: bool) -> float:
        programs = self._list_programs(slp)
        return sum(program.cost(restart_count * rows, compiled) for program, rows in programs)

    def _list_programs(self, slp: SLP) -> list[tuple[Program, int]]:
        """Return the programs of one step, each with its batch size per restart."""
        density = slp.densities.gradient if self.has_gradient else slp.densities.joint
        return [(self.draw, 1), (density, self.draw.outputs[0].shape[0]), (self.update, 1)]

    def _take_step(
        self, target: Target, guides: GuideState, noise: Array, learning_rate: Array
    ) -> GuideState:
        assert guides.optimiser_state is not None
        xp = noise.__array_namespace__()
        restart_count = len(noise)
        parameter_count = len(guides.parameters)
        (points,) = target.run(self.draw, *guides.parameters, noise)
        log_joint, gradient = evaluate_log_joint(
            target, guides.affine_map, points, self.has_gradient
        )
        # A draw outside the SLP has zero weight, and is replaced so that it causes no NaN.
        best_point = points[xp.arange(restart_count), log_joint.argmax(axis=1)][:, None]
        points = xp.where(xp.isfinite(log_joint)[..., None], points, best_point)
        affine_map = guides.affine_map if self.takes_affine_map else ()
        learning_rates = xp.full(restart_count, learning_rate)
        batch = *affine_map, noise, points, log_joint, gradient, learning_rates
        leaves = list(target.run(self.update, *guides.parameters, *guides.optimiser_state, *batch))
        return GuideState(guides.affine_map, leaves[:parameter_count], leaves[parameter_count:])


def evaluate_log_joint(
    target: Target, affine_map: AffineMap, points: Array, has_gradient: bool
) -> tuple[Array, Array]:
    """Return the model's log density at each restart's `points`, and its gradient or NaN."""
    positions = affine_map.to_positions(points).reshape(-1, points.shape[-1])
    if has_gradient:
        particles, gradient = target.gradient(positions)
        gradient = affine_map.whiten_gradient(gradient.reshape(points.shape))
    else:
        particles, gradient = target.evaluate(positions), np.full(points.shape, np.nan)
    log_joint = (particles.log_prior + particles.log_likelihood).reshape(points.shape[:2])
    return log_joint + affine_map.log_determinant, gradient
