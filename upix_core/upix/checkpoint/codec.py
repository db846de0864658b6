"""States as JSON and .npy arrays. Reading builds only dataclasses and named tuples."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import io
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

#: Makes an object from the stored name of its class and its fields.
type Builder = Callable[[str, dict[str, Any]], Any]


class Record:
    """A `Builder` that imports nothing. The stored fields become attributes."""

    __slots__ = ("__dict__", "class_name_")

    def __init__(self, class_name: str, fields: dict[str, Any]) -> None:
        self.class_name_ = class_name
        vars(self).update(fields)


def encode(value: Any, store: Callable[[bytes], str]) -> Any:
    """`value` in JSON's terms. `store` keeps the bytes of an array and gives them a name."""

    def convert_all(parts: Any) -> list[Any]:
        return [encode(part, store) for part in parts]

    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"scalar": value.item(), "dtype": value.dtype.name}
    if isinstance(value, np.ndarray | np.generic):
        np.save(stream := io.BytesIO(), value, allow_pickle=False)
        return {"array": store(stream.getvalue())}
    if isinstance(value, jax.Array):
        if isinstance(value.dtype, np.dtype):
            return {"device": encode(np.asarray(value), store)}
        words = np.asarray(jax.random.key_data(value))
        return {"key": encode(words, store), "impl": str(jax.random.key_impl(value))}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif _is_named_tuple(type(value)):
        fields = value._asdict()
    elif isinstance(value, Mapping):
        return {"keys": convert_all(value), "values": convert_all(value.values())}
    elif type(value) in _COLLECTIONS.values():
        return {"collection": type(value).__name__, "items": convert_all(value)}
    else:
        raise TypeError(f"a {type(value).__name__} is not plain data")
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    if "<locals>" in name:
        raise TypeError(f"{name} is defined inside a function")
    return {"class": name, "fields": dict(zip(fields, convert_all(fields.values()), strict=True))}


def decode(data: Any, fetch: Callable[[str], bytes], build: Builder) -> Any:
    """The inverse of `encode`. Raises `ValueError` for what that could not have written."""

    def convert_all(parts: Any) -> list[Any]:
        return [decode(part, fetch, build) for part in parts]

    match data:
        case None | bool() | int() | float() | str():
            return data
        case {"scalar": number, "dtype": dtype}:
            return np.array(number, dtype)[()]
        case {"array": name}:
            return np.load(io.BytesIO(fetch(name)), allow_pickle=False)
        case {"device": array}:
            return jax.device_put(decode(array, fetch, build))
        case {"key": words, "impl": impl}:
            return jax.random.wrap_key_data(decode(words, fetch, build), impl=impl)
        case {"keys": keys, "values": values}:
            return dict(zip(convert_all(keys), convert_all(values), strict=True))
        case {"collection": value_type, "items": items} if value_type in _COLLECTIONS:
            return _COLLECTIONS[value_type](convert_all(items))
        case {"class": name, "fields": fields}:
            return build(name, dict(zip(fields, convert_all(fields.values()), strict=True)))
    raise ValueError(f"unknown entry {str(data)[:60]}")


_COLLECTIONS = {value_type.__name__: value_type for value_type in (list, tuple, set, frozenset)}


def _is_named_tuple(value_type: type) -> bool:
    return issubclass(value_type, tuple) and hasattr(value_type, "_fields")


def _import_class(name: str) -> Any:
    module, _, path = name.partition(":")
    # A method may import its states' module only once it runs. A `__main__` would run on import.
    if module not in sys.modules and module.endswith("__main__"):
        raise ValueError(f"{name} is in a script")
    try:
        found = sys.modules.get(module) or importlib.import_module(module)
        value_type = functools.reduce(getattr, path.split("."), found)
    except (ImportError, AttributeError):
        raise ValueError(f"{name} no longer exists") from None
    if not isinstance(value_type, type) or not (
        dataclasses.is_dataclass(value_type) or _is_named_tuple(value_type)
    ):
        raise ValueError(f"{name} is neither a dataclass nor a named tuple")
    return value_type


def build_instance(class_name: str, fields: dict[str, Any]) -> Any:
    """A `Builder` of dataclasses and named tuples. Raises `ValueError` if the class has changed."""
    value_type = _import_class(class_name)
    is_tuple = _is_named_tuple(value_type)
    expected = (
        value_type._fields if is_tuple else [field.name for field in dataclasses.fields(value_type)]
    )
    if list(fields) != list(expected):
        raise ValueError(f"{value_type.__name__} has other fields")
    if is_tuple:
        return tuple.__new__(value_type, fields.values())
    built = object.__new__(value_type)
    for name, value in fields.items():
        object.__setattr__(built, name, value)
    return built
