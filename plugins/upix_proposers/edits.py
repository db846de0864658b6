"""Proposer "edit": local search by inserting, deleting and substituting decisions of a path."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.analysis import Fork
from upix.api import SLP, Path, Registry, Standings
from upix_proposers.pinned import find_impossible_sites
from upix_proposers.prior import PriorSearch, is_unopened, iterate_high_weight
from upix_proposers.tree import PriorTree

# The most decisions that an edit removes and adds: a binary node and its new operand.
_MAX_EDIT_SIZE = 2

#: The outcomes that an edit removes, and those that replace them.
type _Edit = tuple[Path, Path]


@dataclass(frozen=True)
class Edit:
    """Opens paths of high prior mass, then those one edit away from an SLP of high weight.

    The edits are the small differences between the paths of high prior mass. Each applies wherever
    the same line of the model decides, and the later decisions keep their order. In a recursive
    grammar that puts a new node above any subtree, removes one, or changes a node's kind.
    """

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> _Search:
        return _Search(PriorTree(registry, rng), tolerance)


class _Search(PriorSearch):
    def __init__(self, tree: PriorTree, tolerance: float) -> None:
        super().__init__(tree, tolerance)
        self._edits_by_location: dict[Any, list[_Edit]] | None = None
        self._expanded: set[Path] = set()

    def extend(self, standings: Standings) -> Sequence[SLP]:
        if self._edits_by_location is None:
            self._edits_by_location = self._collect_edits([entry.slp for entry in standings])
        for entry in iterate_high_weight(standings, self.tolerance / 10):
            if entry.slp.path not in self._expanded:
                self._expanded.add(entry.slp.path)
                neighbours = self._apply_edits(entry.slp, self._edits_by_location)
                if proposed := [slp for slp in neighbours if is_unopened(slp, standings)]:
                    return proposed
        return []

    def _collect_edits(self, slps: Sequence[SLP]) -> dict[Any, list[_Edit]]:
        """Return the differences between pairs of `slps`, by the location of their first fork."""
        edits: dict[Any, set[_Edit]] = defaultdict(set)
        # Two paths differ by an edit if they are equal without its two sides.
        infixes_by_context = defaultdict(list)
        for slp in slps:
            for start, fork in enumerate(slp.forks):
                for stop in range(start, min(start + _MAX_EDIT_SIZE, len(slp.path)) + 1):
                    infixes_by_context[fork, slp.path[stop:]].append(slp.path[start:stop])
        for (fork, _), infixes in infixes_by_context.items():
            edits[self._get_location(fork)].update(
                (old, new)
                for old in infixes
                for new in infixes
                if old != new and len(old) + len(new) <= _MAX_EDIT_SIZE
            )
        return {location: sorted(pairs) for location, pairs in edits.items()}

    def _apply_edits(self, slp: SLP, edits_by_location: dict[Any, list[_Edit]]) -> Iterator[SLP]:
        for index, fork in enumerate(slp.forks):
            for old, new in edits_by_location.get(self._get_location(fork), ()):
                if slp.path[index : index + len(old)] == old:
                    edited = self._follow((*fork.path, *new, *slp.path[index + len(old) :]))
                    if not find_impossible_sites(edited):
                        yield edited

    def _follow(self, outcomes: Path) -> SLP:
        """Return the SLP that takes `outcomes` where they are possible, and else prior draws."""

        def choose(fork: Fork) -> int:
            depth = len(fork.path)
            is_possible = (
                depth < len(outcomes) and outcomes[depth] in self.tree.split(fork).possible
            )
            return outcomes[depth] if is_possible else self.tree.draw(fork)

        return self.tree.registry.follow((), choose)

    def _get_location(self, fork: Fork) -> Any:
        return self.tree.split(fork).address[0]
