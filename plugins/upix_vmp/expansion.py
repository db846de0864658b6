"""The expected log joint density of a conjugate SLP, as a polynomial in the latents' moments."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from upix import ModelError
from upix.analysis import split_terms
from upix.api import SLP, Dependence, Site
from upix.graph import Node, ancestors, constant, record, roll, substitute
from upix_numerics import colour_graph
from upix_vmp.families import FAMILIES, Summand, get_operands, make_terms
from upix_vmp.forms import LOG_ZERO, AffineAnalyzer, Form, MonomialAnalyzer
from upix_vmp.layout import Layout, get_prior_type, make_conjugacy_error

_MAX_JOINT_STATES = 4096


class Polynomial(NamedTuple):
    """Σ coefficient × Π moments[columns]. Short terms are padded with column 0, which is 1."""

    coefficients: np.ndarray
    columns: np.ndarray
    #: The affine forms whose expected squares are the last moments.
    residuals: Form


class _NotConjugate(Exception):
    """A term has no closed-form expectation. The message may contain a `{parents}` field."""


def expand_log_joint(slp: SLP, layout: Layout) -> Polynomial:
    """Return the polynomial, or raise a `ModelError` that names the first non-conjugate site."""
    expansion = _Expansion(layout)
    groups: defaultdict[Hashable, list[Site]] = defaultdict(list)
    for site in slp.sites:
        shapes = tuple(node.shape for node in site.nodes)
        groups[site.distribution and site.distribution.form, site.role, shapes].append(site)
    for sites in groups.values():
        try:
            for term in _collect_terms(sites, layout):
                expansion.add(term)
        except _NotConjugate:
            raise _locate_error(sites, layout) from None
    for guard in slp.guards:
        try:
            for node in substitute([term.node for term in split_terms(guard)], layout.values):
                expansion.add(Summand(node))
        except _NotConjugate:
            raise ModelError(
                f'Method "vmp" needs a conjugate model, and this one branches on '
                f"{_name_continuous([guard.holds])}. Use another method.{guard.source}"
            ) from None
    return expansion.build()


def _collect_terms(sites: Sequence[Site], layout: Layout) -> list[Summand]:
    """Return the density terms of `sites`, which share a structure, rolled into arrays."""
    family = sites[0].distribution and FAMILIES.get(get_prior_type(sites[0]))
    if not family:
        return [Summand(roll(substitute([site.log_prob for site in sites], layout.values)))]
    one = constant(1.0)
    rows = [site.prior.call(get_operands, site.value, site.scale or one) for site in sites]
    columns = [roll(substitute(column, layout.values)) for column in zip(*rows, strict=True)]
    return record(functools.partial(make_terms, family, sites[0].role != "latent"), *columns)


def _locate_error(sites: Sequence[Site], layout: Layout) -> ModelError:
    """Return the error for the first non-conjugate site of `sites`, found by bisection."""
    half = sites[: (len(sites) + 1) // 2]
    try:
        for term in _collect_terms(half, layout):
            _Expansion(layout).add(term)
    except _NotConjugate as error:
        if len(half) > 1:
            return _locate_error(half, layout)
        (site,) = half
        parents = _name_continuous(site.nodes[site.role == "latent" :])
        return make_conjugacy_error(site, str(error).format(parents=parents))
    if len(sites) > 1:
        return _locate_error(sites[len(half) :], layout)
    return make_conjugacy_error(sites[0], "its group of sites depends on too many discrete latents")


def _name_continuous(nodes: Sequence[Node]) -> str:
    names = [x.name for x in ancestors(nodes) if x.name is not None and x.dtype.kind == "f"]
    return ", ".join(map(repr, names[:5]))


class _Expansion:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._affine, self._logarithm = AffineAnalyzer(layout.x), MonomialAnalyzer(layout.x)
        self._dependence = Dependence([layout.z])
        self._terms: list[tuple[np.ndarray, np.ndarray]] = []
        self._residuals = [sparse.csr_array((0, 1 + layout.x.size))]
        self._next_residual = layout.first_residual

    def build(self) -> Polynomial:
        width = max(columns.shape[1] for _, columns in self._terms)
        padded = [np.pad(c, [(0, 0), (0, width - c.shape[1])]) for _, c in self._terms]
        return Polynomial(
            np.concatenate([coefficients for coefficients, _ in self._terms]),
            np.concatenate(padded),
            sparse.vstack(self._residuals, format="csr"),
        )

    def add(self, term: Summand) -> None:
        nodes, tree = jax.tree.flatten(term)
        for z, indicators, is_active in self._enumerate_states(nodes):
            given = jax.tree.unflatten(tree, substitute(nodes, {self._layout.z: constant(z)}))
            if not given.weight.is_constant:
                raise _NotConjugate("its density depends on {parents} in a way with no closed form")
            weights = np.maximum(given.weight.value.ravel(), LOG_ZERO)
            rows = np.flatnonzero(is_active & (weights != 0))
            self._add_state(given, rows, weights[rows], indicators[rows])

    def _enumerate_states(self, nodes: Sequence[Node]) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield values of z, each element's indicator columns, and the elements they apply to.

        Discrete latents of one colour never share an element, so they are enumerated together.
        """
        layout = self._layout
        if not layout.z.size:
            yield layout.lowest, np.empty((nodes[0].size, 0), int), np.asarray(True)
            return
        overflow = _NotConjugate(f"its discrete parents have over {_MAX_JOINT_STATES} joint states")
        if any(2 ** len(self._dependence.reads(node).common) > _MAX_JOINT_STATES for node in nodes):
            raise overflow
        incidence = sparse.coo_array(sum(self._dependence.matrix(node) for node in nodes))
        colour = colour_graph(incidence)
        counts = np.ones(colour.max() + 1, int)
        np.maximum.at(counts, colour[incidence.col], layout.counts[incidence.col])
        if math.prod(counts.tolist()) > _MAX_JOINT_STATES:
            raise overflow
        for state in itertools.product(*map(range, counts)):
            offsets = np.array(state)[colour]
            indicators = np.zeros((incidence.shape[0], len(counts)), int)
            rows, columns = incidence.row, incidence.col
            indicators[rows, colour[columns]] = (layout.first_indicator + offsets)[columns]
            # An element independent of a colour is counted only at that colour's first value.
            is_first = ((indicators > 0) | np.equal(state, 0)).all(axis=1)
            is_active = is_first & (incidence @ (offsets >= layout.counts) == 0)
            yield layout.lowest + np.minimum(offsets, layout.counts - 1), indicators, is_active

    def _add_state(
        self, term: Summand, rows: np.ndarray, weights: np.ndarray, columns: np.ndarray
    ) -> None:
        if term.log_arg:
            form = self._get_log_form(term.log_arg, rows).tocoo()
            weights, columns = weights[form.row] * form.data, np.c_[columns[form.row], form.col]
        if term.product:
            factors, powers = self._get_monomial(term.product, rows)
            weights, columns = weights * factors, np.c_[columns, powers]
        if term.residual:
            form = _select_rows(self._affine(term.residual), rows, self._layout.affine_columns)
            if form is None:
                raise _NotConjugate("its mean, from {parents}, is not linear in normal latents")
            columns = np.c_[columns, self._next_residual + np.arange(len(rows))]
            self._residuals.append(form)
            self._next_residual += len(rows)
        self._terms.append((weights, columns))

    def _get_log_form(self, node: Node, rows: np.ndarray) -> Form:
        form = _select_rows(self._logarithm(node), rows, self._layout.log_columns)
        if form is None:
            raise _NotConjugate(_EXPECTED_PRODUCT)
        return form

    def _get_monomial(self, node: Node, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each element of `node` as a coefficient and the columns of its moments."""
        layout, form = self._layout, self._get_log_form(node, rows)
        atoms = form[:, 1:].tocoo()
        if (atoms.col >= layout.x.size).any() or (atoms.data != layout.powers[atoms.col]).any():
            raise _NotConjugate(_EXPECTED_PRODUCT)
        slots = np.arange(atoms.nnz) - np.searchsorted(atoms.row, atoms.row)
        columns = np.zeros((len(rows), slots.max(initial=-1) + 1), int)
        columns[atoms.row, slots] = layout.power[atoms.col]
        return np.exp(form[:, [0]].toarray().ravel()), columns


_EXPECTED_PRODUCT = (
    "a precision or rate must be a product of gamma latents, and a probability a beta or "
    "Dirichlet latent; it depends on {parents}"
)


def _select_rows(form: Form | None, rows: np.ndarray, allowed: np.ndarray) -> Form | None:
    """Return `rows` of `form`, or None if they use a column that is not `allowed`."""
    if form is None:
        return None
    form = form[rows]
    form.eliminate_zeros()
    return form if allowed[form.indices].all() else None
