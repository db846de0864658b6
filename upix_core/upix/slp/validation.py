"""Model validation: invalid parameters, NaN and out-of-bounds indexes at draws on the path."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from upix.caching import run_cache
from upix.errors import ModelError
from upix.graph import Node, Program, ancestors, apply, evaluate, rolled_sum
from upix.slp.indexes import IndexCheck
from upix.slp.loops import vectorize_sites
from upix.slp.slp import SLP
from upix.staging.distribution import StagedDistribution
from upix.staging.statements import Guard, Site
from upix.staging.supports import WRAPPERS, compute_bounds, get_mask, satisfies_constraint

_MAX_COST, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT = 1e7, 16, 4096
_PRODUCTS = ("mul", "dot_general")
_ARITHMETIC = (*_PRODUCTS, "add", "sub", "div")
_CONSTRAINT_DESCRIPTIONS = {
    type(constraints.real): "a finite number, not NaN",
    type(constraints.positive): "positive",
    type(constraints.unit_interval): "between 0 and 1",
    type(constraints.simplex): "non-negative and sum to 1",
}


def validate_slp(slp: SLP, values: Mapping[str, np.ndarray]) -> None:
    """Validate `slp` at the draws in `values`, and raise `ModelError` if it is invalid at any.

    A draw counts only where all earlier guards and supports hold. If the draws are very many or
    very expensive, only the first are checked.
    """
    nodes = ancestors(node for statement in slp.statements for node in statement.nodes)
    indexes = IndexCheck(slp, nodes)
    flags = [flag for site in vectorize_sites(slp.sites) for flag in _list_error_flags(site)]
    if _has_infinite_operand(nodes, _ARITHMETIC):
        for site in slp.sites:
            flags += [extreme for _, extreme in _get_parameter_flags(site.distribution).values()]
            flags.append(apply(jnp.isneginf, site.log_prob))
    outputs = [rolled_sum(flags), indexes.out_of_bounds_count]
    limit = _MAX_DRAW_COUNT
    if all(output.is_constant for output in outputs):
        draw_count = min(limit, _count_draws(values))
        counts = [np.full(draw_count, output.value) for output in outputs]
    else:
        program = Program([site.value for site in slp.latents], outputs)
        limit = int(np.clip(_MAX_COST * 1024 / program.cost(1024, False), _MIN_DRAW_COUNT, limit))
        counts = program(*(values[site.name][:limit] for site in slp.latents))
    indexes.check(values, counts[1] > 0)
    if counts[0].any():
        _check_statements(slp, {name: x[:limit][counts[0] > 0] for name, x in values.items()})


def explain_zero_density(slp: SLP, values: Mapping[str, np.ndarray]) -> str | None:
    """Return a message that names the site which gives zero density to most of `values`."""
    rejections = _check_statements(slp, values)
    if not rejections:
        return None
    site = rejections.most_common(1)[0][0]
    if site.role == "observed":
        return f"the data at site {site.name!r} are outside its support.{site.source}"
    return f"site {site.name!r} has log weight -inf.{site.source}"


def _check_statements(slp: SLP, values: Mapping[str, np.ndarray]) -> Counter[Site]:
    """Validate the statements in order, and return how many draws each site rejects."""
    known: dict[Node, Any] = {s.value: np.moveaxis(values[s.name], 0, -1) for s in slp.latents}
    is_feasible = np.ones(_count_draws(values), bool)
    rejections: Counter[Site] = Counter()

    def select_draws(flags: Node) -> np.ndarray:
        (array,) = evaluate([flags], known)
        return np.asarray(is_feasible & array.any(axis=tuple(range(array.ndim - 1))))

    def raise_if_any(is_invalid: np.ndarray, site: Site, reason: str) -> None:
        if is_invalid.any():
            raise _create_error(site, reason, values, int(is_invalid.argmax()))

    for statement in slp.statements:
        if isinstance(statement, Guard):
            is_feasible = select_draws(statement.holds)
        if not isinstance(site := statement, Site):
            continue
        for name, (invalid, extreme) in _get_parameter_flags(site.distribution).items():
            raise_if_any(select_draws(invalid), site, f"has an invalid {name}")
            is_extreme = select_draws(extreme)
            if is_extreme.any() and _has_infinite_operand(ancestors([extreme]), _ARITHMETIC):
                reason = f"has an invalid {name}, because its data hold an infinite value"
                raise_if_any(is_extreme, site, reason)
            is_feasible &= ~is_extreme
        if site.role == "latent":
            is_feasible &= ~select_draws(apply(_is_extreme, site.value))
        is_invalid = select_draws(apply(_is_nan_or_posinf, site.log_prob))
        raise_if_any(is_invalid, site, "has a log density that is NaN or +inf")
        is_rejected = select_draws(apply(jnp.isneginf, site.log_prob))
        if is_rejected.any() and _has_infinite_operand(ancestors(site.nodes), _PRODUCTS):
            reason = "has zero density, because a sampled value multiplies infinite data"
            raise_if_any(is_rejected, site, reason)
        rejections[site] += int(is_rejected.sum())
        is_feasible &= ~is_rejected
    return +rejections


def _count_draws(values: Mapping[str, np.ndarray]) -> int:
    return max(map(len, values.values()), default=1)


def _create_error(
    site: Site, reason: str, values: Mapping[str, np.ndarray], draw_index: int
) -> ModelError:
    with np.printoptions(precision=4, threshold=6):
        draw = [f"{name}={array[draw_index]}" for name, array in list(values.items())[:6]]
    return ModelError(
        f"Site {site.name!r} {reason}{', for example at ' * bool(draw)}{', '.join(draw)}. Check "
        "the data for NaN, masked entries and out-of-bounds indexes, and that the prior allows "
        f"only valid values.{site.source}"
    )


def _list_error_flags(site: Site) -> list[Node]:
    flags = _get_parameter_flags(site.distribution).values()
    return [apply(_is_nan_or_posinf, site.log_prob), *(invalid for invalid, _ in flags)]


def _has_infinite_operand(nodes: Sequence[Node], kinds: Sequence[str]) -> bool:
    """Return whether an operation of one of `kinds` reads a constant with an infinite element."""
    operands = {x for node in nodes if node.kind in kinds for x in node.inputs}
    return any(x.is_constant and np.isinf(x.value).any() for x in operands)


def _is_nan_or_posinf(log_prob: Any) -> Any:
    return ~(log_prob < jnp.inf)


def _is_extreme(value: Any) -> Any:
    """Return where a draw is so large or small that a valid model may overflow."""
    magnitude = jnp.abs(value)
    return ((magnitude < 1e-150) | (magnitude > 1e150)) & (value.dtype.kind == "f")


@run_cache(4096)
def _get_parameter_flags(staged: StagedDistribution | None) -> dict[str, tuple[Node, Node]]:
    """Return, for each parameter, whether it is invalid and whether it has only overflowed."""
    checks = staged.call(_check_parameters) if staged else {}
    # A constant parameter cannot have overflowed at a draw, so it is invalid.
    return {
        name: (apply(jnp.logical_or, invalid, extreme) if extreme.is_constant else invalid, extreme)
        for name, (invalid, extreme) in checks.items()
    }


def _check_parameters(distribution: dist.Distribution) -> dict[str, tuple[Any, Any]]:
    checks: dict[str, tuple[Any, Any]] = {}
    mask = get_mask(distribution)
    for name, constraint, value in _list_constrained_parameters(distribution):
        is_valid: Any = functools.partial(satisfies_constraint, constraint)
        if constraint is constraints.positive_definite:
            is_valid = _is_positive_definite
        invalid, extreme = ~is_valid(value), jnp.asarray(False)
        if value.dtype.kind == "f" and not constraint.event_dim:
            clipped = jnp.where(value == 0, 1e-300, jnp.clip(value, -1e300, 1e300))
            extreme = invalid & constraint(clipped)
        elif constraint is constraints.positive_definite:
            rounding = 1e-9 * jnp.abs(value).max((-2, -1), keepdims=True) * jnp.eye(value.shape[-1])
            extreme = invalid & is_valid(value + rounding)
        is_masked = _find_masked(mask, invalid.shape)
        # The components of a mixture may have parameters of the same name.
        description = _CONSTRAINT_DESCRIPTIONS.get(type(constraint), f"in {constraint}")
        key = f"{name}, which must be {description}"
        was_invalid, was_extreme = checks.get(key, (False, False))
        checks[key] = (
            (invalid & ~extreme & ~is_masked).any() | was_invalid,
            (extreme & ~is_masked).any() | was_extreme,
        )
    low, high = compute_bounds(distribution)
    if not isinstance(low, float):
        is_reversed = (low > high) & ~_find_masked(mask, jnp.shape(low > high))
        checks["range, whose low is above its high"] = (is_reversed.any(), jnp.asarray(False))
    return checks


def _find_masked(mask: Any, shape: tuple[int, ...]) -> Any:
    """Return which elements of a parameter are masked; all of them if its axes are not known."""
    sizes = zip(shape[::-1], mask.shape[::-1], strict=False)
    is_aligned = len(shape) <= mask.ndim and all(size in (1, other) for size, other in sizes)
    return ~mask if is_aligned else ~mask.all()


def _is_positive_definite(matrix: Any) -> Any:
    """Test by the Cholesky factor, which the density needs too, and not by eigenvalues."""
    is_valid = jnp.isclose(matrix, matrix.mT) & jnp.isfinite(jnp.linalg.cholesky(matrix))
    return is_valid.all((-2, -1))


def _list_constrained_parameters(distribution: dist.Distribution) -> Iterator[tuple[str, Any, Any]]:
    own = {} if isinstance(distribution, WRAPPERS) else distribution.arg_constraints
    for name, value in vars(distribution).items():
        if name in own and not constraints.is_dependent(own[name]) and value is not None:
            # Made from a matrix that is checked itself.
            if name != "scale_tril" or not {"covariance_matrix", "precision_matrix"} & {
                *vars(distribution)
            }:
                yield name, own[name], jnp.asarray(value)
        elif name != "_dirichlet":
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, dist.Distribution):
                    yield from _list_constrained_parameters(part)
