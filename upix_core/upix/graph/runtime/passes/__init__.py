"""Optimization passes that reduce how often NumPy traverses a graph's large arrays.

The result is for the interpreter alone: operands broadcast as in NumPy, and some operations have
no JAX form.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from upix.graph.node import Node, ancestors, rewrite
from upix.graph.runtime.passes.hoisting import hoist_invariants
from upix.graph.runtime.passes.log_sum_exp import fuse_log_sum_exp
from upix.graph.runtime.passes.simplification import simplify_operation


def optimize_graph(outputs: Sequence[Node]) -> list[Node]:
    """Return nodes with the values of `outputs`, up to rounding."""
    simplified = rewrite(outputs, simplify_operation, {})
    return _run_pass(_run_pass(simplified, fuse_log_sum_exp), hoist_invariants)


def _run_pass(outputs: Sequence[Node], rule: Callable[..., Node]) -> list[Node]:
    """`rewrite`, with a `rule` that also receives the set of new nodes that have several uses."""
    use_counts = Counter([*outputs, *(x for node in ancestors(outputs) for x in node.inputs)])
    shared: set[Node] = set()

    def apply_rule(node: Node, inputs: list[Node]) -> Node:
        new = rule(node, inputs, shared)
        if use_counts[node] > 1:
            shared.add(new)
        return new

    return rewrite(outputs, apply_rule, {})
