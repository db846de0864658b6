"""Metropolis-Hastings steps and swaps on ladders of tempered chains, on the host or compiled.

With the reference q and the joint density p, a trace has the log weight w = log p − log q, over its
active columns. The rung at β targets q exp(β w). So β = 0 is q, and β = 1 is the posterior, beside
inactive columns that follow q (Carlin and Chib 1995; Surjanovic et al. 2022).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from upix.api import Array, Backend
from upix_jumps.tempered import component_moves, moves
from upix_jumps.tempered.gradient_move import follow_gradient
from upix_jumps.tempered.layout import Key, Layout
from upix_jumps.tempered.moves import Context, Proposal, Tables, get_elements
from upix_jumps.tempered.reference import Reference

#: An even number, so that the even and the odd swaps alternate from sweep to sweep too.
STEPS_PER_SWEEP = 8
# A trajectory costs some tens of other steps.
_GRADIENT_FREQUENCY = 0.25
_BLOCK_MOVES = ("birth", "rebirth", "split", "transfer")

#: Maps rows of values, and which rows are needed, to their log joint densities and active columns.
#: A row that needs a column which the layout lacks has zero density until that is added.
type Evaluate = Callable[[Array, Array], tuple[Array, Array]]
#: Maps rows of values to the gradients of their log joint densities, and their active columns.
type Differentiate = Callable[[Array], tuple[Array, Array]]


class Density(NamedTuple):
    evaluate: Evaluate
    differentiate: Differentiate | None = None


class Chains(NamedTuple):
    """One row for each rung of each ladder, ladder after ladder."""

    quantiles: Array
    log_weight: Array
    is_active: Array
    #: Whether the row's trace has been at β = 0 since it was last at β = 1.
    is_returning: Array

    def take(self, rows: Array) -> Chains:
        return Chains(*(array[rows] for array in self))


class Statistics(NamedTuple):
    """Sums over steps. Those for pairs of adjacent rungs have the shape [ladder, pair]."""

    #: [row, variant].
    accepted_counts: Array
    try_counts: Array
    #: log Σ exp(Δβ w / 2) on the lower rung of each pair, and log Σ exp(−Δβ w / 2) on the upper.
    forward: Array
    backward: Array
    #: Each sweep adds its mean probability of a rejected swap.
    rejections: Array
    #: [ladder].
    round_trip_counts: Array


class Variant(NamedTuple):
    """A move with one setting of its option."""

    name: str
    move: Callable[[Context, Backend], Proposal]
    option: int
    #: The columns that it may pick.
    columns: np.ndarray
    #: Its relative frequency, before that is lowered for a low acceptance rate.
    frequency: float
    has_step_size: bool = False
    #: The acceptance rate that its step size is tuned for.
    target_rate: float = 0.3


@dataclass(frozen=True)
class Kernel:
    """The moves for one layout. `has_cells` tells which columns take one of a few integers."""

    layout: Layout
    has_cells: np.ndarray
    uses_gradient: bool = False

    @cached_property
    def variants(self) -> list[Variant]:
        layout, has_cells = self.layout, self.has_cells
        is_single = np.array([not x.count for x in layout.fields])[layout.column_fields]
        is_count = np.isin(np.arange(layout.width), [x.count_column for x in layout.blocks])
        singles, flippable = is_single & ~has_cells, has_cells & ~is_count
        variants = [
            Variant("walk", moves.walk_column, 0, singles, min(singles.sum() / 4, 2), True),
            Variant("archive", moves.walk_along_archive, 0, singles, (singles.sum() > 1) / 2, True),
            Variant("walk all", moves.walk_columns, 1, ~has_cells, 0.3, True),
            Variant(
                "gradient",
                follow_gradient,
                0,
                ~layout.is_discrete,
                self.uses_gradient * _GRADIENT_FREQUENCY,
                True,
                0.7,
            ),
            Variant("flip", moves.flip_columns, 0, flippable, min(flippable.sum(), 2)),
            Variant("swap", moves.flip_columns, 1, flippable, float(flippable.sum() > 1)),
        ]
        for block in layout.blocks:
            owned = [(layout.column_fields == x) & ~has_cells for x in block.fields]
            every, field_count = np.any(owned, axis=0), len(owned)
            variants += [
                Variant("walk", moves.walk_column, 0, x, 1 / field_count, True) for x in owned
            ]
            variants.append(
                Variant("walk component", moves.walk_columns, 0, every, field_count > 1, True)
            )
            insert, split, transfer = (
                functools.partial(move, block)
                for move in (
                    component_moves.insert_or_remove,
                    component_moves.split_or_merge,
                    component_moves.transfer_weight,
                )
            )
            keys = np.flatnonzero((block.offsets == block.offsets.min()) & ~block.is_simplex)
            rules = [
                component_moves.AT_RANDOM,
                component_moves.AT_END,
                *keys[: 4 * (field_count > 1)],
            ]
            variants += [Variant("birth", insert, 2 * rule, is_count, 2.0) for rule in rules]
            variants += [Variant("rebirth", insert, 2 * rule + 1, is_count, 1.5) for rule in rules]
            variants += [Variant("split", split, option, is_count, 0.5) for option in (0, 1)]
            variants += [
                Variant("transfer", transfer, index, is_count, 0.5, True)
                for index in np.flatnonzero(block.is_simplex).tolist()
            ]
        return [x for x in variants if x.frequency and x.columns.any()]

    @cached_property
    def variant_keys(self) -> list[Key]:
        """Identify the variants across layouts."""
        fields = [
            self.layout.fields[self.layout.column_fields[x.columns.argmax()]] for x in self.variants
        ]
        owners = [
            field.key if field.count or x.name in _BLOCK_MOVES else ()
            for x, field in zip(self.variants, fields, strict=True)
        ]
        return [
            (x.name, int(x.option), *owner) for x, owner in zip(self.variants, owners, strict=True)
        ]

    def run_sweeps(
        self,
        density: Density,
        tables: Tables,
        betas: Array,
        step_sizes: Array,
        chains: Chains,
        sweep_count: Any,
        backend: Backend,
    ) -> tuple[Chains, Statistics]:
        """Run `sweep_count` sweeps. `step_sizes` has the shape [rung, variant].

        A sweep redraws the inactive columns and takes some steps. Swaps between adjacent rungs
        follow each step, since they need no evaluation.
        """
        xp, row_count = backend.xp, len(chains.log_weight)
        ladder_count = row_count // len(betas)
        row_betas, step_sizes = xp.tile(betas, ladder_count), xp.tile(step_sizes.T, ladder_count)
        indexes = np.arange(len(self.variants))

        def step(index: Any, carry: tuple[Chains, Statistics], backend: Backend) -> Any:
            chains, totals = carry
            variant = backend.categorical(tables.log_probs)
            proposal = self._propose(
                density, tables, row_betas, step_sizes[variant], variant, chains, backend
            )
            if len(betas) > 1:
                proposal = _redraw_first_rung(proposal, len(betas), backend)
            chains, is_accepted = self._accept(
                density, tables, row_betas, proposal, chains, backend
            )
            is_variant = indexes == variant
            totals = totals._replace(
                accepted_counts=totals.accepted_counts + is_accepted[:, None] * is_variant,
                try_counts=totals.try_counts + is_variant,
            )
            if len(betas) == 1:
                return chains, totals
            return _swap_rungs(chains, totals, betas, index, backend)

        def sweep(_: Any, carry: tuple[Chains, Statistics], backend: Backend) -> Any:
            chains, totals = carry
            fresh = backend.uniform(*chains.quantiles.shape)
            chains = chains._replace(quantiles=xp.where(chains.is_active, chains.quantiles, fresh))
            return backend.fori_loop(STEPS_PER_SWEEP, step, (chains, totals))

        pairs = xp.zeros((ladder_count, len(betas) - 1))
        counts = (xp.zeros((row_count, len(indexes))),) * 2
        totals = Statistics(*counts, pairs - np.inf, pairs - np.inf, pairs, xp.zeros(ladder_count))
        return backend.fori_loop(sweep_count, sweep, (chains, totals))

    def _propose(
        self,
        density: Density,
        tables: Tables,
        betas: Array,
        step_size: Array,
        variant: Array,
        chains: Chains,
        backend: Backend,
    ) -> Proposal:
        xp = backend.xp
        functions, function_indexes, options = self._dispatch_table
        option = xp.asarray(options)[variant]
        context = Context(
            *chains[:3:2],
            variant,
            option,
            step_size,
            self.layout,
            tables,
            betas,
            density.differentiate,
        )
        branches = [functools.partial(function, context) for function in functions]
        return backend.switch(xp.asarray(function_indexes)[variant], branches)

    def _accept(
        self,
        density: Density,
        tables: Tables,
        betas: Array,
        proposal: Proposal,
        chains: Chains,
        backend: Backend,
    ) -> tuple[Chains, Array]:
        """Return the chains after the Metropolis-Hastings test, and which of them moved."""
        xp, is_possible = backend.xp, proposal.log_ratio > -np.inf
        quantiles = xp.where(is_possible[:, None], proposal.quantiles, chains.quantiles)
        log_weight, is_active = self.weigh(
            density.evaluate, tables.reference, quantiles, is_possible, xp
        )

        rates = proposal.reverse_rates * is_active
        reverse_prob = get_elements(rates, xp.maximum(proposal.column, 0), backend) / rates.sum(1)
        log_ratio = proposal.log_ratio + xp.log(xp.where(proposal.column < 0, 1.0, reverse_prob))
        log_ratio += _scale_difference(betas, log_weight, chains.log_weight, xp)
        is_accepted = xp.log(backend.uniform(len(betas))) < log_ratio
        moved = Chains(
            xp.where(is_accepted[:, None], quantiles, chains.quantiles),
            xp.where(is_accepted, log_weight, chains.log_weight),
            xp.where(is_accepted[:, None], is_active, chains.is_active),
            chains.is_returning,
        )
        return moved, is_accepted

    def weigh(
        self, evaluate: Evaluate, reference: Reference, quantiles: Array, is_needed: Array, xp: Any
    ) -> tuple[Array, Array]:
        """Return the log weights of the traces at `quantiles`, and their active columns."""
        values, log_reference = reference.decode(quantiles, self.layout.column_fields)
        log_joint, is_active = evaluate(self.round_values(values, xp), is_needed)
        return log_joint - xp.where(is_active, log_reference, 0.0).sum(axis=1), is_active

    def round_values(self, values: Array, xp: Any = np) -> Array:
        return xp.where(self.layout.is_discrete, xp.floor(values), values)

    @cached_property
    def _dispatch_table(self) -> tuple[list[Any], np.ndarray, np.ndarray]:
        """The distinct moves, so that each is compiled once; each variant's move and option."""
        functions = list(dict.fromkeys(x.move for x in self.variants))
        indexes = [functions.index(x.move) for x in self.variants]
        return functions, np.array(indexes), np.array([x.option for x in self.variants])


def _scale_difference(factor: Array, first: Array, second: Array, xp: Any) -> Array:
    """Return `factor` × (`first` − `second`), where 0 × ∞ and ∞ − ∞ are zero."""
    return xp.where((factor == 0) | (first == second), 0.0, factor * (first - second))


def _redraw_first_rung(proposal: Proposal, rung_count: int, backend: Backend) -> Proposal:
    """Propose independent draws from the reference at β = 0, where they are always accepted."""
    xp, (row_count, width) = backend.xp, proposal.quantiles.shape
    is_first = np.arange(row_count) % rung_count == 0
    fresh = backend.uniform(row_count // rung_count, 1, width)
    ladders = proposal.quantiles.reshape(-1, rung_count, width)
    return proposal._replace(
        quantiles=xp.concatenate([fresh, ladders[:, 1:]], axis=1).reshape(row_count, width),
        log_ratio=xp.where(is_first, 0.0, proposal.log_ratio),
        column=xp.where(is_first, -1, proposal.column),
    )


def _swap_rungs(
    chains: Chains, totals: Statistics, betas: Array, step_index: Array, backend: Backend
) -> tuple[Chains, Statistics]:
    """Try swaps in the even or the odd pairs of rungs, by turns (Syed et al. 2022)."""
    xp, rung_count = backend.xp, len(betas)
    log_weights, gaps = chains.log_weight.reshape(-1, rung_count), betas[1:] - betas[:-1]
    lower, upper = log_weights[:, :-1], log_weights[:, 1:]
    probs = xp.exp(xp.minimum(_scale_difference(gaps, lower, upper, xp), 0.0))
    is_tried = np.arange(rung_count - 1) % 2 == step_index % 2
    is_swapped = (is_tried & (backend.uniform(*probs.shape) < probs)).astype(int)
    shifts = xp.pad(is_swapped, ((0, 0), (0, 1))) - xp.pad(is_swapped, ((0, 0), (1, 0)))
    origins = np.arange(shifts.size) + shifts.ravel()
    chains = chains.take(origins)
    row_betas = xp.tile(betas, len(log_weights))
    has_returned = (chains.is_returning & (row_betas == 1)).reshape(log_weights.shape)
    totals = totals._replace(
        forward=xp.logaddexp(totals.forward, _scale_difference(gaps / 2, lower, 0.0, xp)),
        backward=xp.logaddexp(totals.backward, _scale_difference(gaps / 2, 0.0, upper, xp)),
        rejections=totals.rejections + (1 - probs) / STEPS_PER_SWEEP,
        round_trip_counts=totals.round_trip_counts + has_returned.sum(axis=1),
    )
    is_returning = (chains.is_returning | (row_betas == 0)) & (row_betas < 1)
    return chains._replace(is_returning=is_returning), totals
