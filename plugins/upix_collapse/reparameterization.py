"""Standardizing each element of a separable block by a Laplace fit of its conditional.

The unconstrained value of an element is u = m + s z, where the mode m and scale s are functions of
the other latents. The change of variables is exact for any m and s. Where the fit is good, z is
nearly standard normal and independent of the other latents.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.analysis import unwrap
from upix.api import SLP, Site, Unsuitable, create_generator, draw_prior
from upix.graph import Node, broadcast_node, evaluate, find_scalar, map_elementwise, substitute
from upix_collapse.block import Block, Elimination, find_dependents, is_reweighted
from upix_collapse.derivatives import differentiate
from upix_collapse.polynomials import ZERO, add_nodes
from upix_collapse.separation import Term, create_identity_term, separate_terms
from upix_collapse.statistics import compress_term, separate_sites

#: The first three derivatives of a log density at a point; or of an approximation to it.
type Derivatives = Callable[[Node, bool], list[Node]]

_MAX_STEPS, _PROBE_COUNT = 5, 32
# In nats per element. The cap applies if a few extreme prior draws do not converge at all.
_MAX_DIVERGENCE, _DIVERGENCE_CAP = 0.1, 5.0
#: The degrees of freedom and relative scale of a Student-t that resembles each location family.
_STUDENT_FITS = {dist.Cauchy: (1.0, 1.0), dist.Laplace: (4.0, 0.85), dist.Logistic: (7.0, 1.55)}


class _Fit(NamedTuple):
    mode: Node
    scale: Node
    #: The step that led to `mode`.
    step: Node


class _Bijection(NamedTuple):
    """Functions of a scalar and of the two bounds of its support."""

    #: Returns the value and the log Jacobian.
    constrain: Callable[..., Any]
    unconstrain: Callable[..., Any]


_BIJECTIONS = {
    (False, False): _Bijection(lambda u, low, high: (u, 0.0), lambda x, low, high: x),
    (True, False): _Bijection(
        lambda u, low, high: (low + jnp.exp(u), u), lambda x, low, high: jnp.log(x - low)
    ),
    (True, True): _Bijection(
        lambda u, low, high: (
            low + (high - low) * jax.nn.sigmoid(u),
            jnp.log((high - low) * jax.nn.sigmoid(u) * jax.nn.sigmoid(-u)),
        ),
        lambda x, low, high: jnp.log((x - low) / (high - x)),
    ),
}


def reparameterize_block(
    slp: SLP, block: Block, readers: Sequence[Site], is_requested: bool
) -> Elimination:
    """Return the factors that give `readers` their density if the variables of `block` hold z.

    Raises:
        Unsuitable: The density is not separable; or, unless `is_requested`, no mode is found.
    """
    terms, others = separate_sites(block, readers)
    bijection = _select_bijection(block)

    def unconstrain_term(term: Term) -> Term:
        bounds = [find_scalar(x) or term.evaluate_at(x, term.argument) for x in block.bounds]
        value = map_elementwise(bijection.constrain, term.argument, *bounds)[0]
        return Term(substitute([term.expression], {term.argument: value})[0], term.labels)

    identity = create_identity_term(block.size)
    jacobian = map_elementwise(bijection.constrain, identity.argument, *block.bounds)[1]
    jacobian_term = identity._replace(expression=broadcast_node(jacobian, (block.size,)))
    centres = block.join_nodes([site.prior.call(_get_centre) for site in block.sites])
    start = map_elementwise(
        _sanitize_start, map_elementwise(bijection.unconstrain, centres, *block.bounds)
    )

    def differentiate_sites(sites: Sequence[Site]) -> list[Derivatives]:
        unconstrained = map(unconstrain_term, separate_sites(block, sites)[0])
        return [_differentiate_term(term, block.size) for term in unconstrained]

    prior = [*differentiate_sites(block.sites), _differentiate_term(jacobian_term, block.size)]
    residuals = {site: found for site in readers if (found := _find_residual(block, site))}
    data = differentiate_sites([x for x in readers if x not in residuals and x not in block.sites])
    data += [
        _reweight_residual(unconstrain_term(x), df, block.size) for x, df in residuals.values()
    ]
    fits = _iterate_newton([*prior, *data], start, bool(residuals))
    if not block.is_unbounded:
        # On a plateau of the log density, the curvature says nothing about the width.
        limit = next(_iterate_newton(prior, start, False)).scale
        fits = (x._replace(scale=map_elementwise(_limit_scale, x.scale, limit)) for x in fits)
    mode, scale, _ = _select_converged(slp, fits, is_requested)

    standard = block.join_nodes([site.value for site in block.sites])
    position, correction = map_elementwise(_unstandardize, standard, mode, scale)
    value, log_jacobian = map_elementwise(bijection.constrain, position, *block.bounds)
    log_factors = [term.evaluate_at(value) for term in terms]
    log_factors += [*others, add_nodes([correction, log_jacobian])]
    return Elimination(log_factors, [value], lambda rng, values: values)


def _select_bijection(block: Block) -> _Bijection:
    is_finite = [np.unique(np.isfinite(x.value) if x.is_constant else True) for x in block.bounds]
    if (key := tuple(np.concatenate(is_finite).tolist())) not in _BIJECTIONS:
        raise Unsuitable("its support is not the real line, an interval or all above a bound")
    return _BIJECTIONS[key]


def _differentiate_term(term: Term, size: int) -> Derivatives:
    derivatives = [term.expression]
    for _ in range(3):
        derivatives.append(differentiate(derivatives[-1], term.argument))
    return lambda position, is_first: term.sum_by_element(
        [term.evaluate_at(position, x) for x in derivatives[1:]], size
    )


def _find_residual(block: Block, site: Site) -> tuple[Term, Node] | None:
    """Return the standardized residual and degrees of freedom of heavy-tailed data about θ."""
    if site.role != "observed" or is_reweighted(site):
        return None
    if type(unwrap(site.prior.build())) not in (dist.StudentT, *_STUDENT_FITS):
        return None
    residual, *parameters = site.prior.call(_standardize_residual, site.value)
    if not find_dependents(parameters, block.indices).isdisjoint(parameters):
        return None
    terms, others = separate_terms(block, [residual])
    return (terms[0], parameters[0]) if len(terms) == 1 and not others else None


def _reweight_residual(residual: Term, df: Node, size: int) -> Derivatives:
    """Iteratively reweighted least squares, which converges where Newton's method does not.

    The first step is for the normal distribution with the same Fisher information.
    """
    square = map_elementwise(_compute_matched_normal, residual.expression, df)
    first_step = _differentiate_term(
        compress_term(residual._replace(expression=square), size), size
    )
    slope = differentiate(residual.expression, residual.argument)

    def compute_derivatives(position: Node, is_first: bool) -> list[Node]:
        if is_first:
            return first_step(position, True)
        values = [residual.evaluate_at(position, x) for x in (residual.expression, slope)]
        return [*residual.sum_by_element(map_elementwise(_weigh_residual, *values, df), size), ZERO]

    return compute_derivatives


def _iterate_newton(
    parts: Sequence[Derivatives], position: Node, keeps_first_scale: bool
) -> Iterator[_Fit]:
    scales = []
    for index in range(_MAX_STEPS + 1):
        columns = zip(*(part(position, index == 0) for part in parts), strict=True)
        step, scale = map_elementwise(_compute_step, *map(add_nodes, columns))
        position = map_elementwise(_add_if_finite, position, step)
        scales.append(scale)
        yield _Fit(position, scales[0 if keeps_first_scale else -1], step)


def _select_converged(slp: SLP, fits: Iterator[_Fit], is_requested: bool) -> _Fit:
    """Return the first fit that a further step hardly changes, at prior draws of the latents."""
    draws = draw_prior(slp.latents, _PROBE_COUNT, create_generator(slp.digest))
    known = {site.value: np.moveaxis(draws[site.name], 0, -1) for site in slp.latents}
    mostly_converged = []
    for fit, following in itertools.pairwise(fits):
        node = map_elementwise(_estimate_divergence, following.step, fit.scale, following.scale)
        (divergences,) = evaluate([node], known)
        if divergences.mean() <= _MAX_DIVERGENCE:
            return fit
        if np.fmin(divergences, _DIVERGENCE_CAP).mean() <= _MAX_DIVERGENCE:
            mostly_converged.append(following)
    if not mostly_converged and not is_requested:
        raise Unsuitable(f"Newton's method does not find its mode in {_MAX_STEPS} steps")
    return mostly_converged[0] if mostly_converged else fit


def _compute_step(first: Any, second: Any, third: Any) -> tuple[Any, Any]:
    """Return the step to the root of the a + b exp(c u) with these derivatives, and its scale.

    That is exact for a normal mean and for a log rate. As c tends to 0 it is Newton's step. The
    step is NaN where the log density is not concave.
    """
    newton = jnp.where(second < 0, -first / second, jnp.nan)
    # The bound keeps the step finite where the model has no root.
    bend = jnp.maximum(newton * third / second, -0.99)
    bend = jnp.where(jnp.abs(bend) > 1e-8, bend, 1e-8)
    curvature = -second * (1 + bend)
    curvature = jnp.where((curvature > 0) & (curvature < jnp.inf), curvature, 1.0)
    return newton * jnp.log1p(bend) / bend, jax.lax.rsqrt(curvature)


def _estimate_divergence(step: Any, scale: Any, new_scale: Any) -> Any:
    """Return the Kullback-Leibler divergence between two normal fits, to second order."""
    return 0.5 * (step / new_scale) ** 2 + jnp.log(scale / new_scale) ** 2


def _limit_scale(scale: Any, prior_scale: Any) -> Any:
    return jnp.minimum(scale, 1.5 * prior_scale)


def _add_if_finite(position: Any, step: Any) -> Any:
    return jnp.where(jnp.isfinite(step), position + step, position)


def _sanitize_start(position: Any) -> Any:
    """Avoid exactly 0, where the derivatives of the `abs` and `max` in a softplus do not add up."""
    return jnp.where(jnp.isfinite(position), position, 0.0) + 1e-12


def _unstandardize(standard: Any, mode: Any, scale: Any) -> tuple[Any, Any]:
    """Return u, and the log Jacobian less the log density of the standard normal prior."""
    return mode + scale * standard, jnp.log(scale) + 0.5 * (standard**2 + np.log(2 * np.pi))


def _get_centre(distribution: dist.Distribution) -> Any:
    base = unwrap(distribution)
    try:
        return jnp.asarray(
            base.loc if type(base) in (dist.StudentT, dist.Cauchy) else base.mean, float
        )
    except NotImplementedError:
        return jnp.nan


def _standardize_residual(distribution: dist.Distribution, value: Any) -> tuple[Any, Any, Any]:
    base = unwrap(distribution)
    df, factor = _STUDENT_FITS.get(type(base)) or (base.df, 1.0)
    return (value - base.loc) / (factor * base.scale), df, base.scale


def _compute_matched_normal(residual: Any, df: Any) -> Any:
    return -0.5 * (df + 1) / (df + 3) * residual**2


def _weigh_residual(residual: Any, slope: Any, df: Any) -> list[Any]:
    weight = (df + 1) / (df + residual**2)
    return [-weight * residual * slope, -weight * slope**2]
