"""One program for several whose graphs differ only in constants and in the lengths of their axes.

The SLPs at different values of a count are such *members*. Their graphs are traversed together.
Each array takes its shape in the largest member, and a smaller member's array is its leading block.
The other elements are arbitrary, so an operation that combines elements first masks them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.graph.host import ELEMENTWISE, evaluate_operation
from upix.graph.node import Node, Op, ancestors, constant, rewrite, variable
from upix.graph.primitives.indexing import gather_rows
from upix.graph.primitives.keys import compute_parameter_key
from upix.graph.primitives.movements import ALL_MOVEMENTS, LOOKUPS
from upix.graph.primitives.searching import clip_edges, get_search_op
from upix.graph.recording.broadcasting import broadcast_node, map_elementwise, reshape_node
from upix.graph.recording.derivation import derive, inline_bodies, rebuild
from upix.graph.recording.tracer import apply, as_node
from upix.graph.runtime.program import Program

#: The corresponding node of each member, with that of the largest last.
type Nodes = tuple[Node, ...]

MEMBER_INDEX = variable(("member",), (), np.int32)
# The parameters in which corresponding operations may differ.
_SIZE_PARAMETERS = {"shape", "slice_sizes", "count"}
# The leading block of the result depends only on those of the operands.
_BLOCKWISE = {*ELEMENTWISE, "pick", "broadcast_in_dim", "transpose", "squeeze", "stack", "unstack"}
# These move elements by rules that depend on the lengths of the axes.
_REARRANGEMENTS = ALL_MOVEMENTS - _BLOCKWISE - LOOKUPS - {"split"}
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_IDENTITIES = {
    "reduce_sum": 0, "reduce_or": 0, "reduce_prod": 1, "reduce_and": 1,
    "reduce_max": -np.inf, "argmax": -np.inf, "reduce_min": np.inf, "argmin": np.inf,
}  # fmt: skip


class _NoRule(Exception):
    """The members differ in an operation that cannot be padded."""


def compute_topology(program: Program) -> int:
    """Return a number that is equal, in one process, for programs that may be padded together."""
    keys: dict[Node, int] = {}
    for node in ancestors(outputs := _normalize(program)):
        keys[node] = hash((node.kind, len(node.shape), *(keys[x] for x in node.inputs)))
    return hash(tuple(keys[node] for node in outputs))


def pad_programs(members: Sequence[Program]) -> Program | None:
    """Return a program that computes any of `members`, or None if some operation has no rule.

    Its inputs are those of the last member, which must be the largest, and the member's index.
    """
    roots, padded = list(zip(*map(_normalize, members), strict=True)), dict[Nodes, Node]()
    stack = list(roots)
    try:
        while stack:
            nodes = stack[-1]
            if len({(node.kind, len(node.shape), len(node.inputs)) for node in nodes}) > 1:
                raise _NoRule
            operands = list(zip(*(node.inputs for node in nodes), strict=True))
            if missing := [x for x in operands if x not in padded]:
                stack += missing
            elif stack.pop() not in padded:
                padded[nodes] = _pad_node(nodes, operands, [padded[x] for x in operands])
    except _NoRule:
        return None
    return Program([*members[-1].inputs, MEMBER_INDEX], [padded[nodes] for nodes in roots])


def _normalize(program: Program) -> list[Node]:
    """Make each search one of sorted edges, since bisection of others depends on their number."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        assert node.op
        if node.kind == "searchsorted" and not node.op.params["is_sorted"]:
            edges = clip_edges(inputs[0])
            return derive(
                get_search_op(node.op.params["side"], True), [edges, inputs[1]], node.aval
            )
        return rebuild(node, inputs)

    return rewrite(inline_bodies(program.outputs), rule, {})


def _pad_node(nodes: Nodes, operands: list[Nodes], inputs: list[Node]) -> Node:
    largest = nodes[-1]
    if (_get_shapes(nodes) > largest.shape).any():
        raise _NoRule
    if largest.is_constant:
        return _select_constant([node.value for node in nodes])
    if not largest.op:
        return largest
    if len({node.op for node in nodes}) == 1 and not any(map(_find_padded_axes, operands)):
        return derive(largest.op, inputs, largest.aval)
    if any(_broadcasts_padded_axis(nodes, operand) for operand in operands):
        raise _NoRule
    if largest.kind in _REARRANGEMENTS:
        return _rearrange(nodes, inputs)
    if len({_compute_parameters_key(node.op) for node in nodes if node.op}) > 1:
        raise _NoRule
    result = derive(largest.op, _mask_operands(nodes, operands, inputs), largest.aval)
    if largest.kind == "searchsorted":
        lengths = _get_shapes(operands[0])[:, 0].astype(np.int32)
        return map_elementwise(jnp.minimum, result, _select_constant(lengths))
    return result


def _compute_parameters_key(op: Op) -> Hashable:
    names = sorted(op.params.keys() - _SIZE_PARAMETERS)
    return compute_parameter_key([op.params[name] for name in names], as_node)


def _broadcasts_padded_axis(nodes: Nodes, operand: Nodes) -> bool:
    """Return whether a member broadcasts an axis of `operand` that is longer in the largest."""
    assert nodes[-1].op
    if nodes[-1].kind not in (*ELEMENTWISE, "broadcast_in_dim"):
        return False
    shapes = _get_shapes(operand)
    axes = nodes[-1].op.params.get("broadcast_dimensions", range(shapes.shape[1]))
    return bool(((shapes < _get_shapes(nodes)[:, list(axes)]) & (shapes[-1] > 1)).any())


def _mask_operands(nodes: Nodes, operands: list[Nodes], inputs: list[Node]) -> list[Node]:
    """Return `inputs` such that their padding does not reach the result's leading block."""
    assert nodes[-1].op
    kind, params = nodes[-1].kind, nodes[-1].op.params

    def mask(index: int, fill: Any, axes: Sequence[int] | None = None) -> Node:
        return _mask(inputs[index], operands[index], fill, axes)

    if kind in _BLOCKWISE or (kind in _SCANS and not params["reverse"]):
        return inputs
    if kind in _IDENTITIES:
        return [mask(0, _IDENTITIES[kind], params["axes"])]
    if kind == "dot_general":
        return [mask(i, 0, axes) for i, axes in enumerate(params["dimension_numbers"][0])]
    if kind == "sort" and (params["is_stable"] or len(inputs) == 1):
        keys = [mask(i, np.nan, [params["dimension"]]) for i in range(params["num_keys"])]
        return [*keys, *inputs[len(keys) :]]
    if kind == "searchsorted":
        return [mask(0, np.nan), inputs[1]]
    if kind == "clip_edges":
        # A step in which each edge tests itself changes nothing.
        return [mask(0, np.inf), mask(1, np.indices(inputs[1].shape)[1])]
    if kind == "segment_sum":
        return [mask(0, 0, [0]), _mask(inputs[1], operands[1], 0)]
    if kind == "scatter-add" and params["mode"].name != "CLIP":
        return [inputs[0], mask(1, 0), mask(2, 0)]
    if kind in ("cholesky", "triangular_solve"):
        identity = np.eye(inputs[0].shape[-1])
        return [mask(0, identity), *(mask(i, 0) for i in range(1, len(inputs)))]
    if kind == "gather":
        return [inputs[0], _limit_starts(nodes, inputs[1])]
    raise _NoRule


def _mask(array: Node, nodes: Nodes, fill: Any, axes: Sequence[int] | None = None) -> Node:
    """Return `array` with `fill` in its padding along `axes`. NaN stands for what sorts last."""
    if array.dtype.kind in "iub" and not np.isfinite(fill).all():
        limits: Any = np.iinfo(array.dtype) if array.dtype != bool else None
        fill = (limits.min if fill < 0 else limits.max) if limits else not fill < 0
    for axis in _find_padded_axes(nodes):
        if axes is None or axis in axes:
            indexes = np.arange(array.shape[axis], dtype=np.int32)
            indexes = indexes.reshape(-1, *[1] * (len(array.shape) - axis - 1))
            length = _select_constant(_get_shapes(nodes)[:, axis].astype(np.int32))
            is_valid = map_elementwise(jnp.less, constant(indexes), length)
            is_valid = broadcast_node(is_valid, array.shape)
            other = constant(np.asarray(fill, array.dtype))
            array = map_elementwise(jnp.where, is_valid, array, other)
    return array


def _limit_starts(gathers: Nodes, starts: Node) -> Node:
    """Return indexes that are clamped, or out of bounds, as they are in each member's table."""
    params: Any = [node.op and node.op.params for node in gathers]
    axes = list(params[-1]["dimension_numbers"].start_index_map)
    sizes = np.array([own["slice_sizes"] for own in params], int)[:, axes]
    if (sizes != sizes[-1]).any():
        raise _NoRule
    limits = _get_shapes(tuple(node.inputs[0] for node in gathers))[:, axes] - sizes
    if (limits == limits[-1]).all():
        return starts
    limit = _select_constant(limits.astype(starts.dtype))
    if params[-1]["mode"].name == "FILL_OR_DROP":
        beyond = constant((limits[-1] + 1).astype(starts.dtype))
        return map_elementwise(_replace_above, starts, limit, beyond)
    return map_elementwise(jnp.minimum, starts, limit)


def _rearrange(nodes: Nodes, inputs: list[Node]) -> Node:
    """Find the origin of each element, by running each member's operation on labels."""
    largest = nodes[-1]
    assert largest.op
    if largest.kind == "pad" and largest.dtype.itemsize < 4:
        raise _NoRule
    ends = np.cumsum([x.size for x in inputs])
    labels = [
        np.arange(end - x.size, end).reshape(x.shape) for x, end in zip(inputs, ends, strict=True)
    ]
    origins = []
    for node in nodes:
        blocks = (
            _get_block(x, source.shape) for x, source in zip(labels, node.inputs, strict=True)
        )
        origins.append(evaluate_operation(node, *blocks).astype(np.int32))
    if (table := _select_constant(origins)).is_constant:
        return derive(largest.op, inputs, largest.aval)
    return apply(_gather_elements, table, *(reshape_node(x, (x.size,)) for x in inputs))


def _select_constant(values: Sequence[np.ndarray] | np.ndarray) -> Node:
    """Return the node that has `values[i]` as its leading block for the member i."""
    largest = np.asarray(values[-1])
    is_equal: Callable[..., bool] = functools.partial(np.array_equal, equal_nan=True)
    if all(is_equal(x, _get_block(largest, np.shape(x))) for x in values):
        return constant(largest)
    table = np.repeat(largest[None], len(values), axis=0)
    for index, value in enumerate(values):
        _get_block(table[index, ...], np.shape(value))[...] = value
    return apply(gather_rows, constant(table), MEMBER_INDEX)


def _get_block(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    index: Any = (*map(slice, shape), ...)
    return array[index]


def _get_shapes(nodes: Nodes) -> np.ndarray:
    return np.array([node.shape for node in nodes], int)


def _find_padded_axes(nodes: Nodes) -> list[int]:
    shapes = _get_shapes(nodes)
    return np.flatnonzero((shapes != shapes[-1]).any(axis=0)).tolist()


def _gather_elements(indexes: Any, *vectors: Any) -> Any:
    return gather_rows(jnp.concatenate(vectors), indexes)


def _replace_above(value: Any, limit: Any, replacement: Any) -> Any:
    return jnp.where(value > limit, replacement, value)
