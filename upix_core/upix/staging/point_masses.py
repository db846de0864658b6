"""Continuous distributions with point masses, written as functions of ordinary latents.

Such a distribution has no density on the real line, so no sampler can move through its values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist

from upix.staging.supports import ZERO_MODIFIED, unwrap


def has_point_mass(distribution: dist.Distribution) -> bool:
    """Return whether it gives mass to single values without being an ordinary discrete family."""
    base = unwrap(distribution)
    if isinstance(base, dist.Delta):
        return True
    if isinstance(base, dist.MixtureGeneral):
        parts = base.component_distributions
        return len({part.is_discrete for part in parts}) > 1 or any(map(has_point_mass, parts))
    if isinstance(base, dist.MixtureSameFamily):
        return has_point_mass(base.component_distribution)
    if isinstance(base, dist.TransformedDistribution):
        return base.base_dist.is_discrete or has_point_mass(base.base_dist)
    return isinstance(base, ZERO_MODIFIED) and not base.is_discrete


def compose_value(
    base: dist.Distribution,
    batch_shape: tuple[int, ...],
    sample_part: Callable[[str, dist.Distribution], Any],
) -> Any:
    """Return a draw from `base` expanded to `batch_shape`, made of `sample_part(suffix, part)`."""
    if isinstance(base, ZERO_MODIFIED):
        is_zero = sample_part("is_zero", dist.Bernoulli(base.gate).expand(batch_shape))
        return jnp.where(is_zero, 0.0, sample_part("base", base.base_dist.expand(batch_shape)))
    if isinstance(base, dist.TransformedDistribution):
        extra_shape = base.base_dist.batch_shape[len(base.batch_shape) :]
        value = sample_part("base", base.base_dist.expand(batch_shape + extra_shape))
        return dist.transforms.ComposeTransform(base.transforms)(value)
    component = sample_part("component", base.mixing_distribution.expand(batch_shape))
    if isinstance(base, dist.MixtureSameFamily):
        parts = base.component_distribution.expand((*batch_shape, base.mixture_size))
        values = list(jnp.moveaxis(sample_part("base", parts), len(batch_shape), 0))
    else:
        values = [
            sample_part(f"base_{index}", part.expand(batch_shape))
            for index, part in enumerate(base.component_distributions)
        ]
    component = component.reshape(batch_shape + (1,) * base.event_dim)
    selected = values[0]
    for index, value in enumerate(values[1:], 1):
        selected = jnp.where(component == index, value, selected)
    return selected
