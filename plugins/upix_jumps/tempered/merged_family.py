"""Evaluating traces with one program that stands for all paths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from upix.analysis import MergedProgram
from upix.api import SLP, Array, Meter, TraceGroup, draw_prior
from upix.graph import Program
from upix_jumps.tempered.family import PRIOR_DRAW_COUNT, Family, Traceable, differentiate_program
from upix_jumps.tempered.kernel import Density
from upix_jumps.tempered.layout import Field, Layout


class MergedFamily(Family):
    """The columns are the coordinates of `program`, in their order."""

    def __init__(
        self, program: MergedProgram, layout: Layout, meter: Meter, rng: np.random.Generator
    ) -> None:
        super().__init__(layout, meter, rng)
        self._program = program

    def evaluate(
        self, values: np.ndarray, is_needed: np.ndarray, is_extendable: Any = True
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.layout.width:
            self._request_fields()
            return np.full(len(values), -np.inf), np.zeros(values.shape, bool)
        log_joint, is_active = self.meter.run(self._program.density, values)
        return log_joint.astype(float), is_active

    @property
    def is_differentiable(self) -> bool:
        return self._gradient is not None

    def differentiate(self, values: np.ndarray) -> Any:
        assert self._gradient
        return self.meter.run(self._gradient, values)

    def trace(self) -> Traceable | None:
        density = self._program.density

        def run(program: Program | None, values: Array) -> tuple[Array, Array]:
            assert program
            result, is_active = jax.vmap(program.trace)(values)
            return result.astype(float), is_active

        functions = Density(lambda x, _: run(density, x), lambda x: run(self._gradient, x))
        return Traceable.of(functions, density, [density])

    @property
    def _gradient(self) -> Program | None:
        return differentiate_program(self._program.density, 1)

    def group_traces(self, values: np.ndarray) -> Sequence[TraceGroup]:
        return self._program.group_traces(values, self.rng)

    def find_slp(self, values: np.ndarray) -> SLP | None:
        return self._program.find_slp(values)

    def verify(self, values: np.ndarray) -> bool:
        return self._program.verify(values)

    def _request_fields(self) -> None:
        space = self._program.space
        draws = space.unconstrain(draw_prior(self._program.latents, PRIOR_DRAW_COUNT, self.rng))
        for index, column in enumerate(draws.T):
            bounds = float(space.lower[index]), float(space.upper[index])
            field = Field((index,), column.copy(), bounds if space.is_discrete[index] else None)
            self.missing_fields[field.key] = field
