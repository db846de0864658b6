"""An SLP's log density as a sum of arrays, with the model's own reductions split into terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from upix.graph import Node, apply, constant
from upix.graph.recording.broadcasting import cast_node
from upix.staging.statements import Guard, Site

_ONE, _MINUS_ONE, _FALSE = constant(1.0), constant(-1.0), constant(False)


class Term(NamedTuple):
    """Each element of `node` is one log factor. Those of a guard are 0 or -inf.

    Where one term of a statement is -inf, another may be NaN, and the weight is zero.
    """

    node: Node
    statement: Site | Guard


def split_terms(statement: Site | Guard) -> list[Term]:
    """Return the terms whose elements sum to the log density of `statement`."""
    if isinstance(statement, Guard):
        nodes = [apply(_log_indicator, part) for part in _split_conjunction(statement.holds)]
    else:
        nodes, was_reduced = _split_sum(statement.log_prob)
        # Splitting the additions of a density's formula gives only more terms of the same scope.
        if statement.distribution and not was_reduced:
            nodes = [statement.log_prob]
    return [Term(node, statement) for node in nodes if node.size]


def _split_sum(total: Node) -> tuple[list[Node], bool]:
    """Return arrays with the same total as `total`, and whether a reduction was split."""
    terms: list[Node] = []
    seen: set[Node] = set()
    was_reduced = False
    stack = [(total, _ONE)]
    while stack:
        node, weight = stack.pop()
        # Splitting a shared node at every occurrence could take exponential time.
        parts = [] if node in seen else _split_node(node, weight)
        seen.add(node)
        if parts:
            was_reduced |= any(part.size > node.size for part, _ in parts)
            stack += reversed(parts)
        else:
            terms.append(cast_node(node, float) if weight is _ONE else apply(_scale, node, weight))
    return terms, was_reduced


def _split_node(node: Node, weight: Node) -> list[tuple[Node, Node]]:
    """Return (node, weight) pairs with the same total as `weight` × `node`, or none."""
    kind, inputs = node.kind, node.inputs
    if not node.op or any(isinstance(x.aval, tuple) for x in inputs):
        return []
    if kind in ("reduce_sum", "reshape", "squeeze", "convert_element_type"):
        keeps_values = inputs[0].dtype == node.dtype or node.dtype.kind == "f"
        return [(inputs[0], weight)] if keeps_values and inputs[0].dtype != bool else []
    if kind == "dot_general" and len(inputs[0].shape) == len(inputs[1].shape) == 1:
        return [] if node.shape else [(apply(jnp.multiply, *inputs), weight)]
    if kind == "neg":
        return [(inputs[0], apply(_scale, weight, _MINUS_ONE))]
    if kind in ("add", "sub") and all(x.size == node.size for x in inputs):
        sign = weight if kind == "add" else apply(_scale, weight, _MINUS_ONE)
        return [(inputs[0], weight), (inputs[1], sign)]
    if kind == "mul":
        # Of two scalars, the one that is not a sum is the coefficient.
        operand, scale = sorted(inputs, key=lambda x: (-x.size, x.kind not in _SUMS, x.is_constant))
        if scale.size == 1 and (scale.is_constant or operand.kind in _SUMS):
            return [(operand, apply(_scale, weight, scale))]
    if kind == "div" and node.dtype.kind == "f" and inputs[1].size == 1:
        divides_sum = inputs[1].is_constant or inputs[0].kind in _SUMS
        return [(inputs[0], apply(_divide, weight, inputs[1]))] if divides_sum else []
    if kind == "select_n" and weight is _ONE and inputs[0].dtype == bool:
        condition, if_false, if_true = inputs
        if if_false.is_constant and np.isneginf(if_false.value).all():
            indicators = [(apply(_log_indicator, x), _ONE) for x in _split_conjunction(condition)]
            return [*indicators, (if_true, _ONE)]
    return []


_SUMS = ("reduce_sum", "dot_general", "add", "sub", "convert_element_type")


def _split_conjunction(condition: Node) -> Iterator[Node]:
    """Yield boolean arrays that are all true if and only if `condition` is."""
    seen = set()
    stack = [(condition, True)]
    while stack:
        node, polarity = item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        connectives = ("and", "reduce_and") if polarity else ("or", "reduce_or")
        if node.kind == "not":
            stack.append((node.inputs[0], not polarity))
        elif node.kind in connectives and node.size:
            stack += [(part, polarity) for part in node.inputs]
        elif node.kind == "or" and node.inputs[1] is _FALSE:
            # A support check whose mask is constant.
            stack.append((node.inputs[0], polarity))
        elif node.kind in ("reshape", "squeeze"):
            stack.append((node.inputs[0], polarity))
        else:
            yield node if polarity else apply(jnp.logical_not, node)


def _log_indicator(holds: Any) -> Any:
    return jnp.log(holds.astype(float))


def _scale(term: Any, scale: Any) -> Any:
    return term * scale.reshape(()).astype(float)


def _divide(weight: Any, divisor: Any) -> Any:
    return weight / divisor.reshape(())
