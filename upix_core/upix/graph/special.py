"""Logarithms of special functions, in JAX, that stay accurate where the functions underflow.

The series and continued fractions are those of the NIST Digital Library of Mathematical Functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

_STIRLING_THRESHOLD = 1e3
_NORMAL_SERIES_THRESHOLD = 25.0
# Below this a function's own value is replaced by its continued fraction, which converges in
# `_FRACTION_DEPTH` terms so far out in a tail.
_UNDERFLOW_THRESHOLD, _FRACTION_DEPTH = 1e-250, 8


def log_rising_factorial(start: Any, step_count: Any) -> Any:
    """Return log Γ(start + step_count) − log Γ(start), by Stirling's series where they cancel."""
    start, step_count = 1.0 * start, 1.0 * step_count
    is_large = start > _STIRLING_THRESHOLD
    large = jnp.where(is_large, start, _STIRLING_THRESHOLD)
    series = step_count * (jnp.log(large) - 1)
    series += (step_count + large - 0.5) * jnp.log1p(step_count / large)
    series += (1 / (step_count + large) - 1 / large) / 12
    return jnp.where(is_large, series, lax.lgamma(start + step_count) - lax.lgamma(start))


def log_beta(a: Any, b: Any) -> Any:
    """Return log B(a, b). `jax.scipy.special.betaln` has 700 operations and compiles slowly."""
    smaller, larger = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    limit = jnp.where(smaller > 0, jnp.inf, -jnp.inf)
    log_ratio = jnp.where(larger == jnp.inf, limit, log_rising_factorial(larger, smaller))
    return lax.lgamma(smaller) - log_ratio


def log1mexp(x: Any) -> Any:
    """Return log(1 − exp(x)) for x ≤ 0, with a finite gradient at 0 (Mächler 2012)."""
    is_near_zero = x > -0.693
    near = jnp.log(-jnp.expm1(jnp.where(is_near_zero & (x < 0), x, -1.0)))
    far = jnp.log1p(-jnp.exp(jnp.where(is_near_zero, -1.0, x)))
    return jnp.where(is_near_zero, jnp.where(x < 0, near, -jnp.inf), far)


def log_normal_survival(z: Any) -> Any:
    """Return log P(Z > z) of the standard normal, for z ≥ 0 (DLMF 7.12.1)."""
    is_far = z > _NORMAL_SERIES_THRESHOLD
    far, near = jnp.where(is_far, z, _NORMAL_SERIES_THRESHOLD), jnp.where(is_far, 0.0, z)
    ratio = 1 / far**2
    series = 1 - ratio * (1 - 3 * ratio * (1 - 5 * ratio * (1 - 7 * ratio)))
    asymptote = jnp.log(series / (far * (2 * jnp.pi) ** 0.5)) - far**2 / 2
    return jnp.where(is_far, asymptote, jnp.log(lax.erfc(near / 2**0.5) / 2))


def log_lower_gamma(a: Any, x: Any) -> Any:
    """Return the log of the regularized lower incomplete gamma function (DLMF 8.9.1)."""
    value = special.gammainc(a, x)
    tail_x = jnp.where(value < _UNDERFLOW_THRESHOLD, x, a / 2)
    numerators = [
        (-(a + index // 2) if index % 2 == 0 else (index + 1) // 2) * tail_x
        for index in range(_FRACTION_DEPTH)
    ]
    fraction = _evaluate_fraction([a + index for index in range(_FRACTION_DEPTH + 1)], numerators)
    return _replace_underflow(value, _log_gamma_kernel(a, tail_x) - jnp.log(fraction))


def log_upper_gamma(a: Any, x: Any) -> Any:
    """Return the log of the regularized upper incomplete gamma function (DLMF 8.9.2)."""
    value = special.gammaincc(a, x)
    tail_x = jnp.where(value < _UNDERFLOW_THRESHOLD, x, 2 * a + 100)
    fraction = _evaluate_fraction(
        [tail_x + 2 * index + 1 - a for index in range(_FRACTION_DEPTH + 1)],
        [index * (a - index) for index in range(1, _FRACTION_DEPTH + 1)],
    )
    return _replace_underflow(value, _log_gamma_kernel(a, tail_x) - jnp.log(fraction))


@jax.custom_jvp
def log_incomplete_beta(a: Any, b: Any, x: Any) -> Any:
    """Return the log of the regularized incomplete beta function I_x(a, b) (DLMF 8.17.22)."""
    numerators = []
    for m in range(_FRACTION_DEPTH // 2):
        numerators.append(-(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)))
        numerators.append((m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2)))
    fraction = _evaluate_fraction([1.0] * (_FRACTION_DEPTH + 1), numerators)
    log_tail = a * jnp.log(x) + b * jnp.log1p(-x) - log_beta(a, b) - jnp.log(a * fraction)
    return _replace_underflow(special.betainc(a, b, x), log_tail)


@log_incomplete_beta.defjvp
def _differentiate_incomplete_beta(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """JAX has no derivative of `betainc` in a and b, so those are central differences."""
    a, b, x = jnp.broadcast_arrays(*primals)
    step = 1e-5
    a_factors = jnp.array([1, 1 + step, 1 - step, 1, 1]).reshape(-1, *[1] * x.ndim)
    values = log_incomplete_beta(a * a_factors, b * jnp.roll(a_factors, 2, axis=0), x)
    log_density = (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - log_beta(a, b)
    partials = (
        (values[1] - values[2]) / (2 * step * a),
        (values[3] - values[4]) / (2 * step * b),
        jnp.where((x > 0) & (x < 1), jnp.exp(log_density - values[0]), 0.0),
    )
    return values[0], sum(p * tangent for p, tangent in zip(partials, tangents, strict=True))


def _log_gamma_kernel(a: Any, x: Any) -> Any:
    return a * jnp.log(x) - x - special.gammaln(a)


def _evaluate_fraction(denominators: Sequence[Any], numerators: Sequence[Any]) -> Any:
    """Return b₀ + a₁ / (b₁ + a₂ / (b₂ + …)) for `denominators` b and `numerators` a."""
    value = denominators[-1]
    for denominator, numerator in zip(denominators[-2::-1], numerators[::-1], strict=True):
        value = denominator + numerator / value
    return value


def _replace_underflow(value: Any, log_tail: Any) -> Any:
    has_underflowed = value < _UNDERFLOW_THRESHOLD
    return jnp.where(has_underflowed, log_tail, jnp.log(jnp.where(has_underflowed, 1.0, value)))
