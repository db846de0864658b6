"""Sums, normalization and resampling of weights, in NumPy or JAX."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def get_namespace(array: Any) -> Any:
    """Return `jax.numpy` for a JAX array or tracer, else `numpy`."""
    return jnp if isinstance(array, jax.Array) else np


def log_sum(log_terms: Any, axis: int | None = None) -> Any:
    """Return log Σ exp(`log_terms`) along `axis`, in NumPy or JAX. An empty sum gives −∞."""
    xp = get_namespace(log_terms)
    maximum = xp.max(log_terms, axis=axis, keepdims=True, initial=-np.inf)
    maximum = xp.where(xp.isfinite(maximum), maximum, 0.0)
    with np.errstate(divide="ignore"):
        return xp.log(xp.exp(log_terms - maximum).sum(axis=axis)) + xp.squeeze(maximum, axis)


def compute_log_mean(log_terms: np.ndarray) -> float:
    """Return log (Σ exp(`log_terms`) / n), where n is the number of terms."""
    return float(log_sum(log_terms)) - math.log(np.size(log_terms))


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Return exp(`log_weights`) / Σ exp(`log_weights`), or zeros if that sum is zero."""
    total = log_sum(log_weights)
    return np.exp(log_weights - total) if total > -np.inf else np.zeros(log_weights.shape)


def invert_cdf(weights: Any, points: Any) -> Any:
    """Return, for each row of `weights`, the quantiles at that row of `points` in [0, 1).

    They are indexes into the flattened `weights`, and never select a weight of zero.
    """
    xp, (row_count, size) = get_namespace(weights), weights.shape
    totals, offsets = xp.cumsum(weights, axis=1), xp.arange(row_count)[:, None]
    cdf = totals / xp.maximum(totals[:, -1:], 1e-300) + offsets
    last_positive = (offsets + 1) * size - 1 - xp.argmax(weights[:, ::-1] > 0, axis=1)[:, None]
    return xp.minimum(xp.searchsorted(cdf.ravel(), points + offsets, side="right"), last_positive)


def resample_systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` sorted indexes by systematic resampling (Kitagawa 1996).

    They are the quantiles of `weights` at (u + i) / `count` for one uniform u, so index j occurs
    `count` × its normalized weight times, rounded up or down.
    """
    return invert_cdf(weights[None], (rng.random() + np.arange(count)[None]) / count)[0]
