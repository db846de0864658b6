"""The rungs of a ladder: the values of β from 0 to 1, and then further rungs at 1."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

# Δβ × sd(w) between rungs, at which about a half and a quarter of all swaps are accepted. The first
# gives the most round trips for the work (Syed et al. 2022).
_BRIDGE_LENGTH, _SPARSE_LENGTH = 1.1, 1.6
_MAX_PAIR_COUNT = 64


def compute_offset(reference_log_weights: np.ndarray) -> float:
    """Return the β at which tempering starts to matter. Rungs are interpolated in log(β + it)."""
    finite = reference_log_weights[np.isfinite(reference_log_weights)]
    spread = np.subtract(*np.quantile(finite, [0.9, 0.4])) if finite.size else 1.0
    return float(1 / max(spread, 1.0))


def measure_lengths(rejection_rates: np.ndarray) -> np.ndarray:
    """Return Δβ × sd(w) for each pair of rungs, as it would be for a normal w."""
    return 2 * special.erfinv(np.clip(rejection_rates, 1e-3, 0.99))


def count_pairs(length: float, needs_bridges: bool) -> int:
    """Return the number of rungs below 1. Fewer do where log Z does not set the run time."""
    step = _BRIDGE_LENGTH if needs_bridges else _SPARSE_LENGTH
    return int(np.clip(math.ceil(length / step), 1, _MAX_PAIR_COUNT))


def space_rungs(
    betas: np.ndarray, lengths: np.ndarray, offset: float, pair_count: int, cold_count: int
) -> np.ndarray:
    """Return `pair_count` rungs below 1 at equal distances, and `cold_count` rungs at 1."""
    hot_count = int((betas < 1).sum())
    distances = np.cumsum([0.0, *lengths[:hot_count]])
    targets = np.arange(1, pair_count) / pair_count * distances[-1]
    logs = np.interp(targets, distances, np.log(betas[: hot_count + 1] + offset))
    return np.concatenate([[0.0], np.exp(logs) - offset, np.ones(cold_count)])
