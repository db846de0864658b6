"""The map from unconstrained coordinates onto the support of one distribution, and back."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import biject_to, constraints, transforms

from upix.staging.supports import compute_bounds, get_element_support, list_transforms, unwrap

#: With a smaller concentration, a gamma or Dirichlet prior has mass on values that underflow.
MIN_SAFE_CONCENTRATION = 0.05
_LOG_SMALLEST = -660.0
_BOUNDED = (constraints.interval, constraints.greater_than, constraints.less_than)


def constrain(distribution: dist.Distribution, coordinates: Any) -> tuple[Any, Any]:
    """Return the value at `coordinates`, and the term that turns its log density into theirs."""
    if distribution.is_discrete:
        return coordinates.astype(int), 0.0
    base = unwrap(distribution)
    if get_element_support(base) is constraints.simplex:
        return _constrain_simplex(base, coordinates)
    if type(base) in (dist.Gamma, dist.Chi2, dist.InverseGamma):
        return _constrain_gamma(base, coordinates)
    if parts := _list_applied_transforms(base):
        value, log_jacobian = constrain(base.base_dist, coordinates)
        for transform in parts:
            value, term = _apply_transform(transform, value)
            log_jacobian += term
        return value, log_jacobian
    if type(base) is dist.Uniform:
        return _constrain_uniform(base, coordinates)
    if _may_have_infinite_bound(base):
        return _constrain_interval(*compute_bounds(base), coordinates)
    value, log_jacobian = _apply_transform(biject_to(distribution.support), coordinates)
    if type(base) is dist.Beta:
        return value, _compute_beta_jacobian(base, coordinates, value)
    return value, log_jacobian


def unconstrain(distribution: dist.Distribution, value: Any) -> Any:
    """Return the coordinates of `value`, which are NaN outside the support."""
    if distribution.is_discrete:
        return value.astype(float)
    base = unwrap(distribution)
    if get_element_support(base) is constraints.simplex:
        log_value = jnp.where(_may_underflow(base), _expand_log(jnp.log(value)), jnp.log(value))
        return log_value[..., :-1] - log_value[..., -1:]
    if type(base) in (dist.Gamma, dist.Chi2, dist.InverseGamma):
        sign = -1 if type(base) is dist.InverseGamma else 1
        expanded = sign * _expand_log(sign * jnp.log(value))
        return jnp.where(_may_underflow(base), expanded, jnp.log(value))
    if parts := _list_applied_transforms(base):
        return unconstrain(base.base_dist, transforms.ComposeTransform(parts).inv(value))
    if type(base) is dist.Uniform:
        return lax.sub(lax.log(value - base.low), lax.log(base.high - value))
    if _may_have_infinite_bound(base):
        return _unconstrain_interval(*compute_bounds(base), value)
    return biject_to(distribution.support).inv(value)


def compress_log(log_value: Any, xp: Any = jnp) -> Any:
    """Return `log_value`, compressed invertibly below −660 so that its exponential is not zero.

    Half of Gamma(0.001, 0.001) lies below 1e-308. A model sees such a value as about 1e-290, and
    the digits still say where in that range the draw is.
    """
    excess = xp.maximum(_LOG_SMALLEST - log_value, 0.0)
    return xp.where(excess > 0, _LOG_SMALLEST - xp.log1p(excess), log_value)


def _expand_log(compressed: Any) -> Any:
    excess = jnp.clip(_LOG_SMALLEST - compressed, 0.0, 40.0)
    return jnp.where(excess > 0, _LOG_SMALLEST - jnp.expm1(excess), compressed)


def _may_underflow(base: dist.Distribution) -> Any:
    """One flag for the whole site, so that it is folded away where the concentration is fixed."""
    if type(base) not in (dist.Gamma, dist.Chi2, dist.InverseGamma, dist.Dirichlet):
        return False
    return jnp.min(jnp.asarray(base.concentration)) < MIN_SAFE_CONCENTRATION


def _constrain_gamma(base: dist.Distribution, coordinates: Any) -> tuple[Any, Any]:
    sign = -1 if type(base) is dist.InverseGamma else 1
    compressed = sign * compress_log(sign * coordinates)
    # The density in coordinates is proportional to exp(sign × concentration × coordinate) there.
    correction = compressed + sign * base.concentration * (coordinates - compressed)
    may_underflow = _may_underflow(base)
    value = jnp.exp(jnp.where(may_underflow, compressed, coordinates))
    return value, jnp.where(may_underflow, correction, coordinates).sum()


def _constrain_simplex(base: dist.Distribution, coordinates: Any) -> tuple[Any, Any]:
    """Use log ratios to the last entry, which unlike stick-breaking are exact for tiny entries."""
    logits = jnp.concatenate([coordinates, jnp.zeros((*coordinates.shape[:-1], 1))], axis=-1)
    log_value = log_jacobian = jax.nn.log_softmax(logits)
    if type(base) is dist.Dirichlet:
        compressed, may_underflow = compress_log(log_value), _may_underflow(base)
        correction = compressed + base.concentration * (log_value - compressed)
        log_jacobian = jnp.where(may_underflow, correction, log_value)
        log_value = jnp.where(may_underflow, compressed, log_value)
    return jnp.exp(log_value), log_jacobian.sum()


def _constrain_uniform(base: dist.Uniform, coordinates: Any) -> tuple[Any, Any]:
    """NumPyro's logistic map in `lax`, which is five times quicker to trace for each new shape."""
    limits, width = np.finfo(float), base.high - base.low
    fraction = lax.min(lax.max(lax.logistic(coordinates), limits.tiny), 1 - limits.eps)
    exponent = lax.neg(lax.abs(coordinates))
    log_slope = lax.sub(exponent, lax.mul(lax.log1p(lax.exp(exponent)), 2.0))
    return base.low + width * fraction, (jnp.log(width) + log_slope).sum()


def _compute_beta_jacobian(beta: Any, coordinates: Any, value: Any) -> Any:
    """Include what the density loses where `value` has rounded: a U-shaped Beta has mass there."""
    ends = (beta.concentration1, coordinates, value), (beta.concentration0, -coordinates, 1 - value)
    return sum((a * jax.nn.log_sigmoid(x) - (a - 1) * jnp.log(y)).sum() for a, x, y in ends)


def _list_applied_transforms(base: dist.Distribution) -> list[transforms.Transform]:
    """Return the transforms to apply after the bijection of `base.base_dist`; none if unbounded."""
    parts = list_transforms(base)
    is_affine = all(isinstance(part, transforms.AffineTransform) for part in parts)
    if parts and is_affine and get_element_support(base.base_dist) is constraints.real:
        return [] if parts[-1].domain is constraints.real else parts
    return parts


def _apply_transform(transform: transforms.Transform, x: Any) -> tuple[Any, Any]:
    y = transform(x)
    event_dim = (
        0 if isinstance(transform, transforms.AffineTransform) else transform.codomain.event_dim
    )
    terms = transform.log_abs_det_jacobian(x, y)
    return y, jnp.broadcast_to(terms, y.shape[: y.ndim - event_dim]).sum()


def _may_have_infinite_bound(base: dist.Distribution) -> bool:
    support = get_element_support(base)
    if isinstance(base, dist.MixtureGeneral):
        return not support.event_dim
    is_fixed = isinstance(support, constraints.ParameterFreeConstraint)
    return isinstance(support, _BOUNDED) and not is_fixed


def _constrain_interval(low: Any, high: Any, coordinates: Any) -> tuple[Any, Any]:
    has_low, has_high, low, high = _split_bounds(low, high)
    width = jnp.where(has_low & has_high, high - low, 1.0)
    two_sided = low + width * jax.nn.sigmoid(coordinates)
    log_slope = jnp.log(width) + jax.nn.log_sigmoid(coordinates) + jax.nn.log_sigmoid(-coordinates)
    distance = jnp.exp(coordinates)
    value = _select(has_low, has_high, two_sided, low + distance, high - distance, coordinates)
    log_jacobian = _select(has_low, has_high, log_slope, coordinates, coordinates, 0.0)
    return value, jnp.broadcast_to(log_jacobian, value.shape).sum()


def _unconstrain_interval(low: Any, high: Any, value: Any) -> Any:
    has_low, has_high, low, high = _split_bounds(low, high)
    above, below = jnp.log(value - low), jnp.log(high - value)
    return _select(has_low, has_high, above - below, above, below, value)


def _split_bounds(low: Any, high: Any) -> tuple[Any, Any, Any, Any]:
    has_low, has_high = low > -jnp.inf, high < jnp.inf
    return has_low, has_high, jnp.where(has_low, low, 0.0), jnp.where(has_high, high, 0.0)


def _select(has_low: Any, has_high: Any, both: Any, low: Any, high: Any, neither: Any) -> Any:
    return jnp.where(has_high, jnp.where(has_low, both, high), jnp.where(has_low, low, neither))
