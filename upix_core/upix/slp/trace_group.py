"""Draws of whole traces, grouped by the SLP that they lie in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from upix.slp.space import Values
from upix.slp.tree import Path


@dataclass(frozen=True)
class TraceGroup:
    """The draws that share one path, among equally weighted draws of whole traces."""

    path: Path
    label: str
    #: The index of each of these draws among all draws.
    indexes: np.ndarray
    #: Every latent, pinned site, deterministic and returned value of the path, draws first.
    values: Values


@dataclass(frozen=True)
class Traces:
    """Equally weighted draws from independent chains of equal length.

    Draw i belongs to chain i // (`draw_count` // `chain_count`), and each chain is in time order.
    """

    groups: Sequence[TraceGroup]
    chain_count: int
    draw_count: int
