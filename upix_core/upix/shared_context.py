"""Process-wide settings that concurrent runs enter and exit in any order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


class SharedContext[T]:
    """A reference-counted context manager: the first caller enters it, and the last exits it.

    `create` gets the arguments of the first caller, and later callers get the same value.
    """

    def __init__(self, create: Callable[..., AbstractContextManager[T]]) -> None:
        self._create, self._stack = create, ExitStack()
        self._lock, self._reference_count = threading.RLock(), 0

    @contextmanager
    def __call__(self, *arguments: Any) -> Iterator[T]:
        with self._lock:
            if not self._reference_count:
                self._value = self._stack.enter_context(self._create(*arguments))
            self._reference_count += 1
        try:
            yield self._value
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._stack.close()
