"""The terms of a likelihood that sums a few densities, as when an indicator is summed out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from upix.api import SLP
from upix.graph import Node, Program, ancestors, apply
from upix_numerics import mask_invalid

# Each term is optimized separately. A longer sum is usually over data, and not over modes.
_MAX_TERMS = 16


def find_mixture_terms(slp: SLP) -> Program | None:
    """Return position → each term's log plus the log prior, or None if there are no terms."""
    joint = slp.densities.joint
    log_prior, log_likelihood = joint.outputs
    # The prior's own sums, such as that of a simplex, hide nothing from prior draws.
    terms = list(dict.fromkeys(_find_log_terms(log_likelihood, set(ancestors([log_prior])))))
    if not 1 < sum(term.size for term in terms) <= _MAX_TERMS:
        return None
    return Program(joint.inputs, [apply(_add_log_prior, log_prior, *terms)])


def _find_log_terms(output: Node, skipped: set[Node], is_body: bool = False) -> Iterator[Node]:
    """Yield the terms under `output`, which `is_body` if it is the result of an op's body.

    A sum in log space takes the largest of its terms. One in plain space is under a log.
    """
    nodes = ancestors([output], skipped)
    # In logaddexp a constant operand is a flat background, and elsewhere the bound of a clip.
    is_logaddexp = is_body and output.kind == "select_n" and any(x.kind == "log1p" for x in nodes)
    for node in nodes:
        if node.size > _MAX_TERMS or not node.op:
            continue
        if node.op.body:
            for result in node.op.body(node.inputs):
                yield from _find_log_terms(result, skipped | set(node.inputs), is_body=True)
        elif node.kind in ("max", "reduce_max") and _is_short_sum(node.inputs, is_logaddexp):
            yield from node.inputs
        elif node.kind == "log" and node.inputs[0].kind in ("add", "reduce_sum"):
            summands = node.inputs[0].inputs
            if _is_short_sum(summands) and all(map(_is_exponential, summands)):
                yield from (apply(jnp.log, summand) for summand in summands)


def _is_short_sum(nodes: tuple[Node, ...], allows_constant: bool = False) -> bool:
    constant_count = sum(node.is_constant for node in nodes)
    is_random = all(node.dtype.kind == "f" for node in nodes) and constant_count <= allows_constant
    return is_random and 1 < sum(node.size for node in nodes) <= _MAX_TERMS


def _is_exponential(node: Node) -> bool:
    return node.kind == "exp" or (
        node.kind in ("mul", "div", "add") and any(map(_is_exponential, node.inputs))
    )


def _add_log_prior(log_prior: Any, *terms: Any) -> Any:
    return mask_invalid(log_prior + jnp.concatenate([term.ravel() for term in terms]))
