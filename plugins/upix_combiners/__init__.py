"""The standard combiner."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from upix.api import Standings


@dataclass(frozen=True)
class ByEvidence:
    """Bayesian model averaging: weights each SLP by its Z, which gives the model's posterior."""

    needs_slp_estimates = False

    def combine(self, standings: Standings) -> tuple[np.ndarray, np.ndarray]:
        return standings.weights, standings.weight_errors
