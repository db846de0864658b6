"""Merging the values that two arms of a branch have computed."""

from __future__ import annotations

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.graph import Node, Symbol, apply
from upix.graph.recording.tracer import as_node
from upix.merging.activity import build_conjunction, create_literal
from upix.staging.distribution import StagedDistribution

#: For each merged node: the predicate, the node where it is true, and the node where it is false.
type Selections = dict[Node, tuple[Node, Node, Node]]

_NUMERIC_TYPES = (int, float, complex, np.number, np.bool_, jax.Array)


class IncompatibleValuesError(Exception):
    """Two values differ in structure, shape or a part that is not numeric."""


def select_value(predicate: Node, on_true: Any, on_false: Any, selections: Selections) -> Any:
    """Return the value that is `on_true` where `predicate` holds, and `on_false` elsewhere.

    A scalar is broadcast to the shape of the other value, as the start of a sum is. `selections`
    gains each node that is created.

    Raises:
        IncompatibleValuesError: No one value can stand for both.
    """
    if on_true is on_false:
        return on_true
    if type(on_true) is type(on_false) is bool:
        literal = create_literal(predicate)
        return Symbol(build_conjunction((literal if on_true else literal.negate(),)))
    if _is_numeric(on_true) and _is_numeric(on_false):
        nodes = as_node(on_true), as_node(on_false)
        if nodes[0] is nodes[1]:
            return on_true
        return Symbol(_select_node(predicate, *nodes, selections))
    if type(on_true) is not type(on_false):
        raise IncompatibleValuesError
    if isinstance(on_true, dist.Distribution):
        first, second = map(StagedDistribution.of, (on_true, on_false))
        if first.form != second.form:
            raise IncompatibleValuesError
        pairs = zip(first.parameters, second.parameters, strict=True)
        parameters = tuple(_select_node(predicate, *pair, selections) for pair in pairs)
        return StagedDistribution(first.form, parameters).build()
    if isinstance(on_true, dict) and on_true.keys() == on_false.keys():
        merged = copy.copy(on_true)
        for key, part in on_true.items():
            merged[key] = select_value(predicate, part, on_false[key], selections)
        return merged
    if isinstance(on_true, list | tuple) and len(on_true) == len(on_false):
        pairs = zip(on_true, on_false, strict=True)
        parts = [select_value(predicate, *pair, selections) for pair in pairs]
        return getattr(on_true, "_make", type(on_true))(parts)
    if isinstance(on_true, str | range) and on_true == on_false:
        return on_true
    raise IncompatibleValuesError


def _is_numeric(value: Any) -> bool:
    is_array = type(value) is np.ndarray and value.dtype.kind in "biufc"
    return is_array or isinstance(value, _NUMERIC_TYPES)


def _select_node(predicate: Node, on_true: Node, on_false: Node, selections: Selections) -> Node:
    if on_true is on_false:
        return on_true
    if on_true.shape and on_false.shape and on_true.shape != on_false.shape:
        raise IncompatibleValuesError
    merged = apply(jnp.where, predicate, on_true, on_false)
    selections[merged] = predicate, on_true, on_false
    return merged
