"""The models of `problems`, by the default method."""

import functools

from cases.case import Case, configure_infer
from problems import PROBLEMS
from queries import Query


def create_case(name: str, scale: int) -> Case:
    problem = PROBLEMS[name](scale)
    return Case(f"×{scale}", [configure_infer(problem.model, Query(problem.quantity))], problem.pmf)


CASES = {name: functools.partial(create_case, name) for name in PROBLEMS}
