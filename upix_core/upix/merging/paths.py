"""The path and label that ordinary staging would give each trace of a merged program.

Staging skips a test whose outcome follows from the path so far, and pins a discrete site once one
value remains. This module repeats that reasoning for many traces at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from upix.graph import Node, Program, ancestors
from upix.graph.bits import find_distinct_rows
from upix.merging.density import DensityBuilder
from upix.merging.execution import MergingRun
from upix.slp.labels import format_guards, format_label
from upix.slp.space import Space
from upix.slp.tree import Path
from upix.staging.interpreter import Decision
from upix.staging.pinning import Candidates
from upix.staging.statements import Guard

# A node's dependence in each trace is the index of the only latent that it reads, or one of these.
_KNOWN, _SEVERAL = -1, -2
# With more candidates than this, a site is pinned only by conditions that read no other site.
_MAX_ENUMERATED = 64


@dataclass(frozen=True)
class PathTable:
    """The distinct paths of some traces."""

    #: The index of each trace's path.
    path_indexes: np.ndarray
    paths: list[Path]
    labels: list[str]


class PathFinder:
    """Finds the paths of positions, for the decisions that `run` has recorded."""

    def __init__(self, run: MergingRun, space: Space, builder: DensityBuilder) -> None:
        self.space, self.selections = space, run.flow.selections
        self.decisions = [x.statement for x in run.decisions]
        self._builder = builder
        self.names = {x.statement.name: x.name for x in run.predicated}
        conditions = [decision.condition for decision in self.decisions]
        selects = [node for node in ancestors(conditions) if node in self.selections]
        self._tests = [*conditions, *(self.selections[node][0] for node in selects)]
        is_reached = builder.build_flags([(), *(x.activity for x in run.decisions)])
        self._program = Program([space.position], [is_reached, *builder.lower(self._tests)])
        self._condition_programs: dict[Node, Program] = {}

    def find_paths(self, positions: np.ndarray) -> PathTable:
        is_reached, *outcomes = self._program(positions)
        codes = is_reached.astype(np.int8)
        for index in range(len(self.decisions)):
            codes[:, index + 1] *= 1 + outcomes[index]
        firsts, indexes = find_distinct_rows(codes)
        values = {node: x[firsts] for node, x in zip(self._tests, outcomes, strict=True)}
        replay = _Replay(self, positions[firsts], values)
        codes = codes[firsts, 1:]
        for index, decision in enumerate(self.decisions):
            codes[:, index] *= replay.decide(decision, codes[:, index] > 0)
        paths = [tuple(row[row >= 0].tobytes()) for row in codes - 1]
        return PathTable(indexes, paths, list(replay.format_labels(codes)))

    def evaluate_condition(self, condition: Node, positions: np.ndarray) -> np.ndarray:
        if condition not in self._condition_programs:
            outputs = self._builder.lower([condition])
            self._condition_programs[condition] = Program([self.space.position], outputs)
        return self._condition_programs[condition](positions)[0]


class _Replay:
    """The state of staging along the path of each of `positions`."""

    def __init__(
        self, finder: PathFinder, positions: np.ndarray, values: dict[Node, np.ndarray]
    ) -> None:
        self._finder, self._positions, self._values = finder, positions, values
        self._latents = finder.space.latents
        self._index_of = {site.value: index for index, site in enumerate(self._latents)}
        #: For each node, the traces whose path has fixed its value.
        self._is_decided: dict[Node, np.ndarray] = {}
        self._is_pinned: dict[Node, np.ndarray] = {}
        #: For each latent's index, which of its candidate values remain in each trace.
        self._remaining: dict[int, np.ndarray] = {}

    def decide(self, decision: Decision, is_reached: np.ndarray) -> np.ndarray:
        """Return the traces in which `decision` adds an outcome to the path."""
        condition = decision.condition
        dependence = self._find_dependence(condition, self._is_decided)
        is_new = is_reached & (dependence != _KNOWN)
        for index in np.unique(dependence[is_new & (dependence >= 0)]).tolist():
            site = self._latents[index]
            if site.is_discrete and not site.value.shape:
                rows = np.flatnonzero(is_new & (dependence == index))
                is_new[rows] = self._restrict_site(index, decision, rows)
        self._is_decided[condition] = self._is_decided.get(condition, False) | is_new
        return is_new

    def _restrict_site(self, index: int, decision: Decision, rows: np.ndarray) -> np.ndarray:
        """Drop the candidates that differ in outcome, and return where there were any."""
        site = self._latents[index]
        candidates = decision.candidates or Candidates.of(site)
        if decision.outcomes is not None:
            outcomes = decision.outcomes
        elif 0 < candidates.values.size <= _MAX_ENUMERATED:
            varied = np.repeat(self._positions[rows, None], candidates.values.size, axis=1)
            varied[..., self._finder.space.slices[site.name].start] = candidates.values
            outcomes = self._finder.evaluate_condition(decision.condition, np.concatenate(varied))
            outcomes = outcomes.reshape(len(rows), -1)
        else:
            return np.ones(len(rows), bool)
        shape = len(self._positions), candidates.values.size
        remaining = self._remaining.setdefault(index, np.ones(shape, bool))
        agrees = outcomes == self._values[decision.condition][rows, None]
        is_open = (remaining[rows] & ~agrees).any(axis=1)
        remaining[rows] &= agrees
        # Candidates outside the window of an unbounded support may still differ.
        is_outside = np.abs(candidates.values) > candidates.completeness_limit
        is_pinned = (remaining.sum(axis=1) == 1) & ~remaining[:, is_outside].any(axis=1)
        self._is_pinned[site.value] = is_pinned
        return is_open | remaining[rows][:, is_outside].any(axis=1)

    def _find_dependence(self, root: Node, is_decided: dict[Node, np.ndarray]) -> np.ndarray:
        dependences: dict[Node, np.ndarray] = {}
        for node in ancestors([root]):
            if node in self._finder.selections:
                predicate, *arms = self._finder.selections[node]
                # An arm that was only converted or broadcast may be absent if it is a constant.
                on_true, on_false = (dependences.get(arm, _KNOWN) for arm in arms)
                dependence = np.where(self._values[predicate], on_true, on_false)
            else:
                dependence = np.asarray(self._index_of.get(node, _KNOWN))
                for other in (dependences[x] for x in node.inputs if not x.is_constant):
                    is_same = (other == dependence) | (other == _KNOWN)
                    combined = np.where(is_same, dependence, _SEVERAL)
                    dependence = np.where(dependence == _KNOWN, other, combined)
            is_fixed = is_decided.get(node, self._is_pinned.get(node))
            dependences[node] = (
                dependence if is_fixed is None else np.where(is_fixed, _KNOWN, dependence)
            )
        return np.broadcast_to(dependences[root], len(self._positions))

    def format_labels(self, codes: np.ndarray) -> Iterator[str]:
        """Yield each trace's label. A code is 1 + the outcome, or 0 for a skipped decision."""
        decisions = self._finder.decisions
        guards = [[Guard(x.condition, outcome, x.source) for outcome in (0, 1)] for x in decisions]
        is_shown = codes > 0
        for index, decision in enumerate(decisions):
            is_shown[:, index] &= self._find_dependence(decision.condition, {}) != _KNOWN
        texts = [decision.source.expression for decision in decisions]
        for flags, row, pin_texts in zip(is_shown, codes, self._list_pin_texts(), strict=True):
            by_text = defaultdict(list)
            for index, code in zip(
                np.flatnonzero(flags).tolist(), row[flags].tolist(), strict=True
            ):
                by_text[texts[index]].append(guards[index][code - 1])
            parts = [*pin_texts, *(format_guards(*item) for item in by_text.items())]
            yield ", ".join(parts) or format_label([])

    def _list_pin_texts(self) -> Iterator[Sequence[str]]:
        sites = [site for site in self._latents if site.value in self._is_pinned]
        texts = np.empty((len(self._positions), len(sites)), object)
        is_pinned = np.empty(texts.shape, bool)
        for column, site in enumerate(sites):
            is_pinned[:, column] = flags = self._is_pinned[site.value]
            values = self._positions[flags, self._finder.space.slices[site.name].start]
            distinct, inverse = np.unique(values, return_inverse=True)
            name = self._finder.names[site.name]
            texts[flags, column] = np.array([f"{name}={x:.0f}" for x in distinct], object)[inverse]
        return (row[flags].tolist() for row, flags in zip(texts, is_pinned, strict=True))
