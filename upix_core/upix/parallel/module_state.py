"""The module-level data that a function reads, which a worker's fresh import would not have.

A pickle names an importable function, so settings made after the import would be lost silently.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import importlib
import sys
from collections.abc import Iterable, Iterator
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from upix.staging.source import is_user_module, list_code_names

#: Values by module name and variable name.
type ModuleGlobals = dict[tuple[str, str], Any]
_SCALAR_TYPES = (type(None), Number, str, bytes, PurePath, np.generic)


def collect_module_globals(roots: Iterable[Any]) -> ModuleGlobals:
    """Return the plain data in the user's modules that the code reachable from `roots` names.

    A flag that this code assigns is left out, so that a worker does its own lazy initialization.
    """
    found: ModuleGlobals = {}
    assigned: set[tuple[str, str]] = set()
    pending, visited = list(roots), {}
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            pending += [value.__func__, value.__self__]
        elif isinstance(value, FunctionType) and is_user_module(value.__module__ or ""):
            stores = (x for x in dis.get_instructions(value) if x.opname == "STORE_GLOBAL")
            assigned |= {(value.__module__, x.argval) for x in stores}
            for module, name, variable in _iterate_variables(value):
                if not _is_plain_data(variable):
                    pending.append(variable)
                elif module in sys.modules and module != "__main__":
                    found[module, name] = variable
        elif isinstance(value, type):
            owners = (x for x in value.__mro__ if is_user_module(x.__module__))
            pending += [x for owner in owners for x in vars(owner).values()]
        elif not isinstance(value, ModuleType):
            pending += [type(value), *getattr(value, "__dict__", {}).values()]
    return {key: x for key, x in found.items() if not (isinstance(x, bool) and key in assigned)}


def restore_module_globals(state: ModuleGlobals) -> None:
    for (module, name), value in state.items():
        # A module that cannot be imported has been pickled by value, with its variables.
        with contextlib.suppress(ImportError):
            setattr(importlib.import_module(module), name, value)


def _iterate_variables(function: FunctionType) -> Iterator[tuple[str, str, Any]]:
    """Yield the module, name and value of each variable that `function` may read."""
    names = list_code_names(function.__code__)
    cells: dict[str, Any] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    namespaces = [cells, function.__globals__]
    for namespace in namespaces:
        for name in sorted(names & namespace.keys()):
            if not isinstance(value := namespace[name], ModuleType):
                yield namespace.get("__name__", ""), name, value
            elif is_user_module(value.__name__) and all(vars(value) is not x for x in namespaces):
                namespaces.append(vars(value))


def _is_plain_data(value: Any, max_depth: int = 8) -> bool:
    """Return whether a copy of `value` can replace it. `max_depth` ends a cycle of references."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return max_depth > 0 and all(_is_plain_data(x, max_depth - 1) for x in value)
    return isinstance(value, _SCALAR_TYPES)
