"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari et al. 2024)."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np


class LeaveOneOut(NamedTuple):
    #: log p(y_i | the other observations), with one row per row of `counts`.
    log_densities: np.ndarray
    #: The Pareto shape of each observation's weights. Above 0.7 its estimate is unreliable.
    pareto_k: np.ndarray


def leave_one_out(log_likelihood: np.ndarray, counts: np.ndarray | None = None) -> LeaveOneOut:
    """Return PSIS-LOO from `log_likelihood` (draws × observations) at equally weighted draws.

    Each row of `counts` gives a multiplicity per draw, as in a bootstrap. The default is one each.
    """
    # Imported late: it takes a second, and every run loads this plugin.
    from arviz_stats.base import array_stats

    log_p = np.ascontiguousarray(log_likelihood.T)
    counts = np.ones((1, log_p.shape[1])) if counts is None else counts
    with warnings.catch_warnings(action="ignore"):
        log_weights, pareto_k = array_stats.psislw(log_p)
    # ArviZ fits no shape to a tail with many ties, which is bounded unless a few draws dominate.
    is_dominated = ~(log_weights.max(axis=1) <= -np.log(log_p.shape[1]) / 2)
    pareto_k = np.where(np.isnan(pareto_k), np.where(is_dominated, np.inf, 0.0), pareto_k)
    log_terms = log_weights + log_p
    log_max = log_terms.max(axis=1)
    means = (counts @ np.exp(log_terms.T - log_max)) / (counts @ np.exp(log_weights.T))
    return LeaveOneOut(log_max + np.log(means), pareto_k)
