"""Tabulate all elements of a node over their own scopes in one batched evaluation.

Graph colouring gives the variables of each scope distinct colours. Variables of one colour then
share a value, so the N labels of a K-component mixture need K rows, and a Markov chain needs K².
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from upix.api import Dependence, Meter, Site, Values
from upix.graph import Node, Program, ancestors
from upix_numerics import colour_greedily, split_rows

#: The maximum number of entries in the factor tables of one SLP.
MAX_ENTRIES = 2**25

type Variables = tuple[int, ...]


class Domains:
    """The elements of `sites` as numbered variables, each with `size` values starting at `low`."""

    def __init__(self, sites: Sequence[Site], dependence: Dependence) -> None:
        self.sites, self.dependence = list(sites), dependence
        self.low = np.zeros(self.dependence.size, np.int64)
        self.size = np.ones(self.dependence.size, np.int64)
        self._by_node = {site.value: site for site in sites}

    def get_slice(self, site: Site) -> slice:
        """Return the range of the variable indices of `site`."""
        return self.dependence.slices[site.value]

    def add(self, site: Site, low: np.ndarray, high: np.ndarray) -> None:
        self.sites.append(site)
        self.dependence.add(site.value)
        self.low, self.size = np.append(self.low, low), np.append(self.size, high - low + 1)
        self._by_node[site.value] = site

    def copy(self) -> Domains:
        other = Domains(self.sites, Dependence([site.value for site in self.sites]))
        other.low, other.size = self.low, self.size
        return other

    def select_free(self, scope: Iterable[int]) -> Variables:
        """Return the variables of `scope` that have more than one value, sorted."""
        return tuple(sorted([v for v in scope if self.size[v] > 1]))

    def count_states(self, variables: Iterable[int]) -> int:
        """Return the number of joint states of `variables`."""
        return math.prod(self.size[list(variables)].tolist())

    def get_sites(self, variables: Iterable[int]) -> list[Site]:
        sites, slices = self.sites, self.dependence.slices
        ends = {bisect.bisect(sites, v, key=lambda s: slices[s.value].start) for v in variables}
        return [sites[end - 1] for end in sorted(ends)]

    def find_inputs(self, *nodes: Node) -> list[Site]:
        return [self._by_node[x] for x in ancestors(nodes) if x in self._by_node]

    def decode_sites(self, sites: Sequence[Site], states: np.ndarray) -> Values:
        """Return the values of `sites` by name, from the zero-based `states` of all variables."""
        return {site.name: self.decode_site(site, states[self.get_slice(site)]) for site in sites}

    def decode_site(self, site: Site, states: np.ndarray) -> np.ndarray:
        """Return the values of `site` (batch first) from its zero-based `states` (batch last)."""
        values = states.T + self.low[self.get_slice(site)]
        return values.reshape(len(values), *site.value.shape).astype(site.value.dtype, copy=False)


class Grid:
    """A table of assignments whose rows cover every joint state of each of `scopes`.

    The leading axes of `shape` are the colours. The last runs over `contexts`, the values that all
    elements of `selector` take together.
    """

    def __init__(
        self,
        domains: Domains,
        scopes: Iterable[Variables],
        selector: Site | None = None,
        contexts: Sequence[int] = (0,),
    ) -> None:
        self._domains, self._selector, self._contexts = domains, selector, np.asarray(contexts)
        distinct, edges = dict.fromkeys(scopes), defaultdict[int, list[int]](list)
        for index, scope in enumerate(distinct):
            for variable in scope:
                edges[variable].append(index)
        self.colours = dict(zip(edges, colour_greedily(edges.values(), len(distinct)), strict=True))
        sizes = [1] * (max(self.colours.values(), default=-1) + 1)
        for variable, colour in self.colours.items():
            sizes[colour] = max(sizes[colour], int(domains.size[variable]))
        self.shape = (*sizes, len(contexts))
        self.row_count = math.prod(self.shape)

    def get_values(self, sites: Sequence[Site], rows: np.ndarray) -> list[np.ndarray]:
        """Return the value of each site in `rows`. An uncoloured variable takes its minimum."""
        domains = self._domains
        *states, context = np.unravel_index(rows, self.shape)
        by_colour = np.stack([*states, np.zeros_like(rows)])
        arrays = []
        for site in sites:
            span = domains.get_slice(site)
            if site is self._selector:
                offsets = self._contexts[context] - domains.low[span, None]
            else:
                offsets = by_colour[[self.colours.get(v, -1) for v in range(span.start, span.stop)]]
            arrays.append(domains.decode_site(site, offsets.clip(0, domains.size[span, None] - 1)))
        return arrays

    def evaluate(self, node: Node, meter: Meter) -> np.ndarray:
        """Return `node` evaluated in every row. It must depend only on the domain's variables."""
        sites = self._domains.find_inputs(node)
        program = Program([site.value for site in sites], [node])
        table = np.empty((self.row_count, *node.shape), node.dtype)
        row_size = 1 + len(self.shape) + sum(site.value.size for site in sites)
        for chunk in split_rows(self.row_count, row_size):
            (table[chunk],) = meter.run(program, *self.get_values(sites, np.r_[chunk]))
        return table
