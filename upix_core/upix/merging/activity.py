"""The predicates under which the statements of a merged program are executed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from upix.graph import Node, apply, constant, record, roll, take_rows


class CannotMerge(BaseException):
    """The model is outside the supported subset. Not an `Exception`, which a model may catch."""


class Literal(NamedTuple):
    """The statement that the Boolean scalar `atom` equals `outcome`."""

    atom: Node
    outcome: bool

    def negate(self) -> Literal:
        return Literal(self.atom, not self.outcome)


#: A conjunction of literals, outermost branch first. The empty one always holds.
type Activity = tuple[Literal, ...]
type Transform = Callable[[Sequence[Node]], Sequence[Node]]


def create_literal(predicate: Node) -> Literal:
    """Return the literal that holds where `predicate` does, with negations stripped."""
    is_negation = predicate.kind == "not"
    return create_literal(predicate.inputs[0]).negate() if is_negation else Literal(predicate, True)


def are_exclusive(first: Activity, second: Activity) -> bool:
    """Return whether the activities contain opposite literals."""
    return any(literal.negate() in second for literal in first)


def build_conjunction(activity: Activity) -> Node:
    """Return the Boolean scalar that is true where `activity` holds."""
    nodes = [atom if outcome else apply(jnp.logical_not, atom) for atom, outcome in activity]
    return functools.reduce(functools.partial(apply, jnp.logical_and), nodes or [constant(True)])


def build_activity_array(activities: Sequence[Activity], transform: Transform) -> Node:
    """Return one flag for each of `activities`, in array form. `transform` rewrites the atoms."""
    atoms = list(dict.fromkeys(atom for activity in activities for atom, _ in activity))
    if not atoms:
        return constant(np.ones(len(activities), bool))
    index_of = {atom: index for index, atom in enumerate(atoms)}
    literals = apply(_list_literals, roll(transform(atoms)))
    # A trie of the activities, level by level: a prefix holds if its parent and last literal do.
    levels = [constant(np.ones(1, bool))]
    level_indexes: list[dict[Activity, int]] = [{(): 0}]
    for depth in range(1, max(map(len, activities)) + 1):
        prefixes = list(dict.fromkeys(x[:depth] for x in activities if len(x) >= depth))
        last = [index_of[x[-1].atom] + (0 if x[-1].outcome else len(atoms)) for x in prefixes]
        flags = take_rows(literals, np.array(last))
        if depth > 1:
            parents = np.array([level_indexes[-1][prefix[:-1]] for prefix in prefixes])
            flags = apply(jnp.logical_and, take_rows(levels[-1], parents), flags)
        levels.append(flags)
        level_indexes.append({prefix: index for index, prefix in enumerate(prefixes)})
    offsets = np.cumsum([0, *(level.size for level in levels)])
    indexes = [offsets[len(x)] + level_indexes[len(x)][x] for x in activities]
    return take_rows(record(jnp.concatenate, levels), np.array(indexes))


def mask_rows(flags: Node, array: Node) -> Node:
    """Return `array` with zeros at each index of its first axis where `flags` is false."""
    return apply(_mask_rows, flags, array)


def _list_literals(atoms: Any) -> Any:
    return jnp.concatenate([atoms, ~atoms])


def _mask_rows(flags: Any, array: Any) -> Any:
    return jnp.where(flags.reshape(-1, *(1,) * (array.ndim - 1)), array, 0.0)
