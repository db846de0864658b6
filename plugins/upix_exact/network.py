"""An SLP's terms as a tensor network: stacks of log factor tables, with an elimination order.

A *selector* indexes other variables, as `picked` does in `balls[picked]`. That factor spans every
ball, but given the selector it depends on one (context-specific independence). The selector thus
gets an order encoding, bits [selector < j], and the factor becomes a chain with one link per ball.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from upix.api import Array, Dependence, Meter, Site
from upix.graph import Node, ancestors
from upix_exact.elimination import take_factors
from upix_exact.errors import NotEnumerable, make_size_error
from upix_exact.grids import MAX_ENTRIES, Domains, Grid, Variables
from upix_exact.ordering import Order, count_entries, find_elimination_order

# Selectors are searched for only if the tables have more entries than this.
_MIN_SELECTOR_ENTRIES = 2**16
# The work per table entry, relative to the work per bucket entry.
_WORK_PER_ENTRY = 4
# A group with more factors than this gets its own stack, which avoids a copy.
_MAX_SHARED_FACTORS = 8
#: Over two adjacent bits: whether the selector has this value, and whether they are monotone.
_IS_SELECTED = np.array([[False, True], [False, False]])
_LOG_MONOTONE = np.array([[0.0, 0.0], [-np.inf, 0.0]])

#: A factor's flat index, the bits that it links, and its other variables.
type _Factor = tuple[int, Variables, Variables]


class FactorGroup(NamedTuple):
    """Factors of one term that have the same shape, and their indices in its tabulated values."""

    #: The size of each colour axis of the grid.
    grid: tuple[int, ...]
    #: The number of values that these factors use along each colour axis; 0 if independent of it.
    extents: tuple[int, ...]
    #: Each factor's flat index in (contexts × elements).
    indices: tuple[int, ...]
    #: Whether they are links of a selector's chain, with two leading axes for the bits.
    is_chain: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (2, 2) * self.is_chain + tuple(filter(None, self.extents))

    def extract_table(self, values: Array, xp: Any = jnp) -> Array:
        window = [slice(extent) if extent else 0 for extent in self.extents]
        table = take_factors(values.reshape(*self.grid, -1), window, np.array(self.indices))
        if not self.is_chain:
            return table
        return xp.where(_IS_SELECTED.reshape(2, 2, *[1] * table.ndim), table, 0.0)


class TermLayout(NamedTuple):
    node: Node
    grid: Grid
    groups: dict[FactorGroup, list[Variables]]


class TensorNetwork:
    """Raises `NotEnumerable` as soon as its tables exceed `max_entries`."""

    def __init__(
        self,
        domains: Domains,
        nodes: Sequence[Node],
        selectors: Sequence[Site],
        max_entries: float,
        max_work: float,
    ) -> None:
        self.domains, self.max_work, self._max_entries = domains, max_work, max_entries
        self.sizes: list[int] = domains.size.tolist()
        self._priority = [math.inf] * len(self.sizes)
        #: The order-encoding bits of each selector variable: one more than it has values.
        self.bits: dict[int, range] = {}
        self._selectors = set(selectors)
        for site in selectors:
            span = domains.get_slice(site)
            for variable in domains.select_free(range(span.start, span.stop)):
                count, first = self.sizes[variable] + 1, len(self.sizes)
                self.bits[variable] = range(first, first + count)
                self.sizes += [2] * count
                self._priority += (domains.low[variable] + np.arange(count) - 0.5).tolist()
        self.entries = 0
        self.layouts = [self._lay_out_term(node) for node in nodes]

        #: The scopes of each stack's factors. Small groups of one shape share a stack.
        self.stacks: list[list[Variables]] = []
        self._stack_indices: list[int] = []
        self._encoding_factors = self._make_encoding_factors()
        parts = [(group.shape, x) for layout in self.layouts for group, x in layout.groups.items()]
        parts += [(table.shape[:-1], scopes) for table, scopes in self._encoding_factors]
        stack_ids: dict[Any, int] = {}
        for index, (shape, scopes) in enumerate(parts):
            key = index if len(scopes) > _MAX_SHARED_FACTORS else shape
            stack = stack_ids.setdefault(key, len(stack_ids))
            self.stacks += [[]] * (stack == len(self.stacks))
            self.stacks[stack] += scopes
            self._stack_indices.append(stack)

    @cached_property
    def order(self) -> Order:
        return self.find_order([])

    @property
    def work(self) -> int:
        return _WORK_PER_ENTRY * self.entries + self.order.work

    def find_order(self, queries: Sequence[Variables]) -> Order:
        """Return an elimination order in which the variables of each query share a bucket."""
        scopes = [scope for stack in (*self.stacks, queries) for scope in stack]
        return find_elimination_order(scopes, self.sizes, self._priority, self.max_work)

    def make_size_error(self, work: float) -> NotEnumerable:
        buckets = self.order.buckets or [(0,)]
        widest = max(buckets, key=lambda bucket: count_entries(bucket, self.sizes))
        encoded = {bit: variable for variable, bits in self.bits.items() for bit in bits}
        sites = self.domains.get_sites(encoded.get(variable, variable) for variable in widest)
        return make_size_error(sites, work, self.max_work, "operations")

    def group_by_stack(self, group_tables: Iterable[Any]) -> list[list[Any]]:
        """Return the tables of each stack, given one table per group of each layout, in order."""
        parts: list[list[Any]] = [[] for _ in self.stacks]
        tables = itertools.chain(group_tables, (table for table, _ in self._encoding_factors))
        for stack, table in zip(self._stack_indices, tables, strict=True):
            parts[stack].append(table)
        return parts

    def compute_tables(self, meter: Meter) -> list[np.ndarray]:
        """Return each stack's table, with batch size 1. Terms must be purely discrete."""

        def add_layout(done: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
            node, grid, groups = self.layouts[len(done)]
            values = grid.evaluate(node, meter)
            return [*done, [group.extract_table(values, np) for group in groups]]

        by_layout: list[list[np.ndarray]] = []
        by_layout = meter.run_while(lambda x: len(x) < len(self.layouts), add_layout, by_layout)
        tables = (table for tables in by_layout for table in tables)
        return [np.concatenate(x, axis=-1)[..., None] for x in self.group_by_stack(tables)]

    def decode(self, states: np.ndarray) -> None:
        """Set each selector's entry of `states` from its bits, in place."""
        for variable, bits in self.bits.items():
            states[variable] = len(bits) - 1 - states[bits.start : bits.stop].sum(axis=0)

    def _make_encoding_factors(self) -> list[tuple[np.ndarray, list[Variables]]]:
        """Return tables and scopes that constrain each selector's bits to step once from 0 to 1."""
        chains = self.bits.values()
        kinds: list[tuple[Any, list[Variables]]] = [
            (_LOG_MONOTONE, [(bit, bit + 1) for bits in chains for bit in bits[:-1]]),
            ([0.0, -np.inf], [(bits[0],) for bits in chains]),
            ([-np.inf, 0.0], [(bits[-1],) for bits in chains]),
        ]
        return [(np.stack([table] * len(scopes), -1), scopes) for table, scopes in kinds if scopes]

    def _lay_out_term(self, node: Node) -> TermLayout:
        domains = self.domains
        inputs = domains.find_inputs(node) if self._selectors else ()
        selector = next((site for site in inputs if site in self._selectors), None)
        if selector:
            contexts, factors = self._split_by_selector(node, selector)
        else:
            self._check_size(node, domains.select_free(domains.dependence.reads(node).common))
            scopes = domains.dependence.scopes(node).ravel().tolist()
            free = {scope: domains.select_free(scope) for scope in set(scopes)}
            contexts, factors = range(1), [(i, (), free[x]) for i, x in enumerate(scopes)]
        distinct = list(dict.fromkeys(scope for *_, scope in factors))
        self._check_size(node, max(distinct, key=lambda x: count_entries(x, self.sizes)))
        grid = Grid(domains, distinct, selector, contexts)
        self._check_size(node, tuple(grid.colours), grid.row_count)
        self.entries += grid.row_count * node.size

        by_shape: defaultdict[Any, dict[int, Variables]] = defaultdict(dict)
        for index, bits, scope in factors:
            extents = [0] * (len(grid.shape) - 1)
            for variable in scope:
                extents[grid.colours[variable]] = self.sizes[variable]
            ordered = (*bits, *sorted(scope, key=grid.colours.__getitem__))
            by_shape[tuple(extents), bool(bits)][index] = ordered
        groups = {
            FactorGroup(grid.shape[:-1], extents, tuple(members), is_chain): list(members.values())
            for (extents, is_chain), members in by_shape.items()
        }
        return TermLayout(node, grid, groups)

    def _check_size(self, node: Node, scope: Variables, rows: int | None = None) -> None:
        needed = self.entries + (rows or count_entries(scope, self.sizes)) * node.size
        if needed > self._max_entries:
            sites = self.domains.get_sites(scope) or self.domains.sites
            raise make_size_error(sites, needed, self._max_entries, "table entries")

    def _split_by_selector(self, node: Node, selector: Site) -> tuple[range, list[_Factor]]:
        domains = self.domains
        span = domains.get_slice(selector)
        low, high = domains.low[span], domains.low[span] + domains.size[span]
        contexts = range(low.min(), high.max())
        self._check_size(node, tuple(range(span.start, span.stop)), len(contexts))
        values = np.clip(contexts, low[:, None], high[:, None] - 1)
        given = {selector.value: values.reshape(*selector.value.shape, -1)}
        scopes = Dependence([site.value for site in domains.sites], given).scopes(node)
        scopes = np.broadcast_to(scopes, (node.size, len(contexts)))
        factors: list[_Factor] = []
        for element, full_scope in enumerate(domains.dependence.scopes(node).flat):
            if not (selecting := [variable for variable in full_scope if variable in self.bits]):
                factors.append((element, (), domains.select_free(full_scope)))
                continue
            for state, bit in enumerate(self.bits[selecting[0]][:-1]):
                context = int(domains.low[selecting[0]]) + state - contexts.start
                scope = domains.select_free(scopes[element, context].difference(selecting))
                factors.append((context * node.size + element, (bit, bit + 1), scope))
                # In chain order, a variable can be eliminated after its last link.
                for variable in scope:
                    self._priority[variable] = contexts[context]
        return contexts, factors


def build_network(
    domains: Domains, nodes: Sequence[Node], max_work: float, max_entries: float = MAX_ENTRIES
) -> TensorNetwork:
    """Return the network of least work, with or without selectors, or raise `NotEnumerable`."""
    limits = min(max_entries, max_work / _WORK_PER_ENTRY), max_work
    candidates: list[TensorNetwork] = []
    errors: list[NotEnumerable] = []
    try:
        candidates.append(TensorNetwork(domains, nodes, (), *limits))
    except NotEnumerable as error:
        if not (selectors := find_selectors(domains, nodes)):
            raise
        errors.append(error)
        candidates.append(TensorNetwork(domains, nodes, selectors, *limits))
    else:
        is_large = candidates[0].entries > _MIN_SELECTOR_ENTRIES
        if is_large and (selectors := find_selectors(domains, nodes)):
            with contextlib.suppress(NotEnumerable):
                candidates.append(TensorNetwork(domains, nodes, selectors, *limits))
    best = candidates[-1]
    if best.work > _WORK_PER_ENTRY * candidates[0].entries:
        best = min(candidates, key=lambda network: network.work)
    if best.work > max_work:
        raise min([best.make_size_error(best.work), *errors], key=lambda error: error.log_ratio)
    return best


def find_selectors(domains: Domains, nodes: Sequence[Node]) -> list[Site]:
    """Return the sites that index other variables, such that no factor depends on two of them."""
    dependence = domains.dependence
    by_name = {site.value.name: site for site in domains.sites}

    def get_variables(name: Hashable) -> frozenset[int]:
        return frozenset(range(dependence.size)[domains.get_slice(by_name[name])])

    names = set()
    for node in ancestors(nodes):
        if node.kind in ("gather", "dynamic_slice", "select_n"):
            split = node.inputs[:1], node.inputs[1:]
            indices, operands = split if node.kind == "select_n" else split[::-1]
            for name in {x.sole for x in indices} & by_name.keys():
                scope = frozenset().union(*(dependence.reads(x).whole for x in operands))
                if len(scope - get_variables(name)) > 2:
                    names.add(name)
    for node in nodes if names else ():
        used = {site.value.name for site in domains.find_inputs(node)} & names
        selecting = frozenset().union(*map(get_variables, used))
        scopes = dependence.scopes(node).flat if len(used) == 1 else ()
        if len(used) > 1 or any(len(selecting & scope) > 1 for scope in scopes):
            names -= used
    return [site for site in domains.sites if site.value.name in names]
