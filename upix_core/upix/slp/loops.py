"""Vectorization of the structurally equal sites that a Python loop records."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from upix.graph import Node, apply, roll, take_rows
from upix.staging.distribution import StagedDistribution, call_rebuilt
from upix.staging.statements import Site
from upix.staging.supports import unwrap

# Smaller groups are faster to process one site at a time, from a trace that every SLP shares.
_MIN_GROUP_SIZE = 32


@dataclass(frozen=True)
class _StackedDistribution(StagedDistribution):
    """`count` distributions of one form. A parameter with axis None is the same in all."""

    axes: tuple[int | None, ...]
    count: int

    def call(self, function: Callable[..., Any], *values: Node) -> Any:
        axes = (0,) * len(values) + self.axes
        static = (function, self.form, len(values), axes, self.count)
        return apply(_call_vectorized, *values, *self.parameters, static=static)


def _call_vectorized(
    function: Any, form: Any, value_count: int, axes: Any, count: int, *symbols: Any
) -> Any:
    call_one = functools.partial(call_rebuilt, function, form, value_count)
    return jax.vmap(call_one, axes, axis_size=count)(*symbols)


def vectorize_sites(
    sites: Sequence[Site], transform: Callable[[Sequence[Node]], Sequence[Node]] = list
) -> list[Site]:
    """Return sites with the same total `log_prob`, each large group of equal structure as one.

    `transform` rewrites the nodes of those that are joined, as in terms of a position.
    """
    if len(sites) < _MIN_GROUP_SIZE:
        return list(sites)
    joined = []
    for indexes in group_sites(sites, _MIN_GROUP_SIZE):
        group = [sites[index] for index in indexes]
        joined += [stack_sites(group, transform)] if len(group) > 1 else group
    return joined


def group_sites(sites: Sequence[Site], min_size: int) -> list[list[int]]:
    """Partition the indexes of `sites` into single ones, and groups that `stack_sites` takes."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, site in enumerate(sites):
        types = tuple((node.shape, node.dtype, node.is_constant) for node in site.nodes)
        groups[site.role, site.distribution and site.prior.form, types].append(index)
    partition = []
    for group in groups.values():
        is_stacked = len(group) >= min_size and _is_joinable(sites[group[0]])
        partition += [group] if is_stacked else [[index] for index in group]
    return partition


def stack_sites(
    group: Sequence[Site], transform: Callable[[Sequence[Node]], Sequence[Node]]
) -> Site:
    """Return one site whose first axis runs over `group`, with nodes rewritten by `transform`."""
    values, *columns = map(transform, zip(*(site.nodes for site in group), strict=True))
    axes = tuple(None if len(set(column)) == 1 else 0 for column in columns)
    parameters = tuple(c[0] if a is None else roll(c) for c, a in zip(columns, axes, strict=True))
    stacked = _StackedDistribution(group[0].prior.form, parameters, axes, len(group))
    return replace(group[0], value=roll(values), distribution=stacked)


def repeat_sites(stacked: Site, indexes: np.ndarray, value: Node) -> Site:
    """Return the rows `indexes` of a result of `stack_sites`, with the rows of `value`."""
    prior = stacked.prior
    assert isinstance(prior, _StackedDistribution)
    pairs = zip(prior.parameters, prior.axes, strict=True)
    parameters = tuple(x if axis is None else take_rows(x, indexes) for x, axis in pairs)
    repeated = replace(prior, parameters=parameters, count=len(indexes))
    return replace(stacked, value=value, distribution=repeated)


def _is_joinable(site: Site) -> bool:
    if site.scale or not site.distribution or site.prior.form.captured:
        return False
    # A multivariate normal has a log density of its own, which does not go through `call`.
    return not isinstance(unwrap(site.prior.build()), dist.MultivariateNormal)
