"""Normal likelihoods whose mean is a constant matrix product, from precomputed factorizations."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import linalg

from upix.graph import Node, apply, constant
from upix.graph.host import evaluate_operation
from upix.merging.linear import AffineForms
from upix.merging.matrices import build_matrix_product, build_squared_error
from upix.staging.statements import Site
from upix.staging.supports import has_mask, unwrap

#: A sum of terms, each a constant array times a scalar node.
type ScaledConstants = list[tuple[np.ndarray, Node]]

_ONE = constant(1.0)
_MAX_DEPTH = 8


def build_normal_term(site: Site, forms: AffineForms) -> Node | None:
    """Return the summed log density of `site`, if it is normal data in one of these forms.

    The scale, `scale_tril` or covariance is a scalar times a constant, or the covariance is the sum
    of two such terms.
    """
    if site.role != "observed" or site.scale or not site.value.is_constant:
        return None
    parameters = site.prior.call(_get_parameters, site.value)
    if not parameters or not np.isfinite(data := site.value.value.ravel()).all():
        return None
    loc = parameters.pop("loc")
    ((kind, spread),) = parameters.items()
    terms, product = _split_scaled_constants(spread, 0), forms.find_matrix(loc)
    if not terms or len(terms) > 1 + (kind == "covariance") or (kind == "scale" and not product):
        return None
    matrix, vector = product or (np.eye(loc.size), forms.lower([loc])[0])
    arrays, factors = [x for x, _ in terms], forms.lower([x for _, x in terms])
    system = np.column_stack([matrix, data])
    try:
        if len(terms) == 2:
            return _build_diagonalized_term(system, vector, arrays, factors)
        system, log_determinant = _whiten(system, kind, arrays[0])
    except (linalg.LinAlgError, ValueError):
        return None
    error = build_squared_error(system[:, :-1], vector, system[:, -1])
    scale = apply(jnp.sqrt, factors[0]) if kind == "covariance" else factors[0]
    arguments = error, scale, constant(log_determinant)
    return apply(_compute_isotropic_log_density, *arguments, static=(data.size,))


def _get_parameters(distribution: dist.Distribution, value: Any) -> dict[str, Any] | None:
    base = unwrap(distribution)
    if type(base) not in (dist.Normal, dist.MultivariateNormal) or has_mask(distribution):
        return None
    if not jnp.shape(base.loc) == distribution.shape() == value.shape:
        return None
    if type(base) is dist.Normal:
        return {"loc": base.loc, "scale": jnp.broadcast_to(base.scale, value.shape)}
    if value.ndim > 1:
        return None
    if "covariance_matrix" in vars(base):
        return {"loc": base.loc, "covariance": base.covariance_matrix}
    return {"loc": base.loc, "scale_tril": base.scale_tril}


def _split_scaled_constants(node: Node, depth: int) -> ScaledConstants | None:
    if node.is_constant:
        return [(node.value, _ONE)]
    if not node.shape:
        return [(np.ones(()), node)]
    if depth > _MAX_DEPTH or node.kind not in ("add", "mul", "broadcast_in_dim", "reshape"):
        return None
    operands = [_split_scaled_constants(x, depth + 1) or [] for x in node.inputs]
    if not all(operands):
        return None
    if node.kind == "add":
        terms = operands[0] + operands[1]
    elif node.kind == "mul":
        terms = [(a * b, apply(jnp.multiply, x, y)) for a, x in operands[0] for b, y in operands[1]]
    else:
        terms = [(evaluate_operation(node, array), x) for array, x in operands[0]]
    return [(np.broadcast_to(array, node.shape), x) for array, x in terms]


def _whiten(system: np.ndarray, kind: str, spread: np.ndarray) -> tuple[np.ndarray, float]:
    """Return L⁻¹ `system` and log det L, where L is the Cholesky factor that `spread` gives."""
    if kind == "covariance":
        spread = linalg.cholesky(_require_symmetric(spread), lower=True)
    diagonal = spread.ravel() if kind == "scale" else spread.diagonal()
    if not ((diagonal > 0) & (diagonal < np.inf)).all():
        raise ValueError("the scales must be positive and finite")
    log_determinant = float(np.log(diagonal).sum())
    if kind == "scale":
        return system / diagonal[:, None], log_determinant
    return linalg.solve_triangular(spread, system, lower=True), log_determinant


def _build_diagonalized_term(
    system: np.ndarray, vector: Node, arrays: list[np.ndarray], factors: list[Node]
) -> Node:
    """For the covariance a A + b B, use the basis V with Vᵀ(A + B)V = I and VᵀAV diagonal."""
    total = _require_symmetric(arrays[0]) + _require_symmetric(arrays[1])
    basis = linalg.eigh(arrays[0], total)[1]
    shares = [constant((basis * (array @ basis)).sum(axis=0)) for array in arrays]
    rotated = basis.T @ system
    mean, data = build_matrix_product(rotated[:, :-1], vector), constant(rotated[:, -1])
    log_determinant = constant(np.linalg.slogdet(total)[1] / 2)
    return apply(_compute_diagonal_log_density, mean, data, log_determinant, *factors, *shares)


def _require_symmetric(matrix: np.ndarray) -> np.ndarray:
    if not np.allclose(matrix, matrix.T, atol=0):
        raise ValueError("the covariance must be symmetric")
    return matrix


def _compute_isotropic_log_density(count: int, error: Any, scale: Any, log_determinant: Any) -> Any:
    log_normalizer = count * (jnp.log(scale) + math.log(2 * math.pi) / 2) + log_determinant
    return -0.5 * error / scale / scale - log_normalizer


def _compute_diagonal_log_density(
    mean: Any, data: Any, log_determinant: Any, a: Any, b: Any, a_shares: Any, b_shares: Any
) -> Any:
    variances = a * a_shares + b * b_shares
    terms = jnp.square(data - mean) / variances + jnp.log(2 * math.pi * variances)
    return -0.5 * terms.sum() - log_determinant
