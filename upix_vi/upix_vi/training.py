"""Training guides, all restarts at once, and drawing from them."""

from __future__ import annotations

import math

import jax
import numpy as np
import optax

from upix.api import SLP, Meter, Target
from upix_kernels import diagnose_gradient, is_smooth
from upix_numerics import mask_invalid
from upix_vi.gradient_steps import CHUNK_SIZE, GradientStepper, GuideState, evaluate_log_joint
from upix_vi.guides import AffineMap, Family, Gaussian
from upix_vi.staging import stage_family

# Low decay rates, since the first gradients can be a million times the later ones.
_ADAM = optax.adam(1.0, b1=0.8, b2=0.95)
# Draws are staged in blocks of one size, so that one program serves every count. A score-function
# gradient is noisier than a path derivative, and needs more draws.
_BLOCK_SIZE, _MIN_SCORE_DRAW_COUNT = 32, 32


class Trainer:
    """One family of guides on one SLP, for one visit."""

    def __init__(self, slp: SLP, family: Family, meter: Meter, rng: np.random.Generator) -> None:
        self.slp, self.family, self.meter, self.rng = slp, family, meter, rng
        self._staged, self._target = stage_family(family), Target.of(slp, meter)

    def init_guides(self, affine_map: AffineMap) -> GuideState:
        restarts = [jax.tree.leaves(self.family.init(self.rng)) for _ in affine_map.centre]
        return GuideState(affine_map, [np.stack(leaves) for leaves in zip(*restarts, strict=True)])

    def train(
        self,
        guides: GuideState,
        step_count: int,
        draw_count: int,
        optimiser: optax.GradientTransformation | None,
    ) -> GuideState:
        """Take `step_count` steps; by default of Adam, with a learning rate that decays to zero."""
        restart_count = len(guides.affine_map.centre)
        has_gradient = self._has_gradient(guides)
        is_differentiable = has_gradient and not self.slp.densities.approach
        draw_count = draw_count if is_differentiable else max(draw_count, _MIN_SCORE_DRAW_COUNT)
        model, fixed_noise = None, np.empty(0)
        adapted = self._staged.adapt(optimiser or _ADAM)
        if adapted.evaluates_objective:
            # A line search needs one objective for all steps, with too many draws to overfit.
            draw_count = max(draw_count, int(np.clip(8 * self.slp.space.dimension, 64, 512)))
            model = (self.slp, is_differentiable)
            fixed_noise = self._draw_antithetic_noise(restart_count, draw_count)
        update = self._staged.update(adapted, draw_count, model)
        stepper = GradientStepper(self._staged.draw(draw_count), update, has_gradient, bool(model))
        if guides.optimiser_state is None:
            state = self.meter.run(self._staged.init(adapted), *guides.parameters)
            guides = guides._replace(optimiser_state=state)
        decaying_rates = self.family.learning_rate * (1 - np.arange(step_count) / step_count) ** 2
        should_compile = stepper.should_compile(self.slp, restart_count, step_count)
        run_steps = stepper.run_on_devices if should_compile else stepper.run_on_host
        rates = np.ones(step_count) if optimiser else decaying_rates
        chunks = np.split(rates, range(1, step_count, CHUNK_SIZE))

        def draw_noise() -> np.ndarray:
            return fixed_noise if model else self._draw_antithetic_noise(restart_count, draw_count)

        def run_chunk(state: tuple[int, GuideState]) -> tuple[int, GuideState]:
            learning_rates, guides = chunks[state[0]], state[1]
            noise = np.stack([draw_noise() for _ in learning_rates], axis=1)
            guides = run_steps(self.slp, self.meter, guides, noise, learning_rates)
            return state[0] + 1, guides if optimiser else self.absorb_parameters(guides)

        return self.meter.run_while(lambda x: x[0] < len(chunks), run_chunk, (0, guides), self.rng)[
            1
        ]

    def absorb_parameters(self, guides: GuideState) -> GuideState:
        """Fold a Gaussian guide into the affine map, which preconditions the next steps."""
        if not isinstance(self.family, Gaussian):
            return guides
        inner = self.family.to_affine_map(self._staged.tree.unflatten(guides.parameters))
        zeros = [np.zeros_like(leaf) for leaf in guides.parameters]
        return guides._replace(affine_map=guides.affine_map.compose(inner), parameters=zeros)

    def sample(self, guides: GuideState, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return at least `count` positions for each restart, and their log weights, log(p / q)."""
        restart_count, blocks = len(guides.affine_map.centre), math.ceil(count / _BLOCK_SIZE)
        noise = self.family.noise(self.rng, restart_count * blocks, _BLOCK_SIZE)
        parameters = _repeat_parameters(guides, blocks)
        (points,) = self.meter.run(self._staged.draw(_BLOCK_SIZE), *parameters, noise)
        points = points.reshape(restart_count, blocks * _BLOCK_SIZE, -1)
        return guides.affine_map.to_positions(points), mask_invalid(self._weigh(guides, points))

    def compute_log_weights(self, guides: GuideState, positions: np.ndarray) -> np.ndarray:
        """Return log(p / q) at `positions`, for a single guide q."""
        padded_count = _BLOCK_SIZE * math.ceil(len(positions) / _BLOCK_SIZE)
        padded = np.resize(positions, (1, padded_count, positions.shape[1]))
        return self._weigh(guides, guides.affine_map.to_points(padded))[0, : len(positions)]

    def _weigh(self, guides: GuideState, points: np.ndarray) -> np.ndarray:
        """Return log(p / q) at each restart's `points`, which fill whole blocks."""
        log_joint = evaluate_log_joint(self._target, guides.affine_map, points, False)[0]
        blocks = points.reshape(-1, _BLOCK_SIZE, points.shape[-1])
        parameters = _repeat_parameters(guides, len(blocks) // len(points))
        (log_guide,) = self.meter.run(self._staged.log_density(_BLOCK_SIZE), *parameters, blocks)
        return log_joint - log_guide.reshape(len(points), -1)

    def _draw_antithetic_noise(self, restart_count: int, draw_count: int) -> np.ndarray:
        """Return antithetic noise, which removes the mean's error from the scale's gradient."""
        noise = self.family.noise(self.rng, restart_count, draw_count)
        if self.family.is_standard:
            noise[:, draw_count - draw_count // 2 :] = -noise[:, : draw_count // 2]
        return noise

    def _has_gradient(self, guides: GuideState) -> bool:
        if not is_smooth(self.slp):
            return False
        noise = self.family.noise(self.rng, len(guides.affine_map.centre), _BLOCK_SIZE)
        (points,) = self._staged.draw(_BLOCK_SIZE)(*guides.parameters, noise)
        return not diagnose_gradient(self._target, guides.affine_map.to_positions(points)[:, 0])


def _repeat_parameters(guides: GuideState, times: int) -> list[np.ndarray]:
    return [np.repeat(leaf, times, axis=0) for leaf in guides.parameters]
