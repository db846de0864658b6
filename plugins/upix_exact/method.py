"""Method "exact": the evidence and posterior of an SLP whose latents are all discrete."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix import DCC, Model
from upix.api import (
    MAX_STORED,
    SLP,
    Draws,
    Estimate,
    FactorGraph,
    Request,
    Site,
    create_generator,
    run_cache,
    validate_slp,
)
from upix_exact.errors import make_site_error
from upix_exact.solvers import NEGLIGIBLE_WORK, Elimination, Enumeration, Solver
from upix_exact.supports import infer_domains

# The initial log tail mass of a truncated count, and the log relative error allowed in Z.
_INITIAL_LOG_TAIL, _LOG_TRUNCATION_ERROR = -50.0, math.log(1e-13)
_MIN_LOG_TAIL = -1e5
_MIN_DRAWS, _MAX_DRAWS = 256, 2**14


@dataclass(frozen=True)
class ExactState:
    log_evidence: float
    #: The posterior, or None to sample it lazily: `draw_count` draws, seeded by `entropy`.
    draws: Draws | None
    log_tail: float = _INITIAL_LOG_TAIL
    draw_count: int = 0
    entropy: tuple[int, ...] = ()


@dataclass(frozen=True)
class Exact:
    """Variable elimination on the factor graph, in log space.

    An SLP with at most `max_listed` joint states is enumerated instead. A contraction with a bucket
    of over `memory` entries is sliced (cutset conditioning), and one of over `max_work` operations
    raises `NotEnumerable`, a `ModelError`.
    """

    max_work: float = 2.0**33
    memory: int = 2**23
    max_listed: int = 2**10

    def __post_init__(self) -> None:
        for name in ("max_work", "memory", "max_listed"):
            if not getattr(self, name) >= 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)!r}")

    def advance(
        self, slp: SLP, state: ExactState | None, request: Request
    ) -> tuple[ExactState, Estimate]:
        state = state or self._solve(slp, request)
        diagnostics = {"method": "exact"}
        return state, Estimate(state.log_evidence, 0.0, math.inf, 1.0, diagnostics=diagnostics)

    def draws(self, slp: SLP, state: ExactState) -> Draws:
        if state.draws:
            return state.draws
        solver, _ = _build_solver(self, slp, state.log_tail)
        assert isinstance(solver, Elimination)
        return solver.draws(state.draw_count, create_generator(*state.entropy, 1))

    def _solve(self, slp: SLP, request: Request) -> ExactState:
        if slp.ending == "impossible" or any(guard.condition.is_constant for guard in slp.guards):
            return ExactState(-math.inf, None)
        if not slp.latents:
            validate_slp(slp, {})
            return ExactState(slp.densities.log_likelihood_bound, Draws({}, np.ones(1)))
        meter, rng, log_tail = request.meter(), request.rng(), _INITIAL_LOG_TAIL
        while True:
            solver, truncated = _build_solver(self, slp, log_tail)
            log_evidence, draws = solver.solve(meter, rng)
            if not truncated:
                break
            # Truncated states hold at most their prior mass times the likelihood bound.
            log_bound = slp.densities.log_likelihood_bound + math.log(len(truncated))
            if log_tail + log_bound <= log_evidence + _LOG_TRUNCATION_ERROR:
                break
            log_tail = max(log_evidence + _LOG_TRUNCATION_ERROR - log_bound - 1, 8 * log_tail)
            if log_bound == math.inf or log_tail < _MIN_LOG_TAIL:
                raise make_site_error(truncated[0], "has no upper bound, nor a negligible tail")
        # An SLP with log Z below `request.log_evidence_threshold` has negligible posterior mass.
        requested = (
            0.25 / request.tolerance**2 if log_evidence > request.log_evidence_threshold else 0
        )
        capacity = MAX_STORED // sum(site.value.size for site in slp.latents)
        draw_count = int(max(1, min(max(requested, _MIN_DRAWS), _MAX_DRAWS, capacity)))
        if (
            isinstance(solver, Elimination)
            and solver.work > NEGLIGIBLE_WORK
            and log_evidence > -math.inf
        ):
            # No deadline holds for draws that are left to the end of the run.
            draws = solver.draws(draw_count, create_generator(*request.entropy, 1))
        return ExactState(log_evidence, draws, log_tail, draw_count, request.entropy)


@run_cache(32)
def _build_solver(method: Exact, slp: SLP, log_tail: float) -> tuple[Solver, list[Site]]:
    """Return the solver for `slp`, and the unbounded count sites that it truncates."""
    graph = FactorGraph(slp)
    domains, truncated = infer_domains(graph, log_tail)
    if np.log2(domains.size).sum() <= math.log2(method.max_listed):
        return Enumeration(slp, domains), truncated
    terms = [term.node for term in graph.terms]
    return Elimination(slp, domains, terms, method.max_work, method.memory), truncated


class ExactDCC[T](DCC[T]):
    """DCC with method "exact". Takes the keywords of `upix.infer`."""

    def __init__(self, model: Model, **options: Any) -> None:
        super().__init__(model, **{"method": Exact()} | options)
