"""Reusing the distributions that a model constructs from the same constants in every run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import numpyro.distributions as dist

from upix.graph.eager import is_evaluating
from upix.replay.families import ClosedForm, find_closed_form

_MAX_DISTRIBUTIONS, _MAX_ARRAY_SIZE = 4096, 64


class DistributionCache:
    """An entry of NumPyro's `COERCIONS`, which may return an instance in place of a new one."""

    def __init__(self) -> None:
        self._distributions: dict[Hashable, dist.Distribution] = {}
        #: The closed form of each cached distribution, by its `id`.
        self.closed_forms: dict[int, ClosedForm | None] = {}

    def __call__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key: list[Hashable] = [cls, *kwargs]
        for value in (*args, *kwargs.values()):
            kind: type = type(value)
            if kind is float or value is None:
                key.append(value)
            elif kind is int or kind is np.float64:
                key.append((kind, value))
            elif kind is np.ndarray and value.size <= _MAX_ARRAY_SIZE and value.dtype == float:
                key.append((value.shape, value.tobytes()))
            else:
                return None
        if not is_evaluating():
            return None
        distribution = self._distributions.get(frozen_key := tuple(key))
        if distribution is None and cls.__module__.startswith("numpyro."):
            if len(self._distributions) >= _MAX_DISTRIBUTIONS:
                self._distributions.clear()
                self.closed_forms.clear()
            keywords = {name: _copy_array(value) for name, value in kwargs.items()}
            distribution = type.__call__(cls, *map(_copy_array, args), **keywords)
            self._distributions[frozen_key] = distribution
            self.closed_forms[id(distribution)] = find_closed_form(distribution)
        return distribution


def _copy_array(value: Any) -> Any:
    return value.copy() if type(value) is np.ndarray else value
