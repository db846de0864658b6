"""Expanding an elementwise expression f(x, y) into a sum of products Σ basis(x) coefficient(y)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from upix.graph import (
    ELEMENTWISE,
    Node,
    ancestors,
    constant,
    derive_elementwise,
    find_scalar,
    map_elementwise,
)

#: The coefficient of each basis function. That of the constant function has the key `ONE`.
type Expansion = dict[Node, Node]

ONE, ZERO = constant(1.0), constant(0.0)
_MAX_BASIS_SIZE = 32


def expand_expression(
    expression: Node,
    leaves: dict[Node, Expansion | None],
    centre: Callable[[Expansion], Expansion | None] = lambda expansion: expansion,
) -> Expansion | None:
    """Return the expansion of `expression` given those of its `leaves`, or None if it has none.

    `centre` rewrites an expansion before it is squared, so that the square cancels less.
    """
    for node in ancestors([expression], leaves):
        inputs = [x for x in map(leaves.get, node.inputs) if x is not None]
        expansion = None
        if node.kind in ELEMENTWISE and len(inputs) == len(node.inputs):
            expansion = _expand_operation(node, inputs, centre)
        leaves[node] = expansion if expansion and len(expansion) <= _MAX_BASIS_SIZE else None
    return leaves[expression]


def add_nodes(nodes: Iterable[Node]) -> Node:
    total = ZERO
    for node in nodes:
        total = map_elementwise(jnp.add, total, node)
    return total


def _expand_operation(
    node: Node, inputs: list[Expansion], centre: Callable[[Expansion], Expansion | None]
) -> Expansion | None:
    assert node.op
    kind, first, last = node.kind, inputs[0], inputs[-1]
    if all(list(x) == [ONE] for x in inputs):
        return {ONE: derive_elementwise(node, [x[ONE] for x in inputs])}
    if kind in ("copy", "stop_gradient") or (
        kind == "convert_element_type" and node.dtype == node.inputs[0].dtype
    ):
        return first
    if node.dtype == np.float64 and (expansion := _expand_arithmetic(node, inputs, centre)):
        return expansion
    arguments = [x for x in map(_find_basis_function, inputs) if x]
    if len(arguments) == len(inputs):
        return {derive_elementwise(node, arguments): ONE}
    if kind == "log" and len(last) == 1:
        # Where either factor is negative, this is NaN.
        ((basis, coefficient),) = last.items()
        return {map_elementwise(jnp.log, basis): ONE, ONE: map_elementwise(jnp.log, coefficient)}
    if kind == "exp" and ONE in last:
        exponent = _find_basis_function({x: c for x, c in last.items() if x is not ONE})
        if exponent:
            return {map_elementwise(jnp.exp, exponent): map_elementwise(jnp.exp, last[ONE])}
    return None


def _expand_arithmetic(
    node: Node, inputs: list[Expansion], centre: Callable[[Expansion], Expansion | None]
) -> Expansion | None:
    assert node.op
    kind, first, last = node.kind, inputs[0], inputs[-1]
    if kind in ("add", "sub", "neg"):
        last = last if kind == "add" else _multiply(last, {ONE: constant(-1.0)})
        return last if kind == "neg" else _collect([*first.items(), *last.items()])
    if kind == "mul":
        return _multiply(first, last)
    if kind == "div" and len(last) == 1:
        reciprocals = (map_elementwise(jnp.divide, ONE, x) for x in next(iter(last.items())))
        return _multiply(first, {next(reciprocals): next(reciprocals)})
    if kind == "square" or (kind == "integer_pow" and node.op.params["y"] == 2):
        centred = centre(first)
        return centred and _multiply(centred, centred)
    if kind == "select_n" and list(first) == [ONE]:
        return {
            basis: derive_elementwise(node, [first[ONE], *(x.get(basis, ZERO) for x in inputs[1:])])
            for case in inputs[1:]
            for basis in case
        }
    if kind == "select_n" and (predicate := _find_basis_function(first)):
        return _collect(
            (derive_elementwise(node, [predicate, *_isolate(basis, i, len(inputs) - 1)]), value)
            for i, case in enumerate(inputs[1:])
            for basis, value in case.items()
            if value is not ZERO
        )
    return None


def _isolate(node: Node, index: int, count: int) -> Sequence[Node]:
    return [node if i == index else ZERO for i in range(count)]


def _multiply(first: Expansion, second: Expansion) -> Expansion:
    return _collect(
        (map_elementwise(jnp.multiply, x, y), map_elementwise(jnp.multiply, a, b))
        for x, a in first.items()
        for y, b in second.items()
    )


def _collect(pairs: Iterable[tuple[Node, Node]]) -> Expansion:
    expansion: Expansion = {}
    for basis, value in pairs:
        expansion[basis] = add_nodes([expansion[basis], value]) if basis in expansion else value
    return expansion


def _find_basis_function(expansion: Expansion) -> Node | None:
    """Return `expansion` as one node if all of its coefficients are constant scalars."""
    products = []
    for basis, coefficient in expansion.items():
        if not coefficient.is_constant or not (scalar := find_scalar(coefficient)):
            return None
        # Booleans and integers keep their dtype.
        is_single = basis is ONE or scalar is ONE
        single = scalar if basis is ONE else basis
        products.append(single if is_single else map_elementwise(jnp.multiply, basis, scalar))
    return products[0] if len(products) == 1 else add_nodes(products)
