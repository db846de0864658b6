"""An SLP's factors as functions of its position, and the conditional densities of blocks."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from upix.analysis import Guard, compute_tempered_gradient, split_terms, vectorize_sites
from upix.api import SLP, Dependence, Site, Space
from upix.graph import (
    MIN_ROLLED,
    Node,
    Program,
    apply,
    constant,
    inline_bodies,
    record,
    roll,
    substitute,
    take_row,
    variable,
)
from upix_blocks.slicing import replace_elements, take_elements
from upix_numerics import mask_invalid

# If every element of an array depends on more coordinates than this, they are stored once.
_MAX_SPARSE_COMMON = 32
_BETA = variable(("beta",), (), np.float64)


class _FactorArray(NamedTuple):
    """Each element of `node` is a log factor, whose scope is its `incidence` row and `dense`."""

    node: Node
    is_prior: bool
    incidence: sparse.csr_array
    dense: np.ndarray

    def find_adjacent(self, mask: np.ndarray) -> np.ndarray:
        is_dense = mask[self.dense].any()
        return np.flatnonzero(np.ones(self.node.size) if is_dense else self.incidence @ mask)


class Factors:
    """The factors of an SLP, with the log Jacobian, so that they sum to `slp.densities.joint`."""

    _cache: WeakKeyDictionary[Space, Factors] = WeakKeyDictionary()  # noqa: RUF012

    @staticmethod
    def of(slp: SLP) -> Factors:
        if slp.space not in Factors._cache:
            Factors._cache[slp.space] = Factors(slp)
        return Factors._cache[slp.space]

    def __init__(self, slp: SLP) -> None:
        space = slp.space
        self._position, self._dependence = space.position, Dependence([space.position])
        self._arrays = [_make_factor_array(*term, self._dependence) for term in _roll_terms(slp)]
        #: Each site's coordinates, and its value as a function of the position.
        self._values = [(space.slices[s.name], space.mapping[0][s.value]) for s in slp.latents]
        self._memo: dict[Hashable, Any] = {}

    def memoize[T](self, key: Hashable, block: np.ndarray, derive: Callable[[np.ndarray], T]) -> T:
        """Return `derive(block)`, cached under `key` for the lifetime of the SLP's space."""
        key = key, block.tobytes()
        if key not in self._memo:
            self._memo[key] = derive(block)
        return self._memo[key]

    @functools.cached_property
    def incidence(self) -> sparse.csr_array:
        """The incidence matrix of factors × coordinates, without the `dense` coordinates."""
        empty = sparse.csr_array((0, self._position.size), dtype=bool)
        return sparse.vstack([empty, *(array.incidence for array in self._arrays)], format="csr")

    @property
    def dense(self) -> np.ndarray:
        """The coordinates in a large scope that all factors of an array share."""
        return np.concatenate([np.empty(0, int), *(array.dense for array in self._arrays)])

    def build_conditional(self, block: np.ndarray) -> Program:
        """Return position → log prior and log likelihood of the factors adjacent to `block`."""
        return Program([self._position], self._sum_adjacent(block, differentiable=False))

    def build_gradient(self, block: np.ndarray) -> Program:
        """Return the conditional with its tempered gradient, as `slp.densities.gradient` does."""
        joint = Program([self._position], self._sum_adjacent(block, differentiable=True))
        inputs = [self._position, _BETA]
        return Program(
            inputs, record(functools.partial(compute_tempered_gradient, joint.trace), *inputs)
        )

    def build_group_density(self, columns: np.ndarray) -> Program:
        """Return the program (position, values, β) → each group's tempered log conditional.

        A group is a row of `columns`, and no factor may depend on two groups. The values replace
        `position[columns.T]`.
        """
        count, owner = len(columns), np.full(self._position.size, -1)
        owner[columns] = np.arange(count)[:, None]
        sums = {True: constant(0.0), False: constant(0.0)}
        for array, rows, node in self._iterate_adjacent(owner >= 0, differentiable=False):
            incidence = array.incidence[rows]
            owners = np.maximum.reduceat(owner[incidence.indices], incidence.indptr[:-1])
            terms = _segment_sum(owners, count, node)
            sums[array.is_prior] = apply(jnp.add, sums[array.is_prior], terms)
        tempered = apply(_temper, sums[True], sums[False], _BETA, static=(count,))
        values = variable(("values",), columns.T.shape, np.float64)
        replaced = replace_elements(tempered, self._position, columns.T.ravel(), values)
        return Program([self._position, values, _BETA], [replaced])

    def _sum_adjacent(self, block: np.ndarray, differentiable: bool) -> list[Node]:
        mask = np.zeros(self._position.size, bool)
        mask[block] = True
        # A proposal in the sites' own values also shifts coordinates whose support it changes.
        for span, value in self._values:
            if not mask[span].any():
                mask[span] = mask[list(self._dependence.reads(value).whole)].any()
        totals = {True: constant(0.0), False: constant(0.0)}
        for array, _, node in self._iterate_adjacent(mask, differentiable):
            totals[array.is_prior] = apply(_add_all, totals[array.is_prior], node)
        return [apply(mask_invalid, totals[is_prior]) for is_prior in (True, False)]

    def _iterate_adjacent(
        self, mask: np.ndarray, differentiable: bool
    ) -> Iterator[tuple[_FactorArray, np.ndarray, Node]]:
        for array in self._arrays:
            if (rows := array.find_adjacent(mask)).size:
                node = array.node if differentiable else inline_bodies([array.node])[0]
                yield array, rows, take_elements(node, rows)


def _roll_terms(slp: SLP) -> Iterator[tuple[Node, bool]]:
    """Yield each non-constant array of factors, and whether it belongs to the prior."""
    values, jacobians = slp.space.mapping
    groups: defaultdict[Hashable, list[Node]] = defaultdict(list)
    sites = vectorize_sites(slp.sites, lambda nodes: substitute(nodes, values))
    statements: list[Site | Guard] = [*sites, *slp.guards]
    model_count = len(statements)
    varying = [jacobian for jacobian in jacobians if not jacobian.is_constant]
    statements += [Site("", "factor", node, None, slp.latents[0].source) for node in varying]
    for order, statement in enumerate(statements):
        is_prior = order >= model_count or getattr(statement, "role", None) == "latent"
        form = isinstance(statement, Site) and statement.distribution and statement.prior.form
        nodes = substitute([term.node for term in split_terms(statement)], values)
        for index, term in enumerate(nodes):
            # Splitting sums also removes the squeeze by which `roll` recognizes a row of an array.
            node = take_row(term, 0) if term.shape[:1] == (1,) else term
            if not node.is_constant:
                groups[is_prior, form, index, node.shape].append(node)
    for (is_prior, *_), nodes in groups.items():  # type: ignore[misc]
        for node in [roll(nodes)] if len(nodes) >= MIN_ROLLED else nodes:
            yield node, is_prior


def _make_factor_array(node: Node, is_prior: bool, dependence: Dependence) -> _FactorArray:
    common, local = dependence.reads(node)
    if len(common) <= _MAX_SPARSE_COMMON or node.size == 1:
        return _FactorArray(node, is_prior, dependence.matrix(node), np.empty(0, int))
    scopes = [()] * node.size if local is None else np.broadcast_to(local, (*node.shape, 1)).ravel()
    starts = np.cumsum([0, *map(len, scopes)])
    columns = np.fromiter(itertools.chain.from_iterable(scopes), int)
    entries = (np.ones(len(columns), bool), columns, starts)
    incidence = sparse.csr_array(entries, (node.size, dependence.size))
    return _FactorArray(node, is_prior, incidence, np.fromiter(common, int))


def _segment_sum(owners: np.ndarray, count: int, terms: Node) -> Node:
    """Return the sum of `terms` per owner, by reshaping if the layout is regular, as in a plate."""
    length, labels = len(owners) // count, np.arange(count)
    if np.array_equal(owners, np.repeat(labels, length)):
        return terms if length == 1 else apply(_sum_along, terms, static=((count, length), 1))
    if np.array_equal(owners, np.tile(labels, length)):
        return apply(_sum_along, terms, static=((length, count), 0))
    return apply(_scatter_add, terms, constant(owners), static=(count,))


def _sum_along(shape: tuple[int, int], axis: int, terms: Any) -> Any:
    return terms.reshape(shape).sum(axis)


def _scatter_add(count: int, terms: Any, owners: Any) -> Any:
    return jnp.zeros(count).at[owners].add(terms, mode="promise_in_bounds")


def _add_all(total: Any, terms: Any) -> Any:
    return total + terms.sum()


def _temper(count: int, log_prior: Any, log_likelihood: Any, beta: Any) -> Any:
    # Outside the SLP at β = 0 the product is NaN, which is mapped to -inf.
    return jnp.broadcast_to(mask_invalid(log_prior + beta * log_likelihood), (count,))
