"""Ways of writing models that NumPyro's own examples use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, model, sample
from upix.graph import Program, record, variable


@model
def autoregression(y, forecast_length=0):
    drift = sample("drift", dist.Normal(0, 1))

    def step(last, _):
        value = sample("y", dist.Normal(last + drift, 1))
        return value, value

    with handlers.condition(data={"y": y}):
        scan(step, 0.0, None, length=len(y) + forecast_length)


def test_a_condition_around_a_scan_observes_its_steps_and_leaves_the_rest_to_forecast():
    y = np.array([1.0, 2.5, 3.0])
    result = upix.infer(autoregression(y), estimator="prior")
    assert result.names == ["drift"]
    assert_evidence(result, stats.multivariate_normal(cov=np.eye(3) + 1).logpdf(np.diff([0, *y])))
    forecast = result.predict(autoregression(y, forecast_length=2))
    assert_within(forecast.mean("y"), [*y, 3.75, 4.5], np.sqrt(3 * (1 / 4000 + 1 / 2500)))


@pytest.mark.parametrize(
    "create_distribution",
    [
        lambda: dist.Binomial(np.array([3, 9]), logits=0.5),
        lambda: dist.BetaBinomial(2.0, 3.0, 7),
        lambda: dist.Multinomial(np.array([4, 9]), np.array([0.2, 0.3, 0.5])),
        lambda: dist.Multinomial(6, logits=jnp.array([[0.0, 1.0], [2.0, 0.0]])),
        lambda: dist.DirichletMultinomial(np.array([1.0, 2.0, 4.0]), 8),
        lambda: dist.GammaPoisson(6.0, 2.0),
        lambda: dist.NegativeBinomial2(3.0, 4.0),
        lambda: dist.NegativeBinomialProbs(5.0, 0.3),
        lambda: dist.NegativeBinomialLogits(5.0, -0.5),
        lambda: dist.ZeroInflatedPoisson(0.3, 4.0),
    ],
)
def test_count_families_are_drawn_with_their_moments(create_distribution):
    runs = upix.simulate(model(lambda: sample("x", create_distribution()))(), draws=20_000)
    values = runs.draws("x")[0]
    with jax.enable_x64(True):
        mean, variance = (
            np.asarray(create_distribution().mean),
            np.asarray(create_distribution().variance),
        )
    assert_within(values.mean(0), mean, np.sqrt(variance / len(runs)))
    squares = (values - mean) ** 2
    assert_within(squares.mean(0), variance, squares.std(0) / np.sqrt(len(runs)))


def test_log_beta_and_its_gradient_match_scipy():
    a, b = np.exp(np.random.default_rng(0).uniform(-12, 12, (2, 500)))
    a[:2], b[:2] = [2.0, 3.0], [2.0, 1e15]
    with jax.enable_x64(True):
        inputs = [variable(name, (), np.float64) for name in "ab"]
        program = Program(inputs, [record(jax.scipy.special.betaln, *inputs)])
        (values,) = program(a, b)
        gradients = jax.jit(jax.vmap(jax.grad(lambda a, b: program.trace(a, b)[0])))(a, b)
    np.testing.assert_allclose(values, special.betaln(a, b), rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(gradients, special.psi(a) - special.psi(a + b), rtol=1e-8, atol=1e-6)
