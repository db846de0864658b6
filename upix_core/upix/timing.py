"""A run's deadline, and where its time goes. Only through `max_seconds` does a clock matter."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

_is_expired: ContextVar[Callable[[float], bool] | None] = ContextVar("is_expired", default=None)


class OutOfTime(BaseException):
    """Unwinds a task or a search whose time is up. Like Ctrl-C, it passes `except Exception`."""


@contextmanager
def limit_time(is_expired: Callable[[float], bool]) -> Iterator[None]:
    """Within this, `check_deadline(cost)` raises `OutOfTime` if `is_expired(cost)`."""
    token = _is_expired.set(is_expired)
    try:
        yield
    finally:
        _is_expired.reset(token)


def limit_time_to(deadline: float) -> AbstractContextManager[None]:
    """`limit_time` for a value of `time.time`. An infinite one keeps the enclosing limit."""
    return limit_time(lambda _: time.time() > deadline) if deadline < math.inf else nullcontext()


def check_deadline(cost: float = 0.0) -> None:
    """`cost` is the nominal work since the last check, where that is counted."""
    if (is_expired := _is_expired.get()) and is_expired(cost):
        raise OutOfTime


class _ThreadTotals(threading.local):
    """The seconds that one thread has spent in each activity."""

    def __init__(self) -> None:
        self.seconds = {"stage": 0.0, "compile": 0.0}


_totals = _ThreadTotals()


@contextmanager
def measure_time(activity: str) -> Iterator[None]:
    """Count the time within, less what is counted there for another activity.

    An activity does not start after the deadline.
    """
    check_deadline()
    seconds = _totals.seconds
    start = time.perf_counter() - sum(seconds.values())
    try:
        yield
    finally:
        seconds[activity] += time.perf_counter() - sum(seconds.values()) - start


class Stopwatch:
    """Splits this thread's time into staging, compiling and running, which includes waiting."""

    def __init__(self) -> None:
        self._seconds = _totals.seconds
        self._start, self._before = time.perf_counter(), dict(self._seconds)

    def read(self) -> dict[str, float]:
        split = {name: self._seconds[name] - before for name, before in self._before.items()}
        return split | {"run": max(0.0, time.perf_counter() - self._start - sum(split.values()))}
