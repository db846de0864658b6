"""Proposer "mutate": single-site mutation of posterior draws, with the model run again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.api import (
    SLP,
    Entry,
    Path,
    Registry,
    Site,
    Standings,
    draw_prior,
    resample_systematic,
    run_with_values,
)
from upix.graph import ancestors
from upix_numerics import validate_counts
from upix_proposers.pinned import find_impossible_sites
from upix_proposers.prior import PriorSearch, is_unopened, iterate_high_weight
from upix_proposers.tree import PriorTree


@dataclass(frozen=True)
class Mutate:
    """Opens paths of high prior mass, then those one mutation away from an SLP of high weight.

    Each site that a decision depends on is mutated `attempts` times, alternately by a draw from its
    prior and by a random-walk step. The other sites keep their values where still valid.
    """

    attempts: int = 8

    def __post_init__(self) -> None:
        validate_counts(vars(self), attempts=1)

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> _Search:
        return _Search(PriorTree(registry, rng), tolerance, self.attempts)


class _Search(PriorSearch):
    def __init__(self, tree: PriorTree, tolerance: float, attempts: int) -> None:
        super().__init__(tree, tolerance)
        self._attempts = attempts
        self._mutated: set[Path] = set()

    def extend(self, standings: Standings) -> Sequence[SLP]:
        proposed: dict[SLP, None] = {}
        for entry in iterate_high_weight(standings, self.tolerance / 10):
            if len(proposed) > max(8, len(standings) // 2):
                break
            if entry.slp.path in self._mutated:
                continue
            self._mutated.add(entry.slp.path)
            for values in _mutate_draws(entry, self._attempts, self.tree.rng):
                slp = run_with_values(self.tree.registry, values, self.tree.rng)[0]
                if is_unopened(slp, standings) and not find_impossible_sites(slp):
                    proposed[slp] = None
        return list(proposed)


def _mutate_draws(
    entry: Entry, attempts: int, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    """Yield posterior draws with one element perturbed, or omitted so that it is resampled."""
    slp = entry.slp
    inputs = {node.name for node in ancestors([fork.decision.condition for fork in slp.forks])}
    draws = entry.draws()
    indices = rng.permutation(resample_systematic(draws.weights, max(attempts, 32), rng))
    values = {site.name: draws.values[site.name][indices] for site in slp.latents}

    def get_draw(index: int) -> dict[str, Any]:
        return slp.pinned | {name: array[index] for name, array in values.items()}

    for name, value in slp.pinned.items():
        for attempt in range(attempts):
            others = {other: x for other, x in get_draw(attempt).items() if other != name}
            # The steps go +1, -1, +2, -2 and so on.
            step = (1 + attempt // 4) * (-1) ** (attempt // 2)
            yield others if attempt % 2 else others | {name: value + step}

    sites = [site for site in slp.latents if site.name in inputs]
    if sites:
        positions = slp.space.unconstrain(values)
        resampled = slp.space.unconstrain(draw_prior(slp.latents, len(indices), rng))
        for site in sites:
            mutated = slp.space.constrain(_mutate_coordinate(slp, site, positions, resampled, rng))
            yield from (get_draw(i) | {site.name: mutated[site.name][i]} for i in range(attempts))


def _mutate_coordinate(
    slp: SLP, site: Site, positions: np.ndarray, resampled: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Perturb one coordinate of `site` per position, or in odd ones take it from `resampled`."""
    space, count = slp.space, len(positions)
    columns = np.arange(space.dimension)
    site_columns = columns[space.slices[site.name]]
    if not site_columns.size:
        return positions
    steps = 3 * positions.std(axis=0) * rng.standard_normal(positions.shape)
    if site.is_discrete:
        steps = np.round(steps) + rng.choice([-1, 1], positions.shape)
    perturbed = np.clip(positions + steps, space.lower, space.upper)
    other = np.where(np.arange(count)[:, None] % 2, resampled, perturbed)
    return np.where(columns == rng.choice(site_columns, (count, 1)), other, positions)
