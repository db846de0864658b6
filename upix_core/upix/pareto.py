"""The Pareto-k diagnostic of importance weights (Vehtari et al. 2024)."""

from __future__ import annotations

import math

import numpy as np

from upix.weights import normalised


def estimate_pareto_k(log_weights: np.ndarray) -> float:
    """Return the shape k of a generalized Pareto fit to the largest min(n / 5, 3 √n) weights.

    The weights have 1 / k finite moments. Above 0.7 their mean is unreliable.
    """
    size = int(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    if size < 5:
        return math.inf
    largest = np.sort(np.partition(log_weights, -size - 1)[-size - 1 :])
    weights = np.exp(largest - largest[-1])
    return fit_generalized_pareto(weights[1:] - weights[0])[0]


def fit_generalized_pareto(excesses: np.ndarray) -> tuple[float, float]:
    """Return the shape and scale of sorted `excesses` of at most one; zeros if they are constant.

    The survival function is (1 + shape × x / scale)^(−1 / shape).
    This is the fit of Zhang and Stephens (2009), with the shape shrunk towards 0.5.
    """
    size = len(excesses)
    quartile = excesses[int(size / 4 + 0.5) - 1]
    if excesses[-1] < 1e-9 or quartile <= 0:
        return 0.0, 0.0
    count = 30 + int(math.sqrt(size))
    rates = 1 / excesses[-1] + (1 - np.sqrt(count / (np.arange(count) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(rates, excesses)).mean(axis=1)
    rate = rates @ normalised(size * (np.log(-rates / shapes) - shapes - 1))
    shape = np.log1p(-rate * excesses).mean()
    return float((size * shape + 5) / (size + 10)), float(-shape / rate)
