"""Applying an operation that only moves elements to other arrays of the same shapes."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from upix.graph.node import Node
from upix.graph.primitives.movements import LOOKUPS
from upix.graph.recording.broadcasting import broadcast_node
from upix.graph.recording.derivation import derive


def get_moved_inputs(node: Node) -> tuple[Node, ...]:
    """Return the inputs of `node` whose elements it copies. Any others are indexes."""
    return node.inputs[:1] if node.kind in LOOKUPS else node.inputs


def derive_movement(like: Node, arrays: Sequence[Node]) -> Node:
    """Return the operation of `like` on `arrays`, which broadcast to its moved inputs."""
    assert like.op
    moved = [
        broadcast_node(x, source.shape) for x, source in zip(arrays, like.inputs, strict=False)
    ]
    aval = jax.core.ShapedArray(like.shape, moved[0].dtype)
    return derive(like.op, [*moved, *like.inputs[len(moved) :]], aval)
