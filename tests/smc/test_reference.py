"""Tempering from Laplace fits."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from closed_forms import KINKED_LOG_EVIDENCES, check_polynomial, create_polynomial, kinked
from upix import dist, factor, model, sample
from upix.api import Meter, Registry, Target
from upix_importance import Mode
from upix_smc import SMC, SMCDCC
from upix_smc.reference import create_reference, create_reference_segment

LAPLACE = SMC(reference="laplace")


@model
def distant(y):
    sample("y", dist.Normal(sample("x", dist.Normal(0.0, 1.0).expand([4])), 0.1), observed=y)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 3))
def test_the_segment_runs_from_the_reference_to_the_posterior(seed, mode_count):
    rng, slp = np.random.default_rng(seed), Registry(distant(np.ones(4))).follow(())
    factors = np.triu(rng.uniform(0.5, 1.5, (mode_count, 4, 4)))
    reference = create_reference([Mode(rng.normal(size=4), x, rng.normal()) for x in factors])
    positions = reference.sample(16, rng)
    particles = create_reference_segment(slp, reference, Meter()).evaluate(positions)
    target = Target.of(slp, Meter())
    np.testing.assert_allclose(particles.log_prior, reference.log_density(positions))
    np.testing.assert_allclose(
        target.log_density(particles), target.log_density(target.evaluate(positions))
    )


def test_regression_of_unknown_degree():
    check_polynomial(upix.infer(create_polynomial(), method=LAPLACE))


def test_few_particles_reach_a_posterior_far_in_the_tail_of_the_prior():
    method = SMC(particles=64, max_steps=4, reference="laplace")
    result = upix.infer(distant(np.full(4, 8.0)), method=method)
    assert_evidence(result, 4 * stats.norm.logpdf(8, 0, np.hypot(1, 0.1)))


def test_unequal_modes_get_their_weights():
    @model
    def bimodal():
        x = sample("x", dist.Normal(0.0, 3.0))
        factor("modes", jnp.logaddexp(*(dist.Normal(m, 0.2).log_prob(x) for m in (-1.0, 2.0))))

    result = upix.infer(bimodal(), method=LAPLACE)
    log_masses = stats.norm.logpdf([-1, 2], 0, np.hypot(3, 0.2))
    assert_evidence(result, special.logsumexp(log_masses))
    values, weights = result.draws("x")
    assert_within(weights @ (values > 0.5), special.softmax(log_masses)[1], 0.01)


def test_an_slp_with_a_guard_starts_at_its_prior():
    result = upix.infer(kinked(), method=LAPLACE, tolerance=0.03)
    assert_evidence(result, special.logsumexp(list(KINKED_LOG_EVIDENCES.values())))


def test_more_data_are_added_to_a_run_from_laplace_fits():
    @model
    def repeated(count):
        sample("y", dist.Normal(sample("x", dist.Normal(0.0, 1.0)), 1.0), observed=np.ones(count))

    run = SMCDCC(repeated(3), reference="laplace", tolerance=0.02)
    run.run(0)
    expected = stats.multivariate_normal(cov=1 + np.eye(9)).logpdf(np.ones(9))
    assert_evidence(run.with_data(repeated(9)).run(0), expected)


def test_an_unknown_reference_raises():
    with pytest.raises(ValueError, match="reference must be"):
        SMC(reference="normal")
