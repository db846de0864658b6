"""Comparisons with known answers, each bounded by a stated standard error."""

import numpy as np

#: A calibrated estimate is over this many standard errors from the truth once in 16,000.
SIGMAS = 4.0


def assert_within(actual, expected, standard_error):
    assert np.all(
        np.abs(np.asarray(actual) - expected) <= SIGMAS * np.asarray(standard_error) + 1e-9
    ), f"{actual} is not within {SIGMAS} × {standard_error} of {expected}"


def assert_evidence(result, expected):
    """Compare log Z with `expected`, within the result's own standard error."""
    assert_within(result.log_evidence, expected, result.log_evidence_se)


def assert_pmf(result, name, expected, tolerance=0.01):
    """Compare probabilities with `expected`, within the standard error `tolerance`."""
    actual = result.pmf(name)
    assert_within(
        [actual.get(value, 0.0) for value in expected], list(expected.values()), tolerance
    )
