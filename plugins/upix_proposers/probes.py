"""Unbiased estimation of the unopened part of the tree by random probes (Knuth 1975).

A path drawn with probability q has importance weight 1 / q. The proposal favours the outcomes that
are frequent in the posterior over the opened SLPs.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from upix.analysis import Fork
from upix.api import SLP, Standings, normalised, resample_systematic
from upix_proposers.tree import PriorTree
from upix_proposers.unopened import Unopened

_DEFENSIVE_WEIGHT = 0.2


class _ProbeProposal:
    """A defensive mixture of each decision's posterior outcome frequencies and its prior."""

    def __init__(self, tree: PriorTree, standings: Standings) -> None:
        self._tree = tree
        self._frequencies: defaultdict[Any, Counter[int]] = defaultdict(Counter)
        for entry, weight in zip(standings, standings.weights, strict=True):
            for fork, outcome in zip(entry.slp.forks, entry.slp.path, strict=True):
                self._frequencies[tree.split(fork).address][outcome] += weight
        self.get_probs = functools.cache(self._compute_probs)
        self._log_reach: dict[Fork, float] = {}

    def _compute_probs(self, fork: Fork) -> dict[int, float]:
        split = self._tree.split(fork)
        counts = self._frequencies[split.address]
        prior = {outcome: math.exp(split.log_probs[outcome]) for outcome in split.possible}
        total = sum(counts.get(outcome, 0.0) for outcome in prior)
        # A decision that little posterior mass reaches stays close to its prior.
        scale = (1 - _DEFENSIVE_WEIGHT) / (total + 0.02)
        mixed = {o: (1 - scale * total) * p + scale * counts.get(o, 0.0) for o, p in prior.items()}
        normalizer = sum(mixed.values())
        return {outcome: prob / normalizer for outcome, prob in mixed.items()}

    def log_prob(self, fork: Fork, outcome: int) -> float:
        """Return the log probability that a probe from the root takes `outcome` at `fork`."""
        missing = []
        step: Fork | None = fork
        while step and step not in self._log_reach:
            missing.append(step)
            step = step.parent
        for step in reversed(missing):
            parent = step.parent
            self._log_reach[step] = self.log_prob(parent, step.path[-1]) if parent else 0.0
        return self._log_reach[fork] + math.log(self.get_probs(fork).get(outcome, 0.0) + 1e-300)


def draw_probes(
    tree: PriorTree, standings: Standings, unopened: Unopened, count: int
) -> dict[SLP, float]:
    """Draw `count` unopened SLPs, and return the importance weight of each distinct one."""
    proposal = _ProbeProposal(tree, standings)
    log_probs = np.array([proposal.log_prob(x.fork, x.outcome) for x in unopened.branches])
    probs = 0.45 * normalised(log_probs) + 0.35 * normalised(unopened.log_estimates)
    probs += _DEFENSIVE_WEIGHT * normalised(unopened.log_masses)
    probs /= probs.sum()
    probes: defaultdict[SLP, float] = defaultdict(float)
    for index in resample_systematic(probs, count, tree.rng):
        branch, factors = unopened.branches[index], [count * probs[index]]

        def choose(fork: Fork, factors: list[float] = factors) -> int:
            outcomes, weights = zip(*proposal.get_probs(fork).items(), strict=True)
            chosen = resample_systematic(np.array(weights), 1, tree.rng)[0]
            factors.append(weights[chosen])
            return outcomes[chosen]

        slp = tree.registry.follow((*branch.fork.path, branch.outcome), choose)
        probes[slp] += 1 / max(math.prod(factors), 1e-300)
    return dict(probes)
