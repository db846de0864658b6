"""Rules for the primitives that create, reshape, slice and join arrays at static indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.graph.host.registry import Rule, has_native_dtypes, register
from upix.graph.node import Node


def make_iota(size: int, axis: int, rank: int) -> np.ndarray:
    """Return `arange(size)` along `axis` of an array with `rank` axes and a batch axis."""
    return np.arange(size).reshape([size if index == axis else 1 for index in range(rank + 1)])


def get_aligned_shape(broadcast: Node) -> tuple[int, ...]:
    """Return the operand's shape on the output axes of a `broadcast_in_dim`, with 1 on new ones."""
    assert broadcast.op
    axes = broadcast.op.params["broadcast_dimensions"]
    sizes = dict(zip(axes, broadcast.inputs[0].shape, strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(len(broadcast.shape)))


def get_permutation(node: Node) -> tuple[int, ...] | None:
    """Return the transposition that a `reshape` or `broadcast_in_dim` applies first, if any."""
    assert node.op
    if node.kind == "reshape":
        return node.op.params["dimensions"]
    axes = list(node.op.params.get("broadcast_dimensions", ()))
    return None if axes == sorted(axes) else tuple(map(axes.index, sorted(axes)))


def broadcast_batch(array: np.ndarray, size: int) -> np.ndarray:
    return array if array.shape[-1] == size else np.broadcast_to(array, (*array.shape[:-1], size))


def _align_batches(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    size = max(array.shape[-1] for array in arrays)
    return [broadcast_batch(array, size) for array in arrays]


@register("pick")
def _build_pick(node: Node, index: int) -> Rule:
    return lambda results: results[index]


@register("empty")
def _build_empty(node: Node, **_: Any) -> Rule:
    return lambda: np.zeros((*node.shape, 1), node.dtype)


@register("iota", condition=has_native_dtypes)
def _build_iota(node: Node, dimension: int, **_: Any) -> Rule:
    iota = make_iota(node.shape[dimension], dimension, len(node.shape)).astype(node.dtype)
    return lambda: np.broadcast_to(iota, (*node.shape, 1))


@register("broadcast_in_dim")
def _build_broadcast(node: Node, **_: Any) -> Rule:
    shape, aligned_shape = node.shape, get_aligned_shape(node)
    align = _build_reshape_to(aligned_shape, get_permutation(node))
    if aligned_shape == shape:
        return align
    return lambda x: np.broadcast_to(align(x), shape + x.shape[-1:])


@register("reshape", "squeeze")
def _build_reshape(node: Node, **_: Any) -> Rule:
    return _build_reshape_to(node.shape, get_permutation(node))


def _build_reshape_to(shape: tuple[int, ...], permutation: Sequence[int] | None) -> Rule:
    if permutation is None:
        return lambda x: x.reshape(shape + x.shape[-1:])
    return lambda x: x.transpose(*permutation, -1).reshape(shape + x.shape[-1:])


@register("transpose")
def _build_transpose(node: Node, permutation: Sequence[int]) -> Rule:
    return lambda x: x.transpose(*permutation, -1)


@register("rev")
def _build_reverse(node: Node, dimensions: Sequence[int]) -> Rule:
    return lambda x: np.flip(x, tuple(dimensions))


@register("tile")
def _build_tile(node: Node, reps: Sequence[int]) -> Rule:
    return lambda x: np.tile(x, (*reps, 1))


@register("slice")
def _build_slice(node: Node, start_indices: Any, limit_indices: Any, strides: Any) -> Rule:
    window = tuple(map(slice, start_indices, limit_indices, strides or [1] * len(node.shape)))
    return lambda x: x[window]


@register("split")
def _build_split(node: Node, sizes: Sequence[int], axis: int) -> Rule:
    return lambda x: np.split(x, np.cumsum(sizes)[:-1], axis)


@register("unstack")
def _build_unstack(node: Node, axis: int) -> Rule:
    return lambda x: list(np.moveaxis(x, axis, 0))


@register("concatenate")
def _build_concatenate(node: Node, dimension: int) -> Rule:
    return lambda *operands: np.concatenate(_align_batches(operands), dimension)


@register("stack")
def _build_stack(node: Node, axis: int) -> Rule:
    return lambda *operands: np.stack(_align_batches(operands), axis)


@register("pad")
def _build_pad(node: Node, padding_config: Sequence[tuple[int, int, int]]) -> Rule:
    sources, targets = [], []
    for (low, _, interior), input_size, output_size in zip(
        padding_config, node.inputs[0].shape, node.shape, strict=True
    ):
        step = interior + 1
        start = max(0, -(low // step))
        stop = max(start, min(input_size, -((low - output_size) // step)))
        sources.append(slice(start, stop))
        targets.append(slice(low + start * step, low + stop * step, step))

    def pad(x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        padded = np.empty((*node.shape, max(x.shape[-1], fill.shape[-1])), node.dtype)
        padded[...] = fill
        padded[tuple(targets)] = x[tuple(sources)]
        return padded

    return pad
