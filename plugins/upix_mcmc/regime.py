"""Regimes: kernels applied in turn, each to its own sites."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix import ModelError
from upix.api import Backend, Capabilities, Info, Kernel, Particles, Target, get_plugin_registry
from upix_mcmc.selectors import as_selector


@dataclass(frozen=True)
class MCMCStep:
    """Move the sites that `selector` picks with `kernel`, a name or an object."""

    selector: Any
    kernel: Any = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "selector", as_selector(self.selector))
        object.__setattr__(self, "kernel", get_plugin_registry().resolve("kernel", self.kernel))

    def select_block(self, target: Target) -> np.ndarray:
        """Return the coordinates of `target.block` that `selector` selects."""
        space = target.slp.space
        is_selected = np.zeros(space.dimension, bool)
        for name, columns in space.slices.items():
            is_selected[columns] = self.selector(name)
        return target.block[is_selected[target.block]]


@dataclass(frozen=True, init=False)
class MCMCSteps:
    """A kernel that takes its steps in order. A step that selects nothing in an SLP is skipped."""

    steps: tuple[MCMCStep, ...]

    def __init__(self, *steps: MCMCStep) -> None:
        for step in steps:
            if not isinstance(step, MCMCStep):
                raise TypeError(f"MCMCSteps takes MCMCStep(selector, kernel), not {step!r}.")
        object.__setattr__(self, "steps", steps)

    @property
    def prefers_host(self) -> bool:
        return any(Capabilities.of(step.kernel).prefers_host for step in self.steps)

    @property
    def least_warmup(self) -> int:
        return max((Capabilities.of(step.kernel).least_warmup for step in self.steps), default=0)

    @property
    def compile_cost(self) -> float:
        return sum(Capabilities.of(step.kernel).compile_cost for step in self.steps)

    @property
    def without_replicas(self) -> MCMCSteps:
        kernels = (Capabilities.of(s.kernel).without_replicas or s.kernel for s in self.steps)
        return MCMCSteps(*(replace(s, kernel=k) for s, k in zip(self.steps, kernels, strict=True)))

    def _split_target(self, target: Target) -> Iterator[tuple[int, Kernel, Target]]:
        for index, step in enumerate(self.steps):
            if (block := step.select_block(target)).size:
                yield index, step.kernel, target.on(block)

    def check_coverage(self, target: Target) -> None:
        """Raise `ModelError` if a latent is in no step."""
        is_uncovered = np.zeros(target.slp.space.dimension, bool)
        is_uncovered[target.block] = True
        for _, _, step_target in self._split_target(target):
            is_uncovered[step_target.block] = False
        uncovered = [
            s for s in target.slp.latents if is_uncovered[target.slp.space.slices[s.name]].any()
        ]
        if uncovered:
            raise ModelError(
                f"No step of the regime covers {', '.join(repr(s.name) for s in uncovered[:10])} "
                f"in {target.slp}, which would never move. Add an MCMCStep.{uncovered[0].source}"
            )

    def init(self, target: Target, particles: Particles) -> dict[int, Any]:
        self.check_coverage(target)
        return {
            i: kernel.init(step_target, particles)
            for i, kernel, step_target in self._split_target(target)
        }

    def tune(self, target: Target, state: dict[int, Any], positions: np.ndarray) -> dict[int, Any]:
        return {
            i: k.tune(step_target, state[i], positions)
            for i, k, step_target in self._split_target(target)
        }

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, dict[int, Any], Info]:
        states, infos = {}, []
        for index, kernel, step_target in self._split_target(target):
            particles, states[index], info = kernel.step(
                step_target, particles, state[index], backend, learning
            )
            infos.append(info)
        accepted, exited, diverged = map(sum, zip(*infos, strict=True))
        return particles, states, Info(accepted / len(infos), exited / len(infos), diverged)

    def report(self, state: dict[int, Any]) -> dict[str, Any]:
        """Merge the steps' reports. A repeated key gets the step's index as a suffix."""
        merged: dict[str, Any] = {}
        for index, step_state in state.items():
            for name, value in Capabilities.of(self.steps[index].kernel).report(step_state).items():
                merged[f"{name}_{index}" if name in merged else name] = value
        return merged
