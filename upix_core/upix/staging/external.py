"""Calls from a model to code that JAX cannot trace."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix.graph import Node, Symbol, ancestors, apply
from upix.graph.eager import Concrete, as_concrete, is_evaluating
from upix.graph.external.batch import Sampled, current_dispatcher
from upix.graph.external.function import ExternalFunction
from upix.graph.external.primitive import evaluate_call, external_call
from upix.graph.node import get_aval
from upix.graph.recording.oracle import get_oracle
from upix.graph.recording.tracer import as_node, is_recording
from upix.staging.source import Source
from upix.staging.statements import Guard, Site, Statement
from upix.staging.supports import is_in_support


def call_external(
    function: Callable[..., Any],
    *args: Any,
    shape: int | Sequence[int] = (),
    batched: bool = False,
) -> Any:
    """Return `function(*args)`, for NumPy, SciPy or compiled code that takes sampled values.

    The function must be deterministic. It is not differentiated, and is called only inside the
    support of the sites that `args` depend on. A run memoizes its results.

        curve = call_external(solve_ode, rates, times, shape=len(times))

    Args:
        function: Gets each sampled value as a NumPy array or scalar, and returns real numbers.
        args: Sampled values, data or other objects, also inside lists, tuples and dicts.
        shape: The shape of the result. It may depend on sampled counts.
        batched: Whether `function` takes many points at once. Each sampled argument and the
            result then have a further first axis.

    Raises:
        ModelError: During inference, `function` raises an error, or returns NaN or another shape.
    """
    if not callable(function):
        raise TypeError(f"call_external needs a function as its first argument, not {function!r}")
    shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    leaves, tree = jax.tree.flatten(args)
    flags = list(map(_is_sampled, leaves))
    if batched and not any(flags):
        # This path holds constants where others hold sampled values.
        flags = [isinstance(x, jax.Array) for x in leaves]
        if not any(flags):
            raise ValueError("With batched=True, args must hold a sampled value or a JAX array.")
    sampled = list(itertools.compress(leaves, flags))
    fixed = [Sampled if flag else _convert_fixed(x) for x, flag in zip(leaves, flags, strict=True)]
    external = ExternalFunction(function, fixed, tree, shape, batched, Source.of_caller())
    if dispatcher := current_dispatcher.get():
        dispatcher.has_external_function = True
    if is_evaluating():
        # Such a run has already stopped if the density so far is zero.
        sampled = list(map(as_concrete, sampled))
        result = evaluate_call(True, *(x.value for x in sampled), function=external)
        sources = functools.reduce(operator.or_, (x.sources for x in sampled), 0)
        return Concrete(result, get_aval(shape, result.dtype), sources)
    is_valid: Any = np.True_
    if is_recording() and (statements := getattr(get_oracle(), "statements", None)):
        conditions = _list_conditions(statements, list(map(as_node, sampled)))
        is_valid = functools.reduce(operator.and_, map(Symbol, conditions), is_valid)
    return external_call.bind(is_valid, *sampled, function=external)


def _is_sampled(value: Any) -> bool:
    """An empty array counts, as that is what a site gives when its sampled size is zero."""
    if isinstance(value, Symbol) and value.size:
        return bool(value.sources) if isinstance(value, Concrete) else not value.node.is_constant
    return isinstance(value, jax.core.Tracer)


def _convert_fixed(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, jax.Array) else value


def _list_conditions(statements: Iterable[Statement], arguments: list[Node]) -> Iterator[Node]:
    """Yield the supports, guards and hard constraints so far that involve a latent of `arguments`.

    Leaving the others out keeps the call independent of unrelated latents.
    """
    latents = {node for node in ancestors(arguments) if node.name is not None}
    for statement in statements:
        if isinstance(statement, Guard):
            if not latents.isdisjoint(ancestors([statement.condition])):
                yield statement.holds
        elif isinstance(site := statement, Site):
            if site.role == "latent" and site.value in latents:
                yield site.prior.call(_is_supported, site.value)
            elif site.role == "factor" and not latents.isdisjoint(ancestors([site.value])):
                yield apply(_is_possible, site.value)


def _is_supported(distribution: Any, value: Any) -> Any:
    return jnp.all(is_in_support(distribution, value))


def _is_possible(log_weight: Any) -> Any:
    return jnp.all(log_weight > -jnp.inf)
