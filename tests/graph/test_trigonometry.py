"""Sine and cosine from tangents, against libm."""

import numpy as np
import pytest

from upix.graph.host.trigonometry import compute_cosine, compute_sine


@pytest.mark.parametrize(
    ("compute", "expected"), [(compute_sine, np.sin), (compute_cosine, np.cos)]
)
def test_relative_error_is_a_few_ulps_even_at_the_zeros(compute, expected):
    rng = np.random.default_rng(0)
    random = rng.normal(size=20_000) * 10.0 ** rng.integers(-20, 20, 20_000)
    special = [0.0, -0.0, 1e-300, 1e300, np.inf, -np.inf, np.nan]
    x = np.concatenate([random, np.arange(-400, 400) * np.pi / 2, special])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(compute(x), expected(x), rtol=4e-15)
        assert np.nanmax(np.abs(compute(x))) <= 1
