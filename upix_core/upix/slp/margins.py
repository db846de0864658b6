"""Constraint violations: penalties that lead a sampler into a region of small prior mass.

Each is derived from the graph, element by element. Any penalty that is zero where the likelihood is
positive leaves the evidence exact, so the rules need only point the way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.graph import (
    ELEMENTWISE,
    Node,
    ancestors,
    apply,
    broadcast_node,
    constant,
    inline_bodies,
    map_elementwise,
    rewrite,
    take_row,
)
from upix.graph.primitives.callbacks import CALLBACKS
from upix.graph.primitives.movements import MOVEMENTS
from upix.graph.recording.derivation import rebuild
from upix.graph.recording.movement import derive_movement, get_moved_inputs
from upix.staging.sentinels import is_indicator
from upix.staging.statements import Guard

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_PASS_THROUGH = (
    "reduce_sum", "add", "sub", "neg", "broadcast_in_dim", "convert_element_type", "reshape",
)  # fmt: skip
_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
# The distance to a change that no move can make, so that the other side of an "or" must count.
_UNREACHABLE = 1e30
# A larger gap is that of a sentinel or an overflow, and no distance.
_MAX_GAP = 1e29
_MAX_DEPTH = 50
# Outside these ranges of its argument, a function has underflowed or rounded to its limit.
_UNSATURATED_RANGES = {
    "exp": (-700.0, np.inf), "logistic": (-700.0, 36.0), "erfc": (-5.8, 26.0), "erf": (-5.8, 5.8),
    "tanh": (-18.0, 18.0),
}  # fmt: skip

#: An array that broadcasts to the shape of the node that it describes. None means zero.
type _Distance = Node | None


def has_hard_constraint(log_prob: Node) -> bool:
    """Return whether a term of `log_prob` is minus infinity where a condition fails."""
    return any(
        is_indicator(term.inputs[0])
        if term.kind == "log"
        else term.kind == "select_n" and any(map(_has_infinite_element, term.inputs))
        for term in _list_terms(log_prob)
    )


def _list_terms(log_prob: Node) -> dict[Node, bool]:
    """Return the nodes of which `log_prob` is a weighted sum, and whether each is subtracted."""
    stack, terms, seen = [(log_prob, False)], {}, set()
    while stack:
        node, is_negated = stack.pop()
        if node in seen or node.is_constant:
            continue
        seen.add(node)
        factors = [x.value for x in node.inputs if x.is_constant and node.kind in ("mul", "div")]
        if factors:
            stack += [(x, is_negated != (factors[0].sum() < 0)) for x in node.inputs]
        elif node.kind in _PASS_THROUGH:
            stack += [(x, is_negated) for x in node.inputs[:-1]]
            stack.append((node.inputs[-1], is_negated != (node.kind in ("neg", "sub"))))
        else:
            terms[node] = is_negated
    return terms


def build_plateau_distances(log_probs: Iterable[Node]) -> list[Node]:
    """Return, for terms that can be locally constant, the distance to where they vary.

    For a choice between two constants, it is the distance to the one of higher likelihood.
    """
    margins, distances = Margins(_UNREACHABLE, counts_steps=False), []
    for log_prob in margins.prepare(log_probs):
        for term, is_negated in _list_terms(log_prob).items():
            is_choice = term.kind == "select_n" and term.inputs[0].dtype == bool
            if term.dtype == bool:
                distances.append(margins.measure_to_outcome(term, not is_negated))
            elif is_choice and all(case.is_constant for case in term.inputs[1:]):
                is_higher = np.sum(term.inputs[2].value) > np.sum(term.inputs[1].value)
                outcome = bool(is_higher != is_negated)
                distances.append(margins.measure_to_outcome(term.inputs[0], outcome))
            elif distance := margins.measure_to_change(term):
                distances.append(distance)
    return [map_elementwise(_drop_unreachable, x) for x in distances if not x.is_constant]


class Margins:
    """Builds violations. `flat_penalty` is that of a failure for which the graph gives no distance.

    With a penalty of zero, a point of zero likelihood and zero violation is one whose distance from
    the region is unknown. Without `counts_steps`, a step between constants counts as no change.
    """

    def __init__(self, flat_penalty: float = 1.0, counts_steps: bool = True) -> None:
        self._flat_penalty, self._counts_steps = flat_penalty, counts_steps
        self._rebuilt: dict[Node, Node] = {}
        self._to_finite: dict[Node, _Distance] = {}
        self._to_change: dict[Node, _Distance] = {}
        self._to_outcome: dict[tuple[Node, bool], Node] = {}

    def prepare(self, outputs: Iterable[Node]) -> list[Node]:
        """Return `outputs` in terms of the operations that have rules."""
        return rewrite(inline_bodies(list(outputs)), _rebuild_unstacked, self._rebuilt)

    def build_guard_violation(self, guard: Guard) -> Node:
        """Return zero where `guard` holds, and elsewhere a positive distance from where it does."""
        if guard.condition.dtype == bool:
            return self.measure_to_outcome(guard.condition, bool(guard.outcome))
        value = guard.condition
        if value.kind == "convert_element_type" and value.inputs[0].dtype.kind == "f":
            value = value.inputs[0]
        outcome = constant(guard.outcome)
        return map_elementwise(_compute_gap, guard.holds, value, outcome, 0.0, self._flat_penalty)

    def build_site_violation(self, log_prob: Node) -> Node:
        """Return zero where `log_prob` is finite, and elsewhere a distance from where it is."""
        (log_prob,) = self.prepare([log_prob])
        for node in ancestors([log_prob], self._to_finite):
            is_real = not isinstance(node.aval, tuple) and node.dtype.kind == "f" and node.size
            self._to_finite[node] = self._measure_to_finite(node) if is_real else None
        return self._get_finiteness_violation(log_prob)

    def _get_finiteness_violation(self, node: Node) -> Node:
        distance = self._to_finite.get(node) or 0.0
        return map_elementwise(_penalize_nonfinite, node, distance, self._flat_penalty)

    def _measure_to_finite(self, node: Node) -> _Distance:
        """Return the distance to where `node` is finite, given those of its ancestors."""
        kind, inputs = node.kind, node.inputs
        parts = [self._to_finite[source] for source in inputs]
        if node.is_constant:
            is_finite = np.isfinite(node.value)
            return None if is_finite.all() else constant(np.where(is_finite, 0.0, _UNREACHABLE))
        if kind in ("log", "log1p", "sqrt"):
            argument, bound = inputs[0], -float(kind == "log1p")
            to_change = self.measure_to_change(argument) or 0.0
            return map_elementwise(_measure_to_domain, argument, bound, to_change, parts[0] or 0.0)
        if not any(parts):
            return None
        if kind in MOVEMENTS:
            return _move_distances(node, parts)
        if kind in _REDUCTIONS:
            combine = jnp.min if kind == "reduce_max" else jnp.sum
            return _reduce_distance(node, combine, self._get_finiteness_violation(inputs[0]))
        if kind == "select_n" and inputs[0].dtype == bool:
            return self._measure_selection_to_finite(*inputs)
        if kind not in ELEMENTWISE:
            return None
        total = _combine_distances(jnp.add, filter(None, parts))
        return map_elementwise(_keep_nonfinite, node, total)

    def _measure_selection_to_finite(self, condition: Node, *cases: Node) -> Node:
        if terms := _match_logaddexp(condition, cases[1]):
            return _combine_distances(jnp.minimum, map(self._get_finiteness_violation, terms))
        # One case must be both selected and finite.
        distances = map(self._get_finiteness_violation, cases)
        totals = [
            map_elementwise(jnp.add, self.measure_to_outcome(condition, bool(outcome)), distance)
            for outcome, distance in enumerate(distances)
        ]
        return _combine_distances(jnp.minimum, totals)

    def measure_to_change(self, node: Node, depth: int = 0) -> _Distance:
        """Return the distance to where `node` is not locally constant, as it is under a clamp."""
        if node.is_constant:
            return constant(_UNREACHABLE)
        if node not in self._to_change:
            is_plain = depth < _MAX_DEPTH and not isinstance(node.aval, tuple) and node.size
            self._to_change[node] = self._derive_to_change(node, depth + 1) if is_plain else None
        return self._to_change[node]

    def _derive_to_change(self, node: Node, depth: int) -> _Distance:
        kind, inputs = node.kind, node.inputs
        measure = functools.partial(self.measure_to_change, depth=depth)
        if node.dtype == bool:
            sides = (self.measure_to_outcome(node, outcome, depth) for outcome in (False, True))
            return _combine_distances(jnp.add, sides)
        if kind in MOVEMENTS:
            return _move_distances(node, list(map(measure, get_moved_inputs(node))))
        if kind in _REDUCTIONS:
            if not (distance := measure(inputs[0])):
                return None
            if kind != "reduce_prod":
                return _reduce_distance(node, jnp.min, distance)
            return _reduce_distance(node, jnp.sum, map_elementwise(_keep_zero, inputs[0], distance))
        if kind not in ELEMENTWISE:
            return None
        parts = list(map(measure, inputs))
        filled = [part or constant(0.0) for part in parts]
        if kind in _UNSATURATED_RANGES:
            to_finite, limits = self._to_finite.get(inputs[0]) or 0.0, _UNSATURATED_RANGES[kind]
            return map_elementwise(_measure_to_range, inputs[0], *limits, filled[0], to_finite)
        if not any(parts):
            return None
        if kind in ("max", "min"):
            return map_elementwise(_measure_extremum, node, *inputs, *filled)
        if kind == "clamp":
            return map_elementwise(_measure_to_range, inputs[1], *inputs[::2], filled[1], 0.0)
        if kind == "select_n" and inputs[0].dtype == bool:
            return map_elementwise(_measure_selection, self._counts_steps, *inputs, *filled)
        if kind == "mul":
            # A zero factor makes the product constant, whatever the other does.
            flat = [x for x, part in zip(inputs, parts, strict=True) if part]
            has_zero = not all(x.is_constant and x.value.all() for x in flat)
            return map_elementwise(_measure_product, *inputs, *filled) if has_zero else None
        if kind == "div" and parts[0]:
            return map_elementwise(_measure_product, inputs[0], 1.0, *filled)
        return _combine_distances(jnp.minimum, filled) if all(parts) else None

    def measure_to_outcome(self, node: Node, expected: bool, depth: int = 0) -> Node:
        """Return the distance to where the Boolean `node` equals `expected`."""
        if node.is_constant:
            return constant(np.where(node.value == expected, 0.0, _UNREACHABLE))
        if (node, expected) not in self._to_outcome:
            is_derived = depth < _MAX_DEPTH and node.op and all(x.size for x in node.inputs)
            distance = self._derive_to_outcome(node, expected, depth + 1) if is_derived else None
            holds = node if expected else map_elementwise(jnp.logical_not, node)
            flat = distance or map_elementwise(jnp.where, holds, 0.0, self._flat_penalty)
            self._to_outcome[node, expected] = flat
        return self._to_outcome[node, expected]

    def _derive_to_outcome(self, node: Node, expected: bool, depth: int) -> _Distance:
        kind, inputs = node.kind, node.inputs
        measure = functools.partial(self.measure_to_outcome, expected=expected, depth=depth)
        if kind in MOVEMENTS:
            return _move_distances(node, list(map(measure, get_moved_inputs(node))))
        holds = node if expected else map_elementwise(jnp.logical_not, node)
        if not isinstance(inputs[0].aval, tuple) and inputs[0].dtype != bool:
            is_nan_test = kind in _COMPARISONS and inputs[0] is inputs[1]
            if kind == "is_finite" or is_nan_test or any(map(_is_infinite, inputs)):
                operand = next(source for source in inputs if not source.is_constant)
                distance = self._to_finite.get(operand) or 0.0
                return map_elementwise(_penalize_failure, holds, distance, self._flat_penalty)
            # A callback may be constant around a region, so that its gap shows nothing.
            is_opaque = not self._flat_penalty and any(
                x.kind in CALLBACKS for x in ancestors(inputs)
            )
            if kind not in _COMPARISONS or is_opaque:
                return None
            parts = [self.measure_to_change(source, depth) for source in inputs]
            to_change = _combine_distances(jnp.minimum, filter(None, parts)) if all(parts) else 0.0
            return map_elementwise(_compute_gap, holds, *inputs, to_change, self._flat_penalty)
        if kind == "not":
            return measure(inputs[0], expected=not expected)
        if kind in ("and", "or"):
            combine = jnp.add if (kind == "and") == expected else jnp.minimum
            return _combine_distances(combine, map(measure, inputs))
        if kind in ("reduce_and", "reduce_or"):
            reduce = jnp.sum if (kind == "reduce_and") == expected else jnp.min
            return _reduce_distance(node, reduce, measure(inputs[0]))
        return None


def _rebuild_unstacked(node: Node, inputs: list[Node]) -> Node:
    """Rebuild `node` on `inputs`, as a row lookup if it is a part of an unpacked array."""
    assert node.op
    if node.kind == "pick" and (call := inputs[0]).kind == "unstack" and not call.op.params["axis"]:  # type: ignore[union-attr]
        return take_row(call.inputs[0], node.op.params["index"])
    return rebuild(node, inputs)


def _has_infinite_element(node: Node) -> bool:
    return node.is_constant and bool(np.isinf(node.value).any())


def _is_infinite(node: Node) -> bool:
    return node.is_constant and bool(np.isinf(node.value).all())


def _match_logaddexp(condition: Node, if_true: Node) -> tuple[Node, ...]:
    """Return a and b if a selection is `where(isnan(a - b), a + b, ...)`, as `logaddexp` makes."""
    is_nan_test = condition.kind == "ne" and condition.inputs[0] is condition.inputs[1]
    is_match = (
        is_nan_test and if_true.kind == "add" and condition.inputs[0].inputs == if_true.inputs
    )
    return if_true.inputs if is_match else ()


def _combine_distances(combine: Callable[..., Any], distances: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(map_elementwise, combine), distances)


def _move_distances(node: Node, distances: list[_Distance]) -> _Distance:
    moved = distances[: len(get_moved_inputs(node))]
    if not any(moved):
        return None
    arrays = [distance or constant(0.0) for distance in moved]
    if not all(index.is_constant for index in node.inputs[len(moved) :]):
        # Another index may find another element, at a distance that is unknown.
        arrays = [map_elementwise(_drop_unreachable, array) for array in arrays]
    return derive_movement(node, arrays)


def _reduce_distance(node: Node, reduce: Callable[..., Any], distance: Node) -> Node:
    assert node.op
    array = broadcast_node(distance, node.inputs[0].shape)
    return apply(_reduce_array, array, static=(reduce, tuple(node.op.params["axes"])))


def _reduce_array(reduce: Callable[..., Any], axes: tuple[int, ...], array: Any) -> Any:
    return reduce(array, axes)


def _compute_gap(holds: Any, left: Any, right: Any, to_change: Any, flat_penalty: Any) -> Any:
    # A strict inequality fails at a distance of zero, too.
    min_gap = 1e-9 * (flat_penalty > 0) if left.dtype.kind == "f" else 0.5
    gap = jnp.abs(left - right.astype(float)) + min_gap
    return jnp.where(holds, 0.0, jnp.where(gap < _MAX_GAP, gap + to_change, flat_penalty))


def _penalize_failure(holds: Any, distance: Any, flat_penalty: Any) -> Any:
    is_known = (distance > 0) & (distance < jnp.inf)
    return jnp.where(holds, 0.0, jnp.where(is_known, distance, flat_penalty))


def _penalize_nonfinite(value: Any, distance: Any, flat_penalty: Any) -> Any:
    return _penalize_failure(jnp.isfinite(value), distance, flat_penalty)


def _keep_nonfinite(value: Any, distance: Any) -> Any:
    return jnp.where(jnp.isfinite(value), 0.0, distance)


def _keep_zero(value: Any, distance: Any) -> Any:
    return jnp.where(value == 0, distance, 0.0)


def _drop_unreachable(distance: Any) -> Any:
    return jnp.where(distance < _UNREACHABLE, distance, 0.0)


def _measure_to_domain(value: Any, bound: Any, to_change: Any, to_finite: Any) -> Any:
    return jnp.where(value <= bound, bound - value + to_change, _keep_nonfinite(value, to_finite))


def _measure_to_range(value: Any, low: Any, high: Any, to_change: Any, to_finite: Any) -> Any:
    excess = jnp.abs(value - jnp.clip(value, low, high)) + to_change
    return jnp.where(jnp.isfinite(value), excess, to_finite)


def _measure_extremum(extremum: Any, left: Any, right: Any, to_left: Any, to_right: Any) -> Any:
    """One operand must both be the extremum and vary."""
    return jnp.fmin(jnp.abs(left - extremum) + to_left, jnp.abs(right - extremum) + to_right)


def _measure_selection(
    counts_steps: Any,
    condition: Any,
    if_false: Any,
    if_true: Any,
    to_flip: Any,
    to_false: Any,
    to_true: Any,
) -> Any:
    """The selected case must vary, or the condition must flip to a case of another value."""
    to_selected = jnp.where(condition, to_true, to_false)
    to_other = jnp.where(condition, to_false, to_true)
    is_change = (counts_steps > 0) & (if_false != if_true)
    return jnp.minimum(to_selected, to_flip + jnp.where(is_change, 0.0, to_other))


def _measure_product(left: Any, right: Any, to_left: Any, to_right: Any) -> Any:
    to_nonzero = _keep_zero(left, to_left) + _keep_zero(right, to_right)
    return jnp.where((left == 0) | (right == 0), to_nonzero, jnp.minimum(to_left, to_right))
