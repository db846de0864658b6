"""Heuristics for the variable elimination order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import opt_einsum
from scipy import sparse
from scipy.sparse import csgraph

from upix_exact.grids import Variables

# Chains are halved in each round (cyclic reduction) while a bucket has at most this many entries.
_MAX_CHAIN_BUCKET = 1024
_MAX_CLIQUE_SIZE, _MAX_EDGE_PAIRS, _MAX_PAIRS_PER_EDGE = 40, 50_000, 30
# The approximate work per variable of searching for a better order.
_SEARCH_COST = 20_000

type Adjacency = dict[int, set[int]]


class Order(NamedTuple):
    """Each bucket holds a variable, then its neighbours at the time of its elimination.

    `buckets` is truncated once `work`, the sum of the bucket sizes, exceeds the limit.
    """

    buckets: list[Variables]
    work: int


def find_elimination_order(
    scopes: Iterable[Variables], sizes: Sequence[int], priority: Sequence[float], max_work: float
) -> Order:
    """Eliminate simplicial variables, then use the cheapest of several heuristic orders."""
    neighbours: Adjacency = {}
    for scope in dict.fromkeys(scopes):
        for variable in scope:
            neighbours.setdefault(variable, set()).update(scope)
    for variable, adjacent in neighbours.items():
        adjacent.remove(variable)
    prefix = _eliminate_simplicial(neighbours, sizes)
    best = Order([], 0)
    for candidate in _generate_orders(neighbours, sizes, priority) if neighbours else ():
        order = _simulate_order(neighbours, sizes, candidate, min(max_work, best.work or max_work))
        best = order if not best.work or order.work < best.work else best
        if best.work <= min(max_work, _SEARCH_COST * len(neighbours)):
            break
    return Order(prefix + best.buckets, best.work + sum(count_entries(b, sizes) for b in prefix))


def count_entries(variables: Iterable[int], sizes: Sequence[int]) -> int:
    return math.prod([sizes[variable] for variable in variables])


def _eliminate(neighbours: Adjacency, variable: int) -> Variables:
    adjacent = neighbours.pop(variable)
    for other in adjacent:
        joined = neighbours[other]
        joined |= adjacent
        joined -= {other, variable}
    return (variable, *sorted(adjacent))


def _eliminate_simplicial(neighbours: Adjacency, sizes: Sequence[int]) -> list[Variables]:
    """Eliminate simplicial and degree-2 variables, one independent set per round."""

    def is_reducible(variable: int) -> bool:
        adjacent = neighbours[variable]
        if len(adjacent) == 2 and count_entries((variable, *adjacent), sizes) <= _MAX_CHAIN_BUCKET:
            return True
        is_small = len(adjacent) <= _MAX_CLIQUE_SIZE
        return is_small and all(len(adjacent - neighbours[other]) == 1 for other in adjacent)

    buckets = []
    pending = set(neighbours)
    while pending:
        touched: set[int] = set()
        for variable in sorted(pending, key=lambda v: (len(neighbours[v]) > 2, v)):
            if variable not in touched and is_reducible(variable):
                buckets.append(_eliminate(neighbours, variable))
                touched.update(buckets[-1][1:])
        pending = touched
    return buckets


def _simulate_order(
    neighbours: Adjacency, sizes: Sequence[int], order: Iterable[int], max_work: float
) -> Order:
    neighbours = {variable: set(adjacent) for variable, adjacent in neighbours.items()}
    buckets: list[Any] = []
    work = 0
    for variable in order:
        bucket = (variable, *neighbours[variable])
        work += count_entries(bucket, sizes)
        if work > max_work:
            return Order([*buckets, bucket], work)
        buckets.append(_eliminate(neighbours, variable))
    return Order(buckets, work)


def _generate_orders(
    neighbours: Adjacency, sizes: Sequence[int], priority: Sequence[float]
) -> Iterator[Iterable[int]]:
    variables = sorted(neighbours)
    yield sorted(variables, key=priority.__getitem__)
    pairs = [(v, other) for v in variables for other in neighbours[v]]
    # The greedy search compares all pairs of edges that share a variable.
    edge_pairs = sum(len(adjacent) ** 2 for adjacent in neighbours.values())
    if edge_pairs <= max(_MAX_EDGE_PAIRS, _MAX_PAIRS_PER_EDGE * len(pairs)):
        yield _order_greedily([frozenset(pair) for pair in pairs if pair[0] < pair[1]], sizes)
    # Reverse Cuthill-McKee suits lattices, on which greedy orders produce a large induced width.
    edges = sparse.csr_matrix(([1] * len(pairs), tuple(zip(*pairs, strict=True))))
    yield [v for v in csgraph.reverse_cuthill_mckee(edges, True).tolist() if v in neighbours]


def _order_greedily(edges: list[frozenset[int]], sizes: Sequence[int]) -> Iterator[int]:
    """Yield the variables in the order in which opt_einsum's greedy path eliminates them."""
    path = opt_einsum.paths.greedy(edges, frozenset(), dict(enumerate(sizes)))  # type: ignore[arg-type]
    degrees = Counter(variable for edge in edges for variable in edge)
    for operands in path:
        counts = Counter(v for index in sorted(operands, reverse=True) for v in edges.pop(index))
        eliminated = [variable for variable, count in counts.items() if degrees[variable] == count]
        for variable, count in counts.items():
            degrees[variable] -= count - 1
        edges.append(frozenset(counts).difference(eliminated))
        yield from sorted(eliminated)
