"""A search for modes that a proposal misses, with few evaluations and no gradient.

Each step is costlier than the last, and gets fewer points:

1. Points that are denser than their many nearest neighbours are candidates (Preuss 2010).
2. A candidate is kept if the density falls on the way to the nearest denser point (Ursem 1999).
3. Those are optimized by coordinate search, with successive halving.
4. Newton steps on finite differences give each end a Laplace approximation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from upix.api import Particles, Target
from upix_importance.search.optimizer import Mode
from upix_importance.tempered.proposal import SymmetrizedMixture
from upix_numerics import (
    MAX_COVERED_LOG_WEIGHT,
    NEGLIGIBLE_LOG_RATIO,
    create_stencil,
    fit_from_stencil,
    maximize_by_coordinates,
    split_rows,
    triangularize,
)

# One point in this many is tested for a valley, at these fractions of the way.
_POINTS_PER_CANDIDATE, _PROBE_FRACTIONS = 16, np.array([1 / 8, 1 / 2])
# Each round of coordinate search halves the starts, until two are left.
_MAX_START_COUNT, _SWEEPS_PER_ROUND, _MAX_NEWTON_STEPS = 16, 4, 12


@dataclass(frozen=True)
class ValleySearch:
    target: Target
    proposal: SymmetrizedMixture
    #: Of the known posterior: log Z, and a low quantile of the proposal's log density.
    log_evidence: float
    min_log_density: float
    #: The standard deviation of each coordinate under the prior.
    scales: np.ndarray

    def find_modes(
        self, points: Particles, reference: Particles, given: np.ndarray, rng: np.random.Generator
    ) -> list[Mode]:
        """Return missed modes of material mass, from the starts `given` and some of `points`.

        `reference` has further points, which serve only as neighbours. A mode is over folded
        positions, and has the mass of all its labellings.
        """
        modes: list[Mode] = []
        starts = self._select_starts(Particles.concatenate([points, reference]), len(points[0]))
        starts = np.vstack([self._fold(given), starts]) if len(given) else starts
        for end in self._optimize(starts, rng) if len(starts) else ():
            if not any(_is_within(x, end) for x in modes) and (mode := self._fit_normal(end)):
                modes += [mode] * (not any(_is_within(x, mode.mean) for x in modes))
        return modes

    def _evaluate(self, positions: np.ndarray) -> np.ndarray:
        return np.fmax(self.target.log_density(self.target.evaluate(positions)), -np.inf)

    def _fold(self, positions: np.ndarray) -> np.ndarray:
        return self.proposal.symmetry.fold(self.target.slp, positions)

    def _is_known(self, positions: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        """Return which points lie in the bulk of the proposal, with an ordinary weight."""
        log_proposal = self.proposal.log_density(self.target.slp, positions)
        is_covered = log_density - log_proposal < self.log_evidence + MAX_COVERED_LOG_WEIGHT
        return is_covered & (log_proposal > self.min_log_density)

    def _select_starts(self, points: Particles, count: int) -> np.ndarray:
        """Return those of the first `count` points that pass steps 1 and 2, the best first."""
        positions, values = self._fold(points.position), self.target.log_density(points)
        is_open = np.isfinite(values) & ~self._is_known(positions, values)
        if not (rows := np.flatnonzero(is_open[:count])).size:
            return positions[rows]
        parts = split_rows(len(rows), len(values))
        pairs = [_find_nearest_better(positions / self.scales, values, rows[x]) for x in parts]
        neighbours, ranks = map(np.concatenate, zip(*pairs, strict=True))
        order = np.argsort(-ranks, kind="stable")[: math.ceil(len(rows) / _POINTS_PER_CANDIDATE)]
        rows, neighbours = rows[order], neighbours[order]
        offsets = _PROBE_FRACTIONS[:, None, None] * (positions[neighbours] - positions[rows])
        probes = self._evaluate(np.concatenate(positions[rows] + offsets)).reshape(-1, len(rows))
        is_apart = (probes.min(0) < values[rows]) | (values[rows] == values.max())
        return positions[rows[is_apart][:_MAX_START_COUNT]]

    def _optimize(self, starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the folded ends of the starts that are left after all rounds, the best first."""
        best, values = starts.copy(), np.full(len(starts), -np.inf)
        is_active, step_count = np.ones(len(starts), bool), 0
        steps_per_round = _SWEEPS_PER_ROUND * starts.shape[1]
        round_count = int(math.log2(_MAX_START_COUNT))

        def evaluate_active(trials: np.ndarray) -> np.ndarray:
            nonlocal step_count
            trial_values = np.full(len(trials), -np.inf)
            if is_active.any():
                trial_values[is_active] = self._evaluate(trials[is_active])
            is_better = trial_values > values
            best[is_better], values[is_better] = trials[is_better], trial_values[is_better]
            if step_count % starts.shape[1] == 0:
                is_active[self._is_known(best, values)] = False
            if step_count and step_count % steps_per_round == 0:
                kept_count = _MAX_START_COUNT >> min(step_count // steps_per_round, round_count - 1)
                is_active[np.argsort(-np.where(is_active, values, -np.inf))[kept_count:]] = False
            step_count += 1
            return trial_values

        is_discrete, total = self.target.slp.space.is_discrete, round_count * steps_per_round
        maximize_by_coordinates(evaluate_active, starts, self.scales / 2, is_discrete, total, rng)
        return self._fold(best)[is_active][np.argsort(-values[is_active])]

    def _fit_normal(self, center: np.ndarray) -> Mode | None:
        """Return None if Newton steps from `center` end at a known or a negligible mode."""
        factor, dimension = np.diag(self.scales / 100), len(center)
        log_order = self.proposal.symmetry.compute_log_order(self.target.slp)
        stencil = create_stencil(dimension, is_symmetric=True)
        for _ in range(_MAX_NEWTON_STEPS):
            if newton := fit_from_stencil(self._evaluate(center + stencil @ factor), factor):
                factor, step, curvatures = newton
                is_converged = bool(step @ step < 1 and (abs(np.log(abs(curvatures))) < 1).all())
            else:
                # The stencil crosses a constraint.
                factor, step, is_converged = factor / 4, np.zeros(dimension), False
            trials = center + np.array([0, 1 / 16, 1 / 4, 1])[:, None] * (step @ factor)
            values = self._evaluate(trials)
            center, value = trials[values.argmax()], values.max(keepdims=True)
            mode = Mode(center, triangularize(factor), float(value[0] + log_order))
            log_share = mode.log_mass - self.log_evidence
            if self._is_known(center[None], value)[0]:
                return None
            # Unless the line search has stalled, the mode may yet be far higher.
            is_stalled = value[0] - values[0] < 0.1 and step.any()
            if is_converged or (is_stalled and log_share < -3 * NEGLIGIBLE_LOG_RATIO):
                break
        return mode if log_share > -NEGLIGIBLE_LOG_RATIO else None


def _find_nearest_better(
    positions: np.ndarray, values: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's nearest point of higher value, and how many points are nearer than it."""
    distances = np.vecdot(positions, positions) - 2 * positions[rows] @ positions.T
    to_better = np.where(values > values[rows, None], distances, np.inf)
    return to_better.argmin(1), (distances < to_better.min(1, keepdims=True)).sum(1)


def _is_within(mode: Mode, position: np.ndarray) -> bool:
    """Return whether `position` is nearer to the mean than twice a typical draw is."""
    return bool(mode.compute_distances(position) < 2 * math.sqrt(len(position)))
