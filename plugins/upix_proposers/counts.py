"""The counts on a path: integer decisions, and the trip counts of loops that end at random."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from upix.analysis import Fork, split_terms
from upix.api import SLP, Dependence, Path, Site
from upix.graph import Node, ancestors
from upix_proposers.prior import follow_template
from upix_proposers.tree import PriorTree

#: A decision with at most this many outcomes has all of them opened.
MAX_EXHAUSTIVE = 8


@dataclass(frozen=True)
class Count:
    """A count that has `value` in the SLP `template`, and is first decided at `fork`."""

    tree: PriorTree
    template: SLP
    fork: Fork
    value: int
    #: Each value's log prior probability, or an upper bound on it. The values ascend.
    log_priors: dict[int, float]
    #: For a loop, the outcome that ends it.
    exit_outcome: int | None = None

    def find_slp(self, value: int) -> SLP:
        """Return the SLP with `value`, whose other decisions are those of `template`."""
        if self.exit_outcome is None:
            return follow_template(self.tree, self.template, (*self.fork.path, value))
        location = self.tree.split(self.fork).address[0]
        outcomes = {(location, trip): 1 - self.exit_outcome for trip in range(value)}
        outcomes[location, value] = self.exit_outcome
        return follow_template(self.tree, self.template, self.fork.path, outcomes)

    def list_values(self, known: Container[Path]) -> list[int]:
        """Return the values in ascending order, less those whose path is plainly in `known`."""
        is_loop = self.exit_outcome is not None
        return [x for x in self.log_priors if is_loop or (*self.fork.path, x) not in known]

    def bound_log_likelihood(self) -> float:
        """Return the saturated log likelihood, or infinity if that changes with the count."""
        slps = [self.template, *self._successive_slps]
        bounds = [slp.densities.saturated_log_likelihood for slp in slps]
        return max(bounds) if len(slps) > 1 and np.allclose(bounds, bounds[0]) else math.inf

    def adds_components(self) -> bool:
        """Return whether a higher value adds latents that explain the same data with the others.

        So it is in a mixture or a regression, and a good fit then carries over to higher values. A
        period or a lag instead rearranges the data, or changes which latents they read.
        """
        if not (slps := self._successive_slps):
            return False
        latent_size = sum(site.value.size for site in slps[1].latents)
        old_data, new_data = (_find_data_constants(slp, latent_size) for slp in slps)
        return old_data <= new_data and _measure_scope(slps[0]) < _measure_scope(slps[1])

    @cached_property
    def _successive_slps(self) -> list[SLP]:
        """Two near `value`, or none if either fails. The smallest values often lack sites."""
        values = list(self.log_priors)
        index = min(max(values.index(self.value), 2), len(values) - 2)
        slps = [self.find_slp(value) for value in values[index : index + 2]]
        return slps if all(slp.ending == "returned" for slp in slps) else []


def find_counts(tree: PriorTree, slp: SLP) -> Iterator[Count]:
    """Yield the counts of `slp` that are decided on a discrete site.

    An integer decision that recurs is part of a larger structure, such as a tree, and is left out.
    """
    by_location: defaultdict[Any, list[Fork]] = defaultdict(list)
    for fork in slp.forks:
        by_location[tree.split(fork).address[0]].append(fork)
    for forks in by_location.values():
        decision, outcomes = forks[0].decision, [slp.path[len(fork.path)] for fork in forks]
        if decision.outcomes is None:
            continue
        split = tree.split(forks[-1])
        values = split.possible if split.shared else np.unique(decision.outcomes).tolist()
        log_probs = split.log_probs if split.shared else dict.fromkeys(values, 0.0)
        log_mass = tree.split(forks[0]).log_mass
        if len(forks) == 1 and len(values) > MAX_EXHAUSTIVE and outcomes[0] in log_probs:
            log_priors = {value: log_mass + log_probs[value] for value in values}
            yield Count(tree, slp, forks[0], outcomes[0], log_priors)
        elif values == [0, 1] and outcomes[-1] not in outcomes[:-1]:
            trip_count, log_prob = len(forks) - 1, log_probs[1 - outcomes[-1]]
            trip_counts = range(slp.registry.max_decisions + 1)
            log_priors = {value: log_mass + value * log_prob for value in trip_counts}
            count = Count(tree, slp, forks[0], trip_count, log_priors, outcomes[-1])
            addresses = {tree.split(x).address for x in count.find_slp(trip_count + 1).forks}
            # A loop then decides once more, a branch never, and a recursion into two twice.
            if sum(location == split.address[0] for location, _ in addresses) == len(forks) + 1:
                yield count


def _list_data_sites(slp: SLP) -> list[Site]:
    return [site for site in slp.sites if site.role in ("observed", "factor")]


def _find_data_constants(slp: SLP, min_size: int) -> set[Node]:
    nodes = ancestors(node for site in _list_data_sites(slp) for node in site.nodes)
    return {node for node in nodes if node.is_constant and node.size > min_size}


def _measure_scope(slp: SLP) -> int:
    """Return the most latent elements that one term of the log likelihood reads."""
    dependence = Dependence([site.value for site in slp.latents])
    terms = (term for site in _list_data_sites(slp) for term in split_terms(site))
    return max((len(x) for term in terms for x in dependence.scopes(term.node).flat), default=0)
