"""Validation of integer options, and of log densities."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from upix.api import Array, get_namespace


def validate_counts(
    options: Mapping[str, Any], *, allows_none: bool = False, **minimums: int
) -> None:
    """Raise `ValueError` unless each named option is an integer of at least its minimum."""
    for name, minimum in minimums.items():
        value = options[name]
        is_valid = isinstance(value, Integral) and int(value) >= minimum
        if not is_valid and not (allows_none and value is None):
            raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def mask_invalid(log_density: Array) -> Array:
    """Return `log_density` with NaN and +∞ replaced by −∞."""
    return get_namespace(log_density).where(log_density < np.inf, log_density, -np.inf)
