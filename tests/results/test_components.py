"""Exchangeable components: detection, sorting, and the catalogue of sources."""

from dataclasses import replace

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import upix
from checks import assert_within
from upix import deterministic, dist, model, plate, sample
from upix.api import Draws, Registry
from upix.results.components import Attribute, ComponentSet

GRID = np.linspace(0, 1, 7)


@pytest.fixture
def sample_prior(result):
    """Return a factory of results with prior draws, which have the posterior's symmetries."""

    def make(program):
        template, registry = result.slps[0], Registry(program)
        fields = ("label", "path", "weight", "posterior")
        slps = [
            replace(template, registry=registry, **{x: getattr(slp, x) for x in fields})
            for slp in upix.simulate(program, draws=60).slps
        ]
        return replace(result, slps=tuple(slps))

    return make


@model
def lines(position_scales=1.0):
    baseline = sample("baseline", dist.Normal(0, 1).expand([3]))
    with plate("lines", 3):
        positions = sample("positions", dist.Normal(0, position_scales))
        heights = sample("heights", dist.Exponential(1))
    profiles = deterministic("profiles", heights * jnp.exp(-((GRID[:, None] - positions) ** 2)))
    deterministic("baseline_twice", 2 * baseline)
    sample("y", dist.Normal(profiles.sum(1) + jnp.polyval(baseline, GRID), 1), observed=GRID)


@model
def numbered_mixture():
    k = int(sample("k", dist.DiscreteUniform(2, 3)))
    weights = sample("weights", dist.Dirichlet(jnp.ones(k)))
    means = jnp.stack([sample(f"mean_{i}", dist.Normal(0, 1)) for i in range(k)])
    scales = jnp.stack([sample(f"part{i}/scale", dist.LogNormal(0, 1)) for i in range(k)])
    labels = sample("labels", dist.Categorical(weights).expand([7]))
    deterministic("first_label", labels[0])
    sample("y", dist.Normal(means[labels], scales[labels]), observed=GRID)


@model
def change_points():
    times = jnp.sort(sample("times", dist.Uniform(0, 1).expand([2])))
    levels = sample("levels", dist.Normal(0, 1).expand([2]))
    sample("y", dist.Normal((GRID[:, None] > times) @ levels + levels[0], 1), observed=GRID)


@model
def markov_chain():
    matrix = sample("matrix", dist.Dirichlet(jnp.ones((3, 3))))
    levels = sample("levels", dist.Normal(0, 1).expand([3]))
    sample("y", dist.Normal(levels @ matrix @ levels**2, 1), observed=0.3)


@model
def indicators():
    flags = sample("flags", dist.Bernoulli(0.05).expand([4]))
    sample("y", dist.Normal(flags @ GRID[:4], 1), observed=0.3)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lines(), {("positions", 0), ("heights", 0), ("profiles", 1)}),
        (lines(np.array([1.0, 1.0, 1.01])), set()),
        (
            numbered_mixture(),
            {("weights", 0), ("mean_*", "number"), ("part*/scale", "number")}
            | {("labels", "value"), ("first_label", "value")},
        ),
        (change_points(), {("times", 0)}),
        (markov_chain(), {("matrix", 0), ("matrix", 1), ("levels", 0)}),
        (indicators(), set()),
    ],
    ids=["lines", "unequal_priors", "mixture", "change_points", "markov_chain", "indicators"],
)
def test_detection_finds_exactly_the_exchangeable_attributes(program, expected, sample_prior):
    sets = sample_prior(program).sort_components().component_sets or ()
    assert [set(x.attributes) for x in sets] == ([expected] if expected else [])


@pytest.mark.parametrize("by", ["mean", "mean_*", "mean_0"])
def test_sorting_keeps_each_observation_with_its_component(by, sample_prior):
    def get_assigned(slp, template):
        values = slp.posterior.values
        columns = np.stack([values[template.format(i)] for i in range(values["k"][0])], 1)
        return np.take_along_axis(columns, values["labels"], 1)

    unsorted = sample_prior(numbered_mixture())
    for before, after in zip(unsorted.slps, unsorted.sort_components(by).slps, strict=True):
        assert (after.draws("mean_0")[0] < after.draws("mean_1")[0]).all()
        for template in ("mean_{}", "part{}/scale"):
            np.testing.assert_equal(get_assigned(after, template), get_assigned(before, template))


def test_summary_and_plots_sort_and_say_so_also_after_loading(sample_prior, tmp_path):
    unsorted = sample_prior(lines())
    unsorted.save(tmp_path / "lines.nc")
    for result in (unsorted, upix.load(tmp_path / "lines.nc")):
        assert "Exchangeable components are shown sorted" in str(result)
        assert "sorted" in result.plot("heights").axes[0].get_ylabel()
        by_height = result.sort_components("heights")
        expected = np.sort(unsorted.draws("heights")[0]).mean(0)
        np.testing.assert_allclose(by_height.to_dataframe(names="heights")["mean"], expected)
        np.testing.assert_equal(by_height.draws("baseline"), unsorted.draws("baseline"))
    plt.close("all")


def test_detection_works_with_one_draw_in_each_slp(sample_prior):
    result = sample_prior(lines())
    draws = Draws(
        {name: x[0][None] for name, x in result.slps[0].posterior.values.items()}, np.ones(1)
    )
    result = replace(result, slps=(replace(result.slps[0], posterior=draws),))
    assert result.sort_components().component_sets[0].covers("heights")


def test_unequal_priors_need_the_names_or_give_a_warning(sample_prior):
    result = sample_prior(lines(np.array([1.0, 2.0, 3.0])))
    with pytest.warns(UserWarning, match="does not show.*'baseline'"):
        result.sort_components("positions")
    ordered = result.sort_components("positions", together=["heights"])
    order = result.draws("positions")[0].argsort(1)
    expected = np.take_along_axis(result.draws("heights")[0], order, 1)
    np.testing.assert_equal(ordered.draws("heights")[0], expected)
    np.testing.assert_equal(ordered.draws("baseline"), result.draws("baseline"))


def test_invalid_keys_are_refused(result, sample_prior):
    with pytest.raises(KeyError, match="Did you mean 'level'"):
        result.sort_components("levl")
    with pytest.raises(ValueError, match="neither an array nor"):
        result.sort_components("level")
    with pytest.raises(IndexError, match="element is 2"):
        sample_prior(lines()).sort_components("positions", element=2)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(2, 12), st.integers(0, 2**32 - 1))
def test_sorting_undoes_any_permutation(count, seed):
    rng = np.random.default_rng(seed)
    values = {f"x_{i}": rng.normal(size=(5, 2)) for i in range(count)}
    values |= {"m": rng.normal(size=(5, count, count)), "z": rng.integers(count, size=(5, 4))}
    attributes = [("x_*", "number"), ("m", 0), ("m", 1), ("z", "value")]
    components = ComponentSet.from_json([attributes, attributes[0], 1])
    shuffled = components.permute(values, rng.random((5, count)).argsort(1))
    first, second = (components.sort(Draws(x, np.full(5, 0.2))).values for x in (values, shuffled))
    np.testing.assert_equal(first, second)
    assert (np.diff(Attribute("x_*", "number").stack(first)[..., 1]) > 0).all()


@pytest.mark.parametrize("dimension", [1, 2])
def test_catalogue_recovers_a_known_point_process(dimension, make_result):
    """Every draw is an SLP of its own, as after a sampler over whole traces."""
    rng, draw_count = np.random.default_rng(dimension), 1000
    centres, probs = np.array([2.0, 2.5, 6.0, 9.0]), np.array([1.0, 0.7, 0.3, 0.95])
    slps, clutter_count = [], 0
    for index in range(draw_count):
        present = np.flatnonzero(rng.random(4) < probs)
        points = centres[present, None] + 0.02 * rng.normal(size=(len(present), dimension))
        clutter = rng.uniform(0, 10, (rng.poisson(0.2), dimension))
        clutter_count += len(clutter)
        order = rng.permutation(len(points) + len(clutter))
        values = {"x": np.vstack([points, clutter]), "tag": np.r_[present, -np.ones(len(clutter))]}
        draws = Draws({name: x[order][None] for name, x in values.items()}, np.ones(1))
        slps.append((str(index), 1 / draw_count, draws))
    result = make_result(*slps)
    catalogue = result.build_catalogue("x")
    table = catalogue.to_dataframe()
    assert_within(table["probability"], probs, np.sqrt(probs * (1 - probs) / draw_count))
    assert_within(table["x[0] 50%"], centres, 1.25 * 0.02 / np.sqrt(probs * draw_count))
    assert [source.quantile("tag", 0.5) for source in catalogue] == [0, 1, 2, 3]
    assert_within(catalogue.unmatched_count, 0.2, np.sqrt(0.2 / draw_count))
    assert "4 sources" in str(catalogue)
    if dimension == 1:
        intensity, edges, _ = result.plot_intensity("x").axes[0].patches[0].get_data()
        expected = np.mean([draws.values["x"].size for _, _, draws in slps])
        assert intensity @ np.diff(edges) == pytest.approx(expected)
    else:
        assert result.plot_intensity("x").axes[0].get_ylabel() == "x[1]"
    plt.close("all")


def test_catalogue_of_integer_positions_and_of_mostly_empty_draws(make_result):
    positions = np.random.default_rng(0).choice([39, 40, 40, 41], (500, 1))
    one = Draws({"t": positions}, np.full(500, 1 / 500))
    none = Draws({"t": np.empty((1, 0), int)}, np.ones(1))
    (source,) = make_result(("none", 0.7, none), ("one", 0.3, one)).build_catalogue("t")
    assert (source.weight, source.quantile("t", 0.5)) == (pytest.approx(0.3), 40)
