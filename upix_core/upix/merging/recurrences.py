"""The array form of a variable that a loop overwrites under sampled conditions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix.graph import MIN_ROLLED, Node, ancestors, apply, roll, take_rows
from upix.graph.primitives.movements import JOINS
from upix.merging.activity import Activity, create_literal


@dataclass(frozen=True)
class Recurrence:
    """The vector `x[indexes]`, where `x[t] = where(activities[t], values[t], x[t - 1])`."""

    activities: Sequence[Activity]
    values: Sequence[Node]
    indexes: np.ndarray

    @property
    def inputs(self) -> list[Node]:
        return [*self.values, *(atom for activity in self.activities for atom, _ in activity)]

    def build(self, is_written: Node, values: Sequence[Node]) -> Node:
        """Return the vector as a lookup of the last value that was written."""
        return take_rows(apply(_fill_forward, is_written, roll(values)), self.indexes)


def match_recurrence(node: Node) -> Recurrence | None:
    """Return the recurrence that the vector `node` stacks, if its values do not read it."""
    if node.kind not in JOINS or len(node.shape) != 1:
        return None
    runs = [(element, len(list(run))) for element, run in itertools.groupby(_list_elements(node))]
    elements, counts = zip(*runs, strict=True)
    if any(element.shape or element.dtype != node.dtype for element in elements):
        return None
    activities, values = zip(*map(_match_step, [None, *elements], elements), strict=True)
    selects = set(itertools.compress(elements, activities))
    recurrence = Recurrence(activities, values, np.repeat(np.arange(len(counts)), counts))
    is_long = len(selects) >= 2 * MIN_ROLLED
    return recurrence if is_long and selects.isdisjoint(ancestors(recurrence.inputs)) else None


def _match_step(previous: Node | None, element: Node) -> tuple[Activity, Node]:
    if element.kind == "select_n" and element.inputs[0].dtype == bool:
        predicate, on_false, on_true = element.inputs
        if previous is on_false:
            return (create_literal(predicate),), on_true
        if previous is on_true:
            return (create_literal(predicate).negate(),), on_false
    return (), element


def _list_elements(node: Node) -> Iterator[Node]:
    """Yield the scalars of the vector `node`, and any part that is not made of scalars."""
    if node.kind in JOINS and len(node.shape) == 1:
        for part in node.inputs:
            yield from _list_elements(part)
    elif node.kind in ("broadcast_in_dim", "reshape") and node.inputs[0].size == 1 <= node.size:
        yield from list(_list_elements(node.inputs[0])) * node.size
    else:
        yield node


def _fill_forward(is_written: Any, values: Any) -> Any:
    indexes = jax.lax.cummax(jnp.where(is_written, jnp.arange(len(values)), 0))
    return values.at[indexes].get(mode="promise_in_bounds")
