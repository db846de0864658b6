"""Table lookups at constant indices, such as `scale[group]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from upix.graph.bits import are_identical, find_distinct
from upix.graph.host import evaluate_operation, has_host_rule
from upix.graph.host.indexing import find_destinations
from upix.graph.node import Node, constant, get_aval
from upix.graph.primitives.movements import RESHAPES
from upix.graph.recording.derivation import derive
from upix.graph.runtime.passes.builders import (
    MIN_REWRITE_SIZE,
    build_elementwise,
    build_take,
    get_host_op,
)

_REARRANGEMENTS = RESHAPES | {"gather", "take", "transpose"}
_MAX_INDICES = 2**22
# A constant becomes a lookup if its first `_PREFIX_SIZE` values repeat this often on average.
_PREFIX_SIZE, _MIN_REPEATS = 96, 3


def resolve_lookup(node: Node) -> tuple[Node, np.ndarray]:
    """Return the deepest `source`, and `indices`, such that `node` is `source.ravel()[indices]`."""
    if node.kind == "take":
        return node.inputs[0], node.inputs[1].value
    if _is_rearrangement(node):
        source, indices = resolve_lookup(node.inputs[0])
        return source, evaluate_operation(node, indices).astype(np.intp)
    return node, np.arange(node.size).reshape(node.shape)


def find_common_lookup(operands: Sequence[Node]) -> tuple[list[Node], np.ndarray] | None:
    """Return a shorter table for each of `operands`, and the indices that they share, if any.

    Scalars stay as they are. Constants with few distinct values, such as counts, are lookups too.
    """
    arrays = [operand for operand in operands if operand.shape]
    if not arrays or any(x.kind not in ("take", "constant") for x in arrays):
        return None
    # The longest table has the finest indices, of which the others' may be a function.
    first = max(arrays, key=lambda array: array.inputs[0].size if array.inputs else 0)
    if first.kind == "take":
        shape, indices = first.inputs[0].shape, first.inputs[1].value
    elif _has_few_values(first.value):
        values, indices = find_distinct(first.value)
        shape = values.shape
    else:
        return None
    return _find_tables(operands, shape, indices) or _find_joint_lookup(operands)


def _find_tables(
    operands: Sequence[Node], shape: tuple[int, ...], indices: np.ndarray
) -> tuple[list[Node], np.ndarray] | None:
    candidates = [_find_table(x, shape, indices) if x.shape else x for x in operands]
    tables = [table for table in candidates if table]
    is_shorter = math.prod(shape) < indices.size
    return (tables, indices) if is_shorter and len(tables) == len(candidates) else None


def _find_joint_lookup(operands: Sequence[Node]) -> tuple[list[Node], np.ndarray] | None:
    """Index one table by all combinations of the operands' indices, if those are few."""
    lookups = [x for x in operands if x.kind == "take"]
    sizes = [x.inputs[0].size for x in lookups]
    if len(lookups) < 2 or len({x.shape for x in lookups}) > 1:
        return None
    if _MIN_REPEATS * math.prod(sizes) > lookups[0].size:
        return None
    indices = np.ravel_multi_index([x.inputs[1].value for x in lookups], sizes)
    return _find_tables(operands, (math.prod(sizes),), np.asarray(indices))


def shorten_scatter_add(node: Node) -> Node:
    """Return `node`, a scatter-add into zeros, from the table that its updates are looked up in.

    Such a node is the gradient of a lookup.
    """
    operand, _, updates = node.inputs
    if not has_host_rule(node) or not operand.is_constant or operand.value.any():
        return node
    (table, sources), destinations = resolve_lookup(updates), find_destinations(node)
    if destinations is None or updates.size < max(MIN_REWRITE_SIZE, _MIN_REPEATS * table.size):
        return node
    pairs, counts = np.unique(destinations * table.size + sources.ravel(), return_counts=True)
    if _MIN_REPEATS * len(pairs) <= updates.size:
        terms = build_take(table, pairs % table.size)
        terms = build_elementwise("mul", terms, constant(counts.astype(node.dtype)))
        return _build_add_at(terms, pairs // table.size, node.shape)
    if np.bincount(destinations).max() > 1:
        return node
    # Each element is one of the table or zero, so it is a lookup in the table with a zero appended.
    indices = np.full(node.size, table.size)
    indices[destinations] = sources.ravel()
    padded = _build_add_at(table, np.arange(table.size), (table.size + 1,))
    return build_take(padded, indices.reshape(node.shape))


def _build_add_at(updates: Node, indices: np.ndarray, shape: tuple[int, ...]) -> Node:
    return derive(
        get_host_op("add_at"), [updates, constant(indices)], get_aval(shape, updates.dtype)
    )


def _has_few_values(array: np.ndarray) -> bool:
    prefix = array.flat[:_PREFIX_SIZE]
    return len(prefix) >= MIN_REWRITE_SIZE and len(np.unique(prefix)) <= len(prefix) // _MIN_REPEATS


def _find_table(array: Node, shape: tuple[int, ...], indices: np.ndarray) -> Node | None:
    """Return a node of `shape` whose elements at `indices` are `array`, if there is one."""
    if array.shape != indices.shape:
        return None
    if array.kind == "take":
        source, own_indices = array.inputs
        if source.shape == shape and np.array_equal(own_indices.value, indices):
            return source
        index_table = _find_table(own_indices, shape, indices)
        return index_table and build_take(source, index_table.value)
    table = np.full(math.prod(shape), array.value.flat[0])
    table[indices] = array.value
    return constant(table.reshape(shape)) if are_identical(table[indices], array.value) else None


def _is_rearrangement(node: Node) -> bool:
    if node.kind not in _REARRANGEMENTS or max(node.size, node.inputs[0].size) > _MAX_INDICES:
        return False
    if node.kind != "gather":
        return True
    assert node.op
    operand, starts = node.inputs
    axes = list(node.op.params["dimension_numbers"].start_index_map)
    max_starts = np.subtract(operand.shape, node.op.params["slice_sizes"])[axes]
    # Out of bounds, a gather may return its `fill_value`.
    return starts.is_constant and bool(np.all((starts.value >= 0) & (starts.value <= max_starts)))
