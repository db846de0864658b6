"""Equally weighted traces from the chains' draws."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from upix.analysis import add_outputs
from upix.api import Draws, Path, Registry, TraceGroup, Traces
from upix_jumps.involutive.history import History


def resample_classes(window: History, labels: np.ndarray, weights: dict[int, float]) -> History:
    """Return as many draws as `window` has, with each class of chains at its weight.

    `labels` has each chain's class. Each new chain takes one contiguous block of the draws of each
    class, so that the new chains are as independent as those blocks.
    """
    chain_count, length = window.slp_index.shape
    chains = np.arange(chain_count)[:, None]
    quantiles = (np.arange(length) + (chains + 0.5) / chain_count) / length
    indexes, lower = np.zeros((chain_count, length), int), 0.0
    for label, weight in weights.items():
        if weight > 0:
            members = np.flatnonzero((labels == label).repeat(length))
            fractions = (chains + np.clip((quantiles - lower) / weight, 0, 1)) / chain_count
            offsets = np.minimum((fractions * len(members)).astype(int), len(members) - 1)
            indexes = np.where(quantiles >= lower, members[offsets], indexes)
            lower += weight
    return window.flatten().take(indexes)


def create_traces(window: History, paths: Sequence[Path], registry: Registry) -> Traces:
    """Return the draws of `window`, whose axes are [chain, draw], grouped by SLP."""
    draws, groups = window.flatten(), []
    for slp_index in np.unique(draws.slp_index):
        slp = registry.follow(paths[slp_index])
        indexes = np.flatnonzero(draws.slp_index == slp_index)
        position = draws.position[indexes, : slp.space.dimension]
        latents = slp.space.constrain(position) if slp.latents else {}
        values = add_outputs(slp, Draws(latents, np.full(len(indexes), 1 / len(indexes)))).values
        groups.append(TraceGroup(slp.path, slp.label, indexes, values))
    return Traces(groups, len(window.slp_index), window.slp_index.size)
