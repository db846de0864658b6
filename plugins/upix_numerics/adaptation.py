"""Step-size adaptation."""

from __future__ import annotations

from upix.api import Array, get_namespace


def adapt_log_step(
    log_step: Array, acceptance_error: Array, learning_rate: Array, max_log_step: float
) -> Array:
    """Return the next log step size of the Robbins-Monro recursion (Andrieu and Thoms 2008).

    `acceptance_error` is the acceptance rate less its target, at which the recursion rests.
    """
    updated = log_step + learning_rate * acceptance_error
    return get_namespace(updated).minimum(updated, max_log_step)
