"""Recognising a model by its log density at stored points, which no release or rename changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from upix.digest import digest_slp
from upix.graph import rolled_sum
from upix.sampling.draws import Draws
from upix.seeds import create_generator
from upix.slp.pointwise import evaluate_at_draws
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP
from upix.slp.space import Values
from upix.versions import get_versions
from upix.weights import resample_systematic

_MAX_POINTS, _MIN_POINTS, _MAX_ELEMENTS = 64, 8, 2**14


def compute_fingerprint(slp: SLP, draws: Draws | None) -> dict[str, Any]:
    """The log density at some of `draws`, or with None at prior draws, and the graph's digest."""
    rng, size = create_generator(slp.digest), sum(site.value.size for site in slp.latents)
    count = int(np.clip(_MAX_ELEMENTS // max(size, 1), _MIN_POINTS, _MAX_POINTS))
    is_posterior = bool(draws and all(site.name in draws.values for site in slp.latents))
    if draws and is_posterior:
        rows = resample_systematic(draws.weights, count, rng)
        values = {site.name: np.asarray(draws.values[site.name])[rows] for site in slp.latents}
    else:
        values = draw_prior(slp.latents, count, rng)
    return {
        "values": values,
        "is_posterior": is_posterior,
        "log_density": compute_log_density(slp, values),
        "graph": digest_slp(slp),
        "release": get_versions(),
    }


def matches_fingerprint(slp: SLP, fingerprint: Mapping[str, Any]) -> bool:
    """The graph shows any edit, but differs between releases and cannot see into callbacks."""
    is_same_release = fingerprint["release"] == get_versions()
    if is_same_release and digest_slp(slp) != fingerprint["graph"]:
        return False
    if not is_same_release and not fingerprint["is_posterior"]:
        # Releases may differ in the far tails that prior draws reach.
        return True
    values = fingerprint["values"]
    return has_latents(slp, values) and are_close(
        compute_log_density(slp, values), fingerprint["log_density"], slp.registry.dtype
    )


def has_latents(slp: SLP, values: Values) -> bool:
    """Whether `values` has exactly the names and shapes of the latents."""
    shapes = {site.name: site.value.shape for site in slp.latents}
    return shapes == {name: array.shape[1:] for name, array in values.items()}


def compute_log_density(slp: SLP, values: Values) -> np.ndarray:
    """The joint log density in constrained space; minus infinity where a guard fails."""
    nodes = [rolled_sum([site.log_prob for site in slp.sites]), *(x.holds for x in slp.guards)]
    log_density, *holds = evaluate_at_draws(slp, nodes, values)
    return np.where(np.all([x.ravel() for x in holds], axis=0), log_density, -np.inf)


def are_close(actual: np.ndarray, expected: np.ndarray, dtype: str) -> bool:
    """Whether two log densities differ by no more than rounding in `dtype`."""
    tolerance = 1e-6 if dtype == "float64" else 1e-2
    return np.allclose(actual, expected, rtol=tolerance / 100, atol=tolerance, equal_nan=True)
