"""Independent chains, each in its own SLP, and their sweeps: a kernel step and then a jump."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upix.api import SLP, Kernel, Meter, Particles, Path, Registry, Target
from upix_jumps.involutive.history import History, pad_columns
from upix_jumps.involutive.involution import Involution
from upix_jumps.involutive.staging import Proposal
from upix_jumps.kernels import SLPKernels

# Until this sweep chains stay in their SLPs, so that none leaves just for a poor initial state.
_FIRST_JUMP_SWEEP = 16
# A move's inverse is checked on this many first batches from an SLP, and then at this interval.
_CHECK_INTERVAL = 8


@dataclass
class Population:
    """The chains' current states. SLPs are identified by their index in `paths`."""

    slp_indexes: np.ndarray
    #: Positions are padded to the greatest dimension of an SLP.
    particles: Particles
    paths: list[Path]
    #: For each SLP, a label shared by all those that accepted jumps have connected it to.
    class_labels: list[int]
    sweep_count: int = 0
    kernel_states: dict[Path, Any] = field(default_factory=dict)
    #: The number of batches of proposals, by the indexes of the SLP and of the move.
    batch_counts: dict[tuple[int, int], int] = field(default_factory=dict)
    #: The number of accepted jumps to another SLP.
    jump_count: int = 0
    #: The kernel applications of all chains, and the sum of their acceptance rates.
    step_count: int = 0
    acceptance_sum: float = 0.0

    @staticmethod
    def create(groups: Sequence[tuple[SLP, Particles]]) -> Population:
        width = max(slp.space.dimension for slp, _ in groups)
        parts = [x._replace(position=pad_columns(x.position, width)) for _, x in groups]
        slp_indexes = np.repeat(np.arange(len(parts)), [len(x.position) for x in parts])
        return Population(
            slp_indexes,
            Particles.concatenate(parts),
            [slp.path for slp, _ in groups],
            list(range(len(groups))),
        )

    @property
    def chain_count(self) -> int:
        return len(self.slp_indexes)

    @property
    def log_densities(self) -> np.ndarray:
        return self.particles.log_prior + self.particles.log_likelihood

    def copy_states(self) -> History:
        """Return the current states, as one draw of each chain."""
        fields = self.slp_indexes, self.log_densities, self.particles.position
        return History(*(field[:, None].copy() for field in fields))


class Sweeper:
    """Advances its own copy of `population`, in batches of chains that share an SLP."""

    def __init__(
        self,
        population: Population,
        registry: Registry,
        moves: Sequence[Involution],
        get_kernel: Callable[[SLP], Kernel | None],
        meter: Meter,
        rng: np.random.Generator,
    ) -> None:
        self.population = copy.deepcopy(population)
        self._registry, self._moves, self._meter, self._rng = registry, moves, meter, rng
        self._slp_indexes = {path: index for index, path in enumerate(population.paths)}
        self._kernels = SLPKernels(get_kernel, self.population.kernel_states, meter, rng)

    def sweep(self, learning: float) -> None:
        """Apply to each chain its SLP's kernel, and then one random move."""
        population, proposals = self.population, defaultdict(list)
        move_index = int(self._rng.integers(len(self._moves)))
        for slp_index in np.unique(population.slp_indexes).tolist():
            chains = np.flatnonzero(population.slp_indexes == slp_index)
            position = self._apply_kernel(self._get_slp(slp_index), chains, learning)
            if population.sweep_count >= _FIRST_JUMP_SWEEP:
                for slp, indexes, *rest in self._propose(slp_index, position, move_index):
                    proposals[slp].append((chains[indexes], *rest))
        for slp, parts in proposals.items():
            self._accept_or_reject(slp, *map(np.concatenate, zip(*parts, strict=True)))
        population.sweep_count += 1

    def tune_kernels(self, draws: History) -> None:
        """Fit the kernel of each SLP to its `draws`."""
        for slp_index in np.unique(draws.slp_index):
            slp = self._get_slp(slp_index)
            positions = draws.position[draws.slp_index == slp_index, : slp.space.dimension]
            self._kernels.tune(slp, positions)

    def _apply_kernel(self, slp: SLP, chains: np.ndarray, learning: float) -> np.ndarray:
        """Move `chains` within `slp`, and return their new positions."""
        population, stored = self.population, self.population.particles
        particles = stored._replace(position=stored.position[:, : slp.space.dimension]).take(chains)
        if slp.space.dimension:
            particles, acceptance_sum = self._kernels.apply(slp, particles, learning)
            self._store_particles(chains, particles)
            population.step_count += len(chains)
            population.acceptance_sum += acceptance_sum
        return particles.position

    def _propose(self, slp_index: int, position: np.ndarray, move_index: int) -> Iterator[Proposal]:
        counts, slp = self.population.batch_counts, self._get_slp(slp_index)
        count = counts.get((slp_index, move_index), 0)
        counts[slp_index, move_index] = count + 1
        checks_inverse = count < _CHECK_INTERVAL or count % _CHECK_INTERVAL == 0
        move = self._moves[move_index]
        return move.propose(slp, position, self._meter.run, self._rng, checks_inverse)

    def _accept_or_reject(
        self, slp: SLP, chains: np.ndarray, position: np.ndarray, log_correction: np.ndarray
    ) -> None:
        """Apply the Metropolis-Hastings-Green test (Green 1995) to the proposals into `slp`."""
        population, target = self.population, Target.of(slp, self._meter)
        proposed = target.evaluate(position)
        log_ratios = target.log_density(proposed) - population.log_densities[chains]
        is_accepted = np.log(self._rng.random(len(chains))) < log_ratios + log_correction
        if not is_accepted.any():
            return
        slp_index = self._slp_indexes.setdefault(slp.path, len(population.paths))
        labels, chains = population.class_labels, chains[is_accepted]
        if slp_index == len(population.paths):
            population.paths.append(slp.path)
            labels.append(slp_index)
        sources = population.slp_indexes[chains]
        connected = {labels[index] for index in (slp_index, *np.unique(sources))}
        labels[:] = [min(connected) if label in connected else label for label in labels]
        self._store_particles(chains, proposed.take(is_accepted))
        population.slp_indexes[chains] = slp_index
        population.jump_count += int((sources != slp_index).sum())

    def _store_particles(self, chains: np.ndarray, particles: Particles) -> None:
        dimension, stored = particles.position.shape[1], self.population.particles
        stored = stored._replace(position=pad_columns(stored.position, dimension))
        stored.position[chains, :dimension] = particles.position
        stored.log_prior[chains], stored.log_likelihood[chains] = particles[1:]
        self.population.particles = stored

    def _get_slp(self, slp_index: int) -> SLP:
        return self._registry.follow(self.population.paths[slp_index])
