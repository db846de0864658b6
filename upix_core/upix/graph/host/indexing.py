"""Rules for the primitives that take their indices from arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.graph.host.registry import Rule, register
from upix.graph.host.shapes import broadcast_batch, make_iota
from upix.graph.node import Node
from upix.graph.primitives.searching import clip_to_bisection_order, count_edges, list_tested_edges

# One call of NumPy costs as much as this many comparisons.
_COMPARISONS_PER_CALL = 2000


def _take_elements(x: np.ndarray, indices: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Index each batch element of `x` with one array in `indices` for each of its axes."""
    # An axis with stride 0 was only broadcast, and is not copied.
    x = x[tuple(slice(None if stride else 1) for stride in x.strides[:-1])]
    flat = np.zeros((1,) * (len(shape) + 1), np.intp)
    for index, size in zip(indices, x.shape[:-1], strict=True):
        flat = flat if size == 1 else flat * size + index
    if flat.shape[:-1] != shape:
        flat = np.broadcast_to(flat, (*shape, flat.shape[-1]))
    table = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if flat.shape[-1] == 1:
        return table[flat[..., 0]]
    return table.ravel().take(flat * table.shape[1] + np.arange(table.shape[1]))


def _take_from_vector(x: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`x[starts]` for each batch element, the commonest gather."""
    count, indices = x.shape[-1], _clip_index(starts[..., 0, :], len(x) - 1)
    if indices.shape[-1] == 1:
        return x[indices[..., 0]]
    return x.ravel().take(indices * count + np.arange(count), mode="clip")


def _clip_index(index: np.ndarray, maximum: int) -> np.ndarray:
    # NumPy would add uint64 and int64 indices in floating point.
    # On short integer arrays, `np.clip` takes several times as long.
    return np.minimum(np.maximum(index, 0), np.intp(maximum)).astype(np.intp, copy=False)


def _is_static_lookup(node: Node) -> bool:
    """Whether a gather accesses vector elements at constant indices within bounds."""
    vector, indices = node.inputs
    return (
        len(vector.shape) == 1
        and indices.is_constant
        and indices.shape == (*node.shape, 1)
        and bool(np.all((indices.value >= 0) & (indices.value < vector.size)))
    )


def _is_row_lookup(node: Node, numbers: Any) -> bool:
    """Whether a gather is `table[indices]`."""
    table, starts = node.inputs
    return (
        tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (0,)
        and node.shape == starts.shape[:-1] + table.shape[1:]
        and tuple(numbers.offset_dims) == tuple(range(len(starts.shape) - 1, len(node.shape)))
        and not numbers.operand_batching_dims
        and starts.dtype.kind == "i"
    )


@register("take")
def _build_take(node: Node) -> Rule:
    """`x.ravel()[indices]` for constant indices. Only the optimization passes emit it."""
    size, indices = node.inputs[0].size, node.inputs[1].value
    return lambda x, _: x.reshape(size, x.shape[-1]).take(indices, axis=0)


@register("dynamic_slice")
def _build_dynamic_slice(node: Node, slice_sizes: Sequence[int]) -> Rule:
    offsets = [make_iota(size, axis, len(slice_sizes)) for axis, size in enumerate(slice_sizes)]

    def take_window(x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        indices = [
            _clip_index(start, x.shape[axis] - size) + offsets[axis]
            for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True))
        ]
        return _take_elements(x, indices, node.shape)

    return take_window


def find_destinations(node: Node) -> np.ndarray | None:
    """Return the flat index of each update of a scatter, if all are constant and within bounds."""
    assert node.op
    (_, starts, updates), numbers = node.inputs, node.op.params["dimension_numbers"]
    if not (starts.is_constant and updates.size and node.shape):
        return None
    dropped_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_axes = [x for x in range(len(node.shape)) if x not in dropped_axes]
    indices, offsets = [0] * len(node.shape), np.indices(updates.shape, sparse=True)
    for axis, update_axis in zip(window_axes, numbers.update_window_dims, strict=True):
        indices[axis] = offsets[update_axis]
    scatter_axes = [x for x in range(len(updates.shape)) if x not in numbers.update_window_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    for axis, starts_axis in pairs:
        indices[axis] = offsets[scatter_axes[starts_axis]]
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        start = np.expand_dims(starts.value[..., column], tuple(numbers.update_window_dims))
        indices[axis] = indices[axis] + start.astype(np.intp)
    if not all(np.all((x >= 0) & (x < n)) for x, n in zip(indices, node.shape, strict=True)):
        return None
    return np.broadcast_to(np.ravel_multi_index(indices, node.shape), updates.shape).ravel()


def _is_static_scatter(node: Node) -> bool:
    """XLA does not define which of several updates of one element is assigned."""
    if node.dtype != np.float64 or (indices := find_destinations(node)) is None:
        return False
    return node.kind == "scatter-add" or len(np.unique(indices)) == len(indices)


@register("scatter", condition=_is_static_scatter)
def _build_scatter(node: Node, **_: Any) -> Rule:
    indices, size = find_destinations(node), node.size

    def scatter(x: np.ndarray, _: np.ndarray, updates: np.ndarray) -> np.ndarray:
        result = broadcast_batch(x, max(x.shape[-1], updates.shape[-1])).copy()
        result.reshape(size, -1)[indices] = updates.reshape(-1, updates.shape[-1])
        return result

    return scatter


@register("scatter-add", condition=_is_static_scatter)
def _build_scatter_add(node: Node, **_: Any) -> Rule:
    indices, shape = find_destinations(node), node.shape
    assert indices is not None
    return lambda x, _, updates: x + _add_at(updates, indices, shape)


@register("add_at")
def _build_add_at(node: Node) -> Rule:
    """Zeros, plus updates at constant flat indices. Only the optimization passes emit it."""
    indices, shape = node.inputs[1].value, node.shape
    return lambda updates, _: _add_at(updates, indices, shape)


def _add_at(updates: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    count = updates.shape[-1]
    bins = indices if count == 1 else (indices[:, None] * count + np.arange(count)).ravel()
    return np.bincount(bins, updates.ravel(), math.prod(shape) * count).reshape(*shape, count)


@register("gather")
def _build_gather(
    node: Node, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Rule:
    if _is_static_lookup(node):
        static_indices = node.inputs[1].value[..., 0].astype(np.intp)
        return lambda x, _: x.take(static_indices, axis=0)
    numbers, rank = dimension_numbers, len(node.shape)
    is_filled = mode.name == "FILL_OR_DROP"
    if _is_row_lookup(node, numbers) and node.inputs[0].is_constant and not is_filled:
        table, axis = node.inputs[0].value, len(node.inputs[1].shape) - 1
        order = [*range(axis), *range(axis + 1, rank + 1), axis]
        return lambda _, starts: table.take(starts[..., 0, :], 0, mode="clip").transpose(order)
    if _is_row_lookup(node, numbers) and len(node.inputs[0].shape) == 1 and not is_filled:
        return _take_from_vector
    batch_axes = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    dropped_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced_axes = [axis for axis in range(len(slice_sizes)) if axis not in dropped_axes]
    output_axes = dict(zip(sliced_axes, numbers.offset_dims, strict=True))
    paired_axes = [batch_axes[axis] for axis in numbers.start_indices_batching_dims]
    output_axes |= zip(numbers.operand_batching_dims, paired_axes, strict=True)
    offsets: list[Any] = [0] * len(slice_sizes)
    for axis, output_axis in output_axes.items():
        offsets[axis] = make_iota(node.shape[output_axis], output_axis, rank)
    expansion = tuple(None if axis in numbers.offset_dims else slice(None) for axis in range(rank))

    def gather(x: np.ndarray, starts: np.ndarray) -> np.ndarray:
        indices = list(offsets)
        is_in_bounds: Any = True
        for column, axis in enumerate(numbers.start_index_map):
            start = starts[..., column, :][expansion]
            clipped = _clip_index(start, x.shape[axis] - slice_sizes[axis])
            indices[axis], is_in_bounds = indices[axis] + clipped, is_in_bounds & (start == clipped)
        result = _take_elements(x, indices, node.shape)
        if is_filled and not np.all(is_in_bounds):
            return np.where(is_in_bounds, result, np.asarray(fill_value).astype(node.dtype))
        return result

    return gather


def _clip_edges(edges: np.ndarray, tested: np.ndarray) -> np.ndarray:
    is_sorted = (edges[1:] >= edges[:-1]).all()
    return edges if is_sorted else clip_to_bisection_order(edges, tested, np)


register("clip_edges")(lambda _: _clip_edges)


@register("searchsorted")
def _build_search(node: Node, side: Any, is_sorted: bool) -> Rule:
    # Counting makes a comparison for each edge, and bisection about as much work as eight.
    is_counted = (node.inputs[0].size - 8) * node.size < _COMPARISONS_PER_CALL

    def search(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
        edges = edges if is_sorted else _clip_edges(edges, list_tested_edges(len(edges))[..., None])
        if edges.shape[-1] == 1:
            return np.searchsorted(edges[:, 0], values, side).astype(np.int32)
        if is_counted:
            return count_edges(side, edges, values, np)
        rows = zip(
            edges.T, np.moveaxis(broadcast_batch(values, edges.shape[-1]), -1, 0), strict=True
        )
        return np.stack([np.searchsorted(*row, side) for row in rows], -1).astype(np.int32)

    return search


@register("segment_sum")
def _build_segment_sum(node: Node, count: int) -> Rule:
    def sum_segments(matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
        size = max(matrix.shape[-1], indices.shape[-1])
        bins = (indices.astype(np.intp) * size + np.arange(size)).ravel()
        columns = broadcast_batch(matrix, size).swapaxes(0, 1)
        sums = [np.bincount(bins, x.ravel(), count * size).reshape(count, size) for x in columns]
        return np.stack(sums, 1)

    return sum_segments


def _has_one_real_key(node: Node) -> bool:
    assert node.op
    key = node.inputs[0].dtype
    return node.op.params["num_keys"] == 1 and key.kind in "iuf" and key.itemsize >= 4


@register("sort", condition=_has_one_real_key)
def _build_sort(node: Node, dimension: int, **_: Any) -> Rule:
    """As in XLA, NaN sorts last, and -0.0 equals 0.0."""
    if len(node.inputs) == 1:
        # Only signed zeros show stability, and without it NumPy sorts with SIMD instructions.
        is_stable = node.inputs[0].dtype.kind == "f"
        return lambda x: [np.sort(x, dimension, stable=is_stable)]

    def sort_by_key(*operands: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(operands[0], dimension, stable=True)
        return [np.take_along_axis(x, order, dimension) for x in operands]

    return sort_by_key
