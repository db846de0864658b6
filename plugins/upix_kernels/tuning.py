"""The state that the self-tuning kernels on continuous coordinates have in common."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from upix.api import Particles, Target
from upix_numerics import Preconditioner


class Tuning(NamedTuple):
    preconditioner: Preconditioner
    log_step: Any


class PreconditionedKernel:
    """`init` and `tune` for a kernel whose state is a `Tuning`."""

    def get_initial_step(self, dimension: int) -> Any:
        raise NotImplementedError

    def init(self, target: Target, particles: Particles) -> Tuning:
        space = target.slp.space
        for name, columns in space.slices.items() if space.is_discrete[target.block].any() else ():
            if space.is_discrete[columns].any() and columns.start in target.block:
                raise ValueError(
                    f"{type(self).__name__} moves continuous sites, and {name!r} is discrete. "
                    "Give that site a Gibbs step."
                )
        log_step = np.log(self.get_initial_step(len(target.block)))
        return Tuning(Preconditioner.fit(target.read(particles.position)), log_step)

    def tune(self, target: Target, state: Tuning, positions: np.ndarray) -> Tuning:
        return state._replace(preconditioner=Preconditioner.fit(target.read(positions)))
