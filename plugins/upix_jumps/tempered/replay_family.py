"""Evaluating traces by running the model function for each, which suits any model."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from upix.analysis import Address, Replayer
from upix.api import SLP, Meter, Registry, TraceGroup, run_cache
from upix_jumps.tempered.family import PRIOR_DRAW_COUNT, Family, summarize_prior
from upix_jumps.tempered.layout import Field, Key, Layout
from upix_jumps.tempered.reference import MAX_CELL_COUNT

# Nominal nanoseconds, for a run and for each of its latents.
_RUN_COST, _SITE_COST = 5e4, 1e4
# The first runs also show how the prior of a site varies with the path.
_SURVEY_RUN_COUNT, _MAX_NEW_SITES = 16, 3


class _MissingColumn(BaseException):
    """Ends a run. Not an `Exception`, so that the model cannot catch it."""


class ReplayFamily(Family):
    pilot_count = 12

    def __init__(
        self, registry: Registry, layout: Layout, meter: Meter, rng: np.random.Generator
    ) -> None:
        super().__init__(layout, meter, rng)
        self._registry, self._replayer = registry, _get_replayer(registry)
        self._columns: dict[Address, list[int]] = {}
        #: The log density and active columns of each row of integers, since chains repeat those.
        self._integer_rows: dict[bytes, tuple[float, list[int]]] = {}

    def evaluate(
        self, values: np.ndarray, is_needed: np.ndarray, is_extendable: Any = True
    ) -> tuple[np.ndarray, np.ndarray]:
        log_joint, is_active = np.full(len(values), -np.inf), np.zeros(values.shape, bool)
        is_integer = (values == values.round()).all()
        for index in np.flatnonzero(is_needed).tolist():
            row, used, key = values[index].tolist(), list[int](), values[index].tobytes()
            try:
                log_density, used = self._integer_rows.get(key) or (
                    self._replayer.run(functools.partial(self._read, row, used)),
                    used,
                )
                log_joint[index] = log_density
                if is_integer:
                    self._integer_rows[key] = log_density, used
            except _MissingColumn:
                # A recursion has sites without end. Few are added at a time, and only at β = 1.
                if not row and index < _SURVEY_RUN_COUNT:
                    self._request_fields(row, math.inf)
                elif row and np.broadcast_to(is_extendable, len(values))[index]:
                    self._request_fields(row, _MAX_NEW_SITES)
            is_active[index, used] = True
            self.meter.charge(_RUN_COST + _SITE_COST * len(used))
        return log_joint, is_active

    def group_traces(self, values: np.ndarray) -> Sequence[TraceGroup]:
        runs = [functools.partial(self._read, row, []) for row in values.tolist()]
        return self._replayer.group_traces(runs)

    def find_slp(self, values: np.ndarray) -> SLP | None:
        with suppress(_MissingColumn):
            return self._replayer.find_slp(functools.partial(self._read, values.tolist(), []))
        return None

    def _read(self, row: list[float], used: list[int], address: Address) -> list[float]:
        if (columns := self._columns.get(address)) is None:
            columns = list(map(self.layout.find_column, _list_keys(address)))
            if -1 in columns:
                raise _MissingColumn
            self._columns[address] = columns
        used += columns
        return [row[column] for column in columns]

    def _request_fields(self, row: list[float], max_count: float) -> None:
        """Request the fields that `row` lacks, on a path that takes the others from the prior.

        A new `Replayer` meets each site in this very run, whatever this process has run before.
        The run ends after `max_count` such sites.
        """
        counter = itertools.count()

        def read(address: Address) -> list[float]:
            keys = _list_keys(address)
            columns = list(map(self.layout.find_column, keys))
            if -1 not in columns:
                return [row[column] for column in columns]
            if next(counter) >= max_count:
                raise _MissingColumn
            fields, source = list(map(self.get_field, keys)), summarize_prior(address.site)
            if all(field and source in field.sources for field in fields):
                choice = self.rng.integers(PRIOR_DRAW_COUNT - 2)
                return [field.prior_draws[choice] for field in fields if field]
            draws, bounds = address.draw_prior(PRIOR_DRAW_COUNT, self.rng), _get_bounds(address)
            if bounds and np.ptp(address.site.bounds) < MAX_CELL_COUNT / 2:
                # The window then covers all values, however improbable.
                draws[-2:] = np.reshape(address.site.bounds, (2, -1))
            for key, own in zip(keys, draws.T, strict=True):
                self.request_field(Field(key, own.copy(), bounds, sources=(source,)))
            return draws[0].tolist()

        with suppress(_MissingColumn):
            Replayer(self._registry).run(read)


def _list_keys(address: Address) -> list[Key]:
    kind = "binary" if address.is_binary else "int" if address.is_discrete else "real"
    return [(address.name, index, kind) for index in range(address.size)]


def _get_bounds(address: Address) -> tuple[float, float] | None:
    if not address.is_discrete:
        return None
    return (0.0, 1.0) if address.is_binary else (-np.inf, np.inf)


@run_cache(1)
def _get_replayer(registry: Registry) -> Replayer:
    return Replayer(registry)
