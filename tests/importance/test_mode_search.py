"""The parts of the search for missed modes, and the option `initial_values`."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from checks import assert_evidence, assert_within
from upix import CheckpointError, dist, factor, infer, model, sample
from upix.api import Meter, Registry, Target, run_with_values
from upix.plugins.task import apply_numerical_settings
from upix_importance.search.domain import FundamentalDomain
from upix_importance.search.optimizer import Optimizer
from upix_importance.search.scans import (
    find_rough_coordinates,
    has_narrow_peaks,
    scan_rough_coordinates,
)

CENTER = np.array([0.3, -0.6, 0.1, 0.7, -0.2])


def create_optimizer(program, seed):
    rng = np.random.default_rng(seed)
    return Optimizer(Target.of(run_with_values(Registry(program), {}, rng)[0], Meter()), rng)


@model
def sinusoid(times, y):
    phases = sample("rate", dist.Uniform(0.0, 20.0)) * times + sample("phase", dist.Uniform(0, 7))
    sample("y", dist.Normal(sample("height", dist.HalfNormal(5.0)) * jnp.sin(phases)), observed=y)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.floats(0.5, 19.5), st.floats(0.5, 6.0), st.integers(0, 2**16))
def test_a_scan_finds_any_frequency(rate, phase, seed):
    rng = np.random.default_rng(seed)
    times = rng.uniform(-100, 100, 60)
    y = 3 * np.sin(rate * times + phase) + rng.normal(size=60)
    with apply_numerical_settings():
        optimizer = create_optimizer(sinusoid(times, y), seed)
        starts = optimizer.prior_positions[:1]
        assert find_rough_coordinates(optimizer, starts[0]).tolist() == [0]
        points = scan_rough_coordinates(optimizer, starts, math.inf, Meter())
        best = optimizer.target.slp.space.constrain(points[[optimizer.evaluate(points).argmax()]])
    # The Cramér-Rao bound.
    assert_within(best["rate"][0], rate, math.sqrt(2 / (times @ times)) / 3)


@model
def mixture(y):
    weights = sample("weights", dist.Dirichlet(np.ones(3)))
    means = sample("means", dist.Normal(0.0, 5.0).expand([3]))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means)), observed=y)


@settings(max_examples=3, deadline=None, derandomize=True)
@given(st.integers(0, 2**16))
def test_the_domain_holds_one_copy_of_each_point(seed):
    with apply_numerical_settings():
        optimizer = create_optimizer(mixture(np.repeat([-6.0, 0.0, 6.0], 20)), seed)
        slp, points = optimizer.target.slp, optimizer.prior_positions
        mode = optimizer.fit_mode(np.array([0.0, 0.0, -6.0, 0.0, 6.0]))
        domain = FundamentalDomain.find(optimizer, mode)
        folded, copies = (
            domain.fold(slp, points),
            domain.symmetry.shuffle(slp, points, optimizer.rng),
        )
        assert domain.log_copy_count == pytest.approx(math.log(6))
        assert domain.contains(slp, folded).all()
        np.testing.assert_allclose(domain.fold(slp, copies), folded, atol=1e-9)
        np.testing.assert_allclose(optimizer.evaluate(folded), optimizer.evaluate(points))
        assert_within(domain.contains(slp, points).mean(), 1 / 6, math.sqrt(5 / 36 / len(points)))


@model
def constrained_mixture(y, max_last_mean, min_last_mean):
    means = sample("means", dist.Uniform(-9.0, np.array([9.0, 9.0, max_last_mean])))
    factor("constraint", jnp.where(means[2] > min_last_mean, 0.0, -jnp.inf))
    components = dist.MixtureSameFamily(dist.Categorical(np.ones(3) / 3), dist.Normal(means))
    sample("y", components, observed=y)


@pytest.mark.parametrize("bounds", [(9.0, -3.0), (14.0, -9.0)], ids=["factor", "support"])
def test_components_that_a_constraint_tells_apart_have_no_domain(bounds):
    y = np.repeat([-6.0, 0.0, 6.0], 20)
    with apply_numerical_settings():
        for seed in range(6):
            optimizer = create_optimizer(constrained_mixture(y, *bounds), seed)
            start = optimizer.target.slp.space.unconstrain({"means": y[None, ::20]})[0]
            assert FundamentalDomain.find(optimizer, optimizer.fit_mode(start)) is None


def compute_needle(squares, xp):
    return 36 * xp.exp(-squares / 2e-4)


@model
def needle():
    """No search finds it: the likelihood is flat outside 1e-8 of the prior."""
    if sample("has_needle", dist.Bernoulli(0.5)):
        x = sample("x", dist.Uniform(-1.0, 1.0).expand([5]))
        sample("y", dist.Normal(sample("offset", dist.Normal()), 1.0), observed=0.0)
        factor("needle", compute_needle(((x - CENTER) ** 2).sum(), jnp))


def compute_needle_evidence():
    radii = np.arange(0.5, 10_000) * 1e-5
    shells = 2 * np.pi**2.5 / special.gamma(2.5) * radii**4 * 1e-5
    mean_likelihood = 1 + shells @ np.expm1(compute_needle(radii**2, np)) / 2**5
    return math.log(0.5 + 0.5 * mean_likelihood / math.sqrt(4 * np.pi))


NEEDLE_VALUES = [{"x": CENTER + 0.005}]


@pytest.fixture(scope="module")
def needle_result():
    return infer(needle(), initial_values=NEEDLE_VALUES, executor="serial")


def test_initial_values_add_a_mode_without_bias(needle_result):
    assert needle_result.converged
    assert_evidence(needle_result, compute_needle_evidence())


def test_initial_values_survive_an_executor_and_a_checkpoint(needle_result, tmp_path):
    options = {"executor": "threads", "checkpoint": tmp_path / "run.upix"}
    for _ in range(2):
        result = infer(needle(), initial_values=NEEDLE_VALUES, **options)
        assert result.log_evidence == needle_result.log_evidence
    with pytest.raises(CheckpointError, match="initial_values"):
        infer(needle(), **options)


def test_initial_values_reach_a_region_that_no_prior_draw_hits():
    @model
    def program():
        cells = jnp.floor(1000 * sample("x", dist.Uniform().expand([3])))
        factor("cell", jnp.log(jnp.all(cells == np.array([100, 500, 700]))))

    result = infer(program(), initial_values={"x": [0.1005, 0.5005, 0.7005]})
    assert_evidence(result, math.log(1e-9))


@pytest.mark.parametrize(("duration", "is_narrow"), [(10, False), (1000, True)])
def test_a_long_series_has_narrow_peaks(duration, is_narrow):
    rng = np.random.default_rng(0)
    with apply_numerical_settings():
        program = sinusoid(rng.uniform(0, duration, 50), rng.normal(size=50))
        assert has_narrow_peaks(create_optimizer(program, 0).target.slp, Meter(), rng) == is_narrow


@model
def rare_value():
    count = int(sample("count", dist.Geometric(0.5)))
    sample("scales", dist.Exponential().expand([min(count, 2)]))
    factor("bonus", 150 * math.log(2) * (count == 150))


def test_initial_values_open_their_slp():
    result = infer(rare_value(), initial_values={"count": 150})
    assert result.pmf("count")[150] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([{"scale": 1.0}], ValueError, "site 'scale'. Did you mean 'scales'"),
        ([{"bonus": 1.0}], ValueError, "reached a latent site 'bonus'"),
        ([{"count": 2, "scales": [1.0]}], ValueError, r"has shape \(2,\), not \(1,\)"),
        ([{"count": 1, "scales": [-1.0]}], ValueError, "outside the support of site 'scales'"),
        ([{"count": 1.5}], ValueError, "outside the support of site 'count'"),
        ([{"count": -1}], ValueError, "outside the support of site 'count'"),
        ([{"count": math.nan}], ValueError, "finite numbers"),
        ([{"count": "three"}], ValueError, "finite numbers"),
        ([3], TypeError, "list of dicts"),
    ],
)
def test_invalid_initial_values_are_refused(values, error, message):
    with pytest.raises(error, match=message):
        infer(rare_value(), initial_values=values)
