"""Comparing array elements by their bits, since `==` equates 0.0 with -0.0 and NaN with nothing."""

from __future__ import annotations

from typing import Any

import numpy as np


def are_identical(array: np.ndarray, other: Any) -> bool:
    """Return whether `array` equals `other` bit for bit, after broadcasting."""
    return bool(np.all(_view_bits(array) == _view_bits(np.asarray(other))))


def find_distinct(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `values` of `array`, and `indices` such that `values[indices]` is it."""
    bits, indices = np.unique(_view_bits(array), return_inverse=True)
    return bits.view(array.dtype), indices.reshape(array.shape)


def find_distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each distinct row first occurs, and for each row its index among those."""
    index_of: dict[bytes, int] = {}
    indexes = np.array([index_of.setdefault(row.tobytes(), len(index_of)) for row in matrix])
    return np.unique(indexes, return_index=True)[1], indexes


def _view_bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")
