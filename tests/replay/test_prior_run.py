"""`simulate` replays a model that has about as many paths as draws."""

import numpy as np
import numpyro
import pytest
from scipy import stats

import upix
from checks import assert_within
from upix import ModelError, deterministic, dist, factor, model, plate, sample
from upix.replay.families import find_closed_form
from upix.results import simulation


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (dist.Normal(1.0, 2.0).expand([2]), stats.norm(1, 2)),
        (dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
        (dist.HalfNormal(2.0), stats.halfnorm(0, 2)),
        (dist.Exponential(3.0), stats.expon(0, 1 / 3)),
        (dist.Gamma(2.0, 4.0), stats.gamma(2, scale=0.25)),
        (dist.Uniform(-1.0, 3.0), stats.uniform(-1, 4)),
        (dist.Bernoulli(0.3), stats.bernoulli(0.3)),
        (dist.Categorical(np.array([0.25, 0.5, 0.25])), stats.binom(2, 0.5)),
        (dist.Poisson(3.0), stats.poisson(3)),
        (dist.DiscreteUniform(2, 5), stats.randint(2, 6)),
    ],
)
def test_closed_form_draws_have_the_right_cdf(distribution, expected):
    form, rng = find_closed_form(distribution), np.random.default_rng(0)
    values = np.array([form.draw(rng) for _ in range(1000)])
    assert values.shape[1:] == distribution.shape()
    points = expected.ppf([0.1, 0.5, 0.9])
    frequencies = (values.reshape(-1, 1) <= points).mean(axis=0)
    assert_within(frequencies, expected.cdf(points), 0.5 / len(values) ** 0.5)


@model
def branches(noise):
    count = sum(1 for index in range(10) if sample(f"use_{index}", dist.Bernoulli(0.5)))
    deterministic("count", count)
    factor("constraint", np.where(count > 7, -np.inf, 1.0))
    y = sample("y", dist.Normal(1.0 * count, noise), observed=np.zeros(3))
    with plate("copies", 2):
        numpyro.sample("z", dist.Laplace(y[0], 0.01), obs=np.zeros(2))


def test_many_paths_are_replayed_with_observations_drawn_and_constraints_applied(monkeypatch):
    monkeypatch.setattr(simulation, "score_population", lambda *_: pytest.fail("an SLP was staged"))
    runs = upix.simulate(branches(1.0), draws=300)
    counts, y, z = (runs.draws(name)[0] for name in ("count", "y", "z"))
    assert counts.max() <= 7
    expected = stats.binom(10, 0.5).expect(ub=7, conditional=True)
    assert_within(counts.mean(), expected, stats.sem(counts))
    squares = ((y - counts[:, None]) ** 2).ravel()
    assert_within(squares.mean(), 1.0, stats.sem(squares))
    assert z.shape == (len(runs), 2)
    assert np.abs(z - y[:, :1]).max() < 0.2


def test_invalid_parameters_are_reported_for_many_paths():
    with pytest.raises(ModelError, match="scale"):
        upix.simulate(branches(-1.0), draws=60)
