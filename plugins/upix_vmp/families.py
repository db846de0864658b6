"""Exponential-family log densities, as sums of terms with closed-form expectations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import betaln, gammaln

from upix.analysis import unwrap


class Summand(NamedTuple):
    """weight × log(log_arg), or weight × product × residual², elementwise.

    Given the discrete latents, `weight` must be constant, `log_arg` and `product` monomials,
    and `residual` affine.
    """

    weight: Any
    log_arg: Any = None
    product: Any = None
    residual: Any = None


def _normal(x: Any, loc: Any, scale: Any) -> list[Summand]:
    normalizer = scale * np.sqrt(2 * np.pi)
    return [Summand(-1.0, log_arg=normalizer), Summand(-0.5, product=scale**-2, residual=x - loc)]


def _multivariate_normal(x: Any, loc: Any, scale_tril: Any) -> list[Summand]:
    # Only a product with a constant is recognized as affine; a triangular solve is not.
    whitened = jnp.einsum("...ij,...j->...i", jnp.linalg.inv(scale_tril), x - loc)
    diagonal = jnp.broadcast_to(jnp.diagonal(scale_tril, axis1=-2, axis2=-1), whitened.shape)
    normalizer = diagonal * np.sqrt(2 * np.pi)
    return [Summand(-1.0, log_arg=normalizer), Summand(-0.5, residual=whitened)]


def _gamma(x: Any, shape: Any, rate: Any) -> list[Summand]:
    return [
        Summand(-gammaln(shape)),
        Summand(shape, log_arg=rate),
        Summand(shape - 1, log_arg=x),
        Summand(-1.0, product=rate * x),
    ]


def _exponential(x: Any, rate: Any) -> list[Summand]:
    return [Summand(1.0, log_arg=rate), Summand(-1.0, product=rate * x)]


def _inverse_gamma(x: Any, shape: Any, rate: Any) -> list[Summand]:
    return [*_gamma(1 / x, shape, rate), Summand(-2.0, log_arg=x)]


def _poisson(x: Any, rate: Any) -> list[Summand]:
    return [Summand(-gammaln(x + 1.0)), Summand(x, log_arg=rate), Summand(-1.0, product=rate)]


def _beta(x: Any, a: Any, b: Any) -> list[Summand]:
    return [Summand(-betaln(a, b)), Summand(a - 1, log_arg=x), Summand(b - 1, log_arg=1 - x)]


def _bernoulli(x: Any, probs: Any) -> list[Summand]:
    return [Summand(x, log_arg=probs), Summand(1 - x, log_arg=1 - probs)]


def _binomial(x: Any, count: Any, probs: Any) -> list[Summand]:
    log_count = gammaln(count + 1.0) - gammaln(x + 1.0) - gammaln(count - x + 1.0)
    return [Summand(log_count), Summand(x, log_arg=probs), Summand(count - x, log_arg=1 - probs)]


def _dirichlet(x: Any, concentration: Any) -> list[Summand]:
    log_normalizer = gammaln(concentration.sum(-1)) - gammaln(concentration).sum(-1)
    return [Summand(log_normalizer), Summand(concentration - 1, log_arg=x)]


def _categorical(x: Any, probs: Any) -> list[Summand]:
    chosen = jnp.take_along_axis(probs, x[..., None].astype(int), axis=-1, mode="clip")
    return [Summand(1.0, log_arg=chosen)]


def _multinomial(x: Any, probs: Any) -> list[Summand]:
    log_count = gammaln(x.sum(-1) + 1.0) - gammaln(x + 1.0).sum(-1)
    return [Summand(log_count), Summand(x, log_arg=probs)]


class Family(NamedTuple):
    decompose: Callable[..., list[Summand]]
    #: The event rank of each parameter, by name.
    parameters: dict[str, int]
    #: The variational family of a continuous latent with this prior.
    posterior: str | None = None


FAMILIES: dict[type, Family] = {
    dist.Normal: Family(_normal, {"loc": 0, "scale": 0}, "Normal"),
    dist.MultivariateNormal: Family(_multivariate_normal, {"loc": 1, "scale_tril": 2}, "Normal"),
    dist.Gamma: Family(_gamma, {"concentration": 0, "rate": 0}, "Gamma"),
    dist.Chi2: Family(_gamma, {"concentration": 0, "rate": 0}, "Gamma"),
    dist.Exponential: Family(_exponential, {"rate": 0}, "Gamma"),
    dist.InverseGamma: Family(_inverse_gamma, {"concentration": 0, "rate": 0}, "InverseGamma"),
    dist.Poisson: Family(_poisson, {"rate": 0}),
    dist.Beta: Family(_beta, {"concentration1": 0, "concentration0": 0}, "Beta"),
    dist.BernoulliProbs: Family(_bernoulli, {"probs": 0}),
    dist.BinomialProbs: Family(_binomial, {"total_count": 0, "probs": 0}),
    dist.Dirichlet: Family(_dirichlet, {"concentration": 1}, "Dirichlet"),
    dist.CategoricalProbs: Family(_categorical, {"probs": 1}),
    dist.MultinomialProbs: Family(_multinomial, {"probs": 1}),
}


def get_operands(distribution: dist.Distribution, value: Any, scale: Any) -> list[Any]:
    """Return each event's weight, support indicator, value and parameters, broadcast together."""
    base = unwrap(distribution)
    shape = jnp.broadcast_shapes(value.shape, distribution.shape())
    batch = shape[: len(shape) - base.event_dim]

    def align(array: Any, owner: dist.Distribution) -> Any:
        return jnp.reshape(array, jnp.shape(array) + (1,) * (owner.event_dim - base.event_dim))

    weight, layer = align(scale, distribution), distribution
    while layer is not base:
        if isinstance(layer, dist.MaskedDistribution):
            weight = weight * align(layer._mask, layer)
        layer = layer.base_dist
    value = jnp.broadcast_to(value, shape)
    arrays = [jnp.broadcast_to(weight, batch), jnp.broadcast_to(base.support(value), batch), value]
    for name, rank in FAMILIES[type(base)].parameters.items():
        array = jnp.asarray(getattr(base, name), float)
        arrays.append(jnp.broadcast_to(array, batch + array.shape[array.ndim - rank :]))
    return arrays


def make_terms(
    family: Family, check_support: bool, weight: Any, in_support: Any, *operands: Any
) -> list[Summand]:
    """Return the weighted terms for the output of `get_operands`, each broadcast to one shape."""
    terms = family.decompose(*operands) + [Summand(1.0, log_arg=in_support * 1.0)] * check_support
    weighted = []
    for term in terms:
        shape = jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(term)))
        shape = shape if len(shape) > weight.ndim else weight.shape
        scale = weight.reshape(weight.shape + (1,) * (len(shape) - weight.ndim))
        term = term._replace(weight=term.weight * scale)
        weighted.append(jax.tree.map(lambda x, shape=shape: jnp.broadcast_to(x, shape), term))
    return weighted
