"""Building and rebuilding operations, with constant folding and algebraic identities."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.graph.host import build_host_rule
from upix.graph.node import Node, Op, constant, operation, rewrite
from upix.graph.primitives.indexing import find_out_of_bounds
from upix.graph.primitives.searching import get_search_op, is_known_sorted
from upix.graph.xla import has_prng_keys


@functools.cache
def _get_pick_op(index: int) -> Op:
    return Op("pick", {"index": index}, operator.itemgetter(index))


def derive(op: Op, inputs: Sequence[Node], aval: Any) -> Node:
    """Return the simplest node that equals `op` on `inputs`."""
    if op.name == "pick":
        return list_results(inputs[0])[op.params["index"]]
    # An index that is out of bounds stays in the graph, for validation to find.
    if (
        all(map(_is_foldable, inputs))
        and not has_prng_keys(aval)
        and not is_out_of_bounds(op, inputs)
    ):
        return _fold(op, tuple(inputs), aval)
    if op.name == "searchsorted" and is_known_sorted(inputs[0]):
        op = get_search_op(op.params["side"], True)
    same = _find_identity_input(op, inputs, aval)
    return same if same is not None else operation(op, inputs, aval)


def is_out_of_bounds(op: Op, inputs: Sequence[Node]) -> bool:
    """Return whether `op` checks bounds and its indexes, which are constant, fail the check."""
    if not op.checks_bounds:
        return False
    indexes = [node.value for node in get_index_inputs(op, inputs)]
    return bool(find_out_of_bounds(op.name, op.params, inputs[0].shape, indexes, np)[0].any())


def get_index_inputs(op: Op, inputs: Sequence[Node]) -> Sequence[Node]:
    return inputs[1:] if op.name == "dynamic_slice" else inputs[1:2]


def list_results(node: Node) -> list[Node]:
    """Return one node for each result of an operation."""
    if not isinstance(node.aval, tuple):
        return [node]
    if node.op is BUNDLE:
        return list(node.inputs)
    return [operation(_get_pick_op(index), [node], aval) for index, aval in enumerate(node.aval)]


def rebuild(node: Node, inputs: list[Node]) -> Node:
    """Return the operation of `node` on `inputs`: the identity among the rules of `rewrite`."""
    is_changed = node.inputs != tuple(inputs)
    return derive(node.op, inputs, node.aval) if node.op and is_changed else node


def substitute(outputs: Sequence[Node], done: dict[Node, Node]) -> list[Node]:
    """Return `outputs` with each key of `done` replaced by its value. `done` grows as a memo."""
    return rewrite(outputs, rebuild, done)


def inline_bodies(outputs: Sequence[Node]) -> list[Node]:
    """Drop custom derivatives, which only hide arithmetic when no gradient is needed."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op and node.op.body:
            return operation(BUNDLE, inline_bodies(node.op.body(inputs)), node.aval)
        return rebuild(node, inputs)

    return rewrite(outputs, rule, {})


#: Gathers separate nodes as the results of one operation.
BUNDLE = Op("bundle", {}, lambda *parts: parts)


def _is_foldable(node: Node) -> bool:
    """Return whether `node` is constant, or a random key made from constants."""
    if node.is_constant or not node.op:
        return node.is_constant
    return has_prng_keys(node.aval) and all(map(_is_foldable, node.inputs))


def _fold(op: Op, inputs: tuple[Node, ...], aval: Any) -> Node:
    if op.body:
        return operation(BUNDLE, op.body(inputs), aval)
    values = [x.value[..., None] if x.is_constant else None for x in inputs]
    with np.errstate(all="ignore"):
        value = build_host_rule(operation(op, inputs, aval))(*values)
    if isinstance(aval, tuple):
        parts = [constant(v[..., 0], a.weak_type) for v, a in zip(value, aval, strict=True)]
        return operation(BUNDLE, parts, aval)
    return constant(value[..., 0], aval.weak_type)


def _find_identity_input(op: Op, inputs: Sequence[Node], aval: Any) -> Node | None:
    """Return the input that `op` returns unchanged, if there is one."""
    candidate = None
    if op.name in ("convert_element_type", "broadcast_in_dim", "reduce_sum", "reduce_and"):
        candidate = inputs[0]
    elif op.name == "select_n" and inputs[0].is_constant and inputs[0].size:
        choices = np.clip(inputs[0].value, 0, len(inputs) - 2)
        candidate = inputs[1 + int(choices.flat[0])] if choices.min() == choices.max() else None
    elif op.name == "log" and inputs[0].kind == "exp":
        # Also exact where the exponential underflows, as it does under a vague Gamma prior.
        candidate = inputs[0].inputs[0]
    elif op.name in _IDENTITY_ELEMENTS and _equals_scalar(inputs[1], _IDENTITY_ELEMENTS[op.name]):
        candidate = inputs[0]
    elif op.name in ("add", "mul", "or") and _equals_scalar(inputs[0], _IDENTITY_ELEMENTS[op.name]):
        candidate = inputs[1]
    if candidate is not None and (candidate.shape, candidate.dtype) == (aval.shape, aval.dtype):
        return candidate
    return None


_IDENTITY_ELEMENTS = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0}


def _equals_scalar(node: Node, number: int) -> bool:
    return node.is_constant and node.size == 1 and node.value.item() == number
