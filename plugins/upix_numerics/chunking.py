"""Processing many rows in bounded memory."""

from __future__ import annotations

# The most array entries that are processed at once.
_CHUNK_ENTRIES = 2**20


def split_rows(row_count: int, row_size: int) -> list[slice]:
    """Return consecutive slices, each of one row or of at most 2²⁰ entries."""
    step = max(1, _CHUNK_ENTRIES // max(1, row_size))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]
