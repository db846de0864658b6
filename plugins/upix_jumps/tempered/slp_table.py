"""Evaluating rows whose SLP follows from a few discrete columns, by few programs for many SLPs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from upix.api import SLP, Array, Meter, get_namespace, log_sum, on_accelerator, run_cache
from upix.graph import Program, compute_topology, pad_programs
from upix_jumps.tempered.family import differentiate_program

#: Applies a program to arrays with the batch axis first, as `Meter.run` does.
type Run = Callable[..., Sequence[Array]]
#: `Group.evaluate` or `Group.differentiate`.
type Method = Callable[[Group, Run, Array, Array], Array]

# XLA makes one function of each loop over a switch, and compiles several of those in parallel.
_BRANCHES_PER_SWITCH = 4
# Padding raises the cost of a step by at most this factor. The moves cost about these nominal
# nanoseconds for each row, whatever the density costs.
_MAX_PADDING_FACTOR, _MOVE_COST = 1.5, 2000.0


class Member(NamedTuple):
    """The columns of an SLP. Its position is `values[columns] - values[baselines]`."""

    columns: np.ndarray
    #: For a simplex, the column of its last entry; elsewhere -1, for nothing.
    baselines: np.ndarray
    is_active: np.ndarray

    def get_positions(self, values: np.ndarray) -> np.ndarray:
        subtracted = np.where(self.baselines < 0, 0.0, values[:, self.baselines])
        return values[:, self.columns] - subtracted

    def compute_changes(self, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return what to add to `values` to get `positions`, with each simplex's sum unchanged."""
        changes = np.zeros(values.shape)
        changes[:, self.columns] = positions - self.get_positions(values)
        for baseline in np.unique(self.baselines[self.baselines >= 0]):
            own = np.append(self.columns[self.baselines == baseline], baseline)
            growth = log_sum((values + changes)[:, own], 1) - log_sum(values[:, own], 1)
            changes[:, own] -= growth[:, None]
        return changes


class Leaf(NamedTuple):
    """An SLP, its density after reduction, and the values of each column that lead to it."""

    slp: SLP
    program: Program
    member: Member
    conditions: Mapping[int, np.ndarray]


class Group(NamedTuple):
    """A program of the position, and of a member's index if there are several members."""

    program: Program
    #: [member, coordinate]: the fields of each `Member`.
    columns: np.ndarray
    baselines: np.ndarray
    #: [member, column]: the inverse of `columns`, or -1.
    coordinates: np.ndarray

    @staticmethod
    def of(program: Program, members: Sequence[Member]) -> Group:
        columns = np.zeros((len(members), program.inputs[0].size), np.int32)
        baselines = columns - 1
        coordinates = np.full((len(members), len(members[0].is_active)), -1, np.int32)
        for index, member in enumerate(members):
            own = np.arange(len(member.columns))
            columns[index, own], baselines[index, own] = member[:2]
            coordinates[index, member.columns] = own
        return Group(program, columns, baselines, coordinates)

    def evaluate(self, run: Run, values: Array, indexes: Array) -> Array:
        """Return the log joint density of the rows `values`, in the members `indexes`."""
        log_prior, log_likelihood = run(self.program, *self._get_arguments(values, indexes))
        return (log_prior + log_likelihood).astype(float)

    def differentiate(self, run: Run, values: Array, indexes: Array) -> Array:
        """Return the gradient of `evaluate`, but zero in the columns that are baselines."""
        if not (self.coordinates >= 0).any():
            return get_namespace(values).zeros_like(values)
        program = differentiate_program(self.program, 2)
        (gradient,) = run(program, *self._get_arguments(values, indexes))
        return _look_up(gradient, self.coordinates, indexes)

    def _get_arguments(self, values: Array, indexes: Array) -> list[Array]:
        positions = _look_up(values, self.columns, indexes)
        if (self.baselines >= 0).any():
            positions -= _look_up(values, self.baselines, indexes)
        return [positions, indexes.astype(np.int32)][: len(self.program.inputs)]


class SLPTable:
    """`leaves` in groups that share a padded program. Each group has successive indexes.

    Args:
        leaves: All SLPs that rows can reach.
        windows: The least and greatest value of each column that a decision reads.
    """

    def __init__(self, leaves: Sequence[Leaf], windows: Mapping[int, tuple[int, int]]) -> None:
        by_key: dict[Hashable, list[Leaf]] = {}
        for leaf in sorted(leaves, key=lambda x: len(x.member.columns)):
            by_key.setdefault(_get_group_key(leaf.program), []).append(leaf)
        self.leaves = [leaf for similar in by_key.values() for leaf in similar]
        members = [leaf.member for leaf in self.leaves]
        parts = [x for similar in by_key.values() for x in _pad(tuple(y.program for y in similar))]
        self._starts = np.cumsum([0, *(size for _, size in parts)])
        self.groups = [
            Group.of(program, members[start : start + size])
            for (program, size), start in zip(parts, self._starts, strict=False)
        ]
        #: The last index of a leaf, and of a group, is for rows that reach none.
        self._group_indexes = np.repeat(range(len(parts) + 1), [*np.diff(self._starts), 1])
        self._is_active = np.stack([*(x.is_active for x in members), members[0].is_active | True])
        self._columns = np.array(list(windows), int)
        self._lowest = np.array([low for low, _ in windows.values()], int)
        size = max((high - low + 1 for low, high in windows.values()), default=1)
        #: [column, value, leaf].
        self._matches = np.ones((len(windows), size, len(leaves) + 1), bool)
        for index, leaf in enumerate(self.leaves):
            for table, column, low in zip(self._matches, windows, self._lowest, strict=True):
                if column in leaf.conditions:
                    table[:, index] = np.isin(low + np.arange(size), leaf.conditions[column])

    @property
    def key(self) -> Hashable:
        """Equal for tables that evaluate the same function."""
        arrays = self._is_active, self._lowest, self._matches
        return tuple(x.program for x in self.groups), *(array.tobytes() for array in arrays)

    def find_leaves(self, values: Array, is_needed: Array) -> tuple[Array, Array]:
        """Return the index of each row's leaf, and its active columns."""
        xp = get_namespace(values)
        offsets = values[:, self._columns].astype(int) - self._lowest
        matches = xp.asarray(self._matches)[np.arange(len(self._columns)), offsets].all(axis=1)
        indexes = xp.where(is_needed, matches.argmax(axis=1), len(self.leaves))
        return indexes, xp.asarray(self._is_active)[indexes]

    def apply(
        self, method: Method, values: Array, indexes: Array, fill: Array, meter: Meter | None
    ) -> Array:
        """Return `method` of each row's group at the leaves `indexes`, or `fill` for no leaf.

        With no `meter` it is traced. A CPU then takes one row at a time, and wastes no work.
        """
        xp = get_namespace(values)
        own_groups = xp.asarray(self._group_indexes)[indexes]
        indexes = indexes - xp.asarray(self._starts)[own_groups]
        if meter:
            for index, group in enumerate(self.groups):
                if (rows := np.flatnonzero(own_groups == index)).size:
                    fill[rows] = method(group, meter.run, values[rows], indexes[rows])
            return fill
        branches = [functools.partial(_trace_row, method, group) for group in self.groups]
        for start in range(0, len(branches), _BRANCHES_PER_SWITCH):
            own = branches[start : start + _BRANCHES_PER_SWITCH]
            fill = _map_switch(own, own_groups - start, fill, values, indexes)
        return fill


@run_cache(1024)
def _get_group_key(program: Program) -> Hashable:
    row_cost = (program.cost(1024, True) - program.cost(0, True)) / 1024
    return compute_topology(program), int(math.log(1 + row_cost / _MOVE_COST, _MAX_PADDING_FACTOR))


@run_cache(256)
def _pad(programs: tuple[Program, ...]) -> list[tuple[Program, int]]:
    """Return programs that each stand for some successive `programs`, and for how many."""
    if program := pad_programs(programs) if len(programs) > 1 else programs[0]:
        return [(program, len(programs))]
    middle = len(programs) // 2
    return _pad(programs[:middle]) + _pad(programs[middle:])


def _look_up(rows: Array, table: np.ndarray, indexes: Array) -> Array:
    """Return `row[table[index]]` for each row and its index, but zero where `table` has -1."""
    xp, starts = get_namespace(rows), rows.shape[1] * np.arange(len(rows))[:, None]
    selected = xp.take(table, indexes, 0, mode="clip")
    elements = xp.take(rows.ravel(), starts + selected, mode="clip")
    return xp.where(selected < 0, 0.0, elements) if (table < 0).any() else elements


def _trace_row(method: Method, group: Group, _: Array, values: Array, index: Array) -> Array:
    def run(program: Program, *arrays: Array) -> list[Array]:
        return [output[None] for output in program.trace_unbatched(*(x[0] for x in arrays))]

    return method(group, run, values[None], index[None])[0]


def _map_switch(branches: list[Any], indexes: Array, *arrays: Array) -> Array:
    """Return `branches[index](*row)` for each row, or its first part if there is no such branch."""
    indexes = jnp.where(indexes < 0, len(branches), indexes)

    def switch(row: tuple[Array, ...]) -> Array:
        return jax.lax.switch(row[0], [*branches, lambda *parts: parts[0]], *row[1:])

    rows = indexes, *arrays
    return jax.vmap(switch)(rows) if on_accelerator() else jax.lax.map(switch, rows)
