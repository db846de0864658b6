"""Compiled evaluation. Executables are shared by all graphs of the same structure."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from cachetools import LRUCache

from upix.devices.sharding import BlockMap, compile_for_placement
from upix.graph.node import Node, ancestors
from upix.graph.primitives.callbacks import pack_callback_values
from upix.timing import measure_time

# Embedded as literals, because XLA simplifies on them: x ** 0.5 becomes a square root.
_LITERALS = frozenset({0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, np.inf, -np.inf})

executable_cache: LRUCache[Hashable, Any] = LRUCache(maxsize=512)
_lock = threading.Lock()


def has_prng_keys(aval: Any) -> bool:
    """Return whether `aval` includes a PRNG key, which NumPy cannot represent."""
    avals = aval if isinstance(aval, tuple) else (aval,)
    return not all(isinstance(part.dtype, np.dtype) for part in avals)


class StagedGraph:
    """A graph as a JAX function, `function(constants, *inputs)`, for one batch element.

    Graphs with the same `structure` differ only in `constants`.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        order = ancestors(outputs, set(inputs))
        lifted = [node for node in order if node.is_constant and not _is_literal(node)]
        index_of = {node: index for index, node in enumerate([*lifted, *inputs])}
        steps: list[tuple[Any, tuple[int, ...]]] = []
        for node in order:
            if node.op:
                steps.append((node.op, tuple(index_of[source] for source in node.inputs)))
            elif node.name is not None:
                raise ValueError(f"the graph needs {node.name!r}, which is not among its inputs")
            elif node not in index_of:
                steps.append((node, ()))
            index_of.setdefault(node, len(index_of))
        output_indices = tuple(index_of[node] for node in outputs)
        self.constants = [node.value for node in lifted]
        avals = tuple(tuple(node.aval for node in nodes) for nodes in (lifted, inputs))
        self.structure = (avals, tuple(steps), output_indices)

        def function(constants: Sequence[Any], *arguments: Any) -> list[Any]:
            values = [*constants, *arguments]
            for op, sources in steps:
                literal = isinstance(op, Node)
                values.append(op.value if literal else op.bind(*(values[i] for i in sources)))
            return [values[index] for index in output_indices]

        self.function = function


def _is_literal(node: Node) -> bool:
    return not node.shape and node.value.item() in _LITERALS


def compiled(
    key: Hashable, function: Callable[..., Any], *arguments: Any, sampler: bool = False
) -> Callable[..., Any]:
    """Return the executable of `function` for the types of `arguments`, cached by `key`.

    With None as `key`, it is not cached. Set `sampler` for loops over small arrays, which XLA's
    full optimization makes slower both to compile and to run on a CPU.
    """
    with jax.enable_x64(True), jax.core.eval_context():
        compile = _compile if key is not None else _compile_uncached
        return compile_for_placement(functools.partial(compile, sampler), key, function, *arguments)


def compiled_blocks(
    key: Hashable, function: Callable[[Any, Any], Any], shared: Any, sampler: bool = False
) -> BlockMap:
    """Return a map of `function(shared, block)` over blocks of equal shape, on all devices.

    `shared` is uploaded once, and `key` and `sampler` are as in `compiled`. Its method
    `over_rows(arrays, max_rows)` splits the rows of `arrays` into blocks and joins the results.
    """
    return BlockMap(functools.partial(_compile, sampler), key, function, shared)


def compute_cache_key(function: Callable[..., Any], *arguments: Any) -> Hashable:
    """Return a `key` for `compiled` that is equal for all functions that lower to the same code."""
    with jax.enable_x64(True), jax.core.eval_context(), measure_time("compile"):
        # An executable checks the shapes of unused arguments too.
        text = jax.jit(function, keep_unused=True).lower(*arguments).as_text()
    # The text does not say which Python function a callback calls.
    return object() if "callback" in text else hashlib.sha256(text.encode()).digest()


def _compile(
    sampler: bool,
    key: Hashable,
    function: Callable[..., Any],
    shardings: dict[str, Any],
    *arguments: Any,
) -> Callable[..., Any]:
    with _lock:
        executable = executable_cache.get(key)
    if executable is None:
        executable = _compile_uncached(sampler, key, function, shardings, *arguments)
        with _lock:
            executable_cache[key] = executable
    return executable


def _compile_uncached(
    sampler: bool, _: Any, function: Callable[..., Any], shardings: dict[str, Any], *arguments: Any
) -> Callable[..., Any]:
    with measure_time("compile"):
        options: Any = {"xla_backend_optimization_level": 1} if sampler else {}
        return _trace(function, shardings, arguments).lower().compile(options)


def _trace(function: Callable[..., Any], shardings: dict[str, Any], arguments: Any) -> Any:
    """Return `jax.jit(function).trace(*arguments)`, with callbacks that keep 64-bit values."""
    traced = jax.jit(function, **shardings).trace(*arguments)
    jaxpr = traced.jaxpr
    if (packed := pack_callback_values(jaxpr)) is jaxpr:
        return traced

    def evaluate_packed(*values: Any) -> Any:
        outputs = jex.jaxpr_as_fun(packed)(*jax.tree.leaves(values))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), outputs)

    return jax.jit(evaluate_packed, **shardings).trace(*arguments)


class BatchedExecutable:
    """A staged graph compiled for blocks of `block_size`. Its arrays have the batch axis last.

    `max_size` is the size of the graph's largest array. With `is_sequential` it loops over the
    batch, which keeps one element's large matrices in a CPU's cache.
    """

    def __init__(
        self, staged: StagedGraph, block_size: int, max_size: int, is_sequential: bool = False
    ) -> None:
        self._block_size = block_size
        # Small arrays vectorize along a trailing batch axis; large ones vectorize by themselves.
        self._axis = axis = -1 if max_size < block_size and not is_sequential else 0

        def function(constants: Any, block: Any) -> Any:
            def apply_to_element(element: Any) -> Any:
                return staged.function(constants, *element)

            if is_sequential:
                return jax.lax.map(apply_to_element, block)
            return jax.vmap(apply_to_element, axis, axis, axis_size=block_size)(block)

        key = (staged.structure, block_size, axis, is_sequential)
        self._map = compiled_blocks(key, function, staged.constants)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        batch_size = max((array.shape[-1] for array in arrays), default=1)
        starts = range(0, batch_size, self._block_size)
        chunks = self._map([self._get_block(array, start) for array in arrays] for start in starts)
        outputs = [[np.moveaxis(x, self._axis, -1) for x in xs] for xs in zip(*chunks, strict=True)]
        return [concatenate_batches(parts)[..., :batch_size] for parts in outputs]

    def _get_block(self, array: np.ndarray, start: int) -> np.ndarray:
        part = array if array.shape[-1] == 1 else array[..., start : start + self._block_size]
        if part.shape[-1] < self._block_size:
            part = part[..., np.minimum(np.arange(self._block_size), part.shape[-1] - 1)]
        return np.moveaxis(part, -1, self._axis)


def concatenate_batches(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
