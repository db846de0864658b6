"""`upix.call_external`: its arguments, its calls and its errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import upix
from checks import assert_evidence, assert_within
from upix import ModelError, call_external, deterministic, dist, factor, model, sample
from upix.analysis import Replayer
from upix.api import Registry
from upix.graph import Program, record, variable
from upix.plugins.task import apply_numerical_settings

DESIGN = np.array([[1.0, 0.5], [1.0, -1.0], [1.0, 2.0]])
Y = np.array([0.9, -0.4, 1.6])


@model
def regression(predict, batched=False):
    beta = sample("beta", dist.Normal(0, 1).expand([sample("k", dist.DiscreteUniform(0, 2))]))
    mean = call_external(predict, beta, DESIGN, shape=3, batched=batched)
    sample("y", dist.Normal(deterministic("mean", mean), 1), observed=Y)


def predict(beta, design):
    assert type(beta) is type(design) is np.ndarray
    return beta @ design[:, : beta.shape[-1]].T


def compute_log_evidence():
    covariances = (np.eye(3) + DESIGN[:, :k] @ DESIGN[:, :k].T for k in range(3))
    return np.log(np.mean([stats.multivariate_normal(cov=x).pdf(Y) for x in covariances]))


@pytest.mark.parametrize("batched", [False, True])
def test_evidence_with_no_repeated_call_and_no_compilation(batched):
    points = []

    def record_call(beta, design):
        assert beta.ndim == 1 + batched
        points.extend(row.tobytes() for row in np.atleast_2d(beta))
        return predict(beta, design)

    result = upix.infer(regression(record_call, batched), tolerance=0.03, executor="serial")
    assert_evidence(result, compute_log_evidence())
    assert len(set(points)) == len(points) == result.external_call_count
    assert result.seconds["compile"] == 0
    assert f"{len(points):,} external calls" in str(result)


@pytest.mark.parametrize("method", ["auto", "mcmc"])
def test_no_call_outside_supports_guards_and_constraints(method):
    def compute_log_likelihood(count, parameters):
        assert count >= 0
        assert 0 < parameters["x"] < 2
        return -parameters["x"] * count

    @model
    def constrained():
        count, x = sample("count", dist.Poisson(1.0)), sample("x", dist.Normal(0, 1))
        factor("bound", jnp.where(x < 2, 0.0, -jnp.inf))
        if x > 0:
            factor("likelihood", call_external(compute_log_likelihood, count, {"x": x}))

    inside = integrate.quad(lambda x: stats.norm.pdf(x) * np.exp(np.expm1(-x)), 0, 2)[0]
    result = upix.infer(constrained(), method=method, tolerance=0.05)
    assert_within(result.slp("x > 0").weight, inside / (inside + 0.5), result.slps[0].weight_se)


@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.integers(1, 3), st.integers(1, 4), st.booleans(), st.booleans())
def test_vmap_and_xla_agree_with_a_plain_loop(row_count, size, batched, compiled):
    def compute_sums(x):
        return np.cumsum(x, axis=-1)

    def map_rows(x):
        return jax.vmap(lambda row: call_external(compute_sums, row, shape=size, batched=batched))(
            x
        )

    x = variable("x", (row_count, size), float)
    batch = 2.0**40 + np.random.default_rng(size).normal(size=(3, row_count, size))
    with apply_numerical_settings():
        (actual,) = Program([x], [record(map_rows, x)])(batch, compiled=compiled)
    np.testing.assert_array_equal(actual, batch.cumsum(-1))


def test_reweighting_to_another_prior_makes_no_call():
    points = []

    def compute_log_likelihood(x):
        points.append(x)
        return -(x**2) / 2

    @model
    def program(sd):
        factor("likelihood", call_external(compute_log_likelihood, sample("x", dist.Normal(0, sd))))

    result = upix.infer(program(2.0), tolerance=0.03, executor="serial")
    assert_evidence(result.reweight(program(1.5)), -np.log(1 + 1.5**2) / 2)
    assert len(points) == result.external_call_count


def test_a_replay_agrees_with_staging():
    coordinates = {"k": [2.0], "beta": [0.3, -0.2]}
    with apply_numerical_settings():
        assert Replayer(Registry(regression(predict))).verify(lambda x: coordinates[x.name])


def test_results_are_not_memoized_between_runs():
    offset = np.zeros(3)
    program = regression(lambda beta, design: predict(beta, design) + offset)
    before = upix.simulate(program, draws=20).mean("mean")
    offset += 1
    np.testing.assert_allclose(upix.simulate(program, draws=20).mean("mean"), before + 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda beta, design: design[5], r"raised IndexError.*The call was <lambda>\(array"),
        (lambda beta, design: np.full(3, np.sqrt(beta.sum())), r"NaN.*<lambda>\(array\(\[ ?-?\d"),
        (lambda beta, design: design, r"returned shape \(3, 2\).*\(3,\)"),
        (lambda beta, design: None, "must return real numbers, not"),
    ],
)
def test_a_failure_names_the_arguments_and_the_line(function, message):
    with pytest.raises(ModelError, match=message) as raised:
        upix.infer(regression(function))
    assert "mean = call_external(" in str(raised.value)


def test_numpy_on_a_sampled_value_points_to_call_external():
    @model
    def program():
        factor("f", np.convolve(sample("x", dist.Normal(0, 1).expand([3])), np.ones(2)))

    with pytest.raises(ModelError, match=r"upix\.call_external"):
        upix.infer(program())
