"""A proposal from the normal fit to a unimodal posterior, and a check of such a fit's tails."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from upix.api import Meter, Target
from upix_estimators import MixtureProposal
from upix_importance.adaptive.method import Candidate
from upix_importance.properties import is_log_concave
from upix_importance.search.unimodal import fit_unimodal
from upix_numerics import Preconditioner, create_defensive_mixture


def build_laplace_proposal(
    target: Target, meter: Meter, rng: np.random.Generator
) -> Iterator[Candidate]:
    if fit := fit_unimodal(target, meter, rng):
        # A log-concave density has no second mode, and no tail that the proposal's does not cover.
        preconditioner = None if is_log_concave(target.slp) else fit
        yield Candidate(MixtureProposal(create_defensive_mixture(fit)), len(fit.sd), preconditioner)


def list_marginal_axes(fit: Preconditioner) -> np.ndarray:
    """Return steps of each coordinate by ± its deviation, with the others following their mean."""
    axes = fit.factor.T @ fit.factor / fit.sd[:, None]
    return np.vstack([axes, -axes])


def has_short_tails(fit: Preconditioner, log_density: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Return whether the density falls by 6 nats in 6 deviations, where a normal falls by 18.

    An exponential tail then holds under a thousandth of the mass.
    """
    values = log_density(fit.mean + np.vstack([0 * fit.mean, 6 * list_marginal_axes(fit)]))
    return bool(values[0] - values[1:].max() > 6)
