import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import upix
from checks import assert_within
from upix import deterministic, dist, model, sample
from upix.api import Draws
from upix.results.tables import to_precision


def make_draws(**values):
    count = len(next(iter(values.values())))
    return Draws({name: np.asarray(x) for name, x in values.items()}, np.full(count, 1 / count))


def get_row(text, start):
    return next(line for line in text.splitlines() if line.startswith(start)).split()


def test_statistics_are_weighted_by_slp(make_result):
    result = make_result(("a", 0.75, make_draws(x=[0, 2])), ("b", 0.25, make_draws(x=[4], z=[1.5])))
    assert result.mean("x") == 1.75
    assert result.pmf("x") == {0: 0.375, 2: 0.375, 4: 0.25}
    assert result.quantile("x", [0.3, 0.7, 0.8]).tolist() == [0, 2, 4]
    assert (result.exists("z"), result.mean("z"), result.exists("w")) == (0.25, 1.5, 0)
    assert get_row(str(result), "x") == ["x", "1.000", "1.75", "1.56", "0", "4"]
    assert get_row(str(result), "z") == ["z", "0.250", "1.5", "0", "1.5", "1.5"]


def test_bayes_factor_excludes_prior_odds(result, regression):
    flat, sloped = regression.log_marginals(regression.x, regression.y)
    value, error = result.log_bayes_factor("sloped=1", "sloped=0")
    assert_within(value, sloped - flat, error)
    assert f"{np.exp(value):.3g}" in get_row(str(result), "sloped=1")


def test_bayes_factor_between_regions_of_a_continuous_prior():
    @model
    def sided():
        x = sample("x", dist.Normal(sample("centre", dist.Normal(0, 0.6)), 0.8))
        sample("y", dist.Normal(1.0 if x > 1 else 0.0, 1), observed=2.0)

    result = upix.infer(sided())
    above = result.slp("x > 1")
    assert_within(above.log_prior_mass, stats.norm.logsf(1), above.log_prior_mass_se)
    value, error = result.log_bayes_factor(above, "not (x > 1)")
    assert_within(value, 1.5, error)


def test_arrays_of_changing_shape_and_text_are_summarised(ragged):
    text = str(ragged)
    assert f"x[0] | {ragged.slps[0].label}" in text
    assert float(get_row(text, "return = few")[-1]) == round(ragged.pmf("return")["few"], 3)
    assert ragged.pmf("x")[()] == pytest.approx(ragged.pmf("k")[0])
    with pytest.raises(ValueError, match="Ask per SLP"):
        ragged.mean("x")
    with pytest.raises(TypeError, match="pmf"):
        ragged.mean("return")


def test_long_tables_are_truncated_unless_names_are_requested(make_result):
    draws = make_draws(big=np.zeros((2, 500)), **{f"v{i}": [0.0, 1.0] for i in range(100)})
    result = make_result(*[(f"k={k}", 1 / 200, draws) for k in range(200)])
    assert len(str(result).splitlines()) < 55
    assert "190 more, of weight 0.95" in str(result)
    assert "big[499]" in str(result.summary("big"))


def test_warnings_name_a_remedy(result):
    @model
    def count():
        for _ in range(sample("n", dist.Poisson(6.0))):
            pass

    with pytest.warns(upix.ConvergenceWarning):
        truncated = upix.infer(count(), max_slps=2)
    assert "NOT converged" in str(truncated)
    assert "Raise max_slps (now 2)" in truncated.summary().doubts[0]
    assert not result.summary().doubts
    slps = tuple(replace(slp, doubts=("Chains disagree.",)) for slp in result.slps)
    (doubt,) = replace(result, slps=slps).summary().doubts
    assert doubt.endswith("and 1 other SLP: Chains disagree.")


def test_names_are_escaped(make_result):
    name = "<script>\x1b[2J"
    result = make_result((name, 1.0, make_draws(**{name: [1.0]})), shortfalls=(name,))
    assert "<script>" not in result._repr_html_()
    assert result._repr_html_().count("&lt;script&gt;") == 3
    assert "\x1b" not in str(result)


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e12, 1e12), st.floats(1e-12, 1e12))
def test_rounding_error_is_small_relative_to_scale(value, scale):
    assert abs(float(to_precision(value, scale)) - value) <= 0.01 * scale + 1e-12 * abs(value)


@model
def three():
    a = sample("a", dist.Normal(0, 1))
    return {"b": deterministic("twice", 2 * a)}


def test_keep_stores_only_what_it_names():
    result = upix.infer(three(), keep=["return"])
    assert (result.names, result.exists("a")) == (["return.b"], 1)
    with pytest.raises(KeyError, match="Add it to `keep`"):
        result.mean("a")


def test_misspelt_keep_stores_all_names():
    with pytest.warns(UserWarning, match="Did you mean 'twice'"):
        result = upix.infer(three(), keep=["a", "twise"])
    assert result.names == ["a", "twice", "return.b"]


def test_a_result_pickles_without_its_model(ragged):
    assert pickle.loads(pickle.dumps(ragged)).pmf("k") == ragged.pmf("k")


def test_abbreviated_labels_are_distinct(make_result):
    def label(*chosen):
        return ", ".join(f"use_{j}={int(j in chosen)}" for j in range(20))

    slps = [(label(*chosen), 1 / 3, make_draws(x=[1.0])) for chosen in [(9, 11), (10,), ()]]
    lines = str(make_result(*slps)).splitlines()[3:6]
    starts = [line.split("  ")[0] for line in lines]
    assert starts == ["use_{9,11}=1, others 0", "use_10=1, others 0", "all 0"]


def test_exact_element_marginals_override_draws(make_result, tmp_path):
    exact = np.array([[0, 0], [1, 1]]), np.array([[0.9, 0.3], [0.1, 0.7]])
    draws = replace(make_draws(z=[[1, 1]]), elements={"z": exact})
    make_result(("a", 0.5, draws), ("b", 0.5, make_draws(z=[[0, 1]]))).save(tmp_path / "z.nc")
    result = upix.load(tmp_path / "z.nc")
    np.testing.assert_allclose(result.mean("z"), [0.05, 0.85])
    assert get_row(str(result), "z[1]")[2] == "0.850"
