"""The cost model, in nominal nanoseconds. Counted, never timed, so that runs are reproducible."""

from __future__ import annotations

import numpy as np

from upix.graph.host import has_host_rule
from upix.graph.host.linalg import LARGE_MATRIX_SIZE
from upix.graph.node import Node
from upix.graph.primitives.movements import VIEWS

HOST_PER_OP, HOST_PER_ELEMENT, HOST_PER_INNER_LOOP = 1500.0, 0.5, 5.0
XLA_PER_CALL, XLA_PER_ELEMENT = 60_000.0, 0.15
COMPILE, COMPILE_PER_OP = 9e7, 8e5
#: Compiling a loop, apart from its density and its step.
COMPILE_LOOP = 3e8
#: XLA fuses arithmetic, but is slower than NumPy at these, on long arrays.
UNFUSED, XLA_PER_UNFUSED = {"reduce_sum", "reduce_max", "gather", "sin", "cos"}, 2.5
#: An accelerator has a higher launch latency, and needs far larger batches.
ACCELERATOR_PER_CALL, ACCELERATOR_PER_ELEMENT = 150_000.0, 0.005
#: A copy from or to pageable host memory, at 10 GB/s.
ACCELERATOR_PER_BYTE = 0.1
#: The cost of an external function is unknown, so it is taken to outweigh typical arithmetic.
PER_EXTERNAL_CALL = 1e5
#: Below this size, the cost of an array operation is that of its call.
MIN_ARRAY_SIZE = 32

_RELATIVE_COSTS = {
    "lgamma": 30, "digamma": 30, "pow": 6, "gather": 4, "sin": 10, "cos": 10, "erf": 20,
    "log_sum_exp": 3, "shifted_exp": 3, "take": 2, "pure_callback": 20,
}  # fmt: skip


def count_elements(node: Node) -> int:
    """Return the size of the largest array that `node` traverses; a constant table is not."""
    is_lookup = node.kind == "gather" and node.inputs[0].is_constant
    return max(source.size for source in (node, *node.inputs[is_lookup:]))


def estimate_work(node: Node) -> float:
    """Estimate the scalar operations that `node` takes for one batch element."""
    if node.kind in VIEWS or node.kind == "pick":
        return 0.0
    if node.kind == "scale_sum":
        return node.size
    size = count_elements(node)
    if node.kind == "cholesky":
        return 2000 + size + size * node.shape[-1] / 50
    if node.kind == "triangular_solve":
        return 2000 + node.size * node.inputs[0].shape[-1] / 10
    if node.kind in ("lu", "eigh", "svd", "qr"):
        return 2000 + size**1.5
    if (
        node.kind == "dot_general"
        and min(x.size for x in (node, *node.inputs)) >= LARGE_MATRIX_SIZE
    ):
        return float(np.sqrt(node.size * node.inputs[0].size * node.inputs[1].size)) / 16
    if node.kind == "dot_general":
        return float(np.sqrt(node.size * node.inputs[0].size * node.inputs[1].size))
    if not has_host_rule(node):
        assert node.op
        return 20.0 * max(size, node.op.params.get("length") or 1)
    return size * _RELATIVE_COSTS.get(node.kind, 1)
