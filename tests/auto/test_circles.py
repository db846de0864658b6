"""Angles whose posterior crosses the bounds of their prior."""

import pickle

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from checks import assert_evidence, assert_within
from upix import deterministic, dist, factor, infer, model, sample
from upix.analysis import move_cuts
from upix.api import Draws, Meter, draw_prior
from upix.parallel.remote import _dumps, _loads
from upix.plugins.task import apply_numerical_settings
from upix.slp.slp import Registry
from upix_methods.auto.circles import guess_cuts, revise_cuts


@model
def mixed_sites():
    period, phase = sample("pair", dist.Uniform(np.array([1.0, 0.0]), np.array([2.0, 360.0])))
    factor("fit", 40 * jnp.cos(jnp.deg2rad(phase)) - 200 * period)
    for index in range(4):
        factor(f"turn_{index}", -30 * jnp.cos(sample(f"heading_{index}", dist.VonMises(1.0, 0.5))))


@pytest.mark.parametrize("seed", range(3))
def test_any_cuts_give_a_bijection_with_the_same_density(seed):
    slp, rng = Registry(mixed_sites()).follow(()), np.random.default_rng(seed)
    cuts = tuple((x.name, tuple(rng.random(x.value.size).tolist())) for x in slp.latents)
    view, values = move_cuts(slp, cuts), draw_prior(slp.latents, 200, rng)
    log_densities = []
    for own in (slp, view, pickle.loads(cloudpickle.dumps(view))):
        positions = own.space.unconstrain(values)
        for name, restored in own.space.constrain(positions).items():
            np.testing.assert_allclose(restored, values[name], atol=1e-9)
        log_joint = sum(own.densities.joint(positions))
        log_densities.append(log_joint - own.space.log_jacobian(positions)[0])
    np.testing.assert_allclose(log_densities[1:], [log_densities[0]] * 2, atol=1e-6)
    assert own.cuts == cuts
    assert _loads(_dumps(view, slp.registry), slp.registry).cuts == cuts
    assert np.isnan(view.space.unconstrainer(*(x + 400 for x in values.values()))[0]).all()


def test_only_periodic_elements_are_cut_opposite_their_mean():
    slp = Registry(mixed_sites()).follow(())
    with apply_numerical_settings():
        cuts = dict(guess_cuts(slp, Meter(), np.random.default_rng(0)))
    assert cuts["pair"][0] == 0
    np.testing.assert_allclose([cut[-1] for cut in cuts.values()], 0.5, atol=0.1)


def test_cut_through_one_of_two_opposite_modes_moves_between_them():
    @model
    def program():
        factor("fit", 50 * jnp.cos(4 * np.pi * sample("axes", dist.Uniform(0.0, 1.0).expand([2]))))

    rng = np.random.default_rng(0)
    axes = (rng.normal(0, 0.01, (400, 2)) + rng.integers(2, size=(400, 2)) / 2) % 1
    slp = move_cuts(Registry(program()).follow(()), (("axes", (0.5, 0.2)),))
    ((_, cuts),) = revise_cuts(slp, Draws({"axes": axes}, np.full(400, 1 / 400)), Meter(), rng)
    assert cuts[0] % 0.5 == pytest.approx(0.25, abs=0.08)
    assert cuts[1] == 0.2


def test_posterior_across_the_bounds_beside_a_summed_out_site():
    offsets, concentrations = np.linspace(-0.05, 0.05, 8), np.array([150.0, 170.0])

    @model
    def program():
        turns = sample("turns", dist.Uniform(0.0, 1.0).expand([8]))
        deterministic("is_early", 1.0 * (turns < 0.5))
        concentration = jnp.asarray(concentrations)[sample("kind", dist.Bernoulli(0.5))]
        factor("fit", concentration * (jnp.cos(2 * np.pi * turns - offsets) - 1))

    result = infer(program(), tolerance=0.02)
    weights = special.i0e(concentrations) ** 8 / 2
    assert_evidence(result, np.log(weights.sum()))
    expected = stats.vonmises.cdf(offsets[:, None], concentrations) @ weights / weights.sum()
    assert_within(result.mean("is_early"), expected, 0.02)
