"""Spreading independent NumPy work over the cores, as XLA spreads its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from upix.devices.blas import limit_blas_threads

# Each operation takes the interpreter lock once, so further threads mostly wait for it.
_MAX_THREAD_COUNT = 4


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function` of each item, in order. It must not read context variables."""
    if (thread_count := min(get_core_count(), _MAX_THREAD_COUNT, len(items))) < 2:
        return list(map(function, items))

    def run_share(first: int) -> list[Result]:
        with limit_blas_threads():
            return list(map(function, items[first::thread_count]))

    with ThreadPoolExecutor(thread_count) as pool:
        shares = list(pool.map(run_share, range(thread_count)))
    return [shares[index % thread_count][index // thread_count] for index in range(len(items))]


@functools.cache
def get_core_count() -> int:
    import loky

    return loky.cpu_count()
