"""Finding the continuous elements that the density reads only if a binary element is on.

A *gate* is `2 * coordinate + outcome`: the condition that a binary coordinate equals `outcome`. A
forward pass finds, for each element of each node, a gate outside which it is zero. A backward pass
then finds a gate outside which the element is not read.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from upix.graph import ELEMENTWISE, Node, ancestors
from upix.graph.host import evaluate_operation, has_host_rule
from upix.graph.primitives.movements import JOINS, LOOKUPS, VIEWS
from upix.slp.slp import SLP
from upix.staging.statements import Site
from upix.staging.supports import unwrap

_UNGATED, _UNREAD = -1, -2


def find_gates(slp: SLP) -> np.ndarray:
    """Return the gate of each coordinate of `slp.space`, or a negative number if it has none."""
    space = slp.space
    roots = [guard.condition for guard in slp.guards]
    roots += [node for site in slp.sites for node in site.nodes[site.role == "latent" :]]
    order = [node for node in ancestors(roots) if not node.is_constant]
    indicators = {
        site.value: 2 * np.arange(span.start, span.stop).reshape(site.value.shape) + 1
        for site, span in zip(slp.latents, space.slices.values(), strict=True)
        if (space.lower[span] == 0).all() and (space.upper[span] == 1).all() and site.is_discrete
    }
    supports = _propagate_supports(order, indicators)
    reads = {root: np.full(root.shape, _UNGATED) for root in roots}
    for node in reversed(order):
        for operand, gates in _list_reads(node, reads.get(node), supports, indicators):
            reads[operand] = _combine_reads(np.stack([reads.get(operand, gates), gates]), (0,))
    gates = np.full(space.dimension, _UNGATED)
    for site in slp.latents:
        if site.value in reads and _has_independent_elements(site):
            gates[space.slices[site.name]] = reads[site.value].ravel()
    return gates


def _has_independent_elements(site: Site) -> bool:
    return not site.is_discrete and not unwrap(site.prior.build()).event_shape


def _propagate_supports(
    order: list[Node], indicators: dict[Node, np.ndarray]
) -> dict[Node, np.ndarray]:
    """Return gates outside which elements are zero. `indicators`, which are 1 inside, grows."""
    supports = dict(indicators)
    for node in order:
        if (gates := _derive_indicator(node, indicators)) is not None:
            indicators[node] = supports[node] = gates
        elif _is_copy(node) and node.inputs[0] in supports:
            supports[node] = _copy_elements(node, supports[node.inputs[0]])
        elif node.kind == "mul" and (known := [supports[x] for x in node.inputs if x in supports]):
            supports[node] = np.broadcast_to(known[0], node.shape)
    return supports


def _derive_indicator(node: Node, indicators: dict[Node, np.ndarray]) -> np.ndarray | None:
    operands = [x for x in node.inputs if not x.is_constant]
    if not operands or not all(operand in indicators for operand in operands):
        return None
    if node.kind in JOINS and len(operands) == len(node.inputs):
        return _copy_elements(node, *(indicators[operand] for operand in operands))
    if _is_copy(node):
        return _copy_elements(node, indicators[operands[0]])
    if node.kind not in ELEMENTWISE or len(operands) > 1 or not has_host_rule(node):
        return None
    (operand,) = operands
    with np.errstate(all="ignore"):
        at_zero, at_one = (
            evaluate_operation(
                node, *(x.value if x.is_constant else np.array(bit, x.dtype) for x in node.inputs)
            )
            for bit in (0, 1)
        )
    for flip in (0, 1):
        if (at_zero == flip).all() and (at_one == 1 - flip).all():
            return np.broadcast_to(indicators[operand] ^ flip, node.shape)
    return None


def _is_copy(node: Node) -> bool:
    if node.kind not in VIEWS | LOOKUPS or not all(x.is_constant for x in node.inputs[1:]):
        return False
    if node.kind != "gather":
        return True
    # An index that is out of bounds may give a fill value.
    ones = np.ones(node.inputs[0].shape, node.dtype)
    return node.dtype != bool and bool((evaluate_operation(node, ones) == 1).all())


def _copy_elements(node: Node, *labels: np.ndarray) -> np.ndarray:
    """Move integer `labels` as the operation of `node` moves the elements of its operands."""
    return evaluate_operation(node, *labels).astype(int)


def _list_reads(
    node: Node,
    gates: np.ndarray | None,
    supports: dict[Node, np.ndarray],
    indicators: dict[Node, np.ndarray],
) -> Iterator[tuple[Node, np.ndarray]]:
    """Yield each operand with the gates of its elements, if those of `node` are `gates`."""
    for index, operand in enumerate(node.inputs):
        if operand.is_constant or isinstance(operand.aval, tuple):
            continue
        other = node.inputs[1 - index] if len(node.inputs) == 2 else None
        if gates is None:
            yield operand, np.full(operand.shape, _UNGATED)
        elif node.kind == "dot_general" and other in supports:
            yield operand, _find_contraction_gates(node, index, supports[other])
        elif node.kind in ELEMENTWISE:
            own = gates
            if node.kind == "mul" and other in supports:
                own = supports[other]
            elif node.kind == "select_n" and index in (1, 2) and node.inputs[0] in indicators:
                own = indicators[node.inputs[0]] ^ (index == 1)
            own = np.where(gates == _UNREAD, _UNREAD, own)
            sizes = (1,) * (own.ndim - len(operand.shape)) + operand.shape
            axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
            yield operand, _combine_reads(own, axes).reshape(operand.shape)
        elif node.kind in JOINS or _is_copy(node):
            yield operand, _find_copy_gates(node, index, gates)
        else:
            yield operand, np.full(operand.shape, _UNGATED)


def _find_copy_gates(node: Node, index: int, gates: np.ndarray) -> np.ndarray:
    operand = node.inputs[index]
    labels = [np.full(x.shape, -1) for x in (node.inputs if node.kind in JOINS else [operand])]
    labels[index] = np.arange(operand.size).reshape(operand.shape)
    origins = _copy_elements(node, *labels)
    is_read = (origins >= 0) & (gates != _UNREAD)
    origins, gates = origins[is_read], gates[is_read]
    combined = np.full(operand.size, _UNREAD)
    combined[origins] = gates
    combined[origins[combined[origins] != gates]] = _UNGATED
    return combined.reshape(operand.shape)


def _find_contraction_gates(node: Node, index: int, other_support: np.ndarray) -> np.ndarray:
    assert node.op
    contracted, batch = node.op.params["dimension_numbers"]
    shape = node.inputs[index].shape
    if len(contracted[index]) != 1 or batch[index]:
        return np.full(shape, _UNGATED)
    (axis,), (other_axis,) = contracted[index], contracted[1 - index]
    free_axes = tuple(i for i in range(other_support.ndim) if i != other_axis)
    gates = _combine_reads(other_support, free_axes)
    return np.broadcast_to(gates.reshape(-1, *(1,) * (len(shape) - axis - 1)), shape)


def _combine_reads(gates: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Return the gate that all reads along `axes` share."""
    largest = gates.max(axes, keepdims=True, initial=_UNREAD)
    is_shared = ((gates == largest) | (gates == _UNREAD)).all(axes)
    return np.where(is_shared, largest.squeeze(axes), _UNGATED)
