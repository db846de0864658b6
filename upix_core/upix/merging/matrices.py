"""Products with constant matrices, and normal likelihoods of them, in their cheapest form."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.graph import Node, apply, constant, take_rows
from upix.graph.bits import find_distinct_rows

# A gathered multiply-add costs about as much as this many in a dense matrix product.
_GATHER_COST = 32


def build_matrix_product(matrix: np.ndarray, vector: Node) -> Node:
    """Return `matrix @ vector`, in which equal rows are computed once."""
    firsts, row_indexes = find_distinct_rows(matrix + 0.0)
    return take_rows(_build_product(matrix[firsts], vector), row_indexes)


def build_squared_error(matrix: np.ndarray, vector: Node, target: np.ndarray) -> Node:
    """Return `sum((matrix @ vector - target) ** 2)`, from sufficient statistics.

    Equal rows are pooled. A tall dense matrix is replaced by R of its QR factorization, which costs
    what the Gram matrix would, without its cancellation.
    """
    firsts, row_indexes = find_distinct_rows(matrix + 0.0)
    matrix, counts = matrix[firsts], np.bincount(row_indexes)
    means = np.bincount(row_indexes, target) / counts
    within = np.square(target - means[row_indexes]).sum()
    weights, column_count = counts.astype(float), matrix.shape[1]
    if (column_count + 1) * column_count < min(matrix.size, _estimate_gather_cost(matrix)):
        weighted = np.sqrt(weights)[:, None] * np.column_stack([matrix, means])
        triangle = np.linalg.qr(weighted, mode="r")
        matrix, means, weights = triangle[:, :-1], triangle[:, -1], np.ones(())
    statistics = map(constant, (means, weights, within))
    return apply(_sum_squares, _build_product(matrix, vector), *statistics)


def _estimate_gather_cost(matrix: np.ndarray) -> int:
    return _GATHER_COST * len(matrix) * int(np.count_nonzero(matrix, axis=1).max())


def _build_product(matrix: np.ndarray, vector: Node) -> Node:
    if not 0 < _estimate_gather_cost(matrix) < matrix.size:
        return apply(jnp.matmul, constant(matrix), vector)
    # The ELLPACK format: slot k holds the k-th nonzero element of each row.
    slot_count = np.count_nonzero(matrix, axis=1).max()
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :slot_count]
    parts = []
    for slot, values in zip(columns.T, np.take_along_axis(matrix, columns, 1).T, strict=True):
        part = take_rows(vector, slot)
        parts.append(part if (values == 1).all() else apply(jnp.multiply, part, constant(values)))
    return functools.reduce(functools.partial(apply, jnp.add), parts)


def _sum_squares(product: Any, means: Any, weights: Any, within: Any) -> Any:
    return (weights * jnp.square(product - means)).sum() + within
