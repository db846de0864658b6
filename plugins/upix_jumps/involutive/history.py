"""The thinned draws of chains that move between SLPs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class History(NamedTuple):
    """States of chains, whose fields have the leading axes [chain, draw]."""

    #: An index into the population's `paths`.
    slp_index: np.ndarray
    log_density: np.ndarray
    #: Padded on the last axis to the greatest dimension of an SLP.
    position: np.ndarray

    def take(self, indexes: Any) -> History:
        return History(*(field[indexes] for field in self))

    def flatten(self) -> History:
        """Return the draws on one axis, ordered by chain."""
        return History(*(x.reshape(self.slp_index.size, *x.shape[2:]) for x in self))

    @staticmethod
    def concatenate(parts: Sequence[History]) -> History:
        """Return each chain's draws in `parts`, one part after another."""
        width = max(part.position.shape[-1] for part in parts)
        padded = [part._replace(position=pad_columns(part.position, width)) for part in parts]
        return History(*(np.concatenate(x, axis=1) for x in zip(*padded, strict=True)))


def pad_columns(position: np.ndarray, width: int) -> np.ndarray:
    """Return `position` with zeros appended on its last axis, up to a length of `width`."""
    if (count := width - position.shape[-1]) <= 0:
        return position
    return np.concatenate([position, np.zeros((*position.shape[:-1], count))], axis=-1)
