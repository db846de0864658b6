"""Screening far values of a count, against closed forms."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from checks import assert_evidence, assert_pmf
from upix import dist, factor, infer, model, sample
from upix.api import Meter, Registry
from upix.plugins.task import apply_numerical_settings
from upix_proposers.counts import find_counts
from upix_proposers.refutation import CountScreen
from upix_proposers.screening import screen_slp
from upix_proposers.tree import PriorTree

TIMES, PERIODS = np.arange(130), np.arange(1, 100)
SERIES = np.random.default_rng(0).normal(size=13)[TIMES % 13] * 1.5
SERIES += np.random.default_rng(1).normal(size=130)


@model
def season(y):
    period = int(sample("extra", dist.Geometric(0.8))) + 1
    levels = sample("levels", dist.Normal(0.0, 1.0).expand([period]))
    sample("y", dist.Normal(levels[TIMES % period], 1.0), observed=y)


def compute_season_evidence(y, period):
    covariance = np.eye(len(y)) + (TIMES[:, None] % period == TIMES % period)
    return stats.geom.logpmf(period, 0.8) + stats.multivariate_normal.logpdf(y, cov=covariance)


def create_tree(program):
    return PriorTree(Registry(program), np.random.default_rng(0))


@pytest.mark.parametrize("method", ["auto", "rjmcmc"])
def test_period_beyond_negligible_values_is_found(method):
    result = infer(season(SERIES), method=method, tolerance=0.03)
    assert_pmf(result, "extra", {12: 1.0})
    assert_evidence(
        result, special.logsumexp([compute_season_evidence(SERIES, p) for p in PERIODS])
    )


@pytest.mark.parametrize("style", ["integer", "loop", "random prior"])
def test_isolated_value_gets_its_weight_beside_the_others(style):
    @model
    def isolated():
        if style == "loop":
            count = 0
            while sample(f"continues_{count}", dist.Bernoulli(0.2)):
                count += 1
        else:
            noise = 0 * sample("noise", dist.Normal()) if style == "random prior" else 0.0
            count = int(sample("count", dist.Geometric(0.8 + noise)))
        factor("reward", -math.log(0.8 * 0.2**17) * (count == 17))
        return count

    result = infer(isolated())
    assert_pmf(result, "return", {0: 0.4, 1: 0.08, 17: 0.5})


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.floats(-20, 20))
def test_screening_is_close_to_a_normal_evidence(period, offset):
    with apply_numerical_settings():
        slp = Registry(season(SERIES + offset)).follow((period - 1,))
        estimate = screen_slp(slp, -math.inf, Meter(), np.random.default_rng(0))
    # The posterior is a normal with a diagonal covariance, so the weights are nearly constant.
    assert estimate == pytest.approx(compute_season_evidence(SERIES + offset, period), abs=0.5)


def test_saturated_likelihood_rules_values_out_without_staging_them():
    @model
    def total():
        parts = sample("parts", dist.Normal().expand([int(sample("k", dist.Poisson(2.0)))]))
        sample("y", dist.Normal(parts.sum(), 1.0), observed=0.5)

    tree, known = create_tree(total()), {(k,) for k in range(9)}
    log_threshold = stats.poisson.logpmf(9, 2.0) + stats.norm.logpdf(0) + 0.01
    with apply_numerical_settings():
        assert not CountScreen(tree).find_missed_slps(
            tree.registry.follow((2,)), known, log_threshold, 0
        )
    assert {slp.path for slp in tree.registry.slps()} <= known


@pytest.mark.parametrize(
    ("get_means", "is_additive"),
    [
        (lambda x: x[TIMES % len(x)], False),
        (lambda x: jnp.resize(x, len(TIMES)), False),
        (lambda x: (x - x.mean())[TIMES % len(x)], False),
        (lambda x: x[0] * np.roll(SERIES, len(x)), False),
        (lambda x: jnp.exp(-((TIMES[:, None] - x) ** 2)).sum(axis=1), True),
        (lambda x: x[jnp.searchsorted(jnp.sort(x)[1:], TIMES)], True),
    ],
    ids=["index", "tile", "centered", "lag", "peaks", "change points"],
)
def test_counts_of_components_are_told_from_periods(get_means, is_additive):
    @model
    def program():
        x = sample("x", dist.Normal().expand([int(sample("k", dist.Poisson(2.0))) + 1]))
        sample("y", dist.Normal(get_means(x), 1.0), observed=SERIES)

    tree = create_tree(program())
    with apply_numerical_settings():
        (count,) = find_counts(tree, tree.registry.follow((0,)))
        assert count.adds_components() == is_additive


def test_far_values_may_fail_or_grow_exponentially():
    @model
    def fragile():
        depth = int(sample("depth", dist.Geometric(0.9)))
        if depth == 9:
            raise IndexError("depth 9 is not supported")
        factor("penalty", -1.0 * depth + np.zeros(2**depth))

    log_joint = [stats.geom.logpmf(d + 1, 0.9) - d * 2.0**d for d in range(9)]
    assert_pmf(infer(fragile()), "depth", dict(enumerate(special.softmax(log_joint))))


def test_checkpoint_continues_after_chains_are_refuted(tmp_path):
    options = {"method": "rjmcmc", "tolerance": 0.05, "checkpoint": tmp_path / "run.db"}
    first, second = (infer(season(SERIES), **options) for _ in range(2))
    assert first.slps[0].label == second.slps[0].label == "extra=12"
    assert second.log_evidence == pytest.approx(first.log_evidence)
