"""Coordinate ascent variational inference (CAVI) by message passing (Winn and Bishop 2005).

The expected log joint is linear in each latent's moments. Its gradient in them, the sum of the
messages from all factors, is the natural parameter of that latent's optimal distribution.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph, linalg

from upix_numerics import colour_graph
from upix_vmp.expansion import Polynomial
from upix_vmp.layout import Layout

#: Coupled normal latents share a joint normal up to this many, and are independent beyond.
_MAX_JOINT_NORMALS = 512
#: A multiplication in a sparse matrix product costs about as much as this many in a dense one.
_SPARSE_COST = 256
#: SQUAREM's bound on its step length grows or shrinks by this factor, as in its authors' code.
_STEP_FACTOR = 4.0


@dataclass
class MeanField:
    """Variational parameters. `natural` is indexed as `moments`; normals use the other fields."""

    moments: np.ndarray
    natural: np.ndarray
    mean: np.ndarray
    #: The jointly normal blocks by size: their elements of `x`, and their covariances.
    blocks: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    elbo: float = -np.inf
    sweeps: int = 0
    #: The bound on the step length of an extrapolation.
    max_step: float = _STEP_FACTOR


class _Messages:
    """The gradient of the polynomial in the moments `columns`, no two of which share a term."""

    def __init__(self, polynomial: Polynomial, columns: np.ndarray, moment_count: int) -> None:
        position = np.full(moment_count, -1)
        position[columns.ravel()] = np.arange(columns.size)
        terms, slots = np.nonzero(position[polynomial.columns] >= 0)
        self._shape, self._coefficients = columns.shape, polynomial.coefficients[terms]
        self._targets = position[polynomial.columns[terms, slots]]
        others = polynomial.columns[terms]
        others[np.arange(len(terms)), slots] = 0
        self._others = others.T[others.any(axis=0)]

    def __call__(self, moments: np.ndarray) -> np.ndarray:
        products = self._coefficients * moments[self._others].prod(axis=0)
        return np.bincount(self._targets, products, np.prod(self._shape)).reshape(self._shape)


class _Update:
    """The update of latents of one family that share no term, one per row of `columns`."""

    def __init__(self, polynomial: Polynomial, columns: np.ndarray, moment_count: int) -> None:
        self.columns, self._messages = columns, _Messages(polynomial, columns, moment_count)

    def __call__(self, fit: MeanField) -> float:
        """Update their natural parameters and moments in `fit`. Return their entropy."""
        natural = fit.natural[self.columns] = self._messages(fit.moments)
        fit.moments[self.columns], entropy = self.compute_moments(natural)
        return float(entropy.sum())

    def compute_moments(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


class _Categorical(_Update):
    def compute_moments(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probs = special.softmax(natural, axis=1)
        return probs, special.entr(probs)


class _Dirichlet(_Update):
    def compute_moments(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = (natural + 1).sum(axis=1)
        logs = special.digamma(natural + 1) - special.digamma(total)[:, None]
        parts = special.gammaln(natural + 1) - natural * logs
        return logs, parts.sum(axis=1) - special.gammaln(total)


class _Gamma(_Update):
    """The statistics are log x and x, or log x and 1/x for an inverse gamma."""

    def compute_moments(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        signed, rate = natural[:, 0] + 1, -natural[:, 1]
        shape = np.abs(signed)
        log = np.sign(signed) * (special.digamma(shape) - np.log(rate))
        entropy = special.gammaln(shape) - shape * np.log(rate) - natural[:, 0] * log + shape
        return np.stack([log, shape / rate], axis=1), entropy


class _Normals:
    """The update of all normal latents. One solve gives optimal means for any factorization."""

    def __init__(self, polynomial: Polynomial, layout: Layout, moment_count: int) -> None:
        self.columns = np.arange(layout.first_residual, moment_count)
        self._messages = _Messages(polynomial, self.columns, moment_count)
        self._elements = np.flatnonzero(layout.kinds == "Normal")
        self._offsets = polynomial.residuals[:, [0]].toarray().ravel()
        self._design = polynomial.residuals[:, 1 + self._elements]
        _, label = csgraph.connected_components(abs(self._design.T) @ abs(self._design))
        sizes = np.bincount(label)[label]
        order = np.argsort(label, kind="stable")
        sizes = np.where(sizes > _MAX_JOINT_NORMALS, 1, sizes)[order]
        self._blocks = [order[sizes == size].reshape(-1, size) for size in np.unique(sizes)]
        row_sizes, size = np.diff(self._design.indptr).astype(float), self._elements.size
        is_cheaper = len(row_sizes) * size**2 <= _SPARSE_COST * row_sizes @ row_sizes
        self._is_dense = is_cheaper and size <= _MAX_JOINT_NORMALS
        self._design = self._design.toarray() if self._is_dense else self._design

    def square_residuals(self, x: np.ndarray) -> np.ndarray:
        return (self._offsets + self._design @ x[self._elements]) ** 2

    def __call__(self, fit: MeanField) -> float:
        if not self._elements.size:
            return 0.0
        update = self._update_dense if self._is_dense else self._update_sparse
        variances = update(fit, -2 * self._messages(fit.moments))
        fit.moments[self.columns] = self.square_residuals(fit.mean) + variances
        log_determinant = sum(np.linalg.slogdet(blocks)[1].sum() for _, blocks in fit.blocks)
        return float(log_determinant + self._elements.size * np.log(2 * np.pi * np.e)) / 2

    def _update_dense(self, fit: MeanField, precisions: np.ndarray) -> np.ndarray:
        """Update `fit` given the residuals' `precisions`, and return their variances."""
        weighted = self._design.T * precisions
        precision = weighted @ self._design
        fit.mean[self._elements] = np.linalg.solve(precision, -(weighted @ self._offsets))
        covariance = np.linalg.inv(precision)
        fit.blocks = [(self._elements[None], covariance[None])]
        return np.einsum("ij,ij->i", self._design @ covariance, self._design)

    def _update_sparse(self, fit: MeanField, precisions: np.ndarray) -> np.ndarray:
        weighted = self._design.T @ sparse.diags_array(precisions)
        precision = (weighted @ self._design).tocsr()
        fit.mean[self._elements] = linalg.spsolve(precision, -(weighted @ self._offsets))
        fit.blocks, variances = [], np.zeros(len(precisions))
        for members in self._blocks:
            count, size = members.shape
            rows, columns = np.repeat(members, size), np.tile(members, size).ravel()
            blocks = np.linalg.inv(precision[rows, columns].reshape(count, size, size))
            covariance = sparse.csr_array((blocks.ravel(), (rows, columns)), precision.shape)
            variances += (self._design @ covariance * self._design).sum(axis=1)
            fit.blocks.append((self._elements[members], blocks))
        return variances


class CAVI:
    def __init__(self, polynomial: Polynomial, layout: Layout) -> None:
        self._polynomial, self._layout = polynomial, layout
        self._moment_count = layout.first_residual + polynomial.residuals.shape[0]
        self._normals = _Normals(polynomial, layout, self._moment_count)
        count = self._moment_count
        self._labels = [_Categorical(polynomial, x, count) for x in self._group_discrete()]
        self._weights = [_Dirichlet(polynomial, x, count) for x in self._group_simplices()]
        self._scales = [_Gamma(polynomial, x, count) for x in self._group_gammas()]
        self._factors = polynomial.columns.T.copy()
        #: The moments that a sweep reads before it updates them. All are nonnegative.
        self._inputs = np.concatenate(
            [layout.power[layout.powers != 0], *(x.columns.ravel() for x in self._labels)]
        )

    @property
    def sweep_cost(self) -> float:
        return 2e6 + 30.0 * self._polynomial.columns.size

    def initialize(self, x: np.ndarray, rng: np.random.Generator) -> MeanField:
        """Return a state with normal means `x`, unit scales, equal weights and random labels."""
        fit = MeanField(np.zeros(self._moment_count), np.zeros(self._moment_count), x.copy())
        fit.moments[[0, *self._layout.power]] = 1.0
        fit.moments[self._normals.columns] = self._normals.square_residuals(x)
        for update in self._labels:
            count, size = update.columns.shape
            fit.moments[update.columns] = rng.dirichlet(np.ones(size), count)
        return fit

    def update_labels(self, fit: MeanField) -> None:
        for update in self._labels:
            update(fit)

    def sweep(self, fit: MeanField) -> None:
        updates: list[Any] = [self._normals, *self._scales, *self._weights, *self._labels]
        entropy = sum(update(fit) for update in updates)
        products = fit.moments[self._factors].prod(axis=0)
        fit.elbo = float(self._polynomial.coefficients @ products + entropy)
        fit.sweeps += 1

    def extrapolate(self, fit: MeanField, iterates: Sequence[np.ndarray]) -> MeanField:
        """Take a SQUAREM step (Varadhan and Roland 2008) and a sweep, unless the ELBO would fall.

        `iterates` are the moments after three successive sweeps, the last of which gave `fit`.
        """
        first, second, third = (moments[self._inputs] for moments in iterates)
        change, curvature = second - first, third - 2 * second + first
        ratio = np.linalg.norm(change) / max(np.linalg.norm(curvature), np.finfo(float).tiny)
        step = float(np.clip(ratio, 1.0, fit.max_step))
        proposal = copy.deepcopy(fit)
        # The lower bound keeps positive moments positive.
        moments = np.maximum(first + 2 * step * change + step**2 * curvature, third / _STEP_FACTOR)
        proposal.moments[self._inputs] = moments
        for update in self._labels:
            proposal.moments[update.columns] /= proposal.moments[update.columns].sum(
                1, keepdims=True
            )
        self.sweep(proposal)
        if not proposal.elbo >= fit.elbo:
            return replace(fit, sweeps=proposal.sweeps, max_step=max(1.0, step / _STEP_FACTOR))
        return replace(proposal, max_step=max(fit.max_step, _STEP_FACTOR * step))

    def _colour_latents(self, owners: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Colour the latents so that no term has two of a colour. `owners[i]` has `columns[i]`."""
        owner = np.full(self._moment_count, -1)
        owner[columns] = owners
        owned = owner[self._polynomial.columns]
        terms, _ = entries = np.nonzero(owned >= 0)
        shape = (len(owned), owners.max(initial=-1) + 1)
        return colour_graph(sparse.coo_array((np.ones(len(terms)), (terms, owned[entries])), shape))

    def _group_discrete(self) -> list[np.ndarray]:
        first, counts = self._layout.first_indicator, self._layout.counts
        owners = np.repeat(np.arange(len(counts)), counts)
        columns = self._layout.first_residual + np.arange(-len(owners), 0)
        colour = self._colour_latents(owners, columns)
        return [
            first[(colour == c) & (counts == count), None] + np.arange(count)
            for c, count in np.unique(np.c_[colour, counts], axis=0)
        ]

    def _group_simplices(self) -> list[np.ndarray]:
        layout = self._layout
        by_size = defaultdict(list)
        by_size[2].append(np.c_[layout.log, layout.log_complement][layout.kinds == "Beta"])
        for name, elements in layout.elements.items():
            if layout.families[name] == "Dirichlet":
                size = elements.shape[-1]
                by_size[size].append(layout.log[elements].reshape(-1, size))
        return [rows for rows in map(np.concatenate, by_size.values()) if rows.size]

    def _group_gammas(self) -> list[np.ndarray]:
        columns = np.c_[self._layout.log, self._layout.power][self._layout.powers != 0]
        colour = self._colour_latents(np.arange(len(columns)), columns[:, 1])
        return [columns[colour == c] for c in np.unique(colour)]
