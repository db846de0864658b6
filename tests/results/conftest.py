"""A regression with a closed form: a constant level, with or without a slope."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import upix
from upix import deterministic, dist, model, sample

X, Y = np.array([-1.0, 0.5, 1.0, 2.0]), np.array([-0.4, 0.9, 0.3, 1.5])
PRIOR = 0.3


@model
def line(x, y=None):
    level = sample("level", dist.Normal(0, 1))
    slope = sample("slope", dist.Normal(0, 1)) if sample("sloped", dist.Bernoulli(PRIOR)) else 0.0
    mean = deterministic("mean", level + slope * x)
    sample("y", dist.Normal(mean, 1), observed=y)
    return slope


def log_marginals(x, y):
    """log p(y | flat) and log p(y | sloped)."""
    flat = np.eye(len(x)) + 1
    return np.array(
        [stats.multivariate_normal(cov=c).logpdf(y) for c in (flat, flat + np.outer(x, x))]
    )


def log_evidence(x, y):
    return np.logaddexp(*(log_marginals(x, y) + np.log([1 - PRIOR, PRIOR])))


@pytest.fixture(scope="session")
def regression():
    return SimpleNamespace(
        model=line, x=X, y=Y, prior=PRIOR, log_marginals=log_marginals, log_evidence=log_evidence
    )


@pytest.fixture(scope="session")
def result():
    return upix.infer(line(X, Y))


@pytest.fixture(scope="session")
def ragged():
    """About ten SLPs, with an array whose length is the count, and text as the return value."""

    @model
    def parts():
        k = sample("k", dist.Poisson(2.0))
        x = sample("x", dist.Normal(0, 1).expand([k]))
        sample("y", dist.Normal(deterministic("total", x.sum()) + k, 1), observed=2.5)
        return "many" if k > 2 else "few"

    return upix.infer(parts(), tolerance=0.02)


@pytest.fixture
def make_result(result):
    """Return a factory of results, which takes `(label, weight, Draws)` for each SLP."""

    def make(*slps, **fields):
        template = replace(result.slps[0], registry=None)
        components = [
            replace(template, label=label, path=(rank,), weight=weight, posterior=draws)
            for rank, (label, weight, draws) in enumerate(slps)
        ]
        return replace(result, slps=tuple(components), **fields)

    return make
