"""Proposer "enumerate": every outcome of every decision."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from upix.analysis import Fork
from upix.api import SLP, Path, Registry, Standings
from upix_numerics import validate_counts
from upix_proposers.prior import PriorSearch, is_unopened
from upix_proposers.tree import PriorTree


@dataclass(frozen=True)
class Enumerate:
    """Opens all SLPs by best-first search on prior mass, regardless of their evidence.

    An unbounded count or a recurring decision is followed down to a prior probability of
    `min_prior`. After `limit` SLPs, random probes estimate the rest.
    """

    min_prior: float = 1e-12
    limit: int = 4096

    def __post_init__(self) -> None:
        if not 0 < self.min_prior < 1:
            raise ValueError(f"min_prior must be between 0 and 1, not {self.min_prior!r}")
        validate_counts(vars(self), limit=1)

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> _Search:
        return _Search(PriorTree(registry, rng), tolerance, self)


class _Search(PriorSearch):
    def __init__(self, tree: PriorTree, tolerance: float, options: Enumerate) -> None:
        super().__init__(tree, tolerance)
        self._log_min_prior = math.log(options.min_prior)
        self._slps = itertools.islice(self._search_best_first(), options.limit)

    def extend(self, standings: Standings) -> Sequence[SLP]:
        # Return a batch at a time, so that the run's limits are checked between batches.
        unopened = (slp for slp in self._slps if is_unopened(slp, standings))
        return list(itertools.islice(unopened, max(32, len(standings))))

    def _search_best_first(self) -> Iterator[SLP]:
        queue: list[tuple[float, Path]] = [(0.0, ())]
        while queue:
            prefix = heapq.heappop(queue)[1]
            slp = self.tree.registry.follow(prefix, self.tree.draw)
            yield slp
            for fork in slp.forks[len(prefix) :]:
                for outcome, log_mass in self._list_branches(fork).items():
                    if outcome != slp.path[len(fork.path)]:
                        heapq.heappush(queue, (-log_mass, (*fork.path, outcome)))

    def _list_branches(self, fork: Fork) -> dict[int, float]:
        """Return the outcomes to follow, each with the log prior mass of its subtree."""
        tree, decision = self.tree, fork.decision
        split, is_boolean = tree.split(fork), decision.condition.dtype == bool
        is_finite = is_boolean or bool(decision.candidates and decision.candidates.is_complete)
        threshold = -math.inf if is_finite and not split.address[1] else self._log_min_prior
        log_masses: dict[int, float] = {}
        pending = [0, 1] if is_boolean else split.possible
        visited = set(pending)
        while pending:
            outcome = pending.pop()
            if (log_mass := split.log_mass + tree.log_prob(fork, outcome)) > threshold:
                log_masses[outcome] = log_mass
                # Prior samples may have covered only the middle of an integer's range.
                adjacent = set() if is_boolean else {outcome - 1, outcome + 1} - visited
                pending += sorted(adjacent)
                visited |= adjacent
        return log_masses
