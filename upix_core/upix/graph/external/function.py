"""Calling a user's NumPy or compiled function once at each point."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from upix.caching import run_cache
from upix.graph.external.batch import BoundFunction, CallBatch, current_dispatcher
from upix.graph.node import Node, constant
from upix.shared_context import SharedContext

# The memo is emptied at this size, in which an entry counts for its data and an overhead.
_MAX_MEMO_BYTES, _BYTES_PER_ENTRY = 2**28, 250


@dataclass
class _Memo:
    tables: dict[Hashable, dict[bytes, np.ndarray]] = field(default_factory=dict)
    byte_count: int = 0
    #: One object for all equal functions, so that it is timed and sent to a worker only once.
    functions: dict[ExternalFunction, BoundFunction] = field(default_factory=dict)


@run_cache(1)
def _get_memo() -> _Memo:
    return _Memo()


_is_memoizing = threading.Event()


@SharedContext
@contextmanager
def memoize_external_calls() -> Iterator[None]:
    """Outside a run nothing is memoized, as the user may change what a function computes."""
    _is_memoizing.set()
    try:
        yield
    finally:
        _is_memoizing.clear()


class ExternalFunction:
    """`function` with its fixed arguments. Equal instances share operations and memoized results.

    Args:
        function: The user's function.
        leaves: The flattened arguments, with `Sampled` for each that varies.
        tree: The structure of the arguments.
        shape: The shape of one result.
        is_batched: Whether `function` takes and returns a leading batch axis.
        source: The line that calls it, for error messages.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        tree: Any,
        shape: tuple[int, ...],
        is_batched: bool,
        source: object,
    ) -> None:
        self._function, self._tree, self._source = function, tree, source
        self.shape, self._is_batched = shape, is_batched
        self._leaves = [constant(x) if _is_numeric_array(x) else x for x in leaves]
        self._key = (*map(_create_key, (function, *self._leaves)), tree, shape, is_batched)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExternalFunction) and self._key == other._key

    def evaluate(self, is_valid: np.ndarray, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return a result for each row of `arrays`; NaN, with no call, if invalid or not finite."""
        rows = [np.ascontiguousarray(x).reshape(len(x), x.size // len(x)) for x in arrays]
        is_valid = np.all([is_valid, *(np.isfinite(x).all(1) for x in rows)], axis=0)
        packed = np.hstack([np.empty((len(is_valid), 0), np.uint8), *(x.view("u1") for x in rows)])
        keys = {index: packed[index].tobytes() for index in np.flatnonzero(is_valid).tolist()}

        memo = _get_memo() if _is_memoizing.is_set() else _Memo()
        if memo.byte_count > _MAX_MEMO_BYTES:
            memo.tables, memo.byte_count = {}, 0
        table = memo.tables.setdefault((self, *((x.shape[1:], x.dtype) for x in arrays)), {})
        missing = list({key: index for index, key in keys.items() if key not in table}.values())
        if missing:
            bound = memo.functions.setdefault(self, self._bound)
            batch = CallBatch(bound, [x[missing] for x in arrays], len(missing))
            dispatcher = current_dispatcher.get()
            computed = dispatcher.evaluate(batch) if dispatcher else batch()
            for index, result in zip(missing, computed, strict=True):
                table[keys[index]] = result
                memo.byte_count += _BYTES_PER_ENTRY + packed.shape[1] + result.nbytes

        results = np.full((len(is_valid), *self.shape), np.nan)
        for index, key in keys.items():
            results[index] = table[key]
        return results

    @cached_property
    def _bound(self) -> BoundFunction:
        """Compiled code often refuses a read-only array, which the value of a node is."""
        leaves = [x.value.copy() if isinstance(x, Node) else x for x in self._leaves]
        arguments = self._tree, leaves, self.shape, self._is_batched, str(self._source)
        return BoundFunction(self._function, *arguments)


def _is_numeric_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def _create_key(value: Any) -> Hashable:
    """An unhashable value is compared by identity, which holds as its owner keeps it alive."""
    try:
        hash(value)
    except TypeError:
        return id(value)
    kind: type = type(value)
    return kind, value
