"""Loop rerolling: vectorizing the isomorphic expressions that a Python loop records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix.graph.host import ELEMENTWISE
from upix.graph.node import Node, Op, constant, variable
from upix.graph.recording.broadcasting import reshape_node
from upix.graph.recording.derivation import derive
from upix.graph.recording.tracer import apply, record

#: Fewer isomorphic expressions than this are cheaper to leave unrolled.
MIN_ROLLED = 4


type _Memo = dict[tuple[Node, ...], Node]


def roll(nodes: Sequence[Node]) -> Node:
    """Stack `nodes` of one type on a new leading axis, vectorizing isomorphic operations."""
    return _roll(nodes, frozenset(), 0, {})


def _roll(nodes: Sequence[Node], in_progress: frozenset[Node], depth: int, memo: _Memo) -> Node:
    """`in_progress` holds the nodes that the enclosing calls are rolling.

    Reaching one of them again indicates a recurrence, which cannot be vectorized. Without `memo`,
    a shared subexpression would be rolled once for each path to it, which is exponentially many.
    """
    if all(node.is_constant for node in nodes):
        return constant(np.stack([node.value for node in nodes]))
    if len(nodes) < MIN_ROLLED or depth > 60 or not in_progress.isdisjoint(nodes):
        return apply(_stack_arrays, *nodes)
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        groups[_get_isomorphism_key(node)].append(index)
    for key in [key for key, group in groups.items() if key and len(group) < MIN_ROLLED]:
        groups[None] += groups.pop(key)

    in_progress = in_progress.union(node for node in nodes if node.op)
    parts = [
        _roll_group([nodes[index] for index in group], key, in_progress, depth + 1, memo)
        for key, group in groups.items()
    ]
    if len(parts) == 1:
        return parts[0] if None not in groups else apply(_stack_arrays, *nodes)
    order = np.argsort([index for group in groups.values() for index in group])
    return take_rows(record(jnp.concatenate, parts), order)


def rolled_sum(terms: Sequence[Node]) -> Node:
    """Return the sum of all elements of all `terms`."""
    groups: defaultdict[Hashable, list[Node]] = defaultdict(list)
    constant_sum = 0.0
    for term in terms:
        if term.is_constant:
            constant_sum += float(term.value.sum())
        else:
            groups[term.shape, term.dtype].append(term)
    total = constant(constant_sum)
    for group in groups.values():
        for part in [roll(group)] if len(group) >= MIN_ROLLED else group:
            total = apply(_add_sum, total, part)
    return total


def take_rows(node: Node, rows: np.ndarray) -> Node:
    """Return `node[rows]`, as a slice if `rows` are consecutive."""
    first, count = int(rows[0]), len(rows)
    if np.array_equal(rows, first + np.arange(count)):
        if count == node.shape[0]:
            return node
        # Traced on a placeholder, so that arrays of every length share one trace.
        placeholder = variable(("rows",), (first + count + 1, *node.shape[1:]), node.dtype)
        sliced = apply(_slice_rows, placeholder, static=(first, first + count))
        return derive(sliced.op, [node], sliced.aval)
    return apply(_gather_rows, node, constant(rows))


def take_row(node: Node, row: int) -> Node:
    """Return `node[row]`, in a form that `roll` can undo."""
    return apply(_squeeze_row, take_rows(node, np.array([row])))


def _stack_arrays(*arrays: Any) -> Any:
    return jnp.stack(arrays)


def _add_sum(total: Any, part: Any) -> Any:
    return total + jnp.sum(part)


def _slice_rows(start: int, stop: int, array: Any) -> Any:
    return jax.lax.slice_in_dim(array, start, stop)


def _gather_rows(array: Any, rows: Any) -> Any:
    return array.at[rows].get(mode="promise_in_bounds")


def _squeeze_row(array: Any) -> Any:
    return jax.lax.squeeze(array, (0,))


def _match_row(node: Node) -> tuple[Node, int] | None:
    """Return `array` and `index` if `node` is `array[index]`."""
    if node.op and node.kind == "squeeze" and tuple(node.op.params["dimensions"]) == (0,):
        sliced = node.inputs[0]
        if sliced.op and sliced.kind == "slice" and sliced.inputs[0].shape[1:] == node.shape:
            return sliced.inputs[0], sliced.op.params["start_indices"][0]
    return None


def _match_window_start(node: Node) -> int | None:
    """Return the start index if `node` is a short slice of a long input, such as a position."""
    if not node.op or node.kind != "slice" or len(node.shape) != 1:
        return None
    if tuple(node.op.params["strides"] or (1,)) != (1,):
        return None
    is_short = not node.inputs[0].op and node.inputs[0].size >= 32 * node.size > 0
    return node.op.params["start_indices"][0] if is_short else None


def _get_isomorphism_key(node: Node) -> Hashable:
    if node.is_constant:
        return "constants"
    if row := _match_row(node):
        return row[0]
    if _match_window_start(node) is not None:
        return "windows", node.inputs[0]
    source = node.inputs[0] if node.kind == "pick" else node
    if not node.op or len(source.inputs) > 16:
        return None
    return node.op, source.op, *((x.shape, x.dtype) for x in source.inputs)


def _roll_group(
    nodes: list[Node], key: Hashable, in_progress: frozenset[Node], depth: int, memo: _Memo
) -> Node:
    if key is None:
        return apply(_stack_arrays, *nodes)
    if key == "constants":
        return roll(nodes)
    if isinstance(key, Node):
        return take_rows(key, np.array([row[1] for row in map(_match_row, nodes) if row]))
    if _match_window_start(nodes[0]) is not None:
        starts = np.array(list(map(_match_window_start, nodes)))
        indices = np.add.outer(starts, np.arange(nodes[0].size)).ravel()
        return reshape_node(take_rows(nodes[0].inputs[0], indices), (len(nodes), nodes[0].size))
    pick_op = nodes[0].op if nodes[0].kind == "pick" else None
    sources = [node.inputs[0] for node in nodes] if pick_op else nodes
    columns = list(zip(*(node.inputs for node in sources), strict=True))
    axes = tuple(None if len(set(column)) == 1 else 0 for column in columns)
    inputs = []
    for column, axis in zip(columns, axes, strict=True):
        if column not in memo:
            memo[column] = column[0] if axis is None else _roll(column, in_progress, depth, memo)
        inputs.append(memo[column])
    first = nodes[0]
    # Scalars broadcast in arithmetic, so it needs no `vmap`.
    expected_shapes = [() if axis is None else first.shape for axis in axes]
    is_aligned = 0 in axes and expected_shapes == [source.shape for source in first.inputs]
    if first.op and first.kind in ELEMENTWISE - {"select_n", "clamp"} and is_aligned:
        return derive(first.op, inputs, first.aval.update(shape=(len(nodes), *first.shape)))
    mapped = apply(vmap_op, *inputs, static=(sources[0].op, axes, len(nodes)))
    return pick_op.bind(mapped) if pick_op else mapped


def vmap_op(op: Op, axes: tuple[int | None, ...], count: int, *arguments: Any) -> Any:
    """Apply `op` to `count` sets of JAX `arguments`, which are stacked where `axes` has 0."""
    return jax.vmap(op.bind, axes, axis_size=count)(*arguments)
