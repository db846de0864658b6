"""Removing from an SLP the latents that can be summed or integrated out, and drawing them back."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from upix.api import SLP, Unsuitable, Values, run_cache
from upix_collapse import CollapsedSLP, collapse_latents, restore_latents
from upix_exact import summed_out

#: How `collapse_latents` treats each site. All SLPs get the same, so that they can share columns.
type Treatments = tuple[tuple[str, str], ...]


def choose_treatments(slp: SLP) -> Treatments:
    collapsed = None if slp.guards or slp.failure else collapse_latents(summed_out(slp))
    return tuple(collapsed.treatments.items()) if isinstance(collapsed, CollapsedSLP) else ()


@run_cache(1024)
def reduce_slp(slp: SLP, treatments: Treatments) -> SLP:
    """Return an SLP of equal evidence. One with guards stays, since its decisions read latents."""
    if slp.guards or slp.ending != "returned":
        return slp
    with suppress(Unsuitable):
        return collapse_latents(summed_out(slp), dict(treatments))
    return summed_out(slp)


def restore_draws(
    slp: SLP, reduced: SLP, values: Values, draw_count: int, rng: np.random.Generator
) -> Values:
    """Return draws of the latents of `slp`, given the `values` of those of `reduced`."""
    if reduced is slp:
        return values
    values, marginal = restore_latents(reduced, values, rng, draw_count), summed_out(slp)
    if marginal is slp:
        return values
    return values | marginal.sample_discrete(values, rng)  # type: ignore[attr-defined]
