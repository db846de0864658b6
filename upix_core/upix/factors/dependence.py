"""Elementwise dependency analysis: the variable elements that each element of a node reads.

The result is conservative: an operation without a rule here makes all of its outputs depend on all
of its inputs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from upix.graph import Node, ancestors, apply, constant, evaluate
from upix.graph.host import ELEMENTWISE
from upix.graph.primitives.movements import ALL_MOVEMENTS, LOOKUPS
from upix.graph.rewriting.batching import move_labels

#: The indices of the variable elements on which a value depends.
type Scope = frozenset[int]

_EMPTY: Scope = frozenset()
# Above this many scope entries in one node, all of its elements get the same scope.
_MAX_ENTRIES = 2**22
_MAX_SCAN_LENGTH = 256
_STATIC_MOVEMENTS = ALL_MOVEMENTS - LOOKUPS


class Scopes(NamedTuple):
    """The scopes of a node's elements: `common` to all, plus each element's entry of `own`.

    `own` is None or an array of scopes, with the node's shape and a trailing context axis.
    """

    common: Scope = _EMPTY
    own: np.ndarray | None = None

    @property
    def whole(self) -> Scope:
        return self.common if self.own is None else self.common.union(*self.own.flat)


class Dependence:
    """Indexes the elements of `variables` in order, and propagates scopes through a graph.

    `given` has values for other variables, with a trailing context axis. In each context, an index
    computed only from them selects a single element.
    """

    def __init__(
        self, variables: Sequence[Node], given: Mapping[Node, np.ndarray] | None = None
    ) -> None:
        self.size = 0
        #: The indices of each variable's elements.
        self.slices: dict[Node, slice] = {}
        for node in variables:
            self.add(node)
        self._values = dict(given or {})
        self._known = set(self._values)
        self._reads: dict[Node, Any] = {}

    def add(self, variable: Node) -> None:
        """Index one more variable. No node analysed so far may depend on it."""
        self.slices[variable] = slice(self.size, self.size + variable.size)
        self.size += variable.size

    def reads(self, node: Node) -> Scopes:
        """Return the variable elements on which the elements of `node` depend."""
        for step in ancestors([node], self._reads):
            if step.is_constant or (step.op and self._known.issuperset(step.inputs)):
                self._known.add(step)
            self._reads[step] = self._derive(step)
        return self._reads[node]

    def scopes(self, node: Node) -> np.ndarray:
        """Return the scope of each flattened element of `node` in each context."""
        scopes = _expand(self.reads(node), node.shape)
        return scopes.reshape(node.size, scopes.shape[-1])

    def matrix(self, *nodes: Node) -> sparse.csr_array:
        """Return the incidence matrix: flattened elements of `nodes` × variable elements."""
        scopes = [scope for node in nodes for scope in _union_along(self.scopes(node), (1,)).flat]
        starts = np.cumsum([0, *map(len, scopes)])
        columns = np.fromiter(itertools.chain.from_iterable(scopes), np.intp, starts[-1])
        entries = (np.ones(len(columns), bool), columns, starts)
        return sparse.csr_array(entries, (len(scopes), self.size)).sorted_indices()

    def _derive(self, node: Node) -> Any:
        if node in self.slices:
            indices = range(self.size)[self.slices[node]]
            if len(indices) == 1:
                return Scopes(frozenset(indices))
            own = np.fromiter((frozenset((index,)) for index in indices), object)
            return Scopes(_EMPTY, own.reshape(*node.shape, 1))
        if not node.op or not node.size:
            return Scopes()
        inputs = [self._reads[source] for source in node.inputs]
        if node.kind == "pick":
            return (
                inputs[0] if isinstance(inputs[0], Scopes) else inputs[0][node.op.params["index"]]
            )
        if all(x.own is None for x in inputs):
            common = functools.reduce(_union, (x.common for x in inputs), _EMPTY)
            # Only operations that route their inputs separately can give a smaller scope.
            moves = node.size > 1 and node.kind in (*_STATIC_MOVEMENTS, *_SCATTERS)
            selects = node.kind == "select_n" and node.inputs[0] in self._known
            if not common or not (moves or selects):
                return Scopes(common)
        return self._apply_rule(node, inputs) or Scopes(_EMPTY.union(*(x.whole for x in inputs)))

    def _apply_rule(self, node: Node, inputs: list[Scopes]) -> Any:
        assert node.op
        kind, params = node.kind, node.op.params
        if node.op.body:
            return [self.reads(part) for part in node.op.body(node.inputs)]
        if kind == "select_n" and node.inputs[0] in self._known:
            selector = self._evaluate(node.inputs[0]).astype(int)
            cases = [_expand(x, node.shape) for x in inputs[1:]]
            return _simplify(_EMPTY, np.choose(selector, cases, mode="clip"))
        if kind in ELEMENTWISE:
            return _elementwise(inputs, node.shape)
        if kind in _STATIC_MOVEMENTS:
            return _movement_rule(node, inputs)
        if kind in LOOKUPS:
            return self._gather_rule(node, inputs)
        if kind in _SCATTERS and node.inputs[1].is_constant:
            return _scatter_rule(node, inputs)
        if kind == "searchsorted":
            return _elementwise([Scopes(inputs[0].whole), inputs[1]], node.shape)
        if kind == "dot_general":
            return _dot_rule(node, inputs)
        if kind.startswith(("reduce_", "argm")) and "axes" in params:
            return _map_scopes(inputs[0], lambda own: _union_along(own, params["axes"]), node.shape)
        if kind.startswith("cum"):
            return _map_scopes(inputs[0], functools.partial(_scan_union, **params), node.shape)
        if kind in ("cholesky", "triangular_solve"):
            reduced = [_reduce(x, (-3, -2)) for x in inputs]
            return _elementwise(reduced, node.shape)
        return None

    def _gather_rule(self, node: Node, inputs: list[Scopes]) -> Scopes:
        assert node.op
        operand, *indices = node.inputs
        if self._known.issuperset(indices):
            return _movement_rule(node, inputs[:1], [self._evaluate(index) for index in indices])
        if node.kind == "gather":
            dims = node.op.params["dimension_numbers"]
            axes = dims.start_index_map
            starts = _reduce(inputs[1], (-2,))
            if starts.own is not None:
                own = np.expand_dims(starts.own[..., 0, :], dims.offset_dims)
                starts = Scopes(starts.common, own)
            index_reads = [starts]
        else:
            axes = [axis for axis, size in enumerate(node.shape) if size < operand.shape[axis]]
            index_reads = [Scopes(x.whole) for x in inputs[1:]]
        any_element = _elementwise([_reduce(inputs[0], axes)], operand.shape)
        zeros = [np.zeros((*index.shape, 1), int) for index in indices]
        return _elementwise([_movement_rule(node, [any_element], zeros), *index_reads], node.shape)

    def _evaluate(self, node: Node) -> np.ndarray:
        return evaluate([node], self._values)[0]


_SCATTERS = ("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")


def _union(first: Scope, second: Scope) -> Scope:
    if first is second or not second:
        return first
    return first | second if first else second


_unions = np.frompyfunc(_union, 2, 1)


def _count_entries(own: np.ndarray) -> int:
    return sum(map(len, own.flat))


def _expand(reads: Scopes, shape: tuple[int, ...]) -> np.ndarray:
    """Return the full scope of each element."""
    common = np.full((1,) * (len(shape) + 1), reads.common, object)
    scopes = common if reads.own is None else _unions(reads.own, common)
    return np.broadcast_to(scopes, (*shape, scopes.shape[-1]))


def _union_along(own: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Return the union of the scopes along `axes`, which are kept with length one."""
    axes = [axis % own.ndim for axis in axes]
    kept = [1 if axis in axes else size for axis, size in enumerate(own.shape)]
    if tuple(kept) == own.shape:
        return own
    rows = np.moveaxis(own, axes, range(-len(axes), 0)).reshape(math.prod(kept), -1)
    return np.fromiter((_EMPTY.union(*row) for row in rows.tolist()), object).reshape(kept)


def _reduce(reads: Scopes, axes: Sequence[int]) -> Scopes:
    return reads if reads.own is None else _simplify(reads.common, _union_along(reads.own, axes))


def _simplify(common: Scope, own: np.ndarray) -> Scopes:
    return Scopes(_union(common, own.item())) if own.size == 1 else Scopes(common, own)


def _map_scopes(reads: Scopes, rule: Callable[..., np.ndarray], shape: tuple[int, ...]) -> Scopes:
    if reads.own is None:
        return reads
    return _simplify(reads.common, rule(reads.own).reshape(*shape, -1))


def _scan_union(own: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    if own.shape[axis] > _MAX_SCAN_LENGTH:
        return np.broadcast_to(_union_along(own, (axis,)), own.shape)
    flip = (lambda x: np.flip(x, axis)) if reverse else (lambda x: x)
    return flip(_unions.accumulate(flip(own), axis))


def _elementwise(inputs: Sequence[Scopes], shape: tuple[int, ...]) -> Scopes:
    """Return for each element the union of the scopes of that element in all `inputs`."""
    common = functools.reduce(_union, (x.common for x in inputs))
    parts = list({id(x.own): x.own for x in inputs if x.own is not None}.values())
    if not parts:
        return Scopes(common)
    size = math.prod(shape)
    if len(parts) > 1 and sum(_count_entries(x) * size // x.size for x in parts) > _MAX_ENTRIES:
        return Scopes(common.union(*(scope for part in parts for scope in part.flat)))
    own = functools.reduce(_unions, parts)
    full = (*shape, own.shape[-1])
    return _simplify(common, own if own.shape == full else np.broadcast_to(own, full))


def _movement_rule(node: Node, inputs: Sequence[Scopes], indices: Sequence[np.ndarray] = ()) -> Any:
    """Apply a data-movement operation to element indices, to find each output's source."""
    common = frozenset.intersection(*(x.common for x in inputs))
    if all(x.own is None and x.common == common for x in inputs):
        return Scopes(common)
    pairs = zip(inputs, node.inputs, strict=False)
    extras = [(Scopes(x.common - common, x.own), source.shape) for x, source in pairs]
    if sum(len(x.common) * math.prod(shape) for x, shape in extras) > _MAX_ENTRIES:
        return None
    parts = [_expand(*pair) for pair in extras]
    offsets = zip(itertools.accumulate((x.size for x in parts), initial=0), parts, strict=False)
    labels = [start + np.arange(x.size, dtype=float).reshape(x.shape) for start, x in offsets]
    scopes = np.concatenate([part.ravel() for part in parts])

    def look_up(sources: np.ndarray) -> Scopes:
        # An out-of-bounds gather returns a fill value, for which any scope is valid.
        sources = np.nan_to_num(sources).clip(0, len(scopes) - 1).astype(int)
        return _simplify(common, scopes[sources])

    sources = move_labels(node, *labels, *indices)
    return list(map(look_up, sources)) if isinstance(node.aval, tuple) else look_up(sources)


def _scatter_rule(node: Node, inputs: Sequence[Scopes]) -> Scopes:
    assert node.op
    operand, indices, updates = node.inputs
    dims, mode = node.op.params["dimension_numbers"], node.op.params["mode"]
    labels = constant(np.arange(operand.size).reshape(operand.shape))
    targets = apply(_find_targets, labels, indices, static=(dims, updates.shape, mode)).value
    old, new = _expand(inputs[0], operand.shape), _expand(inputs[2], updates.shape)
    merged = [set().union(*scopes) for scopes in old.reshape(operand.size, -1)]
    for target, scopes in zip(targets.flat, new.reshape(-1, new.shape[-1]), strict=True):
        if target >= 0:
            merged[target].update(*scopes)
    return _simplify(_EMPTY, np.fromiter(map(frozenset, merged), object).reshape(*node.shape, 1))


def _find_targets(dims: Any, shape: tuple[int, ...], mode: Any, labels: Any, indices: Any) -> Any:
    """Return each scatter update's target index, or -1 if dropped, by the transposed gather."""
    window = iter(shape[axis] for axis in dims.update_window_dims)
    single = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    sizes = [1 if axis in single else next(window) for axis in range(labels.ndim)]
    transposed = jax.lax.GatherDimensionNumbers(*dims)
    return jax.lax.gather(labels, indices, transposed, sizes, mode=mode, fill_value=-1)


def _dot_rule(node: Node, inputs: Sequence[Scopes]) -> Scopes:
    assert node.op
    summed, batch = node.op.params["dimension_numbers"]

    def to_blocks(side: int, array: np.ndarray) -> np.ndarray:
        """Reshape `array` to (batch, free, contracted, context)."""
        shape = node.inputs[side].shape
        free = [axis for axis in range(len(shape)) if axis not in (*summed[side], *batch[side])]
        groups = (batch[side], free, summed[side])
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        return array.transpose(*itertools.chain(*groups), -1).reshape(*sizes, array.shape[-1])

    sides = []
    for side, reads in enumerate(inputs):
        other = node.inputs[1 - side]
        if reads.own is None:
            sides.append(reads)
            continue
        own = to_blocks(side, reads.own)
        if other.is_constant and 2 * np.count_nonzero(other.value) <= other.size:
            own = _union_along(own, (-1,))[..., 0]
            used = to_blocks(1 - side, other.value[..., None] != 0)
            unions = (
                _EMPTY.union(*row[mask])
                for rows, masks in zip(own, used[..., 0], strict=True)
                for row in rows
                for mask in masks
            )
            own = np.fromiter(unions, object).reshape(*own.shape[:2], -1, 1)
        else:
            own = _union_along(own, (2,))
        sides.append(_simplify(reads.common, own.swapaxes(1, 2) if side else own))
    left, right = (np.broadcast_to(0, (*x.shape, 1)) for x in node.inputs)
    product = _elementwise(sides, (*to_blocks(0, left).shape[:2], to_blocks(1, right).shape[1]))
    return _map_scopes(product, lambda own: own, node.shape)
