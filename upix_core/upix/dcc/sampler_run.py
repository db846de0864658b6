"""Calling a `TraceSampler` until it meets the tolerance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from upix.checkpoint.sampler_store import SamplerProgress, SamplerStore
from upix.dcc.accuracy import get_probability_error, list_sampler_shortfalls
from upix.dcc.runner import TaskRunner
from upix.plugins.protocols import Estimate, Request
from upix.plugins.task import SamplerMethod, Task
from upix.plugins.trace_protocols import TraceSampler
from upix.results.record import Round
from upix.slp.slp import SLP
from upix.slp.trace_group import Traces
from upix.timing import OutOfTime, Stopwatch


@dataclass
class SamplerRun:
    """One run of `sampler`. Call i gets `request` with i appended to its entropy."""

    sampler: TraceSampler
    slp: SLP
    request: Request
    store: SamplerStore | None
    progress: SamplerProgress
    #: The estimate and traces from a checkpoint, which serve until the sampler has better ones.
    stored: tuple[Estimate, Traces] | None
    _traces: tuple[int, Traces] | None = None

    def run(
        self,
        runner: TaskRunner,
        deadline: float,
        max_rounds: float,
        history: list[Round],
        stopwatch: Stopwatch,
    ) -> bool:
        """Return False if `max_rounds` calls after warm-up are not enough.

        Raises `OutOfTime` at `deadline`.
        """
        has_failed = False
        try:
            for call_deadline in self._iterate_deadlines(runner, deadline):
                if max_rounds <= 0:
                    break
                state, estimate = runner.call(self._make_task(call_deadline), self._get_status())
                call_count, is_stalled = self.progress.call_count + 1, self.progress.is_stalled
                self.progress = SamplerProgress(state, estimate, call_count, is_stalled)
                if estimate.log_evidence == -math.inf:
                    return True
                max_rounds -= estimate.log_upper_bound is None
                slp_count = history[-1].slps if history else 1
                history.append(summarize_call(estimate, slp_count, stopwatch))
                if has_failed := "failure" in estimate.diagnostics:
                    break
                self._save(is_final=False)
        except (OutOfTime, KeyboardInterrupt):
            self._save(is_final=True)
            raise
        self._save(is_final=True)
        return has_failed or self._is_converged()

    @property
    def has_answer(self) -> bool:
        return bool(self.progress.estimate or self.stored)

    def _iterate_deadlines(self, runner: TaskRunner, deadline: float) -> Iterator[float]:
        """Yield the deadline of each call that is needed."""
        if self._is_converged():
            return
        # Otherwise a `max_seconds` shorter than a call would never let a resumed run advance.
        first_deadline = math.inf if self.progress.is_stalled else deadline
        self.progress = replace(self.progress, is_stalled=True)
        yield first_deadline
        self.progress = replace(self.progress, is_stalled=runner.is_overdue(deadline))
        while not self._is_converged():
            yield deadline

    def _save(self, is_final: bool) -> None:
        if self.store:
            self.store.save(self.progress, self.get_answer, is_final)

    def get_answer(self) -> tuple[Estimate, Traces] | None:
        """Return the best estimate so far, with its traces."""
        progress = self.progress
        if self._prefers_stored() or not progress.estimate:
            return self.stored
        if not self._traces or self._traces[0] != progress.call_count:
            self._traces = progress.call_count, self.sampler.get_traces(self.slp, progress.state)
        return progress.estimate, self._traces[1]

    def _prefers_stored(self) -> bool:
        def rank(estimate: Estimate) -> Any:
            is_converged = not list_sampler_shortfalls(estimate, self.request.tolerance)
            is_trusted = estimate.log_upper_bound is None
            return is_converged, is_trusted, estimate.effective_size if is_trusted else 0.0

        new = self.progress.estimate
        return self.stored is not None and (not new or rank(self.stored[0]) > rank(new))

    def _is_converged(self) -> bool:
        estimates = self.progress.estimate, self.stored and self.stored[0]
        return any(x and not list_sampler_shortfalls(x, self.request.tolerance) for x in estimates)

    def _make_task(self, deadline: float) -> Task:
        progress = self.progress
        request = replace(
            self.request,
            entropy=(*self.request.entropy, progress.call_count),
            deadline=deadline,
            context=None if progress.estimate else progress.starting_points,
        )
        return Task(SamplerMethod(self.sampler), self.slp, progress.state, request)

    def _get_status(self) -> str:
        estimate = self.progress.estimate
        if not estimate or estimate.log_upper_bound is not None:
            return "chains, warm-up"
        error, tolerance = get_probability_error(estimate), self.request.tolerance
        return f"chains, error {error:.2g} (tolerance {tolerance:g})"


def summarize_call(estimate: Estimate, slp_count: int, stopwatch: Stopwatch) -> Round:
    """`slp_count` applies unless the diagnostics have one."""
    seconds, count = (
        sum(stopwatch.read().values()),
        estimate.diagnostics.get("slp_count", slp_count),
    )
    is_known = estimate.log_evidence is not None and estimate.log_upper_bound is None
    evidence: Any = (
        (estimate.log_evidence, estimate.log_evidence_se) if is_known else (-math.inf, math.inf)
    )
    return Round(seconds, int(count), get_probability_error(estimate), *evidence)
