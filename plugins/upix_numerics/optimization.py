"""Local maximization from many starts at once, one in each row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

# Callers whiten again between runs of these steps. The memory is in the usual range of 3 to 20.
_LBFGS_STEPS, _LBFGS_MEMORY = 30, 8


def maximize_by_lbfgs(
    evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    starts: np.ndarray,
    should_stop: Callable[[np.ndarray], np.ndarray] = lambda x: np.zeros(len(x), bool),
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points after at most 30 steps of L-BFGS, their values, and which have stopped.

    `evaluate` gives the values and gradients at rows. A row stops once it has converged or
    `should_stop` says so. The line search takes one trial in each step, so that rows stay in step.
    """
    points = starts.copy()
    (values, gradients), active = evaluate(points), np.arange(len(points))
    past_steps, past_changes = np.zeros((2, _LBFGS_MEMORY, *points.shape))
    lengths, scales = np.ones(len(points)), 1 / np.maximum(np.linalg.norm(gradients, axis=1), 1.0)
    for _ in range(_LBFGS_STEPS):
        history = past_steps[:, active], past_changes[:, active], scales[active]
        step = lengths[active, None] * _apply_inverse_hessian(gradients[active], *history)
        new_values, new_gradients = evaluate(points[active] + step)
        predicted_gain = np.vecdot(step, gradients[active])
        is_accepted = new_values > values[active] + 1e-4 * predicted_gain
        is_accepted &= np.isfinite(new_gradients).all(axis=1)
        change = gradients[active] - new_gradients
        curvature = np.vecdot(step, change)
        is_stored = is_accepted & (curvature > 1e-10 * predicted_gain)
        stored = active[is_stored]
        for memory, latest in ((past_steps, step), (past_changes, change)):
            memory[:, stored] = np.concatenate([memory[1:, stored], latest[None, is_stored]])
        scales[stored] = (curvature / np.vecdot(change, change))[is_stored]
        # The step grows while the curvature condition fails, and shrinks while Armijo's does.
        accepted_length = np.where(curvature < 0.1 * predicted_gain, 4 * lengths[active], 1)
        lengths[active] = np.where(is_accepted, accepted_length, lengths[active] / 4)
        moved = active[is_accepted]
        points[moved] += step[is_accepted]
        values[moved], gradients[moved] = new_values[is_accepted], new_gradients[is_accepted]
        has_converged = ~(predicted_gain > 1e-5) & (lengths[active] <= 1)
        active = active[~has_converged & ~should_stop(points[active])]
        if not active.size:
            break
    return points, values, ~np.isin(np.arange(len(points)), active)


def _apply_inverse_hessian(
    gradients: np.ndarray, steps: np.ndarray, changes: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Run the two-loop recursion (Nocedal 1980). Unused entries of the memory hold zeros."""
    curvatures = np.vecdot(steps, changes)
    rhos, alphas = 1 / np.where(curvatures > 0, curvatures, np.inf), []
    for step, change, rho in zip(steps[::-1], changes[::-1], rhos[::-1], strict=True):
        alphas.append(rho * np.vecdot(step, gradients))
        gradients = gradients - alphas[-1][:, None] * change
    direction = scales[:, None] * gradients
    for step, change, rho, alpha in zip(steps, changes, rhos, alphas[::-1], strict=True):
        direction += (alpha - rho * np.vecdot(change, direction))[:, None] * step
    return direction


def maximize_by_coordinates(
    evaluate: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    scales: np.ndarray,
    is_discrete: np.ndarray,
    step_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the points after `step_count` steps of coordinate search, which needs no gradient.

    A coordinate's step doubles after a success, and halves and reverses after a failure
    (Rosenbrock 1960, without the rotation).
    """
    points, values = starts, evaluate(starts)
    lengths = rng.choice([-0.2, 0.2], starts.shape) * scales
    for index in range(step_count):
        column = index % len(scales)
        trial, step = points.copy(), lengths[:, column] * rng.uniform(0.2, 1.8, len(points))
        trial[:, column] += np.sign(step) * np.ceil(abs(step)) if is_discrete[column] else step
        is_better = (trial_values := evaluate(trial)) > values
        points, values = np.where(is_better[:, None], trial, points), np.fmax(trial_values, values)
        lengths[:, column] *= np.where(is_better, 2.0, -0.5)
    return points
