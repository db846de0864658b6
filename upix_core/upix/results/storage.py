"""Results as netCDF-4 files. Nothing in one is ever run: it is JSON and plain arrays.

Format 1 has the attribute `upix_format`, and these one-dimensional variables:

- `header`: UTF-8 JSON with the result's fields, each SLP's, and the `layouts` of their arrays;
- `components`, optional: UTF-8 JSON with the sets of exchangeable components;
- `layout` and `rows`: for each array of each SLP in turn, its layout's number and its rows;
- `values_<dtype>`: the elements of all arrays of that type in the same order. Text is stored as
  code points, and an array whose rows are all the same as one row.

So the number of variables stays small however many SLPs and names there are.
"""

from __future__ import annotations

import io
import json
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upix.results.components import ComponentSet
from upix.results.record import Round, RunRecord, SLPResult
from upix.sampling.draws import Draws

FORMAT = 1
_CHUNK, _BATCH = 2**16, 2**22


class _Layout(NamedTuple):
    """What an array is, all but its number of rows."""

    #: "weights" begins an SLP. Then come "values", pairs of "marginal" and "probabilities", and
    #: pairs of "elements".
    role: str
    name: str
    dtype: str
    shape: Sequence[int]
    repeated: bool


def save(result: RunRecord, path: str | os.PathLike[str]) -> None:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no directory {target.parent}.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot save to {path}: it exists, and is not a file.")
    content = _serialize_result(result)
    temporary = target.with_name(f".upix-{uuid.uuid4().hex}.part")
    try:
        with temporary.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if target.is_file():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _serialize_result(result: RunRecord) -> bytes:
    """Build the file in memory, since HDF5 crashes the process after a failed write to disk."""
    import h5netcdf

    # This version of HDF5's format has checksums on its own structure.
    with h5netcdf.File(stream := io.BytesIO(), "w", libver="v110") as file:
        file.attrs["upix_format"] = FORMAT
        for name, parts in _collect_variables(result).items():
            _write_variable(file, name, parts)
    return stream.getvalue()


def read_record[R: RunRecord](path: str | os.PathLike[str], record_type: type[R]) -> R:
    """Return what `save` wrote, as a `record_type`. Raises `ValueError` for any other file."""
    import h5py

    with Path(path).expanduser().open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                (version,) = np.ravel(file.attrs["upix_format"])
                if version <= FORMAT:
                    return _read_result(file, record_type)
        except (OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is not a result that UPIX saved.") from error
    raise ValueError(
        f"{path} has format {version}, and this UPIX reads up to {FORMAT}. Upgrade UPIX to open it."
    )


def _collect_variables(result: RunRecord) -> dict[str, list[np.ndarray]]:
    """The parts of each variable of the file."""
    numbers: dict[_Layout, int] = {}
    pools, layouts, rows = defaultdict(list), [], []
    for slp in result.slps:
        for role, name, array in _iterate_arrays(slp.posterior):
            repeated = not array.strides[0]
            layout = _Layout(role, name, array.dtype.str, array.shape[1:], repeated)
            layouts.append(numbers.setdefault(layout, len(numbers)))
            rows.append(len(array))
            pools[_get_stored_dtype(array.dtype)].append(array[:1] if repeated else array)
    components = [x.to_json() for x in result.component_sets or ()]
    header = _get_fields(result, "slps", "component_sets") | {
        "slps": [
            _get_fields(slp, "posterior", "registry") | {"chains": slp.posterior.chains}
            for slp in result.slps
        ],
        "layouts": list(numbers),
    }
    return {
        "header": [np.frombuffer(json.dumps(header, default=_encode_json).encode(), np.uint8)],
        "components": [np.frombuffer(json.dumps(components).encode(), np.uint8)],
        "layout": [np.array(layouts, np.int64)],
        "rows": [np.array(rows, np.int64)],
        **{f"values_{stored}": parts for stored, parts in pools.items()},
    }


def _iterate_arrays(draws: Draws) -> Iterator[tuple[str, str, np.ndarray]]:
    yield "weights", "", np.asarray(draws.weights)
    for name, values in draws.values.items():
        yield "values", name, np.asarray(values)
    for name, (values, probabilities) in draws.marginals.items():
        yield "marginal", name, np.asarray(values)
        yield "probabilities", name, np.asarray(probabilities)
    for name, pair in draws.elements.items():
        yield from (("elements", name, np.asarray(part)) for part in pair)


def _get_stored_dtype(dtype: np.dtype) -> np.dtype:
    """The type that netCDF has for these bytes."""
    if dtype.kind in "iu" or dtype in (np.float32, np.float64):
        return dtype
    return np.dtype(np.uint32 if dtype.kind == "U" else np.uint8)


def _write_variable(file: Any, name: str, parts: Sequence[np.ndarray]) -> None:
    stored = _get_stored_dtype(parts[0].dtype)
    size = sum(part.nbytes for part in parts) // stored.itemsize
    if not size:
        return
    file.dimensions[f"{name}_size"] = size
    variable = file.create_variable(
        name,
        (f"{name}_size",),
        stored,
        chunks=(min(size, _CHUNK),),
        fletcher32=True,
        # Random floats do not shrink.
        **({} if stored.kind == "f" else {"compression": "gzip", "compression_opts": 1}),
    )
    done, batch = 0, bytearray()
    for number, part in enumerate(parts, 1):
        batch += part.tobytes()
        if batch and (len(batch) > _BATCH or number == len(parts)):
            values = np.frombuffer(batch, stored)
            variable[done : done + len(values)] = values
            done, batch = done + len(values), bytearray()


def _get_fields(record: Any, *without: str) -> dict[str, Any]:
    return {x.name: getattr(record, x.name) for x in fields(record) if x.name not in without}


def _encode_json(value: Any) -> Any:
    """What a method may put in its diagnostics, in JSON's terms."""
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if not hasattr(value, "__array__") or np.asarray(value).dtype.kind not in "biufU":
        return repr(value)
    array = np.asarray(value)
    return {"__array__": array.tolist()} if array.ndim else array.item()


def _decode_json(record: dict[str, Any]) -> Any:
    return np.array(record["__array__"]) if record.keys() == {"__array__"} else record


def _read_result[R: RunRecord](file: Any, record_type: type[R]) -> R:
    header = json.loads(file["header"][:].tobytes(), object_hook=_decode_json)
    layouts = [_Layout(*layout) for layout in header.pop("layouts")]
    slps = [
        SLPResult(
            **_convert_lists_to_tuples(record, "chains"),
            posterior=Draws(**draws, chains=record["chains"]),
        )
        for record, draws in zip(header["slps"], _read_draws(file, layouts), strict=True)
    ]
    history = tuple(Round(*entry) for entry in header["history"])
    components = json.loads(file["components"][:].tobytes()) if "components" in file else []
    return record_type(
        **_convert_lists_to_tuples(header, "slps", "history"),
        slps=tuple(slps),
        history=history,
        component_sets=tuple(map(ComponentSet.from_json, components)) or None,
    )


def _convert_lists_to_tuples(record: Mapping[str, Any], *without: str) -> dict[str, Any]:
    return {
        k: tuple(v) if isinstance(v, list) else v for k, v in record.items() if k not in without
    }


def _read_draws(file: Any, layouts: Sequence[_Layout]) -> list[dict[str, Any]]:
    """The fields of each SLP's `Draws`, as views of the pools."""
    dtypes = [np.dtype(layout.dtype) for layout in layouts]
    if any(dtype.kind not in "biufcU" for dtype in dtypes):
        raise TypeError("only numbers and text are stored")
    keys = [f"values_{_get_stored_dtype(dtype)}" for dtype in dtypes]
    pools = {key: file[key][:] if key in file else b"" for key in set(keys)}
    strides = [
        [dtype.itemsize * math.prod(layout.shape[axis:]) for axis in range(len(layout.shape) + 1)]
        for layout, dtype in zip(layouts, dtypes, strict=True)
    ]
    used = dict.fromkeys(pools, 0)
    found: list[dict[str, Any]] = []
    for number, rows in zip(file["layout"][:].tolist(), file["rows"][:].tolist(), strict=True):
        role, name, _, shape, repeated = layouts[number]
        key, (row, *inner) = keys[number], strides[number]
        steps = (0 if repeated else row, *inner)
        array = np.ndarray((rows, *shape), dtypes[number], pools[key], used[key], steps)
        used[key] += row * (min(rows, 1) if repeated else rows)
        if role == "weights":
            found.append({"weights": array, "values": {}, "marginals": {}, "elements": {}})
        elif role == "values":
            found[-1]["values"][name] = array
        else:
            pairs = found[-1]["elements" if role == "elements" else "marginals"]
            pairs[name] = (*pairs.get(name, ()), array)
    return found
