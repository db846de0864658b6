"""Moves of mass between two entries of a simplex."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.api import Array, Backend, Info, Particles, Target
from upix_kernels.metropolis import metropolis
from upix_kernels.tuning import PreconditionedKernel, Tuning
from upix_numerics import adapt_log_step


@dataclass(frozen=True)
class Exchange(PreconditionedKernel):
    """A random walk on how two entries of a simplex divide their sum, mostly two neighbours.

    This moves one change point, or one boundary between clusters, and fixes the others, which no
    coordinate-wise step does. It is not ergodic, so it is used only in a mixture of kernels.
    """

    def get_initial_step(self, dimension: int) -> Any:
        return 0.5

    def step(
        self, target: Target, particles: Particles, state: Tuning, backend: Backend, learning: Any
    ) -> tuple[Particles, Tuning, Info]:
        simplices = sorted(find_simplices(target), key=len)
        tables = [np.array(list(group)) for _, group in itertools.groupby(simplices, len)]
        branches = [
            functools.partial(_propose, particles.position, table, state.log_step)
            for table in tables
        ]
        position = backend.switch(backend.categorical(np.log(list(map(len, tables)))), branches)
        particles, info = metropolis(target, particles, target.evaluate(position), backend)
        log_step = adapt_log_step(state.log_step, info.accepted.mean() - 0.4, 2 * learning, 3.0)
        return particles, state._replace(log_step=log_step), info


def _propose(position: Array, simplices: np.ndarray, log_step: Array, backend: Backend) -> Array:
    """Move within one of `simplices`, whose rows hold the columns of simplices of one size."""
    xp, rows, size = backend.xp, np.arange(len(position)), simplices.shape[1] + 1
    columns = xp.asarray(simplices)[(backend.uniform(1)[0] * len(simplices)).astype(int)]
    logits = xp.column_stack([position[:, columns], np.zeros(len(rows))])
    uniforms, noise = backend.uniform(3, len(rows)), backend.normal(2, len(rows))
    first = (uniforms[0] * size).astype(int)
    distance = xp.where(uniforms[1] < 0.7, 1, 1 + (uniforms[2] * (size - 1)).astype(int))
    second = (first + distance) % size

    # The log odds within the pair take a step, and the Jacobian of that is one.
    pair = logits[rows, first], logits[rows, second]
    log_odds = pair[0] - pair[1] + xp.exp(log_step + noise[0]) * noise[1]
    second_logit = xp.logaddexp(*pair) - xp.logaddexp(0.0, log_odds)
    logits = backend.set_item(logits, (rows, second), second_logit)
    logits = backend.set_item(logits, (rows, first), second_logit + log_odds)
    return backend.set_item(position.copy(), np.s_[:, columns], logits[:, :-1] - logits[:, -1:])


def find_simplices(target: Target) -> list[np.ndarray]:
    """Return the columns of each simplex of three or more entries that lies within the block."""
    simplices = [columns for columns in target.slp.space.simplices if len(columns) > 1]
    if len(target.block) == target.slp.space.dimension:
        return simplices
    return [columns for columns in simplices if np.isin(columns, target.block).all()]
