"""The solvers of the large problems against NumPy draws from the prior, on a few observations."""

import numpy as np
import pytest
from scipy import special, stats

from checks import SIGMAS
from problems.large import samples, segments, structures

DRAW_COUNT = 100_000
SERIES = np.array([0.3, -0.6, -0.2, 0.4])


def draw_segment_levels(rng, counts, levels):
    """Return the level at each index of `SERIES`, given `counts` uniform change points."""
    points = rng.uniform(0, len(SERIES) - 1, (DRAW_COUNT, counts.max()))
    points[np.arange(counts.max()) >= counts[:, None]] = np.inf
    indexes = (points[:, :, None] < np.arange(len(SERIES))).sum(1)
    return np.take_along_axis(levels, indexes, axis=1)


def draw_volatility_regimes(rng):
    counts = rng.poisson(20, DRAW_COUNT)
    precisions = rng.gamma(2, 1 / 2, (DRAW_COUNT, counts.max() + 1))
    terms = stats.norm.logpdf(SERIES, 0, draw_segment_levels(rng, counts, precisions) ** -0.5)
    return counts, terms, segments.solve_volatility_regimes(SERIES)


def draw_methylation_domains(rng):
    methylated, coverage = np.array([0, 3, 4, 1]), np.array([2, 3, 5, 2])
    counts = rng.poisson(12, DRAW_COUNT)
    levels = draw_segment_levels(rng, counts, rng.random((DRAW_COUNT, counts.max() + 1)))
    terms = stats.binom.logpmf(methylated, coverage, levels)
    return counts, terms, segments.solve_methylation_domains(methylated, coverage)


def draw_river_flow_partition(rng):
    starts = rng.random((DRAW_COUNT, len(SERIES))) < rng.beta(2, 10, (DRAW_COUNT, 1))
    starts[:, 0] = False
    levels = np.take_along_axis(rng.normal(size=starts.shape), starts.cumsum(1), axis=1)
    terms = stats.norm.logpdf(SERIES, levels, rng.lognormal(-0.7, 0.5, (DRAW_COUNT, 1)))
    return starts.sum(1), terms, segments.solve_river_flow_partition(SERIES)


def draw_spike_context_tree(rng):
    spikes = np.array([0, 1, 1, 0, 1, 0, 1, 0, 0, 1, 0, 1])
    # Nodes are in heap order: the children of node i are 2 i + 1 and 2 i + 2.
    splits, probabilities = rng.random((DRAW_COUNT, 3)) < 0.5, rng.random((DRAW_COUNT, 7))
    splits[:, 1:] &= splits[:, :1]
    child = 1 + spikes[1:-1]
    leaves = np.where(splits[:, child], 2 * child + 1 + spikes[:-2], child * splits[:, :1])
    terms = stats.bernoulli.logpmf(spikes[2:], np.take_along_axis(probabilities, leaves, axis=1))
    counts = structures.count_contexts(spikes, 2)
    return splits.sum(1), terms, structures.solve_context_tree(counts, 2)


def draw_gene_network(rng):
    expression = rng.normal(size=(4, 3)).cumsum(1)
    edges = np.triu(rng.random((DRAW_COUNT, 3, 3)) < 0.25, 1)
    means = expression @ (edges * rng.normal(0, 0.5, edges.shape))
    terms = stats.norm.logpdf(expression, means, rng.lognormal(0, 0.5, (DRAW_COUNT, 1, 3)))
    return edges.sum((1, 2)), terms, structures.solve_gene_network(expression)


def draw_adverse_events(rng):
    doses, events = rng.normal(size=(8, 2)), rng.integers(2, size=(8, 2))
    active = rng.random((DRAW_COUNT, 2, 2)) < rng.beta(1, 4, (DRAW_COUNT, 1, 1))
    logits = rng.normal(0, 2, (DRAW_COUNT, 1, 2)) + doses @ (active * rng.normal(size=active.shape))
    terms = stats.bernoulli.logpmf(events, special.expit(logits))
    return active.sum((1, 2)), terms, structures.solve_adverse_events(doses, events)


def draw_gravity_surface(rng):
    points = rng.random((len(SERIES), 2))
    basis, prior_sds = samples.build_cosine_basis(points, 3)
    east, north = rng.integers(3, size=(2, DRAW_COUNT, 1, 1))
    is_used = (np.arange(3)[:, None] <= east) & (np.arange(3) <= north)
    means = np.einsum("nij,dij->dn", basis, is_used * rng.normal(0, prior_sds, is_used.shape))
    terms = stats.norm.logpdf(SERIES, means, rng.lognormal(-0.7, 0.5, (DRAW_COUNT, 1)))
    return east.ravel(), terms, samples.solve_gravity_surface(points, SERIES, 3)


def draw_quantal_release(rng):
    amplitudes, shape = np.array([1.0, 9.0, 15.0]), (DRAW_COUNT, 1)
    site_counts = rng.integers(1, 5, shape)
    quanta = rng.binomial(site_counts, rng.beta(2, 2, shape), (DRAW_COUNT, 3))
    terms = stats.norm.logpdf(amplitudes, quanta * rng.lognormal(np.log(10), 0.5, shape), 3)
    log_joint = samples.solve_quantal_release(amplitudes, (0, 40), (0, 4), 4)
    return site_counts.ravel() - 1, terms, log_joint


def draw_policy_frailty(rng):
    claims, years, shape = np.array([0, 5, 1, 1]), np.array([3, 4, 2, 2]), (DRAW_COUNT, 4)
    is_lognormal = rng.integers(2, size=(DRAW_COUNT, 1))
    rate, spread = rng.lognormal([-1, -0.7], [1, 0.5], (DRAW_COUNT, 2)).T[:, :, None]
    frailty = np.where(
        is_lognormal,
        rng.lognormal(-(spread**2) / 2, spread, shape),
        rng.gamma(spread**-2, spread**2, shape),
    )
    terms = stats.poisson.logpmf(claims, rate * years * frailty)
    return is_lognormal.ravel(), terms, samples.solve_policy_frailty(claims, years)


@pytest.mark.parametrize(
    "draw",
    [
        draw_volatility_regimes,
        draw_methylation_domains,
        draw_river_flow_partition,
        draw_spike_context_tree,
        draw_gene_network,
        draw_adverse_events,
        draw_gravity_surface,
        draw_quantal_release,
        draw_policy_frailty,
    ],
)
def test_the_solver_matches_importance_sampling_from_the_prior(draw):
    values, terms, log_joint = draw(np.random.default_rng(0))
    weights = np.exp(terms.reshape(DRAW_COUNT, -1).sum(1) - special.logsumexp(log_joint))
    cdf = np.cumsum(special.softmax(log_joint))
    for value in {*np.searchsorted(cdf, [0.1, 0.5, 0.9]), len(cdf) - 1}:
        summands = weights * (values <= value)
        assert abs(summands.mean() - cdf[value]) < SIGMAS * stats.sem(summands)
        assert stats.sem(summands) < 0.05
