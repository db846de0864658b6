"""Evaluating traces with the density of each one's SLP, for models with up to some hundred SLPs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.analysis import Fork, add_outputs
from upix.api import (
    SLP,
    Array,
    Draws,
    Meter,
    Path,
    Registry,
    Site,
    TraceGroup,
    Values,
    draw_prior,
    get_namespace,
    run_cache,
    validate_slp,
)
from upix.graph import Program, substitute
from upix_jumps.tempered.family import (
    PRIOR_DRAW_COUNT,
    Family,
    NeedsReplay,
    Traceable,
    differentiate_program,
    summarize_prior,
    validate_once,
)
from upix_jumps.tempered.fitting import Window
from upix_jumps.tempered.growth import Growth
from upix_jumps.tempered.kernel import Density
from upix_jumps.tempered.layout import Field, Key, Layout
from upix_jumps.tempered.reduction import Treatments, reduce_slp, restore_draws
from upix_jumps.tempered.reference import Reference
from upix_jumps.tempered.simplices import add_auxiliary, complete_gradient, compute_log_auxiliary
from upix_jumps.tempered.slp_table import Group, Leaf, Member, SLPTable
from upix_kernels import is_smooth

MAX_MEMBER_COUNT = 160
# With more nodes below its second level, the tree of decisions costs more to stage than to replay.
_MAX_DEEP_NODE_COUNT = 80


class SLPFamily(Family):
    """Sends rows down the tree of decisions, and evaluates them SLP by SLP.

    `paths` gains the paths of more than two decisions that rows reach.
    """

    def __init__(
        self,
        registry: Registry,
        growth: Growth,
        treatments: Treatments,
        paths: set[Path],
        layout: Layout,
        meter: Meter,
        rng: Any,
    ) -> None:
        super().__init__(layout, meter, rng)
        self._registry, self._growth, self._treatments = registry, growth, treatments
        self._members: dict[SLP, Member | None] = {}
        self._site_columns: dict[Fork, int] = {}
        self._paths = paths
        self._reference: Reference | None = None

    def set_reference(self, reference: Reference) -> None:
        self._reference = reference
        vars(self).pop("_table", None)

    def evaluate(
        self, values: np.ndarray, is_needed: np.ndarray, is_extendable: Any = True
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self._growth.counts or not (table := self._table):
            return self._evaluate_by_slp(values, is_needed)
        log_joint, is_active = self._evaluate_by_table(self.meter, values, is_needed)
        if (log_joint[is_needed] == -np.inf).any():
            indexes = table.find_leaves(values, is_needed)[0]
            for index in np.setdiff1d(indexes, [*indexes[log_joint > -np.inf], len(table.leaves)]):
                validate_once(table.leaves[index].slp)
        return log_joint, is_active

    @property
    def is_differentiable(self) -> bool:
        if not (table := self._table):
            return False
        return all(is_smooth(reduce_slp(x.slp, self._treatments)) for x in table.leaves) and all(
            differentiate_program(group.program, 2) for group in table.groups
        )

    def differentiate(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._differentiate_by_table(self.meter, values)

    def _evaluate_by_table(self, meter: Meter | None, values: Array, is_needed: Array) -> Any:
        table = self._table
        assert table
        indexes, is_active = table.find_leaves(values, is_needed)
        fill = get_namespace(values).full(len(values), -np.inf)
        log_joint = table.apply(Group.evaluate, values, indexes, fill, meter)
        return log_joint + compute_log_auxiliary(self.layout, values, is_active), is_active

    def _differentiate_by_table(self, meter: Meter | None, values: Array) -> Any:
        table = self._table
        assert table
        indexes, is_active = table.find_leaves(values, True)
        fill = get_namespace(values).zeros(values.shape)
        gradient = table.apply(Group.differentiate, values, indexes, fill, meter)
        return complete_gradient(self.layout, values, is_active, gradient), is_active

    def _evaluate_by_slp(self, values: np.ndarray, is_needed: np.ndarray) -> tuple[Any, Any]:
        log_joint, is_active = np.full(len(values), -np.inf), np.ones(values.shape, bool)
        for slp, rows in self._route(values, np.flatnonzero(is_needed)):
            if not slp or slp.ending in ("impossible", "truncated"):
                continue
            if not (member := self._get_member(reduced := reduce_slp(slp, self._treatments))):
                continue
            log_joint[rows] = np.add(
                *self.meter.run(reduced.densities.joint, member.get_positions(values[rows]))
            )
            if (log_joint[rows] == -np.inf).all():
                validate_once(slp)
            is_active[rows] = member.is_active
            if slp.failure and log_joint[rows].max() > -np.inf:
                raise slp.failure
        return log_joint + compute_log_auxiliary(self.layout, values, is_active), is_active

    def group_traces(self, values: np.ndarray) -> Sequence[TraceGroup]:
        groups = []
        for slp, rows in self._route(values, np.arange(len(values))):
            self._paths.clear()
            assert slp
            member = self._get_member(reduced := reduce_slp(slp, self._treatments))
            assert member
            latents = reduced.space.constrain(member.get_positions(values[rows]))
            latents = restore_draws(slp, reduced, latents, len(rows), self.rng)
            if len(rows) * 8 >= len(values):
                validate_slp(slp, latents)
            draws = add_outputs(slp, Draws(latents, np.full(len(rows), 1 / len(rows))))
            groups.append(TraceGroup(slp.path, slp.label, rows, draws.values))
        return groups

    def update_traces(self, values: np.ndarray, update: Callable[[SLP, Values], Values]) -> Any:
        """Return the changes of `values` when `update` replaces all latents of each SLP's rows."""
        changes = np.zeros(values.shape)
        for slp, rows in self._route(values, np.arange(len(values))):
            assert slp
            if (reduced := reduce_slp(slp, self._treatments)).space.dimension:
                member, space = self._get_member(reduced), reduced.space
                assert member
                latents = space.constrain(member.get_positions(values[rows]))
                latents = update(slp, restore_draws(slp, reduced, latents, len(rows), self.rng))
                changes[rows] = member.compute_changes(values[rows], space.unconstrain(latents))
        return changes

    def trace(self) -> Traceable | None:
        if not (table := self._table):
            return None
        methods = self._evaluate_by_table, self._differentiate_by_table
        density = Density(*(functools.partial(method, None) for method in methods))
        return Traceable.of(density, table.key, [group.program for group in table.groups])

    @functools.cached_property
    def _table(self) -> SLPTable | None:
        """All SLPs that the reference allows, if they can be listed and have their columns."""
        if not self._reference or not (found := self._enumerate_leaves(self._reference)):
            return None
        reductions = [reduce_slp(slp, self._treatments) for slp, _ in found]
        leaves = [
            Leaf(slp, reduced.densities.joint, member, conditions)
            for (slp, conditions), reduced in zip(found, reductions, strict=True)
            if (member := self._get_member(reduced))
        ]
        rows = {
            column: self._reference.get_row(self.layout.column_fields[column])
            for _, conditions in found
            for column in conditions
        }
        windows = {column: Window.of(row) for column, row in rows.items()}
        return SLPTable(leaves, windows) if len(leaves) == len(found) else None

    def _enumerate_leaves(self, reference: Reference) -> list[tuple[SLP, dict[int, Any]]] | None:
        """Return each SLP that `reference` allows, with the values of the columns that lead there.

        None if some decision is not on one discrete site with cells, or if there are too many.
        """
        leaves: list[tuple[SLP, dict[int, Any]]] = []
        pending: list[tuple[Path, dict[int, Any]]] = [((), {})]
        while pending:
            path, allowed = pending.pop()
            node = self._find_node(path)
            if isinstance(node, SLP):
                if node.failure:
                    return None
                leaves += [(node, allowed)] * (node.ending == "returned")
                continue
            decision = node.decision
            column = self._find_site_column(node) if decision.candidates else -1
            row = reference.get_row(self.layout.column_fields[column])
            if column < 0 or not row.has_cells or len(leaves) + len(pending) > MAX_MEMBER_COUNT:
                return None
            assert decision.candidates
            assert decision.outcomes is not None
            values, outcomes = decision.candidates.values, decision.outcomes
            is_allowed = (row.left[0] <= values) & (values <= row.left[-1])
            pending += [
                ((*path, outcome), allowed | {column: values[is_allowed & (outcomes == outcome)]})
                for outcome in np.unique(outcomes[is_allowed]).tolist()
            ]
        return leaves

    def _route(
        self, values: np.ndarray, rows: np.ndarray
    ) -> Iterator[tuple[SLP | None, np.ndarray]]:
        """Yield each SLP with the rows that reach it, and None with those that lack a column."""
        pending: list[tuple[Path, np.ndarray]] = [((), rows)] if len(rows) else []
        while pending:
            path, rows = pending.pop()
            if len(path) > 2:
                self._paths.add(path)
                if len(self._paths) > _MAX_DEEP_NODE_COUNT:
                    raise NeedsReplay
            node = self._find_node(path)
            if isinstance(node, SLP):
                yield node, rows
            elif (decided := self._decide(node, values, rows)) is None:
                yield None, rows
            else:
                rows, outcomes = decided
                pending += [((*path, x), rows[outcomes == x]) for x in np.unique(outcomes).tolist()]

    def _find_node(self, path: Path) -> Fork | SLP:
        node = self._registry.root
        for outcome in path:
            node = node.children.get(outcome) if isinstance(node, Fork) else None
        if node is not None:
            return node

        def stop_at(fork: Fork) -> int:
            raise _ForkReached(fork)

        try:
            return self._registry.follow(path, stop_at)
        except _ForkReached as reached:
            return reached.fork

    def _decide(self, fork: Fork, values: np.ndarray, rows: np.ndarray) -> Any:
        """Return the rows in the support and their outcomes, or None if a column is missing."""
        if candidates := fork.decision.candidates:
            if (column := self._find_site_column(fork)) < 0:
                return None
            assert fork.decision.outcomes is not None
            own = values[rows, column]
            indexes = np.searchsorted(candidates.values[:-1], own)
            is_possible = candidates.values[indexes] == own
            return rows[is_possible], fork.decision.outcomes[indexes[is_possible]]
        prefix, program = _stage_condition(self._registry, fork)
        if not (member := self._get_member(prefix)):
            return None
        return rows, self.meter.run(program, member.get_positions(values[rows]))[0].astype(int)

    def _find_site_column(self, fork: Fork) -> int:
        site = fork.decision.site
        assert site
        if fork not in self._site_columns:
            self._site_columns[fork] = self.layout.find_column(
                *self._growth.locate(site.name, ())[:2]
            )
            prefix = _get_prefix(self._registry, fork)
            self._request_fields(prefix, [x for x in prefix.latents if x.name == site.name])
        return self._site_columns[fork]

    def _get_member(self, slp: SLP) -> Member | None:
        if slp not in self._members:
            self._members[slp] = self._create_member(slp)
        return self._members[slp]

    def _create_member(self, slp: SLP) -> Member | None:
        self._request_fields(slp, slp.latents)
        is_active = np.zeros(self.layout.width, bool)
        columns: list[int] = []
        baselines: list[int] = []
        # A site with one possible value is pinned by no decision, so no column is compared with it.
        forks = (self._find_node(slp.path[:depth]) for depth in range(len(slp.path)))
        decided = {x.decision.site.name for x in forks if isinstance(x, Fork) and x.decision.site}
        for site in slp.sites:
            if site.role != "latent" and not (site.role == "pinned" and site.name in decided):
                continue
            locations, is_simplex = self._locate_site(slp, site)
            if any(key not in self.layout.field_indexes for key, *_ in locations):
                return None
            own = [self.layout.find_column(key, slot) for key, slot, _ in locations]
            if -1 in own:
                # The site's length does not follow its count alone.
                raise NeedsReplay
            is_active[own] = True
            if site.role == "latent":
                columns += own[: len(own) - is_simplex]
                baselines += [own[-1] if is_simplex else -1] * (len(own) - is_simplex)
        return Member(np.array(columns, int), np.array(baselines, int), is_active)

    def _locate_site(self, slp: SLP, site: Site) -> tuple[list[Any], bool]:
        """Return each column's field, slot and rule, and whether the site is a growing simplex."""
        shape, span = site.value.shape, slp.space.slices.get(site.name, slice(0, 1))
        size = span.stop - span.start
        is_simplex = site.name in self._growth.arrays and shape == (size + 1,)
        if is_simplex or size == math.prod(shape):
            # Another path may give the same name to a site of another kind.
            kind = () if site.is_discrete else ("simplex" if is_simplex else "real",)
            located = (self._growth.locate(site.name, index) for index in np.ndindex(shape))
            return [((*key, *kind), slot, rule) for key, slot, rule in located], is_simplex
        return [((site.name, "coordinate", index), 0, None) for index in range(size)], False

    def _request_fields(self, slp: SLP, sites: Sequence[Site]) -> None:
        """Request the fields of `sites` that are new, or that have not met this prior."""
        locations, sources = {}, {site: _summarize_prior(site) for site in sites}
        for site in sites:
            located = self._locate_site(slp, site)
            fields = map(self.get_field, {key for key, *_ in located[0]})
            if not all(field and sources[site] in field.sources for field in fields):
                locations[site] = located
        if not locations:
            return
        positions = slp.space.unconstrain(draw_prior(slp.latents, PRIOR_DRAW_COUNT, self.rng))
        for site, (own, is_simplex) in locations.items():
            draws = positions[:, slp.space.slices[site.name]]
            if is_simplex:
                draws = add_auxiliary(draws, self.rng)
            # The components of a field take turns to supply its draws.
            by_key: dict[Key, list[int]] = {}
            for index, (key, *_) in enumerate(own):
                by_key.setdefault(key, []).append(index)
            for key, indexes in by_key.items():
                rule, column = (
                    own[indexes[0]][2],
                    draws[np.arange(len(draws)), np.resize(indexes, len(draws))],
                )
                count, offset = (rule.site, rule.offset) if rule else (None, 0)
                self.request_field(
                    Field(
                        key, column, _get_bounds(site), count, offset, is_simplex, (sources[site],)
                    )
                )


@dataclass
class _ForkReached(Exception):
    fork: Fork


def _get_bounds(site: Site) -> tuple[float, float] | None:
    return (float(site.bounds[0].min()), float(site.bounds[1].max())) if site.is_discrete else None


@run_cache(16 * MAX_MEMBER_COUNT)
def _summarize_prior(site: Site) -> int:
    return summarize_prior(site)


@run_cache(4 * MAX_MEMBER_COUNT)
def _get_prefix(registry: Registry, fork: Fork) -> SLP:
    return fork.region(registry, 0)


@run_cache(4 * MAX_MEMBER_COUNT)
def _stage_condition(registry: Registry, fork: Fork) -> tuple[SLP, Program]:
    """Return the model up to `fork`, and the program from its position to the fork's outcome."""
    prefix = _get_prefix(registry, fork)
    condition = substitute(prefix.statements[-1].nodes, prefix.space.mapping[0])
    return prefix, Program([prefix.space.position], condition)
