"""The multivariate normal log density as a function of the covariance matrix.

It dominates the cost of most models that have one, such as Gaussian processes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from upix.caching import run_cache
from upix.graph.bits import find_distinct
from upix.graph.host import ELEMENTWISE
from upix.graph.node import Node, ancestors, constant
from upix.graph.recording.broadcasting import broadcast_node, reshape_node
from upix.graph.recording.derivation import derive
from upix.graph.recording.tracer import apply

# The largest size of a lookup table relative to its array. Symmetry alone gives about 0.5.
_MAX_TABLE_FRACTION = 0.6
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "convert_element_type"})


def gaussian_log_density(covariance: Node, residual: Node) -> Node:
    """Return log N(residual; 0, covariance), with a gradient in closed form."""
    return apply(_compute_log_density, deduplicate_elements(covariance), residual)


def gaussian_conditionals(covariance: Node, residual: Node) -> Node:
    """Return the log density of each element given those before it, from one factorization."""
    return apply(_compute_conditionals, deduplicate_elements(covariance), residual)


def _factorize(covariance: Any, residual: Any) -> tuple[Any, Any, Any]:
    # Binding the primitive directly skips the passes that symmetrize the input and mask the output.
    factor = lax.linalg.cholesky_p.bind(covariance)
    whitened = _solve_lower(factor, residual[:, None])[:, 0]
    diagonal = lax.slice(factor.ravel(), (0,), (factor.size,), (len(factor) + 1,))
    return -0.5 * (whitened**2 + math.log(2 * math.pi)) - jnp.log(diagonal), factor, whitened


def _solve_lower(factor: Any, right_hand_side: Any) -> Any:
    return lax.linalg.triangular_solve(factor, right_hand_side, left_side=True, lower=True)


def _compute_conditionals(covariance: Any, residual: Any) -> Any:
    return _factorize(covariance, residual)[0]


@jax.custom_jvp
def _compute_log_density(covariance: Any, residual: Any) -> Any:
    return _compute_conditionals(covariance, residual).sum()


@_compute_log_density.defjvp
def _compute_log_density_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """With α = K⁻¹r, the gradient is (ααᵀ − K⁻¹) / 2 in K and −α in r."""
    terms, factor, whitened = _factorize(*primals)
    inverse_factor = _solve_lower(factor, np.eye(len(factor)))
    alpha = whitened @ inverse_factor
    precision = lax.dot_general(inverse_factor, inverse_factor, (((0,), (0,)), ((), ())))
    gradient = alpha[:, None] * alpha - precision
    return terms.sum(), 0.5 * (gradient * tangents[0]).sum() - (alpha * tangents[1]).sum()


class _LookupTable(NamedTuple):
    """An array as `values[indices]`. If `indices` is None, `values` is a broadcast scalar."""

    values: Node
    indices: Node | None
    #: Whether computing it takes more than arithmetic, which is as fast as a lookup.
    is_expensive: bool = False


def deduplicate_elements(array: Node) -> Node:
    """Return `array`, with each function of scalars and constants computed per distinct entry.

    A stationary kernel on n evenly spaced points then costs about n exponentials and not n².
    """
    tables: dict[Node, _LookupTable] = {}
    rebuilt: dict[Node, Node] = {}

    def materialize(node: Node) -> Node:
        table = tables.get(node)
        if table and table.indices and table.is_expensive:
            return apply(_gather_values, table.values, table.indices)
        return rebuilt.get(node, node)

    for node in ancestors([array]):
        if isinstance(node.aval, tuple):
            continue
        if node.size == 1:
            tables[node] = _LookupTable(reshape_node(node, ()), None)
        elif node.shape != array.shape:
            continue
        elif node.is_constant:
            tables[node] = _tabulate_constant(node)
        elif node.op and node.kind == "broadcast_in_dim" and node.inputs[0].size == 1:
            tables[node] = tables[node.inputs[0]]
        elif node.op and node.kind in ELEMENTWISE:
            if table := _apply_to_tables(node, [tables.get(source) for source in node.inputs]):
                tables[node] = table
            if not (table and table.is_expensive):
                rebuilt[node] = derive(node.op, [materialize(x) for x in node.inputs], node.aval)
    return materialize(array)


def _apply_to_tables(node: Node, sources: list[Any]) -> _LookupTable | None:
    assert node.op
    if not all(sources):
        return None
    index_arrays = tuple(dict.fromkeys(table.indices for table in sources if table.indices))
    if not index_arrays:
        return None
    indices, index_maps = _refine_indices(index_arrays)
    count = index_maps[0].size
    if count > _MAX_TABLE_FRACTION * node.size:
        return None
    inputs = [
        apply(_gather_values, values, index_maps[index_arrays.index(own_indices)])
        if own_indices and own_indices is not indices
        else values
        for values, own_indices, _ in sources
    ]
    if node.kind in ("select_n", "clamp"):
        # These do not take a scalar for every operand, as arithmetic does.
        inputs = [broadcast_node(values, (count,)) for values in inputs]
    is_expensive = node.kind not in _ARITHMETIC or any(table.is_expensive for table in sources)
    return _LookupTable(
        derive(node.op, inputs, node.aval.update(shape=(count,))), indices, is_expensive
    )


@run_cache(64)
def _tabulate_constant(node: Node) -> _LookupTable:
    values, indices = find_distinct(node.value)
    return _LookupTable(constant(values), constant(indices))


@run_cache(64)
def _refine_indices(index_arrays: tuple[Node, ...]) -> tuple[Node, list[Node]]:
    """Return the common refinement of `index_arrays`, and the map from it to each of them."""
    joint = index_arrays[0].value
    for indices in index_arrays[1:]:
        joint = np.unique(joint * indices.size + indices.value, return_inverse=True)[1]
    first_occurrences = np.unique(joint, return_index=True)[1]
    index_maps = [constant(indices.value.ravel()[first_occurrences]) for indices in index_arrays]
    return constant(joint.reshape(index_arrays[0].shape)), index_maps


def _gather_values(values: Any, indices: Any) -> Any:
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(values, indices[..., None], numbers, (1,), mode="promise_in_bounds")
