"""Simulation-based calibration, on the models of `benchmarks/ranks.py`."""

import pytest
from scipy import stats

from checks import SIGMAS
from ranks import STUDIES, compute_p_values


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_the_truth_has_a_uniform_rank(name):
    p_values = compute_p_values(STUDIES[name], replication_count=100)
    assert min(p_values.values()) > 2 * stats.norm.sf(SIGMAS), p_values
