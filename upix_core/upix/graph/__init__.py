"""Array programs as graphs: recorded from JAX code, then interpreted or compiled."""

from upix.graph.host import ELEMENTWISE
from upix.graph.node import Node, Op, ancestors, constant, rewrite, variable
from upix.graph.primitives.callbacks import EXTERNAL_CALL
from upix.graph.primitives.movements import ALL_MOVEMENTS, MOVEMENTS
from upix.graph.recording.broadcasting import (
    broadcast_node,
    derive_elementwise,
    find_scalar,
    map_elementwise,
    reshape_node,
)
from upix.graph.recording.derivation import derive, inline_bodies, substitute
from upix.graph.recording.tracer import Symbol, apply, record
from upix.graph.rewriting.batching import batched
from upix.graph.rewriting.gaussian import (
    deduplicate_elements,
    gaussian_conditionals,
    gaussian_log_density,
)
from upix.graph.rewriting.rolling import MIN_ROLLED, roll, rolled_sum, take_row, take_rows
from upix.graph.rewriting.segments import match_lookup, sum_blocks, sum_segments, take_elements
from upix.graph.runtime.interpreter import evaluate
from upix.graph.runtime.padding import compute_topology, pad_programs
from upix.graph.runtime.program import Program

__all__ = [
    "ALL_MOVEMENTS",
    "ELEMENTWISE",
    "EXTERNAL_CALL",
    "MIN_ROLLED",
    "MOVEMENTS",
    "Node",
    "Op",
    "Program",
    "Symbol",
    "ancestors",
    "apply",
    "batched",
    "broadcast_node",
    "compute_topology",
    "constant",
    "deduplicate_elements",
    "derive",
    "derive_elementwise",
    "evaluate",
    "find_scalar",
    "gaussian_conditionals",
    "gaussian_log_density",
    "inline_bodies",
    "map_elementwise",
    "match_lookup",
    "pad_programs",
    "record",
    "reshape_node",
    "rewrite",
    "roll",
    "rolled_sum",
    "substitute",
    "sum_blocks",
    "sum_segments",
    "take_elements",
    "take_row",
    "take_rows",
    "variable",
]
