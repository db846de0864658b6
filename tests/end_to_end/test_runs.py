"""The guarantees of a run besides its estimates: limits, seeds, caching and terminal output."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import known
import upix
from checks import assert_evidence, assert_within
from upix import ConvergenceWarning, deterministic, dist, factor, model, sample


@model
def lengths():
    k = sample("k", dist.Poisson(2.0))
    x = sample("x", dist.Normal(jnp.zeros(k), 1))
    if k:
        deterministic("first", x[0])
    sample("y", dist.Normal(x.sum(), 1), observed=1.0)


def test_a_seed_fixes_the_answer():
    values = [upix.infer(lengths(), seed=s).log_evidence for s in (1, 1, 2, jax.random.key(1))]
    assert values[0] == values[1]
    assert len(set(values)) == 3


def test_results_are_ordered_normalised_and_per_slp_where_shapes_differ():
    result = upix.infer(lengths())
    weights = [slp.weight for slp in result.slps]
    assert weights == sorted(weights, reverse=True)
    assert sum(weights) == pytest.approx(1)
    assert result.exists("first") == pytest.approx(1 - result.pmf("k")[0])
    assert result.draws("first")[1].sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="per SLP"):
        result.draws("x")


def test_the_draws_meet_the_tolerance():
    weights = upix.infer(known.change_point()[0], tolerance=0.004).draws("rise")[1]
    assert 1 / (weights @ weights) >= 0.25 / 0.004**2


def test_max_slps_returns_a_partial_result_with_the_unexplored_mass():
    with pytest.warns(ConvergenceWarning, match=r"max_slps=3.*unopened"):
        result = upix.infer(lengths(), max_slps=3)
    joint = stats.poisson.pmf(np.arange(30), 2) * stats.norm.pdf(1, 0, np.sqrt(np.arange(1, 31)))
    opened = [int(slp.label.removeprefix("k=")) for slp in result.slps]
    assert (len(opened), result.converged) == (3, False)
    assert result.unopened_prior_mass == pytest.approx(1 - stats.poisson.pmf(opened, 2).sum())
    assert_within(
        result.unexplored, 1 - joint[opened].sum() / joint.sum(), result.log_evidence_se / 4
    )


def test_a_search_cut_off_while_the_evidence_rises_has_not_converged():
    with pytest.warns(ConvergenceWarning, match="max_slps"):
        assert not upix.infer(known.tail_count()[0], max_slps=12, tolerance=0.4).converged


def test_max_seconds_returns_a_partial_result():
    with pytest.warns(ConvergenceWarning, match="max_seconds.*standard error"):
        result = upix.infer(known.change_point()[0], tolerance=1e-7, max_seconds=0.2)
    assert not result.converged
    assert_evidence(result, known.change_point()[1])


def test_overlong_paths_of_little_mass_stay_unexplored():
    def program():
        iterations = 0
        while sample(f"go_{iterations}", dist.Bernoulli(0.3)):
            iterations += 1

    result = upix.infer(model(program)(), max_decisions=6)
    assert len(result.slps) == 6
    assert result.unexplored == pytest.approx(0.3**6)
    assert result.log_evidence == pytest.approx(0, abs=1e-12)


def test_a_nan_gradient_falls_back_to_gradient_free_moves():
    def program():
        x = sample("x", dist.Normal(jnp.zeros(8), 1))
        factor("masked", jnp.where(x > 99, jnp.sqrt(-x * x - 1), 0))
        sample("y", dist.Normal(x, 0.05), observed=np.ones(8))

    assert_evidence(upix.infer(model(program)()), 8 * stats.norm.logpdf(1, 0, np.hypot(1, 0.05)))
    with pytest.raises(upix.ModelError, match="gradient is NaN"):
        upix.infer(model(program)(), method="anneal", kernel="hmc")


@pytest.mark.parametrize(
    ("prior", "likelihood", "value", "log_evidence"),
    [
        (dist.Poisson(5.0), lambda n: dist.Binomial(n, 0.5), 25, stats.poisson.logpmf(25, 2.5)),
        (
            dist.Beta(0.05, 0.05),
            lambda p: dist.Binomial(99, p),
            99,
            stats.betabinom.logpmf(99, 99, 0.05, 0.05),
        ),
        (dist.Gamma(0.001, 1.0), dist.Poisson, 3, stats.nbinom.logpmf(3, 0.001, 0.5)),
    ],
    ids=["support beyond the prior", "mass at a rounded edge", "prior that underflows"],
)
def test_annealing_loses_no_mass_at_the_edges(prior, likelihood, value, log_evidence):
    program = model(lambda: sample("y", likelihood(sample("x", prior)), observed=value))
    assert_evidence(upix.infer(program(), method="anneal"), log_evidence)


def test_new_data_of_the_same_shape_compile_nothing():
    @model
    def program(y):
        # A running maximum is not interpreted, so it must be compiled.
        x = sample("x", dist.Normal(jnp.zeros(2), 1))
        sample("y", dist.Normal(jax.lax.cummax(x + y), 1), observed=y)

    assert upix.infer(program(np.array([0.1, 0.4]))).seconds["compile"] > 0
    assert upix.infer(program(np.array([0.3, 0.7]))).seconds["compile"] == 0


def test_progress_shows_on_a_terminal_only(capfd, monkeypatch):
    upix.infer(lengths())
    assert capfd.readouterr() == ("", "")

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    upix.infer(lengths(), progress=False)
    assert not terminal.getvalue()
    upix.infer(lengths())
    assert "tolerance 0.01" in terminal.getvalue()
