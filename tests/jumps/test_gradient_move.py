"""The gradients of the chains against finite differences, and a run that needs them."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_pmf
from upix import dist, model, sample
from upix.api import Meter, Registry, run_with_values
from upix.plugins.task import apply_numerical_settings
from upix_jumps.tempered import kernel
from upix_jumps.tempered.ensemble import Ensemble
from upix_jumps.tempered.selection import choose_family, create_family

Y = np.random.default_rng(0).normal(size=40)


@model
def mixture():
    k = sample("k", dist.DiscreteUniform(1, 7))
    weights = sample("weights", dist.Dirichlet(jnp.ones(k)))
    parts = dist.Cauchy(sample("means", dist.Normal(jnp.zeros(k))), sample("s", dist.LogNormal()))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), parts), observed=Y)


@model
def branches():
    mean = 0.0
    for index in range(10):
        if sample(f"use_{index}", dist.Bernoulli(0.5)):
            mean += sample(f"term_{index}", dist.Gamma(2.0, 4.0))
    sample("y", dist.Cauchy(mean), observed=Y)


@pytest.mark.parametrize("program", [mixture, branches])
def test_gradient_matches_finite_differences(program):
    rng, meter = np.random.default_rng(0), Meter()
    with apply_numerical_settings():
        slp = run_with_values(Registry(program()), {}, rng)[0]
        choice = choose_family(slp, rng)

        def create_test_family(layout):
            return create_family(slp, choice, set(), meter, rng, layout)

        (ensemble := Ensemble(None, create_test_family, choice.growth, {}, meter, rng)).start(32)
        family, is_needed = ensemble.family, np.ones(32, bool)
        values = ensemble.kernel.round_values(np.nan_to_num(ensemble.get_values()[0]))
        step = 1e-6 * rng.normal(size=values.shape) * ~family.layout.is_discrete
        assert family.is_differentiable
        gradient, is_active = family.differentiate(values)
        above, below = (family.evaluate(values + x, is_needed)[0] for x in (step, -step))
    actual = np.where(is_active, gradient * step, 0.0).sum(axis=1)
    np.testing.assert_allclose(actual, (above - below) / 2, rtol=1e-4, atol=1e-9)


def test_strongly_correlated_latents_get_gradient_moves(monkeypatch):
    """The walk has steps of 0.05, so a coordinate's neighbours nearly fix it."""
    follow_gradient, calls = kernel.follow_gradient, []

    def record_call(context, backend):
        calls.append(context.variant)
        return follow_gradient(context, backend)

    monkeypatch.setattr(kernel, "follow_gradient", record_call)

    @model
    def walk():
        used = [sample(f"use_{index}", dist.Bernoulli(0.5)) for index in range(2)]
        state = sample("state_0", dist.Normal())
        for index in range(1, 8):
            state = sample(f"state_{index}", dist.Normal(state, 0.05))
        for index, flag in enumerate(used):
            if flag:
                state += sample(f"shift_{index}", dist.Normal())
        sample("y", dist.Normal(state, 1.0), observed=3.0)

    logs = stats.norm.logpdf(3.0, 0, np.sqrt(2 + 7 * 0.05**2 + np.array([0, 1, 1, 2]))) - np.log(4)
    result = upix.infer(walk(), method="rjmcmc", estimator="bridge", tolerance=0.04)
    assert calls
    assert_evidence(result, special.logsumexp(logs))
    assert_pmf(result, "use_0", {1: special.softmax(logs)[2:].sum()}, 0.04)
