"""Numerically stable replacements for methods of NumPyro's distributions.

The families here tend to a limit, such as the normal or the Poisson, as a parameter grows. Near it
NumPyro's formulas are all rounding error, and can be thousands of nats too high: a spurious mode.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, xlog1py
from numpyro.distributions.util import validate_sample

from upix.graph.special import log1mexp, log_rising_factorial
from upix.staging import truncation
from upix.staging.supports import compute_bounds, is_in_support
from upix.staging.tails import TRUNCATED, find_interior_point

#: The methods that `replace_methods` may set on an instance.
REPLACED_METHODS = ("log_prob", "sample", "_validate_sample", "component_log_probs")


def replace_methods(distribution: dist.Distribution) -> None:
    """Give this one instance the stable methods, except where its class overrides NumPyro's."""
    for name in REPLACED_METHODS:
        replacement = _REPLACEMENTS.get(getattr(type(distribution), name, None))
        if name == "log_prob" and type(distribution) is dist.OrderedLogistic:
            replacement = _ordered_logistic_log_prob
        if replacement:
            vars(distribution)[name] = MethodType(replacement, distribution)


@validate_sample
def _student_log_prob(self: Any, value: Any) -> Any:
    return _log_student(self.df, ((value - self.loc) / self.scale) ** 2, 1) - jnp.log(self.scale)


@validate_sample
def _multivariate_student_log_prob(self: Any, value: Any) -> Any:
    factor, size = self.scale_tril, self.scale_tril.shape[-1]
    inverse = solve_triangular(factor, jnp.broadcast_to(jnp.eye(size), factor.shape), lower=True)
    squared_distance = (jnp.einsum("...ij,...j->...i", inverse, value - self.loc) ** 2).sum(axis=-1)
    log_determinant = jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)
    return _log_student(self.df, squared_distance, size) - log_determinant


def _log_student(df: Any, squared_distance: Any, size: int) -> Any:
    log_normalizer = size / 2 * jnp.log(df * jnp.pi) - log_rising_factorial(df / 2, size / 2)
    return -log_normalizer - (df + size) / 2 * jnp.log1p(squared_distance / df)


@validate_sample
def _gamma_poisson_log_prob(self: Any, value: Any) -> Any:
    shape, count = self.concentration, 1.0 * value
    log_probability = -shape * jnp.log1p(1 / self.rate) - xlog1py(count, self.rate)
    return _log_multiset_coefficient(shape, count) + log_probability


@validate_sample
def _negative_binomial_logits_log_prob(self: Any, value: Any) -> Any:
    shape, count = self.total_count, 1.0 * value
    per_count = jnp.where(count == 0, 0.0, jax.nn.softplus(-self.logits))
    log_probability = -shape * jax.nn.softplus(self.logits) - count * per_count
    return _log_multiset_coefficient(shape, count) + log_probability


@validate_sample
def _beta_binomial_log_prob(self: Any, value: Any) -> Any:
    successes, failures = 1.0 * value, 1.0 * (self.total_count - value)
    return _log_multiset_coefficient(failures + 1, successes) + _log_urn(self, successes, failures)


@validate_sample
def _beta_negative_binomial_log_prob(self: Any, value: Any) -> Any:
    return _log_multiset_coefficient(self.n, 1.0 * value) + _log_urn(self, 1.0 * value, self.n)


def _log_urn(self: Any, successes: Any, failures: Any) -> Any:
    """Return the log probability of one sequence of draws from Pólya's urn."""
    a, b = self.concentration1, self.concentration0
    log_numerator = log_rising_factorial(a, successes) + log_rising_factorial(b, failures)
    return log_numerator - log_rising_factorial(a + b, successes + failures)


@validate_sample
def _dirichlet_multinomial_log_prob(self: Any, value: Any) -> Any:
    shapes, counts = self.concentration, 1.0 * value
    log_numerator = _log_multiset_coefficient(shapes, counts).sum(axis=-1)
    return log_numerator - _log_multiset_coefficient(shapes.sum(axis=-1), counts.sum(axis=-1))


def _log_multiset_coefficient(size: Any, count: Any) -> Any:
    return log_rising_factorial(size, count) - gammaln(count + 1)


@validate_sample
def _ordered_logistic_log_prob(self: Any, value: Any) -> Any:
    """Use σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b)), in which nothing cancels."""
    cutpoints = 1.0 * self.cutpoints
    logits = cutpoints - self.predictor[..., None]

    def pad(terms: Any, before: int, after: int) -> Any:
        return jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(before, after)])

    table = pad(jax.nn.log_sigmoid(logits), 0, 1) + pad(jax.nn.log_sigmoid(-logits), 1, 0)
    table += pad(log1mexp(-jnp.diff(cutpoints)), 1, 1)
    is_selected = jnp.asarray(value)[..., None] == jnp.arange(table.shape[-1])
    return jnp.where(is_selected, table, 0.0).sum(axis=-1)


def _compute_component_density(component: Any, value: Any) -> Any:
    is_inside = is_in_support(component, value)
    if not component.is_discrete and not component.event_dim:
        # Outside the support, `log_prob` may be NaN and would make the gradient NaN.
        value = jnp.where(is_inside, value, find_interior_point(*compute_bounds(component)))
    return jnp.where(is_inside, component.log_prob(value), -jnp.inf)


def _mixture_component_log_probs(self: Any, value: Any) -> Any:
    log_densities = [_compute_component_density(x, value) for x in self.component_distributions]
    stacked = jnp.stack(jnp.broadcast_arrays(*log_densities), axis=-1)
    return jax.nn.log_softmax(self.mixing_distribution.logits) + stacked


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    dist.StudentT.log_prob: _student_log_prob,
    dist.MultivariateStudentT.log_prob: _multivariate_student_log_prob,
    dist.GammaPoisson.log_prob: _gamma_poisson_log_prob,
    dist.NegativeBinomialLogits.log_prob: _negative_binomial_logits_log_prob,
    dist.BetaBinomial.log_prob: _beta_binomial_log_prob,
    dist.BetaNegativeBinomial.log_prob: _beta_negative_binomial_log_prob,
    dist.DirichletMultinomial.log_prob: _dirichlet_multinomial_log_prob,
    dist.MixtureGeneral.component_log_probs: _mixture_component_log_probs,
    dist.Distribution._validate_sample: is_in_support,
    dist.LeftCensoredDistribution.log_prob: truncation.compute_censored_density,
    dist.RightCensoredDistribution.log_prob: truncation.compute_censored_density,
    dist.IntervalCensoredDistribution.log_prob: truncation.compute_interval_censored_density,
    **{family.log_prob: truncation.compute_truncated_density for family in TRUNCATED},
    **{family.sample: truncation.sample_truncated for family in TRUNCATED},
}
