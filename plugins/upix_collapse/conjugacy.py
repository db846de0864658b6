"""Closed-form integrals over each element of a block whose log density is separable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.analysis import unwrap
from upix.api import Site, Unsuitable
from upix.graph import Node, broadcast_node, derive, map_elementwise, rewrite
from upix_collapse.block import Block, Elimination, find_dependents
from upix_collapse.polynomials import ONE, ZERO, Expansion, add_nodes, expand_expression
from upix_collapse.separation import Term
from upix_collapse.statistics import separate_sites
from upix_collapse.truncation import compute_truncated_integral, draw_truncated


def integrate_conjugate(block: Block, readers: Sequence[Site]) -> Elimination:
    """Integrate the density of `readers` over `block`, element by element.

    Raises:
        Unsuitable: The conditionals are not independent and (truncated) normal, gamma or beta.
    """
    terms, others = separate_sites(block, readers)
    if block.is_unbounded:
        result = _integrate_normal(block, terms)
    elif _equals(block.bounds[0], 0.0) and _equals(block.bounds[1], np.inf):
        result = _integrate_gamma(block, terms)
    elif all(_has_family(x, dist.Uniform if x in block.sites else dist.Normal) for x in readers):
        result = _integrate_truncated(block, terms)
    elif _equals(block.bounds[0], 0.0) and _equals(block.bounds[1], 1.0):
        result = _integrate_beta(block, terms)
    else:
        raise Unsuitable("its conditional distribution has no closed form")
    return replace(result, log_factors=[*others, *result.log_factors])


def sum_natural_parameters(block: Block, terms: Sequence[Term]) -> tuple[Node, Node]:
    """Return each element's precision times mean, and precision, if `terms` are quadratic."""
    linear, quadratic = _sum_coefficients(block, terms, _list_normal_basis)[1]
    return linear, map_elementwise(jnp.multiply, -2.0, quadratic)


def _integrate_normal(block: Block, terms: Sequence[Term]) -> Elimination:
    shift, precision = sum_natural_parameters(block, terms)
    mean = map_elementwise(jnp.divide, shift, precision)
    # Evaluating at the mean cancels less than completing the square does.
    log_factors = [term.evaluate_at(mean) for term in terms]
    log_factors.append(map_elementwise(_compute_log_width, precision))
    return Elimination(log_factors, [mean, precision], _draw_normal)


def _integrate_truncated(block: Block, terms: Sequence[Term]) -> Elimination:
    shift, precision = sum_natural_parameters(block, terms)
    parameters = [map_elementwise(_divide_or_zero, shift, precision), precision, *block.bounds]
    log_factors = [term.evaluate_at(parameters[0]) for term in terms]
    log_factors.append(map_elementwise(compute_truncated_integral, *parameters))
    return Elimination(log_factors, parameters, draw_truncated)


def _integrate_gamma(block: Block, terms: Sequence[Term]) -> Elimination:
    offsets, coefficients = _sum_coefficients(block, terms, _list_gamma_basis)
    log_integral, *parameters = map_elementwise(_compute_gamma_integral, *coefficients)
    return Elimination([*offsets, log_integral], parameters, _draw_gamma)


def _integrate_beta(block: Block, terms: Sequence[Term]) -> Elimination:
    offsets, coefficients = _sum_coefficients(
        block, list(map(_drop_clamps, terms)), _list_beta_basis
    )
    log_integral, *parameters = map_elementwise(_compute_beta_integral, *coefficients)
    return Elimination([*offsets, log_integral], parameters, _draw_beta)


def _drop_clamps(term: Term) -> Term:
    """Remove the clamps with which NumPyro keeps a probability one rounding error from 0 and 1."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        assert node.op
        is_clamp = node.kind in ("max", "min") and inputs[1] is term.argument
        end = float(node.kind == "min")
        if is_clamp and inputs[0].is_constant and np.allclose(inputs[0].value, end, 0, 1e-15):
            return term.argument
        return derive(node.op, inputs, node.aval)

    return term._replace(expression=rewrite([term.expression], rule, {})[0])


def _has_family(site: Site, family: type) -> bool:
    return bool(site.distribution) and type(unwrap(site.prior.build())) is family


def _sum_coefficients(
    block: Block, terms: Sequence[Term], list_basis: Any
) -> tuple[list[Node], list[Node]]:
    """Return the constant part of each term, and for each basis function its coefficient in θ."""
    offsets, rows = [], []
    for term in terms:
        basis, expansion = map_elementwise(list_basis, term.argument), expand_term(term)
        if expansion is None or not {ONE, *basis}.issuperset(expansion):
            raise Unsuitable("its conditional distribution has no closed form")
        offsets.append(broadcast_node(expansion.get(ONE, ZERO), term.labels.shape))
        rows.append(term.sum_by_element([expansion.get(x, ZERO) for x in basis], block.size))
    columns = zip(*rows or [[ZERO, ZERO]], strict=True)
    return offsets, [broadcast_node(add_nodes(column), (block.size,)) for column in columns]


def expand_term(term: Term) -> Expansion | None:
    """Return `term` as a sum of functions of its argument, with coefficients free of it."""
    dependents = find_dependents([term.expression], [term.argument])
    leaves: dict[Node, Expansion | None] = {
        x: {ONE: x} for node in dependents for x in node.inputs if x not in dependents
    }
    leaves |= {term.expression: {ONE: term.expression}} if term.expression not in dependents else {}
    return expand_expression(term.expression, leaves | {term.argument: {term.argument: ONE}})


def _equals(node: Node, number: float) -> bool:
    return node.is_constant and bool((node.value == number).all())


def _list_normal_basis(x: Any) -> list[Any]:
    return [x, x * x]


def _list_gamma_basis(x: Any) -> list[Any]:
    return [jnp.log(x), x]


def _list_beta_basis(x: Any) -> list[Any]:
    return [jnp.log(x), jnp.log1p(x * np.array(-1.0))]


def _divide_or_zero(shift: Any, precision: Any) -> Any:
    return shift / jnp.where(precision == 0, 1.0, precision)


def _compute_log_width(precision: Any) -> Any:
    return 0.5 * (np.log(2 * np.pi) - jnp.log(precision))


def _compute_gamma_integral(log_coefficient: Any, linear: Any) -> tuple[Any, Any, Any]:
    shape, rate = log_coefficient + 1, -linear
    return jax.lax.lgamma(shape) - shape * jnp.log(rate), shape, rate


def _compute_beta_integral(*coefficients: Any) -> tuple[Any, Any, Any]:
    a, b = (coefficient + 1 for coefficient in coefficients)
    return jax.lax.lgamma(a) + jax.lax.lgamma(b) - jax.lax.lgamma(a + b), a, b


def _draw_normal(rng: np.random.Generator, mean: Any, precision: Any) -> Any:
    return mean + rng.standard_normal(mean.shape) / np.sqrt(precision)


def _draw_gamma(rng: np.random.Generator, shape: Any, rate: Any) -> Any:
    return np.maximum(rng.standard_gamma(shape) / rate, np.finfo(float).tiny)


def _draw_beta(rng: np.random.Generator, a: Any, b: Any) -> Any:
    return np.clip(rng.beta(a, b), np.finfo(float).tiny, 1 - np.finfo(float).epsneg)
