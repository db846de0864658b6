"""Starting points at other modes of the density along single coordinates, such as a period."""

from __future__ import annotations

import numpy as np

from upix.api import Target

# The points of each coordinate's profile, and of one that has several modes.
_COARSE_POINT_COUNT, _FINE_POINT_COUNT = 32, 256
# In more dimensions, the coarse profiles cost more than the restarts.
_MAX_DIMENSION = 64


def find_other_modes(target: Target, position: np.ndarray, prior_draws: np.ndarray) -> np.ndarray:
    """Return `position` with one coordinate moved to another local maximum, the densest first.

    The grids are quantiles of `prior_draws`. A unimodal density gives no rows.
    """
    if len(position) > _MAX_DIMENSION:
        return prior_draws[:0]

    def scan_columns(columns: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return points and log densities by column and grid index, and a mask of the modes."""
        grids = np.quantile(prior_draws[:, columns], (np.arange(count) + 0.5) / count, axis=0).T
        is_moved = (np.arange(len(position)) == columns[:, None])[:, None]
        points = np.where(is_moved, grids[..., None], position)
        particles = target.evaluate(points.reshape(-1, len(position)))
        profiles = target.log_density(particles).reshape(grids.shape)
        padded = np.pad(profiles, ((0, 0), (1, 1)), constant_values=-np.inf)
        return points, profiles, (profiles > padded[:, :-2]) & (profiles >= padded[:, 2:])

    mode_counts = scan_columns(np.arange(len(position)), _COARSE_POINT_COUNT)[2].sum(axis=1)
    if not (columns := np.flatnonzero(mode_counts > 1)).size:
        return prior_draws[:0]
    points, profiles, is_mode = scan_columns(columns, _FINE_POINT_COUNT)
    # The mode within one grid step of `position` is its own.
    offsets = (points - position).sum(axis=2)
    own_indices = np.abs(offsets).argmin(axis=1)
    is_mode &= np.abs(np.arange(_FINE_POINT_COUNT) - own_indices[:, None]) > 1
    return points[is_mode][np.argsort(-profiles[is_mode])]
