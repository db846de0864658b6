"""The route of "auto" for a model that calls external code."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import upix
from checks import assert_evidence
from upix import call_external, dist, factor, model, sample

DESIGN = np.random.default_rng(0).normal(size=(30, 6))
Y = DESIGN @ np.linspace(-1, 1, 6) + 0.3 * np.random.default_rng(1).normal(size=30)


@model
def regression():
    beta = sample("beta", dist.Normal(0, 1).expand([6]))
    mean = call_external(np.matmul, beta, DESIGN.T, shape=30, batched=True)
    sample("y", dist.Normal(mean, 0.3), observed=Y)


def infer_externally(program, **options):
    result = upix.infer(program, tolerance=0.03, executor="serial", **options)
    assert result.slps[0].diagnostics["route"] == "external"
    return result


def test_a_sharp_posterior_takes_a_fraction_of_the_calls_of_annealing():
    result = infer_externally(regression())
    covariance = 0.09 * np.eye(30) + DESIGN @ DESIGN.T
    assert_evidence(result, stats.multivariate_normal(cov=covariance).logpdf(Y))
    annealed = upix.infer(regression(), tolerance=0.03, executor="serial", method="anneal")
    assert result.external_call_count < annealed.external_call_count / 4


@pytest.mark.parametrize("count", [2, 5])
def test_every_labelling_of_exchangeable_components_is_counted(count):
    centers = np.linspace(0.1, 0.9, count)

    def compute_log_likelihood(x):
        return stats.norm.logpdf(np.sort(x), centers, 0.01).sum(1)

    @model
    def program():
        x = sample("x", dist.Uniform(0, 1).expand([count]))
        factor("likelihood", call_external(compute_log_likelihood, x, batched=True))

    result = infer_externally(program())
    assert_evidence(result, math.lgamma(count + 1))
    draws, weights = result.slps[0].draws("x")
    error = centers.std() * math.sqrt(weights @ weights)
    np.testing.assert_allclose(weights @ draws, 0.5, atol=4 * error)


def test_mixture_weights_are_permuted_with_their_components():
    def compute_log_likelihood(weights, means):
        order = np.argsort(means, axis=1)
        log_weights = np.log(np.take_along_axis(weights, order, 1))
        return log_weights @ counts + stats.norm.logpdf(np.sort(means), centers, 0.1).sum(1)

    @model
    def program():
        weights = sample("weights", dist.Dirichlet(np.ones(3)))
        means = sample("means", dist.Normal(0, 2).expand([3]))
        factor("likelihood", call_external(compute_log_likelihood, weights, means, batched=True))

    counts, centers = np.array([30, 10, 5]), np.array([-2.0, 0.0, 2.0])
    log_beta = special.gammaln(counts + 1).sum() - special.gammaln(counts.sum() + 3)
    log_normals = stats.norm.logpdf(centers, 0, math.hypot(2, 0.1)).sum()
    assert_evidence(infer_externally(program()), math.log(6 * 2) + log_beta + log_normals)


@settings(derandomize=True, deadline=None, max_examples=5)
@given(st.integers(0, 2**16), st.floats(-2, 2))
def test_a_narrow_mode_beside_a_broad_one_joins_the_proposal(seed, log_ratio):
    modes = ((1.0, 0.3, 0.0), (-1.0, 0.06, log_ratio))

    def compute_log_likelihood(x):
        return np.logaddexp(*(stats.norm.logpdf(x, m, s).sum(1) + w for m, s, w in modes))

    @model
    def program():
        x = sample("x", dist.Normal(0, 1).expand([4]))
        factor("likelihood", call_external(compute_log_likelihood, x, batched=True))

    log_masses = [4 * stats.norm.logpdf(m, 0, math.hypot(1, s)) + w for m, s, w in modes]
    assert_evidence(infer_externally(program(), seed=seed), np.logaddexp(*log_masses))


def test_initial_values_point_to_a_mode_that_no_draw_finds():
    def compute_log_likelihood(x):
        modes = (1.0, 0.3), (-1.0, 1e-3)
        return np.logaddexp(*(stats.norm.logpdf(x, *mode).sum(1) for mode in modes))

    @model
    def program():
        x = sample("x", dist.Normal(0, 1).expand([4]))
        factor("likelihood", call_external(compute_log_likelihood, x, batched=True))

    result = infer_externally(program(), initial_values=[{"x": np.full(4, -1.001)}])
    assert_evidence(
        result, special.logsumexp(4 * stats.norm.logpdf(1, 0, np.hypot(1, [0.3, 1e-3])))
    )


def test_a_curved_ridge_stays_on_the_route():
    @model
    def program():
        x = sample("x", dist.Normal(0, 1).expand([2]))
        mean = call_external(lambda x: x[:, 1] - x[:, 0] ** 2, x, batched=True)
        sample("y", dist.Normal(mean, 0.03), observed=-1.0)

    sd = math.hypot(1, 0.03)
    expected = integrate.quad(lambda x: stats.norm.pdf(x) * stats.norm.pdf(x * x, 1, sd), -8, 8)
    assert_evidence(infer_externally(program()), math.log(expected[0]))


def test_a_checkpoint_continues_without_repeating_the_tempering(tmp_path):
    first = infer_externally(regression(), checkpoint=tmp_path / "run.upix")
    second = upix.infer(regression(), tolerance=0.02, checkpoint=tmp_path / "run.upix")
    assert second.log_evidence_se < first.log_evidence_se
    assert second.external_call_count < first.external_call_count / 2
