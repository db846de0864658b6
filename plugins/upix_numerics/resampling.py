"""The effective sample size (ESS) of weights, and resampling (Douc, Cappé and Moulines 2005)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from upix.api import Array, Backend

#: For each scheme, `draw_points(backend, row_count, count)`: the points for `invert_cdf`.
RESAMPLING_SCHEMES: dict[str, Callable[[Backend, int, int], Array]] = {
    "systematic": lambda backend, rows, count: (
        (backend.uniform(rows, 1) + np.arange(count)) / count
    ),
    "stratified": lambda backend, rows, count: (
        (backend.uniform(rows, count) + np.arange(count)) / count
    ),
    "multinomial": lambda backend, rows, count: backend.uniform(rows, count),
}


def compute_ess(weights: Array) -> Array:
    """Return (Σ w)² / Σ w² (Kong, Liu and Wong 1994)."""
    return weights.sum() ** 2 / (weights @ weights)


def solve_ess_increment(
    log_likelihood: Array, target_ess: Array, max_increment: Array, backend: Backend
) -> Array:
    """Return the rise δ in β at which the weights exp(δ × `log_likelihood`) have a given ESS.

    `target_ess` is a fraction of the particles with finite `log_likelihood`. The root is found to
    2% by bisection on log δ, and is at most `max_increment` (Jasra et al. 2011).
    """
    xp = backend.xp
    is_finite = log_likelihood > -np.inf
    centered = xp.where(is_finite, log_likelihood - log_likelihood.max(initial=-np.inf), 0.0)

    def is_small_enough(increment: Array) -> Array:
        return compute_ess(is_finite * xp.exp(increment * centered)) >= target_ess * is_finite.sum()

    def bisect(bracket: tuple[Array, Array], _: Backend) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_below = is_small_enough(xp.exp(middle))
        return xp.where(is_below, middle, bracket[0]), xp.where(is_below, bracket[1], middle)

    def find_root(backend: Backend) -> Array:
        bracket = xp.log(0.1 / -centered.min(initial=0.0)), xp.log(max_increment)
        return xp.exp(backend.while_loop(lambda ends: ends[1] - ends[0] > 0.02, bisect, bracket)[0])

    return backend.cond(is_small_enough(max_increment), lambda _: max_increment, find_root)
