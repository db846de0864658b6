"""Eryn's reversible jumps, with a vectorised likelihood and given step sizes.

Eryn takes a prior for one leaf, draws births from it, and makes all numbers of leaves equally
likely. So the rest of each model's prior is derived here and added to its likelihood.
"""

import numpy as np
from eryn.ensemble import EnsembleSampler
from eryn.moves import GaussianMove
from eryn.prior import ProbDistContainer, uniform_dist
from eryn.state import State
from scipy import special, stats

from peers.stopping import summarize_counts

WALKER_COUNT, STEPS_BETWEEN_CHECKS = 64, 250


def sample_coal(events, span, tolerance, seed):
    """One branch has the first log rate, and the other a time and a log rate for each change."""

    def compute_log_likelihood(leaves, groups):
        (first, changes), walker = leaves, np.concatenate(groups)
        starts = np.append(np.zeros(len(first)), changes[:, 0])
        order = np.lexsort((starts, walker))
        walker, starts = walker[order], starts[order]
        log_rates = np.append(first, changes[:, 1])[order]
        ends = np.where(np.diff(walker, append=-1) == 0, np.roll(starts, -1), span)
        counts = np.searchsorted(events, ends) - np.searchsorted(events, starts)
        lengths, k = ends - starts, np.bincount(walker) - 1
        terms = counts * log_rates - lengths * np.exp(log_rates) + np.log(lengths / span)
        # A Poisson k, and times that are the even ones of 2k + 1 in order, but here unordered.
        rest = k * np.log(3) + special.gammaln(2 * k + 2) - 2 * special.gammaln(k + 1)
        return np.bincount(walker, terms) + rest

    np.random.seed(seed)  # noqa: NPY002
    log_rate = stats.gumbel_l(-np.log(0.55))
    priors = {
        "first": ProbDistContainer({0: log_rate}),
        "changes": ProbDistContainer({0: uniform_dist(0, span), 1: log_rate}),
    }
    scales = {"first": [0.1], "changes": [2.0, 0.15]}
    counts = {"first": (1, 1, 1), "changes": (0, 2, 15)}
    return run_ensemble(compute_log_likelihood, priors, scales, counts, "changes", tolerance)


def sample_galaxy(y, max_count, tolerance, seed):
    """A leaf is a log weight, a mean and a log precision. The shared rate is integrated out."""
    midrange, width = (y.max() + y.min()) / 2, np.ptp(y)
    shape, rate, log_precision = 0.2, 10 / width**2, (0.0, 1.0)

    def compute_log_likelihood(leaves, walker):
        (log_weights, means, logs), k = leaves.T, np.bincount(walker)
        precisions, weights = np.exp(logs), np.exp(log_weights)
        squares = (y - means[:, None]) ** 2 * precisions[:, None]
        densities = np.exp((log_weights + logs / 2)[:, None] - squares / 2)
        mixture = (
            np.add.reduceat(densities, np.cumsum(k) - k) / np.bincount(walker, weights)[:, None]
        )
        total, power = rate + np.bincount(walker, precisions), shape + 2 * k
        log_ratios = 2 * logs - stats.norm.logpdf(logs, *log_precision)
        prior = special.gammaln(power) - power * np.log(total) + np.bincount(walker, log_ratios)
        return np.log(mixture + 1e-300).sum(axis=1) + prior

    np.random.seed(seed)  # noqa: NPY002
    leaf = {0: stats.gumbel_l(), 1: stats.norm(midrange, width), 2: stats.norm(*log_precision)}
    priors, scales = {"components": ProbDistContainer(leaf)}, {"components": [0.15, 0.15, 0.15]}
    # Most prior draws of a mean are far from the data.
    start = {"components": ProbDistContainer(leaf | {1: uniform_dist(y.min(), y.max())})}
    counts = {"components": (1, 6, max_count)}
    return run_ensemble(
        compute_log_likelihood, priors, scales, counts, "components", tolerance, start
    )


def sample_many_changes(y, level_sd, max_count, points, tolerance, seed):
    """One branch has the first level, and the other a time and a level for each change."""
    sums = np.append(0, np.cumsum(y))

    def compute_log_likelihood(leaves, groups):
        (first, changes), walker = leaves, np.concatenate(groups)
        starts = np.append(np.zeros(len(first)), changes[:, 0])
        order = np.lexsort((starts, walker))
        walker, starts = walker[order], np.ceil(starts[order]).astype(int)
        levels = np.append(first, changes[:, 1])[order]
        ends = np.where(np.diff(walker, append=-1) == 0, np.roll(starts, -1), len(y))
        totals = sums[ends] - sums[starts]
        return np.bincount(walker, levels * totals - (ends - starts) * levels**2 / 2)

    np.random.seed(seed)  # noqa: NPY002
    level = stats.norm(0, level_sd)
    priors = {
        "first": ProbDistContainer({0: level}),
        "changes": ProbDistContainer({0: uniform_dist(0, len(y) - 1), 1: level}),
    }
    scales = {"first": [0.06], "changes": [0.3, 0.06]}
    counts = {"first": (1, 1, 1), "changes": (1, max_count // 2, max_count)}
    return run_ensemble(
        compute_log_likelihood, priors, scales, counts, "changes", tolerance, points=points
    )


def sample_voronoi_field(locations, y, level_sd, max_count, points, tolerance, seed):
    """A leaf is a nucleus and its level."""

    def compute_log_likelihood(leaves, walker):
        nuclei, levels, ends = leaves[:, :2], leaves[:, 2], np.cumsum(np.bincount(walker))
        distances = (nuclei**2).sum(axis=1) - 2 * locations @ nuclei.T
        spans = zip([0, *ends[:-1]], ends, strict=True)
        cells = np.array([start + distances[:, start:end].argmin(axis=1) for start, end in spans])
        return -((y - levels[cells]) ** 2).sum(axis=1) / 2

    np.random.seed(seed)  # noqa: NPY002
    leaf = {0: uniform_dist(0, 1), 1: uniform_dist(0, 1), 2: stats.norm(0, level_sd)}
    priors, scales = {"cells": ProbDistContainer(leaf)}, {"cells": [0.008, 0.008, 0.08]}
    counts = {"cells": (1, max_count // 4, max_count)}
    return run_ensemble(
        compute_log_likelihood, priors, scales, counts, "cells", tolerance, points=points
    )


def run_ensemble(
    compute_log_likelihood, priors, scales, counts, branch, tolerance, start=None, points=None
):
    """Yield the pmf of the leaf count in `branch`, or with `points` its cdf at those.

    `counts` has each branch's minimum, initial and maximum leaf count.
    """
    minimum, initial, maximum = ({name: counts[name][i] for name in priors} for i in range(3))
    sampler = EnsembleSampler(
        WALKER_COUNT,
        {name: prior.ndim for name, prior in priors.items()},
        compute_log_likelihood,
        priors,
        branch_names=list(priors),
        nleaves_min=minimum,
        nleaves_max=maximum,
        moves=GaussianMove({name: np.diag(scales[name]) ** 2 for name in priors}, factor=3.0),
        rj_moves=True,
        vectorize=True,
        provide_groups=True,
    )
    state = State(
        {
            name: prior.rvs((1, WALKER_COUNT, maximum[name]))
            for name, prior in (start or priors).items()
        },
        inds={
            name: np.tile(np.arange(maximum[name]) < initial[name], (1, WALKER_COUNT, 1))
            for name in priors
        },
    )
    history = []
    for step in sampler.sample(state, iterations=None, store=False):
        history.append(step.branches[branch].nleaves[0])
        if len(history) % STEPS_BETWEEN_CHECKS:
            continue
        update = summarize_counts(np.transpose(history), maximum[branch], tolerance, points)
        yield update | {"step_count": len(history)}
        if update["is_converged"]:
            return
