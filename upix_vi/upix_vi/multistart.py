"""Guide initialization: mean-field guides are optimized from the best of many prior draws."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from upix.api import SLP, Meter, Target, draw_prior, validate_slp
from upix_numerics import NEGLIGIBLE_LOG_RATIO
from upix_tempering import sample_region
from upix_vi.evidence import ELBOEstimate
from upix_vi.gradient_steps import GuideState
from upix_vi.guides import AffineMap, Gaussian
from upix_vi.profiles import find_other_modes
from upix_vi.training import Trainer

# Prior draws for each start, and Rprop steps: enough for a scale to change by e¹⁸.
_CANDIDATES_PER_RESTART, _STEP_COUNT = 64, 60
# The initial scale in prior standard deviations: small, so that a narrow mode is not smoothed.
_INITIAL_SCALE = 0.01
# The largest difference between the ELBOs of two restarts that end at one mode.
_SAME_MODE_GAP = 2.0


@dataclass(frozen=True)
class Multistart:
    """The restarts with a non-negligible ELBO, best first, as mean-field guides."""

    guides: GuideState
    elbos: np.ndarray
    #: Whether all restarts have similar ELBOs, or a repeated search found no better one.
    has_converged: bool

    def merge(self, other: Multistart) -> Multistart:
        elbos = np.concatenate([self.elbos, other.elbos])
        both = self.guides, other.guides
        guides = jax.tree.map(lambda *parts: np.concatenate(parts), *both)
        return _select_best(guides, elbos, other.elbos[0] < self.elbos[0] + _SAME_MODE_GAP)


def run_multistart(
    slp: SLP, restart_count: int, meter: Meter, rng: np.random.Generator
) -> Multistart | None:
    """Optimize `restart_count` guides. Returns None if no point has positive density."""
    positions = _draw_candidates(slp, restart_count, meter, rng)
    if not len(positions):
        return None
    low, high = np.quantile(positions, [0.16, 0.84], axis=0)
    scales = _INITIAL_SCALE * np.where(high > low, (high - low) / 2, 1.0)
    trainer = create_mean_field_trainer(slp, meter, rng)

    def optimize_guides(starts: np.ndarray) -> Multistart:
        guides = trainer.init_guides(AffineMap(starts, np.tile(scales, (len(starts), 1))))
        guides = trainer.absorb_parameters(trainer.train(guides, _STEP_COUNT, 2, _RPROP))
        elbos = estimate_elbos(trainer, guides)
        return _select_best(guides, elbos, elbos.min() > elbos.max() - _SAME_MODE_GAP)

    found = optimize_guides(positions[np.arange(restart_count) % len(positions)])
    # A prior draw is seldom in a narrow basin and also good in all other coordinates.
    best = found.guides.affine_map.centre[0]
    if not len(modes := find_other_modes(Target.of(slp, meter), best, positions)):
        return found
    merged = found.merge(optimize_guides(modes[: math.ceil(restart_count / 2)]))
    return replace(merged, has_converged=found.has_converged and merged.has_converged)


def create_mean_field_trainer(slp: SLP, meter: Meter, rng: np.random.Generator) -> Trainer:
    return Trainer(slp, Gaussian(slp.space.dimension, False), meter, rng)


def estimate_elbos(trainer: Trainer, guides: GuideState) -> np.ndarray:
    """Return each restart's ELBO, from held-out draws."""
    _, log_weights = trainer.sample(guides, 32)
    return np.array([ELBOEstimate().extend(row).value for row in log_weights])


def _select_best(guides: GuideState, elbos: np.ndarray, has_converged: bool) -> Multistart:
    order = np.argsort(-elbos)[: np.sum(elbos >= elbos.max() - NEGLIGIBLE_LOG_RATIO)]
    return Multistart(guides.take(order), elbos[order], bool(has_converged))


def _draw_candidates(
    slp: SLP, restart_count: int, meter: Meter, rng: np.random.Generator
) -> np.ndarray:
    """Return the prior draws with positive density, highest first. There may be none."""
    target = Target.of(slp, meter)

    def sort_finite(values: Any) -> np.ndarray:
        validate_slp(slp, values)
        particles = target.evaluate(slp.space.unconstrain(values))
        log_densities = target.log_density(particles)
        return particles.position[np.argsort(-log_densities)[: np.isfinite(log_densities).sum()]]

    positions = sort_finite(
        draw_prior(slp.latents, _CANDIDATES_PER_RESTART * max(restart_count, 4), rng)
    )
    if len(positions) < 16:
        region_sample = sample_region(slp, rng)
        draw_count = max(256, min(2**14, 2**22 // slp.space.dimension))
        extra_positions = sort_finite(
            region_sample[0] if region_sample else draw_prior(slp.latents, draw_count, rng)
        )
        positions = np.concatenate([extra_positions, positions])
    return positions


def _init_rprop(parameters: Any) -> Any:
    step_sizes = {name: jnp.full_like(x, 0.3) for name, x in parameters.items()}
    return step_sizes, jax.tree.map(jnp.zeros_like, parameters)


def _update_rprop(gradients: Any, state: Any, parameters: Any) -> tuple[Any, Any]:
    """Take an Rprop step (Riedmiller and Braun 1993), which grows while the gradient's sign holds.

    This adapts over many orders of magnitude. A minimum step size keeps noisy signs from stalling
    it.
    """
    scale = jnp.exp(parameters["log_scale"])
    limits: dict[str, Any] = {
        "loc": (0.15 * scale, 0.5 / _INITIAL_SCALE + scale),
        "log_scale": (0.08, 0.3),
    }
    signs = jax.tree.map(jnp.sign, gradients)
    step_sizes = {
        name: jnp.clip(
            step_size * jnp.where(signs[name] == state[1][name], 1.3, 0.5), *limits[name]
        )
        for name, step_size in state[0].items()
    }
    return {name: -signs[name] * step_sizes[name] for name in step_sizes}, (step_sizes, signs)


_RPROP = optax.GradientTransformation(_init_rprop, _update_rprop)  # type: ignore[arg-type]
