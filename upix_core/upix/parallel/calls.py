"""Splitting the calls of external functions among the workers of a `Pool`."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from upix.graph.external.batch import BoundFunction, CallBatch, current_dispatcher
from upix.parallel.pool import Pool
from upix.plugins.loop_protocols import Session

# Long beside a round trip to a worker, and short beside a deadline's accuracy.
_SECONDS_PER_CHUNK = 0.05


class _PoolDispatcher:
    """Clocks decide only where a call is made, which its result does not depend on."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._seconds_per_call: dict[BoundFunction, float] = {}

    @property
    def has_external_function(self) -> bool:
        return self._pool.has_external_function

    @has_external_function.setter
    def has_external_function(self, value: bool) -> None:
        self._pool.has_external_function = value

    def evaluate(self, batch: CallBatch) -> list[np.ndarray]:
        pool, function = self._pool, batch.function
        # A batched function may have its own processes, so it is split only on explicit request.
        if batch.size == 1 or not pool.is_idle or (function.is_batched and pool.caller_works):
            return batch()
        worker_count = max(len(pool.workers), 1)
        if function.is_batched:
            return self._run_chunks(batch, math.ceil(batch.size / worker_count))
        if function not in self._seconds_per_call:
            results = self._run_chunks(batch.slice_rows(0, worker_count), 1)
            rest = batch.slice_rows(len(results), batch.size)
            return results + (self.evaluate(rest) if rest.size else [])
        seconds = batch.size * self._seconds_per_call[function]
        if seconds < _SECONDS_PER_CHUNK and pool.caller_works:
            return self._run_chunks(batch, None)
        pool.planned_call_seconds += seconds
        chunk_count = worker_count * (1 + seconds // (_SECONDS_PER_CHUNK * worker_count))
        return self._run_chunks(batch, math.ceil(batch.size / chunk_count))

    def _run_chunks(self, batch: CallBatch, chunk_size: int | None) -> list[np.ndarray]:
        """Return `batch()`, and time it. With no `chunk_size` it runs in this thread."""
        starts, start_time = range(0, batch.size, chunk_size or batch.size), time.perf_counter()
        if chunk_size:
            parts = self._pool.map_calls([batch.slice_rows(x, x + chunk_size) for x in starts])
        else:
            parts = [batch()]
        concurrency = min(max(len(self._pool.workers), 1), len(starts))
        seconds = (time.perf_counter() - start_time) * concurrency
        self._seconds_per_call[batch.function] = seconds / batch.size
        return [result for part in parts for result in part]


@contextmanager
def dispatch_calls(session: Session) -> Iterator[None]:
    """Within this, the workers of `session` make this thread's external calls, if it has any."""
    token = current_dispatcher.set(_PoolDispatcher(session) if isinstance(session, Pool) else None)
    try:
        yield
    finally:
        current_dispatcher.reset(token)
