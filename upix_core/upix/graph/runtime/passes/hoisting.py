"""Hoisting operands that are constant along a reduced axis.

sum_i(a * x_i + b) becomes a * sum_i(x_i) + n * b.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from upix.graph.host import has_host_rule
from upix.graph.host.elementwise import find_mask_operand
from upix.graph.node import Node, constant, get_aval
from upix.graph.recording.derivation import derive
from upix.graph.runtime.passes.builders import (
    MIN_REWRITE_SIZE,
    build_broadcast,
    build_elementwise,
    build_reshape,
    build_take,
    get_host_op,
    pad_shape,
    strip_broadcast,
)
from upix.graph.runtime.passes.least_squares import compress_residual

#: A term of a sum, and whether it is subtracted.
type Term = tuple[Node, bool]

_MAX_FACTORS = 4


def hoist_invariants(node: Node, inputs: list[Node], shared: set[Node]) -> Node:
    """Rebuild a sum or log-sum-exp on reassociated terms. `shared` nodes are not split."""
    assert node.op
    is_sum = node.kind in ("reduce_sum", "log_sum_exp") and node.dtype in (np.float32, np.float64)
    if is_sum and inputs[0].size >= MIN_REWRITE_SIZE:
        if node.kind == "reduce_sum":
            return _build_sum(inputs[0], tuple(node.op.params["axes"]), shared)
        terms = sorted(_split_terms(inputs[0], shared), key=lambda term: term[0].size)
        inputs = [build_broadcast(_add_terms(terms), inputs[0].shape)]
    return derive(node.op, inputs, node.aval)


def _split_terms(node: Node, shared: set[Node]) -> list[Term]:
    terms, pending = [], [(node, False)]
    while pending:
        node, is_negated = pending.pop()
        node = strip_broadcast(node)
        if node.kind in ("add", "sub") and node not in shared and node.size >= MIN_REWRITE_SIZE:
            first, second = node.inputs
            pending += [(second, is_negated != (node.kind == "sub")), (first, is_negated)]
        else:
            terms.append((node, is_negated))
    return terms


def _add_terms(terms: Sequence[Term]) -> Node:
    total, is_total_negated = terms[0]
    for node, is_negated in terms[1:]:
        if is_negated == is_total_negated:
            total = build_elementwise("add", total, node)
        else:
            total = build_elementwise("sub", *((total, node) if is_negated else (node, total)))
            is_total_negated = False
    return build_elementwise("neg", total) if is_total_negated else total


def _build_sum(operand: Node, axes: tuple[int, ...], shared: set[Node]) -> Node:
    """Sum `operand` over `axes`, without broadcasting what is constant along them."""
    terms = _split_terms(operand, shared)
    large = [term for term in terms if term[0].size == operand.size and not term[0].is_constant]
    if len(large) > 1:
        # They may cancel, so they are added elementwise before the reduction.
        terms = [(_add_terms(large), False), *(term for term in terms if term not in large)]
    shape = tuple(size for axis, size in enumerate(operand.shape) if axis not in axes)
    sums = [(_sum_term(node, operand, axes, shared), is_negated) for node, is_negated in terms]
    sums.sort(key=lambda term: not term[0].is_constant)
    return build_broadcast(_add_terms(sums), shape)


def _sum_term(term: Node, operand: Node, axes: tuple[int, ...], shared: set[Node]) -> Node:
    """Sum `term`, broadcast to the shape of `operand`, over `axes`."""

    def get_reduced_shape(node: Node) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(pad_shape(node, operand)) if axis not in axes)

    def is_invariant(node: Node) -> bool:
        return all(pad_shape(node, operand)[axis] == 1 for axis in axes)

    varying, invariant = _split_factors(term, is_invariant, shared)
    while len(varying) > 2:
        varying.sort(key=lambda factor: -factor.size)
        varying.append(build_elementwise("mul", varying.pop(), varying.pop()))
    summed = tuple(axis for axis in axes if any(pad_shape(x, operand)[axis] > 1 for x in varying))
    repeat_count = math.prod(operand.shape[axis] for axis in axes if axis not in summed)
    coefficient = constant(np.array(repeat_count, term.dtype))
    for kind, factor in sorted(invariant, key=lambda pair: not pair[1].is_constant):
        factor = build_reshape(factor, get_reduced_shape(factor))
        coefficient = build_elementwise(kind, coefficient, factor)
    if not varying:
        return build_broadcast(coefficient, get_reduced_shape(term))

    total_shape = np.broadcast_shapes(*map(get_reduced_shape, varying))
    if len(varying) == 1 and varying[0].kind == "take" and math.prod(total_shape) == 1:
        table, indices = varying[0].inputs
        distinct, counts = np.unique(indices.value, return_counts=True)
        factors, summed = [build_take(table, distinct), constant(counts.astype(term.dtype))], (0,)
    elif len(operand.shape) == 1 and len(varying) == 2 and varying[0] is varying[1]:
        factors = [compress_residual(varying[0], shared)] * 2
    else:
        offset = len(operand.shape) - max(len(factor.shape) for factor in varying)
        factors = [build_reshape(x, pad_shape(x, operand)[offset:]) for x in varying]
        summed = tuple(axis - offset for axis in summed)
    total = _build_scaled_sum(coefficient, factors, summed, total_shape)
    return build_broadcast(total, get_reduced_shape(term))


def _build_scaled_sum(
    coefficient: Node, factors: list[Node], axes: tuple[int, ...], total_shape: tuple[int, ...]
) -> Node:
    """Build `coefficient * sum(product(factors), axes).reshape(total_shape)`."""
    shape = np.broadcast_shapes(*(factor.shape for factor in factors))
    shape = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    op = get_host_op("sum_of_products" if factors[1:] else "reduce_sum", axes=axes)
    total = build_reshape(derive(op, factors, get_aval(shape, coefficient.dtype)), total_shape)
    if coefficient.is_constant and not np.isinf(coefficient.value).any():
        return build_elementwise("mul", total, coefficient)
    aval = get_aval(np.broadcast_shapes(total_shape, coefficient.shape), total.dtype)
    return derive(get_host_op("scale_sum", axes=axes), [total, coefficient, *factors], aval)


def _split_factors(
    term: Node, is_invariant: Callable[[Node], bool], shared: set[Node]
) -> tuple[list[Node], list[tuple[str, Node]]]:
    """Return the factors that vary along the sum, and the others, each with "mul" or "div"."""
    varying: list[Node] = []
    invariant, pending = [], [term]
    while pending:
        node = strip_broadcast(pending.pop())
        # A product that is needed anyway is cheaper to sum as it is.
        may_split = node not in shared and len(varying) + len(pending) < _MAX_FACTORS
        is_product = node.kind == "mul" and has_host_rule(node) and find_mask_operand(node) is None
        if is_invariant(node):
            invariant.append(("mul", node))
        elif node.kind == "neg":
            pending += [*node.inputs, constant(np.array(-1, node.dtype))]
        elif is_product and (may_split or any(map(is_invariant, node.inputs))):
            pending += node.inputs
        elif node.kind == "div" and is_invariant(node.inputs[1]):
            pending.append(node.inputs[0])
            invariant.append(("div", node.inputs[1]))
        elif _is_square(node) and may_split:
            varying += [node.inputs[0]] * 2
        else:
            varying.append(node)
    return varying, invariant


def _is_square(node: Node) -> bool:
    is_power = node.kind == "integer_pow"
    return node.kind == "square" or bool(is_power and node.op and node.op.params["y"] == 2)
