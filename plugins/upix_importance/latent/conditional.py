"""Laplace fits to the local coordinates of an SLP, given values of the shared ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from upix.api import SLP, Target, Unsuitable, run_cache
from upix.graph import Program, record, variable
from upix_blocks import Factors, convert_to_index, find_plated
from upix_numerics import BandedForm, LowRankForm, mask_invalid, maximize_by_lbfgs, split_rows

#: A `sample` call that makes at most this many coordinates makes shared ones.
MAX_SHARED_COUNT = 32
# A wider band takes more products with the Hessian than a first sketch of its range does.
_MAX_BANDWIDTH = 128
# Limits that only end a fit that does not converge.
_MAX_NEWTON_STEPS, _MAX_HALVINGS, _MAX_LBFGS_RUNS = 60, 30, 8
# Of the squared Newton decrement. A log determinant is first-order sensitive to the mode's error.
_DECREMENT_TOLERANCE = 1e-5


class Fits(NamedTuple):
    """Normal distributions of the local coordinates, one to a row."""

    mean: np.ndarray
    #: Of the layout's form.
    parameters: np.ndarray

    def take(self, rows: Any) -> Fits:
        return Fits(self.mean[rows], self.parameters[rows])


def find_shared(slp: SLP) -> np.ndarray:
    """Return the coordinates of the `sample` calls that make few."""
    coordinates = np.arange(slp.space.dimension)
    return np.setdiff1d(coordinates, find_plated(slp, coordinates, MAX_SHARED_COUNT + 1))


@dataclass(frozen=True)
class Layout:
    """The shared and the local coordinates, and the form of the Hessian in the local ones."""

    shared: np.ndarray
    local: np.ndarray
    form: BandedForm | LowRankForm

    @staticmethod
    def of(slp: SLP) -> Layout:
        """Return a banded layout if the factor graph has a narrow band in some order."""
        shared, factors = find_shared(slp), Factors.of(slp)
        local = np.setdiff1d(np.arange(slp.space.dimension), shared)
        incidence = factors.incidence[:, local]
        is_dense = np.isin(factors.dense, local).any()
        if not is_dense and np.diff(incidence.indptr).max() <= _MAX_BANDWIDTH:
            pattern = sparse.csr_array(incidence.T @ incidence)
            rows, columns = pattern.nonzero()
            orders = np.arange(len(local)), reverse_cuthill_mckee(pattern, symmetric_mode=True)
            widths = [int(np.abs(x[rows] - x[columns]).max()) for x in map(np.argsort, orders)]
            if (width := min(widths)) <= min(_MAX_BANDWIDTH, len(local) // 4):
                order = orders[widths.index(width)]
                return Layout(shared, local[order], BandedForm(len(local), width))
        return Layout(shared, local, LowRankForm(np.empty((0, len(local)))))

    def join(self, shared: Any, local: np.ndarray) -> np.ndarray:
        """Return positions with these values."""
        positions = np.empty((len(local), len(self.shared) + len(self.local)))
        positions[:, self.shared], positions[:, convert_to_index(self.local)] = shared, local
        return positions

    def differentiate(self, target: Target, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density, and its gradient in the local coordinates."""
        particles, gradient = target.gradient(positions)
        return target.log_density(particles), gradient[:, convert_to_index(self.local)]

    def fit(self, target: Target, shared: np.ndarray, starts: Fits) -> tuple[Fits, np.ndarray]:
        """Return the fit at each row of `shared`, and Laplace's log marginal density of that row.

        A row's result does not depend on the other rows.
        """
        fits = Fits(*(np.array(np.broadcast_to(x, (len(shared), x.shape[1]))) for x in starts))
        log_density = np.empty(len(shared))
        if isinstance(self.form, BandedForm):
            for rows in split_rows(len(shared), 8 * fits.parameters.shape[1]):
                log_density[rows] = self._run_newton(target, shared[rows], fits.take(rows))
        else:
            for rows in (slice(index, index + 1) for index in range(len(shared))):
                log_density[rows] = self._run_lbfgs(target, shared[rows], fits.take(rows))
                multiply = self._create_product(target, shared[rows], fits.mean[rows])
                fits.parameters[rows] = self.form.measure(multiply, fits.parameters[rows])
        return fits, self._integrate(log_density, fits.parameters)

    def adapt(self, target: Target, shared: np.ndarray, start: Fits) -> tuple[Layout, Fits, float]:
        """As `fit` for one row, with the layout whose form is exact there."""
        if isinstance(self.form, BandedForm):
            fit, log_marginal = self.fit(target, shared, start)
            return self, fit, log_marginal[0]
        layout, form, fit = self, self.form, Fits(start.mean.copy(), start.parameters)
        for _ in range(_MAX_LBFGS_RUNS):
            log_density = layout._run_lbfgs(target, shared, fit)
            if not (updated := form.update_basis(self._create_product(target, shared, fit.mean))):
                raise Unsuitable("its Hessian has neither a narrow band nor a low rank")
            form, fit = updated[0], Fits(fit.mean, updated[1])
            layout = replace(self, form=form)
            _, gradient = self.differentiate(target, self.join(shared, fit.mean))
            if (form.whiten_gradient(fit.parameters, gradient) ** 2).sum() < 0.01:
                if form.is_singular(fit.parameters):
                    break
                return layout, fit, layout._integrate(log_density, fit.parameters)[0]
        return layout, fit, -np.inf

    def _integrate(self, log_density: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        log_volume = self.form.get_log_scales(parameters).sum(axis=1)
        return mask_invalid(log_density + log_volume + len(self.local) / 2 * np.log(2 * np.pi))

    def _run_newton(self, target: Target, shared: np.ndarray, fits: Fits) -> np.ndarray:
        """Move `fits` to the modes. Return their log densities, or -inf without convergence."""
        (mean, parameters), form = fits, self.form
        log_density, rows = np.empty(len(shared)), np.arange(len(shared))
        for _ in range(_MAX_NEWTON_STEPS):
            positions = self.join(shared[rows], mean[rows])
            log_density[rows], gradient = self.differentiate(target, positions)
            previous = parameters[rows]
            multiply = self._create_product(target, shared[rows], mean[rows])
            parameters[rows] = measured = form.measure(multiply, previous)
            z = form.whiten_gradient(measured, gradient)
            step, decrement = form.unwhiten(measured, z), np.vecdot(z, z)
            is_active = form.get_log_scales(measured - previous).max(axis=1) > 1
            pending = np.flatnonzero(decrement > _DECREMENT_TOLERANCE)
            for length in 0.5 ** np.arange(_MAX_HALVINGS):
                if not pending.size:
                    break
                trial = mean[tried := rows[pending]] + length * step[pending]
                values = target.log_density(target.evaluate(self.join(shared[tried], trial)))
                is_better = values > log_density[tried] + 0.1 * length * decrement[pending]
                mean[tried[is_better]], is_active[pending[is_better]] = trial[is_better], True
                pending = pending[~is_better]
            if not (rows := rows[is_active]).size:
                break
        log_density[rows] = -np.inf
        return log_density

    def _run_lbfgs(self, target: Target, shared: np.ndarray, fit: Fits) -> np.ndarray:
        """As `_run_newton` for one row, with `fit.parameters` as a fixed preconditioner."""

        def evaluate(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            local = fit.mean + self.form.unwhiten(fit.parameters, z)
            log_density, gradient = self.differentiate(target, self.join(shared, local))
            return log_density, self.form.whiten_gradient(fit.parameters, gradient)

        for _ in range(_MAX_LBFGS_RUNS):
            z, log_density, has_stopped = maximize_by_lbfgs(evaluate, np.zeros_like(fit.mean))
            fit.mean[:] += self.form.unwhiten(fit.parameters, z)
            if has_stopped[0]:
                break
        return log_density

    def _create_product(
        self, target: Target, shared: np.ndarray, local: np.ndarray
    ) -> Callable[[np.ndarray, float], np.ndarray]:
        """Return the `PrecisionProduct` of the negative Hessians at these points."""
        program, positions = _build_hessian_product(target.slp), self.join(shared, local)

        def multiply(directions: np.ndarray, beta: float) -> np.ndarray:
            products = np.empty((len(positions), *directions.shape[1:]))
            directions = np.broadcast_to(directions, products.shape)
            indexes = np.indices(products.shape[:2]).reshape(2, -1)
            for chunk in split_rows(indexes.shape[1], positions.shape[1]):
                points, probes = indexes[:, chunk]
                arguments = np.full(len(points), beta), self.join(0.0, directions[points, probes])
                (product,) = target.run(program, positions[points], *arguments)
                products[points, probes] = -product[:, convert_to_index(self.local)]
            return products

        return multiply


@run_cache(8)
def _build_hessian_product(slp: SLP) -> Program:
    """Return position, β, direction → the tempered log density's Hessian times the direction."""
    gradient = slp.densities.gradient
    inputs = [*gradient.inputs, variable(("direction",), (slp.space.dimension,), np.float64)]
    try:
        return Program(inputs, [record(functools.partial(_multiply, gradient), *inputs)])
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Unsuitable("JAX cannot differentiate it twice") from error


def _multiply(gradient: Program, position: Any, beta: Any, direction: Any) -> Any:
    return jax.jvp(lambda x: gradient.trace(x, beta)[2], (position,), (direction,))[1]
