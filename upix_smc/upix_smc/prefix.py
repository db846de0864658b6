"""The log density of a prefix of a site's data, at a cost that depends only on the prefix."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from upix import dist
from upix.api import Site
from upix.graph import ELEMENTWISE, Node, Op, apply, gaussian_conditionals

type Shape = tuple[int, ...]


class ObservationSequence:
    """An observed site as `length` data along its first axis, or as one if it has none."""

    def __init__(self, site: Site) -> None:
        self._gaussian = None if site.scale else site.prior.call(_get_gaussian_parts, site.value)
        self._terms = site.log_prob
        if not site.scale and not self._terms.shape:
            self._terms = site.prior.call(_get_independent_terms, site.value) or self._terms
        self.length = (site.value.shape if self._gaussian else self._terms.shape or (1,))[0]

    def get_terms(self, count: int) -> Node:
        """Return the log density of each of the first `count` data, given those before it."""
        if self._gaussian:
            covariance, residual = self._gaussian
            leading = slice_prefix(covariance, (count, count)), slice_prefix(residual, (count,))
            return gaussian_conditionals(*leading)
        shape = self._terms.shape
        return slice_prefix(self._terms, (count, *shape[1:])) if shape else self._terms


def _get_gaussian_parts(distribution: Any, value: Any) -> Any:
    is_single = value.ndim == 1 and not distribution.batch_shape
    if type(distribution) is dist.MultivariateNormal and is_single:
        return distribution.covariance_matrix, value - distribution.loc
    return None


def _get_independent_terms(distribution: Any, value: Any) -> Any:
    if not isinstance(distribution, dist.Independent):
        return None
    base = distribution.base_dist
    if isinstance(base, dist.MaskedDistribution):
        return None
    return jnp.where(base.support(value), base.log_prob(value), -jnp.inf)


def slice_prefix(array: Node, shape: Shape) -> Node:
    """Return `array[:shape[0], :shape[1], ...]`, with the slice pushed towards the inputs."""

    @functools.cache
    def push_slice(node: Node, shape: Shape, depth: int) -> Node:
        if node.shape == shape:
            return node
        if not node.op or depth > 100:
            return apply(_slice_array, node, static=(shape,))
        params, sources = node.op.params, node.inputs

        def slice_operand(source: Node, axes: Any) -> Node:
            sizes = (min(size, shape[axis]) for size, axis in zip(source.shape, axes, strict=False))
            return push_slice(source, tuple(sizes), depth + 1)

        if node.kind in ELEMENTWISE:
            return apply(
                _bind_op, *(slice_operand(x, range(len(shape))) for x in sources), static=(node.op,)
            )
        if node.kind == "broadcast_in_dim":
            axes = tuple(params["broadcast_dimensions"])
            return apply(_broadcast, slice_operand(sources[0], axes), static=(shape, axes))
        if node.kind in ("squeeze", "reduce_sum"):
            removed_axes = params["dimensions" if node.kind == "squeeze" else "axes"]
            sizes = iter(shape)
            operand_shape = (
                n if i in removed_axes else next(sizes) for i, n in enumerate(sources[0].shape)
            )
            return apply(
                _bind_op, push_slice(sources[0], tuple(operand_shape), depth + 1), static=(node.op,)
            )
        if node.kind == "dot_general" and shape[1:] == node.shape[1:] and len(sources[0].shape) > 1:
            (summed, _), (batched, _) = params["dimension_numbers"]
            if 0 not in summed and not batched:
                left = push_slice(sources[0], (shape[0], *sources[0].shape[1:]), depth + 1)
                return apply(_bind_op, left, sources[1], static=(node.op,))
        if node.kind == "pick" and (call := sources[0]).op and call.op.body:
            # A function with a custom derivative, such as softplus, has a fixed shape: inline it.
            return push_slice(call.op.body(call.inputs)[params["index"]], shape, depth + 1)
        return apply(_slice_array, node, static=(shape,))

    return push_slice(array, shape, 0)


def _slice_array(shape: Shape, array: Any) -> Any:
    return jax.lax.slice(array, (0,) * len(shape), shape)


def _bind_op(op: Op, *arrays: Any) -> Any:
    return op.bind(*arrays)


def _broadcast(shape: Shape, axes: Shape, array: Any) -> Any:
    return jax.lax.broadcast_in_dim(array, shape, axes)
