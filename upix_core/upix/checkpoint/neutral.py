"""Estimates, draws and traces as dicts of arrays and numbers, which every release can read."""

from __future__ import annotations

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from upix.plugins.protocols import Estimate
from upix.sampling.draws import Draws
from upix.seeds import create_generator
from upix.slp.trace_group import TraceGroup, Traces
from upix.weights import resample_systematic

# These names are part of the file format.
ESTIMATE_NUMBERS = (
    "log_evidence",
    "log_evidence_se",
    "effective_size",
    "effort",
    "log_upper_bound",
)
_ESTIMATE_FIELDS = (*ESTIMATE_NUMBERS, "diagnostics", "doubts")
_DRAWS_FIELDS = ("values", "weights", "chains", "marginals", "elements")
_MAX_ROWS, _MIN_ROWS, _MAX_ELEMENTS = 2**17, 256, 2**21


def export_estimate(estimate: Estimate) -> dict[str, Any]:
    return {name: getattr(estimate, name) for name in _ESTIMATE_FIELDS}


def export_draws(draws: Draws, effective_size: float) -> dict[str, Any]:
    """At most 16 MiB of `draws`, resampled if need be, and their effective sample size."""
    width = sum(math.prod(np.shape(array)[1:]) for array in draws.values.values())
    count = int(np.clip(_MAX_ELEMENTS // (width + 1), _MIN_ROWS, _MAX_ROWS))
    if len(draws.weights) > count:
        indices = resample_systematic(draws.weights, count, create_generator(0))
        rows, repeats = np.unique(indices, return_counts=True)
        values = {name: np.asarray(array)[rows] for name, array in draws.values.items()}
        draws = replace(draws, values=values, weights=repeats / count, chains=None)
        if effective_size < math.inf:
            effective_size /= 1 + effective_size / count
    return {name: getattr(draws, name) for name in _DRAWS_FIELDS} | {"size": effective_size}


def import_draws(record: Mapping[str, Any]) -> tuple[Draws, float]:
    return Draws(**{name: record[name] for name in _DRAWS_FIELDS}), record["size"]


def export_traces(traces: Traces, effective_size: float) -> tuple[dict[str, Any], float]:
    """About 16 MiB of `traces`, thinned in time if need be, and their effective sample size.

    The groups' arrays are joined by name, type and shape, since there may be very many.
    """
    length = traces.draw_count // traces.chain_count
    element_count = sum(x.size for group in traces.groups for x in group.values.values())
    stride = max(1, min(math.ceil(element_count / _MAX_ELEMENTS), traces.draw_count // _MIN_ROWS))
    is_kept = np.arange(traces.draw_count) % length % stride == (length - 1) % stride
    new_indexes, draw_count = np.cumsum(is_kept) - 1, int(is_kept.sum())
    groups = traces.groups
    if stride > 1:
        groups = [
            replace(
                group,
                indexes=new_indexes[group.indexes[rows]],
                values={name: array[rows] for name, array in group.values.items()},
            )
            for group in groups
            if (rows := np.flatnonzero(is_kept[group.indexes])).size
        ]
        effective_size /= 1 + effective_size / draw_count
    columns: defaultdict[Any, list[np.ndarray]] = defaultdict(list)
    numbers: dict[Any, int] = {}
    layout = []
    for group in groups:
        for name, array in group.values.items():
            columns[key := (name, array.dtype, array.shape[1:])].append(array)
            layout.append(numbers.setdefault(key, len(numbers)))
    return {
        "chain_count": traces.chain_count,
        "groups": json.dumps(
            [(x.path, x.label, len(x.indexes), len(x.values)) for x in groups], default=int
        ),
        "indexes": np.concatenate([group.indexes for group in groups]),
        "layout": np.array(layout, np.int32),
        "columns": [(key[0], np.concatenate(arrays)) for key, arrays in columns.items()],
    }, effective_size


def import_traces(record: Mapping[str, Any]) -> Traces:
    columns, layout = record["columns"], iter(record["layout"].tolist())
    groups, offsets, start = [], [0] * len(columns), 0
    for path, label, count, name_count in json.loads(record["groups"]):
        values = {}
        for number in itertools.islice(layout, name_count):
            name, array = columns[number]
            values[name] = array[offsets[number] : offsets[number] + count]
            offsets[number] += count
        indexes, start = record["indexes"][start : start + count], start + count
        groups.append(TraceGroup(tuple(path), label, indexes, values))
    return Traces(groups, record["chain_count"], start)
