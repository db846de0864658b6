"""What a run that stops early says of what it does not know."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import ConvergenceWarning, dist, model, sample
from upix.api import Draws, Estimate

COUNTS = np.arange(100)


@model
def counting(y):
    sample("y", dist.Normal(int(sample("k", dist.Poisson(2.0))), 1.0), observed=y)


def compute_log_joint(y):
    return stats.poisson.logpmf(COUNTS, 2.0) + stats.norm.logpdf(y, COUNTS)


@pytest.mark.parametrize("max_slps", [2, 9])
def test_rising_evidence_leaves_the_rest_unknown(max_slps, tmp_path):
    with pytest.warns(ConvergenceWarning, match="unopened SLPs may have any weight"):
        upix.infer(counting(30.0), max_slps=max_slps).save(tmp_path / "result.nc")
    result = upix.load(tmp_path / "result.nc")
    opened = [slp.path[0] for slp in result.slps]
    assert result.log_evidence == pytest.approx(special.logsumexp(compute_log_joint(30.0)[opened]))
    assert result.log_evidence_se == math.inf
    assert math.isnan(result.unexplored)
    assert result.unopened_prior_mass == pytest.approx(1 - stats.poisson.pmf(opened, 2.0).sum())
    assert all(slp.weight_se <= 0.5 for slp in result.slps)
    for text in (" ".join(str(result).split()), result._repr_html_()):
        assert f"log Z is about {result.log_evidence:.0f} or more" in text
        assert "an unknown share of the posterior" in text
        assert "weight so far" in text
        assert f"Raise max_slps (now {max_slps})." in text
        assert not any(x in text for x in ("± inf", "1.0000 ±", "loosen", "estimated mass"))


def test_prior_runs_measure_the_rest_where_the_likelihood_is_bounded():
    with pytest.warns(ConvergenceWarning, match="estimated mass"):
        result = upix.infer(counting(3.0), max_slps=2)
    log_joint = compute_log_joint(3.0)
    opened = special.softmax(log_joint)[[slp.path[0] for slp in result.slps]].sum()
    assert_evidence(result, special.logsumexp(log_joint))
    assert_within(result.unexplored, 1 - opened, result.log_evidence_se)
    assert result.log_evidence_se < 0.1


def test_a_looser_tolerance_is_advised_only_for_standard_errors(result):
    error = "the standard error of log Z is 0.2, not 0.05"
    imprecise = replace(result, shortfalls=(error,), precision_shortfalls=(error,))
    assert "Loosen tolerance" in imprecise.summary().doubts[0]
    interrupted = replace(imprecise, shortfalls=("the run was interrupted", error))
    assert "tolerance" not in interrupted.summary().doubts[0]


def test_a_run_that_lacks_only_precision_records_that(tmp_path):
    @model
    def located():
        sample("y", dist.Normal(sample("x", dist.Normal()), 1), observed=0.5)

    class OneRound(upix.DCC):
        max_iterations = 1

    with pytest.warns(ConvergenceWarning):
        OneRound(located(), tolerance=1e-4).run(0).save(tmp_path / "result.nc")
    loaded = upix.load(tmp_path / "result.nc")
    assert loaded.precision_shortfalls == loaded.shortfalls != ()
    assert "Loosen tolerance" in loaded.summary().doubts[0]


def test_a_count_that_only_negligible_slps_change_is_shown_as_constant():
    @model
    def certain():
        sample("y", dist.Normal(int(sample("k", dist.DiscreteUniform(3, 4))), 0.1), observed=3.0)

    assert str(upix.infer(certain())).splitlines()[-1].split() == ["k", "1.000", "3", "0", "3", "3"]


def test_every_slp_is_opened_before_one_is_refined():
    visits = []

    class Provisional:
        """Exact, but only from the second visit on."""

        def advance(self, slp, state, request):
            visits.append(state is None)
            log_evidence = compute_log_joint(12.0)[slp.path[0]]
            return 1, Estimate(log_evidence, 0.0, math.inf, 1.0, None if state else log_evidence)

        def draws(self, slp, state):
            return Draws({}, np.ones(1))

    upix.infer(counting(12.0), method=Provisional(), executor="serial")
    assert visits == sorted(visits, reverse=True)
    assert sum(visits) > 12
    assert not visits[-1]
