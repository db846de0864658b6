"""Limiting BLAS to one thread, since its rounding depends on the thread count."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import scipy.linalg  # noqa: F401  (loads the BLAS of SciPy and XLA, for `_find_blas`)
from threadpoolctl import ThreadpoolController

from upix.shared_context import SharedContext


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """The limit is process-wide in some libraries (OpenBLAS), and thread-local in others (MKL)."""
    with _limit_process(), _find_blas().limit(limits=1):
        yield


@SharedContext
@contextmanager
def _limit_process() -> Iterator[None]:
    # threadpoolctl lets only the thread that set a limit restore it, unless that thread has ended.
    limiters = []
    _call_in_new_thread(lambda: limiters.append(_find_blas().limit(limits=1)))
    try:
        yield
    finally:
        _call_in_new_thread(limiters[0].restore_original_limits)


def _call_in_new_thread(function: Callable[[], Any]) -> None:
    (thread := threading.Thread(target=function)).start()
    thread.join()


@functools.cache
def _find_blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
