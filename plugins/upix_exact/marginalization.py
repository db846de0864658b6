"""Marginalization (collapsing) of the discrete sites of a mixed SLP, and their recovery."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.analysis import Guard, Output
from upix.api import (
    MAX_STORED,
    SLP,
    Dependence,
    Draws,
    Estimate,
    FactorGraph,
    Method,
    Request,
    Site,
    Values,
    create_generator,
    draw_prior,
    resample_systematic,
    run_cache,
    validate_slp,
)
from upix.graph import Node, Program, apply, batched, constant, record, roll
from upix_exact.elimination import Schedule, clamp_finite, sample_step
from upix_exact.errors import NotEnumerable
from upix_exact.grids import Domains
from upix_exact.network import FactorGroup, TensorNetwork, build_network
from upix_exact.solvers import VALIDATION_DRAWS
from upix_exact.supports import infer_domains
from upix_numerics import split_rows

# Marginalize only while table entries and work are within these multiples of the factor count.
_ENTRIES_PER_FACTOR, _WORK_PER_FACTOR, _BASE_ENTRIES = 128, 1500, 2**14
# Each step compiles to about 12 operations, and a chain of n variables takes about 3 log₂ n steps.
_MAX_STEPS, _MAX_ATTEMPTS = 150, 4
# With truncated counts, tables of this many entries take some milliseconds for each evaluation.
_MAX_COUNT_ENTRIES = 2**22


class MarginalizedSLP(SLP):
    """An SLP with the same evidence as `original`, fewer latents and no outputs."""

    def __init__(
        self, slp: SLP, graph: FactorGraph, domains: Domains, count_limit: int | None
    ) -> None:
        super().__init__(slp.registry, slp.parent, slp.path, (), (), slp.ending)
        self.original, self.domains, self.cuts = slp, domains, slp.cuts
        #: The value at which unbounded counts are truncated, if they are summed out.
        self.count_limit = count_limit
        eliminated = {
            term.statement: None
            for term in graph.terms
            if domains.select_free(graph.dependence.reads(term.node).whole)
        }
        nodes = [term.node for term in graph.terms if term.statement in eliminated]
        size = sum(node.size for node in nodes)
        max_work = _WORK_PER_FACTOR * size + 8 * _BASE_ENTRIES
        max_entries = _ENTRIES_PER_FACTOR * size + _BASE_ENTRIES
        if count_limit:
            max_work, max_entries = 8 * _MAX_COUNT_ENTRIES, _MAX_COUNT_ENTRIES
        self._network = network = build_network(domains, nodes, max_work, max_entries)
        self._schedule = Schedule(network.stacks, network.order.buckets, network.sizes)
        if len(self._schedule.steps) > _MAX_STEPS:
            raise network.make_size_error(network.work)
        self._tables = _build_table_nodes(network)

        # The remaining statements depend only on discrete variables with a single value.
        minima = {s.value: _get_minimum(domains, s) for s in graph.latents}
        statements: list[Site | Guard] = []
        for statement in slp.statements:
            if isinstance(statement, Output) or statement in eliminated:
                continue
            if isinstance(statement, Site) and statement.name in graph.slices:
                log_prob = statement.log_prob
                statement = replace(statement, role="factor", value=log_prob, distribution=None)
            statements.append(statement.given(minima))
        if nodes:
            total = record(lambda tables: self._schedule.forward(tables, {}, jnp)[0], self._tables)
            first = graph.latents[0]
            statements.append(Site(f"sum over {first.name}", "factor", total, None, first.source))
        self._statements = tuple(statements)

    @cached_property
    def statements(self) -> tuple[Site | Guard, ...]:
        return self._statements

    @cached_property
    def densities(self) -> Any:
        densities = vars(SLP)["densities"].func(self)
        densities.log_likelihood_bound = self.original.densities.log_likelihood_bound
        return densities

    @property
    def label(self) -> str:
        return self.original.label

    def sample_discrete(self, values: Values, rng: np.random.Generator) -> Values:
        """Sample the marginalized sites given each draw in `values`, by backward sampling."""
        arrays = [values[site.name] for site in self.latents]
        program = Program([site.value for site in self.latents], self._tables)
        states = np.zeros((len(self._network.sizes), len(arrays[0])), np.int32)
        for chunk in split_rows(len(arrays[0]), self._network.work) if self._tables else ():
            outputs = program(*(array[chunk] for array in arrays))
            tables = [clamp_finite(np.moveaxis(table, 0, -1)) for table in outputs]
            _, messages = self._schedule.forward(tables, {})
            for _, bucket, conditional in self._schedule.iterate_conditionals(messages, {}):
                sample_step(bucket, conditional, states[:, chunk], rng)
        self._network.decode(states)
        return self.domains.decode_sites(self.domains.sites, states)

    def __reduce__(self) -> tuple[Any, ...]:
        return summed_out, (self.original, self.count_limit)


def summed_out(slp: SLP, count_limit: int | None = None) -> SLP:
    """Return `slp` with its tractable discrete sites marginalized, and the same path and evidence.

    Returns `slp` itself if it has no such sites, or if no latent would remain. With `count_limit`,
    unbounded counts are summed up to that value, and the evidence lacks the rest.
    """
    has_discrete = any(site.is_discrete for site in slp.latents)
    is_reducible = has_discrete and not isinstance(slp, MarginalizedSLP)
    return _marginalize(slp, count_limit) if is_reducible else slp


@run_cache(256)
def _marginalize(slp: SLP, count_limit: int | None) -> SLP:
    sites = [site for site in slp.latents if site.is_discrete]
    failures = 0
    while sites and failures < _MAX_ATTEMPTS:
        try:
            domains, _ = infer_domains(graph := FactorGraph(slp, sites), count_limit=count_limit)
            if not (retained := _find_required_sites(slp, graph, domains)):
                marginal = MarginalizedSLP(slp, graph, domains, count_limit)
                if not marginal.latents or not marginal.space.dimension:
                    return slp
                # Validate first, because elimination treats NaN as a weight of zero.
                validate_slp(
                    slp, draw_prior(slp.latents, VALIDATION_DRAWS, create_generator(slp.digest))
                )
                return marginal
        except NotEnumerable as error:
            # The sites of a loop share a source line, and are retained together.
            sources = {site.source for site in sites if site.name in error.sites}
            retained, failures = {s.name for s in sites if s.source in sources}, failures + 1
        sites = [site for site in sites if site.name not in retained]
    return slp


def drawn_back(slp: SLP, draws: Draws, count_limit: int | None = None) -> Draws:
    """Return `draws` of `summed_out(slp, count_limit)` with the discrete sites sampled."""
    marginal = summed_out(slp, count_limit)
    if marginal is slp or not isinstance(marginal, MarginalizedSLP):
        return draws
    # Seed from a checksum of the draws, which the run's seed determines.
    rng = create_generator(
        slp.digest, zlib.crc32(draws.values[marginal.latents[-1].name].tobytes())
    )
    draws = _thin_draws(draws, max(1024, MAX_STORED // len(marginal.domains.size)), rng)
    values = draws.values | marginal.sample_discrete(draws.values, rng)
    indices = resample_systematic(draws.weights, VALIDATION_DRAWS, rng)
    validate_slp(slp, {site.name: values[site.name][indices] for site in slp.latents})
    return replace(draws, values=values)


@dataclass(frozen=True)
class SummedOut:
    """Runs `method` on the marginalized SLP, then samples the discrete sites conditionally."""

    method: Method

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        marginal = summed_out(slp)
        state, estimate = self.method.advance(marginal, state, request)
        if marginal is not slp:
            count = len(slp.latents) - len(marginal.latents)
            estimate = replace(estimate, diagnostics={**estimate.diagnostics, "summed_out": count})
        return state, estimate

    def draws(self, slp: SLP, state: Any) -> Draws:
        return drawn_back(slp, self.method.draws(summed_out(slp), state))


def _find_required_sites(slp: SLP, graph: FactorGraph, domains: Domains) -> set[str]:
    """Return the sites on which a remaining prior or a guard on remaining latents depends."""
    others = [site for site in slp.latents if site.name not in graph.slices]
    on_others = Dependence([site.value for site in others])
    nodes = [node for site in others for node in site.prior.parameters]
    nodes += [guard.condition for guard in slp.guards if on_others.reads(guard.condition).whole]
    scope = frozenset().union(*(graph.dependence.reads(node).whole for node in nodes))
    return {site.name for site in domains.get_sites(domains.select_free(scope))}


def _get_minimum(domains: Domains, site: Site) -> Node:
    return constant(domains.decode_site(site, np.zeros((site.value.size, 1), int))[0])


def _build_table_nodes(network: TensorNetwork) -> list[Node]:
    """Return each stack's table as a function of the remaining latents."""
    tables = []
    for node, grid, groups in network.layouts:
        sites = network.domains.find_inputs(node)
        columns = zip(sites, grid.get_values(sites, np.arange(grid.row_count)), strict=True)
        values = batched(node, {site.value: array for site, array in columns}, grid.row_count)
        tables += [apply(FactorGroup.extract_table, values, static=(group,)) for group in groups]
    parts = network.group_by_stack(tables)
    stacks = [[x if isinstance(x, Node) else constant(x) for x in stack] for stack in parts]
    return [apply(_concatenate, *_roll_runs(stack)) for stack in stacks]


def _roll_runs(tables: Sequence[Node]) -> list[Node]:
    """Return `tables` with each run of consecutive equal shapes rolled into one node."""
    runs = [list(run) for _, run in itertools.groupby(tables, lambda table: table.shape)]
    return [run[0] if len(run) == 1 else apply(_merge_factor_axes, roll(run)) for run in runs]


def _merge_factor_axes(tables: Any) -> Any:
    return jnp.moveaxis(tables, 0, -2).reshape(*tables.shape[1:-1], -1)


def _concatenate(*tables: Any) -> Any:
    return jnp.concatenate(tables, axis=-1)


def _thin_draws(draws: Draws, max_count: int, rng: np.random.Generator) -> Draws:
    """Return about `max_count` draws at most, by thinning chains or by systematic resampling."""
    count = len(draws.weights)
    if count <= max_count:
        return draws
    if draws.chains:
        indices = np.arange(count).reshape(draws.chains, -1)[:, :: -(-count // max_count)].ravel()
        weights = draws.weights[indices]
    else:
        indices, weights = np.unique(
            resample_systematic(draws.weights, max_count, rng), return_counts=True
        )
    values = {name: array[indices] for name, array in draws.values.items()}
    return replace(draws, values=values, weights=weights / weights.sum())
