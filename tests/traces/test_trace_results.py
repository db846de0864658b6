"""Results from draws of whole traces."""

import math
from dataclasses import dataclass, replace

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import upix
from checks import SIGMAS, assert_within
from parallel.subjects import DATA, digest_result, log_joint, summands
from traces.samplers import Delegating, LazySampler, run_chains
from upix.api import Estimate, TraceGroup, Traces
from upix.dcc.trace_assembly import compute_weight_errors

matplotlib.use("agg")


@pytest.fixture(scope="module")
def result():
    return run_chains()


@pytest.mark.parametrize("seed", range(20))
def test_weight_errors_equal_their_dense_definition(seed):
    rng = np.random.default_rng(seed)
    chain_count, repeats = rng.choice([1, 2, 3, 5, 6, 10, 15, 40]), rng.integers(1, 4)
    per_chain = max(2, 30 // chain_count)
    ranks = rng.integers(0, 4, (chain_count, per_chain * 2)).repeat(repeats, axis=1)
    indicators = ranks[..., None] == np.arange(ranks.max() + 1)
    variances = [indicators.var(axis=(0, 1)) / ranks.size]
    for count in {chain_count, chain_count * per_chain} - {1}:
        means = indicators.reshape(count, -1, indicators.shape[-1]).mean(axis=1)
        variances.append(means.var(axis=0, ddof=1) / count)
    size = indicators.var(axis=(0, 1)).sum() / np.max(variances, axis=0).sum()
    adjusted = (indicators.mean(axis=(0, 1)) * size + 2) / (size + 4)
    variances.append(adjusted * (1 - adjusted) / (size + 4))
    assert compute_weight_errors(ranks) == pytest.approx(np.sqrt(np.max(variances, axis=0)))


def test_a_rare_value_with_few_visits_has_no_extreme_z_score():
    """Each chain redraws its value at one step in eight, so a rare value has about 3 visits."""
    rng, probabilities = np.random.default_rng(0), np.r_[[0.3] * 3, [0.02] * 5]
    for _ in range(100):
        fresh = rng.choice(8, (8, 160), p=probabilities)
        ranks = np.take_along_axis(fresh, np.cumsum(rng.random(fresh.shape) < 1 / 8, axis=1), 1)
        visited, ranks = np.unique(ranks, return_inverse=True)
        weights = np.bincount(ranks.ravel()) / ranks.size
        scores = (weights - probabilities[visited]) / compute_weight_errors(ranks)
        assert abs(scores).max() < SIGMAS


def test_each_slp_has_its_evidence_and_bayes_factor(result):
    expected = log_joint(DATA)
    for slp in result.slps:
        assert_within(slp.log_evidence, expected[slp.path[0] - 1], slp.log_evidence_se)
    value, error = result.log_bayes_factor("count=1", "count=3")
    assert_within(value, expected[0] - expected[2], error)


def test_the_summary_describes_the_chains(result):
    text = repr(result)
    assert (
        "8 chains of 250 draws. Structure: R-hat 1.002, effective size 667, 7 round trips" in text
    )
    assert "lazy" in text
    assert "nan" not in text


def test_a_trace_plot_follows_the_chains_through_the_slps(result, tmp_path):
    result.save(tmp_path / "result.nc")
    loaded = upix.load(tmp_path / "result.nc")
    assert digest_result(loaded) == digest_result(result)
    counts = np.array([slp.path[0] for slp in result.slps])[result.slp_ranks]

    def read_lines(figure, row=0):
        lines = np.array([line.get_ydata() for line in figure.axes[row].lines])
        pyplot.close(figure)
        return lines

    np.testing.assert_array_equal(read_lines(loaded.plot_trace("count")), counts)
    np.testing.assert_array_equal(np.isnan(read_lines(loaded.plot_trace("terms"), 2)), counts < 3)
    lines = read_lines(loaded.plot_trace("terms", "count=2", index=1))
    np.testing.assert_array_equal(lines[counts == 2], result.slp("count=2").draws("terms")[0][:, 1])
    pyplot.close(loaded.plot_error())


def test_prediction_and_export(result):
    prediction = result.predict(summands(DATA[:1]), draws=500)
    assert_within(prediction.mean("count"), result.mean("count"), 1 / math.sqrt(500))
    assert result.to_arviz().log_likelihood["y"].shape[-1] == len(DATA)


def test_keep_selects_names():
    result = run_chains(keep="count")
    assert result.names == ["count"]
    assert result.exists("terms") == pytest.approx(1)
    with pytest.warns(UserWarning, match="Did you mean 'count'"):
        assert run_chains(keep="cuont").names == ["count", "terms"]


@dataclass(frozen=True)
class Scattered:
    """Each draw is in an SLP of its own."""

    draw_count: int = 4000

    def sample(self, slp, state, request):
        return 1, Estimate(None, 0.0, 1000.0, 1.0, diagnostics={"unexplored": 0.9})

    def get_traces(self, slp, state):
        groups = [
            TraceGroup(
                (i,), f"i={i}", np.array([i]), {"i": np.array([i]), "x": np.ones((1, i % 7))}
            )
            for i in range(self.draw_count)
        ]
        return Traces(groups, 4, self.draw_count)


def test_thousands_of_slps_with_one_draw_each(tmp_path):
    run_chains(Delegating(Scattered())).save(path := tmp_path / "result.nc")
    result = upix.load(path)
    assert path.stat().st_size < 100 * 4000
    assert result.converged
    assert result.log_evidence is None
    assert result.effective_size == pytest.approx(1000)
    assert result.mean("i") == pytest.approx(3999 / 2)
    assert "3,990 more" in repr(result)
    assert "Unexplored: 0.9 of the posterior." in repr(result)


@dataclass(frozen=True)
class Incomplete(LazySampler):
    def get_traces(self, slp, state):
        traces = super().get_traces(slp, state)
        return replace(traces, groups=traces.groups[1:])


def test_traces_must_hold_every_draw():
    with pytest.raises(ValueError, match="each index below draw_count=2000"):
        run_chains(Delegating(Incomplete()))
