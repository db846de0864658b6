"""Removing the branches for infinite and NaN values that JAX and NumPyro add to their functions.

They hide that `jnp.interp` is linear, and that a Bernoulli log density is linear in the data.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from upix.graph import Node, broadcast_node, constant, derive, inline_bodies, rewrite

#: Their results are finite if their operands are, overflow aside.
_TOTAL_FUNCTIONS = frozenset({
    "abs", "add", "broadcast_in_dim", "concatenate", "convert_element_type", "cos", "cumsum",
    "dot_general", "dynamic_slice", "exp", "logistic", "max", "min", "mul", "neg", "pad", "pick",
    "reduce_sum", "reshape", "rev", "select_n", "sin", "slice", "sort", "square", "squeeze",
    "stack", "sub", "tanh", "transpose",
})  # fmt: skip


def remove_finiteness_tests(outputs: Sequence[Node]) -> list[Node]:
    """Return `outputs` with custom derivatives inlined, and tests of finite values folded."""
    finite: set[Node] = set()

    def is_finite(node: Node) -> bool:
        if node.op:
            return node in finite
        return not node.is_constant or bool(np.isfinite(node.value).all())

    def rule(node: Node, inputs: list[Node]) -> Node:
        assert node.op
        is_nan_test = node.kind == "ne" and inputs[0] is inputs[1]
        if (is_nan_test or node.kind == "is_finite") and is_finite(inputs[0]):
            return constant(np.full(node.shape, not is_nan_test))
        new = _simplify_logic(node, inputs) or derive(node.op, inputs, node.aval)
        is_integer = not isinstance(new.aval, tuple) and new.dtype.kind in "biu"
        if is_integer or (_is_total(new) and all(map(is_finite, new.inputs))):
            finite.add(new)
        return new

    return rewrite(inline_bodies(outputs), rule, {})


def is_clamped(node: Node) -> bool:
    """Return False for a gather that was asked to return a fill value out of bounds."""
    assert node.op
    has_fill = node.kind == "gather" and node.op.params["mode"].name == "FILL_OR_DROP"
    return node.op.checks_bounds or not has_fill


def _is_total(node: Node) -> bool:
    if node.kind == "div":
        # A selection is the usual way to keep a denominator from zero.
        divisor = node.inputs[1]
        return divisor.kind == "select_n" or bool(divisor.is_constant and divisor.value.all())
    return node.kind in _TOTAL_FUNCTIONS or (node.kind == "gather" and is_clamped(node))


def _simplify_logic(node: Node, inputs: list[Node]) -> Node | None:
    if node.kind == "stop_gradient" or (node.kind == "select_n" and len(set(inputs[1:])) == 1):
        return inputs[-1]
    is_conjunction = node.kind == "and" and node.dtype == bool
    if is_conjunction and any(x.is_constant and not x.value.any() for x in inputs):
        return constant(np.zeros(node.shape, bool))
    # This makes xlogy(0, nan) zero, so that the predicate of xlogy(data, x) reads only the data.
    is_xlogy_test = node.kind == "or" and inputs[0].is_constant and inputs[1].kind == "ne"
    if is_xlogy_test and len(set(inputs[1].inputs)) == 1:
        return broadcast_node(inputs[0], node.shape)
    return None
