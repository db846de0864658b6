"""A JAX trace that computes each operation at once with NumPy, in 64 bits.

JAX's own eager mode compiles each primitive for each shape. Here a call is recorded once for each
signature of its arguments, and from then on runs as a `HostFunction`.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from upix.caching import run_cache
from upix.graph.eager.host_function import HostFunction
from upix.graph.node import Node, constant, get_aval
from upix.graph.primitives.keys import compute_equation_key
from upix.graph.recording.conversion import convert_to_array
from upix.graph.recording.oracle import thread_state
from upix.graph.recording.template import create_placeholders
from upix.graph.recording.tracer import Symbol, as_node, recording

_MAX_CACHED_CALLS = 8192


class Observer(Protocol):
    """Is told when Python reads a concrete array."""

    def observe(self, array: Concrete, outcome: int | None) -> None:
        """`outcome` is the result of `bool` or `int`, and None for a float or a NumPy array."""


class Concrete(Symbol):
    """A tracer that wraps a NumPy array or scalar. To a recording, it is a constant."""

    __slots__ = ("sources", "value")
    aval: Any

    def __init__(self, value: Any, aval: Any, sources: int = 0) -> None:
        self._trace, self.aval, self.value = EVALUATOR, aval, value
        #: A bit set of the inputs that the value was computed from. The caller assigns the bits.
        self.sources = sources

    @property
    def node(self) -> Node:  # type: ignore[override]
        return constant(self.value, self.aval.weak_type)

    def _report[T: int | None](self, outcome: T) -> T:
        if self.sources and (observer := thread_state.oracle):
            observer.observe(self, outcome)  # type: ignore[attr-defined]
        return outcome

    def _decide(self) -> int:
        return self._report(int(self.value.item()))

    def _reveal(self, use: str) -> np.ndarray:
        self._report(None)
        return np.asarray(self.value)

    def __bool__(self) -> bool:
        return self._report(bool(self.value))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and self.value.ndim and -len(self.value) <= key < len(self.value):
            value = self.value[key]
            return Concrete(
                value, get_aval(value.shape, value.dtype, self.aval.weak_type), self.sources
            )
        result = call_cached(operator.getitem, (self, key), {})
        # `Symbol.__getitem__` would return a constant node, without the sources.
        return super(Symbol, self).__getitem__(key) if result is NotImplemented else result

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def to_concrete_value(self) -> Any:
        # As for a symbol, so that JAX and NumPyro take the same branches as in a recording.
        if self.sources and sys._getframe(1).f_code.co_name != jex.concrete_or_error.__name__:
            return None
        self._report(int(self.value) if self._is_integer_scalar else None)
        return np.asarray(self.value)


def as_concrete(value: Any) -> Concrete:
    """Return a number, data or a constant symbol as a concrete array, without a copy."""
    if type(value) is Concrete:
        return value
    if isinstance(value, Symbol):
        return Concrete(value._reveal("numpy"), value.aval)
    is_weak = type(value) in (int, float, complex) or getattr(
        getattr(value, "aval", value), "weak_type", False
    )
    array = convert_to_array(value)
    return Concrete(array, get_aval(array.shape, array.dtype, is_weak))


class _Evaluator(jax.core.Trace):
    def stage_value(self, value: Any) -> Concrete:
        return as_concrete(np.array(value) if type(value) is np.ndarray else value)

    def process_primitive(self, primitive: Any, arguments: Any, params: Any, /) -> Any:
        operands = list(map(self.stage_value, arguments))
        if primitive.name == "pure_callback":
            return _call_back(params["callback"], params["result_avals"], operands)
        # Unlike the body of a loop, the jaxpr of a jitted function is the same in every run.
        is_jit = primitive.name == "jit"
        equation = params["jaxpr"] if is_jit else compute_equation_key(primitive, params, as_node)
        calls, key = _get_call_cache(), (equation, *[x.aval for x in operands])
        if (call := calls.get(key)) is None:
            bind = functools.partial(primitive.bind, **primitive.get_bind_params(params))
            call = _store_call(key, _RecordedCall(bind, operands))
        return call(operands)

    def process_call(self, primitive: Any, function: Any, arguments: Any, params: Any, /) -> Any:
        with jex.set_current_trace(self):
            return function.call_wrapped(*arguments)

    def process_custom_jvp_call(self, primitive: Any, *parts: Any, **params: Any) -> Any:
        return self.process_call(primitive, parts[0], parts[-1], params)

    process_custom_vjp_call = process_custom_jvp_call


EVALUATOR = _Evaluator()


def _call_back(callback: Any, avals: Sequence[Any], operands: Sequence[Concrete]) -> list[Concrete]:
    with jax.core.eval_context():
        arrays = list(map(np.array, callback(*[np.array(x.value) for x in operands])))
    if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in avals]:
        raise TypeError(f"the results of pure_callback do not have the declared types {avals}")
    sources = functools.reduce(operator.or_, [x.sources for x in operands], 0)
    return [Concrete(array, aval, sources) for array, aval in zip(arrays, avals, strict=True)]


class _RecordedCall:
    """A pure function of arrays, recorded for the types of `operands`."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Concrete]) -> None:
        inputs = create_placeholders([x.aval for x in operands])
        with recording():
            symbols, tree = jax.tree.flatten(function(*map(Symbol, inputs)))
            self._function = HostFunction(inputs, list(map(as_node, symbols)))
        self._avals = [symbol.aval for symbol in symbols]
        self._tree = None if jax.tree_util.treedef_is_leaf(tree) and symbols else tree

    def __call__(self, operands: Sequence[Concrete]) -> Any:
        sources = 0
        for operand in operands:
            sources |= operand.sources
        arrays = self._function([x.value for x in operands])
        if self._tree is None:
            return Concrete(arrays[0], self._avals[0], sources)
        pairs = zip(arrays, self._avals, strict=True)
        return self._tree.unflatten([Concrete(array, aval, sources) for array, aval in pairs])


@run_cache(1)
def _get_call_cache() -> dict[Hashable, Any]:
    return {}


def _store_call[T](key: Hashable, call: T) -> T:
    calls = _get_call_cache()
    if len(calls) >= _MAX_CACHED_CALLS:
        calls.clear()
    calls[key] = call
    return call


class UnsupportedArgument(Exception):
    """An argument is neither an array nor a value that can be part of a cache key."""


_STATIC_TYPES = frozenset({int, bool, str, type, type(None), type(...), type(jnp.float32)})


def _split_argument(value: Any, operands: list[Concrete]) -> Hashable:
    """Return the signature of `value`, and append its arrays and floats to `operands`."""
    kind: type = type(value)
    if kind is Concrete:
        operands.append(value)
        return value.aval
    if kind in _STATIC_TYPES or isinstance(value, np.dtype):
        return kind, value
    if kind is tuple or kind is list:
        return kind, tuple([_split_argument(part, operands) for part in value])
    if kind is slice:
        return kind, _split_argument((value.start, value.stop, value.step), operands)
    if kind is float or kind is np.ndarray or isinstance(value, np.generic):
        # The result may be a view, and the caller may write to its array later.
        operands.append(as_concrete(value.copy() if kind is np.ndarray else value))
        return operands[-1].aval
    raise UnsupportedArgument


def _rebuild_argument(signature: Any, symbols: Iterator[Symbol]) -> Any:
    if type(signature) is not tuple:
        return next(symbols)
    kind, content = signature
    if kind is slice:
        return slice(*_rebuild_argument(content, symbols))
    if kind is tuple or kind is list:
        return kind(_rebuild_argument(part, symbols) for part in content)
    return content


def call_cached(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return `function(*args, **kwargs)` without JAX's dispatch, which costs far more than NumPy.

    Returns `NotImplemented` if it cannot be recorded, as when it needs the value of an array.
    """
    operands: list[Concrete] = []
    try:
        signatures = [_split_argument(x, operands) for x in (*args, *kwargs.values())]
    except UnsupportedArgument:
        return NotImplemented
    key = (function, *kwargs, *signatures)
    if (call := _get_call_cache().get(key)) is None:

        def call_with_symbols(*symbols: Symbol) -> Any:
            values = _rebuild_argument((list, signatures), iter(symbols))
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return function(*values[: len(args)], **keywords)

        try:
            call = _RecordedCall(call_with_symbols, operands)
        except RecursionError:
            raise
        except Exception:
            call = NotImplemented
        _store_call(key, call)
    return call if call is NotImplemented else call(operands)
