"""Group updates leave the posterior invariant, and decorrelate from their initial state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from checks import assert_within
from upix import dist, model, plate, sample
from upix.api import HostBackend, Meter, Registry, Target, TracedBackend
from upix_blocks import Blockwise, Local, structured
from upix_kernels import AGESS, HMC, RW, Gibbs, Tempering

GROUPS, DRAWS = 32, 256
RNG = np.random.default_rng(0)
#: The groups' scales differ a thousandfold, so no one step size serves them all.
NOISE = np.geomspace(0.003, 3.0, GROUPS)
Y, TIMES = RNG.normal(size=(2, GROUPS)), np.array([[1.0], [2.0]])
COUNTS = RNG.poisson(2.0, GROUPS)


def get_slp(function):
    return Registry(model(function)(), 100).follow(())


def lines():
    shared = sample("shared", dist.Normal())
    with plate("groups", GROUPS):
        level, slope = sample("level", dist.Normal(shared)), sample("slope", dist.Normal())
        sample("y", dist.Normal(level + slope * TIMES, NOISE), observed=Y)


def lines_posterior(beta=1.0):
    """The mean and the Cholesky factor of the precision, in the order of a position."""
    one, eye = np.ones((GROUPS, 1)), np.eye(GROUPS)
    prior = np.block([[1, 0 * one.T, 0 * one.T], [-one, eye, 0 * eye], [0 * one, 0 * eye, eye]])
    design = np.vstack([np.hstack([0 * one, eye, t * eye]) / NOISE[:, None] for t in TIMES])
    precision = prior.T @ prior + beta * design.T @ design
    mean = np.linalg.solve(precision, beta * design.T @ (Y / NOISE).ravel())
    return mean, np.linalg.cholesky(precision)


def run_kernel(kernel, target, start, steps):
    """Tune on the first half of the draws, and move the second."""
    backend, (warmup, initial) = HostBackend(np.random.default_rng(1)), np.split(start, 2)
    with np.errstate(all="ignore"):
        particles = target.evaluate(warmup)
        state = kernel.tune(target, kernel.init(target, particles), warmup)
        for _ in range(5):
            particles, state, _ = kernel.step(target, particles, state, backend, 1.0)
        particles = target.evaluate(initial)
        for _ in range(steps):
            particles, state, _ = kernel.step(target, particles, state, backend, 0.0)
    for cached, recomputed in zip(particles, target.evaluate(particles.position), strict=True):
        np.testing.assert_allclose(cached, recomputed, atol=1e-6)
    return initial, particles.position


def assert_standard(z):
    assert_within(z.mean(axis=0), 0.0, len(z) ** -0.5)
    assert_within(z.var(), 1.0, np.sqrt(2 / z.size))
    assert_within(z[:, 0].var(), 1.0, np.sqrt(2 / len(z)))


@pytest.mark.parametrize(
    ("kernel", "steps", "beta"),
    [(None, 4, 1.0), (None, 4, 0.01), (RW(), 30, 1.0), (AGESS(), 5, 0.3)],
)
def test_groups_of_all_scales_mix_and_are_invariant(kernel, steps, beta):
    slp, (mean, chol) = get_slp(lines), lines_posterior(beta)
    assert structured(kernel, slp) == Blockwise(kernel)
    noise = np.random.default_rng(2).normal(size=(2 * DRAWS, len(mean)))
    start = mean + noise @ np.linalg.inv(chol)
    before, after = run_kernel(Blockwise(kernel), Target.of(slp, Meter()).at(beta), start, steps)
    before, after = (before - mean) @ chol, (after - mean) @ chol
    assert_standard(after)
    assert (before * after).mean(axis=0).max() < 0.4


def test_skewed_groups_with_shared_rate_are_invariant():
    def counts():
        rate = sample("rate", dist.Exponential(1.0))
        with plate("groups", GROUPS):
            sample("y", dist.Poisson(sample("x", dist.Gamma(0.7, rate))), observed=COUNTS)

    rng, grid = np.random.default_rng(3), np.linspace(0.01, 3, 30_000)
    log_density = GROUPS * 0.7 * np.log(grid) - (0.7 + COUNTS).sum() * np.log1p(grid) - grid
    weights = special.softmax(log_density)
    rate = rng.choice(grid, (4 * DRAWS, 1), p=weights)
    start = np.log(np.hstack([rate, rng.gamma(0.7 + COUNTS, 1 / (1 + rate))]))
    before, after = run_kernel(Blockwise(), Target.of(get_slp(counts), Meter()), start, 12)
    rate, x = np.exp(after[:, :1]), np.exp(after[:, 1:])
    rate_ranks = np.interp(rate, grid, weights.cumsum())
    ranks = np.hstack([rate_ranks, special.gammainc(0.7 + COUNTS, x * (1 + rate))])
    assert_standard(special.ndtri(ranks))
    assert np.corrcoef(before[:, 0], after[:, 0])[0, 1] < 0.2


def test_labels_are_drawn_from_their_conditionals_in_one_sweep():
    def labels():
        z = sample("z", dist.Categorical(jnp.array([0.2, 0.3, 0.5])).expand([GROUPS]))
        sample("y", dist.Normal(z - 1.0), observed=Y[0])

    slp = get_slp(labels)
    assert structured(Gibbs(), slp) == Blockwise(Gibbs())
    start = np.zeros((4 * DRAWS, GROUPS))
    _, after = run_kernel(Blockwise(Gibbs()), Target.of(slp, Meter()), start, 1)
    logits = np.log([0.2, 0.3, 0.5]) - (Y[0, :, None] - [-1, 0, 1]) ** 2 / 2
    expected = special.softmax(logits, axis=1)
    actual = (after[..., None] == np.arange(3)).mean(axis=0)
    assert_within(actual, expected, np.sqrt(expected * (1 - expected) / len(after)))


def test_tempering_moves_each_group_between_its_modes():
    def signs():
        x = sample("x", dist.Normal(0.3).expand([8]))
        sample("y", dist.Normal(x**2, 0.2), observed=1.0)

    slp = get_slp(signs)
    kernel = structured(Tempering(RW(), betas=[1, 0.5, 0.25, 0.12, 0.05, 0.02, 0.005]), slp)
    assert kernel.kernel == Blockwise(RW())
    start = np.vstack([np.random.default_rng(4).normal(size=(64, 8)), -np.ones((64, 8))])
    _, after = run_kernel(kernel, Target.of(slp, Meter()), start, 80)
    grid = np.linspace(-3, 3, 6000)
    expected = special.softmax(-((grid - 0.3) ** 2) / 2 - (grid**2 - 1) ** 2 / 0.08) @ (grid > 0)
    assert_within((after > 0).mean(), expected, np.sqrt(expected * (1 - expected) / after.size))


@pytest.mark.parametrize("kernel", [RW(), HMC()])
def test_local_step_equals_step_on_joint_density(kernel):
    mean, chol = lines_posterior()
    start = mean + np.random.default_rng(5).normal(size=(64, len(mean))) @ np.linalg.inv(chol)
    target = Target.of(get_slp(lines), Meter()).on(np.array([20, 52]))
    before, after = run_kernel(Local(kernel), target, start, 3)
    np.testing.assert_allclose(after, run_kernel(kernel, target, start, 3)[1], atol=1e-7)
    assert (before != after).any(axis=1).mean() > 0.3


@pytest.mark.slow
def test_group_updates_run_compiled():
    slp, (mean, chol), kernel = get_slp(lines), lines_posterior(), Blockwise(RW())
    start = mean + np.random.default_rng(6).normal(size=(DRAWS, len(mean))) @ np.linalg.inv(chol)
    with jax.enable_x64(True):
        host = Target.of(slp, Meter())
        state = kernel.init(host, host.evaluate(start))

        def step(particles, seed):
            return kernel.step(
                Target.of(slp, Meter()).trace(), particles, state, TracedBackend(seed), 0.0
            )[0]

        after = np.asarray(jax.jit(step)(host.evaluate(start), np.uint64(0)).position)
    assert_standard((after - mean) @ chol)
    assert (after != start).mean(axis=0).min() > 0.1


def test_unsupported_kernels_raise():
    with pytest.raises(TypeError, match="cannot move many groups"):
        Blockwise(HMC())
    with pytest.raises(TypeError, match=r"Tempering\(Local"):
        Local(Tempering())
