"""Running the large-matrix part of a program for one batch element at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from upix.graph.host.linalg import LARGE_MATRIX_SIZE
from upix.graph.node import Node

#: A rule, the registers that it reads, the one that it writes, and those that are then dead.
type Step = tuple[Callable[..., Any], list[int], int, list[int]]


def find_sequential_operations(operations: Sequence[Node]) -> list[Node]:
    """If a large matrix is factorized, return the operations on large values and all between them.

    Looping over the batch keeps one element's matrices in the cache, while the small operations
    before and after the loop stay vectorized.
    """
    matrix_sizes = [node.shape[-1] ** 2 for node in operations if node.kind == "cholesky"]
    if max(matrix_sizes, default=0) < LARGE_MATRIX_SIZE:
        return []
    threshold = max(matrix_sizes) // 2 + math.isqrt(max(matrix_sizes))
    large = {x for x in operations if any(y.size > threshold for y in (x, *x.inputs))}
    downstream, upstream = set(large), set(large)
    for node in operations:
        if not downstream.isdisjoint(node.inputs):
            downstream.add(node)
    for node in reversed(operations):
        if node in upstream:
            upstream.update(node.inputs)
    in_loop = downstream & upstream
    # The results of an operation are picked on the same side of the loop as it runs.
    return [x for x in operations if (x.inputs[0] if x.kind == "pick" else x) in in_loop]


def build_batch_loop(steps: Sequence[Step], scratch_register: int) -> list[Step]:
    """Return steps that run `steps` for each batch element in turn."""
    targets = [target for _, _, target, _ in steps]
    dead = {index for *_, indices in steps for index in indices}
    sources = sorted({index for _, indices, *_ in steps for index in indices}.difference(targets))
    results = [index for index in targets if index not in dead]

    def run_loop(*arrays: np.ndarray) -> list[np.ndarray]:
        initial: dict[int, Any] = dict(zip(sources, arrays, strict=True))
        batched = {i: np.moveaxis(x, -1, 0) for i, x in initial.items() if x.shape[-1] > 1}
        outputs = []
        for element in range(max(array.shape[-1] for array in arrays)):
            registers = initial | {i: array[element, ..., None] for i, array in batched.items()}
            run_steps(steps, registers)
            outputs.append([registers[index][..., 0] for index in results])
        return [np.moveaxis(np.array(values), 0, -1) for values in zip(*outputs, strict=True)]

    unpack: list[Step] = [
        (operator.itemgetter(i), [scratch_register], target, []) for i, target in enumerate(results)
    ]
    return [(run_loop, sources, scratch_register, []), *unpack]


def run_steps(steps: Sequence[Step], registers: list[Any] | dict[int, Any]) -> None:
    for rule, sources, target, dead in steps:
        registers[target] = rule(*[registers[index] for index in sources])
        for index in dead:
            registers[index] = None
