"""Models whose heavy SLP lies beyond a stretch of negligible values of a count.

Each function returns a model and its exact log Z.
"""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from upix import dist, model, sample

# The evidence of longer periods is negligible in every model here.
PERIODS = np.arange(1, 200)


def simulate_season(period, size, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=period)[np.arange(size) % period] + 0.5 * rng.normal(size=size)


def compute_season_evidence(y, period):
    """Return log p(y) for standard normal levels that repeat after `period`, with noise 0.5."""
    phases = np.arange(len(y)) % period
    precisions, shifts = 1 + 4 * np.bincount(phases), 4 * np.bincount(phases, y)
    gains = shifts**2 / precisions - np.log(precisions)
    return stats.norm.logpdf(y, 0, 0.5).sum() + gains.sum() / 2


def compute_regression_evidence(design, y):
    """Return log p(y) for standard normal coefficients and noise."""
    precision, shift = np.eye(design.shape[1]) + design.T @ design, design.T @ y
    gain = shift @ np.linalg.solve(precision, shift) - np.linalg.slogdet(precision)[1]
    return stats.norm.logpdf(y).sum() + gain / 2


def create_prime_season():
    """No divisor of 31 hints at it, and its Poisson prior probability is exp(-45)."""
    y = simulate_season(31, 248, 1)

    @model
    def season():
        period = int(sample("extra", dist.Poisson(3.0))) + 1
        levels = sample("levels", dist.Normal(0.0, 1.0).expand([period]))
        sample("y", dist.Normal(jnp.resize(levels, len(y)), 0.5), observed=y)

    log_joint = [stats.poisson.logpmf(p - 1, 3.0) + compute_season_evidence(y, p) for p in PERIODS]
    return season(), special.logsumexp(log_joint)


def create_weekly_counts():
    """Poisson counts whose rates repeat after 52 weeks."""
    rng, weeks = np.random.default_rng(2), np.arange(312)
    y = rng.poisson(rng.gamma(2.0, 5.0, 52)[weeks % 52])

    @model
    def counts():
        period = int(sample("extra", dist.Geometric(0.3))) + 1
        rates = sample("rates", dist.Gamma(2.0, 0.2).expand([period]))
        sample("y", dist.Poisson(rates[weeks % period]), observed=y)

    def compute_evidence(period):
        shapes, rates = 2 + np.bincount(weeks % period, y), 0.2 + np.bincount(weeks % period)
        terms = special.gammaln(shapes) - shapes * np.log(rates) + 2 * np.log(0.2)
        return terms.sum() - special.gammaln(y + 1).sum()

    log_joint = [stats.geom.logpmf(p, 0.3) + compute_evidence(p) for p in PERIODS]
    return counts(), special.logsumexp(log_joint)


def create_student_season():
    """Hourly data with heavy tails, where each level's integral is a quadrature."""
    rng, hours = np.random.default_rng(3), np.arange(168)
    y = rng.normal(size=24)[hours % 24] + 0.3 * rng.standard_t(4, len(hours))

    @model
    def season():
        period = int(sample("extra", dist.Geometric(0.5))) + 1
        levels = sample("levels", dist.Normal(0.0, 1.0).expand([period]))
        sample("y", dist.StudentT(4.0, levels[hours % period], 0.3), observed=y)

    grid, spacing = np.linspace(-6, 6, 1201, retstep=True)
    terms, log_prior = stats.t.logpdf(y[:, None], 4, grid, 0.3), stats.norm.logpdf(grid)

    def compute_evidence(period):
        rows = [terms[phase::period].sum(axis=0) + log_prior for phase in range(period)]
        return (special.logsumexp(rows, axis=1) + np.log(spacing)).sum()

    log_joint = [stats.geom.logpmf(p, 0.5) + compute_evidence(p) for p in PERIODS]
    return season(), special.logsumexp(log_joint)


def create_loop_season():
    """The period is the trip count of a loop that ends at random."""
    y = simulate_season(23, 184, 4)

    @model
    def season():
        levels = [sample("level_0", dist.Normal(0.0, 1.0))]
        while sample(f"continues_{len(levels)}", dist.Bernoulli(0.4)):
            levels.append(sample(f"level_{len(levels)}", dist.Normal(0.0, 1.0)))
        means = jnp.stack(levels)[np.arange(len(y)) % len(levels)]
        sample("y", dist.Normal(means, 0.5), observed=y)

    log_joint = [stats.geom.logpmf(p, 0.6) + compute_season_evidence(y, p) for p in PERIODS]
    return season(), special.logsumexp(log_joint)


def create_distant_lag():
    """A lag of 52, under a uniform prior so wide that no lag is common."""
    max_lag, series = 800, np.random.default_rng(5).normal(size=1000)
    for index in range(52, len(series)):
        series[index] += 0.6 * series[index - 52]

    @model
    def autoregression():
        lag = int(sample("lag", dist.DiscreteUniform(1, max_lag)))
        means = sample("slope", dist.Normal(0.0, 1.0)) * series[max_lag - lag : -lag]
        sample("y", dist.Normal(means, 1.0), observed=series[max_lag:])

    designs = (series[max_lag - lag : -lag, None] for lag in range(1, max_lag + 1))
    log_evidences = [compute_regression_evidence(x, series[max_lag:]) for x in designs]
    return autoregression(), special.logsumexp(log_evidences) - np.log(max_lag)


def create_high_order():
    """Of nested regressions, none fits until the 20th predictor is included."""
    rng = np.random.default_rng(6)
    design = rng.normal(size=(150, 64))
    y = 1.2 * design[:, 19] + rng.normal(size=150)

    @model
    def regression():
        order = int(sample("order", dist.Binomial(64, 0.03)))
        terms = [sample(f"slope_{i}", dist.Normal(0.0, 1.0)) * design[:, i] for i in range(order)]
        sample("y", dist.Normal(sum(terms), 1.0), observed=y)

    log_joint = [
        stats.binom.logpmf(order, 64, 0.03) + compute_regression_evidence(design[:, :order], y)
        for order in range(65)
    ]
    return regression(), special.logsumexp(log_joint)


GAP_MODELS = [
    create_prime_season,
    create_weekly_counts,
    create_student_season,
    create_loop_season,
    create_distant_lag,
    create_high_order,
]
