import io

import matplotlib.pyplot as plt
import numpy as np
import pytest

from upix import plot_histogram_by_slp
from upix.api import Draws


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_each_slp_has_a_row_and_negligible_ones_are_merged(ragged):
    figure = plot_histogram_by_slp(ragged, "x", max_slps=3)
    labels = [axes.get_ylabel() for axes in figure.axes[::2]]
    top_labels = sorted(slp.label for slp in ragged.slps[:3])
    assert labels == [*top_labels, f"{len(ragged.slps) - 3} other SLPs", "all SLPs"]
    assert figure.axes[1].patches[0].get_width() == ragged.slp(top_labels[0]).weight


def test_the_combined_histogram_is_weighted(make_result):
    low = Draws({"x": np.array([0.1, 0.2])}, np.array([0.9, 0.1]))
    high = Draws({"x": np.array([0.9])}, np.ones(1))
    figure = plot_histogram_by_slp(make_result(("a", 0.8, low), ("b", 0.2, high)), "x")
    densities, edges, _ = figure.axes[-2].patches[0].get_data()
    masses = densities * np.diff(edges)
    np.testing.assert_allclose(masses[masses > 0], [0.72, 0.08, 0.2])


def test_counts_and_text_get_bars_of_their_probability(ragged):
    for name in ("k", "return"):
        bars = [bar.get_height() for bar in ragged.plot(name).axes[0].patches]
        np.testing.assert_allclose(bars, list(ragged.pmf(name).values())[: len(bars)])


def test_a_vector_gets_intervals_and_an_element_a_histogram(result):
    (medians,) = result.plot("mean").axes[0].lines
    np.testing.assert_allclose(medians.get_ydata(), result.quantile("mean", 0.5))
    assert result.plot("mean", 2).axes[0].get_xlabel() == "mean[2]"
    with pytest.raises(IndexError, match="no element at 9"):
        result.plot("mean", 9)
    with pytest.raises(KeyError, match="Did you mean 'mean'"):
        result.plot("maen")


def test_weight_and_error_plots(ragged):
    bars = [bar.get_width() for bar in ragged.plot_weights(max_slps=4).axes[0].patches]
    assert bars == [slp.weight for slp in ragged.slps[:4]]
    errors = ragged.plot_error().axes[0].lines[1].get_ydata()
    assert len(errors) > 1
    assert errors[-1] <= 0.02


def test_traces_need_chains(make_result, result):
    x = np.arange(12.0)
    chained = make_result(("one", 1.0, Draws({"x": x}, np.full(12, 1 / 12), chains=3)))
    lines = chained.plot_trace("x").axes[0].lines
    np.testing.assert_array_equal([line.get_ydata() for line in lines], x.reshape(3, 4))
    with pytest.raises(ValueError, match='method="mcmc"'):
        result.plot_trace("level")


@pytest.mark.parametrize("values", [[1.5, 1.5], [np.nan, np.inf], [True, False], ["$\\a$", "_b"]])
def test_special_values_and_names_render(make_result, values):
    name = "$\\nonsense$"
    result = make_result((name, 1.0, Draws({name: np.array(values)}, np.full(2, 0.5))))
    buffer = io.BytesIO()
    plot_histogram_by_slp(result, name).savefig(buffer, dpi=20)
    assert buffer.getvalue().startswith(b"\x89PNG")
