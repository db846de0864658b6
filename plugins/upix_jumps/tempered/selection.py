"""Choosing how the traces of a model are evaluated."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from upix.analysis import MergedProgram, mask_unused, merge_paths
from upix.api import (
    SLP,
    Meter,
    Path,
    create_generator,
    draw_prior,
    run_cache,
    run_with_values,
    validate_slp,
)
from upix_jumps.tempered.family import Family
from upix_jumps.tempered.growth import Growth, find_growth
from upix_jumps.tempered.layout import Layout
from upix_jumps.tempered.merged_family import MergedFamily
from upix_jumps.tempered.reduction import Treatments, choose_treatments
from upix_jumps.tempered.replay_family import ReplayFamily
from upix_jumps.tempered.slp_family import MAX_MEMBER_COUNT, SLPFamily

_MIN_TYPICAL_COUNT = 3


@dataclass(frozen=True)
class Choice:
    kind: Literal["slps", "merged", "replay"]
    growth: Growth = field(default_factory=Growth)
    treatments: Treatments = ()

    @property
    def particle_count(self) -> int:
        """Annealing takes more chains where they are evaluated together."""
        return 64 if self.kind == "replay" else 128


def choose_family(slp: SLP, rng: np.random.Generator) -> Choice:
    """Prefer SLPs that are indexed by counts, then a merged program, then a few SLPs."""
    validate_slp(slp, draw_prior(slp.latents, 256, rng))
    growth = find_growth(slp)
    if not growth.counts and (program := _merge(slp)):
        # A single SLP that masks nothing gains only if latents are integrated out.
        treatments = () if slp.path or program.is_masked else choose_treatments(slp)
        if "integrated" not in dict(treatments).values():
            return Choice("merged")
    if 2 ** len(slp.path) > MAX_MEMBER_COUNT:
        return Choice("replay")
    # With fewer components, a model's graph is simpler than it is in general.
    bounds = {site.name: site.bounds for site in slp.sites if site.name in growth.counts}
    typical = {
        name: int(min(max(slp.pinned[name], low + _MIN_TYPICAL_COUNT), high))
        for name, (low, high) in bounds.items()
    }
    example, _ = run_with_values(slp.registry, slp.pinned | typical, rng)
    return Choice("slps", growth, choose_treatments(example))


def create_family(
    slp: SLP,
    choice: Choice,
    paths: set[Path],
    meter: Meter,
    rng: np.random.Generator,
    layout: Layout,
) -> Family:
    if choice.kind == "slps":
        return SLPFamily(slp.registry, choice.growth, choice.treatments, paths, layout, meter, rng)
    if choice.kind == "merged" and (program := _merge(slp)):
        return MergedFamily(program, layout, meter, rng)
    return ReplayFamily(slp.registry, layout, meter, rng)


@run_cache(1)
def _merge(slp: SLP) -> MergedProgram | None:
    return merge_paths(slp.registry, create_generator(slp.digest)) if slp.path else mask_unused(slp)
