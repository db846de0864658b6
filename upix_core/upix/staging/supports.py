"""The support and the mask of a NumPyro distribution, seen through its wrappers.

`distribution.support` is wrong for some compound distributions: a general mixture reports its
first component's, and an affine transform ignores a negative scale that is traced.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

#: Distributions that only reshape or mask another, found as their `base_dist`.
WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
#: Distributions that add a point mass at zero to their `base_dist`.
ZERO_MODIFIED = (dist.HurdleProbs, dist.ZeroInflatedProbs)
CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
# These test an equality to a tolerance that follows the dtype.
_EQUALITIES = (
    type(constraints.sphere),
    type(constraints.corr_cholesky),
    type(constraints.l1_ball),
    constraints.zero_sum,
)


def unwrap(distribution: dist.Distribution) -> dist.Distribution:
    """Return the distribution inside any `expand`, `to_event` and `mask`."""
    while isinstance(distribution, WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def get_element_support(distribution: dist.Distribution) -> Any:
    """Return the declared support, without the `independent` around it."""
    support = distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def get_mask(distribution: dist.Distribution) -> Any:
    """Return which batch elements of `unwrap(distribution)` count in the log density."""
    mask, event_dim = jnp.asarray(True), unwrap(distribution).event_dim
    while isinstance(distribution, WRAPPERS):
        if isinstance(distribution, dist.MaskedDistribution):
            own = jnp.asarray(distribution._mask, bool)
            mask &= own.reshape(own.shape + (1,) * (distribution.event_dim - event_dim))
        distribution = distribution.base_dist
    return mask


def has_mask(distribution: dist.Distribution) -> bool:
    return isinstance(distribution, dist.MaskedDistribution) or (
        isinstance(distribution, WRAPPERS) and has_mask(distribution.base_dist)
    )


def rewrap(base: dist.Distribution, like: dist.Distribution) -> dist.Distribution:
    """Return `base` with the expansion and event axes that wrap `like`, and no mask."""
    extra_event_dim = like.event_dim - unwrap(like).event_dim
    batch_shape = like.shape()[: len(like.batch_shape) + extra_event_dim]
    return base.expand(batch_shape).to_event(extra_event_dim)


def list_transforms(distribution: dist.Distribution) -> list[transforms.Transform]:
    """Return the transforms of a `TransformedDistribution` whose support follows from them."""
    if type(distribution).support is not dist.TransformedDistribution.support:
        return []
    return _flatten_transforms(distribution.transforms)


def _flatten_transforms(parts: Any) -> list[transforms.Transform]:
    return [
        leaf
        for part in parts
        for leaf in (
            _flatten_transforms(part.parts)
            if isinstance(part, transforms.ComposeTransform)
            else [part]
        )
    ]


def compute_bounds(distribution: dist.Distribution) -> tuple[Any, Any]:
    """Return a lower and an upper bound on each element, infinite where none is known."""
    base = unwrap(distribution)
    if isinstance(base, dist.MixtureGeneral):
        lows, highs = zip(*map(compute_bounds, base.component_distributions), strict=True)
        return functools.reduce(jnp.minimum, lows), functools.reduce(jnp.maximum, highs)
    if isinstance(base, ZERO_MODIFIED):
        low, high = compute_bounds(base.base_dist)
        return jnp.minimum(low, 0.0), jnp.maximum(high, 0.0)
    if any(isinstance(part, transforms.AffineTransform) for part in list_transforms(base)[-1:]):
        return jnp.asarray(-jnp.inf), jnp.asarray(jnp.inf)
    support = get_element_support(base)
    if support is constraints.boolean:
        return 0.0, 1.0
    if isinstance(support, constraints.multinomial):
        # Its bound is that of each batch element's total.
        return 0.0, jnp.asarray(support.upper_bound, float)[..., None]
    low = getattr(support, "lower_bound", 0 if support.is_discrete else -jnp.inf)
    return jnp.asarray(low, float), jnp.asarray(getattr(support, "upper_bound", jnp.inf), float)


def is_in_support(distribution: dist.Distribution, value: Any) -> Any:
    """Return, for each batch element, whether `value` is in the support or is masked."""
    if isinstance(distribution, WRAPPERS):
        is_inside = is_in_support(distribution.base_dist, value)
        if isinstance(distribution, dist.MaskedDistribution):
            return is_inside | ~jnp.asarray(distribution._mask, bool)
        return _reduce_event(is_inside, distribution.event_dim - distribution.base_dist.event_dim)
    if isinstance(distribution, dist.MixtureGeneral):
        flags = (is_in_support(part, value) for part in distribution.component_distributions)
        return functools.reduce(jnp.logical_or, flags)
    if isinstance(distribution, ZERO_MODIFIED):
        return (value == 0) | is_in_support(distribution.base_dist, value)
    if isinstance(distribution, CENSORED):
        # A censoring time may lie outside the support; `base_dist` checks the other values.
        return jnp.asarray(True)
    if parts := list_transforms(distribution):
        return _is_in_image(distribution, parts, value)
    return satisfies_constraint(distribution.support, value)


def satisfies_constraint(constraint: Any, value: Any) -> Any:
    """Return `constraint(value)`, allowing for values that were stored in float32."""
    if isinstance(getattr(constraint, "base_constraint", constraint), _EQUALITIES):
        return constraint(1.0 * value) | constraint(value.astype(jnp.float32))
    return jnp.asarray(constraint(value))


def _is_in_image(distribution: dist.Distribution, parts: list[Any], value: Any) -> Any:
    value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, distribution.shape()))
    batch_rank = value.ndim - distribution.event_dim
    is_inside = jnp.asarray(True)
    for transform in reversed(parts):
        # The inverse of these two is NaN or infinite outside the image, and needs no check.
        if not isinstance(transform, transforms.AffineTransform | transforms.ExpTransform):
            flags = satisfies_constraint(transform.codomain, value)
            is_inside &= _reduce_event(flags, flags.ndim - batch_rank)
        value = transform.inv(value)
    flags = is_in_support(distribution.base_dist, value)
    return is_inside & _reduce_event(flags, flags.ndim - batch_rank)


def _reduce_event(flags: Any, axis_count: int) -> Any:
    return flags.all(tuple(range(-min(axis_count, flags.ndim), 0))) if axis_count > 0 else flags
