"""The conformance check of methods."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from upix.errors import ModelError
from upix.plugins.protocols import Estimate, Method, Request
from upix.sampling.draws import Draws
from upix.seeds import create_generator
from upix.slp.slp import SLP, Registry
from upix.testing import problems
from upix.testing.problems import SIGMAS, draw_exact_positions, load_strategy, require

_MAX_VISIT_COUNT, _EXACT_DRAW_COUNT = 16, 2**14


def check_method(method: str | Method, *, tolerance: float = 0.02, seed: int = 0) -> None:
    """Check that a method recovers known evidences and posteriors within the errors it reports.

    Each SLP is visited with doubling effort until the estimate is not provisional and its
    effective size is at least 1 / (4 `tolerance`²). Every visit is repeated from a pickled copy
    of its state, and must give the same estimate. The SLPs have pinned sites, a guard, and
    correlated, positive and discrete latents. The method may refuse all but one of them with a
    `ModelError`.
    """
    with load_strategy("method", method) as strategy:
        problem, refusals = problems.create_assorted_problem(), []
        slps = list(map(Registry(problem.model).follow, [(0,), (1,), (2, 0), (2, 1)]))
        for slp in slps:
            try:
                state, estimate = _run_visits(strategy, slp, tolerance, seed)
            except ModelError as refusal:
                refusals.append(refusal)
                continue
            _check_evidence(slp, estimate, problem.get_log_evidence(slp))
            _check_draws(slp, strategy.draws(slp, state), estimate.effective_size, seed)
        require(len(refusals) < len(slps), f"The method refused every SLP: {refusals}")


def _run_visits(method: Method, slp: SLP, tolerance: float, seed: int) -> tuple[Any, Estimate]:
    state, request = None, Request((seed, slp.digest, 0), tolerance)
    for visit_index in range(_MAX_VISIT_COUNT):
        request = replace(request, entropy=(seed, slp.digest, visit_index))
        copy = cloudpickle.loads(cloudpickle.dumps(state))
        next_state, estimate = method.advance(slp, state, request)
        for start in (copy, state):
            repeated = method.advance(slp, start, request)[1]
            require(
                (repeated.log_evidence, repeated.effective_size)
                == (estimate.log_evidence, estimate.effective_size),
                f"On {slp}, one state and request gave two estimates. Take all randomness from "
                "`request.rng()`, and do not change the state in place.",
            )
        state = next_state
        if estimate.log_upper_bound is None and estimate.effective_size >= (2 * tolerance) ** -2:
            return state, estimate
        require(estimate.effort > 0, f"On {slp}, `effort` is {estimate.effort}, not positive.")
        request = replace(request, effort=estimate.effort, expected_remaining_cost=estimate.effort)
    raise problems.ConformanceError(
        f"On {slp}, {_MAX_VISIT_COUNT} visits with doubling effort did not reach tolerance "
        f"{tolerance}: {estimate}"
    )


def _check_evidence(slp: SLP, estimate: Estimate, expected: float) -> None:
    actual, error = estimate.log_evidence, estimate.log_evidence_se
    require(
        actual is not None and abs(actual - expected) < SIGMAS * error + 1e-6,
        f"On {slp}, log Z is {actual} ± {error:.2g}, not {expected:.5f}.",
    )


def _check_draws(slp: SLP, draws: Draws, effective_size: float, seed: int) -> None:
    """Compare the CDF of each coordinate with that of exact draws, at three quantiles."""
    weights = draws.weights
    require(
        (weights >= 0).all() and abs(weights.sum() - 1) < 1e-6,
        f"On {slp}, the weights of the draws are not a distribution.",
    )
    missing = [site.name for site in slp.latents if site.name not in draws.values]
    require(not missing, f"On {slp}, the draws lack the latents {missing}.")
    exact = draw_exact_positions(slp, 1.0, _EXACT_DRAW_COUNT, create_generator(seed, slp.digest))
    positions = slp.space.unconstrain({x.name: draws.values[x.name] for x in slp.latents})
    size = min(effective_size, 1 / (weights @ weights))
    for quantiles in np.quantile(exact, [0.1, 0.5, 0.9], axis=0):
        expected, actual = (exact <= quantiles).mean(axis=0), weights @ (positions <= quantiles)
        variances = expected * (1 - expected) * (1 / size + 1 / len(exact))
        require(
            (np.abs(actual - expected) <= SIGMAS * np.sqrt(variances) + 1e-9).all(),
            f"On {slp}, the CDF of the draws is {actual} where the posterior's is {expected}.",
        )
