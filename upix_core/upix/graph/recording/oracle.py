"""The thread's source of concrete values for symbols, and the lock that serializes tracing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol

import numpy as np

from upix.graph.node import Node


class Oracle(Protocol):
    """Supplies the concrete value of a symbol when Python needs one."""

    def decide(self, node: Node) -> int:
        """Return the value of a Boolean or integer scalar on the path being run."""

    def reveal(self, node: Node, use: str) -> np.ndarray:
        """Return the value of any node, for `use` "float" or "numpy", if the path can fix it."""


class _ThreadState(threading.local):
    oracle: Oracle | None = None


thread_state = _ThreadState()
# NumPyro's handler stack is global, and so is the table of nodes.
trace_lock = threading.RLock()


def get_oracle() -> Oracle | None:
    return thread_state.oracle


def require_oracle() -> Oracle:
    if thread_state.oracle is None:
        raise TypeError("a sampled value has no concrete value here, outside its model's body")
    return thread_state.oracle


def is_running_model() -> bool:
    """Return whether this thread is inside a model's function, or JAX code that it calls."""
    return thread_state.oracle is not None


def call_between_recordings[T](function: Callable[[], T]) -> T:
    """Return `function()`, called while no other thread is recording."""
    with trace_lock:
        return function()
