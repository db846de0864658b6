"""Marginalization of the discrete sites of mixed models, and their conditional sampling."""

import itertools
import pickle

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, factor, model, plate, sample
from upix.api import Draws, Registry
from upix.graph import ancestors
from upix_exact import SummedOut, drawn_back, summed_out
from upix_kernels import AutoKernel
from upix_methods import Anneal

TRANSITIONS = np.array([[0.8, 0.2], [0.3, 0.7]])


@model
def mixture(y):
    shift = sample("shift", dist.Normal(2.0, 1.0))
    with plate("data", len(y)):
        labels = sample("labels", dist.Categorical(np.array([0.3, 0.7])))
        sample("y", dist.Normal(jnp.stack([0.0, shift])[labels], 1.0), observed=y)


@model
def looped_chain(y):
    shift, state = sample("shift", dist.Normal(2.0, 1.0)), 0
    for t, value in enumerate(y):
        state = sample(f"z{t}", dist.Categorical(jnp.asarray(TRANSITIONS)[state]))
        sample(f"y{t}", dist.Normal(shift * state, 1.0), observed=value)


@model
def array_chain(y):
    shift = sample("shift", dist.Normal(2.0, 1.0))
    z = sample("z", dist.Bernoulli(0.5).expand([len(y)]))
    factor("moves", jnp.log(2 * TRANSITIONS)[jnp.append(0, z[:-1]), z])
    sample("y", dist.Normal(shift * z, 1.0), observed=y)


def make_data(count):
    return np.random.default_rng(count).normal(1.0, 1.5, count)


def get_single_slp(program):
    return Registry(program).follow([])


def run_forward_algorithm(y, shift):
    log_alpha = np.array([0.0, -np.inf])
    for value in y:
        log_alpha = special.logsumexp(log_alpha[:, None] + np.log(TRANSITIONS), 0)
        log_alpha += stats.norm.logpdf(value, [0.0, shift])
    return special.logsumexp(log_alpha)


@pytest.mark.parametrize("chain", [looped_chain, array_chain])
@pytest.mark.parametrize("length", [1, 2, 37])
def test_marginalized_hmm_matches_forward_algorithm(chain, length):
    y = make_data(length)
    marginal = summed_out(get_single_slp(chain(y)))
    assert [site.name for site in marginal.latents] == ["shift"]
    _, (likelihood,), gradient = marginal.densities.gradient(np.array([[1.5]]), np.ones(1))
    assert likelihood == pytest.approx(run_forward_algorithm(y, 1.5), abs=1e-10)
    derivative = (run_forward_algorithm(y, 1.5001) - run_forward_algorithm(y, 1.4999)) / 2e-4
    assert gradient.item() == pytest.approx(derivative + 0.5, abs=1e-5)


@pytest.mark.parametrize("program", [mixture, looped_chain, array_chain])
def test_graph_size_is_sublinear_in_data_size(program):
    slps = (summed_out(get_single_slp(program(make_data(count)))) for count in (20, 200))
    small, large = (len(ancestors(slp.densities.joint.outputs)) for slp in slps)
    assert large < 2 * small


def test_states_are_sampled_from_their_joint_conditional():
    y, count = make_data(3), 20_000
    shifts = np.repeat([0.5, 3.0], count)
    draws = Draws({"shift": shifts}, np.full(2 * count, 0.5 / count))
    z = drawn_back(get_single_slp(array_chain(y)), draws).values["z"]
    states = np.array(list(itertools.product([0, 1], repeat=3)))
    for shift, samples in zip([0.5, 3.0], np.split(z, 2), strict=True):
        transitions = TRANSITIONS[np.c_[[0] * 8, states[:, :-1]], states]
        expected = transitions * stats.norm.pdf(y, shift * states)
        expected = expected.prod(1) / expected.prod(1).sum()
        actual = np.bincount(samples @ [4, 2, 1], minlength=8) / count
        assert_within(actual, expected, np.sqrt(expected / count))


def test_mixture_matches_quadrature():
    y, grid = make_data(150), np.linspace(-3.0, 7.0, 4001)
    parts = 0.3 * stats.norm.pdf(y), 0.7 * stats.norm.pdf(y, grid[:, None])
    log_joint = np.log(sum(parts)).sum(1) + stats.norm.logpdf(grid, 2.0)
    result = upix.infer(mixture(y), progress=False)
    assert result.slps[0].diagnostics["summed_out"] == 1
    assert_evidence(result, special.logsumexp(log_joint) + np.log(grid[1] - grid[0]))
    expected = special.softmax(log_joint) @ (parts[1] / sum(parts))
    assert_within(result.mean("labels")[:10], expected[:10], 0.01)


def test_sites_needed_by_priors_or_guards_and_costly_sites_are_retained():
    @model
    def program():
        spike = sample("spike", dist.Bernoulli(0.5))
        x = sample("x", dist.Normal(0.0, 0.1 + spike))
        side = sample("side", dist.Bernoulli(0.5))
        votes = sample("votes", dist.Bernoulli(0.5).expand([30]))
        count = sample("count", dist.Poisson(3.0))
        label = sample("label", dist.Bernoulli(0.5))
        if x > side:
            sample("y", dist.Normal(x + votes.sum(), 1.0), observed=10.0)
            sample("z", dist.Normal(x * label + count, 1.0), observed=1.0)

    slp = Registry(program()).follow([1])
    retained = {site.name for site in summed_out(slp).latents}
    assert {site.name for site in slp.latents} - retained == {"label"}


def test_indicators_fixed_by_the_path_are_removed():
    @model
    def program():
        use = sample("use", dist.Bernoulli(0.3).expand([2]))
        x = sample("x", dist.Normal(0.0, 1.0 + use[0]))
        sample("y", dist.Normal(x + sum(1.0 for j in range(2) if use[j]), 1.0), observed=2.0)

    marginal = summed_out(Registry(program()).follow([1, 0]))
    assert [site.name for site in marginal.latents] == ["x"]
    result = upix.infer(program(), method=SummedOut(Anneal()), progress=False)
    use = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    joint = stats.bernoulli.pmf(use, 0.3).prod(1)
    joint *= stats.norm.pdf(2.0, use.sum(1), np.hypot(1.0, 1.0 + use[:, 0]))
    assert_evidence(result, np.log(joint.sum()))
    assert_within(result.mean("use"), joint @ use / joint.sum(), 0.01)


def test_invalid_parameter_under_one_label_raises():
    @model
    def program():
        x = sample("x", dist.Normal())
        label = sample("label", dist.Bernoulli(0.5))
        sample("y", dist.Normal(x, 1.0 - 2 * label), observed=1.0)

    with pytest.raises(upix.ModelError, match="'y' has an invalid scale"):
        upix.infer(program(), method=SummedOut(Anneal()), progress=False)


def test_marginalized_slp_is_picklable():
    marginal = summed_out(get_single_slp(mixture(make_data(5))))
    copy, point = pickle.loads(cloudpickle.dumps(marginal)), np.array([[0.3]])
    assert copy.densities.joint(point) == marginal.densities.joint(point)


def test_labels_of_multivariate_normals_in_nested_plates_with_a_mask():
    y = np.random.default_rng(0).normal(size=(4, 3, 2))
    mask = np.arange(12).reshape(4, 3) % 5 > 0
    covs = np.array([[[1.0, 0.5], [0.5, 1.0]], [[2.0, 0.0], [0.0, 0.3]]])

    @model
    def program():
        spread = sample("spread", dist.Exponential(1.0))
        with plate("groups", 3):
            label = sample("label", dist.Bernoulli(0.3))
            with plate("members", 4):
                noise = dist.MultivariateNormal(jnp.zeros(2), (spread * covs)[label])
                sample("y", noise.mask(mask), observed=np.where(mask[..., None], y, np.nan))

    log_probs = [(stats.multivariate_normal.logpdf(y, cov=1.5 * x) * mask).sum(0) for x in covs]
    expected = np.logaddexp(np.log(0.7) + log_probs[0], np.log(0.3) + log_probs[1]).sum()
    (actual,) = summed_out(get_single_slp(program())).densities.likelihood(np.array([1.5]))
    assert actual.item() == pytest.approx(expected, abs=1e-10)


def test_discrete_kernel_disables_marginalization():
    y = make_data(30) + 4
    result = upix.infer(mixture(y), kernel=AutoKernel(), tolerance=0.1, progress=False)
    assert "anneal" in result.slps[0].diagnostics["method"]
    assert "summed_out" not in result.slps[0].diagnostics
