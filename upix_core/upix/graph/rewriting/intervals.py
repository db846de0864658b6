"""Recognizing an index that is constant on the intervals into which edges divide constant points.

Its k intervals can then be found in O(k log k), however many points there are.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from upix.caching import run_cache
from upix.graph.host import ELEMENTWISE
from upix.graph.node import Node, constant
from upix.graph.primitives.indexing import gather_rows
from upix.graph.primitives.searching import clip_edges, get_search_op
from upix.graph.recording.broadcasting import (
    derive_elementwise,
    find_scalar,
    map_elementwise,
    reshape_node,
)
from upix.graph.recording.derivation import derive
from upix.graph.recording.tracer import apply

_BUCKETS_PER_POINT, _MAX_BUCKET_SIZE, _MAX_BUCKET_COUNT = 4, 8, 2**20


class Intervals(NamedTuple):
    """Element i of the index is `labels[j]`, where j counts the `bounds` at or below `ranks[i]`."""

    #: For each element, the rank of its point among the distinct points; a constant vector.
    ranks: Node
    #: In ascending order.
    bounds: Node
    labels: Node


def find_intervals(index: Node) -> Intervals | None:
    """Describe `index` if it is a function of how many edges precede each of constant points."""
    if index.kind in ELEMENTWISE:
        scalars = [find_scalar(x) if x.is_constant else None for x in index.inputs]
        found = {x: find_intervals(x) for x, s in zip(index.inputs, scalars, strict=True) if not s}
        parts = {x: part for x, part in found.items() if part}
        if len(parts) < len(found) or len(shared := {x[:2] for x in parts.values()}) != 1:
            return None
        labels = [s or parts[x].labels for x, s in zip(index.inputs, scalars, strict=True)]
        return Intervals(*shared.pop(), derive_elementwise(index, labels))
    if not (match := _match_search(index) or _match_count(index)):
        return None
    edges, points, side = match
    if points.dtype.kind not in "iuf" or not np.isfinite(points.value).all():
        return None
    distinct, ranks = _rank_points(points)
    bounds = apply(_sort_vector, _locate_edges(edges, distinct, side))
    return Intervals(ranks, bounds, constant(np.arange(edges.size + 1, dtype=index.dtype)))


def _match_search(index: Node) -> tuple[Node, Node, str] | None:
    """Return edges in any order, points and side if `index` is a `searchsorted` of constants."""
    if not index.op or index.kind != "searchsorted" or not index.inputs[1].is_constant:
        return None
    edges, points = index.inputs
    if not index.op.params["is_sorted"]:
        edges = clip_edges(edges)
    elif edges.kind == "pick" and edges.inputs[0].kind == "sort":
        # Integers are faster to sort, so that is left until the edges are located.
        edges = edges.inputs[0].inputs[0]
    return edges, points, index.op.params["side"]


def _match_count(index: Node) -> tuple[Node, Node, str] | None:
    """As `_match_search`, for `(points[:, None] > edges).sum(1)` and its mirror images."""
    if not index.op or index.kind != "reduce_sum" or len(index.shape) != 1:
        return None
    test, axes = index.inputs[0], index.op.params["axes"]
    while test.kind == "convert_element_type":
        test = test.inputs[0]
    if test.kind not in ("lt", "le", "gt", "ge") or len(test.shape) != 2:
        return None
    edges, points = test.inputs if test.kind in ("lt", "le") else test.inputs[::-1]
    if not points.is_constant or {len(edges.shape), len(points.shape)} != {2}:
        return None
    if points.shape[axes[0]] != 1 or edges.shape[1 - axes[0]] != 1:
        return None
    return reshape_node(edges, (edges.size,)), points, "left" if test.kind[1] == "t" else "right"


def _locate_edges(edges: Node, points: Node, side: str) -> Node:
    """Return the number of the ascending `points` that each edge does not precede."""
    buckets = _build_buckets(points) if edges.dtype == np.float64 else None
    if not buckets:
        op = get_search_op("right" if side == "left" else "left", True)
        return derive(op, [points, edges], jax.core.ShapedArray(edges.shape, np.int32))
    scale, starts, padded = buckets
    bucket = map_elementwise(_find_bucket, edges, points.value[0], scale, starts.size - 1)
    bounds = start = apply(gather_rows, starts, bucket)
    for offset in range(padded.size - points.size):
        candidate = apply(gather_rows, constant(padded.value[offset:][: points.size + 1]), start)
        bounds = map_elementwise(
            _count_if_at_most if side == "left" else _count_if_below, bounds, candidate, edges
        )
    return bounds


@run_cache(64)
def _rank_points(points: Node) -> tuple[Node, Node]:
    distinct, ranks = np.unique(points.value.ravel(), return_inverse=True)
    return constant(distinct), constant(ranks)


@run_cache(64)
def _build_buckets(points: Node) -> tuple[float, Node, Node] | None:
    """Return a uniform grid's buckets per unit, each bucket's first point, and the padded points.

    Returns None if a bucket would hold more than `_MAX_BUCKET_SIZE` points.
    """
    count = _BUCKETS_PER_POINT * points.size
    if points.size < 2 or count > _MAX_BUCKET_COUNT:
        return None
    scale = count / np.ptp(points.value)
    buckets = map_elementwise(_find_bucket, points, points.value[0], scale, count + 1).value
    if not 0 < scale < np.inf or (size := np.bincount(buckets).max()) > _MAX_BUCKET_SIZE:
        return None
    starts = np.searchsorted(buckets, np.arange(count + 2)).astype(np.int32)
    return scale, constant(starts), constant(np.append(points.value, np.full(size, np.nan)))


def _find_bucket(value: Any, origin: Any, scale: Any, last: Any) -> Any:
    """NaN goes to the `last` bucket, which is past all points."""
    position = (value - origin) * scale
    return jnp.where(position < last, jnp.maximum(position, 0), last).astype(np.int32)


def _count_if_at_most(count: Any, point: Any, edge: Any) -> Any:
    return count + (point <= edge)


def _count_if_below(count: Any, point: Any, edge: Any) -> Any:
    return count + (point < edge)


def _sort_vector(vector: Any) -> Any:
    return jax.lax.sort(vector, is_stable=False)
