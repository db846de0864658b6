"""Conversions between a target's coordinates and the values of its sites."""

from __future__ import annotations

import numpy as np

from upix.api import Array, Target


def get_block_names(target: Target) -> tuple[str, ...]:
    """Return the names of the sites that have a coordinate in the block."""
    is_in_block = np.zeros(target.slp.space.dimension, bool)
    is_in_block[target.block] = True
    return tuple(
        name for name, columns in target.slp.space.slices.items() if is_in_block[columns].any()
    )


def constrain_position(target: Target, position: Array) -> dict[str, Array]:
    """Return the constrained value of each latent at `position`."""
    space = target.slp.space
    return dict(zip(space.slices, target.run(space.constrainer, position), strict=True))
