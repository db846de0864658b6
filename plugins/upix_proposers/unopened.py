"""The branches of the tree that contain no opened SLP, and their extrapolated evidence."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from upix.analysis import Fork
from upix.api import SLP, Standings
from upix_proposers.tree import PriorTree

# Outcomes with a log probability this far below that of every opened sibling are omitted.
_LOG_NEGLIGIBLE = -40.0


class Branch(NamedTuple):
    fork: Fork
    outcome: int
    log_mass: float
    #: The log of its prior mass times the mean likelihood of the nearest opened SLPs with Z > 0.
    log_estimate: float


class Unopened:
    """The unopened branches for given `standings`, from one traversal of the tree."""

    def __init__(self, tree: PriorTree, standings: Standings) -> None:
        self._tree = tree
        self.branches: list[Branch] = []
        # For each fork and outcome, the log evidence and log prior mass opened below it.
        self._opened: defaultdict[Fork, dict[int, tuple[float, float]]] = defaultdict(dict)
        levels: defaultdict[int, list[tuple[Fork | SLP, tuple[float, float]]]] = defaultdict(list)
        for entry in standings:
            totals = entry.log_evidence, tree.log_mass(entry.slp)
            levels[len(entry.slp.path)].append((entry.slp, totals))
        for depth in range(max(levels, default=0), 0, -1):
            for node, totals in levels[depth]:
                assert node.parent
                self._opened[node.parent][node.path[-1]] = totals
            for fork in dict.fromkeys(node.parent for node, _ in levels[depth]):
                assert fork
                evidence, mass = np.logaddexp.reduce(list(self._opened[fork].values())).tolist()
                levels[depth - 1].append((fork, (evidence, mass)))
        stack = [(tree.registry.root, -math.inf)] if isinstance(tree.registry.root, Fork) else []
        while stack:
            stack += self._visit(*stack.pop())

    def _visit(self, fork: Fork, inherited: float) -> list[tuple[Fork, float]]:
        split, opened = self._tree.split(fork), self._opened[fork]
        finite = sorted(outcome for outcome, totals in opened.items() if min(totals) > -math.inf)

        def extrapolate(outcome: int) -> float:
            index = bisect.bisect_left(finite, outcome)
            nearby = [o for o in finite[max(index - 1, 0) : index + 2] if o != outcome]
            if not nearby:
                return inherited
            evidence, mass = opened[min(nearby, key=lambda other: abs(other - outcome))]
            return evidence - mass

        log_min = min((split.log_probs.get(outcome, 0.0) for outcome in finite), default=0.0)
        for outcome, log_prob in split.log_probs.items():
            if log_prob > _LOG_NEGLIGIBLE + log_min and outcome not in opened:
                log_mass = split.log_mass + log_prob
                log_estimate = log_mass + extrapolate(outcome)
                self.branches.append(Branch(fork, outcome, log_mass, log_estimate))
        children = ((fork.children[outcome], outcome) for outcome in opened)
        return [(child, extrapolate(o)) for child, o in children if isinstance(child, Fork)]

    @property
    def log_masses(self) -> np.ndarray:
        return np.array([branch.log_mass for branch in self.branches])

    @property
    def log_estimates(self) -> np.ndarray:
        return np.array([branch.log_estimate for branch in self.branches])
