"""Sufficient statistics: replacing a term with one summand per data point by one per segment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import betaln

from upix.analysis import unwrap
from upix.api import Site, Unsuitable
from upix.graph import (
    ELEMENTWISE,
    MIN_ROLLED,
    Node,
    broadcast_node,
    constant,
    deduplicate_elements,
    find_scalar,
    map_elementwise,
    match_lookup,
    roll,
    sum_segments,
    take_elements,
)
from upix_collapse.block import Block, find_dependents, get_stem
from upix_collapse.polynomials import ONE, Expansion, add_nodes, expand_expression
from upix_collapse.separation import Term, create_identity_term, get_argument, separate_terms

# A sum of squares of data loses its precision if their range is this many times their spacing.
_MAX_RANGE_TO_SPACING = 1e6


def separate_sites(block: Block, sites: Sequence[Site]) -> tuple[list[Term], list[Node]]:
    """As `separate_terms` for the log densities of `sites`, with as few summands as possible."""
    if any(unwrap(x.prior.build()).event_dim for x in sites if x.value in block.indices):
        raise Unsuitable("its prior is multivariate")
    if not find_dependents(block.bounds, block.indices).isdisjoint(block.bounds):
        raise Unsuitable("its support depends on its own elements")
    terms: list[Term] = []
    others: list[Node] = []
    for group in group_sites(sites):
        nodes = list(map(_get_log_density, group))
        try:
            parts = separate_terms(block, [roll(nodes)] if len(nodes) >= MIN_ROLLED else nodes)
        except Unsuitable:
            parts = separate_terms(block, nodes)
        others += parts[1]
        for term in parts[0]:
            # A summand such as lgamma(data + dispersion) may be all that has no statistics.
            if (compressed := compress_term(term, block.size)) is term:
                term, remainder = _split_remainder(term)
                compressed, others = compress_term(term, block.size), [*others, *remainder]
            terms.append(compressed)
    return terms, others


def group_sites(sites: Sequence[Site]) -> list[list[Site]]:
    """Return `sites` in groups that come from one loop and have log densities of one shape."""
    groups: defaultdict[Hashable, list[Site]] = defaultdict(list)
    for site in sites:
        groups[site.role, get_stem(site.name), site.log_prob.shape].append(site)
    return list(groups.values())


def compress_term(term: Term, size: int) -> Term:
    """Return a term with the same sum and fewer summands, or else `term` itself.

    Σ_i f(θ[index_i], data_i) becomes Σ_j Σ_t coefficient_t(θ_j) statistic_tj. `size` is that of θ.
    """
    if term.labels.is_constant:
        distinct, inverse = np.unique(term.labels.value, return_inverse=True)
        labels, index = constant(distinct), constant(inverse.reshape(term.labels.shape))
    elif lookup := match_lookup(term.labels):
        labels, index = lookup
    else:
        labels, index = create_identity_term(size).labels, term.indices
    if labels.size >= index.size:
        return term
    expansion = expand_expression(
        term.expression, _expand_leaves(term, labels, index), _centre_data
    )
    if not expansion or not all(np.isfinite(data.value).all() for data in expansion):
        return term
    # With a coefficient that all segments share, only the total of a statistic matters.
    columns = [data for data, coefficient in expansion.items() if coefficient.shape]
    sums = sum_segments([constant(x.value.astype(float)) for x in columns], index, labels.size)
    statistics = {
        data: constant(np.broadcast_to(data.value, index.shape).sum() / labels.size)
        for data in expansion
    } | dict(zip(columns, sums, strict=True))
    products = [
        map_elementwise(_multiply_statistic, c, statistics[x]) for x, c in expansion.items()
    ]
    return Term(broadcast_node(add_nodes(products), labels.shape), labels)


def _split_remainder(term: Term) -> tuple[Term, list[Node]]:
    """Return `term` without its outermost summands that do not depend on θ, and those."""
    dependents = find_dependents([term.expression], [term.argument])
    node, remainder = term.expression, []
    while node.kind in ("add", "sub") and not dependents.issuperset(node.inputs):
        kept, free = node.inputs if node.inputs[0] in dependents else node.inputs[::-1]
        if node.kind == "sub" and kept is node.inputs[1]:
            break
        free = deduplicate_elements(broadcast_node(free, node.shape))
        remainder.append(free if node.kind == "add" else map_elementwise(jnp.negative, free))
        node = kept
    return term._replace(expression=node), remainder


def _get_log_density(site: Site) -> Node:
    if site.role == "latent" and type(unwrap(site.prior.build())) is dist.Beta:
        # NumPyro stacks x and 1 - x, which hides that the density is elementwise.
        return site.prior.call(_compute_beta_log_density, site.value)
    return site.log_prob


def _compute_beta_log_density(distribution: dist.Distribution, value: Any) -> Any:
    a, b = (base := unwrap(distribution)).concentration1, base.concentration0
    return (a - 1) * jnp.log(value) + (b - 1) * jnp.log1p(-value) - betaln(a, b)


def _expand_leaves(term: Term, labels: Node, index: Node) -> dict[Node, Expansion | None]:
    """Return constant data as basis functions, and values that a segment shares as coefficients."""
    leaves: dict[Node, Expansion | None] = {term.argument: {ONE: get_argument(labels.shape)}}
    pending, seen = [term.expression], {term.argument}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if scalar := find_scalar(node):
            leaves[node] = {ONE: scalar}
        elif node.is_constant:
            leaves[node] = {broadcast_node(node, index.shape): ONE}
        elif node.kind in ELEMENTWISE:
            pending += node.inputs
        else:
            table = _find_table(node, index, labels.size)
            leaves[node] = {ONE: table} if table else None
    return leaves


def _find_table(node: Node, index: Node, size: int) -> Node | None:
    """Return a vector of `size` whose elements at `index` are `node`, if it is such a lookup."""
    if not (lookup := match_lookup(node)):
        return None
    table, own_index = lookup
    if own_index is index and table.size == size:
        return table
    if table.size == 1:
        return find_scalar(table)
    if not (index.is_constant and own_index.is_constant and index.shape == own_index.shape):
        return None
    rows = np.zeros(size, int)
    rows[index.value] = own_index.value
    is_shared = np.array_equal(rows[index.value], own_index.value)
    return take_elements(table, constant(rows)) if is_shared else None


def _centre_data(expansion: Expansion) -> Expansion | None:
    centred: Expansion = {}
    shifts = [expansion.get(ONE, constant(0.0))]
    for data, coefficient in expansion.items():
        if data is ONE:
            continue
        values = np.unique(data.value)
        if len(values) > 1 and np.ptp(values) > _MAX_RANGE_TO_SPACING * np.median(np.diff(values)):
            return None
        mean = float(np.mean(data.value[np.isfinite(data.value)]))
        basis = constant(data.value - mean)
        centred[basis] = add_nodes([centred.get(basis, constant(0.0)), coefficient])
        shifts.append(map_elementwise(jnp.multiply, coefficient, mean))
    return {ONE: add_nodes(shifts)} | centred


def _multiply_statistic(coefficient: Any, statistic: Any) -> Any:
    """The coefficient of an empty segment does not count, even if it is infinite or NaN."""
    return jnp.where(statistic == 0, 0.0, coefficient * statistic)
