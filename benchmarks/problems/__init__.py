"""Models of the kinds that users bring, each with its exact answer.

`PROBLEMS[name](scale)` gives a `Problem`. `scale=10` has ten times the data, dimensions or paths.
"""

from problems import counts, curves, hierarchies, processes, regressions, sequences, tails
from problems.answers import Problem

PROBLEMS = {
    build.__name__: build
    for module in (regressions, curves, sequences, processes, counts, hierarchies, tails)
    for build in module.PROBLEMS
}

__all__ = ["PROBLEMS", "Problem"]
