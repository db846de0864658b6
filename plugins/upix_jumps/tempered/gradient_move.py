"""A Hamiltonian trajectory in the active continuous columns (Neal 2011)."""

from __future__ import annotations

from typing import Any

import numpy as np

from upix.api import Array, Backend
from upix_jumps.tempered.moves import Context, Proposal

#: A trajectory lasts about this long, in units of the scales of the reference.
_DURATION = 1.5
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 2, 32
_DEGREES_OF_FREEDOM = 4


def count_leapfrog_steps(step_size: Any, xp: Any) -> Any:
    return xp.clip(_DURATION / step_size, _MIN_STEP_COUNT, _MAX_STEP_COUNT).astype(int)


def follow_gradient(context: Context, backend: Backend) -> Proposal:
    """Integrate by leapfrog steps on the values, where the target is p^β q^(1 − β).

    A histogram has no useful gradient, so the force takes a Student-t distribution for q. Any
    force that depends on the values alone leaves the move exact.
    """
    xp, reference, fields = backend.xp, context.tables.reference, context.layout.column_fields
    is_moved = context.is_active & ~context.layout.is_discrete
    start, log_reference = reference.decode(context.quantiles, fields)
    start = xp.where(context.layout.is_discrete, xp.floor(start), start)
    center, scale = reference.median[fields], reference.spread[fields] / 1.5
    betas = context.betas[:, None]
    step_size = context.step_size[:, None] * (0.5 + backend.uniform(len(start), 1))
    step_count = count_leapfrog_steps(context.step_size[-1], xp)

    def leapfrog(index: Any, carry: tuple[Array, ...], _: Backend) -> tuple[Array, ...]:
        values, momentum = carry[:2]
        gradient, is_active = context.differentiate(values)
        standardized = (values - center) / scale
        force = -(_DEGREES_OF_FREEDOM + 1) * standardized / (_DEGREES_OF_FREEDOM + standardized**2)
        force += betas * (xp.where(xp.isfinite(gradient), gradient, 0.0) * scale - force)
        is_end = (index == 0) | (index == step_count)
        momentum = momentum + xp.where(is_moved, step_size * force / (1 + is_end), 0.0)
        return values + (index < step_count) * step_size * scale * momentum, momentum, is_active

    first_momentum = backend.normal(*start.shape) * is_moved
    carry = start, first_momentum, context.is_active
    end, momentum, is_active = backend.fori_loop(step_count + 1, leapfrog, carry)
    quantiles = xp.where(is_moved, reference.encode(end, fields), context.quantiles)
    decoded, log_proposed = reference.decode(quantiles, fields)
    log_ratios = log_proposed - log_reference + (first_momentum**2 - momentum**2) / 2
    # The reverse trajectory must move the same columns, and the far tails have no quantiles.
    is_exact = ~is_moved | (xp.abs(decoded - end) < 1e-6 * scale)
    is_valid = (is_exact & (is_active == context.is_active)).all(axis=1)
    log_ratio = xp.where(is_valid, log_ratios.sum(axis=1), -np.inf)
    return Proposal.without_pick(quantiles, log_ratio, backend)
