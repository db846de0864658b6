"""Proposer "frontier": paths of high prior mass, then a local search guided by the evidence."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upix.analysis import Fork
from upix.api import SLP, Path, Registry, Standings
from upix_numerics import validate_counts
from upix_proposers.counts import MAX_EXHAUSTIVE
from upix_proposers.prior import PriorSearch, follow_template, iterate_high_weight
from upix_proposers.refutation import CountScreen
from upix_proposers.tree import PriorTree
from upix_tempering import SCREENING_MARGIN

_MAX_UNGUIDED_SLPS = 300


@dataclass(frozen=True)
class Frontier:
    """Finds paths of low prior probability by hill climbing on the evidence.

    It opens each SLP one decision away from one of high weight. Along a count or a loop it
    continues while the evidence rises, and for `lookahead` steps without improvement. Then it
    screens far values of the counts on the heaviest path.
    """

    lookahead: int = 2

    needs_slp_estimates = False

    def __post_init__(self) -> None:
        validate_counts(vars(self), lookahead=0)

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> _Search:
        return _Search(PriorTree(registry, rng), tolerance, self.lookahead)


class _Move(NamedTuple):
    """The move that led to an SLP: `stride` along a count at `fork`, or if 0 a loop iteration."""

    origin: SLP
    fork: Fork
    stride: int
    misses: int


class _Search(PriorSearch):
    def __init__(self, tree: PriorTree, tolerance: float, lookahead: int) -> None:
        super().__init__(tree, tolerance)
        self._lookahead = lookahead
        self._expanded: set[Path] = set()
        self._moves: dict[SLP, _Move] = {}
        self.find_missed_slps = CountScreen(tree).find_missed_slps
        #: The log Z of the last answer that screening tried to refute.
        self._screened_log_evidence = -math.inf

    def extend(self, standings: Standings) -> Sequence[SLP]:
        # Under a wide prior, the first SLPs are arbitrary, and a poor start for hill climbing.
        is_wide = (
            not self._expanded and sum(math.exp(self.tree.log_mass(x.slp)) for x in standings) < 0.5
        )
        if is_wide and (screened := self._screen_far_values(standings)):
            return screened
        proposed: dict[SLP, None] = {}
        unguided = not standings.has_evidence and len(standings) < _MAX_UNGUIDED_SLPS

        def add(slp: SLP | None, move: _Move | None) -> None:
            if slp and slp.ending != "truncated":
                if move and slp.path not in self._expanded:
                    self._moves.setdefault(slp, move)
                if slp.path not in standings:
                    proposed[slp] = None

        for entry in iterate_high_weight(standings, -1.0 if unguided else self.tolerance / 10):
            if len(proposed) > max(8, len(standings) // 2):
                break
            if (slp := entry.slp).path not in self._expanded:
                self._expanded.add(slp.path)
                for neighbour, move in self._find_neighbours(slp):
                    add(neighbour, move)
        while ready := [slp for slp in self._moves if slp.path in standings]:
            for slp in ready:
                add(*self._continue_move(slp, self._moves.pop(slp), standings, unguided))
        return list(proposed) or self._screen_far_values(standings)

    def _screen_far_values(self, standings: Standings) -> list[SLP]:
        """Return the far SLPs that may matter, unless this answer has been tested already."""
        if not standings.log_evidence > self._screened_log_evidence + 1:
            return []
        self._screened_log_evidence = standings.log_evidence
        best = standings.entries[standings.weights.argmax()].slp
        effort = sum(entry.estimate.effort for entry in standings)
        log_fraction = math.log(self.tolerance) - SCREENING_MARGIN
        found = self.find_missed_slps(
            best, standings, standings.log_evidence + log_fraction, effort
        )
        log_total = max([standings.log_evidence, *found.values()])
        return [slp for slp, estimate in found.items() if estimate > log_total + log_fraction]

    def _find_neighbours(self, slp: SLP) -> Iterator[tuple[SLP | None, _Move | None]]:
        for fork, current in zip(slp.forks, slp.path, strict=True):
            possible = self.tree.split(fork).possible
            is_boolean = fork.decision.condition.dtype == bool
            candidates = [1 - current] if is_boolean else [current - 1, current + 1]
            if len(possible) <= MAX_EXHAUSTIVE:
                candidates += possible
            else:
                index = bisect.bisect_left(possible, current)
                candidates += possible[max(index - 1, 0) : index + 2]
            for outcome in (o for o in dict.fromkeys(candidates) if o != current):
                other = self._branch_off(slp, fork, outcome)
                if not is_boolean and (len(possible) > MAX_EXHAUSTIVE or outcome not in possible):
                    yield other, _Move(slp, fork, outcome - current, 0)
                else:
                    longer = other and fork is slp.parent and len(other.path) > len(slp.path)
                    yield other, _Move(slp, fork, 0, 0) if longer and len(possible) <= 2 else None

    def _continue_move(
        self, slp: SLP, move: _Move, standings: Standings, unguided: bool
    ) -> tuple[SLP | None, _Move | None]:
        """Return the next SLP in the direction of `move`, unless `lookahead` is exceeded."""
        log_z, previous = standings[slp.path].log_evidence, standings[move.origin.path].log_evidence
        is_monotone = log_z > previous > -math.inf and move.misses == 0
        improving = unguided or is_monotone or log_z > standings.log_evidence - 1
        misses = 0 if improving else move.misses + (log_z <= previous)
        is_redundant = slp.path in self._expanded and not move.stride
        if misses > self._lookahead or not slp.parent or is_redundant:
            return None, None
        if move.stride:
            # Galloping search: double the stride. Neighbour expansion fills in the gaps.
            galloping = unguided or log_z > max(previous + 2, standings.log_evidence - 1)
            stride = 2 * move.stride if galloping else int(np.sign(move.stride))
            outcome = slp.path[len(move.fork.path)] + stride
            return self._branch_off(slp, move.fork, outcome), _Move(slp, move.fork, stride, misses)
        fork = slp.parent
        other = self._branch_off(slp, fork, 1 - slp.path[-1])
        longer = other and len(other.path) > len(slp.path)
        return other, _Move(slp, fork, 0, misses) if longer else None

    def _branch_off(self, template: SLP, fork: Fork, outcome: int) -> SLP | None:
        """Return the SLP that takes `outcome` at `fork`, and then decides as `template` does."""
        if self.tree.log_prob(fork, outcome) == -math.inf:
            return None
        return follow_template(self.tree, template, (*fork.path, outcome))
