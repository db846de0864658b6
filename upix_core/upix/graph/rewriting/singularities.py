"""Finite derivatives of roots and powers at a base of zero, as on the diagonal of distances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from upix.graph.node import Node, rewrite
from upix.graph.recording.derivation import derive
from upix.graph.recording.tracer import apply


def detach_zero_bases(outputs: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """Return nodes with the values of `outputs`, with no gradient through a base that is zero.

    The chain rule gives ∞ × 0 = NaN for (d / length) ** 0.5 at d = 0. A base that varies with
    `inputs` is zero with probability zero. Any other has the derivative zero.
    """

    def rule(node: Node, operands: list[Node]) -> Node:
        assert node.op
        if _has_infinite_slope(node):
            operands = [apply(_detach_zeros, operands[0]), *operands[1:]]
        return node if node.inputs == tuple(operands) else derive(node.op, operands, node.aval)

    return rewrite(outputs, rule, {node: node for node in inputs})


def _has_infinite_slope(node: Node) -> bool:
    """Return whether the slope of `node` can be infinite, where its base is zero."""
    if node.kind not in ("pow", "sqrt"):
        return False
    base, *exponents = node.inputs
    is_smooth = any(x.is_constant and (x.value >= 1).all() for x in exponents)
    return not base.is_constant and not is_smooth


def _detach_zeros(base: Any) -> Any:
    return jnp.where(base == 0, 0.0, base)
