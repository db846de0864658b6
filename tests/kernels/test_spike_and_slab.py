"""Spike and slab: indicators move together with the coefficients that they mask."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, model, sample
from upix.api import HostBackend, Meter, Registry, Target, TracedBackend
from upix.plugins.task import apply_numerical_settings
from upix_kernels.spike_and_slab import SpikeAndSlab, find_indicator_pairs

PREDICTOR_COUNT, SLAB_SCALE, TOLERANCE = 10, 10.0, 0.025
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, PREDICTOR_COUNT)) + 0.7 * RNG.normal(size=(60, 1))
Y = RNG.normal(X[:, :3] @ [1.0, 0.5, -0.45])


@model
def selection(gate=lambda is_included: is_included):
    is_included = sample("is_included", dist.Bernoulli(0.3).expand([PREDICTOR_COUNT]))
    slopes, level = (
        sample("slopes", dist.Normal(0, SLAB_SCALE).expand([PREDICTOR_COUNT])),
        sample("level", dist.Normal()),
    )
    sample("y", dist.Normal(level + X @ (gate(is_included) * slopes)), observed=Y)


@pytest.mark.parametrize(
    ("gate", "count"),
    [(lambda x: x, PREDICTOR_COUNT), (lambda x: 1 - x, PREDICTOR_COUNT), (lambda x: 1 + x, 0)],
)
def test_each_indicator_is_paired_with_the_coefficient_that_it_masks(gate, count):
    with apply_numerical_settings():
        pairs = find_indicator_pairs(Registry(selection(gate), 1).follow(()))
    np.testing.assert_array_equal(pairs, np.add.outer(np.arange(count), [0, PREDICTOR_COUNT]))


@pytest.mark.parametrize("method", ["mcmc", pytest.param("auto", marks=pytest.mark.slow)])
def test_inclusion_probabilities_under_a_wide_slab(method):
    subsets = np.array(list(itertools.product([False, True], repeat=PREDICTOR_COUNT)))
    covariances = (np.eye(len(X)) + 1 + SLAB_SCALE**2 * X[:, s] @ X[:, s].T for s in subsets)
    log_joint = [
        -(Y @ np.linalg.solve(c, Y) + np.linalg.slogdet(2 * np.pi * c)[1]) / 2 for c in covariances
    ]
    log_joint += stats.bernoulli(0.3).logpmf(subsets).sum(axis=1)
    result = upix.infer(selection(), method=method, tolerance=TOLERANCE)
    assert_within(result.mean("is_included"), special.softmax(log_joint) @ subsets, TOLERANCE)
    if method == "auto":
        assert_evidence(result, special.logsumexp(log_joint))
    else:
        assert result.slps[0].diagnostics["steps"] < 200


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_non_gaussian_target_is_invariant(is_traced):
    @model
    def count():
        effect = sample("is_included", dist.Bernoulli(0.5)) * sample(
            "slope", dist.Laplace(0.0, 2.0)
        )
        sample("y", dist.Binomial(5, logits=effect), observed=5)

    rng, grid, chain_count = np.random.default_rng(1), np.linspace(-30, 30, 60_001), 4000
    joint = stats.laplace(0, 2).pdf(grid) * special.expit(np.outer([0, 1], grid)) ** (5 * 0.5)
    joint /= joint.sum()
    is_included, grid_indices = np.divmod(
        rng.choice(joint.size, chain_count, p=joint.ravel()), len(grid)
    )
    with apply_numerical_settings():
        slp, kernel = Registry(count(), 1).follow(()), SpikeAndSlab()
        target = Target.of(slp, Meter()).at(0.5)
        start = target.evaluate(np.column_stack([is_included, grid[grid_indices]]))
        state = kernel.init(target, start)

        def run_steps(target, start, state, backend):
            return backend.fori_loop(
                8,
                lambda _, x, inner_backend: kernel.step(target, x, state, inner_backend, 0.0)[0],
                start,
            )

        if is_traced:
            traced = target.trace()
            end = jax.jit(lambda *x: run_steps(traced, *x, TracedBackend(np.uint64(0))))(
                start, state
            )
        else:
            end = run_steps(target, start, state, HostBackend(rng))
    is_included, slopes = np.asarray(end.position).T
    assert (slopes != start.position[:, 1]).mean() > 0.9
    for value, threshold in itertools.product([0, 1], [-1.0, 1.0, 4.0, 30.0]):
        expected = joint[value] @ (grid < threshold)
        actual = np.mean((is_included == value) & (slopes < threshold))
        assert_within(actual, expected, np.sqrt(expected * (1 - expected) / chain_count))
