"""The Jacobian of an array that is an affine function of a block θ."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.api import Unsuitable
from upix.graph import (
    ALL_MOVEMENTS,
    Node,
    ancestors,
    apply,
    batched,
    constant,
    derive,
    match_lookup,
    reshape_node,
)
from upix_collapse.block import Block
from upix_collapse.finiteness import remove_finiteness_tests

#: These are linear in all of their floating-point operands together.
_JOINTLY_LINEAR = ALL_MOVEMENTS | {
    "add", "add_any", "convert_element_type", "copy", "cumsum", "dynamic_update_slice", "neg",
    "reduce_sum", "scatter", "scatter-add", "select_n", "sub",
}  # fmt: skip
#: These are linear in any one of the listed operands.
_MULTILINEAR = {
    "conv_general_dilated": (0, 1), "div": (0,), "dot_general": (0, 1), "mul": (0, 1),
    "triangular_solve": (1,),
}  # fmt: skip


def find_linear_part(block: Block, output: Node) -> Node:
    """Return `output` less its value at θ = 0, computed without that subtraction.

    Raises:
        Unsuitable: `output` is not affine in θ.
    """
    (output,) = remove_finiteness_tests([output])
    parts = {node: node for node in block.indices}
    for node in ancestors([output]):
        active = [i for i, source in enumerate(node.inputs) if source in parts]
        if not node.op or not active:
            continue
        inputs = [parts.get(x, x) for x in node.inputs]
        is_float = isinstance(node.aval, tuple) or node.dtype == np.float64
        if is_float and node.kind in _JOINTLY_LINEAR:
            inputs = [
                parts.get(x) or (_create_zeros(x) if x.dtype.kind == "f" else x)
                for x in node.inputs
            ]
        elif node.kind != "pick" and not (
            len(active) == 1 and active[0] in _MULTILINEAR.get(node.kind, ())
        ):
            raise Unsuitable(f"operation {node.kind!r} is not linear in it")
        parts[node] = derive(node.op, inputs, node.aval)
    return parts.get(output) or _create_zeros(output)


def compute_jacobian(block: Block, output: Node) -> Node:
    """Return the matrix whose row j is the derivative of the flattened `output` in θ[j]."""
    identity = np.eye(block.size)
    directions: dict[Node, Any] = {x: identity[:, indices] for x, indices in block.indices.items()}
    linear = find_linear_part(block, output)
    # Comparing indices is many times faster than gathering from the identity matrix.
    for node in ancestors([linear]):
        if (lookup := match_lookup(node)) and lookup[0] in block.indices:
            first, last = block.indices[lookup[0]][[0, -1]].tolist()
            directions[node] = apply(_encode_one_hot, lookup[1], static=(first, last, block.size))
    return reshape_node(batched(linear, directions, block.size), (block.size, output.size))


def _encode_one_hot(first: int, last: int, size: int, index: Any) -> Any:
    rows = np.arange(size, dtype=index.dtype).reshape(-1, *[1] * index.ndim)
    return jnp.where(jnp.clip(first + index, first, last) == rows, np.float64(1), np.float64(0))


def _create_zeros(like: Node) -> Node:
    return constant(np.zeros(like.shape, like.dtype))
