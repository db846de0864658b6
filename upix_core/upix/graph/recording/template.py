"""Recorded functions that are instantiated on other nodes without tracing again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from upix.graph.node import Node, ancestors, variable
from upix.graph.recording.derivation import derive


def create_placeholders(avals: Sequence[Any]) -> list[Node]:
    return [variable(("argument", i), a.shape, a.dtype, a.weak_type) for i, a in enumerate(avals)]


class Template:
    """A recorded function that can be instantiated on other input nodes."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._steps = [node for node in ancestors(outputs) if node.op]

    def __call__(self, nodes: Sequence[Node]) -> list[Node]:
        new = dict(zip(self._inputs, nodes, strict=True))
        for step in self._steps:
            assert step.op
            new[step] = derive(step.op, [new.get(x, x) for x in step.inputs], step.aval)
        return [new.get(node, node) for node in self._outputs]
