"""The four estimators on whole models, fed by annealed islands and by MCMC chains."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from checks import assert_evidence, assert_within
from upix import dist, factor, infer, model, sample
from upix.api import Meter, Posterior, Registry, Target, create_generator
from upix_estimators import PriorSampling
from upix_methods import AnnealedEvidence

ESTIMATORS = ["prior", "importance", "bridge", "anneal"]
METHODS = ["anneal", "mcmc"]


def polynomial(noise):
    """A model, and the log Z of each of its SLPs."""
    x = np.linspace(-1, 1, 12)
    y = 0.5 - x + noise * np.random.default_rng(0).normal(size=len(x))

    @model
    def program():
        terms = int(sample("k", dist.DiscreteUniform(1, 3)))
        weights = sample("weights", dist.Normal(0.0, 1.0).expand([terms]))
        sample("y", dist.Normal(np.vander(x, terms) @ weights, noise), observed=y)

    def log_evidence(terms):
        design = np.vander(x, terms)
        covariance = design @ design.T + noise**2 * np.eye(len(x))
        return stats.multivariate_normal(cov=covariance).logpdf(y) - math.log(3)

    return program(), {terms: log_evidence(terms) for terms in (1, 2, 3)}


def mixture(noise):
    """The means of k equal components are exchangeable, so the posterior has k! modes."""
    y = np.repeat([-2.0, 0.0, 2.0], [3, 2, 3]) + noise * np.random.default_rng(0).normal(size=8)

    @model
    def program():
        k = int(sample("k", dist.DiscreteUniform(2, 4)))
        means = sample("means", dist.Normal(0.0, 2.0).expand([k]))
        terms = dist.Normal(means, noise).log_prob(y[:, None])
        factor("y", jax.nn.logsumexp(terms, axis=1) - jnp.log(k))

    def log_evidence(k):
        """The sum over all ways of giving the observations to components."""
        members = np.array(list(itertools.product(range(k), repeat=len(y))))[..., None] == range(k)
        precision = 1 / 4 + members.sum(axis=1) / noise**2
        weighted_sums = y @ members / noise**2
        log_terms = (weighted_sums**2 / precision - np.log(4 * precision)).sum(axis=1) / 2
        return special.logsumexp(log_terms) + (stats.norm.logpdf(y, 0, noise) - math.log(k)).sum()

    return program(), {k: log_evidence(k) - math.log(3) for k in (2, 3, 4)}


def compute_z_scores(result, expected):
    """Return the z-score of each SLP's log Z."""
    slps = {slp.path[0]: slp for slp in result.slps}
    return [(slps[k].log_evidence - expected[k]) / slps[k].log_evidence_se for k in expected]


def assert_recovers(problem, **options):
    program, expected = problem
    result = infer(program, tolerance=0.02, **options)
    assert_within(compute_z_scores(result, expected), 0, 1)
    assert_evidence(result, special.logsumexp(list(expected.values())))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_evidences_of_nested_regressions(estimator, method):
    # The prior cannot cover a sharp posterior.
    noise = 0.7 if estimator == "prior" else 0.05
    assert_recovers(polynomial(noise), method=method, estimator=estimator)


@pytest.mark.parametrize("method", ["anneal", pytest.param("mcmc", marks=pytest.mark.slow)])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_evidences_of_a_mixture_whose_labels_switch(estimator, method):
    assert_recovers(mixture(0.3), method=method, estimator=estimator)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("problem", "method"), [(polynomial, "anneal"), (polynomial, "mcmc"), (mixture, "anneal")]
)
def test_the_errors_are_calibrated(problem, estimator, method):
    program, expected = problem(0.4)
    options = {"method": method, "estimator": estimator, "tolerance": 0.03}
    z_scores = [
        compute_z_scores(infer(program, seed=seed, **options), expected) for seed in range(10)
    ]
    # The RMS of 30 standard normal z-scores exceeds this once in 16,000.
    assert np.sqrt(np.mean(np.square(z_scores))) < 1.52


def run_estimator(estimator, slp, positions, effort=0.0):
    draw_count = len(positions)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        particles = Target.of(slp(), Meter()).evaluate(positions)
        posterior = Posterior(
            particles, np.full(draw_count, 1 / draw_count), np.arange(draw_count) * 8 // draw_count
        )
        return estimator.estimate(slp(), posterior, effort, Meter(), create_generator(0))


def test_annealing_is_correct_when_the_draws_have_one_labelling():
    program, expected = mixture(0.3)
    one_mode = create_generator(1).normal([-2.0, 0.0, 2.0], 0.2, (512, 3))
    evidence = run_estimator(
        AnnealedEvidence(), lambda: Registry(program).follow((3,)), one_mode, 1e8
    )
    assert evidence.reliable
    assert evidence.log_evidence_se < math.log(6) / 10
    assert_within(evidence.log_evidence, expected[3], evidence.log_evidence_se)


def test_the_prior_estimator_is_unreliable_when_its_draws_miss_a_mode():
    @model
    def spike():
        factor("spike", 30.0 * (abs(sample("x", dist.Normal(0.0, 1.0))) < 1e-9))

    evidence = run_estimator(
        PriorSampling(), lambda: Registry(spike()).follow(()), np.zeros((64, 1))
    )
    assert not evidence.reliable
    assert_within(evidence.log_evidence, 30 + math.log(8e-10), evidence.log_evidence_se)


def test_the_prior_estimator_does_not_call_a_rare_path_impossible():
    @model
    def tail():
        return bool(sample("x", dist.Normal(0.0, 1.0)) > 7)

    evidence = run_estimator(
        PriorSampling(), lambda: Registry(tail()).follow((1,)), np.full((64, 1), 7.1)
    )
    assert not evidence.reliable
    assert stats.norm.logsf(7) < evidence.log_evidence < 0


def test_the_prior_estimator_takes_a_given_number_of_draws():
    program, expected = polynomial(0.7)
    positions = create_generator(1).normal(0.4, 0.2, (64, 1))
    evidence = run_estimator(
        PriorSampling(100_001), lambda: Registry(program).follow((1,)), positions
    )
    assert evidence.diagnostics["draws"] == 100_001
    assert_within(evidence.log_evidence, expected[1], evidence.log_evidence_se)
