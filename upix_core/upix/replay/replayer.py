"""The log joint density of whole traces, by running the model function once for each."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from upix.replay.address import AddressTable, GetCoordinates
from upix.replay.density_run import CoordinateReader, DensityRun
from upix.replay.grouping import MAX_STAGED_COUNT, group_runs
from upix.replay.runner import Runner
from upix.replay.staged_trace import StagedTrace
from upix.slp.slp import SLP, Registry
from upix.slp.trace_group import TraceGroup


class Replayer:
    """Evaluates traces of `registry.model` without staging their SLPs.

    A trace is a function that returns the coordinates of an `Address`, as `Space` defines them. It
    is called once for each latent that the run meets, in program order. A trace that a plain run
    cannot evaluate, such as one with a masked latent, is staged instead.

    A replay does not validate: invalid parameters give a density of zero, and an index that is out
    of bounds is clamped as in JAX. `validate_slp` reports both.

    The densities of discrete traces are cached in a trie of at most `max_cache_size` nodes.
    """

    def __init__(self, registry: Registry, max_cache_size: int = 2**17) -> None:
        self._runner = Runner(registry.model, registry.max_decisions)
        self._addresses: AddressTable = {}
        self._trie = _DiscreteTrie(max_cache_size)

    def run(self, get_coordinates: GetCoordinates) -> float:
        """Return log prior + log Jacobian + log likelihood, which is finite or minus infinity.

        A run stops at the first site with zero density, and past `max_decisions`. The results of
        traces that have only discrete latents are cached.

        Raises:
            ModelError: The model raises an error where the density so far is positive.
        """
        reader = CoordinateReader(self._addresses, get_coordinates)
        if (log_density := self._trie.find(reader)) is None:
            log_density = self._compute_log_density(reader)
            self._trie.insert(reader, log_density)
        return log_density

    def verify(self, get_coordinates: GetCoordinates) -> bool:
        """Return whether `run` equals the log density of the trace's staged SLP, up to rounding."""
        reader = CoordinateReader(self._addresses, get_coordinates)
        actual, expected = self._compute_log_density(reader), self._stage(reader).log_density
        return math.isclose(actual, expected, rel_tol=1e-7, abs_tol=1e-7)

    def find_slp(self, get_coordinates: GetCoordinates) -> SLP | None:
        """Return the trace's SLP, or None if a latent is outside its support."""
        return self._stage(CoordinateReader(self._addresses, get_coordinates)).slp

    def group_traces(
        self, runs: Sequence[GetCoordinates], max_staged_count: int = MAX_STAGED_COUNT
    ) -> list[TraceGroup]:
        """Return the values of `runs`, grouped by SLP in order of first occurrence.

        A group has the `path` and `label` of its SLP if each decision reads a discrete site itself
        and pins it, as `if flag` and `range(k)` do. So have the `max_staged_count` largest other
        groups, which are staged. Any further `path` starts with −2³¹ and only identifies its group.

        Raises:
            ValueError: A trace has zero density.
        """
        readers = [CoordinateReader(self._addresses, run) for run in runs]
        paths, labels, values = [], [], []
        for index, reader in enumerate(readers):
            if (run := self._runner.execute(DensityRun, True, reader)).ending == "returned":
                paths.append(run.path)
                labels.append(run.label)
                values.append(run.values)
                continue
            staged = self._stage(reader)
            if not staged.slp or staged.log_density == -math.inf:
                raise ValueError(f"runs[{index}] is a trace with zero density")
            paths.append(staged.slp.path)
            labels.append(staged.slp.label)
            values.append(staged.compute_values())
        return group_runs(
            paths, labels, values, lambda index: self._stage(readers[index]).slp, max_staged_count
        )

    def _compute_log_density(self, reader: CoordinateReader) -> float:
        run = self._runner.execute(DensityRun, False, reader)
        if run.ending in ("impossible", "truncated"):
            return -math.inf
        if run.ending != "returned" or run.has_masked_latent:
            return self._stage(reader).log_density
        return run.log_density if math.isfinite(run.log_density) else -math.inf

    def _stage(self, reader: CoordinateReader) -> StagedTrace:
        return StagedTrace(self._runner.get_registry(), reader)


class _DiscreteTrie:
    """The log densities of traces that have only discrete latents. It is emptied when full.

    A node is a log density, or the next address with a node for each of its values that was seen.
    """

    def __init__(self, max_node_count: int) -> None:
        self._max_node_count = max_node_count
        self._root: dict[Hashable, Any] = {}
        self._node_count = 0

    def find(self, reader: CoordinateReader) -> float | None:
        node = self._root.get(None)
        while type(node) is tuple:
            address, children = node
            node = children.get(_create_key(reader.read(address)))
        return node  # type: ignore[no-any-return]

    def insert(self, reader: CoordinateReader, log_density: float) -> None:
        if not all(address.is_discrete for address in reversed(reader.coordinates)):
            return
        if self._node_count >= self._max_node_count:
            self._root, self._node_count = {}, 0
        children, key = self._root, None
        for address, coordinates in reader.coordinates.items():
            if (node := children.get(key)) is None:
                node = children[key] = (address, {})
                self._node_count += 1 + address.size // 8
            children, key = node[1], _create_key(coordinates)
        children[key] = log_density
        self._node_count += len(coordinates) // 8 + 1 if reader.coordinates else 1


def _create_key(coordinates: Sequence[float]) -> Any:
    return coordinates[0] if len(coordinates) == 1 else np.asarray(coordinates, float).tobytes()
