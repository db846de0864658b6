"""The default method on models whose posterior the prior's draws do not show."""

import numpy as np
import pytest
from scipy import stats

from checks import SIGMAS, assert_evidence
from upix import infer

from .feasibility_models import MODELS


@pytest.mark.parametrize("name", ["thresholded_probability", "chi_square_sentinel"])
def test_one_run_is_within_its_errors(name):
    program, expected = MODELS[name]()
    assert_evidence(infer(program, tolerance=0.03), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_errors_hold_over_many_seeds(name):
    (program, expected), seed_count = MODELS[name](), 10
    results = [infer(program, seed=seed) for seed in range(seed_count)]
    scores = np.abs([(x.log_evidence - expected) / x.log_evidence_se for x in results])
    assert all(result.converged for result in results)
    assert scores.max() < 5
    assert np.sum(scores > 1.96) <= stats.binom.isf(stats.norm.sf(SIGMAS), seed_count, 0.05)
