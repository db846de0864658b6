"""NumPyro's `scan` and `cond`, run as the Python loop and branch that they stand for.

NumPyro stacks the sites of a scan in iteration order, and then shows them to the handlers around
it. Here those handlers see one step at a time, so their series are indexed by the iteration.
"""

from __future__ import annotations

import contextlib
import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger

from upix.errors import ModelError
from upix.graph import Symbol, constant
from upix.graph.eager import Concrete
from upix.graph.recording.tracer import as_node
from upix.staging.source import Source

_EMPTY_TRACE = SimpleNamespace(trace={})
_SUBSTITUTING_HANDLERS = (handlers.condition, handlers.substitute, handlers.replay)
#: For each name, the messages of its sites in iteration order.
type Collected = dict[str, list[Any]]


def unroll(message: Any) -> Any:
    """Return the value that NumPyro expects back for a "control_flow" message."""
    if len(message["args"]) == 4:
        condition, when_true, when_false, operand = message["args"]
        return (when_true if condition else when_false)(_convert_leaves(operand)), _EMPTY_TRACE
    return _unroll_scan(*message["args"])


def _unroll_scan(body: Callable[..., Any], carry: Any, xs: Any, length: Any, reverse: bool) -> Any:
    xs, carry = _convert_leaves(xs), _convert_leaves(carry)
    lengths = {len(x) for x in jax.tree.leaves(xs)}
    lengths |= set() if length is None else {operator.index(length)}
    if len(lengths) != 1:
        raise ValueError(f"scan needs one length, but its arguments have {sorted(lengths)}")
    (length,) = lengths
    if not length:
        return (0, None, carry), (_EMPTY_TRACE, _trace_empty_scan(body, carry, xs))
    collected: Collected = defaultdict(list)
    outputs = []
    with _index_outer_handlers():
        for iteration in range(length):
            index = length - 1 - iteration if reverse else iteration
            with _Iteration(iteration, length, collected):
                carry, output = body(carry, jax.tree.map(lambda x: _take(x, index), xs))  # noqa: B023
            carry = _convert_leaves(carry)
            outputs.append(output)
    for name, messages in collected.items():
        if not all(message.get("is_observed") for message in messages):
            numpyro.deterministic(name, jnp.stack([message["value"] for message in messages]))
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *outputs[:: -1 if reverse else 1])
    return (length, None, carry), (_EMPTY_TRACE, stacked)


def _trace_empty_scan(body: Callable[..., Any], carry: Any, xs: Any) -> Any:
    """Return the outputs of a scan of no steps, with the shapes that one hidden step shows."""

    def create_empty(value: Any) -> Any:
        return jnp.zeros((0, *jnp.shape(value)), jnp.result_type(value))

    def create_zeros(msg: Any) -> Any:
        if msg["type"] == "sample" and msg["value"] is None:
            shape = msg["fn"].shape(msg["kwargs"]["sample_shape"])
            return jnp.zeros(shape, int if msg["fn"].is_discrete else float)
        return None

    with handlers.block(), handlers.trace() as trace, handlers.substitute(None, None, create_zeros):
        _, output = body(carry, jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), xs))
    for name, site in trace.items():
        if site["type"] in ("sample", "deterministic") and not site.get("is_observed"):
            numpyro.deterministic(name, jax.tree.map(create_empty, site["value"]))
    return jax.tree.map(create_empty, output)


def _convert_leaves(tree: Any) -> Any:
    """Return `tree` with its numbers as JAX arrays, as a traced body receives them."""

    def convert(leaf: Any) -> Any:
        is_data = isinstance(leaf, int | float | complex) or hasattr(leaf, "__array__")
        return Symbol(as_node(leaf)) if is_data and not isinstance(leaf, Symbol) else leaf

    return jax.tree.map(convert, tree)


def _take(array: Any, index: int, axis: int = 0) -> Any:
    if not isinstance(array, Concrete) and (node := as_node(array)).is_constant:
        return Symbol(constant(node.value.take(index, axis)))
    return jnp.moveaxis(array, axis, 0)[index]


class _Iteration(Messenger):
    """Names the sites of one step `name[iteration]`."""

    def __init__(self, iteration: int, length: int, collected: Collected) -> None:
        super().__init__()
        self._iteration, self._length, self._collected = iteration, length, collected

    def process_message(self, msg: Any) -> None:
        if msg["type"] not in ("sample", "deterministic"):
            return
        # The iteration and length of each scan around the site, innermost first.
        iterations, name = msg.setdefault("iterations", []), _remove_indexes(msg)
        if not iterations:
            self._collected[name].append(msg)
        iterations.append((self._iteration, self._length))
        msg["name"] = name + _format_indexes(msg)


def _format_indexes(msg: Any) -> str:
    return "".join(f"[{iteration}]" for iteration, _ in reversed(msg.get("iterations", ())))


def _remove_indexes(msg: Any) -> Any:
    """Return the name that NumPyro gives to the stacked site."""
    return msg["name"].removesuffix(_format_indexes(msg))


class _IndexedHandler(Messenger):
    """Replaces a handler that surrounds a scan, and applies it to one iteration at a time."""

    def __init__(self, handler: Messenger) -> None:
        super().__init__()
        self._handler = handler

    def process_message(self, msg: Any) -> None:
        handler = copy.copy(self._handler)
        stacked = msg | {"name": _remove_indexes(msg)} if "iterations" in msg else msg
        if isinstance(handler, handlers.block):
            handler.hide_fn = lambda _: self._handler.hide_fn(stacked)
        elif stacked is msg or msg["type"] != "sample":
            pass
        elif isinstance(handler, _SUBSTITUTING_HANDLERS):
            handler.process_message(stacked)
            if stacked["value"] is not msg["value"]:
                if (value := _select_value(stacked["value"], msg)) is not None:
                    msg.update(value=value, is_observed=stacked["is_observed"])
                return
        else:
            attribute = "mask" if isinstance(handler, handlers.mask) else "scale"
            setattr(handler, attribute, _select_step(getattr(handler, attribute), attribute, msg))
        handler.process_message(msg)


def _select_value(series: Any, msg: Any) -> Any:
    """Return the entry of `series` at the iterations of `msg`, or None if it is to be forecast."""
    axis_count = np.ndim(series) - len(msg["fn"].shape(msg["kwargs"]["sample_shape"]))
    for iteration, length in reversed(msg["iterations"][: max(axis_count, 0)]):
        if len(series) > length:
            raise ModelError(
                f"Site {_remove_indexes(msg)!r} is given {len(series)} values, but its scan has "
                f"only {length} steps.{Source.of_caller()}"
            )
        if iteration >= len(series):
            return None
        is_array = isinstance(series, jax.Array | np.ndarray)
        series = (series if is_array else as_node(series).value)[iteration]
    return series


def _select_step(series: Any, attribute: str, msg: Any) -> Any:
    """Return the part of a mask or scale that belongs to the iterations that `msg` comes from."""
    # Handlers may widen the distribution, so its rank is that before the first of them.
    value_rank = 0 if msg["value"] is None else np.ndim(msg["value"]) - msg["fn"].event_dim
    sample_rank = len(msg["kwargs"]["sample_shape"]) + len(msg["fn"].batch_shape)
    batch_rank = msg.setdefault("step_batch_rank", max(sample_rank, value_rank))
    for iteration, length in msg.get("iterations", ()):
        if (axis := np.ndim(series) - batch_rank - 1) < 0:
            break
        if (size := np.shape(series)[axis]) not in (1, length):
            raise ModelError(
                f"The {attribute} around site {msg['name']!r} has {size} entries along the steps "
                f"of its scan, which has {length}.{Source.of_caller()}"
            )
        series = _take(series, iteration % size, axis)
    return series


@contextlib.contextmanager
def _index_outer_handlers() -> Iterator[None]:
    originals = list(_PYRO_STACK)
    kinds = (handlers.mask, handlers.scale, handlers.block, *_SUBSTITUTING_HANDLERS)
    _PYRO_STACK[:] = [_IndexedHandler(x) if isinstance(x, kinds) else x for x in originals]
    try:
        yield
    finally:
        _PYRO_STACK[:] = originals
