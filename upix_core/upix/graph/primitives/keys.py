"""Structural keys of equations, as each run of a model creates new closures and new jaxprs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax.extend.core as jex

from upix.graph.primitives.indexing import is_subscript_equation

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

#: Maps a literal or a constant of a jaxpr to a value that is equal for equal arrays.
type GetArrayKey = Callable[[Any], Hashable]


def compute_equation_key(primitive: Any, params: Any, get_array_key: GetArrayKey) -> Hashable:
    """Return a key that is equal for equations that compute the same function."""
    if primitive.name in CUSTOM_DERIVATIVES:
        call = params["call_jaxpr"]
        return primitive, compute_parameter_key(call, get_array_key), call.jaxpr.debug_info
    keys = ((name, compute_parameter_key(x, get_array_key)) for name, x in params.items())
    return primitive, *keys


def compute_parameter_key(value: Any, get_array_key: GetArrayKey) -> Hashable:
    """Return `value`, with each jaxpr in it replaced by a key of its structure."""
    if type(value) in (tuple, list):
        return tuple(compute_parameter_key(part, get_array_key) for part in value)
    if not isinstance(value, jex.Jaxpr | jex.ClosedJaxpr):
        return value
    jaxpr = getattr(value, "jaxpr", value)
    slots: dict[Any, Any] = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def get_atom_key(atom: Any) -> Hashable:
        return get_array_key(atom.val) if isinstance(atom, jex.Literal) else slots[atom]

    lines: list[Any] = [var.aval for var in slots]
    lines += map(get_array_key, getattr(value, "consts", ()))
    for equation in jaxpr.eqns:
        key = compute_equation_key(equation.primitive, equation.params, get_array_key)
        lines.append((key, is_subscript_equation(equation), *map(get_atom_key, equation.invars)))
        slots.update((var, (len(lines), i)) for i, var in enumerate(equation.outvars))
    return (*lines, *map(get_atom_key, jaxpr.outvars))
