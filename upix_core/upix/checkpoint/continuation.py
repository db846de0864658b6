"""Continuing from an SLP's estimate and draws, when the method's own state is unavailable."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix.plugins.protocols import Estimate, Method, Request
from upix.sampling.draws import Draws
from upix.slp.slp import SLP

# Estimates of log Z that differ by more standard errors than this are not pooled.
_MAX_Z_SCORE = 4.0


@dataclass(frozen=True)
class ContinuationState:
    """An SLP's estimate and draws as stored in a checkpoint, with any work done since."""

    stored_estimate: Estimate
    stored_draws: Draws
    #: From an independent run of the method, once that has had a visit.
    state: Any = None
    estimate: Estimate | None = None

    @property
    def pooled_estimates(self) -> tuple[Estimate | None, Estimate | None]:
        """The stored and the new estimate, each None if it is not used."""
        stored, new = self.stored_estimate, self.estimate
        if new and stored.log_upper_bound is not None:
            return None, new
        if not new or (new.log_upper_bound is not None or new.log_evidence == -math.inf):
            return stored, None
        if new.effective_size == math.inf:
            return None, new
        difference = abs((new.log_evidence or 0.0) - (stored.log_evidence or 0.0))
        error = math.hypot(new.log_evidence_se, stored.log_evidence_se)
        return stored if difference <= _MAX_Z_SCORE * error else None, new


@dataclass(frozen=True)
class Continuation:
    """Runs `method` from the start, and pools its results with the stored ones.

    log Z is weighted by inverse variance, and draws by effective sample size. The stored results
    stand alone while the new ones are provisional. They are discarded if they are provisional
    themselves, or if the two disagree.
    """

    method: Method

    def advance(
        self, slp: SLP, state: ContinuationState, request: Request
    ) -> tuple[ContinuationState, Estimate]:
        if not state.estimate:
            request = replace(request, effort=0.0, expected_remaining_cost=0.0)
        inner, estimate = self.method.advance(slp, state.state, request)
        state = replace(state, state=inner, estimate=estimate)
        stored, new = state.pooled_estimates
        if not stored:
            return state, estimate
        pooled = _pool_estimates(stored, new) if new else stored
        return state, replace(pooled, effort=stored.effort + estimate.effort)

    def draws(self, slp: SLP, state: ContinuationState) -> Draws:
        stored, new = state.pooled_estimates
        if not new:
            return state.stored_draws
        second = self.method.draws(slp, state.state)
        if not stored:
            return second
        first = state.stored_draws
        fraction = 1 / (1 + new.effective_size / max(stored.effective_size, 1.0))
        return Draws(
            {name: np.concatenate([first.values[name], x]) for name, x in second.values.items()},
            np.concatenate([fraction * first.weights, (1 - fraction) * second.weights]),
        )


def _pool_estimates(stored: Estimate, new: Estimate) -> Estimate:
    pooled = replace(new, effective_size=stored.effective_size + new.effective_size)
    total_error = math.hypot(stored.log_evidence_se, new.log_evidence_se)
    if stored.log_evidence is None or new.log_evidence is None or not total_error:
        return pooled
    fraction = (new.log_evidence_se / total_error) ** 2
    return replace(
        pooled,
        log_evidence=fraction * stored.log_evidence + (1 - fraction) * new.log_evidence,
        log_evidence_se=stored.log_evidence_se * new.log_evidence_se / total_error,
    )
