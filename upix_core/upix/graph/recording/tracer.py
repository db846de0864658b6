"""The JAX trace that records operations as graph nodes."""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from upix.graph.node import Node, Op, constant
from upix.graph.primitives.callbacks import set_default_vmap_method
from upix.graph.primitives.indexing import is_indexing, lacks_mode
from upix.graph.primitives.keys import (
    CUSTOM_DERIVATIVES,
    compute_equation_key,
    compute_parameter_key,
)
from upix.graph.recording.conversion import convert_to_array
from upix.graph.recording.convertible import ConvertibleTracer
from upix.graph.recording.derivation import derive, list_results
from upix.graph.recording.oracle import Oracle, require_oracle, thread_state, trace_lock
from upix.graph.recording.replacements import check_one_hot_labels, propose_replacements
from upix.graph.recording.template import Template, create_placeholders


class Symbol(ConvertibleTracer):
    """A JAX tracer that wraps a graph node."""

    __slots__ = ("node",)
    __pandas_priority__ = 5000

    def __init__(self, node: Node) -> None:
        super().__init__(_RECORDER, node.aval)
        self.node = node

    def _decide(self) -> int:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} has no single truth or integer value")
        node = as_node(self.reshape(()) if self.shape else self)
        return int(node.value) if node.is_constant else require_oracle().decide(node)

    def _reveal(self, use: str) -> np.ndarray:
        return self.node.value if self.node.is_constant else require_oracle().reveal(self.node, use)

    def __getitem__(self, key: Any) -> Any:
        # A loop indexes at every step, and JAX's own way costs ten times what recording does.
        parts = key if type(key) is tuple else (key,)
        if parts and all(type(part) is int for part in parts):
            return Symbol(apply(_index_statically, self.node, static=parts))
        if parts and all(map(_is_sampled_index, parts)):
            return Symbol(apply(_index_array, self.node, *(part.node for part in parts)))
        # JAX would drop the mask of a masked array, and takes no column of a table.
        parts = tuple(convert_to_array(part) if _is_column(part) else part for part in parts)
        return super().__getitem__(parts if type(key) is tuple else parts[0])

    def __format__(self, spec: str) -> str:
        # Sites are often named after a sampled count.
        if self._is_integer_scalar or (self.node.is_constant and not self.shape):
            return format(self.item(), spec)
        return repr(self)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return repr(self.node.value) if self.node.is_constant else f"Sampled<{self.aval}>"

    def to_concrete_value(self) -> Any:
        if self.node.is_constant:
            return self.node.value
        # JAX also calls this speculatively. Only a required value, as in `arange(n)`, decides.
        if sys._getframe(1).f_code.co_name == jex.concrete_or_error.__name__:
            return (
                np.asarray(self.item(), self.dtype)
                if self._is_integer_scalar
                else self._reveal("float")
            )
        return None


def _is_column(index: Any) -> bool:
    return isinstance(index, np.ma.MaskedArray) or hasattr(index, "to_numpy")


def _is_sampled_index(part: Any) -> bool:
    return isinstance(part, Symbol) and part.dtype.kind == "i" and not part.node.is_constant


def _index_statically(*indexes_and_array: Any) -> Any:
    return _index_array(indexes_and_array[-1], *indexes_and_array[:-1])


def _index_array(array: Symbol, *indices: Any) -> Any:
    return super(Symbol, array).__getitem__(indices)


class _Recorder(jax.core.Trace):
    def stage_value(self, value: Any) -> Symbol:
        return Symbol(as_node(value))

    def process_primitive(self, primitive: Any, arguments: Any, params: Any, /) -> Any:
        inputs = [as_node(argument) for argument in arguments]
        if primitive.name == "jit":
            check_one_hot_labels(params["jaxpr"], inputs, _is_jaxpr_of)
            return list(map(Symbol, _get_template(params["jaxpr"])(inputs)))
        if primitive.name == "cond" and params.get("branches_platforms") == (("mosaic",), None):
            # As in `jnp.diagonal`, the first branch is only for TPU kernels.
            return list(map(Symbol, inline_jaxpr(params["branches"][1], inputs[1:])))
        if primitive.name == "device_put":
            return [Symbol(node) for node in inputs]
        params = {name: _concretize_sizes(value) for name, value in params.items()}
        aval, _ = primitive.abstract_eval(*(node.aval for node in inputs), **params)
        if primitive.multiple_results:
            return list(
                map(
                    Symbol, list_results(derive(_intern_op(primitive, params), inputs, tuple(aval)))
                )
            )
        checks_bounds = is_indexing(primitive.name) and lacks_mode(__name__)
        return _create_typed_symbol(
            derive(_intern_op(primitive, params, checks_bounds), inputs, aval), aval
        )

    def process_call(self, primitive: Any, function: Any, arguments: Any, params: Any, /) -> Any:
        with jex.set_current_trace(self):
            return function.call_wrapped(*arguments)

    def process_custom_jvp_call(self, primitive: Any, *parts: Any, **params: Any) -> Any:
        """Let JAX turn the Python rules into an equation, and record that equation."""
        *functions, arguments = parts
        with jex.set_current_trace(self):
            call = functools.partial(primitive.bind, subfuns=tuple(functions), **params)
            closed = jax.make_jaxpr(call)(*arguments)
        (equation,) = closed.jaxpr.eqns
        names = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        bound = dict(zip(names, [*closed.consts, *arguments], strict=True))
        inputs = [
            as_node(atom.val if isinstance(atom, jex.Literal) else bound[atom])
            for atom in equation.invars
        ]
        avals = tuple(result.aval for result in equation.outvars)
        return list(
            map(Symbol, list_results(derive(_intern_op(primitive, equation.params), inputs, avals)))
        )

    process_custom_vjp_call = process_custom_jvp_call


_RECORDER = _Recorder()


def _concretize_sizes(param: Any) -> Any:
    """Some functions, such as `jnp.tile`, pass a sampled size to the primitive as it is."""
    if type(param) is tuple and any(isinstance(part, Symbol) for part in param):
        return tuple(map(operator.index, param))
    return param


def _create_typed_symbol(node: Node, aval: Any) -> Symbol:
    """Return a symbol with type `aval`; simplification may have changed `weak_type`."""
    symbol = Symbol(node)
    symbol.aval = aval
    return symbol


@contextmanager
def recording(oracle: Oracle | None = None) -> Iterator[None]:
    """Within this, JAX operations build graph nodes in 64 bits instead of computing."""
    with trace_lock, jax.enable_x64(True), jex.set_current_trace(_RECORDER):
        outer, thread_state.oracle = thread_state.oracle, oracle
        try:
            yield
        finally:
            thread_state.oracle = outer


def is_recording() -> bool:
    """Return False inside `jit`, `vmap` or `scan`, even when these are being recorded."""
    with jex.take_current_trace() as trace:
        return trace is _RECORDER


def as_node(value: Any) -> Node:
    if isinstance(value, Symbol):
        return value.node
    if isinstance(value, Node):
        return value
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        with jax.core.eval_context():
            words, kind = np.asarray(jax.random.key_data(value)), jax.random.key_impl(value)
        return record(lambda: jax.random.wrap_key_data(words, impl=kind))
    # JAX wraps a Python scalar in a subclass, whose type is in its `aval`.
    typed = getattr(value, "aval", value)
    weak = type(value) in (int, float, complex) or getattr(typed, "weak_type", False)
    return constant(convert_to_array(value), weak)


def record(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call JAX code with nodes instead of arrays, in its arguments and its results."""
    with recording():
        wrapped = jax.tree.map(lambda x: Symbol(x) if isinstance(x, Node) else x, arguments)
        return jax.tree.map(as_node, function(*wrapped))


def apply(function: Callable[..., Any], *nodes: Node, static: tuple[Hashable, ...] = ()) -> Any:
    """`record(function, *static, *nodes)` for a pure function, traced once for each signature."""
    template, tree = _trace_template(function, static, tuple(node.aval for node in nodes))
    return jax.tree.unflatten(tree, template(nodes))


@functools.lru_cache(maxsize=8192)
def _trace_template(function: Any, static: Any, avals: tuple[Any, ...]) -> tuple[Template, Any]:
    inputs = create_placeholders(avals)
    outputs, tree = jax.tree.flatten(record(functools.partial(function, *static), *inputs))
    return Template(inputs, outputs), tree


_templates: WeakKeyDictionary[Any, Template] = WeakKeyDictionary()


def _get_template(closed: Any) -> Template:
    if (template := _templates.get(closed)) is None:
        inputs = create_placeholders(closed.in_avals)
        outputs = jax.tree.leaves(record(_select_function(closed), *inputs))
        template = _templates[closed] = Template(inputs, outputs)
    return template


def inline_jaxpr(closed: Any, inputs: Sequence[Node]) -> list[Node]:
    """Return the results of `closed`, such as a branch of `lax.cond`, on `inputs`."""
    return _get_template(closed)(inputs)


def _select_function(closed: Any) -> Callable[..., Any]:
    for function, replacement in propose_replacements(closed):
        if _is_jaxpr_of(function, closed):
            if isinstance(replacement, Op):
                return functools.partial(_record_promoted, replacement, *closed.out_avals)
            return replacement
    return jex.jaxpr_as_fun(closed)


def _record_promoted(op: Op, aval: Any, *arguments: Any) -> Symbol:
    dtype = jnp.result_type(*arguments)
    return Symbol(derive(op, [as_node(x.astype(dtype)) for x in arguments], aval))


def _is_jaxpr_of(function: Callable[..., Any], closed: Any) -> bool:
    with jex.set_current_trace(probe := _Probe()):
        function(*map(Symbol, create_placeholders(closed.in_avals)))
    compute_key = functools.partial(compute_parameter_key, get_array_key=as_node)
    return probe.jaxpr is closed or compute_key(probe.jaxpr) == compute_key(closed)


class _Probe(_Recorder):
    """Keeps the jaxpr of the last jitted call, lowered as the recorder would receive it."""

    jaxpr: Any = None

    def process_primitive(self, primitive: Any, arguments: Any, params: Any, /) -> Any:
        if primitive.name != "jit":
            return super().process_primitive(primitive, arguments, params)
        self.jaxpr = params["jaxpr"]
        return list(map(Symbol, create_placeholders(self.jaxpr.out_avals)))


_ops: WeakValueDictionary[Hashable, Op] = WeakValueDictionary()
_ops_lock = threading.Lock()


def _intern_op(primitive: Any, params: Any, checks_bounds: bool = False) -> Op:
    key = compute_equation_key(primitive, params, as_node), checks_bounds
    if (op := _ops.get(key)) is None:
        params = set_default_vmap_method(primitive.name, params)

        def bind(*arguments: Any) -> Any:
            return primitive.bind(*arguments, **primitive.get_bind_params(params))

        op = Op(primitive.name, params, bind, checks_bounds=checks_bounds)
        if primitive.name in CUSTOM_DERIVATIVES:
            op.body = _get_template(params["call_jaxpr"])
        with _ops_lock:
            op = _ops.setdefault(key, op)
    return op


def _swap_operands(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(y, x)


def _create_operator(
    function: Callable[..., Any], repeats_sequences: bool = False
) -> Callable[..., Any]:
    """Return an operator that skips JAX's dispatch, which costs ten times what recording does."""

    def method(self: Symbol, *others: Any) -> Any:
        if any(isinstance(x, jax.core.Tracer) and not isinstance(x, Symbol) for x in others):
            return function(self, *others)
        if repeats_sequences and self._is_integer_scalar and isinstance(others[0], list | tuple):
            return others[0] * operator.index(self)
        if not all(isinstance(x, _OPERANDS) or hasattr(x, "__array__") for x in others):
            return NotImplemented
        return Symbol(apply(function, self.node, *map(as_node, others)))

    return method


_OPERANDS = (int, float, complex, list, tuple)
_ARITHMETIC: dict[str, Any] = {
    "add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "truediv": jnp.true_divide,
    "and": jnp.bitwise_and, "or": jnp.bitwise_or,
}  # fmt: skip
_UNREFLECTED: dict[str, Any] = {
    "lt": jnp.less, "le": jnp.less_equal, "gt": jnp.greater, "ge": jnp.greater_equal,
    "eq": jnp.equal, "ne": jnp.not_equal, "neg": jnp.negative, "abs": jnp.abs,
}  # fmt: skip
for _name, _function in _ARITHMETIC.items():
    setattr(Symbol, f"__{_name}__", _create_operator(_function, _name == "mul"))
    setattr(Symbol, f"__r{_name}__", _create_operator(_swap_operands(_function), _name == "mul"))
for _name, _function in _UNREFLECTED.items():
    setattr(Symbol, f"__{_name}__", _create_operator(_function))
