"""The forms in which a model's data are offered to its function."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from upix.graph.recording.conversion import DataError, convert_to_array
from upix.staging.model import Model
from upix.staging.source import list_code_names

type Converter = Callable[[Any], Any]

_NARROW_DTYPES = {"float16", "float32", "int8", "int16", "int32", "uint8", "uint16"}


class DataForms:
    """A model with each form of its data; a run that fails is repeated with the next.

    JAX takes no lists, columns or tables, but a model may use them as such, so the data come as
    given, then as arrays, then with tables that yield arrays. Some JAX functions drop the mask of
    a masked array, so a form with NaN under each mask precedes these. Each is made on first use.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._forms: dict[Converter | None, Model | None] = {
            None: _convert_model(model, _widen, False)
        }

    def __iter__(self) -> Iterator[Model]:
        for convert in (_fill_masked_with_nan, None, _convert_to_array, _wrap_table):
            if convert and convert not in self._forms:
                converted = _convert_model(self._model, convert, True)
                is_new = converted is not self._model
                self._forms[convert] = _convert_model(converted, _widen, False) if is_new else None
            if form := self._forms[convert]:
                yield form


def _convert_model(model: Model, convert: Converter, includes_captured: bool) -> Model:
    function = model.function
    if includes_captured:
        function = _convert_captured(function, convert, getattr(function, "__module__", None), ())
    given = {"args": dict(enumerate(model.args)), "kwargs": dict(model.kwargs)}
    if (converted := _convert_nested(given, convert)) is given and function is model.function:
        return model
    return Model(function, tuple(converted["args"].values()), converted["kwargs"])


def _convert_nested(value: Any, convert: Converter) -> Any:
    """Convert the fields of dicts and records. Return `value` itself if none changes."""
    is_record = dataclasses.is_dataclass(type(value)) or type(value) is SimpleNamespace
    if type(value) is dict:
        fields = value
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        fields = value._asdict()
    elif is_record and hasattr(value, "__dict__"):
        # A record may refer back to itself, so only its own fields are converted.
        changes = {name: new for name, x in vars(value).items() if (new := convert(x)) is not x}
        value = copy.copy(value) if changes else value
        vars(value).update(changes)
        return value
    else:
        return convert(value)
    converted = {key: _convert_nested(part, convert) for key, part in fields.items()}
    if all(converted[key] is fields[key] for key in fields):
        return value
    return converted if fields is value else value._replace(**converted)


def _convert_captured(
    function: Any, convert: Converter, module: str | None, callers: tuple[Any, ...]
) -> Any:
    """Return `function`, or a copy whose closure and globals hold converted columns and tables.

    The functions of `module` that it refers to are converted too, except `callers`.
    """
    if isinstance(function, Messenger):
        module = getattr(function.fn, "__module__", None)
        if (inner := _convert_captured(function.fn, convert, module, callers)) is not function.fn:
            function = copy.copy(function)
            function.fn = inner
        return function
    if not inspect.isfunction(function) or function.__module__ != module or function in callers:
        return function

    def convert_variable(value: Any) -> Any:
        is_labeled = hasattr(type(value), "to_numpy") or hasattr(type(value), "data_vars")
        if is_labeled or isinstance(value, np.ma.MaskedArray):
            return convert(value)
        return _convert_captured(value, convert, module, (*callers, function))

    namespace, cells = function.__globals__, function.__closure__ or ()
    variables: dict[Any, Any] = {
        name: namespace[name] for name in list_code_names(function.__code__) if name in namespace
    }
    variables |= {i: cell.cell_contents for i, cell in enumerate(cells) if cell != CellType()}
    changes = {key: new for key, x in variables.items() if (new := convert_variable(x)) is not x}
    if not changes:
        return function
    closure = tuple(CellType(changes.pop(i)) if i in changes else x for i, x in enumerate(cells))
    namespace = namespace | changes if changes else namespace
    converted = FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    converted.__kwdefaults__ = function.__kwdefaults__
    return converted


def _fill_masked_with_nan(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "iuf" and value.mask.any():
        filled = value.astype(float).filled(np.nan)
        return np.ma.array(filled, mask=value.mask, fill_value=value.fill_value)
    return value


def _widen(value: Any) -> Any:
    """A narrow dtype is how the data were stored, not how the model should compute."""
    if isinstance(value, np.ndarray | jax.Array) and str(value.dtype) in _NARROW_DTYPES:
        wide = np.asanyarray(value).astype(float if value.dtype.kind == "f" else int)
        with jax.enable_x64(True):
            return wide if isinstance(value, np.ndarray) else jax.device_put(wide)
    return value


def _convert_to_array(value: Any) -> Any:
    is_sequence = isinstance(value, list | tuple | range)
    is_unmasked = isinstance(value, np.ma.MaskedArray) and not np.ma.is_masked(value)
    if not (is_sequence or is_unmasked or hasattr(value, "to_numpy")):
        return value
    try:
        is_text = np.asarray(value).dtype.kind in "SU"
        return value if is_text else _widen(convert_to_array(value))
    except (DataError, ValueError):
        return value


def _wrap_table(value: Any) -> Any:
    if hasattr(value, "columns") or hasattr(value, "data_vars"):
        return _Table(value)
    return _convert_to_array(value)


class _Table:
    """A data frame or data set whose columns come out as arrays."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, key: Any) -> Any:
        selection = self._table[key]
        is_column_list = isinstance(key, list)
        return _convert_to_array(selection) if is_column_list else _wrap_table(selection)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._table, name)
        if name in ("loc", "iloc"):
            return _Table(value)
        return _wrap_table(value) if hasattr(value, "to_numpy") else value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(convert_to_array(self._table), dtype)

    def __len__(self) -> int:
        return len(self._table)
