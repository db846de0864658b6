"""Symbolic analysis of a graph: which nodes are affine in x, and which are monomials.

A form is a sparse matrix with one row per element of a node. An affine form times (1, x) gives the
node. A logarithmic form times (1, log x, log(1 − x)) gives its log.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from upix.graph import ALL_MOVEMENTS, Node, ancestors, evaluate

type Form = sparse.csr_array

#: A finite substitute for log 0, so that its product with a zero probability is zero.
LOG_ZERO = -1e30

_DATA_MOVEMENT = ALL_MOVEMENTS | {"convert_element_type", "copy", "select_n"}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "abs": 1.0}


class _Analyzer:
    """Computes the form of a node that depends on the vector `x`, or None if it has none."""

    def __init__(self, x: Node, width: int) -> None:
        self._count, self._width = x.size, width
        self._forms: dict[Node, Form | None] = {x: sparse.eye_array(x.size, width, k=1).tocsr()}

    def __call__(self, node: Node) -> Form | None:
        if node.is_constant:
            return self._make_constant(node.value.ravel().astype(float))
        for step in ancestors([node], self._forms):
            if step.op and not isinstance(step.aval, tuple):
                source = step.inputs[0] if step.kind == "pick" else step
                if source.kind in _DATA_MOVEMENT:
                    self._forms[step] = self._apply_movement(step, source.inputs)
                else:
                    self._forms[step] = self._apply_arithmetic(step)
        return self._forms.get(node)

    def _make_constant(self, values: np.ndarray) -> Form | None:
        rows = np.arange(len(values))
        return sparse.csr_array((values, (rows, 0 * rows)), shape=(len(values), self._width))

    def _apply_arithmetic(self, node: Node) -> Form | None:
        raise NotImplementedError

    def _apply_movement(self, node: Node, inputs: Sequence[Node]) -> Form | None:
        """Apply the operation to row indices, to find the source row of each element."""
        data = [x for x in dict.fromkeys(inputs) if x.dtype == np.float64]
        forms = [self(x) for x in data]
        fixed_indices = all(x.is_constant or x.dtype == np.float64 for x in inputs)
        if node.dtype != np.float64 or not fixed_indices or any(form is None for form in forms):
            return None
        starts = np.cumsum([0.0, *(x.size for x in data)])
        pairs = zip(data, starts, strict=False)
        indices = {x: (start + np.arange(x.size)).reshape(*x.shape, 1) for x, start in pairs}
        rows = evaluate([node], indices)[0].ravel()
        stacked = forms[0] if len(forms) == 1 else sparse.vstack(forms, format="csr")
        return None if np.isnan(rows).any() else stacked[rows.astype(int)]  # type: ignore[index]

    def _combine(
        self, node: Node, sources: Sequence[Node], function: Callable[..., Form]
    ) -> Form | None:
        """Return `function` of the forms of `sources`, each broadcast to the shape of `node`."""
        forms = []
        for source in sources:
            if (form := self(source)) is None:
                return None
            same = source.shape == node.shape
            forms.append(form if same else form[_broadcast_flat(_index_elements(source), node)])
        return function(*forms)

    def _scale(self, node: Node, source: Node, factors: Any) -> Form | None:
        scaling = sparse.diags_array(_broadcast_flat(factors, node).astype(float)).tocsr()
        return self._combine(node, [source], lambda form: scaling @ form)


class AffineAnalyzer(_Analyzer):
    def __init__(self, x: Node) -> None:
        super().__init__(x, 1 + x.size)

    def _apply_arithmetic(self, node: Node) -> Form | None:
        assert node.op
        first, last = node.inputs[0], node.inputs[-1]
        fixed, free = (first, last) if first.is_constant else (last, first)
        match node.kind:
            case "add":
                return self._combine(node, node.inputs, lambda a, b: a + b)
            case "sub":
                return self._combine(node, node.inputs, lambda a, b: a - b)
            case "neg":
                return self._scale(node, first, -1.0)
            case "mul" if fixed.is_constant:
                return self._scale(node, free, fixed.value)
            case "div" if last.is_constant:
                return self._scale(node, first, 1 / last.value)
            case "reduce_sum":
                axes = node.op.params["axes"]
                terms = np.moveaxis(_index_elements(first), axes, range(-len(axes), 0))
                return self._sum_elements(first, terms.reshape(node.size, -1), 1.0)
            case "dot_general" if fixed.is_constant:
                left, right = _index_dot_operands(node)
                terms, weights = (right, left) if first.is_constant else (left, right)
                return self._sum_elements(free, terms, fixed.value.ravel()[weights])
        return None

    def _sum_elements(self, source: Node, terms: np.ndarray, weights: Any) -> Form | None:
        """Return, for each row of `terms`, the weighted sum of those elements of `source`."""
        if (form := self(source)) is None:
            return None
        starts = np.arange(len(terms) + 1) * terms.shape[1]
        entries = np.broadcast_to(weights, terms.shape).astype(float).ravel()
        matrix = sparse.csr_array((entries, terms.ravel(), starts), (len(terms), source.size))
        return matrix @ form


class MonomialAnalyzer(_Analyzer):
    def __init__(self, x: Node) -> None:
        super().__init__(x, 1 + 2 * x.size)

    def _make_constant(self, values: np.ndarray) -> Form | None:
        if not (values >= 0).all():
            return None
        with np.errstate(divide="ignore"):
            return super()._make_constant(np.maximum(np.log(values), LOG_ZERO))

    def _apply_arithmetic(self, node: Node) -> Form | None:
        assert node.op
        first, last = node.inputs[0], node.inputs[-1]
        match node.kind:
            case "mul":
                return self._combine(node, node.inputs, lambda a, b: a + b)
            case "div":
                return self._combine(node, node.inputs, lambda a, b: a - b)
            case "pow" if last.is_constant:
                return self._scale(node, first, last.value)
            case "integer_pow":
                return self._scale(node, first, node.op.params["y"])
            case kind if kind in _POWERS:
                return self._scale(node, first, _POWERS[kind])
            case "sub" if first.is_constant and (first.value == 1).all():
                return self._combine(node, [last], self._take_complement)
        return None

    def _take_complement(self, form: Form) -> Any:
        """Return the form of 1 − p, if each element of p is a constant, an x or a 1 − x."""
        form = form.copy()
        form.eliminate_zeros()
        offsets, atoms = form[:, [0]].toarray().ravel(), form[:, 1:]
        counts = np.diff(atoms.indptr)
        if (counts > 1).any() or (atoms.data != 1).any() or offsets[counts > 0].any():
            return None
        fixed = self._make_constant(np.where(counts > 0, 1.0, -np.expm1(offsets)))
        columns = 1 + (atoms.indices + self._count) % (2 * self._count)
        swapped = sparse.csr_array((atoms.data, columns, atoms.indptr), shape=form.shape)
        return None if fixed is None else fixed + swapped


def _index_elements(node: Node) -> np.ndarray:
    return np.arange(node.size).reshape(node.shape)


def _broadcast_flat(array: Any, node: Node) -> np.ndarray:
    return np.broadcast_to(array, node.shape).ravel()


def _index_dot_operands(node: Node) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each element of a dot product, the indices of its operands on each side."""
    assert node.op
    sides = []
    dimensions = node.op.params["dimension_numbers"]
    for source, summed, batch in zip(node.inputs, *dimensions, strict=True):
        free = [axis for axis in range(len(source.shape)) if axis not in (*summed, *batch)]
        sizes = [math.prod(source.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        sides.append(_index_elements(source).transpose(*batch, *free, *summed).reshape(sizes))
    left, right = np.broadcast_arrays(sides[0][:, :, None], sides[1][:, None])
    return left.reshape(node.size, -1), right.reshape(node.size, -1)
