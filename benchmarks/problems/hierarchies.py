"""Groups with a shared, unknown scale: funnels."""

import numpy as np
from scipy import special, stats

from problems.answers import (
    evidence_with_unknown_noise,
    linear_evidence,
    log_integral,
    nodes,
    problem,
)
from upix import deterministic, dist, model, plate, sample


def _shared_mean_evidence(y, variances, prior_sd):
    """log p(y) around one normal mean, for rows of the points' variances."""
    precision = (1 / variances).sum(-1)
    pull = (y / variances).sum(-1) ** 2 / (precision + prior_sd**-2)
    apart = stats.norm.logpdf(y, 0, np.sqrt(variances)).sum(-1)
    return apart + (pull - np.log1p(prior_sd**2 * precision)) / 2


def meta_analysis(scale=1):
    """A fixed effect, or centred random effects with a half-Cauchy scale."""
    rng = np.random.default_rng(22)
    errors = rng.uniform(0.1, 0.4, 12 * scale)
    y = rng.normal(0.3, np.hypot(errors, 0.2 / scale**0.25))

    @model
    def studies():
        effect = sample("mean", dist.Normal(0, 2))
        if sample("varies", dist.Bernoulli(0.5)):
            spread = sample("spread", dist.HalfCauchy(0.5))
            with plate("studies", len(y)):
                effect = sample("effect", dist.Normal(effect, spread))
        sample("y", dist.Normal(effect, errors), observed=y)

    def log_density(spreads):
        fit = _shared_mean_evidence(y, errors**2 + spreads[:, None] ** 2, 2)
        return fit + stats.halfcauchy.logpdf(spreads, 0, 0.5)

    joint = [_shared_mean_evidence(y, errors**2, 2), log_integral(log_density, 0, 5)]
    return problem(studies(), "varies", joint - np.log(2))


def centred_groups(scale=1):
    """Thirty groups that may hardly differ, so the posterior reaches far down the funnel's neck."""
    y = np.random.default_rng(23).normal(20, 1.05, 30 * scale)

    @model
    def groups():
        mean, spread = sample("mean", dist.Normal(0, 20)), sample("spread", dist.LogNormal(0, 2))
        with plate("groups", len(y)):
            sample("y", dist.Normal(sample("effect", dist.Normal(mean, spread)), 1), observed=y)
        deterministic("is_tiny", spread < 0.05)

    def log_density(logs):
        variances = 1 + np.exp(2 * logs)[:, None] * np.ones(len(y))
        return _shared_mean_evidence(y, variances, 20) + stats.norm.logpdf(logs, 0, 2)

    cut = np.log(0.05)
    joint = [log_integral(log_density, cut, 3), log_integral(log_density, -16, cut)]
    return problem(groups(), "is_tiny", joint)


def noncentred_groups(scale=1):
    """Sixty well-measured groups, written in the form that suits weak data."""
    y = np.random.default_rng(24).normal(0, 2, 60 * scale)

    @model
    def groups():
        spread = sample("spread", dist.LogNormal(0, 1))
        with plate("groups", len(y)):
            sample("y", dist.Normal(spread * sample("score", dist.Normal()), 0.1), observed=y)
        deterministic("is_wide", spread > 2)

    def log_density(logs):
        fit = stats.norm.logpdf(y, 0, np.hypot(np.exp(logs), 0.1)[:, None]).sum(1)
        return fit + stats.norm.logpdf(logs)

    joint = [log_integral(log_density, -1, np.log(2)), log_integral(log_density, np.log(2), 3)]
    return problem(groups(), "is_wide", joint)


def hospital_rates(scale=1):
    """One death rate, or a beta distribution of them."""
    rng, hospitals = np.random.default_rng(25), 15 * scale
    cases = rng.integers(30, 200, hospitals)
    y = rng.binomial(cases, rng.beta(10 * scale**0.5, 90 * scale**0.5, hospitals))

    @model
    def surgery():
        rate = sample("mean", dist.Beta(2, 10))
        if sample("varies", dist.Bernoulli(0.5)):
            size = sample("size", dist.LogNormal(4, 1))
            with plate("hospitals", hospitals):
                rate = sample("rate", dist.Beta(rate * size, (1 - rate) * size))
        sample("y", dist.Binomial(cases, rate), observed=y)

    means, log_weights = nodes(0, 0.5, 300)
    log_weights = log_weights + stats.beta.logpdf(means, 2, 10)

    def given_size(log_size):
        shapes = np.exp(log_size) * means[:, None], np.exp(log_size) * (1 - means[:, None])
        fit = special.logsumexp(stats.betabinom.logpmf(y, cases, *shapes).sum(1) + log_weights)
        return fit + stats.norm.logpdf(log_size, 4, 1)

    pooled = special.logsumexp(stats.binom.logpmf(y, cases, means[:, None]).sum(1) + log_weights)
    joint = [pooled, log_integral(np.vectorize(given_size), 0, 11, 80)]
    return problem(surgery(), "varies", joint - np.log(2))


def horseshoe(scale=1):
    """Sparse means, each with a funnel and a heavy tail of its own."""
    y = np.random.default_rng(26).normal(size=8 * scale)
    y[::8] += 5
    y[1] = 2.5

    @model
    def means():
        with plate("means", len(y)):
            local = sample("local", dist.HalfCauchy(0.5))
            sample("y", dist.Normal(local * sample("score", dist.Normal()), 1), observed=y)
        deterministic("is_signal", local[1] > 1)

    def log_density(logs):
        fit = stats.norm.logpdf(y[:, None], 0, np.hypot(np.exp(logs), 1))
        return fit + stats.halfcauchy.logpdf(np.exp(logs), 0, 0.5) + logs

    sides = np.array([log_integral(log_density, -25, 0), log_integral(log_density, 0, 15)])
    each = special.logsumexp(sides, axis=0)
    return problem(means(), "is_signal", sides[:, 1] + each.sum() - each[1])


def shrunk_regression(scale=1):
    """Weak predictors under one learned scale. The data tie the weights together."""
    rng = np.random.default_rng(29)
    x = rng.normal(size=(80 * scale, 20))
    y = x @ rng.normal(0, 0.07 / scale**0.5, 20) + rng.normal(size=len(x))

    @model
    def ridge():
        spread = sample("spread", dist.LogNormal(-1, 2))
        weights = sample("weights", dist.Normal(0, spread).expand([20]))
        sample("y", dist.Normal(x @ weights, 1), observed=y)
        deterministic("is_tiny", spread < 0.02)

    def log_density(logs):
        fit = [linear_evidence(x, y, spread, 1) for spread in np.exp(logs)]
        return fit + stats.norm.logpdf(logs, -1, 2)

    cut = np.log(0.02)
    joint = [log_integral(log_density, cut, 2, 100), log_integral(log_density, -16, cut, 100)]
    return problem(ridge(), "is_tiny", joint)


def centred_walk(scale=1):
    """A level that may hardly move, with the levels themselves as latents."""
    rng, length = np.random.default_rng(30), 40 * scale
    y = np.cumsum(0.1 / scale * rng.normal(size=length)) + 0.5 * rng.normal(size=length)

    @model
    def trend():
        step = sample("step", dist.LogNormal(-2, 1.5))
        levels = sample("levels", dist.GaussianRandomWalk(step, length))
        sample("y", dist.Normal(levels, sample("noise", dist.LogNormal(0, 1))), observed=y)
        deterministic("is_tiny", step < 0.15 / scale)

    def log_density(logs):
        fit = [
            evidence_with_unknown_noise(np.tri(length), y, step, stats.lognorm(1))
            for step in np.exp(logs)
        ]
        return fit + stats.norm.logpdf(logs, -2, 1.5)

    cut = np.log(0.15 / scale)
    joint = [log_integral(log_density, cut, 1, 40), log_integral(log_density, -12, cut, 40)]
    return problem(trend(), "is_tiny", joint)


PROBLEMS = [
    meta_analysis,
    centred_groups,
    noncentred_groups,
    hospital_rates,
    horseshoe,
    shrunk_regression,
    centred_walk,
]
