"""Series with dozens of change points. The answers come from dynamic programming."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import nodes, problem
from upix import deterministic, dist, model, plate, sample


def compute_segment_sums(values):
    """Return the matrix of `values[i:j].sum()`, with zero where j <= i."""
    cumulative = np.r_[0, np.cumsum(values)]
    return np.triu(cumulative - cumulative[:, None])


def sum_segmentations(log_evidence, max_count):
    """Sum the products of segment evidences over all sets of 0 to `max_count` cuts, in logs.

    `log_evidence[i, j]` is that of the segment [i, j).
    """
    forward = np.full((max_count + 1, len(log_evidence)), -np.inf)
    forward[0, 1:] = log_evidence[0, 1:]
    for end in range(2, len(log_evidence)):
        terms = forward[:-1, 1:end] + log_evidence[1:end, end]
        forward[1:, end] = special.logsumexp(terms, axis=1)
    return forward[:, -1]


def solve_uniform_change_points(log_evidence, max_count):
    """Return log p(data | k) for k change points uniform between the first and the last index."""
    by_cut_count = sum_segmentations(log_evidence, max_count)
    gap_count, cut_counts = len(log_evidence) - 2, np.arange(max_count + 1)
    # The log probability that k points occupy exactly a given set of m gaps, for each m.
    occupancy, by_count = np.where(cut_counts == 0, 0.0, -np.inf), []
    for _ in cut_counts:
        by_count.append(special.logsumexp(occupancy + by_cut_count))
        grown = np.logaddexp(occupancy[1:], occupancy[:-1]) + np.log(cut_counts[1:] / gap_count)
        occupancy = np.r_[-np.inf, grown]
    return np.array(by_count)


def simulate_segments(rng, length, change_count):
    """Return the segment index of each of `length` observations."""
    return np.searchsorted(np.sort(rng.uniform(0, length, change_count)), np.arange(length))


def solve_volatility_regimes(returns):
    shape = 2 + compute_segment_sums(np.ones(len(returns))) / 2
    rate = 2 + compute_segment_sums(returns**2) / 2
    log_evidence = special.gammaln(shape) - shape * np.log(rate) + 2 * np.log(2)
    log_prior = stats.poisson.logpmf(np.arange(81), 20) - len(returns) * np.log(2 * np.pi) / 2
    return log_prior + solve_uniform_change_points(log_evidence, 80)


def create_volatility_regimes(scale=1):
    """Four years of daily returns, whose variance changes about 25 times."""
    rng, day_count = np.random.default_rng(101), 1000 * scale
    returns = rng.normal(0, rng.gamma(2, 1 / 2, 26)[simulate_segments(rng, day_count, 25)] ** -0.5)

    @model
    def volatility():
        count = sample("changes", dist.Poisson(20.0))
        with plate("change", count):
            times = sample("times", dist.Uniform(0, day_count - 1))
        with plate("regime", count + 1):
            variances = sample("variances", dist.InverseGamma(2.0, 2.0))
        regime = jnp.searchsorted(jnp.sort(times), jnp.arange(day_count))
        sample("returns", dist.Normal(0, jnp.sqrt(variances[regime])), observed=returns)

    return problem(volatility(), "changes", solve_volatility_regimes(returns))


def solve_methylation_domains(methylated, coverage):
    log_evidence = special.betaln(
        1 + compute_segment_sums(methylated), 1 + compute_segment_sums(coverage - methylated)
    )
    log_prior = stats.poisson.logpmf(np.arange(61), 12)
    constant = np.log(special.comb(coverage, methylated)).sum()
    return log_prior + constant + solve_uniform_change_points(log_evidence, 60)


def create_methylation_domains(scale=1):
    """Binomial read counts along a chromosome. A loop names each boundary and each level."""
    rng, site_count = np.random.default_rng(102), 400 * scale
    coverage = 1 + rng.poisson(5, site_count)
    methylated = rng.binomial(coverage, rng.random(16)[simulate_segments(rng, site_count, 15)])

    @model
    def methylation():
        count = sample("boundaries", dist.Poisson(12.0))
        domain = jnp.zeros(site_count, int)
        levels = [sample("level_0", dist.Beta(1.0, 1.0))]
        for i in range(1, count + 1):
            boundary = sample(f"boundary_{i}", dist.Uniform(0, site_count - 1))
            domain += jnp.arange(site_count) > boundary
            levels.append(sample(f"level_{i}", dist.Beta(1.0, 1.0)))
        sample("reads", dist.Binomial(coverage, jnp.stack(levels)[domain]), observed=methylated)

    return problem(methylation(), "boundaries", solve_methylation_domains(methylated, coverage))


def solve_river_flow_partition(flow):
    lengths, sums = compute_segment_sums(np.ones(len(flow))), compute_segment_sums(flow)
    counts, by_noise = np.arange(len(flow)), []
    half_width = min(3, 10 / np.sqrt(len(flow)))
    log_sds, log_weights = nodes(np.log(0.5) - half_width, np.log(0.5) + half_width, 48)
    for sd, log_weight in zip(np.exp(log_sds), log_weights, strict=True):
        log_evidence = (sums**2 / (lengths + sd**2) / sd**2 - np.log1p(lengths / sd**2)) / 2
        constant = stats.norm.logpdf(flow, 0, sd).sum() + stats.norm.logpdf(np.log(sd), -0.7, 0.5)
        by_noise.append(sum_segmentations(log_evidence, counts[-1]) + constant + log_weight)
    log_prior = special.betaln(2 + counts, 10 + counts[::-1]) - special.betaln(2, 10)
    return log_prior + special.logsumexp(by_noise, axis=0)


def create_river_flow_partition(scale=1):
    """A product partition model (Barry and Hartigan 1993): each year may start a new block."""
    rng, year_count = np.random.default_rng(103), 100 * scale
    flow = rng.normal(rng.normal(size=13)[simulate_segments(rng, year_count, 12)], 0.5)

    @model
    def partition():
        rate = sample("rate", dist.Beta(2.0, 10.0))
        starts = sample("starts", dist.Bernoulli(rate).expand([year_count - 1]))
        levels = sample("levels", dist.Normal(0, 1).expand([year_count]))
        block = jnp.concatenate([jnp.zeros(1, int), jnp.cumsum(starts)])
        noise = sample("noise", dist.LogNormal(-0.7, 0.5))
        sample("flow", dist.Normal(levels[block], noise), observed=flow)
        deterministic("changes", starts.sum())

    return problem(partition(), "changes", solve_river_flow_partition(flow))
