"""The loop driver and the SMC step: one kernel on the host and compiled, with few transfers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import upix
from checks import assert_evidence, assert_within
from parallel.traffic import record_traffic
from upix import dist, model, sample
from upix.api import (
    Evidence,
    HostBackend,
    Meter,
    Particles,
    Registry,
    Request,
    Target,
    TracedBackend,
    create_generator,
)
from upix.plugins.task import apply_numerical_settings
from upix_estimators import average_evidences
from upix_kernels import RW, AutoKernel
from upix_mcmc import MCMC
from upix_smc import SMC
from upix_tempering import Population, SMCSampler, TemperingConfig, smc_step
from upix_tempering.population import Resampler, choose_temperature


@model
def regression(x, y):
    slopes = sample("slopes", dist.Normal().expand([x.shape[1]]))
    # The maximum changes no value, but keeps the host from reducing the data to a few statistics.
    sample("y", dist.Normal(jnp.maximum(x @ slopes, -1e6), 3.0), observed=y)


def create_regression(row_count):
    """Return the model and its log evidence."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(row_count, 2)), rng.normal(0, 3, row_count)
    precision = np.eye(2) + x.T @ x / 9
    mode = np.linalg.solve(precision, x.T @ y / 9)
    log_joint = stats.norm.logpdf(y, x @ mode, 3).sum() - mode @ mode / 2
    return regression(x, y), log_joint - np.linalg.slogdet(precision)[1] / 2


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_backends_branches_and_categories(is_traced, x64):
    probabilities = np.array([0.2, 0.0, 0.8])

    def run(backend):
        draws = backend.categorical(np.log(probabilities + 1e-300)[:, None] + np.zeros(4000))
        branches = [lambda own, value=value: value + 0 * own.uniform() for value in (10.0, 20.0)]
        return draws, backend.switch(np.int64(1), branches), backend.cond(np.True_, *branches)

    if is_traced:
        draws, switched, chosen = jax.jit(lambda seed: run(TracedBackend(seed)))(np.uint64(1))
    else:
        draws, switched, chosen = run(HostBackend(create_generator(1)))
    assert (switched, chosen) == (20.0, 10.0)
    errors = np.sqrt(probabilities * (1 - probabilities) / 4000)
    assert_within(np.bincount(draws) / 4000, probabilities, errors)


def test_the_whole_smc_step_is_pure_and_unbiased_under_jit():
    program, expected = create_regression(20)
    island_count, count = 64, 32
    with apply_numerical_settings():
        host = Target.of(Registry(program).follow(()), Meter())
        prior = host.evaluate(create_generator(0).normal(size=(island_count * count, 2)))
        tuning = RW().init(host, prior)

        @jax.jit
        def step(population, beta, seed):
            target, backend = host.trace(), TracedBackend(seed)

            def move(_, starts):
                moved = RW().step(target.at(beta), starts, tuning, backend, 0.0)[0]
                return Particles(*(x[:, None] for x in moved)), np.ones(1, bool)

            def call(function, *arguments):
                return function(target, backend, *arguments)

            return smc_step(population, beta, Resampler("systematic", count), move, call)

        log_weights = np.full((island_count, count), -np.log(count))
        population = Population(prior, prior.log_prior, log_weights, np.zeros(island_count))
        for seed, beta in enumerate([0.2, 0.5, 1.0]):
            population = step(population, beta, np.uint64(seed))
    evidence = average_evidences(np.asarray(population.log_evidences))
    assert_within(evidence.log_evidence, expected, evidence.log_evidence_se)


@pytest.fixture
def traffic(monkeypatch):
    return record_traffic(monkeypatch)


def test_transfers_grow_with_stages_and_not_with_steps(traffic):
    program, expected = create_regression(2000)
    counts = []
    with apply_numerical_settings():
        slp, rng = Registry(program).follow(()), create_generator(0)
        schedule = (
            SMCSampler(slp, None, TemperingConfig(4, 16), Meter(), rng).run_adaptively().schedule
        )
        for factor in (2, 16):
            traffic.dispatch_count, config = 0, TemperingConfig(16, 16, chain_length_factor=factor)
            run = SMCSampler(
                slp, AutoKernel(), config, Meter(expected_remaining_cost=1e12), rng
            ).follow(schedule)
            counts.append(traffic.dispatch_count)
    assert counts[0] == counts[1] <= 3 * len(schedule.stages) + 4
    evidence = average_evidences(run.log_evidences)
    assert_within(evidence.log_evidence, expected, evidence.log_evidence_se)


def test_programs_with_data_of_different_shapes_get_their_own_executables(traffic):
    for row_count in (2000, 2100):
        program, expected = create_regression(row_count)
        traffic.dispatch_count = 0
        result = upix.infer(program, method=SMC(particles=4096), executor="serial", tolerance=0.1)
        assert traffic.dispatch_count
        assert_evidence(result, expected)


def test_a_few_possible_particles_among_many_set_the_temperature():
    log_likelihood = np.full(2**16, -np.inf)
    log_likelihood[1:100:17] = [0, -1e3, -2e3, -3e3, -4e3, -5e3]
    with apply_numerical_settings():
        target = Target.of(Registry(create_regression(10)[0]).follow(()), Meter())
        zeros = np.zeros(2**16)
        particles = Particles(zeros[:, None], zeros, log_likelihood)
        population = Population(particles, zeros, zeros[None] - np.log(2**16), np.zeros(1))
        bounds = np.array([0.0, 0.0, 1.0, 0.5])
        beta, _ = choose_temperature(target, HostBackend(create_generator(0)), population, bounds)
    weights = np.exp(beta * log_likelihood)
    assert weights.sum() ** 2 / (weights @ weights) == pytest.approx(3, rel=0.1)


def test_an_estimator_that_gives_up_does_not_make_an_slp_impossible():
    class NoEstimate:
        def estimate(self, *arguments):
            return Evidence(-np.inf, np.inf, False)

    program, expected = create_regression(10)
    with apply_numerical_settings():
        request = Request((0,), 0.1, estimator=NoEstimate())
        _, estimate = SMC().advance(Registry(program).follow(()), None, request)
    assert estimate.log_upper_bound is not None
    assert_within(estimate.log_evidence, expected, estimate.log_evidence_se)


@pytest.mark.parametrize(
    "method",
    [SMC(particles=4096), MCMC(chains=64, steps=2000)],
    ids=["smc", "mcmc"],
)
def test_a_method_makes_far_fewer_transfers_than_steps(method, traffic):
    program, expected = create_regression(1000)
    result = upix.infer(program, method=method, executor="serial", tolerance=0.03)
    if result.log_evidence is not None:
        assert_evidence(result, expected)
    assert 0 < traffic.dispatch_count < 120
