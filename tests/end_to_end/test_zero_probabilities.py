"""An outcome of probability zero is never taken, so the model may be invalid beyond it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from checks import assert_evidence, assert_pmf
from upix import dist, infer, model, sample
from upix.api import Registry


@pytest.mark.parametrize(
    "create_prior",
    [
        dist.Bernoulli,
        lambda p: dist.Binomial(1, p),
        lambda p: dist.Categorical(jnp.array([1 - p, p])),
    ],
)
def test_a_loop_ends_where_its_stopping_probability_is_one(create_prior):
    @model
    def stages():
        stage = 0
        while not sample(f"stop_{stage}", create_prior([0.5, 0.5, 1.0][stage])):
            stage += 1
        return stage

    result = infer(stages())
    assert result.pmf("return") == pytest.approx({0: 0.5, 1: 0.25, 2: 0.25})
    assert len(result.slps) == 3
    assert max(len(slp.path) for slp in result.slps) == 2


def test_a_birth_death_chain_does_not_go_below_zero():
    @model
    def chain():
        birth_rate, size = sample("birth_rate", dist.Uniform(1, 2)), 0
        for step in range(2):
            is_birth = sample(f"is_birth_{step}", dist.Bernoulli(birth_rate / (birth_rate + size)))
            size += 1 if is_birth else -1
        return size

    result, death_probability = infer(chain()), np.log(3 / 2)
    assert_evidence(result, 0.0)
    assert_pmf(result, "return", {0: death_probability, 2: 1 - death_probability})


def test_data_do_not_revive_an_impossible_outcome():
    @model
    def switches():
        first = sample("first", dist.Bernoulli(0.5))
        second = sample("second", dist.Bernoulli(0.5 * first).expand([2]).to_event())
        third = sample("third", dist.Bernoulli(1.0 * first))
        sample("y", dist.Normal(100.0 * (first - third), 1.0), observed=-100.0)
        return (third != first) | (second > first).any()

    assert infer(switches()).mean("return") == 0


@pytest.mark.parametrize("prior", [dist.Bernoulli(0.3), dist.Bernoulli(1.0), dist.Poisson(2.0)])
def test_stacked_discrete_latents_have_their_total_log_mass(prior):
    site_count = 40

    @model
    def indicators():
        for index in range(site_count):
            sample(f"z_{index}", prior)

    with jax.enable_x64(True):
        slp = Registry(indicators()).follow(())
        log_prior, _ = slp.densities.joint(np.ones((1, site_count)))
    assert log_prior == pytest.approx(site_count * float(prior.log_prob(1)), abs=1e-4)
