"""A normal likelihood under a uniform prior, whose conditional is a truncated normal."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Above this, erfc is near underflow, and five terms of its asymptotic series give 11 digits.
_ASYMPTOTIC_ERFC = 20.0


def compute_truncated_integral(mean: Any, precision: Any, low: Any, high: Any) -> Any:
    """Return log ∫ exp(−precision (x − mean)² / 2) dx from `low` to `high`, for precision ≥ 0."""
    is_flat = precision == 0
    rate = jnp.sqrt(jnp.where(is_flat, 1.0, precision) / 2)
    # Reflect the interval to lie mostly above the mean, where erfc does not cancel.
    distance, radius = rate * jnp.abs((low + high) / 2 - mean), rate * (high - low) / 2
    near, far = _compute_log_erfc(distance - radius), _compute_log_erfc(distance + radius)
    log_integral = near + jnp.log(-jnp.expm1(far - near) * np.sqrt(np.pi) / (2 * rate))
    return jnp.where(is_flat, jnp.log(high - low), log_integral)


def draw_truncated(rng: np.random.Generator, mean: Any, precision: Any, low: Any, high: Any) -> Any:
    from scipy.stats import truncnorm

    uniform, rate = rng.random(mean.shape), np.sqrt(precision)
    normal = mean + truncnorm.ppf(uniform, (low - mean) * rate, (high - mean) * rate) / rate
    return np.clip(np.where(precision == 0, low + uniform * (high - low), normal), low, high)


def _compute_log_erfc(x: Any) -> Any:
    large = jnp.maximum(x, _ASYMPTOTIC_ERFC)
    t = 0.5 / large**2
    series = (1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t)))) / (large * np.sqrt(np.pi))
    is_small = x < _ASYMPTOTIC_ERFC
    return jnp.log(jnp.where(is_small, jax.lax.erfc(x), series)) - jnp.where(is_small, 0, large**2)
