"""Checking a prior whose support has grown, which no importance weight can show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from upix.errors import ReweightingError
from upix.results.posterior import Mixture
from upix.slp.slp import SLP
from upix.staging.statements import Site
from upix.staging.supports import compute_bounds

# The density at a bound is measured in a strip of this many posterior standard deviations.
_STRIP_WIDTH = 0.05


def check_widened_supports(
    pairs: Sequence[tuple[SLP, SLP]], reweighted: Mixture[Any], tolerance: float
) -> list[str]:
    """Return a doubt for the sites whose support may be wider in the second SLP of a pair.

    Raises:
        ReweightingError: The added range holds new SLPs, or borders on posterior mass.
    """
    widened: dict[str, tuple[Site, Site]] = {}
    for old, new in (sites for pair in pairs for sites in _list_widened_sites(*pair)):
        if old.role == "pinned":
            raise ReweightingError(
                f"The new model allows further values of {old.name!r}, whose SLPs have no draws. "
                "Infer it instead."
            )
        widened.setdefault(old.name, (old, new))
    for name, (old, new) in widened.items():
        if (mass := _estimate_mass_beyond(old, new, reweighted)) > tolerance:
            raise ReweightingError(
                f"The posterior of {name!r} reaches a bound that the new model moves, and about "
                f"{min(mass, 1):.0%} may lie beyond it, where there are no draws. Infer it instead."
            )
    names = ", ".join(list(widened)[:5])
    return [f"Reweighting assumes that no mode lies outside the old range of {names}."] * bool(
        names
    )


def _list_widened_sites(before: SLP, after: SLP) -> Iterator[tuple[Site, Site]]:
    """Bounds that depend on other latents count as widened if they differ at all."""
    sites = {site.name: site for site in after.sites if site.role in ("latent", "pinned")}
    for old in before.sites:
        if old.role in ("latent", "pinned") and (new := sites[old.name]).prior != old.prior:
            bounds = (x.prior.call(compute_bounds) for x in (old, new))
            for side, first, second in zip((-1, 1), *bounds, strict=True):
                is_known = first.is_constant and second.is_constant
                if (
                    (side * second.value > side * first.value).any()
                    if is_known
                    else first != second
                ):
                    yield old, new


def _estimate_mass_beyond(old: Site, new: Site, mixture: Mixture[Any]) -> float:
    """Extend the density at each old bound by one standard deviation, or up to the new bound."""
    total = 0.0
    for values, weights in mixture.by_shape(old.name) if old.name in mixture.names else ():
        sd = np.sqrt(np.average((values - np.average(values, 0, weights)) ** 2, 0, weights))
        strip = np.maximum(_STRIP_WIDTH * sd, 1.0 if old.is_discrete else 1e-300)
        for side, first, second in zip((-1, 1), old.bounds, new.bounds, strict=True):
            if values.shape[1:] != first.shape:
                if np.ptp(first) > 0 or np.ptp(second) > 0:
                    continue
                first, second = first.flat[0], second.flat[0]
            extension = np.clip(np.nan_to_num(side * (second - first)), 0, np.maximum(sd, strip))
            densities = np.tensordot(weights, np.abs(values - first) < strip, 1) / strip
            total += float(np.sum(densities * extension))
    return total * mixture.exists(old.name)
