"""Log cdf and log survival functions of NumPyro's scalar families, accurate in both tails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import erf

from upix.graph.special import (
    log1mexp,
    log_incomplete_beta,
    log_lower_gamma,
    log_normal_survival,
    log_upper_gamma,
)
from upix.staging.supports import compute_bounds, unwrap

#: log P(X ≤ x) and log P(X > x).
type Tails = tuple[Any, Any]

# An interval that holds less than this fraction of its tail is integrated by the midpoint rule.
_NARROW_FRACTION = 1e-6
# With more degrees of freedom `betainc` is less accurate than a normalizing transform.
_LARGE_DEGREES_OF_FREEDOM = 1e4


def compute_log_tails(distribution: dist.Distribution, x: Any) -> Tails:
    """Return log P(X ≤ x) and log P(X > x) for any `x`, in the support or not."""
    distribution, x = unwrap(distribution), jnp.asarray(x, float)
    low, high = compute_bounds(distribution)
    is_below, is_above = x < low if distribution.is_discrete else x <= low, x >= high
    interior = jnp.where(is_below | is_above, find_interior_point(low, high), x)
    formula = _FORMULAS.get(type(distribution).cdf, _from_cdf)
    log_cdf, log_survival = formula(distribution, interior)
    return (
        jnp.where(is_below, -jnp.inf, jnp.where(is_above, 0.0, log_cdf)),
        jnp.where(is_below, 0.0, jnp.where(is_above, -jnp.inf, log_survival)),
    )


def select_smaller_tail(distribution: dist.Distribution, low: Any, high: Any) -> tuple[Any, ...]:
    """Return whether the upper tail measures (low, high] better, and that tail at both ends.

    The log probability that includes the interval comes first.
    """
    low_cdf, low_survival = compute_log_tails(distribution, low)
    high_cdf, high_survival = compute_log_tails(distribution, high)
    is_upper = low_survival < high_cdf
    including = jnp.where(is_upper, low_survival, high_cdf)
    return is_upper, including, jnp.where(is_upper, high_survival, low_cdf)


def compute_log_mass(distribution: dist.Distribution, low: Any, high: Any) -> Any:
    """Return log P(low < X ≤ high)."""
    _, including, excluding = select_smaller_tail(distribution, low, high)
    log_ratio = jnp.where(excluding == -jnp.inf, -jnp.inf, excluding - including)
    log_mass = including + log1mexp(log_ratio)
    if distribution.is_discrete:
        return log_mass
    is_narrow = (log_ratio > -_NARROW_FRACTION) & (high > low) & (high - low < jnp.inf)
    interior = find_interior_point(*compute_bounds(distribution))
    log_density = distribution.log_prob(jnp.where(is_narrow, (low + high) / 2, interior))
    log_width = jnp.log(jnp.where(is_narrow, high - low, 1.0))
    return jnp.where(is_narrow, log_density + log_width, log_mass)


def find_interior_point(low: Any, high: Any) -> Any:
    """Return a finite point between the bounds, to evaluate where the result is discarded."""
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    one_sided = jnp.where(has_low, low + 1, jnp.where(has_high, high - 1, 0.0))
    return jnp.where(has_low & has_high, (low + high) / 2, one_sided)


def _from_cdf(self: Any, x: Any) -> Tails:
    cdf = self.cdf(x)
    return jnp.log(cdf), jnp.log1p(-cdf)


def _from_one_tail(is_upper: Any, log_tail: Any) -> Tails:
    complement = log1mexp(log_tail)
    return jnp.where(is_upper, complement, log_tail), jnp.where(is_upper, log_tail, complement)


def _from_log_hazard(log_hazard: Any) -> Tails:
    """Return the tails of a distribution whose cumulative hazard is exp(`log_hazard`)."""
    hazard = jnp.exp(log_hazard)
    return jnp.where(log_hazard < -36, log_hazard, log1mexp(-hazard)), -hazard


def _symmetric(log_survival: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Tails]:
    """Return the formula of a location-scale family, given its log survival at z ≥ 0."""

    def compute(self: Any, x: Any) -> Tails:
        z = (x - self.loc) / self.scale
        log_tail = log_survival(self, jnp.where(z < 0, -z, z))
        complement = jnp.log1p(-jnp.exp(log_tail))
        return jnp.where(z < 0, log_tail, complement), jnp.where(z < 0, complement, log_tail)

    return compute


def _student_survival(self: Any, z: Any) -> Any:
    df = jnp.asarray(self.df, float)
    # Both forms have an infinite derivative in z² at zero.
    squared = jnp.where(z > 1e-100, z, 1e-100) ** 2
    normal_z = jnp.sqrt(jnp.maximum(df - 0.5, 1.0) * jnp.log1p(squared / df))
    exact = log_incomplete_beta(df / 2, jnp.asarray(0.5), df / (df + squared)) - jnp.log(2.0)
    return jnp.where(df > _LARGE_DEGREES_OF_FREEDOM, log_normal_survival(normal_z), exact)


def _soft_laplace_survival(_: Any, z: Any) -> Any:
    near = jnp.log(jnp.arctan(jnp.exp(-jnp.minimum(z, 40.0))))
    return jnp.where(z > 40, -z, near) + jnp.log(2 / jnp.pi)


def _half_normal(z: Any) -> Tails:
    return jnp.log(erf(z / 2**0.5)), log_normal_survival(z) + jnp.log(2.0)


def _half_cauchy(self: Any, x: Any) -> Tails:
    angles = jnp.arctan2(x, self.scale), jnp.arctan2(self.scale, x)
    return jnp.log(angles[0] * 2 / jnp.pi), jnp.log(angles[1] * 2 / jnp.pi)


def _gamma(concentration: Any, x: Any) -> Tails:
    concentration = jnp.asarray(concentration, float)
    return log_lower_gamma(concentration, x), log_upper_gamma(concentration, x)


def _beta(a: Any, b: Any, x: Any, complement: Any) -> Tails:
    a, b = jnp.asarray(a, float), jnp.asarray(b, float)
    is_upper = x > (a + 1) / (a + b + 2)
    arguments = (jnp.where(is_upper, *pair) for pair in ((b, a), (a, b), (complement, x)))
    return _from_one_tail(is_upper, log_incomplete_beta(*arguments))


def _gamma_poisson(self: Any, x: Any) -> Tails:
    rate = jnp.minimum(self.rate, 1e300)
    return _beta(self.concentration, jnp.floor(x) + 1, rate / (1 + rate), 1 / (1 + rate))


def _gompertz(self: Any, x: Any) -> Tails:
    return _from_log_hazard(jnp.log(self.concentration) + self.rate * x + log1mexp(-self.rate * x))


def _dagum(self: Any, x: Any) -> Tails:
    logit = self.sharpness * (jnp.log(self.scale) - jnp.log(x))
    log_softplus = jnp.where(logit < -36, logit, jnp.log(jax.nn.softplus(jnp.maximum(logit, -36))))
    return _from_log_hazard(jnp.log(self.concentration) + log_softplus)[::-1]


def _asymmetric_laplace(self: Any, x: Any) -> Tails:
    z = x - self.loc
    scale = jnp.where(z < 0, self.left_scale, self.right_scale)
    fraction = scale / (self.left_scale + self.right_scale)
    return _from_one_tail(z >= 0, jnp.log(fraction) - jnp.abs(z) / scale)


def _transformed(self: Any, x: Any) -> Tails:
    sign = 1
    for transform in reversed(self.transforms):
        if isinstance(transform, dist.transforms.ExpTransform | dist.transforms.PowerTransform):
            x = jnp.maximum(x, jnp.finfo(float).tiny)
        sign, x = sign * transform.sign, transform.inv(x)
    log_cdf, log_survival = compute_log_tails(self.base_dist, x)
    return jnp.where(sign < 0, log_survival, log_cdf), jnp.where(sign < 0, log_cdf, log_survival)


def _mixture(self: Any, x: Any) -> Tails:
    if isinstance(self, dist.MixtureSameFamily):
        tails = list(compute_log_tails(self.component_distribution, x[..., None]))
    else:
        each = [compute_log_tails(part, x) for part in self.component_distributions]
        tails = [jnp.stack(jnp.broadcast_arrays(*side), -1) for side in zip(*each, strict=True)]
    log_weights = jax.nn.log_softmax(self.mixing_distribution.logits)
    log_cdf, log_survival = (jax.nn.logsumexp(log_weights + tail, -1) for tail in tails)
    return log_cdf, log_survival


def _truncated(self: Any, x: Any) -> Tails:
    low, high = compute_bounds(self)
    log_total = compute_log_mass(self.base_dist, low, high)
    return (
        compute_log_mass(self.base_dist, low, x) - log_total,
        compute_log_mass(self.base_dist, x, high) - log_total,
    )


TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
    dist.LeftTruncatedGamma,
    dist.RightTruncatedGamma,
    dist.TwoSidedTruncatedGamma,
)

#: By `cdf` method, so that a subclass with a `cdf` of its own keeps it.
_FORMULAS: dict[Any, Callable[[Any, Any], Tails]] = {
    dist.Normal.cdf: _symmetric(lambda _, z: log_normal_survival(z)),
    dist.Cauchy.cdf: _symmetric(lambda _, z: jnp.log(jnp.arctan2(1.0, z) / jnp.pi)),
    dist.Laplace.cdf: _symmetric(lambda _, z: -z - jnp.log(2.0)),
    dist.Logistic.cdf: _symmetric(lambda _, z: -z - jnp.log1p(jnp.exp(-z))),
    dist.SoftLaplace.cdf: _symmetric(_soft_laplace_survival),
    dist.StudentT.cdf: _symmetric(_student_survival),
    dist.HalfNormal.cdf: lambda d, x: _half_normal(x / d.scale),
    dist.Levy.cdf: lambda d, x: _half_normal(jnp.sqrt(d.scale / (x - d.loc)))[::-1],
    dist.HalfCauchy.cdf: _half_cauchy,
    dist.Exponential.cdf: lambda d, x: _from_log_hazard(jnp.log(d.rate) + jnp.log(x)),
    dist.Weibull.cdf: lambda d, x: _from_log_hazard(d.concentration * jnp.log(x / d.scale)),
    dist.Gumbel.cdf: lambda d, x: _from_log_hazard((d.loc - x) / d.scale)[::-1],
    dist.Gompertz.cdf: _gompertz,
    dist.Dagum.cdf: _dagum,
    dist.LowerTruncatedPowerLaw.cdf: lambda d, x: _from_one_tail(
        True, (1 + d.alpha) * jnp.log(x / d.low)
    ),
    dist.Gamma.cdf: lambda d, x: _gamma(d.concentration, d.rate * x),
    dist.Poisson.cdf: lambda d, x: _gamma(jnp.floor(x) + 1, 1.0 * d.rate)[::-1],
    dist.Beta.cdf: lambda d, x: _beta(d.concentration1, d.concentration0, x, 1 - x),
    dist.GammaPoisson.cdf: _gamma_poisson,
    dist.AsymmetricLaplace.cdf: _asymmetric_laplace,
    dist.AsymmetricLaplaceQuantile.cdf: lambda d, x: _asymmetric_laplace(d._ald, x),
    dist.TransformedDistribution.cdf: _transformed,
    dist.MixtureGeneral.cdf: _mixture,
    **{family.cdf: _truncated for family in TRUNCATED},
}
