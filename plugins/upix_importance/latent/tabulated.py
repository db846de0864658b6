"""A proposal for independent scalars that are far from normal, given the shared coordinates.

Fits by quadrature follow each scalar's location and scale. What remains, the shape of its noise,
changes little over a narrow posterior of the shared coordinates, and so is tabulated once.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from upix.api import SLP, Meter, Target, Values
from upix_estimators import POSITION
from upix_importance.adaptive.laplace import has_short_tails
from upix_importance.budget import MAX_NEWTON_STEPS
from upix_importance.latent.conditional import Fits, Layout
from upix_importance.latent.marginal import MarginalMode
from upix_importance.latent.proposal import ConditionalProposal
from upix_numerics import DensityTable, create_defensive_mixture, split_rows

# 64 cells out to 20 standard deviations. A normal scalar adds 4 · 10⁻⁶ to a log weight's variance.
_NODES = 2 * np.sinh(np.linspace(-3, 3, 63))
# The log weights may have this variance, this many standard deviations along each shared axis.
_MAX_VARIANCE, _CHECKED_SDS = 6.0, 4.0
# The nominal cost of drawing, transforming and storing one scalar.
_COST_PER_COORDINATE = 50


@dataclass(frozen=True)
class TabulatedProposal:
    conditional: ConditionalProposal
    table: DensityTable

    @staticmethod
    def fit(
        target: Target, start: MarginalMode, rng: np.random.Generator
    ) -> TabulatedProposal | None:
        """Return the proposal, or None if the shapes depend too much on the shared coordinates."""
        if not (mode := _find_exact_mode(target, start) if start.center.size else start):
            return None
        layout, shared = mode.layout, mode.center[None]
        _, log_densities = _tabulate(target, layout, shared, mode.interpolate(shared), _NODES)
        mixture = create_defensive_mixture(mode.normal) if shared.size else None
        conditional = ConditionalProposal(mode, mixture, np.zeros(len(layout.local)))
        proposal = TabulatedProposal(conditional, DensityTable.create(_NODES, log_densities))
        noise = proposal.table.sample(16, rng)
        for point in mode.center + _CHECKED_SDS * np.vstack([mode.factor, -mode.factor]):
            if not proposal._weigh(target, point[None], *noise)[1].var() < _MAX_VARIANCE:
                return None
        return proposal

    def draw(
        self, slp: SLP, count: int, meter: Meter, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        target, shared = Target.of(slp, meter), self.conditional.draw_shared(count, rng)
        noise, log_density = self.table.sample(count, rng)
        positions, log_weights = np.empty((count, slp.space.dimension)), np.empty(count)
        for rows in split_rows(count, 4 * noise.shape[1]):
            meter.charge(_COST_PER_COORDINATE * noise[rows].size)
            arguments = shared[rows], noise[rows], log_density[rows]
            positions[rows], log_weights[rows] = self._weigh(target, *arguments)
        return {POSITION: positions}, log_weights

    def get_batch_sizes(self, slp: SLP) -> tuple[int, int]:
        return self.conditional.get_batch_sizes(slp)

    def _weigh(
        self, target: Target, shared: np.ndarray, noise: np.ndarray, log_density: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        fits = self.conditional.get_fits(target, shared)
        return self.conditional.weigh(target, shared, fits, noise, log_density)


def _find_exact_mode(target: Target, mode: MarginalMode) -> MarginalMode | None:
    """Laplace's approximation misplaces the mode, by more deviations the more scalars there are."""
    center, factor = mode.center, mode.factor
    for _ in range(MAX_NEWTON_STEPS):
        fitter = functools.partial(_integrate_scalars, target, mode)
        if not (expansion := MarginalMode.expand(mode.layout, center, factor, fitter)):
            return None
        mode, newton = expansion
        if newton.has_converged(max_step=0.3):
            break
        center, factor = center + newton.get_displacement(max_step=4.0), newton.factor
    else:
        return None
    is_covered = has_short_tails(mode.normal, lambda x: _integrate_scalars(target, mode, x)[1])
    return mode if is_covered else None


def _integrate_scalars(
    target: Target, mode: MarginalMode, shared: np.ndarray
) -> tuple[Fits, np.ndarray]:
    """A `Fitter` that matches each scalar's moments, by quadrature around `mode`'s interpolant."""
    fits, log_marginals = mode.interpolate(shared), np.empty(len(shared))
    # The trapezoidal rule in the argument of sinh converges exponentially.
    arguments, step = np.linspace(-2.75, 2.75, 23, retstep=True)
    nodes, weights = 2 * np.sinh(arguments), 2 * np.cosh(arguments) * step
    for index in range(len(shared)):
        fit = fits.take(slice(index, index + 1))
        log_density, increments = _tabulate(target, mode.layout, shared[index], fit, nodes)
        densities = np.exp(np.fmax(increments, -np.inf))
        total, first, second = weights * nodes ** np.arange(3)[:, None] @ densities.T
        log_marginals[index] = log_density + fit.parameters.sum() + np.log(total).sum()
        fit.mean[:] += np.exp(fit.parameters) * first / total
        fit.parameters[:] += np.log(second / total - (first / total) ** 2) / 2
    return fits, log_marginals


def _tabulate(
    target: Target, layout: Layout, shared: np.ndarray, fit: Fits, nodes: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the log density at `fit.mean`, and its change as each scalar's noise takes `nodes`.

    One gradient has the derivatives in all scalars. They are integrated by Simpson's rule.
    """
    points = np.interp(np.arange(0, len(nodes) - 0.5, 0.5), np.arange(len(nodes)), nodes)
    scales = np.exp(fit.parameters)
    log_densities, slopes = np.empty(len(points)), np.empty((len(points), scales.size))
    for rows in split_rows(len(points), 4 * scales.size):
        positions = layout.join(shared, fit.mean + points[rows, None] * scales)
        log_densities[rows], slopes[rows] = layout.differentiate(target, positions)
    weighted_slopes = slopes[:-1:2] + 4 * slopes[1::2] + slopes[2::2]
    increments = weighted_slopes * scales * np.diff(nodes)[:, None] / 6
    # Outwards from the middle node, which is zero, since a tail may overflow.
    left, right = np.vsplit(increments, 2)
    parts = -left[::-1].cumsum(axis=0)[::-1], 0 * scales, right.cumsum(axis=0)
    return log_densities[len(points) // 2], np.vstack(parts).T
