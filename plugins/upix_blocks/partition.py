"""Partition a block into classes of conditionally independent groups and shared coordinates."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from upix.api import SLP
from upix.graph import Program
from upix_blocks.factors import Factors
from upix_numerics import LOW_DIMENSION, colour_graph

#: Fewer groups than this are updated as one block.
_MIN_GROUPS = 8
# Independence proposals and lattices lose their efficiency in larger groups.
_MAX_GROUP_SIZE = 12
# By default, this many continuous groups are needed to outperform a joint update.
_MIN_DEFAULT_GROUPS = 32


class Groups(NamedTuple):
    """Groups of one size, such that no factor depends on two of them."""

    #: One row of coordinates for each group.
    columns: np.ndarray
    is_discrete: bool
    #: Position, values for `columns.T`, β → each group's log conditional density.
    density: Program


class Partition(NamedTuple):
    classes: tuple[Groups, ...]
    shared: np.ndarray


def partition(slp: SLP, block: np.ndarray, default_only: bool = False) -> Partition:
    """Return the partition. `default_only` keeps only groups that outperform a joint update."""
    min_groups = _MIN_DEFAULT_GROUPS if default_only else _MIN_GROUPS
    if len(block) < _MIN_GROUPS or not find_plated(slp, block, min_groups).size:
        return Partition((), block)
    return Factors.of(slp).memoize(
        default_only, block, lambda _: _build_partition(slp, block, default_only)
    )


def _build_partition(slp: SLP, block: np.ndarray, default_only: bool) -> Partition:
    factors, min_groups = Factors.of(slp), _MIN_DEFAULT_GROUPS if default_only else _MIN_GROUPS
    plated = np.setdiff1d(find_plated(slp, block, min_groups), factors.dense)
    discrete = slp.space.is_discrete[plated]
    groupings = [(c, True) for c in _find_classes(factors, plated[discrete], _MIN_GROUPS, True)]
    continuous = _find_classes(factors, plated[~discrete], min_groups, not default_only)
    shared_count = np.count_nonzero(~slp.space.is_discrete[block]) - sum(c.size for c in continuous)
    # With more continuous shared coordinates, only a joint gradient-based update mixes.
    if not default_only or shared_count <= LOW_DIMENSION:
        groupings += [(columns, False) for columns in continuous]
    grouped = np.concatenate([np.empty(0, int), *(columns.ravel() for columns, _ in groupings)])
    classes = (Groups(x, kind, factors.build_group_density(x)) for x, kind in groupings)
    return Partition(tuple(classes), np.setdiff1d(block, grouped))


def find_plated(slp: SLP, block: np.ndarray, min_groups: int) -> np.ndarray:
    """Return the coordinates of `sample` calls that create many, in an array or a loop."""
    space, totals = slp.space, Counter[object]()
    sizes = [span.stop - span.start for span in space.slices.values()]
    # A helper function's one call may create a large array and also its hyperparameters.
    calls = [(site.source, site.value.size >= min_groups) for site in slp.latents]
    for call, size in zip(calls, sizes, strict=True):
        totals[call] += size
    counts = np.repeat([totals[call] for call in calls], sizes)[block]
    return block[counts >= np.where(space.is_discrete[block], _MIN_GROUPS, min_groups)]


def _find_classes(
    factors: Factors, coordinates: np.ndarray, min_groups: int, coloured: bool
) -> list[np.ndarray]:
    """Group by connected components. If `coloured`, split large components by graph colouring."""
    incidence = factors.incidence[:, coordinates]
    wide = np.unique(incidence[np.diff(incidence.indptr) > _MAX_GROUP_SIZE].indices)
    coordinates = np.delete(coordinates, wide)
    if len(coordinates) < min_groups:
        return []
    incidence = factors.incidence[:, coordinates]
    _, label = csgraph.connected_components(incidence.T @ incidence)
    order = np.argsort(label, kind="stable")
    sizes = np.bincount(label)[label][order]
    small_sizes = np.unique(sizes[sizes <= _MAX_GROUP_SIZE])
    classes = [coordinates[order[sizes == size]].reshape(-1, size) for size in small_sizes]
    if coloured:
        large = np.sort(order[sizes > _MAX_GROUP_SIZE])
        colour = colour_graph(incidence[:, large])
        classes += [coordinates[large[colour == c], None] for c in np.unique(colour)]
    return [columns for columns in classes if len(columns) >= min_groups]
