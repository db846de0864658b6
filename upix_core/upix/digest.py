"""Digests that are equal in every process: of an SLP with its data, and of a strategy."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import re
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.extend.core as jex
import numpy as np

from upix.graph import Node, ancestors
from upix.slp.slp import SLP
from upix.staging.statements import Site

_PLAIN = (bool, int, float, complex, str, bytes, range, enum.Enum, np.dtype, re.Pattern)
_digests: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def digest_slp(slp: SLP) -> str:
    """Covers all that an SLP computes, but not where its source stands or how that is written."""
    parts = [
        (s.name, s.role, s.log_prob) if isinstance(s, Site) else s.nodes for s in slp.statements
    ]
    return digest((slp.path, slp.ending, parts))


def digest(value: Any) -> str:
    """Covers data, containers, graphs and functions. Of any other object only the type counts."""
    return hashlib.sha256(repr(_canonicalize(value)).encode()).hexdigest()[:32]


def _canonicalize(value: Any) -> Any:
    """Nested plain values, whose `repr` stands for `value`."""
    if isinstance(value, int | float | np.integer | np.floating | np.bool):
        # Equal operations are one object, so which of 1 and np.int64(1) it holds is an accident.
        return (
            int(value)
            if not isinstance(value, float | np.floating)
            else _canonicalize_float(float(value))
        )
    if isinstance(value, jax.core.Tracer):
        return value.shape
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _canonicalize_array(value)
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, Node):
        return _digest_node(value)
    if isinstance(value, list | tuple):
        return [_canonicalize(part) for part in value]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, Mapping):
        return sorted(map(digest, value.items()))
    if isinstance(value, jex.Jaxpr | jex.ClosedJaxpr):
        return _canonicalize_jaxpr(value)
    if isinstance(value, FunctionType | CodeType | functools.partial):
        return _canonicalize_function(value)
    if isinstance(value, type):
        return value.__qualname__
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        return type(value).__qualname__, [_canonicalize(getattr(value, name)) for name in fields]
    if hasattr(value, "to_numpy"):
        return _canonicalize_array(value.to_numpy())
    return type(value).__qualname__


def _canonicalize_float(value: float) -> float:
    return int(value) if value.is_integer() else value


def _canonicalize_array(value: Any) -> Any:
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.dtype.hasobject:
        return _canonicalize(array.tolist())
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()


def _digest_node(root: Node) -> str:
    for node in ancestors([root], _digests):
        if not node.op:
            _digests[node] = digest((node.name, node.shape, node.value))
            continue
        if node.op not in _digests:
            _digests[node.op] = digest((node.op.name, node.op.params))
        text = _digests[node.op] + "".join(_digests[source] for source in node.inputs)
        _digests[node] = hashlib.sha256(text.encode()).hexdigest()[:32]
    return _digests[root]


def _canonicalize_jaxpr(closed: Any) -> Any:
    jaxpr = getattr(closed, "jaxpr", closed)
    slots = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Any:
        return _canonicalize_array(atom.val) if isinstance(atom, jex.Literal) else slots[atom]

    lines = [_canonicalize_array(constant) for constant in getattr(closed, "consts", ())]
    for equation in jaxpr.eqns:
        lines += [
            equation.primitive.name,
            _canonicalize(equation.params),
            *map(name, equation.invars),
        ]
        slots.update((var, (len(lines), i)) for i, var in enumerate(equation.outvars))  # type: ignore[misc]
    return lines, [name(atom) for atom in jaxpr.outvars]


def _canonicalize_function(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return _canonicalize((function.func, function.args, function.keywords))
    if isinstance(function, CodeType):
        return function.co_code, function.co_names, _canonicalize(function.co_consts)
    # What else a function closes over may change as it runs.
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    fixed = [part for part in captured if isinstance(part, (*_PLAIN, np.ndarray, jax.Array))]
    return _canonicalize((function.__code__, function.__defaults__, fixed))
