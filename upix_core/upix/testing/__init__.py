"""Conformance checks for plugin authors. Call one from a test, with a name or an object.

Each runs a strategy on small problems with known answers, and raises `ConformanceError` with the
requirement that it violates. A correct strategy fails for fewer than one seed in a thousand.
"""

from upix.testing.kernels import check_kernel
from upix.testing.methods import check_method
from upix.testing.problems import ConformanceError
from upix.testing.strategies import check_combiner, check_estimator, check_proposer

__all__ = [
    "ConformanceError",
    "check_combiner",
    "check_estimator",
    "check_kernel",
    "check_method",
    "check_proposer",
]
