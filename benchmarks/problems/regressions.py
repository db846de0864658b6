"""Which terms belong in a regression?"""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import evidence_with_unknown_noise, integrate_around_mode, problem
from upix import deterministic, dist, model, sample


def autoregressive_order(scale=1):
    length, max_order = 200 * scale, 8
    series = np.random.default_rng(1).normal(size=length + max_order)
    for t in range(3, len(series)):
        series[t] += series[t - 3 : t] @ [0.2 / scale**0.5, -0.3, 0.6]
    lags = np.column_stack([series[max_order - lag : -lag] for lag in range(1, max_order + 1)])
    y = series[max_order:]

    @model
    def autoregression():
        order = sample("order", dist.DiscreteUniform(1, max_order))
        weights = sample("weights", dist.Normal(0, 0.5).expand([order]))
        noise = sample("noise", dist.HalfNormal(2.0))
        sample("y", dist.Normal(lags[:, :order] @ weights, noise), observed=y)

    joint = [
        evidence_with_unknown_noise(lags[:, :order], y, 0.5, stats.halfnorm(0, 2))
        - np.log(max_order)
        for order in range(1, max_order + 1)
    ]
    return problem(autoregression(), "order", joint, 1)


def spline_knots(scale=1):
    """Up to 16 weights, with vague priors and unknown noise."""
    rng = np.random.default_rng(2)
    x = rng.uniform(size=120 * scale)
    y = 3 * np.sin(7 * x) + 0.6 * scale**0.5 * rng.normal(size=len(x))

    def build_hat_basis(count):
        return np.maximum(0, 1 - abs(x[:, None] * (count - 1) - np.arange(count)))

    @model
    def spline():
        knots = int(sample("knots", dist.DiscreteUniform(2, 16)))
        coefficients = sample("heights", dist.Normal(0, 10).expand([knots]))
        noise = sample("noise", dist.HalfCauchy(1.0))
        sample("y", dist.Normal(build_hat_basis(knots) @ coefficients, noise), observed=y)

    joint = [
        evidence_with_unknown_noise(build_hat_basis(knots), y, 10, stats.halfcauchy()) - np.log(15)
        for knots in range(2, 17)
    ]
    return problem(spline(), "knots", joint, 2)


def variable_selection(scale=1):
    """A branch for each of five correlated predictors."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=(80 * scale, 5)) + rng.normal(size=(80 * scale, 1))
    y = x @ [1.0, 0.3 / scale**0.5, 0, 0, -0.6] + rng.normal(size=len(x))

    @model
    def selection():
        mean, size = sample("intercept", dist.Normal(0, 2)), 0
        for j in range(5):
            if sample(f"use_{j}", dist.Bernoulli(0.5)):
                mean, size = mean + sample(f"slope_{j}", dist.Normal(0, 2)) * x[:, j], size + 1
        sample("y", dist.Normal(mean, sample("noise", dist.Exponential(1.0))), observed=y)
        deterministic("size", size)

    def evidence(used):
        design = np.column_stack([np.ones(len(y)), x[:, used]])
        return evidence_with_unknown_noise(design, y, 2, stats.expon()) - 5 * np.log(2)

    joint = [
        special.logsumexp([evidence(used) for used in itertools.combinations(range(5), size)])
        for size in range(6)
    ]
    return problem(selection(), "size", joint)


def wide_regression(scale=1):
    """Do the last two of 22 predictors matter? The noise is unknown."""
    rng = np.random.default_rng(4)
    x = rng.normal(size=(150 * scale, 22))
    y = x @ np.r_[rng.normal(size=20), np.array([0.12, -0.12]) / scale**0.5]
    y += 0.5 * rng.normal(size=len(x))

    @model
    def regression():
        width = 22 if sample("full", dist.Bernoulli(0.5)) else 20
        weights = sample("weights", dist.Normal(0, 1).expand([width]))
        noise = sample("noise", dist.LogNormal(0, 1))
        sample("y", dist.Normal(x[:, :width] @ weights, noise), observed=y)

    joint = [evidence_with_unknown_noise(x[:, :k], y, 1, stats.lognorm(1)) for k in (20, 22)]
    return problem(regression(), "full", joint - np.log(2))


def nested_logistic(scale=1):
    rng = np.random.default_rng(5)
    x = np.column_stack([np.ones(300 * scale), rng.normal(size=(300 * scale, 4))])
    y = rng.binomial(1, special.expit(x @ [-0.5, 1.0, 0.4 / scale**0.5, 0.2 / scale**0.5, 0]))

    @model
    def logistic():
        terms = sample("terms", dist.DiscreteUniform(1, 5))
        weights = sample("weights", dist.Normal(0, 2.5).expand([terms]))
        sample("y", dist.Bernoulli(logits=x[:, :terms] @ weights), observed=y)

    def log_density(weights):
        margins = weights @ (x[:, : weights.shape[1]].T * (2 * y - 1))
        return special.log_expit(margins).sum(1) + stats.norm.logpdf(weights, 0, 2.5).sum(1)

    joint = [integrate_around_mode(log_density, np.zeros(terms), 6) for terms in range(1, 6)]
    return problem(logistic(), "terms", joint - np.log(5), 1)


def overdispersion(scale=1):
    """Poisson or negative binomial regression."""
    rng = np.random.default_rng(6)
    x, shape = rng.normal(size=150 * scale), 20 * scale**0.5
    y = rng.poisson(np.exp(1.2 + 0.4 * x) * rng.gamma(shape, 1 / shape, len(x)))

    @model
    def regression():
        mean = jnp.exp(sample("a", dist.Normal(0, 3)) + sample("b", dist.Normal(0, 1)) * x)
        if sample("dispersed", dist.Bernoulli(0.5)):
            shape = sample("shape", dist.LogNormal(2, 1))
            sample("y", dist.NegativeBinomial2(mean, shape), observed=y)
        else:
            sample("y", dist.Poisson(mean), observed=y)

    def log_density(rows):
        size, mean = rows.shape[1], np.exp(rows[:, :1] + rows[:, 1:2] * x)
        prior = stats.norm.logpdf(rows, [0, 0, 2][:size], [3, 1, 1][:size]).sum(1)
        if size == 2:
            return prior + stats.poisson.logpmf(y, mean).sum(1)
        shape = np.exp(rows[:, 2:])
        return prior + stats.nbinom.logpmf(y, shape, shape / (shape + mean)).sum(1)

    joint = [integrate_around_mode(log_density, start, 18) for start in ([1, 0.4], [1, 0.4, 2])]
    return problem(regression(), "dispersed", joint - np.log(2))


PROBLEMS = [
    autoregressive_order,
    spline_knots,
    variable_selection,
    wide_regression,
    nested_logistic,
    overdispersion,
]
