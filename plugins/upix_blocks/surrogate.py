"""Linear surrogates of the Laplace fits in the shared parameters, which need no density calls.

The posterior of the shared parameters concentrates as groups are added, so the surrogate improves.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from upix.api import Array
from upix_blocks.laplace import LaplaceFit, Whitener

# The maximum variance that a surrogate's errors may add to a log acceptance ratio, in total.
_MAX_VARIANCE = 0.3


class Surrogate(NamedTuple):
    """Regression coefficients of a fit's shift and log scale on [1, shared − centre]."""

    centre: Array
    shift: Array
    log_scale: Array

    @staticmethod
    def regress(shared: np.ndarray, fit: LaplaceFit) -> Surrogate | None:
        """Return the least-squares surrogate of `fit` at `shared`, or None if it is inaccurate."""
        centre, sd = shared.mean(axis=0), shared.std(axis=0)
        # Standardize first, since the scales of the coordinates may differ greatly.
        design = _make_design((shared - centre) / sd)
        pinv = np.linalg.pinv(design) / np.append(1, sd)[:, None]
        targets = fit.shift, np.log(fit.scale)
        surrogate = Surrogate(centre, *(pinv @ x.reshape(len(shared), -1) for x in targets))
        fitted = surrogate.predict(fit.whitener, shared)
        errors = ((fitted.shift - fit.shift) / fit.scale) ** 2
        errors += 2 * np.log(fitted.scale / fit.scale) ** 2
        return surrogate if errors.sum(axis=(1, 2)).max() < _MAX_VARIANCE else None

    def predict(self, whitener: Whitener, shared: Array) -> LaplaceFit:
        design = _make_design(shared - self.centre)
        shift, scale = design @ self.shift, np.exp(design @ self.log_scale)
        return LaplaceFit(whitener, *(x.reshape(-1, *whitener.mean.shape) for x in (shift, scale)))


def _make_design(offsets: Array) -> Array:
    return np.column_stack([np.ones(len(offsets)), offsets])
