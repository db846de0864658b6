"""Lookups `table[index]` and their transpose, the sums of values by segment."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from upix.caching import run_cache
from upix.graph.node import Node, Op, constant
from upix.graph.primitives.indexing import gather_rows
from upix.graph.recording.broadcasting import broadcast_node, map_elementwise, reshape_node
from upix.graph.recording.derivation import derive
from upix.graph.recording.tracer import apply
from upix.graph.rewriting.intervals import find_intervals


def match_lookup(node: Node) -> tuple[Node, Node] | None:
    """Return the vector `table` and `index` if `node` is `table[index]`, clamped to its bounds."""
    if not node.op or node.kind != "gather":
        return None
    table, starts = node.inputs
    is_clamped = node.op.checks_bounds or node.op.params["mode"].name != "FILL_OR_DROP"
    if len(table.shape) != 1 or starts.shape != (*node.shape, 1) or not is_clamped:
        return None
    is_expanded = starts.kind == "broadcast_in_dim" and starts.inputs[0].shape == node.shape
    return table, starts.inputs[0] if is_expanded else reshape_node(starts, node.shape)


def take_elements(table: Node, index: Node) -> Node:
    """Return `table[index]` for a vector `table`. `index` is clamped to its bounds."""
    if _is_identity(index, table.size):
        return reshape_node(table, index.shape)
    return apply(gather_rows, table, index)


def sum_segments(columns: Sequence[Node], index: Node, count: int) -> list[Node]:
    """Return for each column and each j < `count` the sum of its elements where `index` is j.

    The columns are of float64 and broadcast to the shape of `index`, which is clamped. For finite
    constants and segments that are intervals of constant points, the sums are differences of
    prefix sums.
    """
    columns = [reshape_node(broadcast_node(x, index.shape), (index.size,)) for x in columns]
    if _is_identity(index, count) or not columns:
        return columns
    # The constant columns are summed together, except for those that are zero.
    constants = list(dict.fromkeys(x for x in columns if x.is_constant and x.value.any()))
    sums = {
        x: reshape_node(_sum_rows(reshape_node(x, (x.size, 1)), index, count), (count,))
        for x in columns
        if not x.is_constant
    }
    if constants:
        matrix = _sum_rows(constant(np.stack([x.value for x in constants], 1)), index, count)
        sums |= zip(constants, apply(_split_columns, matrix), strict=True)
    return [sums.get(x) or constant(np.zeros(count)) for x in columns]


def sum_blocks(matrix: Node, index: Node, count: int) -> Node:
    """Return the sums of a symmetric constant `matrix` by segment of row and of column."""
    found = find_intervals(index)
    if not found or not _is_identity(found.labels, count):
        return _sum_rows(apply(jnp.transpose, _sum_rows(matrix, index, count)), index, count)
    return apply(_subtract_corners, _build_summed_area_table(matrix, found.ranks), found.bounds)


@run_cache(8)
def _build_summed_area_table(matrix: Node, ranks: Node) -> Node:
    size = int(ranks.value.max()) + 2
    table = np.zeros((size, size), np.longdouble)
    np.add.at(table, np.ix_(ranks.value + 1, ranks.value + 1), matrix.value)
    return constant(table.cumsum(0).cumsum(1).astype(float))


def _sum_rows(matrix: Node, index: Node, count: int) -> Node:
    if _is_identity(index, count):
        return matrix
    if matrix.is_constant and np.isfinite(matrix.value).all() and (found := find_intervals(index)):
        totals = _sum_rows(matrix, found.ranks, int(found.ranks.value.max()) + 1).value
        prefix_sums = np.cumsum(np.pad(totals, [(1, 0), (0, 0)]), 0, np.longdouble).astype(float)
        sums = apply(_subtract_prefixes, constant(prefix_sums), found.bounds)
        return _sum_rows(sums, found.labels, count)
    index = map_elementwise(_clamp_index, index, constant(np.array(count - 1, index.dtype)))
    aval = jax.core.ShapedArray((count, matrix.shape[1]), matrix.dtype)
    return derive(_get_sum_op(count), [matrix, reshape_node(index, (index.size,))], aval)


def _is_identity(index: Node, count: int) -> bool:
    return index.is_constant and np.array_equal(index.value.ravel(), np.arange(count))


@functools.cache
def _get_sum_op(count: int) -> Op:
    return Op("segment_sum", {"count": count}, functools.partial(_scatter_rows, count))


def _scatter_rows(count: int, matrix: Any, index: Any) -> Any:
    zeros = np.zeros((count, matrix.shape[1]), matrix.dtype)
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return lax.scatter_add(zeros, index[:, None], matrix, numbers, mode="promise_in_bounds")


def _subtract_prefixes(prefix_sums: Any, bounds: Any) -> Any:
    rows = gather_rows(prefix_sums, _add_ends(bounds, len(prefix_sums) - 1))
    return lax.sub(lax.slice_in_dim(rows, 1, None), lax.slice_in_dim(rows, 0, len(rows) - 1))


def _subtract_corners(table: Any, bounds: Any) -> Any:
    ends = _add_ends(bounds, len(table) - 1)
    corners = gather_rows(table.ravel(), ends[:, None] * len(table) + ends)
    return jnp.diff(jnp.diff(corners, axis=0), axis=1)


def _add_ends(bounds: Any, last: int) -> Any:
    return lax.pad(lax.pad(bounds, np.int32(0), [(1, 0, 0)]), np.int32(last), [(0, 1, 0)])


def _split_columns(matrix: Any) -> list[Any]:
    return [lax.index_in_dim(matrix, column, 1, False) for column in range(matrix.shape[1])]


def _clamp_index(index: Any, maximum: Any) -> Any:
    return jnp.clip(index, 0, maximum)
