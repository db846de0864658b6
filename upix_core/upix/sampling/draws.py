"""Weighted draws from one SLP's posterior."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from upix.slp.space import Values

#: The most numbers that a method should store as one SLP's draws.
MAX_STORED = 2**24


@dataclass(frozen=True)
class Draws:
    """A weighted sample of one SLP's posterior: E[f(x)] ≈ Σᵢ `weights`[i] f(`values`[i]).

    The values are by name, with the draw index first. The weights sum to one.
    """

    values: Values
    weights: np.ndarray
    #: For MCMC, the number of chains. The rows then run through one chain after another.
    chains: int | None = None
    #: Exact `(values, weights)` for single names, which take the place of their draws.
    marginals: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    #: For arrays with too many cases for that, each element's exact distribution. The weights
    #: have the shape of the values, and a row is no joint draw.
    elements: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def of(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and weights of `name`: its exact marginal if known, else its draws."""
        return self.marginals.get(name) or (self.values[name], self.weights)
