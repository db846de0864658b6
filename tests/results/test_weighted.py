"""Statistics of a weighted sample agree with NumPy's, in any number of blocks."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upix.results import posterior
from upix.results.posterior import Weighted


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 100),
    count=st.integers(1, 30),
    shape=st.sampled_from([(), (1,), (7,), (2, 3)]),
    dtype=st.sampled_from([float, int]),
    q=st.sampled_from([0, 0.3, 1, [0.05, 0.5, 0.95], [[0.1], [0.7]]]),
    has_element_weights=st.booleans(),
    block_size=st.sampled_from([1, 40, 2**18]),
)
def test_statistics_agree_with_numpy(seed, count, shape, dtype, q, has_element_weights, block_size):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 3, (count, *shape)).astype(dtype)
    weights = rng.random(values.shape if has_element_weights else count)
    weights[1::3] = 0
    sample = Weighted(values, weights / weights.sum(axis=0))
    with mock.patch.object(posterior, "_BLOCK_SIZE", block_size):
        quantile, mean, sd = sample.quantile(q), sample.mean(), sample.sd()
    expected = np.quantile(values, q, axis=0, weights=weights, method="inverted_cdf")
    np.testing.assert_array_equal(quantile, expected, strict=True)
    np.testing.assert_allclose(mean, np.average(values, 0, weights), atol=1e-12)
    np.testing.assert_allclose(sd**2, np.average((values - mean) ** 2, 0, weights), atol=1e-12)


def test_a_quantile_is_nan_only_for_elements_with_a_nan():
    sample = Weighted(np.array([[1.0, 1.0], [np.nan, 2.0], [3.0, 3.0]]), np.ones(3) / 3)
    np.testing.assert_array_equal(sample.quantile(0.5), [np.nan, 2.0])


@pytest.mark.parametrize("q", [-0.1, 95, [0.5, np.nan]])
def test_a_level_outside_the_unit_interval_is_rejected(q):
    with pytest.raises(ValueError, match="q must be between 0 and 1"):
        Weighted(np.arange(3.0), np.ones(3) / 3).quantile(q)
