"""The table from primitive names to the builders of their NumPy rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from upix.graph.node import Node

#: Maps the values of a node's inputs to the node's value.
type Rule = Callable[..., Any]
#: Maps a node, and the parameters of its operation as keywords, to a rule.
type Builder = Callable[..., Rule]
type Condition = Callable[[Node], bool]

_REAL_DTYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
)
_NATIVE_DTYPES = _REAL_DTYPES | {np.dtype(np.complex64), np.dtype(np.complex128)}

_builders: dict[str, tuple[Builder, Condition | None]] = {}


def register(*names: str, condition: Condition | None = None) -> Callable[[Builder], Builder]:
    """Register a builder for the primitives `names`, at the nodes that satisfy `condition`."""

    def add_builder(builder: Builder) -> Builder:
        _builders.update(dict.fromkeys(names, (builder, condition)))
        return builder

    return add_builder


def find_builder(node: Node) -> Builder | None:
    builder, condition = _builders.get(node.kind, (None, None))
    return builder if condition is None or condition(node) else None


def has_native_dtypes(node: Node) -> bool:
    """NumPy promotes or rounds the others, such as float16 and bfloat16, unlike XLA."""
    return all(x.dtype in _NATIVE_DTYPES for x in (node, *node.inputs))


def has_real_dtypes(node: Node) -> bool:
    """As `has_native_dtypes`, for operations whose complex form differs between NumPy and XLA."""
    return all(x.dtype in _REAL_DTYPES for x in (node, *node.inputs))
