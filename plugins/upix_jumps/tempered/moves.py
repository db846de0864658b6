"""Proposals on the table of quantiles that need no knowledge of the model's structure.

The reference is uniform there, so each `log_ratio` is only that of the reverse and the forward
proposal. A move that changes a decision is a jump: columns that become active hold draws from the
reference, which makes it a birth or the regrowth of a subtree.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from upix.api import Array, Backend
from upix_jumps.tempered.layout import Layout
from upix_jumps.tempered.reference import Reference


class Tables(NamedTuple):
    """What the moves have learned from earlier draws."""

    reference: Reference
    #: [variant, column]: the relative rate at which a walk or a flip picks each column.
    rates: Array
    #: [column, choice]: the columns that may flip together with each.
    partners: Array
    #: [draw, column]: earlier quantiles, zero in discrete columns and in components.
    archive: Array
    #: The log probability of each variant of a move.
    log_probs: Array


class Context(NamedTuple):
    """The arguments of a move."""

    quantiles: Array
    is_active: Array
    #: The row of `Tables.rates`, and the option of the variant that was drawn.
    variant: Array
    option: Array
    #: The step size of each chain.
    step_size: Array
    layout: Layout
    tables: Tables
    #: For the gradient move: the rung of each chain, and `Density.differentiate`.
    betas: Array = None
    differentiate: Any = None


class Proposal(NamedTuple):
    """New quantiles. The probability of picking `column` in reverse needs the new active set."""

    quantiles: Array
    log_ratio: Array
    #: The column that was picked among the active ones, or -1.
    column: Array
    reverse_rates: Array

    @staticmethod
    def without_pick(quantiles: Array, log_ratio: Array, backend: Backend) -> Proposal:
        xp = backend.xp
        return Proposal(quantiles, log_ratio, xp.full(len(quantiles), -1), xp.ones_like(quantiles))


def get_elements(array: Array, indexes: Array, backend: Backend) -> Array:
    """Return `array[..., index]` with an index of its own for each leading position."""
    return take_in_rows(array, indexes[..., None], backend)[..., 0]


def take_in_rows(array: Array, indexes: Array, backend: Backend) -> Array:
    """`take_along_axis` on the last axis. An index out of bounds gives an arbitrary element."""
    starts = np.arange(0, array.size, array.shape[-1]).reshape(*array.shape[:-1], 1)
    return backend.xp.take(array.ravel(), starts + indexes, mode="clip")


def pick_index(rates: Array, backend: Backend) -> tuple[Array, Array]:
    """Return an index in each row of `rates` with that relative probability, and its log."""
    xp = backend.xp
    totals = xp.cumsum(rates, axis=1)
    thresholds = backend.uniform(len(rates), 1) * totals[:, -1:]
    indexes = (totals[:, :-1] < thresholds).sum(axis=1)
    return indexes, xp.log(get_elements(rates, indexes, backend) / totals[:, -1])


def draw_step(context: Context, backend: Backend) -> Array:
    """Return step sizes that spread over a factor of 30, as the widths of conditionals do."""
    return context.step_size * 30 ** (backend.uniform(len(context.step_size)) - 0.5)


def walk_column(context: Context, backend: Backend) -> Proposal:
    """A random-walk step in one active column. The unit interval is taken as a circle."""
    xp, quantiles = backend.xp, context.quantiles
    rates = xp.broadcast_to(context.tables.rates[context.variant], quantiles.shape)
    column, log_prob = pick_index(rates * context.is_active, backend)
    step = draw_step(context, backend) * (backend.uniform(len(quantiles)) - 0.5)
    value = (get_elements(quantiles, column, backend) + step) % 1
    return Proposal(_set_column(quantiles, column, value, backend), -log_prob, column, rates)


def walk_columns(context: Context, backend: Backend) -> Proposal:
    """A random-walk step in one component, or with `option` in all continuous columns."""
    xp, quantiles, layout = backend.xp, context.quantiles, context.layout
    rates = xp.broadcast_to(context.tables.rates[context.variant], quantiles.shape)
    column, log_prob = pick_index(rates * context.is_active, backend)
    is_same_slot = layout.column_slots == xp.asarray(layout.column_slots)[column][:, None]
    steps = draw_step(context, backend)[:, None] * (backend.uniform(*quantiles.shape) - 0.5)
    moved = quantiles + steps * ((rates > 0) & (is_same_slot | (context.option > 0)))
    return Proposal(moved - xp.floor(moved), -log_prob, column, rates)


def walk_along_archive(context: Context, backend: Backend) -> Proposal:
    """A step along the difference of two earlier draws (ter Braak and Vrugt 2008)."""
    xp, archive, row_count = backend.xp, context.tables.archive, len(context.quantiles)
    first, second = archive[(backend.uniform(2, row_count) * len(archive)).astype(int)]
    moved = context.quantiles + draw_step(context, backend)[:, None] * (first - second)
    return Proposal.without_pick(moved - xp.floor(moved), xp.zeros(row_count), backend)


def flip_columns(context: Context, backend: Backend) -> Proposal:
    """Give one discrete column another value, and with `option` a correlated column too.

    A column is picked more often the less probable its value is under the reference, which is
    informed by earlier draws (Griffin, Łatuszyński and Steel 2021).
    """
    xp, quantiles, tables = backend.xp, context.quantiles, context.tables

    def compute_rates(quantiles: Array) -> Array:
        mass = tables.reference.get_cells(quantiles, context.layout.column_fields)[1]
        return tables.rates[context.variant] * xp.sqrt((1 - mass) / xp.maximum(mass, 1 - mass))

    column, log_prob = pick_index(compute_rates(quantiles) * context.is_active, backend)
    choice = (backend.uniform(len(quantiles)) * tables.partners.shape[1]).astype(int)
    partner = tables.partners[column, choice]
    quantiles, log_ratio = flip_column(context, quantiles, column, backend)
    swapped, second = flip_column(context, quantiles, partner, backend)
    is_swap = (context.option > 0) & (partner != column)
    quantiles = xp.where(is_swap[:, None], swapped, quantiles)
    log_ratio += xp.where(is_swap, second, 0.0) - log_prob
    return Proposal(quantiles, log_ratio, column, compute_rates(quantiles))


def flip_column(
    context: Context, quantiles: Array, column: Array, backend: Backend
) -> tuple[Array, Array]:
    """Redraw `column` from the reference, outside its present cell. Return the log ratio too."""
    xp, reference = backend.xp, context.tables.reference
    field = xp.asarray(context.layout.column_fields)[column]
    start, mass = reference.get_cells(get_elements(quantiles, column, backend), field)
    value = (start + mass + backend.uniform(len(quantiles)) * (1 - mass)) % 1
    log_ratio = xp.log((1 - mass) / (1 - reference.get_cells(value, field)[1]))
    return _set_column(quantiles, column, value, backend), log_ratio


def _set_column(array: Array, column: Array, value: Array, backend: Backend) -> Array:
    is_selected = np.arange(array.shape[1]) == column[:, None]
    return backend.xp.where(is_selected, value[:, None], array)
