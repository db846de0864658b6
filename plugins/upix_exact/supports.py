"""The finite support of each discrete variable, with unbounded counts truncated."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix import dist
from upix.analysis import Guard, compute_bounds, unwrap
from upix.api import FactorGraph, Meter, Site
from upix.graph import Node, ancestors, constant, evaluate
from upix_exact.errors import make_site_error, make_size_error
from upix_exact.grids import MAX_ENTRIES, Domains, Grid

_WINDOW_SIZES = (2**7, 2**10, 2**13, 2**16, 2**19)


def infer_domains(
    graph: FactorGraph, log_tail: float | None = None, count_limit: int | None = None
) -> tuple[Domains, list[Site]]:
    """Return the domains, and the count sites truncated at a prior tail mass of exp(`log_tail`).

    With `count_limit`, counts end at that value instead. With neither, a count that no guard
    bounds raises `NotEnumerable`.
    """
    domains, truncated = Domains(graph.latents, graph.dependence), []
    guards: defaultdict[Any, list[Node]] = defaultdict(list)
    for node, statement in graph.terms:
        if isinstance(statement, Guard):
            guards[node.sole].append(node)
    for site in graph.latents:
        span = domains.get_slice(site)
        if not site.is_discrete:
            if site.prior.call(_is_point_mass).value:
                domains.low[span] = 1
                continue
            raise make_site_error(site, "is continuous")
        low, high = _compute_bounds(domains, site)
        if not np.isfinite(low).all():
            raise make_site_error(site, "has no lower bound")
        if count_limit:
            high = np.where(np.isfinite(high), high, count_limit)
        is_bounded = np.isfinite(high).all()
        window, length = (0, 0) if is_bounded else _find_truncation(domains, site, low, log_tail)
        end = low.min() + window - 1
        high = np.where(np.isfinite(high), high, end)
        if (high - low).max() >= MAX_ENTRIES:
            raise make_size_error([site], (high - low).max() + 1, MAX_ENTRIES, "table entries")
        low, high = _apply_guards(domains, site, guards[site.name], low, high)
        if window and high.max() > end - window // 2:
            if log_tail is None:
                raise make_site_error(site, "has no upper bound")
            high = np.minimum(high, end - window + length)
            truncated.append(site)
        domains.low[span], domains.size[span] = low, np.maximum(high - low + 1, 1)
    return domains, truncated


def _is_point_mass(distribution: Any) -> bool:
    """Return whether `distribution` is a Dirichlet with one component."""
    base = unwrap(distribution)
    return isinstance(base, dist.Dirichlet) and base.event_shape == (1,)


def _tabulate(domains: Domains, site: Site, node: Node) -> np.ndarray:
    """Return `node` for every joint state of its parent variables, along the first axis."""
    if node.is_constant:
        return node.value[None]
    if not all(x in domains.dependence.slices for x in ancestors([node]) if x.name is not None):
        raise make_site_error(site, "has a range that depends on a site that is not enumerated")
    scopes = [domains.select_free(x) for x in set(domains.dependence.scopes(node).flat)]
    rows = max(map(domains.count_states, scopes))
    if rows * node.size <= MAX_ENTRIES:
        grid = Grid(domains, scopes)
        if (rows := grid.row_count) * node.size <= MAX_ENTRIES:
            return grid.evaluate(node, Meter())
    sites = [site, *domains.find_inputs(node)]
    raise make_size_error(sites, rows * node.size, MAX_ENTRIES, "table entries")


def _compute_bounds(domains: Domains, site: Site) -> tuple[np.ndarray, np.ndarray]:
    lows, highs = (_tabulate(domains, site, node) for node in site.prior.call(compute_bounds))
    low, high = np.ceil(np.fmin.reduce(lows)), np.floor(np.fmax.reduce(highs))
    shape = site.value.shape
    return np.broadcast_to(low, shape).ravel(), np.broadcast_to(high, shape).ravel()


def _find_truncation(
    domains: Domains, site: Site, low: np.ndarray, log_tail: float | None
) -> tuple[int, int]:
    """Return a window whose upper half is negligible for all parents, and the length to keep."""
    negligible = (-40.0 if log_tail is None else log_tail) - math.log(2 * site.value.size)
    for window in _WINDOW_SIZES if not site.prior.call(_is_multivariate).value else ():
        log_probs = site.prior.call(_get_log_pmf, constant(int(low.min()) + np.arange(window)))
        table = np.moveaxis(_tabulate(domains, site, log_probs), 1, 0).reshape(window, -1)
        # Parameters may be invalid for parent states of zero probability.
        table = table[:, ~np.isnan(table).any(axis=0)]
        tails = np.logaddexp.accumulate(table[::-1])[::-1]
        max_tails = tails.max(axis=1, initial=-np.inf)
        if (tails[0] > -1e-6).all() and max_tails[window // 2] < negligible:
            return window, max(1, int(np.argmax(max_tails < negligible)))
    raise make_site_error(site, "has no upper bound, nor a provably negligible tail")


def _is_multivariate(distribution: Any) -> bool:
    return bool(unwrap(distribution).event_shape)


def _get_log_pmf(distribution: Any, values: Any) -> Any:
    base = unwrap(distribution)
    values = values.reshape(-1, *[1] * len(base.batch_shape))
    return jnp.where(base.support(values), base.log_prob(values), -jnp.inf)


def _apply_guards(
    domains: Domains, site: Site, guards: Sequence[Node], low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `low` and `high` tightened by the guards that depend on a single element."""
    width = int((high - low).max()) + 1
    if not guards or not 0 < width * site.value.size <= MAX_ENTRIES // 8:
        return low, high
    values = low[:, None] + np.arange(width)
    allowed = values <= high[:, None]
    known = {site.value: values.reshape(*site.value.shape, width).astype(site.value.dtype)}
    for node, table in zip(guards, evaluate(guards, known), strict=True):
        scopes = domains.dependence.scopes(node).flat
        for scope, log_factors in zip(scopes, table.reshape(node.size, -1), strict=True):
            if len(scope) == 1:
                allowed[min(scope) - domains.get_slice(site).start] &= log_factors == 0
    # An empty domain keeps one value, which the guard then rejects.
    first, last = allowed.argmax(axis=1), width - 1 - allowed[:, ::-1].argmax(axis=1)
    return low + first, low + np.where(allowed.any(axis=1), last, 0)
