"""The two exact solvers: enumeration of all joint states, and variable elimination."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from upix.api import MAX_STORED, SLP, Draws, Meter, draw_prior, log_sum, normalised, validate_slp
from upix.graph import Node, Program, rolled_sum, substitute
from upix_exact.auxiliary import add_auxiliary_variables
from upix_exact.contraction import Contraction
from upix_exact.elimination import LOG_ZERO, clamp_finite
from upix_exact.errors import NotEnumerable
from upix_exact.grids import Domains, Grid, Variables
from upix_exact.network import TensorNetwork, build_network

# Limits on the size of one name's exact marginal, and on the queries contracted separately.
_MAX_MARGINAL_ENTRIES, _MAX_QUERY_ATTEMPTS = 2**20, 8
VALIDATION_DRAWS, _MAX_CACHED_ENTRIES = 256, 2**17
#: A contraction of this much work takes a negligible time.
NEGLIGIBLE_WORK = 2**22


class Enumeration:
    """Enumerates every joint state with its weight, so that all summaries are exact."""

    def __init__(self, slp: SLP, domains: Domains) -> None:
        self._slp, self._domains = slp, domains

    def solve(self, meter: Meter, rng: np.random.Generator) -> tuple[float, Draws | None]:
        """Return log Z and the posterior."""
        slp, domains = self._slp, self._domains
        grid = Grid(domains, [domains.select_free(range(len(domains.size)))])
        arrays = grid.get_values(slp.latents, np.arange(grid.row_count))
        values = dict(zip((site.name for site in slp.latents), arrays, strict=True))
        log_prior = rolled_sum([site.log_prob for site in slp.latents])
        prior = Program([site.value for site in slp.latents], [log_prior])
        log_weights = meter.run(prior, *arrays)[0] + meter.run(slp.densities.likelihood, *arrays)[0]
        # Validation reads only the first states, so sort NaN and +inf weights first.
        invalid_first = np.argsort(log_weights < np.inf, kind="stable")
        validate_slp(slp, {name: array[invalid_first] for name, array in values.items()})
        is_finite = np.isfinite(log_weights)
        kept = {name: array[is_finite] for name, array in values.items()}
        log_weights = log_weights[is_finite]
        return float(log_sum(log_weights)), Draws(kept, normalised(log_weights))


class Elimination:
    """Variable elimination: joint samples, and the exact marginal of each name of small scope."""

    def __init__(
        self, slp: SLP, domains: Domains, terms: Sequence[Node], max_work: float, memory: int
    ) -> None:
        self._slp, self._memory = slp, memory
        self._network, self._memo = _choose_network(domains, terms, max_work)
        self._domains = self._network.domains
        self._contraction = Contraction(self._network, memory)
        self._cached_tables: list[np.ndarray] | None = None

    def solve(self, meter: Meter, rng: np.random.Generator) -> tuple[float, Draws | None]:
        """Return log Z and None. `draws` computes the posterior on demand."""
        validate_slp(self._slp, draw_prior(self._slp.latents, VALIDATION_DRAWS, rng))
        tables = self._get_tables(meter)
        if not all((table < np.inf).all() for table in tables):
            # NaN is an error only in a feasible state, so sample with NaN entries upweighted.
            tilted = [np.where(t < np.inf, np.where(t > -np.inf, 0, LOG_ZERO), 50) for t in tables]
            if self._contraction.compute_log_z(tilted, meter) > -np.inf:
                solution = self._contraction.solve(tilted, VALIDATION_DRAWS, meter, rng)
                validate_slp(
                    self._slp, self._domains.decode_sites(self._slp.latents, solution.states)
                )
        return self._contraction.compute_log_z(list(map(clamp_finite, tables)), meter), None

    @property
    def work(self) -> float:
        return self._contraction.work

    def draws(self, count: int, rng: np.random.Generator) -> Draws:
        domains, meter = self._domains, Meter()
        tables = list(map(clamp_finite, self._get_tables(meter)))
        queries = list(dict.fromkeys(x for _, x in self._small_scopes.values() if len(x) > 1))
        combined = self._plan_queries(queries) if queries else None
        solution = (combined or self._contraction).solve(tables, count, meter, rng)
        pmfs: dict[tuple[int, ...], np.ndarray] = {(): np.ones(1)}
        pmfs |= {(v,): marginal for v, marginal in solution.marginals.items()}
        if combined:
            pmfs |= zip(queries, solution.query_marginals, strict=True)
        for scope in queries[:_MAX_QUERY_ATTEMPTS] if not combined and len(queries) > 1 else ():
            if single := self._plan_queries([scope]):
                (pmfs[scope],) = single.solve(tables, 0, meter, rng).query_marginals

        values = domains.decode_sites(self._slp.latents, solution.states)
        validate_slp(self._slp, {name: array[:VALIDATION_DRAWS] for name, array in values.items()})
        marginals = {}
        for name, (node, scope) in self._small_scopes.items():
            if scope in pmfs:
                support = Grid(domains, [scope]).evaluate(node, meter)
                marginals[name] = _merge_duplicates(support, pmfs[scope].ravel())
        elements = {}
        for name, node in self._nodes.items():
            if name not in marginals and node.shape and (pair := self._compute_pmfs(node, pmfs)):
                elements[name] = pair
        return Draws(values, np.full(count, 1 / count), marginals=marginals, elements=elements)

    def _compute_pmfs(
        self, node: Node, pmfs: Mapping[Variables, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return each element's support and probabilities, or None if one has two variables."""
        domains, dependence = self._domains, self._domains.dependence
        if len(domains.select_free(dependence.reads(node).common)) > 1:
            return None
        scopes = [domains.select_free(scope) for scope in dependence.scopes(node).flat]
        if max(map(len, scopes)) > 1:
            return None
        if (grid := Grid(domains, scopes)).row_count * node.size > MAX_STORED:
            return None
        probs = np.zeros((grid.row_count, node.size))
        for element, scope in enumerate(scopes):
            probs[: len(pmfs[scope]), element] = pmfs[scope]
        support, probs = grid.evaluate(node, Meter()), probs.reshape(-1, *node.shape)
        # A value of zero probability may be NaN, so replace it by the mode.
        mode = np.take_along_axis(support, probs.argmax(axis=0)[None], axis=0)
        return np.where(probs > 0, support, mode), probs

    def _get_tables(self, meter: Meter) -> list[np.ndarray]:
        cached = self._cached_tables
        # A meter of its own, so that the cost at which later loops start is the same either way.
        tables = meter.run_once(lambda: cached or self._network.compute_tables(Meter()))
        self._cached_tables = tables if self._network.entries <= _MAX_CACHED_ENTRIES else None
        return tables

    @cached_property
    def _small_scopes(self) -> dict[str, tuple[Node, Variables]]:
        """The node and scope of each site or output whose joint states can be enumerated."""
        domains, scopes = self._domains, {}
        for name, node in self._nodes.items():
            scope = domains.select_free(domains.dependence.reads(node).whole)
            is_encoded = len(scope) > 1 and not self._network.bits.keys().isdisjoint(scope)
            if domains.count_states(scope) * node.size <= _MAX_MARGINAL_ENTRIES and not is_encoded:
                scopes[name] = node, scope
        return scopes

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        named: list[Any] = [*self._slp.latents, *self._slp.outputs]
        return {
            x.name: substitute([x.value], self._memo)[0] if self._memo else x.value
            for x in named
            if isinstance(x.value, Node) and x.value.size and not x.value.is_constant
        }

    def _plan_queries(self, queries: list[Variables]) -> Contraction | None:
        """Return a contraction that also computes `queries`, or None if it costs much more."""
        with contextlib.suppress(NotEnumerable):
            contraction = Contraction(self._network, self._memory, queries)
            if contraction.work <= 4 * self._contraction.work + 16 * _MAX_MARGINAL_ENTRIES:
                return contraction
        return None


type Solver = Enumeration | Elimination


def _choose_network(
    domains: Domains, terms: Sequence[Node], max_work: float
) -> tuple[TensorNetwork, dict[Node, Node]]:
    """Return the cheaper network, with or without auxiliary variables, and its rewrite memo."""
    candidates: list[tuple[TensorNetwork, dict[Node, Node]]] = []
    try:
        candidates.append((build_network(domains, terms, max_work), {}))
    except NotEnumerable as error:
        failure = error
    if not candidates or candidates[0][0].work > NEGLIGIBLE_WORK:
        extended, memo = domains.copy(), dict[Node, Node]()
        terms = add_auxiliary_variables(extended, terms, memo)
        if len(extended.sites) > len(domains.sites):
            with contextlib.suppress(NotEnumerable):
                candidates.append((build_network(extended, terms, max_work), memo))
    if not candidates:
        raise failure
    return min(candidates, key=lambda option: option[0].work)


def _merge_duplicates(support: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of positive weight and their probabilities, with equal scalars merged."""
    support, weights = support[weights > 0], weights[weights > 0] / weights.sum()
    if support.ndim > 1:
        return support, weights
    distinct, inverse = np.unique(support, return_inverse=True)
    return distinct, np.bincount(inverse, weights)
