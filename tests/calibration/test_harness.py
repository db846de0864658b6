"""The bookkeeping of `benchmarks/calibration.py`."""

import dataclasses
import json

import pytest

from calibration import Run, format_row, generate_runs, read_runs

RUN = Run("problem", "auto", 0.01, 0, "converged", 1.0, "", [[0.01, 0.02]], [[0.0, 0.01]], 0.01)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, False),
        ({"evidence_errors": [[-0.09, 0.02]]}, True),
        ({"evidence_errors": [[float("nan"), 0.02]]}, True),
        ({"evidence_errors": [[1e-9, 0.0]]}, False),
        ({"weight_errors": [[0.0, 0.01], [0.005, 0.001]]}, True),
        ({"probability_error": 0.05}, True),
        ({"probability_error": 0.05, "status": "not converged"}, False),
    ],
)
def test_false_convergence_is_an_error_above_four_standard_errors(changes, expected):
    assert dataclasses.replace(RUN, **changes).is_false_convergence is expected


def test_row_counts_timeouts_but_takes_errors_from_converged_runs():
    wrong_run = dataclasses.replace(RUN, evidence_errors=[[-0.5, 0.02]])
    runs = [RUN, wrong_run, Run("problem", "auto", 0.01, 1, "timeout", 9.0)]
    assert format_row("All", runs) == "| All | 2 of 3 | 1 | 50% | 100% | 0.500 | 0.010 |"


def test_timeout_is_recorded_and_not_repeated_on_resume(tmp_path):
    (run,) = generate_runs("faint_sources", 1, tolerance=1e-4, cpu_limit=0.05)
    assert run.status == "timeout"
    path = tmp_path / "runs.jsonl"
    path.write_text(json.dumps(dataclasses.asdict(run)) + "\n")
    resumed_runs = generate_runs("faint_sources", 1, tolerance=1e-4, finished_runs=read_runs(path))
    assert list(resumed_runs) == [run]
