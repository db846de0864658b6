"""Posteriors of which all chains miss the same region, so that R-hat cannot detect it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from problems import PROBLEMS
from upix import dist, factor, model, sample
from upix.api import Meter, Registry, Target, run_with_values
from upix.plugins.task import apply_numerical_settings
from upix_importance import fit_funnel

SUMS = {
    "logaddexp": jnp.logaddexp,
    "logsumexp": lambda *terms: jax.nn.logsumexp(jnp.stack(terms)),
    "plain": lambda one, other: jnp.log(jnp.exp(one) + jnp.exp(other)),
    "indicator": lambda one, other: (
        jnp.where(sample("side", dist.Bernoulli(0.5)), one, other) + np.log(2)
    ),
}


@pytest.mark.parametrize(
    ("form", "size"),
    [*((form, 5) for form in SUMS), pytest.param("logaddexp", 30, marks=pytest.mark.slow)],
)
def test_a_mode_far_from_all_prior_draws_is_found(form, size):
    @model
    def bimodal():
        x = sample("x", dist.Normal(0, 3).expand([size]))
        broad, narrow = (dist.Normal(*mode).log_prob(x).sum() for mode in ((-2, 1), (2, 0.05)))
        factor("energy", SUMS[form](broad, narrow))
        return narrow > broad

    log_masses = size * stats.norm.logpdf(2, 0, np.hypot(3, [1, 0.05]))
    result = upix.infer(bimodal())
    assert_evidence(result, special.logsumexp(log_masses))
    assert_pmf(result, "return", dict(enumerate(special.softmax(log_masses))))


@pytest.mark.parametrize(
    "name", ["centred_groups", "shrunk_regression", "drifting_level", "centred_walk"]
)
def test_the_neck_of_a_funnel_is_sampled(name):
    problem = PROBLEMS[name]()
    result = upix.infer(problem.model)
    assert_evidence(result, problem.log_evidence)
    assert_pmf(result, problem.quantity, problem.pmf)


@pytest.mark.parametrize("size", [4, 40])
def test_a_funnel_fit_to_its_wide_part_covers_its_neck(size):
    @model
    def funnel():
        log_scale = sample("log_scale", dist.Normal(0, 1.5))
        sample("x", dist.Normal(3, jnp.exp(log_scale)).expand([size]))

    rng = np.random.default_rng(size)
    log_scales = rng.uniform(0, 1, (512, 1))
    wide_draws = np.hstack([log_scales, 3 + np.exp(log_scales) * rng.normal(size=(512, size))])
    with apply_numerical_settings():
        target = Target.of(run_with_values(Registry(funnel()), {}, rng)[0], Meter())
        proposal = fit_funnel(target, target.evaluate(wide_draws))
        points = proposal.sample(4000, rng)
        weights = np.exp(target.log_density(target.evaluate(points)) - proposal.log_density(points))
    in_neck = weights * (points[:, 0] < -1.5)
    assert weights.std() < 1.5
    assert_within(weights.mean(), 1.0, stats.sem(weights))
    assert_within(in_neck.mean(), stats.norm.cdf(-1), stats.sem(in_neck))


def test_rounding_error_creates_no_mode_at_a_large_concentration():
    y = np.random.default_rng(0).poisson(3.0, 2000)

    @model
    def counts():
        sample("y", dist.NegativeBinomial2(3.0, sample("c", dist.LogNormal(2, 2))), observed=y)

    logs = np.linspace(-3, 16, 1000)
    shapes = np.exp(logs)[:, None]
    log_likelihoods = stats.nbinom.logpmf(y, shapes, shapes / (shapes + 3)).sum(1)
    expected = special.logsumexp(
        log_likelihoods + stats.norm.logpdf(logs, 2, 2), b=logs[1] - logs[0]
    )
    assert_evidence(upix.infer(counts(), method="anneal"), expected)
