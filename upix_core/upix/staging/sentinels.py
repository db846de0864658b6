"""Huge negative constants that a hand-written log weight uses in place of minus infinity."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np

from upix.graph import Node, ancestors, broadcast_node, constant, map_elementwise
from upix.graph.primitives.callbacks import CALLBACKS
from upix.graph.primitives.movements import MOVEMENTS
from upix.graph.recording.derivation import rebuild
from upix.graph.recording.movement import get_moved_inputs
from upix.graph.recording.tracer import inline_jaxpr

# Adding 1 to a float of this magnitude leaves it unchanged, so it is no log density.
_MIN_MAGNITUDE = 2.0**53
# The least magnitude of a sentinel that a callback returns, where a poor fit can pass 2⁵³ too.
_MIN_RETURNED_MAGNITUDE = 1e29
_OPAQUE = (*CALLBACKS, "cond")
_MONOTONE = ("add", "convert_element_type", "max", "min", "reduce_sum")
# In place of the index of an input: the term replaces the node itself.
_WHOLE = -1

#: A node, and the constant by which it is multiplied on its way into the log weight.
type _Term = tuple[Node, float]

_may_hold: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()


def replace_sentinels(log_weight: Node) -> Node:
    """Return `log_weight`, with minus infinity wherever a constant adds less than −2⁵³ to it."""
    done: dict[_Term, Node] = {}
    stack = [(log_weight, 1.0)]
    while stack:
        terms = _list_terms(*stack[-1])
        if missing := [term for term in terms.values() if term not in done]:
            stack += missing
        else:
            term = stack.pop()
            done[term] = _rebuild(*term, {index: done[x] for index, x in terms.items()})
    return log_weight if any(_may_cancel(*term) for term in done) else done[log_weight, 1.0]


def _may_cancel(node: Node, coefficient: float) -> bool:
    """Return whether a huge constant is added, other than the largest float from `nan_to_num`."""
    if not node.is_constant or node.dtype.kind != "f":
        return False
    values = node.value[np.abs(node.value) < np.finfo(node.dtype).max]
    return bool(np.any(np.sign(coefficient) * values >= _MIN_MAGNITUDE / abs(coefficient)))


def _may_hold_sentinel(output: Node) -> bool:
    for node in ancestors([output], _may_hold):
        values = node.value if node.is_constant and node.dtype.kind == "f" else 0.0
        is_huge = bool(np.any(np.isfinite(values) & (np.abs(values) >= _MIN_MAGNITUDE)))
        _may_hold[node] = is_huge or node.kind in _OPAQUE or any(_may_hold[x] for x in node.inputs)
    return _may_hold[output]


def _convert_to_selection(node: Node) -> Node | None:
    """Return the result of a two-way `lax.cond` as a selection, if a branch is a huge constant."""
    if not (
        node.op and node.kind == "pick" and (call := node.inputs[0]).op and call.kind == "cond"
    ):
        return None
    index, *operands = call.inputs
    cases = [inline_jaxpr(x, operands)[node.op.params["index"]] for x in call.op.params["branches"]]
    is_huge = any(x.is_constant and np.any(np.abs(x.value) >= _MIN_MAGNITUDE) for x in cases)
    if len(cases) != 2 or not is_huge or not is_indicator(index):
        return None
    return broadcast_node(map_elementwise(jnp.where, index.inputs[0], *cases[::-1]), node.shape)


def is_indicator(node: Node) -> bool:
    """Return whether `node` is a Boolean array converted to numbers."""
    return node.kind == "convert_element_type" and node.inputs[0].dtype == bool


def _list_terms(node: Node, coefficient: float) -> dict[int, _Term]:
    """Return by index the inputs that enter `node` linearly and read a huge constant."""
    if selection := _convert_to_selection(node):
        return {_WHOLE: (selection, coefficient)}
    kind, inputs, factors = node.kind, node.inputs, {}
    if kind in MOVEMENTS:
        factors = dict.fromkeys(range(len(get_moved_inputs(node))), 1.0)
    elif kind in (*_MONOTONE, "select_n"):
        factors = dict.fromkeys(range(kind == "select_n", len(inputs)), 1.0)
    elif kind in ("neg", "sub"):
        factors = {0: 1.0} | {len(inputs) - 1: -1.0}
    elif kind == "mul":
        factors = {index: _get_least_factor(inputs[1 - index]) for index in (0, 1)}
    elif kind == "div" and inputs[1].is_constant and inputs[1].value.all():
        factors = {0: _get_least_factor(constant(1 / inputs[1].value))}
    return {
        index: (inputs[index], coefficient * factor)
        for index, factor in factors.items()
        if factor and inputs[index].dtype.kind == "f" and _may_hold_sentinel(inputs[index])
    }


def _get_least_factor(node: Node) -> float:
    """Return the element nearest to zero of a constant whose elements have one sign, else zero."""
    if not node.is_constant or not node.size:
        return 0.0
    return max(float(node.value.min()), 0.0) + min(float(node.value.max()), 0.0)


def _rebuild(node: Node, coefficient: float, new_inputs: dict[int, Node]) -> Node:
    if _WHOLE in new_inputs:
        return new_inputs[_WHOLE]
    if node.is_constant and node.dtype.kind == "f":
        is_sentinel = np.sign(coefficient) * node.value <= -_MIN_MAGNITUDE / np.abs(coefficient)
        infinity = node.dtype.type(-np.sign(coefficient) * np.inf)
        return constant(np.where(is_sentinel, infinity, node.value)) if is_sentinel.any() else node
    if (node.inputs[0] if node.kind == "pick" else node).kind in CALLBACKS:
        return map_elementwise(_replace_returned_sentinel, node, coefficient)
    if node.kind == "mul":
        # A penalty such as -1e30 * (x < 0) is a selection, since infinity times zero is NaN.
        for factor, flag in (node.inputs, node.inputs[::-1]):
            penalty = _rebuild(factor, coefficient, {}) if factor.is_constant else factor
            if penalty is not factor and is_indicator(flag):
                selection = map_elementwise(jnp.where, flag.inputs[0], penalty, 0.0)
                return broadcast_node(selection, node.shape)
    return rebuild(node, [new_inputs.get(index, x) for index, x in enumerate(node.inputs)])


def _replace_returned_sentinel(value: Any, coefficient: Any) -> Any:
    is_sentinel = coefficient * value <= -_MIN_RETURNED_MAGNITUDE
    return jnp.where(is_sentinel, (-coefficient * jnp.inf).astype(value.dtype), value)
