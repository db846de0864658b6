"""The operators and methods of `Concrete`, which skip JAX's dispatch. Importing installs them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix.graph.eager.concrete import Concrete, as_concrete, call_cached
from upix.graph.node import get_aval
from upix.graph.recording.tracer import Symbol

_FLOAT64 = np.dtype(np.float64)


def _create_method(name: str, is_operator: bool) -> Callable[..., Any]:
    """Return the method `name` of a symbol, for concrete arrays."""

    def call_method(symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
        return getattr(symbol, name)(*args, **kwargs)

    def method(self: Concrete, *args: Any, **kwargs: Any) -> Any:
        # `[x] * k` repeats a list, and an int exponent selects `integer_pow`.
        if is_operator and args and _is_data(args[0]) and "pow" not in name:
            args = (as_concrete(args[0]),)
        is_repetition = is_operator and args and isinstance(args[0], list | tuple)
        result = (
            NotImplemented if is_repetition else call_cached(call_method, (self, *args), kwargs)
        )
        if result is not NotImplemented:
            return result
        if not is_operator:
            return self.__getattr__(name)(*args, **kwargs)
        if is_repetition and not ("mul" in name and self._is_integer_scalar):
            return method(self, jnp.asarray(args[0]))
        return getattr(Symbol, name)(self, *args)

    return method


def _is_data(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return type(value) is Symbol and value.node.is_constant
    return type(value) is int or hasattr(value, "__array__")


def _create_float_operator(name: str, function: Any, is_reflected: bool) -> Callable[..., Any]:
    """Return an operator that calls `function` directly where both operands are float64."""
    general = _create_method(name, True)

    def method(self: Concrete, other: Any) -> Any:
        kind, sources, value = type(other), self.sources, other
        if kind is Concrete:
            value, sources = other.value, sources | other.sources
        is_float = (
            getattr(value, "dtype", None) is _FLOAT64
            if kind is Concrete or kind is np.ndarray or kind is np.float64
            else kind is float or kind is int
        )
        if not is_float or self.value.dtype is not _FLOAT64:
            return general(self, other)
        result = function(value, self.value) if is_reflected else function(self.value, value)
        is_weak = (
            self.aval.weak_type
            and result.dtype is _FLOAT64
            and (other.aval.weak_type if kind is Concrete else kind in (float, int))
        )
        return Concrete(result, get_aval(result.shape, result.dtype, is_weak), sources)

    return method


for _name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge"):
    _function = getattr(operator, _name)
    setattr(Concrete, f"__{_name}__", _create_float_operator(f"__{_name}__", _function, False))
    if len(_name) > 2:
        setattr(Concrete, f"__r{_name}__", _create_float_operator(f"__r{_name}__", _function, True))
for _name in (
    "eq", "ne", "neg", "abs", "invert", "and", "rand", "or", "ror", "pow", "rpow", "matmul",
    "rmatmul", "mod", "rmod", "floordiv", "rfloordiv",
):  # fmt: skip
    setattr(Concrete, f"__{_name}__", _create_method(f"__{_name}__", True))
for _name in (
    "all", "any", "argmax", "argmin", "astype", "cumsum", "dot", "max", "mean", "min", "prod",
    "ravel", "reshape", "sum",
):  # fmt: skip
    setattr(Concrete, _name, _create_method(_name, False))
