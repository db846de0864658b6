"""The posterior query that every system computes, and UPIX's report of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Query(NamedTuple):
    """The posterior pmf of `name`, or with `points` its cdf at those."""

    name: str
    points: tuple[float, ...] | None = None

    def compute_cdf(self, values: np.ndarray, weights: Any = None) -> dict[float, float]:
        masses = np.histogram(values, [-np.inf, *self.points, np.inf], weights=weights)[0]
        return dict(zip(self.points, (np.cumsum(masses)[:-1] / masses.sum()).tolist(), strict=True))


def run_upix(infer: Callable[..., Any], query: Query, **options: Any) -> dict[str, Any]:
    """Return the report of the result `infer(**options)`."""
    result, name = infer(**options), query.name
    return {
        "estimate": query.compute_cdf(*result.draws(name)) if query.points else result.pmf(name),
        "is_converged": result.converged,
        "phase_seconds": dict(result.seconds),
        "slp_count": len(result.slps),
        "call_count": result.external_call_count,
        "log_evidence": result.log_evidence,
    }
