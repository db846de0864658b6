"""Greedy graph colouring."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse


def colour_graph(incidence: sparse.sparray) -> np.ndarray:
    """Return a greedy colour per column of `incidence`, so that no row has a colour twice."""
    by_row = sparse.csr_array(incidence)
    by_column = by_row[np.diff(by_row.indptr) > 1].tocsc()
    rows, bounds = by_column.indices.tolist(), itertools.pairwise(by_column.indptr.tolist())
    return np.array(colour_greedily((rows[a:b] for a, b in bounds), by_column.shape[0]), int)


def colour_greedily(edges_by_vertex: Iterable[Sequence[int]], edge_count: int) -> list[int]:
    """Give each vertex of a hypergraph the lowest colour that none of its edges has yet."""
    # Bit c of an edge's mask is set if one of its vertices has colour c.
    masks, colours = [0] * edge_count, []
    for edges in edges_by_vertex:
        used = 0
        for edge in edges:
            used |= masks[edge]
        lowest_free = ~used & (used + 1)
        for edge in edges:
            masks[edge] |= lowest_free
        colours.append(lowest_free.bit_length() - 1)
    return colours
