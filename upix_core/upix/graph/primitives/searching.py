"""`jnp.searchsorted` as one operation, with the result of bisection also for unsorted edges."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.graph.node import Node, Op, constant, operation

#: Up to this many edges, counting those that precede a value is faster than bisection.
MAX_COUNTED_EDGES = 32


@functools.cache
def get_search_op(side: str, is_sorted: bool) -> Op:
    """Return the operation from a vector of edges and values of one dtype to int32 indices."""
    return Op(
        "searchsorted",
        {"side": side, "is_sorted": is_sorted},
        functools.partial(_search_edges, side, is_sorted),
    )


def is_known_sorted(edges: Node) -> bool:
    """Return whether the vector `edges` is sorted, with NaN last, whatever the variables are."""
    if edges.is_constant:
        return np.array_equal(edges.value, np.sort(edges.value), equal_nan=True)
    if edges.kind == "slice":
        return is_known_sorted(edges.inputs[0])
    is_first_result = edges.op and edges.kind == "pick" and not edges.op.params["index"]
    return edges.size < 2 or bool(is_first_result and edges.inputs[0].kind == "sort")


def clip_to_bisection_order(edges: Any, tested: Any, xp: Any) -> Any:
    """Return each of `edges` clipped by the edges that bisection tests before it. NaN sorts last.

    The result is sorted along axis 0, sorted edges are unchanged, and searching the result gives
    what bisection of `edges` does. `tested` is from `list_tested_edges`, with any batch axis.
    """
    clipped, indices = edges, np.arange(len(edges)).reshape(-1, *[1] * (edges.ndim - 1))
    for step in reversed(range(len(tested))):
        bound = xp.take_along_axis(edges, tested[step], 0)
        is_lower = tested[step] < indices
        clipped = xp.where(is_lower, xp.maximum(clipped, bound), xp.fmin(clipped, bound))
    return clipped


_CLIP_EDGES = Op("clip_edges", {}, functools.partial(clip_to_bisection_order, xp=jnp))


def clip_edges(edges: Node) -> Node:
    """`clip_to_bisection_order` as one operation, so that a graph is alike for any length."""
    return operation(_CLIP_EDGES, [edges, constant(list_tested_edges(edges.size))], edges.aval)


def count_edges(side: str, edges: Any, values: Any, xp: Any) -> Any:
    """Return how many of the sorted `edges`, along axis 0, precede each of `values`."""
    precedes = xp.less if side == "left" else xp.less_equal
    counts = xp.zeros(values.shape, np.int32)
    for edge in edges:
        counts = counts + precedes(edge, values)
    nan_index = len(edges) if side == "right" else (~xp.isnan(edges)).sum(0, dtype=np.int32)
    return xp.where(xp.isnan(values), nan_index, counts)


def _search_edges(side: str, is_sorted: bool, edges: Any, values: Any) -> Any:
    if len(edges) > MAX_COUNTED_EDGES:
        return jnp.searchsorted(edges, values, side)
    edges = jnp.asarray(edges)
    if not is_sorted:
        edges = clip_to_bisection_order(edges, list_tested_edges(len(edges)), jnp)
    return count_edges(side, edges, values, jnp)


@functools.lru_cache(maxsize=256)
def list_tested_edges(count: int) -> np.ndarray:
    """Return [step, edge]: the edge that bisection tests on the way to each of `count` edges."""
    indices = np.arange(count)
    start, stop = np.zeros(count, int), np.full(count, count)
    steps: list[np.ndarray] = []
    while ((middle := (np.maximum(start - 1, 0) + stop) // 2) != indices).any():
        steps.append(middle)
        start = np.where(indices > middle, middle + 1, start)
        stop = np.where(indices < middle, middle, stop)
    return np.array(steps, np.int32).reshape(len(steps), count)
