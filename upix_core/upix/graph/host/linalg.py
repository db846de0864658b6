"""Rules for matrix products, the Cholesky factorization and triangular solves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.graph.host.registry import Rule, has_native_dtypes, register
from upix.graph.node import Node

#: A matrix with this many elements vectorizes by itself, and a batch of them exceeds the cache.
LARGE_MATRIX_SIZE = 24 * 24


@register("dot_general", condition=has_native_dtypes)
def _build_dot(node: Node, dimension_numbers: Any, **_: Any) -> Rule:
    (contracted_left, contracted_right), (batch_left, batch_right) = dimension_numbers
    left = list(range(len(node.inputs[0].shape)))
    pairs = dict(
        zip((*contracted_right, *batch_right), (*contracted_left, *batch_left), strict=True)
    )
    right = [pairs.get(axis, len(left) + axis) for axis in range(len(node.inputs[1].shape))]
    output = [*batch_left, *(axis for axis in left if axis not in pairs.values())]
    output += [axis for axis in right if axis not in left]
    # With one constant operand this is a single matrix product, which BLAS does best.
    use_blas = any(source.is_constant and source.size > 32 for source in node.inputs)
    is_matmul = len(left) == len(right) == 2 and len(contracted_left) == 1 and not batch_left
    is_matvec = (
        use_blas and {len(left), len(right)} == {1, 2} and len(output) == 1 and not batch_left
    )
    dtype = node.dtype

    def dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        # The sum is accumulated in `preferred_element_type`, which is the output's dtype.
        x, y = x.astype(dtype, copy=False), y.astype(dtype, copy=False)
        if is_matmul and x.shape[-1] == y.shape[-1] == 1:
            x, y = x[..., 0].swapaxes(1, *contracted_left), y[..., 0].swapaxes(0, *contracted_right)
            return (x @ y)[..., None]
        x, y = _materialize_axes(x, contracted_left), _materialize_axes(y, contracted_right)
        if is_matvec:
            matrix, vectors, axes = (
                (x, y, contracted_left) if x.ndim == 3 else (y, x, contracted_right)
            )
            if matrix.shape[-1] == 1:
                # As `einsum` would, without its search for a path, which takes longer than BLAS.
                return (vectors.T @ matrix[..., 0].swapaxes(0, *axes)).T
        return np.einsum(x, [*left, ...], y, [*right, ...], [*output, ...], optimize=use_blas)

    return dot


def _materialize_axes(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Copy `x` if it is broadcast along `axes`, where `einsum` would factor inf out of inf * 0."""
    return x if all(x.strides[axis] or x.shape[axis] == 1 for axis in axes) else x.copy()


def _is_float64(node: Node) -> bool:
    return node.dtype == np.float64


@register("cholesky", condition=_is_float64)
def _build_cholesky(node: Node) -> Rule:
    """Read the lower triangle, and return NaN for a matrix that is not positive definite."""
    from scipy.linalg import lapack

    def factorize(matrix: np.ndarray) -> np.ndarray:
        factor, has_failed = lapack.dpotrf(matrix.T)
        return np.full(matrix.shape, np.nan) if has_failed else factor.T

    factorize_each = _map_over_matrices(factorize, node)
    return lambda x: _factorize_by_columns(x) if _should_vectorize(x) else factorize_each(x)


@register("triangular_solve", condition=_is_float64)
def _build_triangular_solve(
    node: Node, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Rule:
    from scipy.linalg import blas

    # BLAS is column-major, so it sees the transposed system.
    options = {"side": left_side, "lower": not lower, "trans_a": transpose_a, "diag": unit_diagonal}

    def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return blas.dtrsm(1.0, a.T, b.T, **options).T

    solve_each = _map_over_matrices(solve, node)

    def solve_batch(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if _should_vectorize(a):
            a = a.swapaxes(-3, -2) if transpose_a == left_side else a
            b = b if left_side else b.swapaxes(-3, -2)
            x = _solve_by_substitution(a, b, lower != (transpose_a == left_side), unit_diagonal)
            return x if left_side else x.swapaxes(-3, -2)
        if a.ndim > 3 or a.shape[-1] > 1 or b.shape[-1] == 1:
            return solve_each(a, b)
        # `a` is constant over the batch, so all right-hand sides form one system.
        if left_side:
            return solve(a[..., 0], b.reshape(len(b), -1)).reshape(b.shape)
        stacked = b.transpose(0, 2, 1)
        return solve(a[..., 0], stacked.reshape(-1, len(a))).reshape(stacked.shape).swapaxes(1, 2)

    return solve_batch


def _should_vectorize(matrices: np.ndarray) -> bool:
    """Whether one NumPy call per column of all `matrices` beats one LAPACK call per matrix."""
    size = matrices.shape[-2]
    return size**2 < LARGE_MATRIX_SIZE and matrices.size > 2 * size**3


def _factorize_by_columns(matrix: np.ndarray) -> np.ndarray:
    factor = np.zeros(matrix.shape)
    for j in range(matrix.shape[-2]):
        update = np.einsum("...ikr,...kr->...ir", factor[..., j:, :j, :], factor[..., j, :j, :])
        column = matrix[..., j:, j, :] - update
        factor[..., j:, j, :] = column / np.sqrt(column[..., :1, :])
    return np.where(np.isfinite(factor[..., -1:, -1:, :]), factor, np.nan)


def _solve_by_substitution(
    a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool
) -> np.ndarray:
    x, size = np.zeros((*b.shape[:-1], max(a.shape[-1], b.shape[-1]))), a.shape[-2]
    for i in range(size) if lower else reversed(range(size)):
        solved = slice(i) if lower else slice(i + 1, size)
        update = np.einsum("...kr,...kjr->...jr", a[..., i, solved, :], x[..., solved, :, :])
        diagonal = 1 if unit_diagonal else a[..., i, i, None, :]
        x[..., i, :, :] = (b[..., i, :, :] - update) / diagonal
    return x


def _map_over_matrices(function: Rule, node: Node) -> Rule:
    def apply_to_each(*arrays: np.ndarray) -> np.ndarray:
        batch_size = max(array.shape[-1] for array in arrays)
        if batch_size == 1 and len(node.shape) == 2:
            return function(*(array[..., 0] for array in arrays))[..., None]
        results = np.empty((batch_size, *node.shape))
        for i, *leading in np.ndindex(results.shape[:-2]):
            results[i, *leading] = function(*(x[*leading, :, :, i % x.shape[-1]] for x in arrays))
        return np.moveaxis(results, 0, -1)

    return apply_to_each
