"""The second mode of a hierarchy whose data are far from the prior of a shared location.

In one mode a large spread explains the data, and in the other the location has moved to them. The
likelihood is equal in both. With n local elements, the second can have more mass only if the first
has pulled the location about √(n / (2 log r)) prior deviations, where r is the ratio of spreads.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpyro.distributions import constraints

from upix.analysis import unwrap
from upix.api import SLP, Target
from upix_estimators import draw_prior_positions
from upix_importance.latent.conditional import Fits, Layout, find_shared
from upix_numerics import estimate_location_and_scale, maximize_by_coordinates

# In prior deviations: the bound above, for n = 32 and r up to about 50.
_MIN_PULL = 2.0
# The change in the log of every shared scale. Both signs are tried, as one may be a precision.
_LOG_SCALE_STEP, _STEPS_PER_LOCATION = 6.0, 24


def has_prior_conflict(slp: SLP, position: np.ndarray, rng: np.random.Generator) -> bool:
    """Return whether `slp` has a shared scale, and a shared location in its prior's tail."""
    shared = find_shared(slp)
    locations = shared[_mask_locations(slp, shared)]
    if len(locations) in (0, len(shared)):
        return False
    draws = draw_prior_positions(slp, 64, rng)
    center, scale = estimate_location_and_scale(draws[:, locations])
    return bool((np.abs(position[locations] - center) > _MIN_PULL * scale).any())


def iterate_fitted_starts(
    target: Target,
    layout: Layout,
    center: np.ndarray,
    fit: Fits,
    scales: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Yield positions whose shared locations are optimized while the scales are held small.

    `center` and `fit` are at a mode of the marginal density, and `scales` are the prior's.
    """
    is_free = _mask_locations(target.slp, layout.shared)
    for sign in (-1, 1):
        held = center + sign * _LOG_SCALE_STEP * ~is_free

        def insert(locations: np.ndarray, held: np.ndarray = held) -> np.ndarray:
            points = held[None].copy()
            points[:, is_free] = locations
            return points

        end = maximize_by_coordinates(
            lambda locations: layout.fit(target, insert(locations), fit)[1],
            center[None, is_free],
            16 * scales[layout.shared[is_free]],
            np.zeros(is_free.sum(), bool),
            _STEPS_PER_LOCATION * is_free.sum(),
            rng,
        )
        yield layout.join(insert(end), layout.fit(target, insert(end), fit)[0].mean)[0]


def _mask_locations(slp: SLP, coordinates: np.ndarray) -> np.ndarray:
    """Flag the `coordinates` of the sites whose support is the real line."""
    sizes = [span.stop - span.start for span in slp.space.slices.values()]
    sites = (slp.latents[x] for x in np.repeat(range(len(sizes)), sizes)[coordinates])
    return np.array([unwrap(x.prior.build()).support is constraints.real for x in sites], bool)
