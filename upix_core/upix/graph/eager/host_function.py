"""Evaluating a small graph once with NumPy, at the least cost for each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from upix.graph.host import build_host_rule
from upix.graph.node import Node, ancestors
from upix.graph.recording.derivation import inline_bodies


class HostFunction:
    """A function from `inputs` to `outputs`. Unlike a `Program` it takes no batch.

    The caller silences NumPy's floating-point warnings.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        outputs = inline_bodies(outputs)
        order = ancestors(outputs, set(inputs))
        register_of = {node: index for index, node in enumerate([*inputs, *order])}
        self._registers = [node.value[..., None] if node.is_constant else None for node in order]
        self._steps = [
            (build_host_rule(node), [register_of[x] for x in node.inputs], register_of[node])
            for node in order
            if node.op
        ]
        self._outputs = [register_of[node] for node in outputs]

    def __call__(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Evaluate on NumPy arrays or scalars that have the shapes and dtypes of the inputs."""
        registers = [array[..., None] for array in arrays] + self._registers
        for rule, sources, target in self._steps:
            registers[target] = rule(*[registers[index] for index in sources])
        return [registers[index][..., 0] for index in self._outputs]
