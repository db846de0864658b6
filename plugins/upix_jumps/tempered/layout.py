"""The columns of the table in which each row is one trace.

Every unconstrained coordinate that any path has gets a column. A trace uses some of them, its
*active* columns. The others hold values that a jump to another path may start from.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

#: A site's name, or the pattern of numbered names, and the indexes that tell its fields apart.
type Key = tuple[str | int, ...]


@dataclass(frozen=True)
class Field:
    """One coordinate, or the same coordinate of each component where a count sets their number."""

    key: Key
    #: Draws from its prior.
    prior_draws: np.ndarray
    #: The least and greatest value if it is discrete; each may be infinite.
    bounds: tuple[float, float] | None = None
    #: The site that counts its components. It has `offset` more than that site's value.
    count: str | None = None
    offset: int = 0
    #: Whether it holds the logs of positive numbers, which the model sees divided by their sum.
    is_simplex: bool = False
    #: Checksums of the priors that `prior_draws` come from, which may differ between paths.
    sources: tuple[int, ...] = ()
    #: Whether `prior_draws` also has draws from its conditional posterior.
    is_explored: bool = False

    def merge(self, other: Field, rng: np.random.Generator) -> Field:
        """Return the field with the prior of `other` as one more source, all of equal weight."""
        sources, bounds = self.sources + other.sources, self.bounds
        is_replaced = rng.random(len(self.prior_draws)) < 1 / len(sources)
        if bounds and other.bounds:
            bounds = min(bounds[0], other.bounds[0]), max(bounds[1], other.bounds[1])
        draws = np.where(is_replaced, other.prior_draws, self.prior_draws)
        return replace(self, prior_draws=draws, bounds=bounds, sources=sources)


class Block(NamedTuple):
    """The adjacent columns [field, slot] of the components that one site counts."""

    count_column: int
    start: int
    capacity: int
    fields: np.ndarray
    offsets: np.ndarray
    is_simplex: np.ndarray

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.fields) * self.capacity)


@dataclass(frozen=True)
class Layout:
    """`fields` in the order of their columns: single ones, and then a block for each count."""

    fields: tuple[Field, ...] = ()
    #: For each count, the number of slots in each of its fields.
    capacities: Mapping[str, int] = field(default_factory=dict)

    def add_fields(self, fields: Iterable[Field]) -> Layout:
        """Return the layout with `fields`, which replace any that have the same key."""
        by_key = {x.key: x for x in (*self.fields, *fields)}
        ordered = sorted(by_key.values(), key=lambda x: (bool(x.count), x.count))
        return replace(self, fields=tuple(ordered))

    @cached_property
    def field_indexes(self) -> dict[Key, int]:
        return {x.key: index for index, x in enumerate(self.fields)}

    @cached_property
    def starts(self) -> np.ndarray:
        """The first column of each field, and last the number of columns."""
        return np.cumsum([0, *(self.capacities[x.count] if x.count else 1 for x in self.fields)])

    @property
    def width(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def column_fields(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.fields)), np.diff(self.starts))

    @cached_property
    def column_slots(self) -> np.ndarray:
        return np.arange(self.width) - self.starts[self.column_fields]

    @cached_property
    def is_discrete(self) -> np.ndarray:
        return np.array([x.bounds is not None for x in self.fields], bool)[self.column_fields]

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = []
        for count in dict.fromkeys(x.count for x in self.fields if x.count):
            indexes = [index for index, x in enumerate(self.fields) if x.count == count]
            members = [self.fields[index] for index in indexes]
            block = Block(
                int(self.starts[self.field_indexes[count,]]),
                int(self.starts[indexes[0]]),
                self.capacities[count],
                np.array(indexes),
                np.array([x.offset for x in members]),
                np.array([x.is_simplex for x in members]),
            )
            blocks.append(block)
        return blocks

    def find_column(self, key: Key, slot: int = 0) -> int:
        """Return the column of `slot` in the field `key`, or -1 if there is none."""
        if (index := self.field_indexes.get(key)) is None:
            return -1
        column = self.starts[index] + slot
        return int(column) if column < self.starts[index + 1] else -1

    def copy_columns(self, source: Layout, values: np.ndarray, fill: np.ndarray) -> np.ndarray:
        """Return `fill`, with the columns that `source` also has taken from `values`."""
        keys = (self.fields[index].key for index in self.column_fields)
        columns = np.array(list(map(source.find_column, keys, self.column_slots)), int)
        return np.where(columns >= 0, values[..., columns], fill) if source.width else fill
