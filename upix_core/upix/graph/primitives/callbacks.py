"""Rewriting `jax.pure_callback` equations, so that they can be batched and keep 64-bit values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax.extend import linear_util

type Params = Mapping[str, Any]

#: The name of the primitive behind `upix.call_external`.
EXTERNAL_CALL = "external_call"
#: The primitives that call Python code.
CALLBACKS = (EXTERNAL_CALL, "pure_callback")
# These parameters trace a custom derivative on demand, and return its jaxpr first.
_DERIVATIVE_THUNKS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk")


def set_default_vmap_method(name: str, params: Params) -> Params:
    """Return the `params` of primitive `name`, with "sequential" for each unset `vmap_method`."""
    if name == "pure_callback":
        return {**params, "vmap_method": params["vmap_method"] or "sequential"}
    if not any(_find_callbacks(name, params)):
        return params

    def rewrite_equation(equation: Any) -> Any:
        new_params = set_default_vmap_method(equation.primitive.name, equation.params)
        return equation.replace(params=new_params)

    def wrap_thunk(thunk: Any) -> Any:
        def trace_derivative(*arguments: Any) -> Any:
            return _map_equations(rewrite_equation, tuple(thunk.call_wrapped(*arguments)))

        return linear_util.wrap_init(trace_derivative, debug_info=thunk.debug_info)

    return {
        key: wrap_thunk(x) if key in _DERIVATIVE_THUNKS else _map_equations(rewrite_equation, x)
        for key, x in params.items()
    }


def has_sequential_callback(name: str, params: Params) -> bool:
    """Return whether primitive `name` calls back once for each batch element."""
    methods = (callback["vmap_method"] for callback in _find_callbacks(name, params))
    is_sequential = any(method in ("sequential", "sequential_unrolled") for method in methods)
    return is_sequential or has_external_call(name, params)


def has_external_call(name: str, params: Params) -> bool:
    return any(_find_callbacks(name, params, EXTERNAL_CALL))


def pack_callback_values(jaxpr: Any) -> Any:
    """Return `jaxpr` with callbacks that exchange bytes, or `jaxpr` itself if it has no callback.

    XLA may call back on a thread of its own, where `jax.enable_x64` is not in effect. JAX would
    there truncate 64-bit arguments and results to 32 bits.
    """
    if not any(_find_callbacks("", {"jaxpr": jaxpr})):
        return jaxpr

    def rewrite_equation(equation: Any) -> Any:
        if equation.primitive.name != "pure_callback":
            params = {key: pack_callback_values(x) for key, x in equation.params.items()}
            return equation.replace(params=params)
        call = jax.jit(functools.partial(call_with_bytes, equation.params))
        with equation.ctx.manager:
            (packed,) = jax.make_jaxpr(call)(*(atom.aval for atom in equation.invars)).eqns
        return equation.replace(primitive=packed.primitive, params=packed.params)

    return _map_equations(rewrite_equation, jaxpr)


def _find_callbacks(name: str, params: Params, kind: str = "pure_callback") -> Iterator[Params]:
    """Yield the parameters of each primitive `kind` in an equation, at any depth."""
    if name == kind:
        yield params
    for jaxpr in jex.jaxprs_in_params(params):
        for equation in jaxpr.eqns:
            yield from _find_callbacks(equation.primitive.name, equation.params, kind)


def _map_equations(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the equations of each jaxpr in the parameter `value`."""
    if isinstance(value, jex.Jaxpr):
        return value.replace(eqns=list(map(function, value.eqns)))
    if isinstance(value, jex.ClosedJaxpr):
        return value.replace(jaxpr=_map_equations(function, value.jaxpr))
    if isinstance(value, tuple):
        parts = [_map_equations(function, part) for part in value]
        return getattr(value, "_make", tuple)(parts)
    return value


def call_with_bytes(params: Params, *arguments: Any) -> list[Any]:
    """Call `params["callback"]`, passing each 64-bit array as a flat array of its bytes."""
    argument_avals, result_avals = list(map(jax.typeof, arguments)), params["result_avals"]

    def call_on_host(*packed: Any) -> list[np.ndarray]:
        values = map(_unpack_array, map(np.asarray, packed), argument_avals)
        with jax.enable_x64(True):
            results = list(map(np.asarray, params["callback"](*map(jnp.asarray, values))))
        actual, expected = ([x.shape for x in arrays] for arrays in (results, result_avals))
        if actual != expected:
            raise ValueError(f"a callback returned shapes {actual}, but declared {expected}")
        return [
            _pack_array(result.astype(aval.dtype, casting="same_kind"))
            for result, aval in zip(results, result_avals, strict=True)
        ]

    shapes = [jax.eval_shape(_pack_array, aval) for aval in result_avals]
    packed = jax.pure_callback(
        call_on_host, shapes, *map(_pack_array, arguments), sharding=params["sharding"]
    )
    return list(map(_unpack_array, packed, result_avals))


def _pack_array(array: Any) -> Any:
    return array.ravel().view(np.uint8) if array.dtype.itemsize >= 8 else array


def _unpack_array(packed: Any, aval: Any) -> Any:
    return packed.view(aval.dtype).reshape(aval.shape) if aval.dtype.itemsize >= 8 else packed
