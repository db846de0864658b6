"""Nominal costs, and how many evaluations of a density the pilots and checks may take."""

from __future__ import annotations

from upix.api import SLP

# Nominal nanoseconds. At this cost, the 2¹⁴ evaluations of all checks equal an annealed pilot.
_MAX_CHEAP_COST = 6e3
#: The nominal cost of drawing, transforming and storing one coordinate.
COST_PER_COORDINATE = 20
#: Newton steps on a marginal density. They are limited in length, so a far start takes dozens.
MAX_NEWTON_STEPS = 40


def get_evaluation_cost(slp: SLP) -> float:
    """Return the nominal cost of one row of a large batch."""
    return slp.densities.joint.cost(4096, False) / 4096


def is_costly(slp: SLP) -> bool:
    """Return whether evaluations, not overheads, set the time that annealing would take."""
    return get_evaluation_cost(slp) > _MAX_CHEAP_COST


def is_very_costly(slp: SLP) -> bool:
    """Return whether `scale_count` shrinks the checks. An annealed pilot then takes seconds."""
    return scale_count(slp, 2**14, 1) < 2**14


def scale_count(slp: SLP, count: int, minimum: int) -> int:
    """Return `count`, or fewer in proportion where that many rows would be very costly.

    Checks keep their full size while they take under a second or so.
    """
    return max(minimum, min(count, int(count * 8 * _MAX_CHEAP_COST / get_evaluation_cost(slp))))
