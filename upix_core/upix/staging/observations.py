"""Observed values as nodes, and the checks that their shapes match their distribution."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.errors import ModelError
from upix.graph import Node, Symbol, ancestors, constant
from upix.graph.recording.broadcasting import cast_node
from upix.graph.recording.conversion import DataError, convert_to_array
from upix.graph.recording.tracer import as_node
from upix.staging.distribution import convert_to_wide_node, get_value_dtype
from upix.staging.source import Source
from upix.staging.statements import Site
from upix.staging.supports import get_mask, unwrap


def convert_observation(
    name: str, distribution: dist.Distribution, data: Any, source: Source
) -> Node:
    """Return the node of `data`, in which each value that is masked and missing is zero."""

    def create_error(reason: str) -> ModelError:
        return ModelError(f"The data observed at site {name!r} {reason}{source}")

    try:
        value = _convert_to_node(data)
    except (DataError, ValueError) as error:
        raise create_error(f"cannot be read as real numbers: {error}.") from None
    expected_shape = tuple(map(operator.index, distribution.shape()))
    event_dim = distribution.event_dim
    is_event_equal = not event_dim or value.shape[-event_dim:] == expected_shape[-event_dim:]
    if not is_event_equal or not is_one_sided_broadcast(value.shape, expected_shape):
        raise create_error(
            f"have shape {value.shape}, which does not fit its distribution's {expected_shape}."
        )
    if not value.is_constant:
        is_count = distribution.is_discrete and value.dtype != bool
        return value if is_count else cast_node(value, get_value_dtype(distribution))

    array = value.value
    if (is_missing := np.isnan(array)).any():
        array = np.where(is_missing, 0.0, array)
        if (is_used := as_node(_find_used_elements(distribution))).is_constant:
            is_missing = is_missing & is_used.value
        if is_missing.any():
            index = f" (the first at index {np.argwhere(is_missing)[0].tolist()})" * bool(
                array.ndim
            )
            raise create_error(
                f"hold NaN or masked entries{index}. Drop the missing values, or mask the "
                "distribution with .mask(is_present)."
            )
    # Fractions stay, to be found outside the support of a discrete distribution.
    is_integral = (np.abs(array) < 2**63).all() and (array == np.round(array)).all()
    return constant(array.astype(get_value_dtype(distribution) if is_integral else float))


def is_one_sided_broadcast(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Return whether one shape repeats to match the other; (n, 1) and (n,) must both repeat."""
    try:
        joint = np.broadcast_shapes(shape, other)
    except ValueError:
        return False
    return math.prod(joint) in (math.prod(shape), math.prod(other))


def check_column_broadcast(
    site: Site, distribution: dist.Distribution, plates: Sequence[Any]
) -> None:
    """Raise `ModelError` if n rows became n × n terms because a column of shape (n, 1) broadcast.

    Args:
        site: The site to check.
        distribution: Its distribution, after the plates have expanded it.
        plates: NumPyro's frame of each plate around the site. An axis that has one is deliberate.
    """
    event_dim = 0 if site.role == "factor" else unwrap(distribution).event_dim
    full_shape = distribution.batch_shape if site.role == "factor" else distribution.shape()
    shape = np.broadcast_shapes(site.value.shape, tuple(map(operator.index, full_shape)))
    shape = shape[: len(shape) - event_dim]
    sizes = [size for size in shape if size > 1]
    if len(set(sizes)) == len(sizes):
        return
    offset = 0 if site.role == "factor" else distribution.event_dim - event_dim
    declared = {len(shape) - offset + frame.dim for frame in plates}
    row_count = max(size for size in sizes if sizes.count(size) > 1)
    axes = {axis for axis, size in enumerate(shape) if size == row_count}
    if axes <= declared:
        return
    if site.role == "observed" and site.value.is_constant and site.value.size > 1:
        is_accidental = 0 < site.value.shape[: -event_dim or None].count(row_count) < len(axes)
    else:
        is_accidental = bool(axes & declared) and not offset and _reads_column(site, row_count)
    if is_accidental:
        raise ModelError(
            f"Site {site.name!r} has {row_count} rows but terms of shape {shape}, so each row "
            f"would count {row_count} times. An array of shape ({row_count}, 1) has broadcast "
            f"against one of shape ({row_count},): flatten it with .ravel(). If the shape is "
            f"intended, give each axis a plate.{site.source}"
        )


def _reads_column(site: Site, row_count: int) -> bool:
    return any(
        node.is_constant and node.shape[-2:] == (row_count, 1) and np.unique(node.value).size > 1
        for node in ancestors(site.nodes)
    )


def _convert_to_node(data: Any) -> Node:
    if any(isinstance(part, Symbol) for part in jax.tree.leaves(data)):
        return convert_to_wide_node(jnp.asarray(data))
    is_masked = isinstance(data, np.ma.MaskedArray)
    array = convert_to_array(data.data if is_masked else data)
    if array.dtype.kind == "c":
        raise DataError("they are complex")
    return constant(np.where(data.mask if is_masked else False, np.nan, array.astype(float)))


def _find_used_elements(distribution: dist.Distribution) -> Any:
    """Return which elements of a value the log density reads."""
    base, mask = unwrap(distribution), get_mask(distribution)
    mask = mask.reshape(mask.shape + (1,) * base.event_dim)
    if isinstance(base, dist.IntervalCensoredDistribution):
        is_left, is_right = jnp.broadcast_arrays(base.left_censored, base.right_censored)
        return mask & jnp.stack([is_right | ~is_left, is_left | ~is_right], axis=-1)
    return mask
