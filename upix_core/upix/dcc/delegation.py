"""Asking a `Delegator` whether a `TraceSampler` should replace per-SLP inference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from upix.checkpoint.sampler_store import SamplerProgress, SamplerStore, find_sampler_slp
from upix.dcc.accuracy import list_sampler_shortfalls
from upix.dcc.run_state import RunState
from upix.dcc.sampler_run import SamplerRun
from upix.plugins.loop_protocols import Refuter
from upix.plugins.protocols import Request
from upix.plugins.standings import Standings
from upix.plugins.task import Task
from upix.plugins.trace_protocols import Delegator, Handover, StartingPoint, TraceSampler
from upix.slp.slp import SLP, Registry
from upix.slp.traces import run_with_values
from upix.weights import resample_systematic

_MAX_PRIOR_RUNS, _START_COUNT = 4, 256
# First visits pause when the number of SLPs reaches a power of two that is at least this.
_MIN_BATCH_BOUNDARY = 8
# An SLP that the chains have missed refutes their answer if its weight is this many tolerances.
_REFUTING_WEIGHT = 4


class SamplerChosen(Exception):
    """Unwinds per-SLP inference."""

    def __init__(self, sampler: TraceSampler, slp: SLP, standings: Standings) -> None:
        self.sampler, self.slp, self.standings = sampler, slp, standings


class Delegation:
    """Each method that asks raises `SamplerChosen` if `delegator` returns a sampler.

    When it asks depends only on counts, and so neither on the executor nor on a checkpoint.
    """

    def __init__(self, delegator: Delegator, request: Request, run: RunState) -> None:
        self._delegator, self._request, self._run = delegator, request, run
        #: The SLP of a prior run. Without one, a sampler gets the first waiting SLP.
        self._slp: SLP | None = None
        self._last_standings: Standings | None = None

    def ask(self, standings: Standings, tasks: Sequence[Task]) -> None:
        """Ask before `tasks` run, unless no visit has finished since the last such question."""
        last = self._last_standings
        if tasks and (last is None or _count_visits(last) != _count_visits(standings)):
            self._last_standings = standings
            request = replace(
                self._request,
                effort=sum(task.request.effort for task in tasks),
                expected_remaining_cost=sum(x.request.expected_remaining_cost for x in tasks),
            )
            self._choose(standings, [task.slp for task in tasks], request)

    def ask_before_search(self) -> None:
        run, checkpoint = self._run, self._run.runner.checkpoint
        if checkpoint and (slp := find_sampler_slp(checkpoint)):
            self._choose(Standings([]), [slp], replace(self._request, context="forced"))
        is_resumed = bool(checkpoint and checkpoint.has_visits)
        with nullcontext() if is_resumed else run.limit_search():
            self._slp = _find_returning_slp(run.registry, run.create_rng("prior_run"))
        if self._slp and not is_resumed:
            # A resumed run would begin this again, so a short `max_seconds` must not stop it.
            with nullcontext() if checkpoint else run.limit_search():
                self._choose(Standings([]), [self._slp], self._request)

    def run_tasks(self, tasks: Sequence[Task], status: str, standings: Standings) -> None:
        """`TaskRunner.run`, asking between batches of first visits and after a `Handover`."""
        try:
            self._run.runner.run(tasks, status, self._run.record_visit, self._select_batch)
        except Handover:
            # Which visits have finished since the last question depends on the clock.
            standings = standings if self._last_standings is None else self._last_standings
            request = replace(self._request, context="forced")
            self._choose(standings, [task.slp for task in tasks], request)
            raise

    def _select_batch(self, tasks: list[Task]) -> list[Task]:
        entries = self._run.entries
        if any(task.slp.path in entries for task in tasks):
            return tasks
        if (count := len(entries)) >= _MIN_BATCH_BOUNDARY and count.bit_count() == 1:
            self.ask(Standings(list(entries.values())), tasks)
        return tasks[: max(_MIN_BATCH_BOUNDARY, 1 << count.bit_length()) - count]

    def _choose(self, standings: Standings, waiting: Sequence[SLP], request: Request) -> None:
        if (sampler := self._delegator.choose_sampler(standings, waiting, request)) is not None:
            raise SamplerChosen(sampler, self._slp or waiting[0], standings)


def run_sampler(
    choice: SamplerChosen,
    run: RunState,
    request: Request,
    starting_points: Sequence[StartingPoint],
    max_iterations: float,
) -> None:
    """Run the chosen sampler from its checkpoint, `starting_points` or the inferred SLPs."""
    checkpoint = run.runner.checkpoint
    store = SamplerStore(checkpoint, choice.sampler, choice.slp, request) if checkpoint else None
    if store and store.has_progress:
        progress, stored = store.load()
    else:
        rng = run.create_rng("starting_points")
        points = starting_points or _resample_starting_points(choice.standings, rng)
        progress, stored = SamplerProgress(starting_points=points), None
    run.sampler_run = SamplerRun(choice.sampler, choice.slp, request, store, progress, stored)
    arguments = run.runner, run.get_deadline(), max_iterations, run.history, run.stopwatch
    if not run.sampler_run.run(*arguments):
        run.limit = f"max_iterations={max_iterations}"


def find_missed_slps(run: RunState, refuter: Refuter) -> list[SLP]:
    """Return the SLPs without draws whose weight refutes a sampler's converged answer."""
    assert run.sampler_run
    tolerance, last = run.settings.tolerance, run.sampler_run.progress.estimate
    if (last and last.log_evidence == -math.inf) or not (answer := run.sampler_run.get_answer()):
        return []
    estimate, traces = answer
    if estimate.log_evidence is None or list_sampler_shortfalls(estimate, tolerance):
        return []
    groups = [group for group in traces.groups if len(group.indexes)]
    log_threshold = estimate.log_evidence + math.log(_REFUTING_WEIGHT * tolerance)
    run.is_searching = True
    with run.limit_search():
        draws = max(groups, key=lambda group: len(group.indexes)).values
        trace = {name: values[0] for name, values in draws.items()}
        best = run_with_values(run.registry, trace, run.create_rng("prior_run"))[0]
        known = {group.path for group in groups}
        found = refuter.find_missed_slps(best, known, log_threshold, estimate.effort)
    run.is_searching = False
    # The path of a group that the sampler has not staged is only an identifier.
    labels = {group.label for group in groups}
    return sorted((slp for slp in found if slp.label not in labels), key=lambda slp: -found[slp])


def _find_returning_slp(registry: Registry, rng: np.random.Generator) -> SLP | None:
    """Return the SLP of the first of a few prior runs that neither fails nor is cut."""
    slps = (run_with_values(registry, {}, rng)[0] for _ in range(_MAX_PRIOR_RUNS))
    return next((slp for slp in slps if slp.ending == "returned"), None)


def _resample_starting_points(
    standings: Standings, rng: np.random.Generator
) -> list[StartingPoint]:
    """Return equally weighted traces from the posterior over the SLPs inferred so far."""
    if not standings.has_evidence:
        return []
    points = []
    chosen = resample_systematic(standings.weights, _START_COUNT, rng)
    for index, count in zip(*np.unique(chosen, return_counts=True), strict=True):
        entry = standings.entries[index]
        draws, names = entry.draws(), [site.name for site in entry.slp.latents]
        for row in resample_systematic(draws.weights, int(count), rng):
            trace = {name: np.asarray(draws.values[name])[row].copy() for name in names}
            points.append((entry.slp.pinned | trace, 1 / _START_COUNT))
    return points


def _count_visits(standings: Standings) -> int:
    return sum(entry.visits for entry in standings)
