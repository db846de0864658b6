"""Counting the points at which each run evaluates external functions."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_lock = threading.Lock()
_active_counters: list[CallCounter] = []
#: That of the run which this thread works for.
current_counter: ContextVar[CallCounter | None] = ContextVar("call_counter", default=None)


class CallCounter:
    """The external calls of one run, including those that workers made for it."""

    def __init__(self) -> None:
        self.count = 0

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Within this, the calls of this thread add to `count`."""
        token = current_counter.set(self)
        with _lock:
            _active_counters.append(self)
        try:
            yield
        finally:
            current_counter.reset(token)
            with _lock:
                _active_counters.remove(self)


def count_calls(call_count: int) -> None:
    """Add to this thread's counter. A callback thread of XLA has none, and adds to all."""
    own = current_counter.get()
    with _lock:
        for counter in [own] if own else _active_counters:
            counter.count += call_count
