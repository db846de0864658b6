"""Gibbs updates: from a user's conditional, or of discrete coordinates one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.api import Array, Backend, Info, Particles, Target
from upix_kernels.metropolis import metropolis
from upix_kernels.mh import StagedProposal, propose_site, stage_proposal
from upix_kernels.sites import get_block_names

_MAX_ENUMERATED_SIZE = 16


@dataclass(frozen=True)
class Gibbs:
    """Draws each discrete element from its full conditional, by enumerating its values.

    An element with over 16 values takes a random-walk Metropolis step instead. Random pairs of
    elements also transfer one unit, since their sum may be constrained. The state is each element's
    standard deviation.

    With `conditional`, sites of any kind are drawn from that instead. It maps one chain's latents
    and pinned sites, by name, to a distribution, or to a dict of them if the block has several
    sites. Draws pass a Metropolis test, so a wrong conditional lowers the acceptance rate and
    causes no bias.
    """

    conditional: Callable[[Mapping[str, Any]], Any] | None = None

    @property
    def groupwise(self) -> bool:
        return self.conditional is None

    def _stage_proposal(self, target: Target) -> StagedProposal:
        assert self.conditional
        return stage_proposal(
            _propose_from_conditional, self.conditional, target.slp, get_block_names(target)
        )

    def init(self, target: Target, particles: Particles) -> Array:
        continuous = target.block[~target.slp.space.is_discrete[target.block]]
        if self.conditional:
            self._stage_proposal(target)
        elif continuous.size:
            name = get_block_names(target.on(continuous))[0]
            raise ValueError(
                f"Gibbs enumerates discrete sites, and {name!r} is continuous. "
                "Give it a conditional, or give that site another kernel."
            )
        return self.tune(target, None, particles.position)

    def tune(self, target: Target, state: Any, positions: np.ndarray) -> Array:
        return None if self.conditional else positions.std(axis=0)

    def step(
        self, target: Target, particles: Particles, state: Array, backend: Backend, learning: Any
    ) -> tuple[Particles, Array, Info]:
        if self.conditional:
            particles, info = self._stage_proposal(target).move(target, particles, backend)
            return particles, state, info
        space, xp, start = target.slp.space, backend.xp, particles.position
        support_sizes = (space.upper - space.lower + 1)[target.block]
        enumerated = target.block[support_sizes <= _MAX_ENUMERATED_SIZE]
        walked = target.block[support_sizes > _MAX_ENUMERATED_SIZE]
        columns = xp.arange(space.dimension)

        def sample_conditional(index: Any, current: Particles, backend: Backend) -> Particles:
            column = xp.asarray(enumerated)[index]
            options = xp.asarray(space.lower)[column] + xp.arange(
                support_sizes[support_sizes <= _MAX_ENUMERATED_SIZE].max()
            )
            return _sample_by_enumeration(target, current, columns == column, options, backend)

        def take_random_step(index: Any, current: Particles, backend: Backend) -> Particles:
            column, chain_count = xp.asarray(walked)[index], len(start)
            distance = (2 + 3 * state[column]) ** backend.uniform(chain_count, 1)
            jump = xp.sign(backend.uniform(chain_count, 1) - 0.5) * xp.floor(distance)
            proposed = target.evaluate(current.position + jump * (columns == column))
            return metropolis(target, current, proposed, backend)[0]

        def transfer_unit(_: Any, current: Particles, backend: Backend) -> Particles:
            pair = xp.asarray(target.block)[
                (len(target.block) * backend.uniform(2, len(start), 1)).astype(int)
            ]
            proposed = target.evaluate(
                current.position + (columns == pair[0]) - (columns == pair[1])
            )
            return metropolis(target, current, proposed, backend)[0]

        transfer_count = len(walked) + (len(enumerated) + 3) // 4 if len(target.block) > 1 else 0
        for count, update in (
            (len(enumerated), sample_conditional),
            (len(walked), take_random_step),
            (transfer_count, transfer_unit),
        ):
            if count:
                particles = backend.fori_loop(count, update, particles)
        changed_fraction = (target.read(particles.position) != target.read(start)).mean(
            axis=1, dtype=float
        )
        return particles, state, Info(changed_fraction, xp.zeros(len(start)), xp.zeros(len(start)))


def _propose_from_conditional(
    conditional: Callable[..., Any], names: tuple[str, ...], values: Any
) -> None:
    distributions = conditional(values)
    if not isinstance(distributions, Mapping):
        distributions = {names[0]: distributions}
    for name, distribution in distributions.items():
        propose_site(name, distribution, values[name])


def _sample_by_enumeration(
    target: Target, current: Particles, column_mask: Array, options: Array, backend: Backend
) -> Particles:
    """Draw the coordinate that `column_mask` marks from `options`, by the Gumbel-max trick."""
    xp, (chain_count, dimension) = backend.xp, current.position.shape
    positions = xp.where(column_mask, options[:, None, None], current.position)
    candidates = target.evaluate(positions.reshape(-1, dimension))
    by_option = Particles(positions, *(x.reshape(-1, chain_count) for x in candidates[1:]))
    gumbel = -xp.log(-xp.log(backend.uniform(len(options), chain_count)))
    indices = xp.argmax(target.log_density(by_option) + gumbel, axis=0)
    return by_option.take((indices, xp.arange(chain_count)))
