"""The checks of estimators, proposers and combiners."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from upix.plugins.loop_protocols import Combiner, Proposer
from upix.plugins.protocols import Estimate, Estimator, Evidence, Posterior, Request
from upix.plugins.standings import Entry, Standings
from upix.sampling.draws import Draws
from upix.sampling.meter import Meter
from upix.sampling.target import Target
from upix.seeds import create_generator
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP, Registry
from upix.slp.tree import Path
from upix.testing import problems
from upix.testing.problems import SIGMAS, Problem, draw_exact_positions, load_strategy, require
from upix.weights import normalised

_GROUP_COUNT, _GROUP_SIZE = 16, 128
# The RMS of 32 standard normal z-scores exceeds 1.5 once in 15,000; 1.8 adds a margin.
_REPEAT_COUNT, _MAX_RMS_Z_SCORE = 8, 1.8
_MAX_ROUND_COUNT, _TOLERANCE = 500, 0.01


def check_estimator(estimator: str | Estimator, *, effort: float = 2e7, seed: int = 0) -> None:
    """Check that an estimator recovers known evidences, with calibrated standard errors.

    It is given exact posterior draws and `effort` for each estimate. The SLPs have pinned sites,
    a guard, and correlated, positive and discrete latents.
    """
    with load_strategy("estimator", estimator) as strategy:
        problem, z_scores = problems.create_assorted_problem(), []
        registry = Registry(problem.model)
        for slp in map(registry.follow, [(0,), (1,), (2, 0), (2, 1)]):
            evidences = _repeat_estimates(strategy, slp, effort, seed)
            values = np.array([evidence.log_evidence for evidence in evidences])
            errors = np.array([evidence.log_evidence_se for evidence in evidences])
            require(
                np.isfinite(values).all() and np.isfinite(errors).all() and (errors >= 0).all(),
                f"On {slp}, log Z and its error are not all finite: {values} ± {errors}.",
            )
            require(
                sum(evidence.reliable for evidence in evidences) >= _REPEAT_COUNT / 2,
                f"On {slp}, most estimates are marked unreliable. Try a larger effort.",
            )
            expected = problem.get_log_evidence(slp)
            errors = np.maximum(errors, 1e-9)
            # Z is the unbiased one, so log Z is low by half its variance.
            deviations = values + errors**2 / 2 - expected
            error = np.linalg.norm(errors) / _REPEAT_COUNT
            require(
                abs(deviations.mean())
                < SIGMAS * max(error, deviations.std(ddof=1) / math.sqrt(_REPEAT_COUNT)),
                f"On {slp}, log Z is biased: {values.mean():.5f} ± {error:.2g}, "
                f"not {expected:.5f}.",
            )
            z_scores.append(deviations / errors)
        rms_z_score = math.sqrt(np.mean(np.square(z_scores)))
        require(
            rms_z_score < _MAX_RMS_Z_SCORE, f"The errors are {rms_z_score:.2g} times too small."
        )


def _repeat_estimates(estimator: Estimator, slp: SLP, effort: float, seed: int) -> list[Evidence]:
    draw_count = _GROUP_COUNT * _GROUP_SIZE
    positions = draw_exact_positions(
        slp, 1.0, _REPEAT_COUNT * draw_count, create_generator(seed, slp.digest)
    )

    def estimate(repeat: int) -> Evidence:
        particles = Target.of(slp, Meter()).evaluate(positions[repeat::_REPEAT_COUNT].copy())
        posterior = Posterior(
            particles, np.full(draw_count, 1 / draw_count), np.arange(draw_count) // _GROUP_SIZE
        )
        meter, rng = Meter(), create_generator(seed, slp.digest, repeat + 1)
        evidence = estimator.estimate(slp, posterior, effort, meter, rng)
        require(
            np.array_equal(particles.position, positions[repeat::_REPEAT_COUNT]),
            "The estimator changed the posterior draws that it was given.",
        )
        return evidence

    evidences = [estimate(repeat) for repeat in range(_REPEAT_COUNT)]
    require(
        np.array_equal(estimate(0).log_evidence, evidences[0].log_evidence, equal_nan=True),
        "The estimator gave two answers for one seed. Take all randomness from `rng`.",
    )
    return evidences


def check_proposer(proposer: str | Proposer, *, seed: int = 0) -> None:
    """Check that a search terminates, is reproducible, and accounts for all of the evidence.

    Each SLP that it opens is given its exact Z. The models have a few SLPs, a count without
    bound, and a loop without bound.
    """
    with load_strategy("proposer", proposer) as strategy:
        for create_problem in (
            problems.create_assorted_problem,
            problems.create_count_problem,
            problems.create_loop_problem,
        ):
            problem = create_problem()
            standings, prefix = _run_search(strategy, problem, seed), f"On {problem.name}"
            remainder = standings.remainder
            require(standings.has_evidence, f"{prefix}, no SLP with any evidence was proposed.")
            require(remainder.settled, f"{prefix}, the search ended with its remainder unsettled.")
            require(0 <= remainder.prior_mass <= 1, f"{prefix}, prior_mass is not a probability.")
            relative_error = math.expm1(standings.log_evidence - problem.total_log_evidence)
            require(
                abs(relative_error)
                < _TOLERANCE + SIGMAS * min(standings.remainder_error, _TOLERANCE),
                f"{prefix}, the opened SLPs and the remainder account for "
                f"{1 + relative_error:.1%} of Z.",
            )
            repeated = _run_search(strategy, problem, seed)
            require(
                [entry.slp.path for entry in repeated] == [entry.slp.path for entry in standings],
                f"{prefix}, one seed gave two searches. Take all randomness from `rng`, and keep "
                "state in the search, not in the proposer.",
            )


def _run_search(proposer: Proposer, problem: Problem, seed: int) -> Standings:
    registry = Registry(problem.model)
    search = proposer.start(registry, _TOLERANCE, create_generator(seed))
    entries: dict[Path, Entry] = {}
    for _ in range(_MAX_ROUND_COUNT):
        opened = Standings(list(entries.values()))
        proposed = search.propose(opened)
        require(
            all(isinstance(slp, SLP) for slp in proposed), f"Not a sequence of SLPs: {proposed!r}."
        )
        new_paths = [
            slp.path for slp in proposed if slp.path not in opened and slp.ending != "truncated"
        ]
        if not new_paths:
            return Standings(opened.entries, search.remainder(opened))
        entries |= {path: _create_exact_entry(problem, registry.follow(path)) for path in new_paths}
    raise problems.ConformanceError(
        f"On {problem.name}, the search had not ended after {_MAX_ROUND_COUNT} rounds."
    )


def check_combiner(combiner: str | Combiner) -> None:
    """Check that a combiner gives a distribution, whatever the SLPs' order and the scale of Z."""
    with load_strategy("combiner", combiner) as strategy:
        problem = problems.create_means_problem()
        registry = Registry(problem.model)
        entries = [_create_exact_entry(problem, registry.follow((choice,))) for choice in range(4)]
        weights, errors = _combine_and_validate(strategy, entries)
        require(weights[3] == 0, "An SLP whose Z is zero was given weight.")
        _combine_and_validate(strategy, entries[:1])

        rescaled = [
            replace(entry, estimate=replace(entry.estimate, log_evidence=entry.log_evidence - 5e3))
            for entry in entries
        ]
        changes = {
            "the SLPs come in another order": _combine_and_validate(strategy, entries[::-1])[0][
                ::-1
            ],
            "every Z is scaled alike": _combine_and_validate(strategy, rescaled)[0],
        }
        for change, other in changes.items():
            require(
                (np.abs(other - weights) <= 1e-6 + SIGMAS * errors).all(),
                f"The weights go from {weights} to {other} when {change}.",
            )


def _combine_and_validate(
    combiner: Combiner, entries: list[Entry]
) -> tuple[np.ndarray, np.ndarray]:
    weights, errors = map(np.asarray, combiner.combine(Standings(entries)))
    require(
        weights.shape == errors.shape == (len(entries),),
        f"For {len(entries)} SLPs, the weights and errors have shapes {weights.shape} and "
        f"{errors.shape}.",
    )
    require(
        (weights >= 0).all() and abs(weights.sum() - 1) < 1e-9,
        f"The weights {weights} are not a distribution.",
    )
    require(((errors >= 0) & (errors < math.inf)).all(), f"The errors are {errors}.")
    return weights, errors


def _create_exact_entry(problem: Problem, slp: SLP) -> Entry:
    estimate = Estimate(problem.get_log_evidence(slp), 0.0, _OracleMethod.DRAW_COUNT / 4, 1.0)
    return Entry(slp, _OracleMethod(), estimate, estimate, 1)


class _OracleMethod:
    """A method whose state is the true estimate, and whose draws are the prior's, weighted."""

    DRAW_COUNT = 8192

    def advance(self, slp: SLP, state: Estimate, request: Request) -> tuple[Any, Estimate]:
        return state, state

    def draws(self, slp: SLP, state: Estimate) -> Draws:
        require(state.log_evidence != -math.inf, f"Draws were asked of {slp}, whose Z is zero.")
        values = draw_prior(slp.latents, self.DRAW_COUNT, create_generator(slp.digest))
        weights = normalised(slp.densities.likelihood(*values.values())[0])
        # In a long loop no draw may be on the path. Such an SLP has a negligible Z.
        return Draws(
            values, weights if weights.any() else np.full(self.DRAW_COUNT, 1 / self.DRAW_COUNT)
        )
