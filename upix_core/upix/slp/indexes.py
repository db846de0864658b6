"""Finding out-of-bounds indexes that change a model's density, guards or outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix.errors import ModelError
from upix.graph import Node, Op, Program, ancestors, apply, evaluate, rewrite, rolled_sum
from upix.graph.node import operation
from upix.graph.primitives.indexing import (
    HIGHER_ORDER_PRIMITIVES,
    contains_default_indexing,
    evaluate_perturbed,
    find_out_of_bounds,
)
from upix.graph.recording.derivation import BUNDLE, get_index_inputs, rebuild
from upix.slp.slp import SLP
from upix.staging.statements import Guard, Output, Site, Statement

_MAX_PERTURBED_DRAWS = 32


class IndexCheck:
    """Tests the indexing operations among `nodes`, which are all that `slp` computes."""

    def __init__(self, slp: SLP, nodes: Sequence[Node]) -> None:
        self._slp = slp
        flags = {
            node: _apply_to_indexes(_has_out_of_bounds, node)
            for node in nodes
            if node.op and node.op.checks_bounds
        }
        self._candidates = [
            node for node, flag in flags.items() if not flag.is_constant or flag.value
        ]
        #: Loops and branches whose body may index with data; only running them shows.
        self._loops = [node for node in nodes if _may_index_with_data(node)]
        #: Positive where an index is out of bounds, whether or not that matters.
        self.out_of_bounds_count = rolled_sum([flags[node] for node in self._candidates])

    def check(self, values: Mapping[str, np.ndarray], is_candidate: np.ndarray) -> None:
        """Raise `ModelError` if an out-of-bounds index matters at a feasible draw of `values`."""
        if not self._loops and not (self._candidates and is_candidate.any()):
            return
        slp = self._slp
        draw_indexes = np.argsort(~is_candidate, kind="stable")[:_MAX_PERTURBED_DRAWS]
        values = {site.name: values[site.name][draw_indexes] for site in slp.latents}
        statements = [x for x in slp.statements if _get_effect(x) is not None]
        effects = list(map(_get_effect, statements))
        perturbed = rewrite(effects, self._perturb, {})
        changes = [apply(_differs, old, new) for old, new in zip(effects, perturbed, strict=True)]
        outputs = [_count_violations(statements, side) for side in (effects, perturbed)]
        program = Program([site.value for site in slp.latents], [*outputs, rolled_sum(changes)])
        violations, perturbed_violations, change_count = program(*values.values())
        is_invalid = (change_count > 0) & ((violations == 0) | (perturbed_violations == 0))
        if is_invalid.any():
            draw_index = is_invalid.argmax()
            known = {site.value: values[site.name][draw_index][..., None] for site in slp.latents}
            for statement, change in zip(statements, changes, strict=True):
                if evaluate([change], known)[0].any():
                    raise self._create_error(statement, known)

    def _perturb(self, node: Node, inputs: list[Node]) -> Node:
        assert node.op
        if node in self._loops:
            outputs = apply(_bind_perturbed, *inputs, static=(node.op,))
            return operation(BUNDLE, outputs, node.aval)
        if node in self._candidates:
            return apply(_bind_perturbed, *inputs, static=(node.op,))[0]
        return rebuild(node, inputs)

    def _create_error(self, statement: Statement, known: dict[Node, Any]) -> ModelError:
        description = "an index that is out of bounds, inside a loop or branch of jax.lax"
        for node in ancestors(statement.nodes):
            if node in self._candidates:
                parts = evaluate(_apply_to_indexes(_find_out_of_bounds, node), known)
                is_outside, indexes, sizes = np.broadcast_arrays(*parts)
                if is_outside.any():
                    index, size = indexes[is_outside][0], sizes[is_outside][0]
                    # JAX has already added the size to a negative index.
                    index -= size * (index < 0)
                    description = f"index {index} of an axis of size {size}, which is out of bounds"
                    break
        subject = "A decision" if isinstance(statement, Guard) else f"Site {statement.name!r}"
        return ModelError(
            f"{subject} depends on {description}. An index starts at 0, so subtract 1 from numbers "
            'that start at 1. If it is meant to be clamped, write array.at[index].get(mode="clip") '
            f"or clip the index.{statement.source}"
        )


def _may_index_with_data(node: Node) -> bool:
    if not node.op or node.kind not in HIGHER_ORDER_PRIMITIVES:
        return False
    has_integer_data = any(
        not isinstance(x.aval, tuple) and x.shape and np.issubdtype(x.dtype, np.integer)
        for x in node.inputs
    )
    return has_integer_data and contains_default_indexing(node.op.params)


def _apply_to_indexes(function: Any, node: Node) -> Any:
    assert node.op
    indexes = get_index_inputs(node.op, node.inputs)
    return apply(function, *indexes, static=(node.op, node.inputs[0].shape))


def _find_out_of_bounds(op: Op, shape: tuple[int, ...], *indexes: Any) -> Any:
    return find_out_of_bounds(op.name, op.params, shape, indexes, jnp)


def _has_out_of_bounds(op: Op, shape: tuple[int, ...], *indexes: Any) -> Any:
    return _find_out_of_bounds(op, shape, *indexes)[0].any()


def _bind_perturbed(op: Op, *arguments: Any) -> list[Any]:
    return evaluate_perturbed(jax.make_jaxpr(op.bind)(*arguments), op.checks_bounds, *arguments)


def _get_effect(statement: Statement) -> Any:
    if isinstance(statement, Output):
        return statement.value if isinstance(statement.value, Node) else None
    return statement.log_prob if isinstance(statement, Site) else statement.holds


def _count_violations(statements: Sequence[Statement], effects: Sequence[Node]) -> Node:
    """Return the number of failed guards and of terms that are minus infinity."""
    return rolled_sum(
        [
            apply(jnp.isneginf if isinstance(statement, Site) else jnp.logical_not, effect)
            for statement, effect in zip(statements, effects, strict=True)
            if not isinstance(statement, Output)
        ]
    )


def _differs(old: Any, new: Any) -> Any:
    return ~jnp.isclose(old, new, rtol=1e-9, atol=0, equal_nan=True)
