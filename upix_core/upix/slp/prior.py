"""Drawing latents from the prior, with no compilation for the common families."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from upix.caching import run_cache
from upix.errors import ModelError
from upix.graph import Node, Program, evaluate, variable
from upix.slp.bijections import MIN_SAFE_CONCENTRATION, compress_log
from upix.slp.space import Values
from upix.staging.distribution import StagedDistribution
from upix.staging.statements import Site
from upix.staging.supports import compute_bounds, unwrap
from upix.staging.tails import TRUNCATED
from upix.staging.truncation import center_truncated

Generator = np.random.Generator
_TINY, _HUGE = np.finfo(float).tiny, np.finfo(float).max


def _draw_log_gamma(rng: Generator, size: Any, shape: Any) -> Any:
    """Draws with a small shape underflow unless taken in logarithms."""
    return np.log(rng.standard_gamma(shape + 1, size)) - rng.standard_exponential(size) / shape


def _draw_gamma(rng: Generator, size: Any, shape: Any, rate: Any) -> Any:
    if np.min(shape) < MIN_SAFE_CONCENTRATION:
        return np.exp(compress_log(_draw_log_gamma(rng, size, shape) - np.log(rate), np))
    return np.clip(rng.standard_gamma(shape, size) / rate, _TINY, _HUGE)


def _draw_dirichlet(rng: Generator, size: Any, concentration: Any) -> Any:
    log_gammas = _draw_log_gamma(rng, size, concentration)
    if np.min(concentration) < MIN_SAFE_CONCENTRATION:
        return np.exp(compress_log(special.log_softmax(log_gammas, axis=-2), np))
    return np.maximum(special.softmax(log_gammas, axis=-2), _TINY)


def _draw_truncated_normal(
    rng: Generator, size: Any, origin: Any, loc: Any, scale: Any, low: Any, high: Any
) -> Any:
    """Invert the log cdf, reflected so that the interval is mostly in the lower tail."""
    sign = np.where(low - loc > loc - high, -1.0, 1.0)
    first, last = (special.log_ndtr(sign * (end - loc) / scale) for end in (low, high))
    uniform = np.maximum(rng.random(size), _TINY)
    z = special.ndtri_exp(np.logaddexp(first + np.log1p(-uniform), last + np.log(uniform)))
    is_flat = np.abs(first - last) < 1e-8
    draws = np.where(is_flat, low + uniform * (high - low), loc + sign * scale * z)
    return origin + np.clip(draws, low, high)


def _draw_categorical(rng: Generator, size: Any, probs: Any) -> Any:
    totals = np.cumsum(probs, axis=-2)
    return (totals < rng.random(size)[..., None, :] * totals[..., -1:, :]).sum(axis=-2)


def _draw_multinomial(rng: Generator, size: Any, count: Any, probs: Any) -> Any:
    probs = np.moveaxis(np.broadcast_to(probs, size), -2, -1)
    return np.moveaxis(rng.multinomial(count.astype(int), probs / probs.sum(-1)[..., None]), -1, -2)


def _draw_poisson(rng: Generator, size: Any, rate: Any) -> Any:
    return rng.poisson(np.minimum(rate, 1e18), size)


def _draw_binomial(rng: Generator, size: Any, count: Any, probs: Any) -> Any:
    return rng.binomial(count.astype(int), probs, size)


def _draw_bartlett(rng: Generator, size: Any, degrees: Any) -> Any:
    """Return lower triangles of normals, with roots of χ²(`degrees`) on the diagonal."""
    factor = np.tri(size[-2], k=-1)[..., None] * rng.standard_normal(size)
    diagonal, squares = np.arange(size[-2]), rng.chisquare(degrees, (*size[:-2], size[-1]))
    factor[..., diagonal, diagonal, :] = np.sqrt(np.maximum(squares, _TINY))
    return factor


def _draw_wishart_cholesky(rng: Generator, size: Any, concentration: Any, scale_tril: Any) -> Any:
    factor = _draw_bartlett(rng, size, concentration[..., None, :] - np.arange(size[-2])[:, None])
    return np.einsum("...ijr,...jkr->...ikr", scale_tril, factor)


def _draw_inverse_wishart_cholesky(
    rng: Generator, size: Any, concentration: Any, scale_tril: Any
) -> Any:
    degrees = concentration[..., None, :] - np.arange(size[-2])[::-1, None]
    # The transpose is upper triangular, so that its inversion needs no pivoting.
    upper = np.moveaxis(_draw_bartlett(rng, size, degrees), -1, 0).mT
    return np.einsum("...ijr,r...kj->...ikr", scale_tril, np.linalg.inv(upper))


def _draw_lkj_cholesky(rng: Generator, size: Any, concentration: Any) -> Any:
    """The correlations of a Wishart(2η + d − 1, I) matrix are LKJ(η)."""
    degrees = 2 * concentration[..., None, :] + np.arange(size[-2])[::-1, None]
    factor = _draw_bartlett(rng, size, degrees)
    return factor / np.linalg.norm(factor, axis=-2, keepdims=True)


def _affine(noise: np.ndarray, shift: Any, scale: Any) -> Any:
    noise *= scale
    noise += shift
    return noise


#: For each family, its parameters and NumPy's way to draw from it. The batch axis is last.
_FAMILIES: dict[Any, tuple[str, Callable[..., Any]]] = {
    dist.Normal: ("loc scale", lambda r, n, m, s: _affine(r.standard_normal(n), m, s)),
    dist.Uniform: ("low high", lambda r, n, low, high: _affine(r.random(n), low, high - low)),
    dist.LogNormal: ("loc scale", lambda r, n, m, s: np.exp(_affine(r.standard_normal(n), m, s))),
    dist.HalfNormal: ("scale", lambda r, n, s: np.abs(r.standard_normal(n)) * s),
    dist.Cauchy: ("loc scale", lambda r, n, m, s: _affine(r.standard_cauchy(n), m, s)),
    dist.HalfCauchy: ("scale", lambda r, n, s: np.abs(r.standard_cauchy(n)) * s),
    dist.Laplace: ("loc scale", lambda r, n, m, s: _affine(r.laplace(size=n), m, s)),
    dist.StudentT: ("df loc scale", lambda r, n, df, m, s: _affine(r.standard_t(df, n), m, s)),
    dist.Exponential: ("rate", lambda r, n, rate: r.standard_exponential(n) / rate),
    dist.Gamma: ("concentration rate", _draw_gamma),
    dist.InverseGamma: ("concentration rate", lambda *args: 1 / _draw_gamma(*args)),
    dist.Beta: (
        "concentration1 concentration0",
        lambda r, n, a, b: np.clip(r.beta(a, b, n), _TINY, 1 - 2**-53),
    ),
    dist.Dirichlet: ("concentration", _draw_dirichlet),
    dist.Weibull: ("concentration scale", lambda r, n, k, s: r.weibull(k, n) * s),
    dist.VonMises: ("loc concentration", lambda r, n, m, k: r.vonmises(m, k, n)),
    dist.LKJCholesky: ("concentration", _draw_lkj_cholesky),
    dist.WishartCholesky: ("concentration scale_tril", _draw_wishart_cholesky),
    dist.InverseWishartCholesky: ("concentration scale_tril", _draw_inverse_wishart_cholesky),
    dist.BernoulliProbs: ("probs", lambda r, n, p: r.random(n) < p),
    dist.BernoulliLogits: ("probs", lambda r, n, p: r.random(n) < p),
    dist.CategoricalProbs: ("probs", _draw_categorical),
    dist.CategoricalLogits: ("probs", _draw_categorical),
    dist.BinomialProbs: ("total_count probs", _draw_binomial),
    dist.BinomialLogits: ("total_count probs", _draw_binomial),
    dist.BetaBinomial: (
        "total_count concentration1 concentration0",
        lambda r, n, k, a, b: _draw_binomial(r, n, k, r.beta(a, b, n)),
    ),
    # NumPyro cannot draw these when their count is traced.
    dist.MultinomialProbs: ("total_count probs", _draw_multinomial),
    dist.MultinomialLogits: ("total_count probs", _draw_multinomial),
    dist.DirichletMultinomial: (
        "total_count concentration",
        lambda r, n, k, a: _draw_multinomial(r, n, k, _draw_dirichlet(r, n, a)),
    ),
    dist.DiscreteUniform: ("low high", lambda r, n, a, b: a + np.floor(r.random(n) * (b - a + 1))),
    dist.GeometricProbs: ("probs", lambda r, n, p: r.geometric(p, n) - 1),
    dist.Poisson: ("rate", _draw_poisson),
    **dict.fromkeys(
        (
            dist.GammaPoisson,
            dist.NegativeBinomial2,
            dist.NegativeBinomialProbs,
            dist.NegativeBinomialLogits,
        ),
        ("concentration rate", lambda r, n, a, b: _draw_poisson(r, n, _draw_gamma(r, n, a, b))),
    ),
    dist.ZeroInflatedPoisson: (
        "gate rate",
        lambda r, n, gate, rate: _draw_poisson(r, n, rate) * (r.random(n) >= gate),
    ),
}


def draw_prior(latents: Sequence[Site], draw_count: int, rng: Generator) -> Values:
    """Return ancestral draws of `latents`, ignoring guards, data and pinned sites."""
    known: dict[Node, Any] = {}
    for site in latents:
        known[site.value] = draw_site(site, known, draw_count, rng)
    return {site.name: np.moveaxis(known[site.value], -1, 0) for site in latents}


def draw_site(site: Site, known: dict[Node, Any], draw_count: int, rng: Generator) -> np.ndarray:
    """Draw `site` given its parents in `known`, the memo of `evaluate`; the batch axis is last."""
    sampler = _select_numpy_sampler(site.prior)
    with np.errstate(all="ignore"):
        if sampler:
            draw, parameters, base_value, value = sampler
            try:
                values = draw(rng, (*base_value.shape, draw_count), *evaluate(parameters, known))
            except ValueError:
                # NumPy rejects invalid parameters, which draws off the path may have.
                return _draw_with_jax(site, known, draw_count, rng)
            values = np.asarray(values).astype(site.value.dtype, copy=False)
            if value is base_value:
                return values
            (values,) = evaluate([value], ChainMap({base_value: values}, known))  # type: ignore[arg-type]
            return _check_bounds(site, values, known)
        return _draw_with_jax(site, known, draw_count, rng)


class _Sampler(NamedTuple):
    """`draw` of `parameters` gives the variable `base_value`, of which `value` is a transform."""

    draw: Callable[..., Any]
    parameters: list[Node]
    base_value: Node
    value: Node


@run_cache(4096)
def _select_numpy_sampler(staged: StagedDistribution) -> _Sampler | None:
    distribution = staged.build()
    base, transforms = _split_transforms(distribution)
    if type(base) in TRUNCATED and type(base.base_dist) is dist.Normal:
        draw, parameters = _draw_truncated_normal, staged.call(_get_truncated_parameters)
    elif type(base) in _FAMILIES:
        draw, parameters = _FAMILIES[type(base)][1], staged.call(_get_parameters)
    else:
        return None
    if transforms and (base.is_discrete or staged.form.has_user_code):
        return None
    shape = distribution.shape()
    for transform in reversed(transforms):
        shape = transform.inverse_shape(shape)
    base_value = variable(("base value",), shape, np.float64)
    value = staged.call(_transform_value, base_value) if transforms else base_value
    return _Sampler(draw, parameters, base_value, value)


def _split_transforms(distribution: dist.Distribution) -> tuple[Any, list[Any]]:
    """Return the innermost distribution that has a sampler, and the transforms of its draws."""
    base = unwrap(distribution)
    if type(base) in _FAMILIES or type(base).sample is not dist.TransformedDistribution.sample:
        return base, []
    innermost, transforms = _split_transforms(base.base_dist)
    return innermost, [*transforms, *base.transforms]


def _transform_value(distribution: dist.Distribution, value: Any) -> Any:
    for transform in _split_transforms(distribution)[1]:
        value = transform(value)
    return value


def _get_parameters(distribution: dist.Distribution) -> list[Any]:
    base, _ = _split_transforms(distribution)
    return [jnp.asarray(getattr(base, name), float) for name in _FAMILIES[type(base)][0].split()]


def _get_truncated_parameters(distribution: dist.Distribution) -> list[Any]:
    origin, normal, low, high = center_truncated(_split_transforms(distribution)[0])
    return [jnp.asarray(x, float) for x in (origin, normal.loc, normal.scale, low, high)]


def _draw_with_jax(
    site: Site, known: dict[Node, Any], draw_count: int, rng: Generator
) -> np.ndarray:
    parameters = site.prior.parameters
    try:
        program = _build_jax_sampler(site.prior.form, tuple(node.aval for node in parameters))
    except NotImplementedError:
        raise ModelError(
            f"The distribution of site {site.name!r} has no sample method, and a latent's prior "
            f"must be one that can be drawn from.{site.source}"
        ) from None
    except Exception as error:
        raise site.wrap_error("sample", error) from error
    arrays = [np.moveaxis(x, -1, 0) for x in evaluate(parameters, known)]
    arrays = [np.broadcast_to(x, (draw_count, *x.shape[1:])) for x in arrays]
    (values,) = program(rng.integers(2**32, size=(draw_count, 2), dtype=np.uint32), *arrays)
    return _check_bounds(site, np.moveaxis(values, 0, -1).astype(site.value.dtype), known)


def _check_bounds(site: Site, values: np.ndarray, known: dict[Node, Any]) -> np.ndarray:
    low, high = evaluate(site.prior.call(compute_bounds), known)
    margin = 1e-9 * (1 + np.abs(values))
    if (is_outside := (low < high) & ((values < low - margin) | (values > high + margin))).any():
        raise ModelError(
            f"The distribution of site {site.name!r} drew {values[is_outside][0]:.4g}, outside the "
            f"support that it declares, so that prior mass would be lost.{site.source}"
        )
    return values


@functools.lru_cache(maxsize=256)
def _build_jax_sampler(form: Any, avals: tuple[Any, ...]) -> Program:
    key = variable(("key",), (2,), np.uint32)
    inputs = tuple(variable(("parameter", i), x.shape, x.dtype) for i, x in enumerate(avals))
    return Program([key, *inputs], [StagedDistribution(form, inputs).call(_sample, key)])


def _sample(distribution: dist.Distribution, key_data: Any) -> Any:
    return distribution.sample(jax.random.wrap_key_data(key_data, impl="threefry2x32"))
