"""Stated errors against exact answers, over many seeds."""

import numpy as np
import pytest
from scipy import stats

from calibration import PROBLEMS_BY_METHOD, compute_coverage, generate_runs
from checks import SIGMAS
from problems import PROBLEMS

TAIL_PROBABILITY = stats.norm.sf(SIGMAS)


def assert_errors_bounded(runs, tolerance):
    for run in runs:
        assert run.converged, run
        assert run.probability_error < SIGMAS * tolerance
        assert all(abs(error) < SIGMAS * 5 * tolerance for error, _ in run.evidence_errors)


@pytest.mark.parametrize("name", ["dose_response", "faint_sources", "lighthouse", "occupancy"])
def test_one_run_of_the_default_is_within_its_errors(name):
    (run,) = generate_runs(name, 1)
    assert_errors_bounded([run], 0.01)
    assert np.abs([*run.evidence_scores, *run.weight_scores]).max() < SIGMAS


def test_skewed_latents_of_each_row_are_integrated_without_bias():
    (run,) = generate_runs("production_frontier", 1, tolerance=0.05)
    assert_errors_bounded([run], 0.05)
    assert np.abs([*run.evidence_scores, *run.weight_scores]).max() < SIGMAS


@pytest.mark.slow
@pytest.mark.parametrize("method", PROBLEMS_BY_METHOD)
def test_intervals_have_their_nominal_coverage(method):
    seeds, tolerance = (10, 0.01) if method == "auto" else (8, 0.02)
    runs_by_problem = {
        name: list(generate_runs(name, seeds, method, tolerance))
        for name in PROBLEMS_BY_METHOD[method]
    }
    for name, runs in runs_by_problem.items():
        assert_errors_bounded(runs, tolerance)
        misses = np.sum(np.abs([x for run in runs for x in run.evidence_scores]) > 1.96)
        assert misses <= stats.binom.isf(TAIL_PROBABILITY, seeds, 0.05), name

    all_runs = [run for runs in runs_by_problem.values() for run in runs]
    for kind in ("evidence_scores", "weight_scores"):
        if scores := [run_scores for run in all_runs if (run_scores := getattr(run, kind))]:
            covered = compute_coverage(scores) * len(scores)
            assert covered >= stats.binom.ppf(TAIL_PROBABILITY, len(scores), 0.95), kind
            assert covered <= stats.binom.isf(TAIL_PROBABILITY, len(scores), 0.95), kind


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_problem_has_an_answer_at_ten_times_the_size(name):
    small, large = PROBLEMS[name](), PROBLEMS[name](10)
    assert sum(large.pmf.values()) == pytest.approx(1)
    assert np.isfinite(large.log_evidence)
    assert large.log_evidence != small.log_evidence
