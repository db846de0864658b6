"""Log densities and draws of truncated and censored distributions, accurate far in the tails.

NumPyro computes these from the cdf, which underflows 38 standard deviations out, and whose
complement is lost below 1e-16.
"""

from __future__ import annotations

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.util import validate_sample

from upix.graph.special import log1mexp
from upix.staging.supports import compute_bounds
from upix.staging.tails import (
    compute_log_mass,
    compute_log_tails,
    find_interior_point,
    select_smaller_tail,
)

# This many scales from its location, the tail of each of these families is exponential to 1e-8.
_MAX_STANDARD_DISTANCE = 1e4
_LIGHT_TAILED = (dist.Normal, dist.Laplace, dist.Logistic, dist.SoftLaplace)


def center_truncated(self: Any) -> tuple[Any, dist.Distribution, Any, Any]:
    """Return an origin, and the base distribution and bounds of X − origin.

    A location very far outside the bounds is moved closer with the tail's decay rate kept, as
    the log density and the log normalizer would otherwise cancel to rounding error.
    """
    low, high = compute_bounds(self)
    if not isinstance(self.base_dist, _LIGHT_TAILED):
        return 0.0, self.base_dist, low, high
    base = copy.copy(self.base_dist)
    vars(base)["_validate_args"] = False
    origin = jnp.clip(base.loc, low, high)
    distance = (base.loc - origin) / base.scale
    excess = jnp.maximum(jnp.abs(distance) / _MAX_STANDARD_DISTANCE, 1.0)
    if isinstance(base, dist.Normal):
        base.scale = base.scale / excess
    base.loc = distance / excess * base.scale
    return origin, base, low - origin, high - origin


@validate_sample
def compute_truncated_density(self: Any, value: Any) -> Any:
    origin, base, low, high = center_truncated(self)
    if not hasattr(self, "high"):
        log_mass = compute_log_tails(base, low)[1]
    elif not hasattr(self, "low"):
        log_mass = compute_log_tails(base, high)[0]
    else:
        log_mass = compute_log_mass(base, low, high)
    return base.log_prob(value - origin) - log_mass


def sample_truncated(self: Any, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
    """Invert the log of the smaller tail, by bisection over all float64 numbers in the bounds."""
    origin, base, low, high = center_truncated(self)
    shape = sample_shape + self.batch_shape
    uniform = jax.random.uniform(key, shape, minval=jnp.finfo(float).tiny)
    is_upper, including, excluding = select_smaller_tail(base, low, high)
    target = jnp.logaddexp(including + jnp.log(uniform), excluding + jnp.log1p(-uniform))

    def bisect(_: Any, bracket: tuple[Any, Any]) -> tuple[Any, Any]:
        first, last = bracket
        middle = (first >> 1) + (last >> 1) + (first & last & 1)
        log_cdf, log_survival = compute_log_tails(base, _convert_from_ordinal(middle))
        is_too_low = jnp.where(is_upper, log_survival > target, log_cdf < target)
        return jnp.where(is_too_low, middle, first), jnp.where(is_too_low, last, middle)

    ends = tuple(_convert_to_ordinal(jnp.broadcast_to(end, shape)) for end in (low, high))
    draws = origin + _convert_from_ordinal(jax.lax.fori_loop(0, 64, bisect, ends)[1])
    return jnp.clip(draws, *compute_bounds(self))


def _convert_to_ordinal(x: Any) -> Any:
    """Return integers that are consecutive for consecutive float64 numbers."""
    magnitude = jax.lax.bitcast_convert_type(jnp.abs(x), np.int64)
    return jnp.where(x < 0, -magnitude, magnitude)


def _convert_from_ordinal(ordinal: Any) -> Any:
    return jnp.sign(ordinal) * jax.lax.bitcast_convert_type(jnp.abs(ordinal), np.float64)


def compute_censored_density(self: Any, value: Any) -> Any:
    """Return the log cdf if left-censored, the log survival if right-censored, else the density."""
    log_tail = compute_log_tails(self.base_dist, value)[
        isinstance(self, dist.RightCensoredDistribution)
    ]
    return jnp.where(self.censored, log_tail, _compute_exact_density(self, ~self.censored, value))


def compute_interval_censored_density(self: Any, value: Any) -> Any:
    """Return the log probability of each (lower, upper] in `value`, open on a censored side.

    As in NumPyro, both flags mean outside the interval, and equal bounds an exact value. NumPyro's
    relative tolerance of 1e-5 would also make the interval from 1e6 to 1e6 + 2 an exact value.
    """
    lower, upper = 1.0 * value[..., 0], 1.0 * value[..., 1]
    is_left, is_right = self.left_censored, self.right_censored
    is_exact = jnp.isclose(lower, upper, rtol=1e-12) & ~is_left & ~is_right
    log_mass = compute_log_mass(
        self.base_dist,
        jnp.where((is_left & ~is_right) | is_exact, -jnp.inf, lower),
        jnp.where(is_right & ~is_left, jnp.inf, upper),
    )
    log_mass = jnp.where(is_left & is_right, log1mexp(log_mass), log_mass)
    return jnp.where(is_exact, _compute_exact_density(self, is_exact, value[..., 0]), log_mass)


def _compute_exact_density(self: Any, is_exact: Any, value: Any) -> Any:
    interior = find_interior_point(*compute_bounds(self.base_dist)).astype(value.dtype)
    return self.base_dist.log_prob(jnp.where(is_exact, value, interior))
