"""Caches that hold a model's data, and so must not outlive its run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from upix.shared_context import SharedContext

_caches: list[Any] = []


def run_cache[Function: Callable[..., Any]](size: int) -> Callable[[Function], Function]:
    """`functools.lru_cache(size)` for a module's own function, emptied when the last run ends."""

    def decorate(function: Function) -> Any:
        _caches.append(cached := functools.lru_cache(size)(function))
        return cached

    return decorate


def empty_run_caches() -> None:
    for cached in _caches:
        cached.cache_clear()


@SharedContext
@contextmanager
def retain_run_caches() -> Iterator[None]:
    """Keep the caches until all concurrent runs end: a `Meter` counts by program identity."""
    try:
        yield
    finally:
        empty_run_caches()
