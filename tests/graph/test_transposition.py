"""Tracing with tall matrices transposed."""

import jax
import numpy as np

from upix.graph import Program, record, variable


def test_unbatched_tracing_of_a_tall_matrix_changes_no_value():
    data = np.linspace(-2, 2, 40)

    def function(x):
        terms = -((data[:, None] - x) ** 2)
        return jax.nn.logsumexp(terms, axis=1).sum(), terms.max(axis=0), terms

    x, row = variable("x", (3,), np.float64), np.array([0.1, -1.0, 0.7])
    program = Program([x], record(function, x))
    with jax.enable_x64(True):
        for actual, expected in zip(program.trace_unbatched(row), function(row), strict=True):
            np.testing.assert_allclose(actual, expected)
