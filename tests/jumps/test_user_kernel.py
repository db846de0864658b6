"""A user's kernel as a further move of chains with derived jumps."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_pmf, assert_within
from upix import dist, model, sample
from upix.api import log_sum
from upix_jumps import RJMCMCDCC
from upix_jumps.tempered.slp_table import Member
from upix_kernels import RW, Gibbs
from upix_mcmc import MCMCStep, MCMCSteps

TOLERANCE, DRAW_COUNT, OBSERVATION = 0.03, 6, 3.0


@model
def combined():
    """A simplex, a latent that is integrated out, and a discrete one that is summed out."""
    k = sample("k", dist.DiscreteUniform(1, 3))
    weights = sample("weights", dist.Dirichlet(jnp.full(k + 1, 2.0)))
    sample("first", dist.Categorical(weights).expand([DRAW_COUNT]), observed=np.zeros(6, int))
    terms = sample("terms", dist.Normal(jnp.zeros(k), 1.0))
    offset = sample("offset", dist.Bernoulli(0.5))
    sample("y", dist.Normal(terms.sum() + offset, 1.0), observed=OBSERVATION)
    upix.deterministic("weight", weights[0])


def compute_posterior():
    """Return the probabilities of [k, offset], and the mean of the first weight."""
    k = np.arange(1, 4)[:, None]
    joint = special.beta(2 + DRAW_COUNT, 2 * k) / special.beta(2, 2 * k)
    joint = joint * stats.norm.pdf(OBSERVATION, [0, 1], np.sqrt(k + 1))
    joint /= joint.sum()
    return joint, (joint * (2 + DRAW_COUNT) / (2 + DRAW_COUNT + 2 * k)).sum()


@dataclass(frozen=True)
class CountingRW(RW):
    paths: set = field(default_factory=set, compare=False)

    def step(self, target, *arguments):
        self.paths.add(target.slp.path)
        return super().step(target, *arguments)


def get_weight_conditional(values):
    return dist.Dirichlet(jnp.full(values["k"] + 1, 2.0).at[0].add(DRAW_COUNT))


def test_chains_with_a_kernel_match_the_closed_form():
    kernel = MCMCSteps(
        MCMCStep("weights", Gibbs(get_weight_conditional)),
        MCMCStep("terms", walk := CountingRW()),
        MCMCStep("offset", Gibbs()),
    )
    result = upix.infer(combined(), method="rjmcmc", kernel=kernel, tolerance=TOLERANCE)
    assert result.converged
    assert "round_trips" in result.slps[0].diagnostics
    assert len(walk.paths) == 3
    joint, weight = compute_posterior()
    assert_pmf(result, "k", dict(enumerate(joint.sum(axis=1), 1)), TOLERANCE)
    assert_pmf(result, "offset", dict(enumerate(joint.sum(axis=0))), TOLERANCE)
    assert_within(result.mean("weight"), weight, 2 * TOLERANCE * result.sd("weight"))


def test_a_model_without_a_count_runs_the_kernel_in_each_slp():
    @model
    def either():
        scale = 2.0 if sample("wide", dist.Bernoulli(0.5)) else 1.0
        sample("y", dist.Normal(sample("x", dist.Normal(0.0, scale)), 1.0), observed=OBSERVATION)

    result = RJMCMCDCC(either(), kernel=RW(), verbose=0, tolerance=TOLERANCE).run(0)
    assert "round_trips" not in result.slps[0].diagnostics
    evidences = stats.norm.pdf(OBSERVATION, 0, np.sqrt([2, 5]))
    assert_pmf(result, "wide", dict(enumerate(evidences / evidences.sum())), TOLERANCE)


@pytest.mark.parametrize("seed", range(5))
def test_changes_give_the_positions_and_keep_the_sum_of_a_simplex(seed):
    rng = np.random.default_rng(seed)
    member = Member(np.array([1, 2, 3, 6]), np.array([-1, 4, 4, -1]), np.ones(7, bool))
    values, positions = rng.normal(0.0, 3.0, (10, 7)), rng.normal(0.0, 3.0, (10, 4))
    moved = values + member.compute_changes(values, positions)
    np.testing.assert_allclose(member.get_positions(moved), positions)
    np.testing.assert_allclose(log_sum(moved[:, 2:5], 1), log_sum(values[:, 2:5], 1))
    np.testing.assert_array_equal(moved[:, [0, 5]], values[:, [0, 5]])
