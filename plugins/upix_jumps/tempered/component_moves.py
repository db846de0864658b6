"""Moves on the components that a count governs (Green 1995; Richardson and Green 1997).

All slots of a field have the same reference, so reordering them has no Jacobian. Each move is valid
whether or not the model treats its components as exchangeable.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from upix.api import Array, Backend
from upix_jumps.tempered.layout import Block
from upix_jumps.tempered.moves import (
    Context,
    Proposal,
    draw_step,
    get_elements,
    pick_index,
    take_in_rows,
)
from upix_jumps.tempered.reference import BIN_COUNT

#: Where a component is inserted: at one random index in all fields, or after the last. Any other
#: rule is the index of a field that the model sorts, whose rank is the index in the other fields.
AT_RANDOM, AT_END = -1, -2


class _Components(NamedTuple):
    """The quantiles [chain, field, slot] of one block, and how many slots of each are in use."""

    quantiles: Array
    lengths: Array

    @staticmethod
    def of(block: Block, context: Context, backend: Backend) -> _Components:
        field = context.layout.column_fields[block.count_column : block.count_column + 1]
        counts = context.tables.reference.decode(context.quantiles[:, [block.count_column]], field)
        lengths = backend.xp.floor(counts[0]).astype(int) + block.offsets
        quantiles = context.quantiles[:, block.columns]
        return _Components(quantiles.reshape(len(lengths), -1, block.capacity), lengths)

    def move_slot(self, source: Array, target: Array, backend: Backend) -> _Components:
        """Move the slot `source` of each field to `target`, and shift those between."""
        xp, slots = backend.xp, np.arange(self.quantiles.shape[2])
        source, target = source[..., None], target[..., None]
        origins = slots + ((source <= slots) & (slots < target))
        origins = origins - ((target < slots) & (slots <= source))
        origins = xp.where(slots == target, source, origins)
        return self._replace(quantiles=take_in_rows(self.quantiles, origins, backend))

    def get_slot(self, slot: Array, backend: Backend) -> Array:
        return get_elements(self.quantiles, slot, backend)

    def set_slot(self, slot: Array, values: Array, backend: Backend) -> _Components:
        is_selected = np.arange(self.quantiles.shape[2]) == slot[..., None]
        quantiles = backend.xp.where(is_selected, values[..., None], self.quantiles)
        return self._replace(quantiles=quantiles)


def insert_or_remove(block: Block, context: Context, backend: Backend) -> Proposal:
    """A birth from the reference or a death, or for an odd `option` a death and then a birth.

    The rest of `option`, divided by two, is the rule that places the component.
    """
    xp, parts = backend.xp, _Components.of(block, context, backend)
    is_both, rule = context.option % 2 == 1, context.option // 2
    is_first = backend.uniform(len(parts.lengths), 1) < 0.5
    is_death, is_birth = is_first | is_both, ~is_first | is_both
    lengths = parts.lengths - is_death
    uniform, slots = _draw_index(block, lengths, rule, backend)
    old_key = get_elements(parts.quantiles[:, xp.maximum(rule, 0)], uniform[:, 0], backend)
    slots = _apply_rank_rule(parts, slots, uniform, old_key, rule, backend)
    parts = parts.move_slot(xp.where(is_death, slots, lengths), lengths, backend)

    fresh = backend.uniform(*lengths.shape)
    parts = parts._replace(lengths=lengths).set_slot(lengths, fresh, backend)
    uniform, slots = _draw_index(block, lengths, rule, backend)
    slots = _apply_rank_rule(parts, slots, uniform, fresh[:, xp.maximum(rule, 0)], rule, backend)
    parts = parts.move_slot(lengths, xp.where(is_birth, slots, lengths), backend)
    is_valid = (lengths.min(axis=1) >= 0) & (lengths.max(axis=1) < block.capacity)
    change = is_birth[:, 0].astype(int) - is_death[:, 0]
    return _assemble(block, context, parts, change, xp.where(is_valid, 0.0, -np.inf), backend)


def _draw_index(block: Block, lengths: Array, rule: Array, backend: Backend) -> tuple[Array, Array]:
    """Return a uniform index into the shortest fields, and the slot in each field that it gives.

    A longer field, such as the levels between change points, gets the slot on a random side.
    """
    xp, (position, side) = backend.xp, backend.uniform(2, len(lengths), 1)
    index = (position * (xp.maximum(lengths.min(axis=1, keepdims=True), 0) + 1)).astype(int)
    slots = index + (side < 0.5) * (block.offsets > block.offsets.min())
    return index, xp.where(rule == AT_END, lengths, slots)


def _apply_rank_rule(
    parts: _Components, slots: Array, index: Array, key: Array, rule: Array, backend: Backend
) -> Array:
    """Where `rule` names a field, place the other fields by the rank of `key` in that one."""
    xp, field = backend.xp, backend.xp.maximum(rule, 0)
    is_used = np.arange(parts.quantiles.shape[2]) < parts.lengths[:, field][:, None]
    rank = (is_used & (parts.quantiles[:, field] < key[:, None])).sum(axis=1, keepdims=True)
    follows_rank = (rule >= 0) & (np.arange(slots.shape[1]) != rule)
    return xp.where(follows_rank, slots - index + rank, slots)


def split_or_merge(block: Block, context: Context, backend: Backend) -> Proposal:
    """Split a component into two with the same total weight and weighted mean, or merge two.

    Their difference has a logistic distribution. With `option` they are adjacent. Otherwise the
    new one goes to a random index, and a merge picks a partner that a split would likely give.
    """
    xp, reference = backend.xp, context.tables.reference
    parts, fields = _Components.of(block, context, backend), block.fields
    row_count, is_adjacent = len(parts.lengths), context.option > 0
    is_split = backend.uniform(row_count, 1) < 0.5
    # The lengths and the number of components in the state with fewer.
    lengths = parts.lengths - ~is_split
    size = lengths.min(axis=1, keepdims=True)
    spread = reference.spread[fields]
    scales = spread * 30 ** (backend.uniform(*lengths.shape) - 1)
    scales = xp.where(block.is_simplex, 1.0, scales)
    slots = np.arange(block.capacity)

    def compute_partner_rates(parts: _Components, index: Array) -> Array:
        values = reference.decode(parts.quantiles, fields[:, None])[0]
        own = get_elements(values, xp.broadcast_to(index, lengths.shape), backend)
        distances = (xp.abs(values - own[..., None]) / scales[..., None]).sum(axis=1)
        rates = xp.exp(-distances) + 1e-200
        return xp.where(is_adjacent, slots == index - 1, rates * (slots != index)) * (slots <= size)

    def widen(index: Array) -> Array:
        return index + np.zeros(len(fields), int)

    # In the state with more components, the pair is at `index` and `partner`.
    first, second = backend.uniform(2, row_count, 1)
    index = xp.where(is_adjacent, 1 + first * size, first * (size + 1)).astype(int)
    parent = xp.where(is_adjacent, index - 1, (second * size).astype(int))
    chosen, log_merge_prob = pick_index(compute_partner_rates(parts, index), backend)
    partner = xp.where(is_split, parent + (parent >= index), chosen[:, None])
    parent = partner - (partner > index)

    whole, log_whole = reference.decode(parts.get_slot(widen(parent), backend), fields)
    pair = xp.stack(
        [parts.get_slot(widen(partner), backend), parts.get_slot(widen(index), backend)]
    )
    (low, high), log_pair = reference.decode(pair, fields)
    noise = backend.uniform(*lengths.shape)
    difference = xp.where(is_split, scales * xp.log(noise / (1 - noise)), high - low)
    # The weight of the second of the pair, as a fraction, is set by the first simplex.
    logit = difference[:, [block.is_simplex.argmax()]] * block.is_simplex.any()
    offset = xp.where(
        block.is_simplex, xp.logaddexp(0, difference), difference / (1 + xp.exp(-logit))
    )
    values = xp.stack([low + offset, whole - offset, whole - offset + difference])
    proposed = reference.encode(values, fields)
    decoded, log_proposed = reference.decode(proposed, fields)
    # A discrete field has no values beyond its cells.
    log_proposed = xp.where(xp.abs(decoded - values) < 1e-6 * spread, log_proposed, np.nan)

    merged = parts.set_slot(widen(partner), proposed[0], backend)
    merged = merged.set_slot(widen(index), noise, backend).move_slot(widen(index), lengths, backend)
    split = parts.set_slot(widen(parent), proposed[1], backend)
    split = split.set_slot(lengths, proposed[2], backend).move_slot(lengths, widen(index), backend)
    rates = compute_partner_rates(split, index)
    log_partner_prob = xp.log(get_elements(rates, partner[:, 0], backend) / rates.sum(axis=1))

    standardized = xp.abs(difference / scales)
    log_jacobian = xp.log(scales) + standardized + 2 * xp.log1p(xp.exp(-standardized))
    log_jacobian += xp.where(
        is_split, log_proposed[1] + log_proposed[2] - log_whole, log_pair.sum(0) - log_proposed[0]
    )
    is_split, size = is_split[:, 0], size[:, 0]
    log_ratio = log_jacobian.sum(axis=1) + xp.where(is_split, log_partner_prob, log_merge_prob)
    log_ratio += xp.where(is_adjacent, 0.0, xp.log(1.0 * size))
    is_valid = (size >= 1) & (lengths.max(axis=1) < block.capacity)
    log_ratio = xp.where(is_valid, xp.where(is_split, log_ratio, -log_ratio), -np.inf)
    quantiles = xp.where(is_split[:, None, None], split.quantiles, merged.quantiles)
    parts = parts._replace(quantiles=quantiles)
    return _assemble(block, context, parts, 2 * is_split - 1, log_ratio, backend)


def transfer_weight(block: Block, context: Context, backend: Backend) -> Proposal:
    """Move weight between two adjacent entries of the simplex in the field `option`."""
    xp, reference = backend.xp, context.tables.reference
    parts, fields = _Components.of(block, context, backend), block.fields
    row_count, size = len(parts.lengths), parts.lengths[:, context.option]
    first = (backend.uniform(row_count) * (size - 1)).astype(int)[:, None] + 0 * parts.lengths
    pair = xp.stack([parts.get_slot(first, backend), parts.get_slot(first + 1, backend)])
    (low, high), log_old = reference.decode(pair, fields)
    step = draw_step(context, backend) * (backend.uniform(row_count) - 0.5)
    difference = high - low + step[:, None]
    low = xp.logaddexp(low, high) - xp.logaddexp(0, difference)
    proposed = reference.encode(xp.stack([low, low + difference]), fields)
    log_ratio = (reference.decode(proposed, fields)[1] - log_old).sum(axis=0)[:, context.option]
    pair = xp.where(np.arange(len(fields)) == context.option, proposed, pair)
    parts = parts.set_slot(first, pair[0], backend).set_slot(first + 1, pair[1], backend)
    log_ratio = xp.where((size >= 2) & (size <= block.capacity), log_ratio, -np.inf)
    return _assemble(block, context, parts, xp.zeros(row_count, int), log_ratio, backend)


def _assemble(
    block: Block,
    context: Context,
    parts: _Components,
    change: Array,
    log_ratio: Array,
    backend: Backend,
) -> Proposal:
    """Return the proposal with these components, and the count changed by -1, 0 or 1."""
    xp, quantiles, reference = backend.xp, context.quantiles, context.tables.reference
    column, field = block.count_column, context.layout.column_fields[block.count_column, None]
    start, mass = reference.get_cells(quantiles[:, column], field)
    inside = start + xp.where(change < 0, -0.5 / BIN_COUNT, change * mass + 0.5 / BIN_COUNT)
    new_start, new_mass = reference.get_cells(inside % 1, field)
    count = new_start + new_mass * backend.uniform(len(quantiles))
    log_ratio += xp.where((inside > 0) & (inside < 1), xp.log(new_mass / mass), -np.inf)
    pieces = [
        quantiles[:, :column],
        count[:, None],
        quantiles[:, column + 1 : block.start],
        parts.quantiles.reshape(len(quantiles), -1),
        quantiles[:, block.columns.stop :],
    ]
    return Proposal.without_pick(xp.concatenate(pieces, axis=1), log_ratio, backend)
