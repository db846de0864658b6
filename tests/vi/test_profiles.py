"""Restarts at other modes along single coordinates."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upix import dist, factor, model, sample
from upix.api import Meter, Registry, Target
from upix_vi.multistart import run_multistart
from upix_vi.profiles import find_other_modes

PRIOR_DRAWS = np.random.default_rng(0).standard_normal((512, 2))


@model
def two_modes(gap):
    x = sample("x", dist.Normal(0.0, 1.0).expand([2]))
    factor("modes", jnp.logaddexp(*(dist.Normal(m, 0.1).log_prob(x[1]) for m in (-gap, gap))))


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.floats(0.4, 1.2))
def test_the_other_mode_is_returned_and_the_own_is_not(gap):
    target, mode = Target.of(Registry(two_modes(gap)).follow(()), Meter()), gap / 1.01
    points = find_other_modes(target, np.array([0.0, mode]), PRIOR_DRAWS)
    # The grid's spacing is under 0.05 there.
    np.testing.assert_allclose(points, [[0.0, -mode]], atol=0.05)


def test_a_unimodal_density_has_no_other_mode():
    target = Target.of(Registry(two_modes(0.0)).follow(()), Meter())
    assert not len(find_other_modes(target, np.zeros(2), PRIOR_DRAWS))


@pytest.mark.parametrize("seed", range(3))
def test_one_restart_finds_the_period_of_a_wave(seed):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 1, 60))
    y = np.sin(40 * t) + 0.3 * rng.standard_normal(60)

    @model
    def wave():
        frequency = sample("frequency", dist.Normal(0.0, 50.0))
        amplitude = sample("amplitude", dist.LogNormal(0.0, 1.0))
        sample("nuisance", dist.Normal(0.0, 1.0).expand([20]))
        mean = amplitude * jnp.sin(frequency * t)
        sample("y", dist.Normal(mean, sample("noise", dist.LogNormal(0.0, 1.0))), observed=y)

    slp = Registry(wave()).follow(())
    found = run_multistart(slp, 1, Meter(), np.random.default_rng(seed))
    # The neighbouring modes are about 2π away.
    frequency = slp.space.constrain(found.guides.affine_map.centre)["frequency"][0]
    assert abs(frequency - 40) < np.pi / 2
