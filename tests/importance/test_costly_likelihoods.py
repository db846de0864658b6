"""Pilots and checks follow the cost of a likelihood, and solvers are kept from absurd values."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, factor, model, sample
from upix.api import Meter, Registry
from upix.graph.runtime.dense import run_steps
from upix.plugins.task import apply_numerical_settings
from upix_importance.properties import is_log_concave

X = np.random.default_rng(0).normal(size=(6, 2))
LIKELIHOODS = {
    "normal": (True, lambda eta: dist.Normal(eta, 2.0)),
    "logits": (True, lambda eta: dist.Bernoulli(logits=eta)),
    "sigmoid": (True, lambda eta: dist.Bernoulli(jax.nn.sigmoid(eta))),
    "exposure": (True, lambda eta: dist.Poisson(np.arange(1.0, 7) * jnp.exp(eta))),
    "square": (False, lambda eta: dist.Normal(eta**2)),
    "product": (False, lambda eta: dist.Normal(eta * eta[0])),
    "scale": (False, lambda eta: dist.Normal(eta, jnp.exp(eta))),
    "heavy tails": (False, lambda eta: dist.Cauchy(eta)),
    "sum of rates": (False, lambda eta: dist.Poisson(jnp.exp(eta) + jnp.exp(-eta))),
    "sampled mask": (False, lambda eta: dist.Normal(eta).mask(eta > 0)),
}


def prove_concavity(program):
    with apply_numerical_settings():
        return is_log_concave(Registry(program).follow(()))


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_concavity_is_proved_for_generalized_linear_models_only(name):
    @model
    def regression(prior, energy=lambda _: 0.0):
        slopes = sample("slopes", prior.expand([2]))
        sample("y", LIKELIHOODS[name][1](1 + X @ slopes), observed=np.ones(6, int))
        factor("energy", energy(slopes))

    assert prove_concavity(regression(dist.Normal())) == LIKELIHOODS[name][0]
    assert not prove_concavity(regression(dist.Cauchy()))
    assert not prove_concavity(regression(dist.Normal(), jnp.cos))


def test_many_rows_take_few_evaluations_besides_the_draws(monkeypatch):
    rng = np.random.default_rng(1)
    x = rng.integers(-2, 3, 40_000)
    y = rng.poisson(np.exp(0.3 * x))

    @model
    def counts():
        sample("y", dist.Poisson(jnp.exp(sample("slope", dist.Normal(0, 2)) * x)), observed=y)

    row_counts, run = [], Meter.run

    def count_rows(self, program, *arrays):
        row_counts.append(len(arrays[0]))
        return run(self, program, *arrays)

    monkeypatch.setattr(Meter, "run", count_rows)
    result = upix.infer(counts(), tolerance=0.02)
    slopes, step = np.linspace(0.27, 0.33, 601, retstep=True)
    total_rates = np.exp(np.outer(slopes, np.arange(-2, 3))) @ np.bincount(x + 2)
    log_joint = slopes * (x @ y) - total_rates - special.gammaln(y + 1).sum()
    log_joint += stats.norm.logpdf(slopes, 0, 2)
    assert_evidence(result, special.logsumexp(log_joint) + np.log(step))
    assert sum(row_counts) < 3 * result.slps[0].diagnostics["effective_size"] < 4000


def test_threads_leave_the_interpreter_s_results_unchanged(monkeypatch):
    rng = np.random.default_rng(2)
    x, positions, thread_names = rng.normal(size=(70_000, 3)), rng.normal(size=(41, 3)), set()

    @model
    def regression():
        logits = x @ sample("slopes", dist.Normal().expand([3]))
        sample("y", dist.Bernoulli(logits=logits), observed=1 * (x[:, 0] > 0))

    def record_thread(*arguments):
        thread_names.add(threading.current_thread().name)
        run_steps(*arguments)

    monkeypatch.setattr("upix.graph.runtime.interpreter.run_steps", record_thread)
    with apply_numerical_settings():
        joint, results = Registry(regression()).follow(()).densities.joint, []
        for count in (1, 3):
            monkeypatch.setattr("upix.devices.threads.get_core_count", lambda count=count: count)
            results.append(joint(positions))
    np.testing.assert_array_equal(*results)
    assert len(thread_names) > 1


@model
def solver(observed, noise):
    """The loop takes exp(x² / 8) trips, and so never ends far out in the prior's tail."""
    x = sample("x", dist.Normal())
    _, solution = jax.lax.while_loop(
        lambda state: state[0] < jnp.exp(x**2 / 8), lambda state: (state[0] + 1, x), (0.0, x)
    )
    sample("y", dist.Normal(solution, noise), observed=observed)


@pytest.mark.parametrize("observed", [1.0, 6.5], ids=["typical", "past the first truncation"])
def test_a_solver_is_not_run_where_the_prior_is_negligible(observed):
    result = upix.infer(solver(observed, 0.1), tolerance=0.02)
    assert observed > 1 or result.slps[0].diagnostics["route"] == "external"
    assert_evidence(result, stats.norm.logpdf(observed, 0, np.hypot(1, 0.1)))
    assert_within(result.mean("x"), observed / 1.01, 0.04 * 0.1)


def test_a_costly_density_with_two_modes_in_few_dimensions_is_not_annealed():
    y = np.random.default_rng(1).normal(4.0, 1.0, 20_000)

    @model
    def squared():
        x = sample("x", dist.Normal(1.0, 2.0))
        sample("y", dist.Logistic(x**2, 0.55), observed=y)

    grid = np.linspace(1.97, 2.03, 61)
    log_likelihood = stats.logistic.logpdf(y, grid[:, None] ** 2, 0.55).sum(axis=1)
    log_joint = special.logsumexp(log_likelihood + stats.norm.logpdf([grid, -grid], 1, 2), axis=1)
    result = upix.infer(squared(), tolerance=0.05)
    assert result.slps[0].diagnostics["route"] == "costly"
    assert_evidence(result, special.logsumexp(log_joint) + np.log(grid[1] - grid[0]))
    values, weights = result.draws("x")
    assert_within(weights @ (values > 0), special.softmax(log_joint)[0], 0.05)
