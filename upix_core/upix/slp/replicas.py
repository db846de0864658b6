"""The sites from which replicated data are drawn."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpyro.distributions as dist

from upix.graph import variable
from upix.staging.distribution import StagedDistribution, get_value_dtype
from upix.staging.statements import Site
from upix.staging.supports import unwrap


def expand_to(distribution: dist.Distribution, shape: tuple[int, ...]) -> dist.Distribution:
    """Return `distribution` with its batch shape expanded to cover data of `shape`."""
    joint = np.broadcast_shapes(shape, tuple(map(int, distribution.shape())))
    return distribution.expand(joint[: len(joint) - distribution.event_dim])


def is_factor(distribution: dist.Distribution) -> bool:
    return isinstance(unwrap(distribution), dist.Unit)


def remove_observation(message: dict[str, Any]) -> None:
    """Turn NumPyro's `message`, if of an observed site, into that of a latent of the same shape."""
    if message["type"] == "sample" and message["is_observed"] and not is_factor(message["fn"]):
        message.update(fn=expand_to(message["fn"], np.shape(message["value"])), value=None)


def create_replica(site: Site) -> Site:
    """Return a latent with the distribution of the observed `site`, in the shape of its data."""
    distribution = expand_to(site.prior.build(), site.value.shape)
    value = variable(site.name, distribution.shape(), get_value_dtype(distribution))
    return Site(site.name, "latent", value, StagedDistribution.of(distribution), site.source)
