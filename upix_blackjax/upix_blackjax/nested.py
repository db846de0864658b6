"""Estimator "nested": nested sampling (Skilling 2006) with BlackJAX's slice sampler."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from blackjax.ns import adaptive, integrator, nss
from blackjax.ns.base import StateWithLogLikelihood

from upix.api import SLP, Array, Evidence, Meter, Posterior, Target, draw_prior
from upix_blackjax.host_callback import pad_column_count, run_with_callback
from upix_blackjax.keys import create_key
from upix_estimators import pool_evidence

_MAX_ITERATIONS = 20_000
# The scale of the surrogate log likelihood outside the SLP, which increases towards the SLP.
_OUTSIDE_LOG_LIKELIHOOD = -1e100


@dataclass(frozen=True)
class Nested:
    """Estimates Z with `live` live points, half of which are replaced in each iteration.

    The standard error is √(H / (live · ln 2)), where H is the information. More effort repeats the
    run. The posterior draws give only H and the likelihood that the run must reach.

    Args:
        live: The number of live points.
        steps_per_dimension: Slice steps that each new point takes, for each coordinate.
    """

    live: int = 1024
    steps_per_dimension: int = 2

    def __post_init__(self) -> None:
        if self.live < 16 or self.steps_per_dimension < 1:
            raise ValueError(f"Nested needs live >= 16 and steps_per_dimension >= 1, not {self}.")

    def estimate(
        self, slp: SLP, posterior: Posterior, effort: float, meter: Meter, rng: np.random.Generator
    ) -> Evidence:
        log_likelihoods, start_cost = posterior.particles.log_likelihood, meter.cost
        median = np.quantile(log_likelihoods, 0.5, weights=posterior.weights, method="inverted_cdf")
        log_evidences: list[float] = []
        while (
            not log_evidences or (meter.cost - start_cost) * (1 + 0.5 / len(log_evidences)) < effort
        ):
            log_evidences.append(self._run_sampler(slp, float(median), meter, rng))
        if min(log_evidences) < _OUTSIDE_LOG_LIKELIHOOD / 2:
            return Evidence(-math.inf, math.inf, False)
        information = max(posterior.weights @ log_likelihoods - np.mean(log_evidences), 0.0)
        error = math.sqrt((information + 0.1) / (self.live * math.log(2)))
        diagnostics = {"information": information, "runs": len(log_evidences)}
        return pool_evidence(
            [Evidence(run, error, error < 1, diagnostics) for run in log_evidences],
            [1.0] * len(log_evidences),
        )

    def _run_sampler(
        self, slp: SLP, median: float, meter: Meter, rng: np.random.Generator
    ) -> float:
        """Return log Z from one run, which continues until all live points exceed `median`."""
        space, dimension = slp.space, slp.space.dimension
        points = np.zeros((self.live, pad_column_count(dimension + 1)))
        points[:, :dimension] = space.unconstrain(draw_prior(slp.latents, self.live, rng))
        points[:, :dimension] += space.is_discrete * (rng.random((self.live, dimension)) - 0.5)
        points[:, dimension] = rng.standard_normal(self.live)
        evaluate_on_host = _DensityEvaluator(slp, meter)
        particles = StateWithLogLikelihood(
            points, *evaluate_on_host(points).T, np.full(self.live, np.nan)
        )
        integrator_state = integrator.NSIntegrator(0.0, -np.inf, 0.0)
        step_count = max(4, self.steps_per_dimension * (dimension + 1))
        for _ in range(_MAX_ITERATIONS):
            key_data = rng.integers(2**32, size=2, dtype=np.uint32)
            cholesky_factor = _compute_cholesky_factor(particles.position, dimension + 1)
            arguments = key_data, particles, integrator_state, cholesky_factor, step_count
            particles, integrator_state = run_with_callback(
                "nested", _run_iteration, evaluate_on_host, *arguments
            )
            lowest, highest = particles.loglikelihood.min(), particles.loglikelihood.max()
            # If the live likelihoods are similar, their mean is as accurate as more iterations.
            if lowest > median - 1e-6 * (1 + abs(median)) and highest - lowest < 4:
                break
            if integrator_state.logZ_live < integrator_state.logZ - 3 and lowest > median:
                break
            if highest < _OUTSIDE_LOG_LIKELIHOOD / 2 and np.ptp(particles.loglikelihood) == 0:
                break
        return float(np.logaddexp(integrator_state.logZ, integrator_state.logZ_live))


class _DensityEvaluator:
    """Maps points to their log prior and log likelihood. Discrete coordinates are rounded.

    An extra standard normal coordinate breaks ties, since prior volumes need a strict order.
    """

    def __init__(self, slp: SLP, meter: Meter) -> None:
        self._space, self._target = slp.space, Target.of(slp, meter)
        self._approach = slp.densities.approach

    def __call__(self, points: np.ndarray) -> np.ndarray:
        dimension = self._space.dimension
        position, tie_breaker = points[:, :dimension], points[:, dimension]
        position = np.where(self._space.is_discrete, np.round(position), position)
        _, log_prior, log_likelihood = self._target.evaluate(position)
        if (is_outside := log_likelihood == -np.inf).any():
            margin = self._target.run(self._approach, position)[1] if self._approach else 0.0
            log_likelihood = np.where(
                is_outside, _OUTSIDE_LOG_LIKELIHOOD * (1 - np.fmax(margin, -1e100)), log_likelihood
            )
        log_likelihood = log_likelihood + 1e-9 * (1 + np.abs(log_likelihood)) * tie_breaker
        return np.column_stack([log_prior - tie_breaker**2 / 2, log_likelihood])


def _compute_cholesky_factor(points: np.ndarray, dimension: int) -> np.ndarray:
    """Return a Cholesky factor of the covariance of `points`, with zeros for the padding."""
    unpadded, columns = points[:, :dimension], points.shape[1]
    covariance = np.cov(unpadded.T)
    factor = np.zeros((columns, columns))
    factor[:dimension, :dimension] = np.linalg.cholesky(
        covariance + np.diag(1e-9 * np.diag(covariance) + 1e-300)
    )
    # BlackJAX divides a direction by its length over all columns.
    return factor * math.sqrt(columns)


def _run_iteration(
    call_host: Any,
    key_data: Array,
    particles: Any,
    integrator_state: Any,
    cholesky_factor: Array,
    step_count: Array,
) -> Any:
    def evaluate_point(position: Array, loglikelihood_birth: Array) -> StateWithLogLikelihood:
        return StateWithLogLikelihood(position, *call_host(position, 2), loglikelihood_birth)

    def build_update(step: Any, _: int, count: int) -> Any:
        """Return BlackJAX's update with a dynamic number of steps."""

        def take_steps(key: Array, state: Any, **parameters: Any) -> Any:
            def take_step(index: Array, state: Any) -> Any:
                return step(jax.random.fold_in(key, index), state, **parameters)[0]

            return jax.lax.fori_loop(0, step_count, take_step, state), None

        return nss.update_with_mcmc_take_last(take_steps, 1, count)

    parameters = {"covariance_factor": cholesky_factor}
    kernel = nss.build_kernel(
        evaluate_point,
        num_inner_steps=1,
        num_delete=len(particles.position) // 2,
        inner_kernel_params=lambda *_: parameters,
        update_strategy=build_update,
    )
    key = create_key(key_data)
    state, _ = kernel(key, adaptive.AdaptiveNSState(particles, integrator_state, parameters))
    return state.particles, state.integrator
