"""R-hat, the effective sample size and the drift test, on synthetic chains."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from checks import assert_within
from upix import dist, model, sample
from upix.api import Particles, Registry
from upix_mcmc import compute_r_hat_and_ess
from upix_mcmc.diagnostics import detect_drift, diagnose_chains


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.0, 0.8), st.sampled_from([4, 64]), st.integers(0, 2**32))
def test_effective_size_of_an_autoregression(correlation, chain_count, seed):
    draws = np.random.default_rng(seed).normal(size=(chain_count, 32_000 // chain_count, 1))
    for step in range(1, draws.shape[1]):
        draws[:, step] = (
            correlation * draws[:, step - 1] + np.sqrt(1 - correlation**2) * draws[:, step]
        )
    (r_hat,), (size,) = compute_r_hat_and_ess(np.exp(draws))
    expected = draws.size * (1 - correlation) / (1 + correlation)
    # Sokal's error for a window of five autocorrelation times.
    assert_within(size / expected, 1.0, np.sqrt(22 / expected))
    assert r_hat < 1.04


def test_chains_in_different_modes_have_an_ess_of_one_each():
    draws = np.random.default_rng(0).normal(size=(8, 500, 1)) + 50 * np.arange(8)[:, None, None]
    (r_hat,), (size,) = compute_r_hat_and_ess(draws)
    assert r_hat > 2
    assert size < 12


def test_a_growing_variance_is_detected_as_drift():
    noise = np.random.default_rng(0).normal(size=(128, 32, 3))
    growing = noise * np.linspace(1, 1.4, 32)[:, None]
    assert compute_r_hat_and_ess(growing)[0].max() < 1.02
    assert detect_drift(growing)
    assert not detect_drift(noise)


def test_short_chains_of_independent_draws_pass_the_diagnostics():
    space = Registry(model(lambda: sample("x", dist.Normal().expand([64])))(), 1).follow(()).space
    for draws in np.random.default_rng(0).normal(size=(20, 4, 32, 64)):
        r_hat, _, has_drift = diagnose_chains(space, Particles(draws, *[np.zeros((4, 32))] * 2))
        assert r_hat < 1.05
        assert not has_drift
