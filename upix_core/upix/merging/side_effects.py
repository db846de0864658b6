"""Which library calls create an object, and which mutate one."""

from __future__ import annotations

from collections import deque
from types import BuiltinMethodType, MethodWrapperType
from typing import Any

import numpy as np

_CONSTRUCTORS = (list, dict, set, sorted, np.array, np.empty, np.full, np.ones, np.zeros)
_CONSTRUCTING_METHODS = {"copy", "fromkeys", "tolist"}
_MUTATING_FUNCTIONS = (next, setattr, delattr, np.copyto, np.fill_diagonal, np.put, np.putmask)
_MUTATING_MODULES = {"_bisect", "_heapq"}
_READING_METHODS = {"copy", "count", "get", "index", "items", "keys", "values", "__getitem__"}
_MUTATING_ARRAY_METHODS = {"fill", "partition", "put", "resize", "sort", "__setitem__"}


def is_constructor(callee: Any) -> bool:
    """Return whether `callee` returns a new mutable object."""
    is_method = isinstance(callee, BuiltinMethodType) and callee.__name__ in _CONSTRUCTING_METHODS
    return is_method or any(callee is constructor for constructor in _CONSTRUCTORS)


def mutates_argument(callee: Any) -> bool:
    """Return whether `callee` mutates its first argument."""
    if isinstance(callee, BuiltinMethodType):
        if isinstance(callee.__self__, np.ufunc):
            return callee.__name__ == "at"
        if callee.__module__ in _MUTATING_MODULES:
            return not callee.__name__.startswith("bisect")
    return any(callee is function for function in _MUTATING_FUNCTIONS)


def mutates_owner(callee: Any) -> bool:
    """Return whether `callee` is a built-in method that may mutate its `__self__`."""
    if not isinstance(callee, BuiltinMethodType | MethodWrapperType):
        return False
    if isinstance(callee.__self__, np.ndarray):
        return callee.__name__ in _MUTATING_ARRAY_METHODS
    is_container = isinstance(callee.__self__, list | dict | set | deque | bytearray)
    return is_container and callee.__name__ not in _READING_METHODS
