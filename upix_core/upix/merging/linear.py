"""Replacing chains and trees of selects and sums by one product with a constant matrix.

An *affine form* writes a node as the sum of terms `coefficients @ where(activity, source, 0)`.
Forms are propagated forward through the operations that are linear with constant coefficients.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.graph import (
    MIN_ROLLED,
    Node,
    ancestors,
    apply,
    constant,
    record,
    roll,
    substitute,
    take_rows,
)
from upix.graph.host import build_host_rule, has_host_rule
from upix.graph.primitives.movements import JOINS, VIEWS
from upix.graph.recording.broadcasting import cast_node, reshape_node
from upix.merging.activity import Activity, create_literal, mask_rows
from upix.merging.matrices import build_matrix_product
from upix.merging.recurrences import match_recurrence

#: For each activity and source, its coefficients: the node's axes, then one for the source's
#: elements. A scalar instead multiplies a source of the node's own shape.
type AffineForm = dict[tuple[Activity, Node], np.ndarray]

#: The source of the constant terms.
_ONE = constant(1.0)
_DTYPES = (np.float64, np.int64)
_UNARY = VIEWS | {"convert_element_type", "copy", "cumsum", "neg", "reduce_sum"}
#: Linear in one operand if the other is constant.
_BILINEAR = {"mul", "dot_general"}
#: Linear in the first operand if the second is constant.
_LINEAR_IN_FIRST = {"div", "gather"}
#: Linear in all operands at once, except for a predicate, which must be constant.
_JOINTLY_LINEAR = JOINS | {"add", "sub", "pad", "select_n"}
_COUNTING = JOINS | {"add", "sub", "select_n", "broadcast_in_dim"}
# A larger source gets a matrix of coefficients only where the model multiplies it by one.
_MAX_DENSE_SOURCE_SIZE = 16
_MAX_LITERALS_PER_ATOM = 64
_MAX_COEFFICIENT_COUNT = 2**24
_MIN_TERM_COUNT, _MAX_TERM_COUNT = 2 * MIN_ROLLED, 2**13


class AffineForms:
    """The affine forms of `roots` and their ancestors, not looking inside `sources`.

    `build_flags` returns the Boolean array of some activities. Each node in `partly_active` stacks
    rows of different activities, so that a NaN in one row must not reach the others.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        sources: Collection[Node],
        build_flags: Callable[[Sequence[Activity]], Node],
        partly_active: Collection[Node] = (),
    ) -> None:
        self._build_flags, self._partly_active = build_flags, partly_active
        self._lowered = {node: node for node in ancestors(sources) if not node.is_constant}
        # These arrays, such as the position, also hold inactive elements.
        tables = self._lowered.keys() - sources
        order = ancestors(roots, self._lowered)
        self._recurrences = {node: match for node in order if (match := match_recurrence(node))}
        # The elements of a recurrence are not computed one by one.
        roots = [*roots, *(x for match in self._recurrences.values() for x in match.inputs)]
        order = ancestors(roots, {*self._lowered, *self._recurrences})
        linear = dict.fromkeys(x for x in order if _is_linear(x) and tables.isdisjoint(x.inputs))
        #: Nodes that are computed in any case, and so are sources to their consumers.
        self._cuts = {*roots, *(x for node in order if node not in linear for x in node.inputs)}
        self._forms: dict[Node, AffineForm] = {}
        with np.errstate(all="ignore"):
            for node in linear:
                form = self._derive_form(node)
                if form is not None and len(form) <= _MAX_TERM_COUNT:
                    self._forms[node] = form

    def lower(self, nodes: Sequence[Node]) -> list[Node]:
        """Return `nodes`, with each recurrence and each sum of many terms in array form."""
        pending, seen = [(node, False) for node in nodes], set()
        while pending:
            node, is_inside_sum = pending.pop()
            if node in seen or node in self._lowered:
                continue
            seen.add(node)
            is_inside_sum = is_inside_sum and node not in self._cuts
            is_large = len(self._forms.get(node, ())) >= _MIN_TERM_COUNT
            if match := self._recurrences.get(node):
                is_written = self._build_flags(match.activities)
                self._lowered[node] = match.build(is_written, self.lower(match.values))
            elif is_large and not is_inside_sum and self._is_expandable(node):
                self._lowered[node] = self._build_sum(node)
            else:
                pending += [(x, is_inside_sum or is_large) for x in node.inputs]
        return substitute(nodes, self._lowered)

    def find_matrix(self, node: Node) -> tuple[np.ndarray, Node] | None:
        """Return the constant matrix and the vector whose product is `node.ravel()`, if any."""
        form = self._forms.get(node)
        if (
            not form
            or not self._is_expandable(node)
            or not all(coefficients.ndim for coefficients in form.values())
        ):
            return None
        return self._build_matrix(form, node)

    def _is_expandable(self, node: Node) -> bool:
        form = self._forms[node]
        if node in self._partly_active and not all(source.is_constant for _, source in form):
            return False
        # The activities must not be far larger than the selects that they replace.
        atoms = [atom for activity, _ in form for atom, _ in activity]
        return len(atoms) <= _MAX_LITERALS_PER_ATOM * len(set(atoms))

    def _build_matrix(self, form: AffineForm, node: Node) -> tuple[np.ndarray, Node]:
        groups = _group_terms(form)
        columns = [form[term].reshape(node.size, -1) for group in groups for term in group]
        parts = [apply(jnp.ravel, self._build_masked_sources(group)) for group in groups]
        matrix, vector = np.concatenate(columns, axis=1), record(jnp.concatenate, parts)
        # An element that the node does not read may be NaN.
        read = np.flatnonzero(matrix.any(axis=0))
        return (matrix[:, read], take_rows(vector, read)) if read.size else (matrix, vector)

    def _build_sum(self, node: Node) -> Node:
        form = self._forms[node]
        dense = {term: coefficients for term, coefficients in form.items() if coefficients.ndim}
        parts = []
        if dense:
            product = build_matrix_product(*self._build_matrix(dense, node))
            parts.append(reshape_node(product, node.shape))
        for group in _group_terms([term for term in form if term not in dense]):
            weights = constant(np.array([form[term] for term in group]))
            parts.append(apply(_sum_weighted_rows, weights, self._build_masked_sources(group)))
        return cast_node(functools.reduce(functools.partial(apply, jnp.add), parts), node.dtype)

    def _build_masked_sources(self, terms: Sequence[tuple[Activity, Node]]) -> Node:
        activities, sources = zip(*terms, strict=True)
        return mask_rows(self._build_flags(activities), roll(self.lower(sources)))

    def _get_form(self, node: Node) -> AffineForm:
        if node.is_constant:
            return {((), _ONE): node.value[..., None].astype(float)} if node.value.any() else {}
        if node in self._forms and node not in self._cuts:
            return self._forms[node]
        return {((), node): np.ones(())}

    def _derive_form(self, node: Node) -> AffineForm | None:
        if node.kind == "select_n" and node.inputs[0].is_constant:
            return _map_forms(node, [None, *map(self._get_form, node.inputs[1:])])
        if node.kind == "select_n":
            return _select_forms(node, *map(self._get_form, node.inputs[1:]))
        if node.kind in ("scatter", "scatter-add"):
            return _scatter_forms(node, *map(self._get_form, node.inputs[::2]))
        if node.kind in ("add", "sub"):
            forms = [_broadcast_form(self._get_form(x), x, node) for x in node.inputs]
            if forms[0] is None or forms[1] is None:
                return None
            return _add_forms(forms[0], _negate(forms[1]) if node.kind == "sub" else forms[1])
        if node.kind == "mul" and not any(x.is_constant for x in node.inputs):
            return self._multiply_source(node)
        is_joint = node.kind in _JOINTLY_LINEAR
        forms = [self._get_form(x) if is_joint or not x.is_constant else None for x in node.inputs]
        return _map_forms(node, forms)

    def _multiply_source(self, node: Node) -> AffineForm | None:
        """Return the form of `(coefficients @ source) * scalar`, with the product as its source."""
        array, scalar = sorted(node.inputs, key=lambda x: not x.shape)
        if len(form := self._get_form(array)) != 1:
            return None
        (((activity, source), coefficients),) = form.items()
        if not coefficients.ndim:
            return None
        return {(activity, apply(jnp.multiply, source, scalar)): coefficients}


def _is_linear(node: Node) -> bool:
    """Return whether `node` is of a kind that has an affine form in its operands."""
    if not node.op or isinstance(node.aval, tuple) or node.dtype not in _DTYPES or not node.size:
        return False
    constants = [x for x in node.inputs if x.is_constant]
    # A masked coefficient is multiplied by zero.
    if not all(np.isfinite(x.value).all() for x in constants):
        return False
    # Coefficients are floats, in which only counting is certain to be exact.
    if node.dtype.kind == "i" and not _is_counting(node):
        return False
    if node.kind == "select_n" and not node.inputs[0].is_constant:
        return len(node.inputs) == 3 and _find_scalar_predicate(node) is not None
    if node.kind in ("scatter", "scatter-add"):
        return _find_scatter_indexes(node) is not None
    if not has_host_rule(node) or any(
        x.dtype not in _DTYPES for x in {*node.inputs} - {*constants}
    ):
        return False
    if node.kind in _BILINEAR:
        return bool(constants) or (node.kind == "mul" and len({x.shape for x in node.inputs}) > 1)
    if node.kind in _LINEAR_IN_FIRST:
        return node.inputs[1].is_constant
    return node.kind in _UNARY or node.kind in _JOINTLY_LINEAR


def is_elementwise_select(node: Node) -> bool:
    """Return whether `node` selects by a sampled predicate that may differ between its elements."""
    is_sampled = node.kind == "select_n" and not node.inputs[0].is_constant
    return is_sampled and _find_scalar_predicate(node) is None


def _is_counting(node: Node) -> bool:
    is_small = all((abs(x.value) < 2**31).all() for x in node.inputs if x.is_constant)
    return is_small and node.kind in _COUNTING


def _find_scalar_predicate(select: Node) -> Node | None:
    predicate = select.inputs[0]
    while predicate.kind in ("broadcast_in_dim", "reshape") and predicate.shape:
        predicate = predicate.inputs[0]
    return predicate if predicate.dtype == bool and not predicate.shape else None


def _find_scatter_indexes(node: Node) -> np.ndarray | None:
    """Return `indexes` if `node` updates the distinct elements `vector[indexes]`."""
    assert node.op
    vector, starts, update = node.inputs
    if len(vector.shape) != 1 or len(update.shape) > 1 or not starts.is_constant:
        return None
    indexes = starts.value.ravel()
    if node.op.params["dimension_numbers"].update_window_dims:
        # A window over the whole vector has no start index.
        indexes = int(indexes.sum()) + np.arange(update.size)
    is_valid = len(set(indexes)) == update.size and ((indexes >= 0) & (indexes < vector.size)).all()
    return indexes if is_valid else None


def _densify(coefficients: np.ndarray, source: Node) -> np.ndarray:
    if coefficients.ndim:
        return coefficients
    return coefficients * np.eye(source.size).reshape(*source.shape, -1)


def _map_forms(node: Node, forms: Sequence[AffineForm | None]) -> AffineForm | None:
    """Apply the operation of `node` to coefficients. An operand without a form is a constant."""
    terms = dict.fromkeys(term for form in forms for term in form or ())
    max_size = max(x.size for x in (node, *node.inputs) if not x.is_constant)
    if max_size * sum(source.size for _, source in terms) > _MAX_COEFFICIENT_COUNT:
        return None
    if node.kind != "dot_general" and any(map(_has_large_source, forms)):
        return None
    rule, mapped = build_host_rule(node), {}
    for term in terms:
        source = term[1]
        operands = [
            x.value[..., None]
            if form is None
            else _densify(form[term], source)
            if term in form
            else np.zeros((*x.shape, 1))
            for x, form in zip(node.inputs, forms, strict=True)
        ]
        mapped[term] = np.broadcast_to(rule(*operands), (*node.shape, source.size))
    is_finite = node.kind not in _LINEAR_IN_FIRST or all(
        np.isfinite(x).all() for x in mapped.values()
    )
    return mapped if is_finite else None


def _has_large_source(form: AffineForm | None) -> bool:
    items = (form or {}).items()
    return any(not x.ndim and source.size > _MAX_DENSE_SOURCE_SIZE for (_, source), x in items)


def _broadcast_form(form: AffineForm, operand: Node, node: Node) -> AffineForm | None:
    if operand.shape == node.shape:
        return form
    if _has_large_source(form) or node.size * len(form) > _MAX_COEFFICIENT_COUNT:
        return None
    return {
        term: np.broadcast_to(_densify(coefficients, term[1]), (*node.shape, term[1].size))
        for term, coefficients in form.items()
    }


def _negate(form: AffineForm) -> AffineForm:
    return {term: np.asarray(-coefficients) for term, coefficients in form.items()}


def _add_forms(first: AffineForm, second: AffineForm) -> AffineForm:
    total = first.copy()
    for term, coefficients in second.items():
        if (other := total.get(term)) is None:
            total[term] = coefficients
        elif other.ndim == coefficients.ndim:
            total[term] = np.asarray(other + coefficients)
        else:
            total[term] = _densify(other, term[1]) + _densify(coefficients, term[1])
    return total


def _select_forms(node: Node, on_false: AffineForm, on_true: AffineForm) -> AffineForm:
    """Keep the terms that both arms share, and add the arm's literal to each of the others."""
    predicate = _find_scalar_predicate(node)
    assert predicate
    literal = create_literal(predicate)
    shared = {term: x for term, x in on_false.items() if _are_equal(on_true.get(term), x)}
    change: AffineForm
    if (offset := on_false.get(((), _ONE))) is not None and ((), _ONE) not in shared:
        # Otherwise a sum of constants would double its terms at each branch.
        shared[(), _ONE] = offset
        change = {((literal,), _ONE): on_true.get(((), _ONE), 0.0) - offset}
    else:
        change = {}
    for arm, form in ((literal, on_true), (literal.negate(), on_false)):
        own = [(term, x) for term, x in form.items() if term not in shared]
        change = _add_forms(change, {((arm, *rest), source): x for (rest, source), x in own})
    return _add_forms(shared, change)


def _are_equal(first: np.ndarray | None, second: np.ndarray) -> bool:
    return first is second or (first is not None and np.array_equal(first, second))


def _scatter_forms(node: Node, vector: AffineForm, update: AffineForm) -> AffineForm | None:
    if _has_large_source(vector) or _has_large_source(update):
        return None
    indexes = _find_scatter_indexes(node)
    assert indexes is not None
    kept, added = {term: _densify(x, term[1]) for term, x in vector.items()}, {}
    for term in [term for term, x in kept.items() if node.kind == "scatter" and x[indexes].any()]:
        kept[term] = kept[term].copy()
        kept[term][indexes] = 0
    for term, coefficients in update.items():
        added[term] = np.zeros((node.size, term[1].size))
        added[term][indexes] = _densify(coefficients, term[1])
    return _add_forms(kept, added)


def _group_terms(terms: Collection[tuple[Activity, Node]]) -> list[list[tuple[Activity, Node]]]:
    groups = defaultdict(list)
    for term in terms:
        groups[term[1].shape, term[1].dtype, term[1].is_constant].append(term)
    return list(groups.values())


def _sum_weighted_rows(weights: Any, rows: Any) -> Any:
    return jnp.tensordot(weights, rows, 1)
