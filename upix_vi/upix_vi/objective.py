"""The loss of one restart and its gradient, as JAX functions of the guide's parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from upix.api import SLP, Array
from upix_vi.guides import AffineMap, Family

# The truncated ELBO does not penalize mass outside the SLP, so a term on log q(inside) does.
_MIN_INSIDE_FRACTION, _WEAK_PENALTY, _STRONG_PENALTY = 0.25, 0.02, 1.0


def estimate_gradient(
    family: Family,
    parameters: Any,
    noise: Array,
    points: Array,
    log_joint: Array,
    joint_gradient: Array,
) -> Any:
    """Return the gradient of the negative ELBO of the guide truncated to the SLP.

    If all draws are inside, it is the path derivative (Roeder et al. 2017). That ignores the
    boundary, so otherwise it is the score-function estimate: the covariance of log(p / q) and ∇ log
    q over the draws inside.
    """
    log_density = jax.vmap(family.log_density, (None, 0))
    log_guide, pull_back = jax.vjp(log_density, parameters, points)
    is_inside = log_joint > -math.inf
    count = jnp.maximum(is_inside.sum(), 1)
    log_weights = jnp.where(is_inside, log_joint - log_guide, 0.0)
    penalty = jnp.where(count < _MIN_INSIDE_FRACTION * len(points), _STRONG_PENALTY, _WEAK_PENALTY)
    centred = log_weights - log_weights.sum() / count
    coefficients = jnp.where(is_inside, centred + penalty, 0.0) / count

    is_smooth = is_inside.all() & jnp.isfinite(joint_gradient).all()
    score_gradient, guide_gradient = pull_back(jnp.where(is_smooth, 1.0, coefficients))
    _, pull_back_draws = jax.vjp(lambda x: jax.vmap(family.draw, (None, 0))(x, noise), parameters)
    (path_gradient,) = pull_back_draws((joint_gradient - guide_gradient) / len(points))

    def select_gradient(path: Array, score: Array) -> Array:
        gradient = jnp.where(is_smooth, path, score)
        return jnp.where(jnp.isfinite(gradient), -gradient, 0.0)

    return jax.tree.map(select_gradient, path_gradient, score_gradient)


def estimate_divergence(family: Family, parameters: Any, points: Array, log_joint: Array) -> Array:
    """KL(q ‖ p) as log mean(w) − mean(log w). Its minimum is zero, as Polyak steps assume."""
    log_weights = log_joint - jax.vmap(family.log_density, (None, 0))(parameters, points)
    is_inside = log_joint > -math.inf
    log_mean = jax.nn.logsumexp(log_weights, where=is_inside) - jnp.log(is_inside.sum())
    return jnp.where(is_inside.any(), log_mean - log_weights.mean(where=is_inside), 0.0)


def create_objective(
    family: Family, slp: SLP, is_smooth: bool, affine_map: AffineMap, noise: Array
) -> Callable[[Any], Array]:
    """Minus the ELBO on fixed `noise` (Giordano et al. 2024), in a diagonal `affine_map`.

    Unless `is_smooth`, its derivative is the score-function estimate.
    """

    def compute_loss(parameters: Any) -> Array:
        fixed = parameters if is_smooth else jax.lax.stop_gradient(parameters)
        points = jax.vmap(family.draw, (None, 0))(fixed, noise)
        positions = affine_map.centre + affine_map.cholesky_factor * points
        log_joint = jnp.add(*jax.vmap(slp.densities.joint.trace)(positions))
        log_weights = log_joint - jax.vmap(family.log_density, (None, 0))(fixed, points)
        if is_smooth:
            return -log_weights.mean()
        is_inside = log_joint > -math.inf
        elbo = log_weights.mean(where=is_inside) + jnp.log(is_inside.mean(dtype=float))
        gradient = estimate_gradient(family, fixed, noise, points, log_joint, points * jnp.nan)
        linear_term = optax.tree.vdot(gradient, optax.tree.sub(parameters, fixed))
        return jnp.where(is_inside.any(), linear_term - elbo, jnp.inf)

    return compute_loss
