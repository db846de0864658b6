"""The calls that wrote the checkpoints in format_1/, under UPIX 0.1.0.

Each model reads `shift` from its closure, so that only its density shows a change of it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from upix import dist, model, plate, sample

GRID = np.linspace(-8.0, 8.0, 16001)


def make_summands(shift=0.0, noise=0.1):
    @model
    def summands(y):
        count = int(sample("count", dist.DiscreteUniform(1, 2)))
        terms = sample("terms", dist.Normal(jnp.zeros(count), 1.5))
        sample("y", dist.Cauchy(terms.sum() + shift, noise), observed=y)

    return summands


def make_noisy_summands(shift=0.0):
    return make_summands(shift, 8.0)


def make_sums(shift=0.0):
    @model
    def summands(y):
        count = sample("count", dist.DiscreteUniform(1, 3))
        terms = sample("terms", dist.Normal(jnp.zeros(count), 1.5))
        sample("y", dist.Normal(terms.sum() + shift, 0.05), observed=y)

    return summands


def make_location(shift=0.0):
    @model
    def location(y):
        sample("y", dist.Cauchy(sample("x", dist.Normal(0.0, 2.0)) + shift, 0.1), observed=y)

    return location


def make_indicator(shift=0.0):
    @model
    def indicator(y):
        x = sample("x", dist.Normal(sample("flag", dist.Bernoulli(0.5)), 1.0))
        sample("y", dist.Cauchy(x + shift, 0.1), observed=y)

    return indicator


def make_regression(shift=0.0):
    @model
    def regression(y):
        slopes = sample("slopes", dist.Normal(jnp.zeros(8), 1.0))
        sample("y", dist.Normal(np.tri(8) @ slopes + shift, 0.1), observed=y)

    return regression


def make_means(shift=0.0):
    @model
    def means(y):
        x = sample("x", dist.Normal(int(sample("centre", dist.Bernoulli(0.5))), 1.0))
        sample("y", dist.Normal(x + shift, 1.0), observed=y)

    return means


def make_coins(shift=0.0, size=1):
    @model
    def coins(heads):
        count = int(sample("count", dist.DiscreteUniform(1, 2)))
        flips = sample("flips", dist.Bernoulli(jnp.full(size * count, 0.4)))
        sample("heads", dist.Poisson(0.5 + shift + flips), observed=heads)

    return coins


def make_many_coins(shift=0.0):
    return make_coins(shift, 12)


def make_hierarchy(shift=0.0):
    @model
    def hierarchy(y):
        spread = sample("spread", dist.HalfNormal())
        with plate("groups", len(y)):
            sample("y", dist.Normal(sample("x", dist.Normal(0.0, spread)) + shift), observed=y)

    return hierarchy


def bind_mixture():
    """`RJMCMC(reference=False)` wrote "jump_ratios", in which only jumps measure count=4."""

    @model
    def mixture(y):
        count = int(sample("count", dist.DiscreteUniform(1, 4)))
        centres = sample("centres", dist.Normal(jnp.zeros(count), 4.0))
        labels = dist.Categorical(jnp.full(count, 1 / count))
        sample("y", dist.MixtureSameFamily(labels, dist.Normal(centres, 0.5)), observed=y)

    return mixture(np.repeat([-4.0, 0.0, 1.2, 5.0], 10) + np.tile(np.arange(-4.5, 5) / 5, 4))


def integrate_location(y, noise, centres, scales):
    prior = stats.norm.pdf(GRID[:, None], centres, scales).mean(axis=1)
    likelihood = stats.cauchy.logpdf(y, GRID[:, None], noise).sum(axis=1)
    return special.logsumexp(likelihood, b=prior * (GRID[1] - GRID[0]))


def integrate_sums(y):
    covariances = [2.25 * count + 0.05**2 * np.eye(len(y)) for count in (1, 2, 3)]
    return np.log(np.mean([stats.multivariate_normal.pdf(y, cov=x) for x in covariances]))


def integrate_coins(size):
    each = 0.6 * stats.poisson.pmf(2, 0.5) + 0.4 * stats.poisson.pmf(2, 1.5)
    return np.log((each**size + each ** (2 * size)) / 2)


def integrate_hierarchy(y):
    spreads = GRID[GRID > 0]
    terms = stats.norm(0, np.hypot(1, spreads[:, None])).logpdf(y).sum(axis=1)
    return special.logsumexp(terms + stats.halfnorm.logpdf(spreads), b=GRID[1] - GRID[0])


class Case(NamedTuple):
    make_model: Any
    data: Any
    log_evidence: float
    method: str
    estimator: str | None = None
    tolerance: float = 0.1

    def bind(self, shift=0.0):
        return self.make_model(shift)(self.data)

    @property
    def options(self):
        fixed = {"seed": 5, "tolerance": self.tolerance, "executor": "serial"}
        return fixed | {"method": self.method, "estimator": self.estimator}


Y = 3 + 0.1 * stats.cauchy.ppf(np.linspace(0.01, 0.99, 400))
GROUPS = np.random.default_rng(0).normal(0.0, 2.5, 32)
SERIES, COVARIANCE = np.linspace(0.0, 3.0, 8), np.tri(8) @ np.tri(8).T + 0.01 * np.eye(8)
SUMS = np.array([2.9, 3.0, 3.1])
SCALES = 1.5 * np.sqrt([1, 2])

SHARP = make_summands, Y, integrate_location(Y, 0.1, 0.0, SCALES)
NOISY = make_noisy_summands, Y, integrate_location(Y, 8.0, 0.0, SCALES)
INDICATOR = make_indicator, Y, integrate_location(Y, 0.1, [0.0, 1.0], 1.0)
REGRESSION = make_regression, SERIES, stats.multivariate_normal.logpdf(SERIES, cov=COVARIANCE)
MEANS = make_means, 2.0, np.log(stats.norm.pdf(2.0, [0, 1], np.sqrt(2)).mean())
COINS = make_coins, 2, integrate_coins(1)

CASES = {
    "auto_importance": Case(*NOISY, "auto"),
    "auto_unimodal": Case(*REGRESSION, "auto"),
    "auto_anneal": Case(*SHARP, "auto"),
    "auto_summed_out": Case(*INDICATOR, "auto"),
    "auto_exact": Case(*COINS, "auto"),
    "auto_hierarchy": Case(make_hierarchy, GROUPS, integrate_hierarchy(GROUPS), "auto"),
    "anneal": Case(*INDICATOR, "anneal"),
    "importance": Case(*NOISY, "importance"),
    "exact": Case(*COINS, "exact"),
    "exact_elimination": Case(make_many_coins, 2, integrate_coins(12), "exact"),
    "mcmc": Case(*NOISY, "mcmc"),
    "mcmc_summed_out": Case(*INDICATOR, "mcmc"),
    "rjmcmc": Case(make_sums, SUMS, integrate_sums(SUMS), "rjmcmc", tolerance=0.05),
    "smc": Case(*INDICATOR, "smc"),
    "vi": Case(make_location, Y, integrate_location(Y, 0.1, [0.0], 2.0), "vi"),
    "vi_elbo": Case(*MEANS, "vi", "elbo"),
    "vmp": Case(*MEANS, "vmp"),
}
