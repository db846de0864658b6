"""The linear surrogate of the Laplace fits."""

import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_within
from upix import dist, model, sample
from upix.api import Meter, Registry, Target
from upix_blocks import Blockwise

SCALES = np.linspace(0.002, 4.0, 4000)


@model
def hierarchy(y):
    mean, scale = sample("mean", dist.Normal()), sample("scale", dist.HalfNormal())
    sample("y", dist.Normal(sample("x", dist.Normal(mean, scale).expand(y.shape))), observed=y)


def scale_posterior(y):
    variance, count = 1 + SCALES**2, len(y)
    within = -(count - 1) / 2 * np.log(variance) - count * y.var() / (2 * variance)
    between = stats.norm(0, np.sqrt(1 + variance / count)).logpdf(y.mean())
    return special.softmax(within + between + stats.halfnorm.logpdf(SCALES))


@pytest.mark.parametrize(("groups", "scale", "expected"), [(1000, 1.5, True), (40, 0.1, False)])
def test_surrogate_is_used_only_where_accurate(groups, scale, expected):
    rng = np.random.default_rng(0)
    y = rng.normal(0.5, np.hypot(1, scale), groups)
    variance = rng.choice(SCALES, (256, 1), p=scale_posterior(y)) ** 2
    precision = 1 + groups / (1 + variance)
    mean = rng.normal(y.sum() / (1 + variance) / precision, precision**-0.5)
    shrinkage = variance / (1 + variance)
    x = rng.normal(mean + shrinkage * (y - mean), np.sqrt(shrinkage))
    positions = np.hstack([mean, np.log(variance) / 2, x])
    target = Target.of(Registry(hierarchy(y), 10).follow(()), Meter())
    state = Blockwise().init(target, target.evaluate(positions))
    state = Blockwise().tune(target, state, positions).laplace
    assert bool(state.get_fitter(target).surrogates) == expected
    assert not state.get_fitter(target.at(0.5)).surrogates


def test_many_groups_give_nearly_independent_posterior_draws():
    y, tolerance = np.random.default_rng(1).normal(0.5, 1.8, 1000), 0.02
    result = upix.infer(hierarchy(y), method="mcmc", tolerance=tolerance)
    (values, weights), info = result.draws("scale"), result.slps[0].diagnostics
    for level in (0.1, 0.5, 0.9):
        quantile = np.interp(level, scale_posterior(y).cumsum(), SCALES)
        assert_within(weights @ (values < quantile), level, tolerance)
    assert info["effective_size"] > 0.45 * info["chains"] * info["steps"]
