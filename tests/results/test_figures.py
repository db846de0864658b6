"""Bands, maps, inclusion bars, corner plots, DataFrames and the best draw."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

from upix.api import Draws


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def two_levels(make_result):
    def make_draws(level, **others):
        values = {"curve": level + np.arange(3.0), "field": np.full((2, 3), level)} | others
        return Draws({name: np.array([x]) for name, x in values.items()}, np.ones(1))

    low = make_draws(0.0, use_10=1, use_2=0, beta=[2.0])
    return make_result(("a", 0.8, low), ("b", 0.2, make_draws(5.0, use_2=1, beta=[0.0, 1.0])))


@pytest.mark.parametrize("vertical", [False, True])
def test_band_is_weighted_over_slps_and_ordered_by_x(two_levels, vertical):
    figure = two_levels.plot_band("curve", [30, 20, 10], data=[1, 2, 3], vertical=vertical)
    (axes,), step = figure.axes, -1 if vertical else 1
    np.testing.assert_equal(axes.lines[0].get_data()[::step], [[10, 20, 30], [2, 1, 0]])
    np.testing.assert_equal(np.array(axes.lines[1].get_data()[::step]), [[30, 20, 10], [1, 2, 3]])
    maxima = [band.get_paths()[0].vertices[:, 1 - vertical].max() for band in axes.collections]
    assert maxima == [7, 2]


def test_field_maps_show_the_mean_and_sd(two_levels):
    mean, sd = (axes.collections[0].get_array() for axes in two_levels.plot_field("field").axes[:2])
    np.testing.assert_allclose([mean, sd], [np.full((2, 3), 1.0), np.full((2, 3), 2.0)])


def test_inclusion_counts_absence_as_zero(two_levels):
    expected = {"use_2": 0.2, "use_10": 0.8, "beta[0]": 0.8, "beta[1]": 0.2}
    actual = two_levels.compute_inclusion(["use_*", "beta"])
    assert (list(actual), actual) == (list(expected), pytest.approx(expected))
    bars = two_levels.plot_inclusion("use_*", ["age", "income"]).axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx([0.2, 0.8])


def test_corner_regions_hold_their_probability(make_result):
    x, y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 20_000).T
    result = make_result(("a", 1.0, Draws({"x": x, "y": y}, np.full(len(x), 1 / len(x)))))
    axes = result.plot_corner(["x", "y"]).axes[2]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("x", "y")
    inner = axes.collections[0].get_paths()[1]
    # Two percent allows for the contour's interpolation between 40 bins.
    assert inner.contains_points(np.c_[x, y]).mean() == pytest.approx(0.5, abs=0.02)


def test_corner_defaults_to_an_slp_that_has_the_names(result):
    assert result.plot_corner(["level", "slope"]).get_suptitle() == "sloped=1"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.plot_band("beta"), "fixed grid"),
        (lambda x: x.plot_band("curve", [1, 2]), r"x must have shape \(3,\)"),
        (lambda x: x.plot_band("curve", data=[1.0]), "data must be"),
        (lambda x: x.plot_band("curve", levels=[90]), "between 0 and 1"),
        (lambda x: x.plot_field("curve"), "must be a matrix"),
        (lambda x: x.plot_inclusion("use_*", ["one"]), "labels has 1"),
        (lambda x: x.plot_intensity("beta", log=True), "positive"),
        (lambda x: x.to_dataframe("other"), "table must be"),
        (lambda x: x.find_best_draw(), "Pass the fitted model"),
    ],
)
def test_invalid_arguments_are_refused(two_levels, call, message):
    with pytest.raises(ValueError, match=message):
        call(two_levels)


def test_dataframes_hold_the_unrounded_numbers(result, ragged):
    slps, variables = result.to_dataframe("slps"), result.to_dataframe()
    assert slps["weight"].to_dict() == {slp.label: slp.weight for slp in result.slps}
    assert slps["log_bayes_factor"].iloc[1] == result.log_bayes_factor(1, 0)[0]
    assert variables.loc["slope", "exists"] == result.exists("slope")
    assert variables.loc["mean[3]", "sd"] == result.sd("mean")[3]
    variables = ragged.to_dataframe()
    assert variables.loc["x[0]", "given"] == ragged.slps[0].label
    assert variables.loc["return = few", "exists"] == pytest.approx(ragged.pmf("return")["few"])


def test_best_draw_maximizes_the_density(result, regression):
    values = result.slp("sloped=1").posterior.values
    log_likelihoods = stats.norm.logpdf(regression.y, values["mean"]).sum(1)
    log_priors = stats.norm.logpdf([values["level"], values["slope"]]).sum(0) + np.log(0.3)
    best = result.find_best_draw("sloped=1")
    assert best.values["slope"] == values["slope"][log_likelihoods.argmax()]
    assert best.log_likelihood == pytest.approx(log_likelihoods.max())
    loaded, fitted = (
        pickle.loads(pickle.dumps(result)),
        regression.model(regression.x, regression.y),
    )
    mode = loaded.find_best_draw("sloped=1", by="posterior", model=fitted)
    assert mode.log_likelihood + mode.log_prior == pytest.approx(max(log_likelihoods + log_priors))
