"""The options of a run, checked once."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from upix.slp.initial_values import convert_initial_values
from upix.slp.tree import MAX_DECISIONS


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `upix.infer` for the meaning of each."""

    tolerance: float = 0.01
    max_seconds: float = 600.0
    max_slps: int = 50_000
    max_decisions: int = MAX_DECISIONS
    method: Any = "auto"
    kernel: Any = None
    estimator: Any = None
    proposer: Any = "frontier"
    combiner: Any = "evidence"
    scheduler: Any = None
    executor: Any = "auto"
    progress: bool = True
    keep: Collection[str] | None = None
    checkpoint: str | os.PathLike[str] | None = None
    dtype: Any = "float64"
    initial_values: Any = ()

    @staticmethod
    def from_options(options: dict[str, Any]) -> Settings:
        known = [field.name for field in fields(Settings)]
        for name in options.keys() - known:
            nearest = difflib.get_close_matches(name, [*known, "seed"], 1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known)}."
            raise TypeError(f"Unknown keyword {name!r}. {hint}")
        return Settings(**options)

    def __post_init__(self) -> None:
        limits = {
            "tolerance": (Real, 0.5, "a number above 0 and at most 0.5"),
            "max_seconds": (Real, math.inf, "a positive number"),
            "max_slps": (Integral, math.inf, "a positive integer"),
            "max_decisions": (Integral, math.inf, "a positive integer"),
        }
        for name, (kind, maximum, description) in limits.items():
            value: Any = getattr(self, name)
            if not isinstance(value, kind) or not 0 < float(value) <= maximum:  # type: ignore[arg-type]
                raise ValueError(f"{name} must be {description}, not {value!r}")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a path, not {self.checkpoint!r}")
        dtypes = [name for name in ("float64", "float32") if _is_dtype(self.dtype, name)]
        if not dtypes:
            raise ValueError(f'dtype must be "float64" or "float32", not {self.dtype!r}')
        object.__setattr__(self, "dtype", dtypes[0])
        object.__setattr__(self, "initial_values", convert_initial_values(self.initial_values))
        if isinstance(self.keep, str):
            object.__setattr__(self, "keep", (self.keep,))


def _is_dtype(given: Any, name: str) -> bool:
    return given == name or (isinstance(given, type) and np.dtype(given) == name)
