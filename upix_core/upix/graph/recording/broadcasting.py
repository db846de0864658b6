"""Building elementwise nodes on operands of any shape, from traces that are made once on scalars.

JAX traces a function again for each new shape, which costs a hundred times what `derive` does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from upix.graph.bits import are_identical
from upix.graph.node import Node, Op, ancestors, constant, get_aval, variable
from upix.graph.primitives.movements import RESHAPES
from upix.graph.recording.derivation import derive, inline_bodies
from upix.graph.recording.tracer import apply, record


def map_elementwise(function: Callable[..., Any], *operands: Node | float) -> Any:
    """Return the nodes of `function`, a JAX function of scalars, applied to each element."""
    nodes = [x if isinstance(x, Node) else constant(float(x)) for x in operands]
    inputs, steps, outputs, tree = _trace_on_scalars(function, tuple(x.dtype for x in nodes))
    new = dict(zip(inputs, nodes, strict=True))
    for step in steps:
        new[step] = derive_elementwise(step, [new.get(x, x) for x in step.inputs])
    return jax.tree.unflatten(tree, [new.get(node, node) for node in outputs])


def derive_elementwise(like: Node, inputs: Sequence[Node]) -> Node:
    """Return the elementwise operation of `like` on `inputs`, which broadcast as in NumPy."""
    assert like.op
    shapes = {x.shape for x in inputs} - {()}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    # The other operations broadcast scalars, and operands of equal rank, by themselves.
    ranks = () if like.kind in ("select_n", "clamp") else (0, len(shape))
    inputs = [x if len(x.shape) in ranks else broadcast_node(x, shape) for x in inputs]
    return derive(like.op, inputs, get_aval(shape, like.dtype))


def broadcast_node(node: Node, shape: tuple[int, ...]) -> Node:
    """Return `node` broadcast to `shape`."""
    if node.shape == shape:
        return node
    if node.is_constant:
        return constant(np.broadcast_to(node.value, shape))
    return derive(_get_broadcast_op(len(node.shape), shape), [node], get_aval(shape, node.dtype))


def reshape_node(node: Node, shape: tuple[int, ...]) -> Node:
    """Return the elements of `node` in `shape`."""
    if node.shape == shape:
        return node
    return (
        constant(node.value.reshape(shape))
        if node.is_constant
        else apply(_reshape_array, node, static=(shape,))
    )


def cast_node(node: Node, dtype: Any) -> Node:
    """Return `node` converted to `dtype`. A constant also loses its weak type."""
    if node.is_constant:
        return constant(node.value.astype(dtype))
    return node if node.dtype == dtype else apply(_cast_array, node, static=(np.dtype(dtype),))


def find_scalar(node: Node) -> Node | None:
    """Return the scalar that every element of `node` is a copy of, if there is one."""
    while node.kind in RESHAPES and node.shape:
        node = node.inputs[0]
    if node.is_constant and node.size and are_identical(node.value, node.value.flat[0]):
        return constant(node.value.flat[0])
    return reshape_node(node, ()) if node.size == 1 else None


@functools.lru_cache(maxsize=1024)
def _trace_on_scalars(function: Callable[..., Any], dtypes: tuple[Any, ...]) -> Any:
    inputs = [variable(("element", i), (), dtype) for i, dtype in enumerate(dtypes)]
    outputs, tree = jax.tree.flatten(record(function, *inputs))
    outputs = inline_bodies(outputs)
    return inputs, [node for node in ancestors(outputs) if node.op], outputs, tree


@functools.lru_cache(maxsize=4096)
def _get_broadcast_op(rank: int, shape: tuple[int, ...]) -> Op:
    axes = tuple(range(len(shape) - rank, len(shape)))
    operand = variable(("operand",), (1,) * rank, np.float64)
    traced = record(lambda x: jax.lax.broadcast_in_dim(x, shape, axes), operand)
    assert traced.op
    return traced.op


def _reshape_array(shape: tuple[int, ...], array: Any) -> Any:
    return array.reshape(shape)


def _cast_array(dtype: Any, array: Any) -> Any:
    return array.astype(dtype)
