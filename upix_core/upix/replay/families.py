"""Closed forms for the most common distributions, which cost a tenth of a `SiteFunction`.

They hold for ordinary arguments only. Where a result is not finite there is none, and the
`SiteFunction` decides; it alone defines what happens outside a support or at invalid parameters.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpy.random import Generator
from scipy import special

from upix.graph.eager import Concrete, as_concrete
from upix.slp.bijections import MIN_SAFE_CONCENTRATION

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
# NumPyro clips probabilities, and the logistic function, near 0 and 1.
_MIN_PROBABILITY, _MAX_LOGIT = 1e-12, 27.0


class _ScalarMath:
    exp, log, log1p, lgamma, require = math.exp, math.log, math.log1p, math.lgamma, bool


class _ArrayMath:
    exp, log, log1p, lgamma, require = np.exp, np.log, np.log1p, special.gammaln, np.all


def _constrain_real(xp: Any, x: Any, *_: Any) -> tuple[Any, Any]:
    return x, 0.0


def _constrain_positive(xp: Any, x: Any, *_: Any) -> tuple[Any, Any]:
    return xp.exp(x), x


def _constrain_interval(xp: Any, x: Any, low: Any, high: Any) -> tuple[Any, Any]:
    if not xp.require(abs(x) < _MAX_LOGIT):
        return x, math.nan
    fraction = 1 / (1 + xp.exp(-x))
    return low + (high - low) * fraction, xp.log((high - low) * fraction * fraction) - x


def _log_normal(xp: Any, value: Any, loc: Any, scale: Any) -> Any:
    z = (value - loc) / scale
    return -0.5 * z * z - (xp.log(scale) + _LOG_SQRT_2PI)


def _log_gamma(xp: Any, value: Any, shape: Any, rate: Any) -> Any:
    if not xp.require(shape >= MIN_SAFE_CONCENTRATION):
        return math.nan
    return shape * xp.log(rate) - xp.lgamma(shape) + (shape - 1) * xp.log(value) - rate * value


def _log_probability(probability: float) -> float:
    return math.log(probability) if _MIN_PROBABILITY < probability < 1 - 1e-8 else math.nan


def _log_bernoulli(xp: Any, value: int, probs: float) -> float:
    return _log_probability(probs if value else 1 - probs) if value in (0, 1) else math.nan


def _log_categorical(xp: Any, value: int, probs: np.ndarray) -> float:
    return _log_probability(probs[value]) if 0 <= value < len(probs) else math.nan


def _log_poisson(xp: Any, value: int, rate: float) -> float:
    return value * math.log(rate) - rate - math.lgamma(value + 1)


def _log_discrete_uniform(xp: Any, value: int, low: float, high: float) -> float:
    return -math.log(high - low + 1) if low <= value <= high else math.nan


class Family(NamedTuple):
    parameter_names: tuple[str, ...]
    #: (xp, value, *parameters) → the log density of each element.
    log_density: Callable[..., Any]
    #: (rng, *parameters, size) → a draw. Raises `ValueError` at invalid parameters.
    draw: Callable[..., Any]
    #: (xp, coordinates, *parameters) → value, log Jacobian of each element. None if discrete.
    constrain: Callable[..., tuple[Any, Any]] | None = None


_FAMILIES: dict[type, Family] = {
    dist.Normal: Family(("loc", "scale"), _log_normal, Generator.normal, _constrain_real),
    dist.LogNormal: Family(
        ("loc", "scale"),
        lambda xp, x, loc, scale: _log_normal(xp, xp.log(x), loc, scale) - xp.log(x),
        Generator.lognormal,
        _constrain_positive,
    ),
    dist.HalfNormal: Family(
        ("scale",),
        lambda xp, x, scale: _log_normal(xp, x, 0.0, scale) + math.log(2),
        lambda rng, scale, size: abs(rng.normal(0.0, scale, size)),
        _constrain_positive,
    ),
    dist.Exponential: Family(
        ("rate",),
        lambda xp, x, rate: xp.log(rate) - rate * x,
        lambda rng, rate, size: rng.exponential(1 / rate, size),
        _constrain_positive,
    ),
    dist.Gamma: Family(
        ("concentration", "rate"),
        _log_gamma,
        lambda rng, shape, rate, size: rng.gamma(shape, 1 / rate, size),
        _constrain_positive,
    ),
    dist.Uniform: Family(
        ("low", "high"),
        lambda xp, x, low, high: -xp.log(high - low),
        Generator.uniform,
        _constrain_interval,
    ),
    dist.BernoulliProbs: Family(
        ("probs",), _log_bernoulli, lambda rng, probs, _: rng.binomial(1, probs)
    ),
    dist.CategoricalProbs: Family(
        ("probs",), _log_categorical, lambda rng, probs, _: rng.choice(len(probs), p=probs)
    ),
    dist.Poisson: Family(("rate",), _log_poisson, Generator.poisson),
    dist.DiscreteUniform: Family(
        ("low", "high"),
        _log_discrete_uniform,
        lambda rng, low, high, _: rng.integers(low, high + 1),
    ),
}


class ClosedForm:
    """A distribution of a known family, with its parameters as floats or NumPy arrays."""

    __slots__ = ("_family", "_parameters", "is_binary", "is_discrete", "shape", "size")

    def __init__(self, family: Family, base: dist.Distribution, shape: tuple[int, ...]) -> None:
        self._family, self.shape, self.size = family, shape, math.prod(shape)
        self._parameters = [_convert_number(getattr(base, x)) for x in family.parameter_names]
        self.is_discrete = family.constrain is None
        self.is_binary = family.log_density is _log_bernoulli

    def draw(self, rng: Generator) -> np.ndarray | None:
        """Return a draw, or None if the parameters are not ordinary."""
        try:
            value = np.asarray(self._family.draw(rng, *self._parameters, self.shape or None))
        except (ArithmeticError, ValueError):
            return None
        return value if self.is_discrete or math.isfinite(self.compute_log_prior(value)) else None

    def evaluate_latent(self, coordinates: Sequence[float]) -> tuple[Any, float] | None:
        """Return the value at `coordinates`, and their log density."""
        _, log_density, _, constrain = self._family
        parameters = self._parameters
        try:
            if constrain is None:
                value = int(coordinates[0])
                total = log_density(_ScalarMath, value, *parameters)
                return (np.int64(value), total) if math.isfinite(total) else None
            if self.shape:
                x = np.array(coordinates, float).reshape(self.shape)
                value, log_jacobian = constrain(_ArrayMath, x, *parameters)
                total = np.sum(log_density(_ArrayMath, value, *parameters) + log_jacobian)
            else:
                value, log_jacobian = constrain(_ScalarMath, float(coordinates[0]), *parameters)
                total = log_density(_ScalarMath, value, *parameters) + log_jacobian
                value = np.float64(value)
        except (ArithmeticError, ValueError):
            return None
        return (value, float(total)) if math.isfinite(total) else None

    def compute_log_prior(self, value: Any) -> float:
        """Return the log density of a latent's `value`, or NaN if there is no closed form."""
        _, log_density, _, constrain = self._family
        parameters = self._parameters
        is_outside = constrain is _constrain_positive and np.any(value < 0)
        if constrain is _constrain_interval:
            is_outside = np.any((value < parameters[0]) | (value > parameters[1]))
        try:
            if is_outside or not self.shape:
                return (
                    -math.inf if is_outside else log_density(_ScalarMath, value.item(), *parameters)
                )
            return float(
                np.broadcast_to(log_density(_ArrayMath, value, *parameters), self.shape).sum()
            )
        except (ArithmeticError, ValueError):
            return math.nan

    def compute_log_likelihood(self, data: np.ndarray) -> Any:
        """Return the log density of each element of `data`, or NaN if there is no closed form."""
        _, log_density, _, constrain = self._family
        try:
            if constrain is _constrain_real and data.ndim and self.shape in ((), data.shape):
                return log_density(_ArrayMath, data, *self._parameters)
            is_scalar = not (self.shape or data.ndim)
            if is_scalar and (
                constrain is _constrain_real or (not constrain and data.dtype == int)
            ):
                return log_density(_ScalarMath, data.item(), *self._parameters)
        except (ArithmeticError, ValueError):
            pass
        return math.nan


def find_closed_form(distribution: dist.Distribution) -> ClosedForm | None:
    """Return the closed form of a continuous or a scalar discrete distribution, if it has one."""
    base = distribution
    while type(base) is dist.ExpandedDistribution or type(base) is dist.Independent:
        base = base.base_dist
    if (family := _FAMILIES.get(type(base))) is None:
        return None
    shape = tuple(map(operator.index, distribution.batch_shape + distribution.event_shape))
    if shape and (family.constrain is None or 0 in shape):
        return None
    return ClosedForm(family, base, shape)


def _convert_number(value: Any) -> Any:
    if type(value) is float:
        return value
    array = value.value if type(value) is Concrete else as_concrete(value).value
    return array.astype(float, copy=False) if array.ndim else float(array)
