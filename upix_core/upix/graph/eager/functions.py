"""Entering the eager trace, under which common `jax.numpy` functions skip JAX's dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from upix.graph.eager.concrete import (
    EVALUATOR,
    Concrete,
    Observer,
    UnsupportedArgument,
    call_cached,
)
from upix.graph.node import get_aval
from upix.graph.recording.oracle import thread_state, trace_lock

_WIDE_DTYPES: frozenset[np.dtype] = frozenset(map(np.dtype, (np.float64, np.int64, bool)))
#: NumPy's versions agree on one argument with wide dtypes. The argument's signature is often new
#: in each run, which would cost a recording, and for `sort` a compilation.
_NUMPY_FUNCTIONS: dict[str, Callable[[Any], np.ndarray]] = {
    "array": np.array, "asarray": np.array, "concatenate": np.concatenate, "hstack": np.hstack,
    "sort": functools.partial(np.sort, stable=True), "stack": np.stack,
}  # fmt: skip


def _call_numpy(function: Callable[[Any], np.ndarray], argument: Any) -> Any:
    """Return `function(argument)` for arrays in nested lists, or `NotImplemented`."""
    sources = 0

    def unwrap(value: Any) -> Any:
        nonlocal sources
        if type(value) in (list, tuple):
            return [unwrap(part) for part in value]
        if type(value) is Concrete:
            sources, value = sources | value.sources, value.value
        is_array = type(value) is np.ndarray or isinstance(value, np.generic)
        if type(value) in (float, int, bool) or (is_array and value.dtype in _WIDE_DTYPES):
            return value
        raise UnsupportedArgument

    try:
        result = function(unwrap(argument))
    except (UnsupportedArgument, ValueError):
        return NotImplemented
    if not result.ndim or result.dtype not in _WIDE_DTYPES:
        return NotImplemented
    return Concrete(result, get_aval(result.shape, result.dtype), sources)


class _CachedFunction:
    """A function of `jax.numpy` that skips JAX's dispatch under the evaluator, and only there."""

    def __init__(self, name: str) -> None:
        self._function, self._numpy_function = getattr(jnp, name), _NUMPY_FUNCTIONS.get(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_evaluating():
            result = NotImplemented
            if self._numpy_function and len(args) == 1 and not kwargs:
                result = _call_numpy(self._numpy_function, args[0])
            if result is NotImplemented:
                result = call_cached(self._function, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)


_CACHED_NAMES = (
    "abs", "all", "any", "append", "arange", "argmax", "argmin", "argsort", "array", "asarray",
    "broadcast_to", "clip", "concatenate", "cos", "cumsum", "diag", "diff", "dot", "exp", "expm1",
    "eye", "full", "full_like", "hstack", "interp", "log", "log1p", "logaddexp", "matmul", "max",
    "maximum", "mean", "min", "minimum", "ones", "ones_like", "outer", "power", "prod", "repeat",
    "reshape", "searchsorted", "sin", "sort", "sqrt", "square", "stack", "sum", "take", "tanh",
    "where", "zeros", "zeros_like",
)  # fmt: skip
_ORIGINAL_FUNCTIONS = {name: getattr(jnp, name) for name in _CACHED_NAMES}
_CACHED_FUNCTIONS = {name: _CachedFunction(name) for name in _CACHED_NAMES}


def is_evaluating() -> bool:
    """Return whether this thread is in `evaluating`, and in no transformation or recording."""
    return jex.find_top_trace(()) is EVALUATOR


@contextmanager
def evaluating(observer: Observer) -> Iterator[None]:
    """Within this, JAX operations on this thread give `Concrete` arrays."""
    with (
        trace_lock,
        jax.enable_x64(True),
        jex.set_current_trace(EVALUATOR),
        np.errstate(all="ignore"),
    ):
        outer, thread_state.oracle = thread_state.oracle, observer  # type: ignore[assignment]
        vars(jnp).update(_CACHED_FUNCTIONS)
        try:
            yield
        finally:
            vars(jnp).update(_ORIGINAL_FUNCTIONS)
            thread_state.oracle = outer
