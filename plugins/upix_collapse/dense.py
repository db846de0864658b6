"""Integrating out a block θ of a linear-Gaussian model, by a Cholesky factor of its precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from scipy import linalg

from upix.analysis import StagedDistribution, unwrap
from upix.api import Site, Unsuitable, run_cache
from upix.graph import (
    Node,
    ancestors,
    apply,
    constant,
    find_scalar,
    map_elementwise,
    match_lookup,
    reshape_node,
    sum_blocks,
    sum_segments,
    variable,
)
from upix_collapse.block import Block, Elimination, find_dependents, is_reweighted
from upix_collapse.conjugacy import expand_term, sum_natural_parameters
from upix_collapse.finiteness import remove_finiteness_tests
from upix_collapse.linearity import compute_jacobian, find_linear_part
from upix_collapse.polynomials import ONE, ZERO, add_nodes
from upix_collapse.separation import separate_terms
from upix_collapse.statistics import group_sites, separate_sites


class _Quadratic(NamedTuple):
    """A log density of the form c + shift · θ − θ · precision θ / 2."""

    precision: Node
    shift: Node
    #: Maps θ to nodes whose total is the log density.
    evaluate: Callable[[Node], list[Node]]


def integrate_dense(block: Block, readers: Sequence[Site]) -> Elimination:
    """Integrate the density of `readers` over `block`.

    Raises:
        Unsuitable: The conditional distribution of the block is not known to be normal.
    """
    if not block.is_unbounded:
        raise Unsuitable("its support is bounded")
    parts = [part for group in group_sites(readers) for part in _convert_group(block, group)]
    precision = add_nodes(part.precision for part in parts)
    shift = add_nodes(part.shift for part in parts)
    mean, factor, log_width = apply(_solve_normal_equations, precision, shift)
    log_factors = [node for part in parts for node in part.evaluate(mean)]
    return Elimination([*log_factors, log_width], [mean, factor], _draw_normal)


def is_linear_gaussian(block: Block, readers: Sequence[Site]) -> bool:
    """Return whether each of `readers` is normal, with a residual that is affine in `block`."""
    try:
        for site in readers:
            find_linear_part(block, _find_residual(block, site)[0])
    except Unsuitable:
        return False
    return block.is_unbounded


def _convert_group(block: Block, sites: Sequence[Site]) -> list[_Quadratic]:
    with suppress(Unsuitable):
        terms, others = separate_sites(block, sites)
        shift, diagonal = sum_natural_parameters(block, terms)
        precision = apply(jnp.diag, diagonal)
        return [_Quadratic(precision, shift, lambda x: others + [t.evaluate_at(x) for t in terms])]
    if len(sites) == 1 and (table := _find_sole_table(block, sites[0])):
        return _convert_through_table(block, sites[0], table)
    return [_convert_site(block, site) for site in sites]


def _find_sole_table(block: Block, site: Site) -> Node | None:
    """Return the vector, such as a cumulative sum, through which alone `site` reads θ."""
    dependents = find_dependents(site.nodes, block.indices)
    tables = {lookup[0] for lookup in map(match_lookup, dependents) if lookup}
    if len(tables) != 1 or (table := tables.pop()) in block.indices:
        return None
    is_sole = block.indices.keys().isdisjoint(ancestors(site.nodes, {table}))
    return table if is_sole and table.size < site.value.size else None


def _convert_through_table(block: Block, site: Site, table: Node) -> list[_Quadratic]:
    element = variable(("table",), table.shape, table.dtype)
    prior = StagedDistribution.of(dist.Normal())
    inner = Block([Site("table", "latent", element, prior, site.source)])
    (part,) = _convert_group(inner, [site.given({table: element})])
    offset = block.evaluate_at(table, constant(np.zeros(block.size)))
    precision, shift = apply(
        _pull_back, part.precision, part.shift, compute_jacobian(block, table), offset
    )
    return [_Quadratic(precision, shift, lambda x: part.evaluate(block.evaluate_at(table, x)))]


def _convert_site(block: Block, site: Site) -> _Quadratic:
    residual, root = _find_residual(block, site)
    is_correlated = isinstance(unwrap(site.prior.build()), dist.MultivariateNormal)
    scale, root = _split_scale(root, is_correlated)
    if (
        is_correlated
        and root.is_constant
        and (part := _convert_lookup(block, residual, root, scale))
    ):
        return part
    whitened = (
        apply(_solve_lower, root, residual)
        if is_correlated
        else map_elementwise(jnp.divide, residual, root)
    )
    (whitened,) = remove_finiteness_tests([reshape_node(whitened, (whitened.size,))])
    offset = block.evaluate_at(whitened, constant(np.zeros(block.size)))
    products = apply(_multiply_jacobian, compute_jacobian(block, whitened), offset)
    log_root = (
        apply(_sum_log_diagonal, root)
        if is_correlated
        else apply(_sum_logs, root, static=(whitened.size,))
    )

    def evaluate(vector: Node) -> list[Node]:
        square = apply(_sum_squares, block.evaluate_at(whitened, vector))
        return [map_elementwise(_compute_log_density, square, scale, log_root, whitened.size)]

    precision, shift = (map_elementwise(_divide_by_square, x, scale) for x in products)
    return _Quadratic(precision, shift, evaluate)


def _convert_lookup(block: Block, residual: Node, root: Node, scale: Node) -> _Quadratic | None:
    """Use sums over blocks of the constant noise precision, if the residual is a θ[index] + b."""
    try:
        terms, others = separate_terms(block, [residual])
    except Unsuitable:
        return None
    lookup = match_lookup(terms[0].labels) if len(terms) == 1 and not others else None
    if not lookup or not np.array_equal(lookup[0].value, np.arange(block.size)):
        return None
    term, expansion = terms[0], expand_term(terms[0]) or {}
    if set(expansion) - {ONE} != {term.argument} or not all(
        x.is_constant for x in expansion.values()
    ):
        return None
    weights, shifts, centre, square = _tabulate_noise(
        root, expansion[term.argument], expansion.get(ONE, ZERO)
    )
    precision = sum_blocks(weights, lookup[1], block.size)
    (centred_shift,) = sum_segments([shifts], lookup[1], block.size)
    log_root = apply(_sum_log_diagonal, root)

    def evaluate(vector: Node) -> list[Node]:
        total = apply(_evaluate_square, vector, centre, precision, centred_shift, square)
        return [map_elementwise(_compute_log_density, total, scale, log_root, residual.size)]

    shift = apply(_uncentre_shift, centred_shift, precision, centre)
    return _Quadratic(
        map_elementwise(_divide_by_square, precision, scale),
        map_elementwise(_divide_by_square, shift, scale),
        evaluate,
    )


@run_cache(8)
def _tabulate_noise(root: Node, slope: Node, offset: Node) -> list[Node]:
    """Return W, w, c, s: with d = θ[index] − c, the squared residual is d · W d − 2 w · d + s.

    The centre c is the best common value, so that little cancels.
    """
    precision = linalg.cho_solve((root.value, True), np.eye(root.shape[0]), check_finite=False)
    slopes, offsets = (np.broadcast_to(x.value, root.shape[:1]) for x in (slope, offset))
    centre = -(slopes @ precision @ offsets) / (slopes @ precision @ slopes or 1.0)
    offsets = offsets + centre * slopes
    weights, shifts = slopes[:, None] * precision * slopes, -slopes * (precision @ offsets)
    return [constant(x) for x in (weights, shifts, centre, offsets @ precision @ offsets)]


def _find_residual(block: Block, site: Site) -> tuple[Node, Node]:
    """Return the residual of a normal site, and its scales or its covariance's Cholesky factor."""
    parts = site.distribution and site.prior.call(_get_residual_and_root, site.value)
    if not parts or is_reweighted(site):
        raise Unsuitable(f"site {site.name!r} is not plainly normal")
    if parts[1] in find_dependents(parts[1:], block.indices):
        raise Unsuitable(f"the scale of site {site.name!r} depends on it")
    return parts


@run_cache(8)
def _split_scale(root: Node, is_correlated: bool) -> tuple[Node, Node]:
    """Return a scalar and an array with the product `root`, the array constant if possible."""
    if not is_correlated and (scalar := find_scalar(root)):
        return scalar, ONE
    covariance = _find_covariance(root) if is_correlated else None
    product = covariance or root
    for factor, array in (product.inputs, product.inputs[::-1]) if product.kind == "mul" else ():
        if array.is_constant and array.shape == root.shape and (scalar := find_scalar(factor)):
            if covariance:
                return map_elementwise(jnp.sqrt, scalar), apply(jnp.linalg.cholesky, array)
            return scalar, array
    return ONE, root


def _find_covariance(root: Node) -> Node | None:
    """Return the matrix that `root` is `jnp.linalg.cholesky` of, if any."""
    node = root
    while node.inputs and node.shape == root.shape and node.kind != "mul":
        node = next((x for x in node.inputs if not x.is_constant), node.inputs[0])
    return node if node.shape == root.shape and apply(jnp.linalg.cholesky, node) is root else None


def _get_residual_and_root(distribution: dist.Distribution, value: Any) -> tuple[Any, Any] | None:
    base = unwrap(distribution)
    value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, distribution.shape()))
    if type(base) is dist.Normal:
        return value - base.loc, base.scale
    if type(base) is dist.GaussianRandomWalk:
        return jnp.diff(value, prepend=0.0), jnp.asarray(base.scale)[..., None]
    if type(base) is dist.MultivariateNormal and value.ndim == 1:
        return value - base.loc, base.scale_tril
    return None


def _solve_lower(factor: Any, vector: Any, transpose: bool = False) -> Any:
    solve = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)
    return solve(factor, vector[:, None], transpose_a=transpose)[:, 0]


def _solve_normal_equations(precision: Any, shift: Any) -> tuple[Any, Any, Any]:
    """Return the mean, the Cholesky factor, and the log of the integral less that at the mean."""
    factor = lax.linalg.cholesky_p.bind(precision)
    mean = _solve_lower(factor, _solve_lower(factor, shift), transpose=True)
    return mean, factor, len(shift) / 2 * np.log(2 * np.pi) - _sum_log_diagonal(factor)


def _multiply_jacobian(jacobian: Any, offset: Any) -> tuple[Any, Any]:
    return lax.dot_general(jacobian, jacobian, (((1,), (1,)), ((), ()))), -(jacobian @ offset)


def _pull_back(precision: Any, shift: Any, jacobian: Any, offset: Any) -> tuple[Any, Any]:
    return jacobian @ precision @ jacobian.T, jacobian @ (shift - precision @ offset)


def _evaluate_square(vector: Any, centre: Any, precision: Any, shift: Any, square: Any) -> Any:
    difference = vector - centre
    return (difference * ((precision * difference).sum(1) - 2 * shift)).sum() + square


def _uncentre_shift(shift: Any, precision: Any, centre: Any) -> Any:
    return shift + centre * precision.sum(1)


def _compute_log_density(square: Any, scale: Any, log_root: Any, count: Any) -> Any:
    return -0.5 * square / scale**2 - count * jnp.log(np.sqrt(2 * np.pi) * scale) - log_root


def _divide_by_square(array: Any, scale: Any) -> Any:
    return array / scale**2


def _sum_squares(vector: Any) -> Any:
    return (vector**2).sum()


def _sum_logs(count: int, scales: Any) -> Any:
    """Return the sum of log(`scales`), broadcast to `count` elements."""
    return jnp.log(scales).sum() * (count / scales.size)


def _sum_log_diagonal(matrix: Any) -> Any:
    return jnp.log(lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))).sum()


def _draw_normal(rng: np.random.Generator, mean: Any, factor: Any) -> Any:
    """Solve by back substitution, which reads only the lower triangle of `factor`."""
    noise = rng.standard_normal(mean.shape)
    for i in reversed(range(mean.shape[1])):
        noise[:, i] -= np.einsum("rj,rj->r", factor[:, i + 1 :, i], noise[:, i + 1 :])
        noise[:, i] /= factor[:, i, i]
    return mean + noise
