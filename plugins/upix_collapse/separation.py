"""Writing a log density as a sum in which each summand depends on one element of a block θ."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from upix.api import Unsuitable
from upix.graph import (
    ELEMENTWISE,
    MOVEMENTS,
    Node,
    ancestors,
    broadcast_node,
    constant,
    derive,
    derive_elementwise,
    find_scalar,
    map_elementwise,
    match_lookup,
    reshape_node,
    substitute,
    sum_segments,
    take_elements,
    variable,
)
from upix_collapse.block import Block, find_dependents
from upix_collapse.finiteness import is_clamped, remove_finiteness_tests

_RESHAPES = frozenset({"reshape", "squeeze", "reduce_sum", "broadcast_in_dim"})
_JOINS = frozenset({"stack", "concatenate"})
_MOVEMENTS = MOVEMENTS | {"select_n"}


class Term(NamedTuple):
    """The array `expression`, an elementwise function of `argument`, which stands for θ[labels]."""

    expression: Node
    #: Indices as floats, so that the operations that move elements of θ apply to them too.
    labels: Node

    @property
    def argument(self) -> Node:
        return get_argument(self.labels.shape)

    @property
    def indices(self) -> Node:
        """The labels as integers."""
        lookup = match_lookup(self.labels)
        if lookup and np.array_equal(lookup[0].value, np.arange(lookup[0].size)):
            return map_elementwise(_clamp_index, lookup[1], constant(np.int32(lookup[0].size - 1)))
        return map_elementwise(_convert_to_index, self.labels)

    def evaluate_at(self, vector: Node, expression: Node | None = None) -> Node:
        """Return `expression`, by default the term's own, where θ is `vector`."""
        elements = take_elements(vector, self.indices)
        return substitute([expression or self.expression], {self.argument: elements})[0]

    def sum_by_element(self, columns: Sequence[Node], size: int) -> list[Node]:
        """Return for each column and each of the `size` elements of θ the sum of its summands."""
        labels = self.labels
        while lookup := match_lookup(labels):
            labels, index = lookup
            columns = sum_segments(columns, index, labels.size)
        return sum_segments(columns, map_elementwise(_convert_to_index, labels), size)


def get_argument(shape: tuple[int, ...]) -> Node:
    return variable(("block element",), shape, np.float64)


def create_identity_term(size: int) -> Term:
    """Return θ itself."""
    return Term(get_argument((size,)), constant(np.arange(size, dtype=float)))


def separate_terms(block: Block, log_densities: Sequence[Node]) -> tuple[list[Term], list[Node]]:
    """Return terms, and nodes that do not depend on `block`, with the total of `log_densities`.

    Raises:
        Unsuitable: A summand depends on several elements of the block.
    """
    separator = _Separator(block)
    nodes = remove_finiteness_tests(log_densities)
    parts = [part for node in nodes for part in separator.split_sum(node, constant(1.0))]
    return [x for x in parts if isinstance(x, Term)], [x for x in parts if isinstance(x, Node)]


class _Separator:
    def __init__(self, block: Block) -> None:
        self._size = block.size
        #: None for a node that does not depend on the block, and False for one that is no term.
        self._terms: dict[Node, Term | bool | None] = {
            node: Term(get_argument(node.shape), constant(indices.astype(float)))
            for node, indices in block.indices.items()
        }

    def split_sum(self, node: Node, weight: Node) -> Iterator[Term | Node]:
        """Yield the summands of the scalar `weight` times the sum of the elements of `node`."""
        pending = [(node, weight)]
        while pending:
            node, weight = pending.pop()
            term = self._find_term(node)
            if term is None:
                yield map_elementwise(jnp.multiply, weight, node)
            elif isinstance(term, Term):
                yield Term(map_elementwise(jnp.multiply, weight, term.expression), term.labels)
            else:
                pending += [
                    (part, map_elementwise(jnp.multiply, weight, factor))
                    for part, factor in self._list_summands(node)
                ]

    def _list_summands(self, node: Node) -> list[tuple[Node, Node | float]]:
        kind, inputs = node.kind, node.inputs
        if kind in ("add", "sub", "neg", "broadcast_in_dim"):
            signs = {"sub": (1, -1), "neg": (-1,)}.get(kind, (1, 1))
            return [(x, sign * node.size / x.size) for x, sign in zip(inputs, signs, strict=False)]
        if kind in _RESHAPES | _JOINS:
            return [(x, 1.0) for x in inputs]
        if kind == "dot_general" and not node.shape and len(inputs[0].shape) == 1:
            return [(map_elementwise(jnp.multiply, *inputs), 1.0)]
        for factor, other in (inputs, inputs[::-1]) if kind == "mul" else ():
            if self._terms[factor] is None and (scalar := find_scalar(factor)):
                return [(broadcast_node(other, node.shape), scalar)]
        if kind == "div" and self._terms[inputs[1]] is None and (scalar := find_scalar(inputs[1])):
            return [
                (broadcast_node(inputs[0], node.shape), map_elementwise(jnp.divide, 1.0, scalar))
            ]
        raise Unsuitable(f"operation {kind!r} combines several of its elements")

    def _find_term(self, output: Node) -> Term | bool | None:
        for node in ancestors([output], self._terms):
            terms = [self._terms[x] for x in node.inputs]
            if all(term is None for term in terms):
                self._terms[node] = None
                continue
            valid_terms = [term for term in terms if not isinstance(term, bool)]
            try:
                self._terms[node] = False not in terms and self._derive_term(node, valid_terms)
            except Unsuitable:
                self._terms[node] = False
        return self._terms[output]

    def _derive_term(self, node: Node, terms: list[Term | None]) -> Term | bool:
        assert node.op
        if node.kind in ELEMENTWISE:
            expand = functools.partial(broadcast_node, shape=node.shape)
            terms = [
                x and (x if x.labels.shape == node.shape else self._move([x], expand))
                for x in terms
            ]
            if len(labels := {term.labels for term in terms if term}) == 1:
                inputs = [t.expression if t else x for t, x in zip(terms, node.inputs, strict=True)]
                return Term(derive_elementwise(node, inputs), labels.pop())
        if node.kind == "reduce_sum" and node.size == node.inputs[0].size:
            return self._move(
                [x for x in terms if x], functools.partial(reshape_node, shape=node.shape)
            )
        if (
            node.kind == "dot_general"
            and node.size == node.inputs[0].size == node.inputs[1].size == 1
        ):
            factors = [reshape_node(x, node.shape) for x in node.inputs]
            return self._find_term(map_elementwise(jnp.multiply, *factors)) or False
        if node.kind in _JOINS and not all(terms):
            return self._join_with_others(node)
        # The operands that supply elements; the others are indices, or a predicate.
        first = int(node.kind == "select_n")
        last = len(terms) if first or node.kind in _JOINS else 1
        if node.kind not in _MOVEMENTS or not all(terms[first:last]):
            return False
        if any(terms[:first] + terms[last:]) or not is_clamped(node):
            return False

        def move_arrays(*arrays: Node) -> Node:
            assert node.op
            inputs = [*node.inputs[:first], *arrays, *node.inputs[last:]]
            return derive(node.op, inputs, node.aval.update(dtype=arrays[0].dtype))

        return self._move([x for x in terms[first:last] if x], move_arrays)

    def _join_with_others(self, node: Node) -> Term | bool:
        """Return a concatenation of terms and other arrays as a selection between the two."""
        terms = [self._terms[x] for x in node.inputs]
        if len(nonempty := [x for x in node.inputs if x.size]) == 1:
            return self._terms[nonempty[0]] or False

        def join_arrays(*arrays: Node) -> Node:
            assert node.op
            return derive(node.op, arrays, node.aval.update(dtype=arrays[0].dtype))

        filled, flags, others = [], [], []
        for source, term in zip(node.inputs, terms, strict=True):
            zeros = constant(np.zeros(source.shape))
            filled.append(
                term if isinstance(term, Term) else Term(get_argument(source.shape), zeros)
            )
            flags.append(constant(np.full(source.shape, bool(term))))
            others.append(zeros if term else source)
        joined = self._move(filled, join_arrays)
        choices = join_arrays(*flags), joined.expression, join_arrays(*others)
        return Term(map_elementwise(jnp.where, *choices), joined.labels)

    def _move(self, terms: Sequence[Term], move_arrays: Callable[..., Node]) -> Term:
        """Commute `move_arrays`, which only copies elements, with the expression of `terms`."""
        labels = _cancel_reshapes(move_arrays(*(term.labels for term in terms)))
        labels = constant(np.zeros(labels.shape)) if self._size == 1 else labels
        dependents = find_dependents([x.expression for x in terms], [x.argument for x in terms])

        @functools.cache
        def move_nodes(*nodes: Node) -> Node:
            if dependents.isdisjoint(nodes):
                scalars = set(map(find_scalar, nodes))
                if len(scalars) == 1 and (scalar := scalars.pop()):
                    return scalar
                shapes = [term.labels.shape for term in terms]
                return move_arrays(*map(broadcast_node, nodes, shapes))
            if not dependents.issuperset(nodes) or len({node.op for node in nodes}) > 1:
                raise Unsuitable("its elements are joined after different operations")
            if not nodes[0].op:
                return get_argument(labels.shape)
            columns = zip(*(node.inputs for node in nodes), strict=True)
            return derive_elementwise(nodes[0], [move_nodes(*column) for column in columns])

        return Term(move_nodes(*(term.expression for term in terms)), labels)


def _cancel_reshapes(labels: Node) -> Node:
    """Return the deepest node that equals `labels` because only reshapes lie between them."""
    source = labels
    while source.kind in ("broadcast_in_dim", "reshape", "slice", "squeeze"):
        assert source.op
        is_transposed = source.kind == "reshape" and source.op.params["dimensions"]
        if is_transposed or source.size != source.inputs[0].size:
            break
        source = source.inputs[0]
        labels = source if source.shape == labels.shape else labels
    return labels


def _convert_to_index(label: Any) -> Any:
    return label.astype(np.int32)


def _clamp_index(index: Any, maximum: Any) -> Any:
    return jnp.clip(index, 0, maximum)
