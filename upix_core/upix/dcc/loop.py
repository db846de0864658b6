"""The loop that every run goes through, whether by `infer` or by a subclass."""

from __future__ import annotations

import copy
import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any

import jax

from upix.caching import retain_run_caches
from upix.checkpoint.identity import describe_run
from upix.checkpoint.store import Checkpoint, open_checkpoint
from upix.dcc.accuracy import allocate, allocate_for_combiner
from upix.dcc.assembly import summarize_round
from upix.dcc.conclusion import Conclusion
from upix.dcc.delegation import Delegation, SamplerChosen, find_missed_slps, run_sampler
from upix.dcc.halving import resolve_scheduler
from upix.dcc.progress import show_progress
from upix.dcc.run_state import RunState
from upix.dcc.runner import TaskRunner
from upix.dcc.running import Interrupted, is_multi_host
from upix.dcc.settings import Settings
from upix.errors import ConvergenceWarning
from upix.parallel.calls import dispatch_calls
from upix.plugins.loop_protocols import Effort, Refuter, Session
from upix.plugins.protocols import Kernel, Method, Request, Unsuitable
from upix.plugins.registry import KINDS, get_plugin_registry
from upix.plugins.standings import Entry, Standings
from upix.plugins.task import Task, apply_numerical_settings
from upix.plugins.trace_protocols import Delegator
from upix.results.result import Result
from upix.seeds import convert_seed, draw_jax_key
from upix.slp.initial_values import find_initial_slp
from upix.slp.slp import SLP, Registry
from upix.slp.tree import Path
from upix.staging.model import Model
from upix.timing import OutOfTime

# An SLP whose Z is under this share of the tolerance is not worth a whole pilot.
_NEGLIGIBLE_FRACTION = 1 / 100
_SLP_STEPS = (
    "initialise_active_slps",
    "update_active_slps",
    "allocate",
    "method_for",
    "kernel_for",
)


class DCC[T]:
    """Divide-Conquer-Combine (Zhou et al. 2020). Takes the keywords of `upix.infer`.

    Each round visits the active SLPs, and the run ends when none is left. Every step hands its
    work to a plugin, and a subclass may override any.
    """

    #: The most rounds of visits.
    max_iterations: float = math.inf
    _efforts: dict[Path, Effort]

    def __init__(self, model: Model, **options: Any) -> None:
        self.model, self.settings = model, Settings.from_options(options)
        self.registry = Registry(model, self.settings.max_decisions, self.settings.dtype)
        self.scheduler = resolve_scheduler(self.settings.scheduler)
        #: The strategies by kind; a method or kernel may be a function from an SLP to one.
        self.strategies = {
            kind: choice
            if _is_chooser(kind, choice)
            else get_plugin_registry().resolve(kind, choice)
            for kind in KINDS
            if (choice := getattr(self.settings, kind)) is not None
        }

    @property
    def needs_slp_estimates(self) -> bool:
        """Whether a `TraceSampler` would bypass a strategy or an overridden step of this run."""
        strategies = self.strategies["proposer"], self.strategies["combiner"]
        return (
            any(getattr(strategy, "needs_slp_estimates", True) for strategy in strategies)
            or any(getattr(type(self), step) is not getattr(DCC, step) for step in _SLP_STEPS)
            or any(_is_chooser(kind, choice) for kind, choice in self.strategies.items())
            or self.scheduler is not None
        )

    def initialise_active_slps(
        self, active_slps: list[SLP], inactive_slps: list[SLP], rng_key: jax.Array
    ) -> None:
        """Put the first SLPs into `active_slps`."""
        active_slps.extend(self._propose(self.standings()))

    def update_active_slps(
        self, active_slps: list[SLP], inactive_slps: list[SLP], rng_key: jax.Array
    ) -> None:
        """Choose the next round's SLPs: new ones if there are any, else those needing work."""
        standings = self.standings()
        active_slps[:] = self._propose(standings)
        if not active_slps and standings.has_evidence:
            self._efforts = self.allocate(self.standings(with_remainder=True))
            active_slps.extend(self._run.entries[path].slp for path in self._efforts)
        active = {slp.path for slp in active_slps}
        inactive_slps[:] = [entry.slp for entry in standings if entry.slp.path not in active]

    def allocate(self, standings: Standings) -> dict[Path, Effort]:
        """The work that each opened SLP gets next."""
        if self.scheduler and (visits := self.scheduler.allocate(standings)):
            return visits
        combiner, tolerance = self.strategies["combiner"], self.settings.tolerance
        return allocate(standings, tolerance) or allocate_for_combiner(
            combiner, standings, tolerance
        )

    def method_for(self, slp: SLP) -> Method:
        return self._choose_strategy("method", slp)

    def kernel_for(self, slp: SLP) -> Kernel | None:
        return self._choose_strategy("kernel", slp)

    def standings(self, with_remainder: bool = False) -> Standings:
        """What is known so far; accounting for the unopened SLPs takes a walk over the tree."""
        entries = list(self._run.entries.values())
        opened = Standings(entries)
        return Standings(entries, self._search.remainder(opened)) if with_remainder else opened

    def run(self, seed: int | jax.Array = 0) -> Result:
        """Run to the tolerance or a limit."""
        self._run = run = RunState(self.registry, self.settings, convert_seed(seed))
        self._efforts, values = {}, self.settings.initial_values
        self._initial_points = tuple((x, 1 / len(values)) for x in values)
        self._base_request, method = self._make_base_request(), self.strategies["method"]
        is_delegator = isinstance(method, Delegator)
        self._delegation = Delegation(method, self._base_request, run) if is_delegator else None
        try:
            with retain_run_caches(), apply_numerical_settings(), run.call_counter.activate():
                with (
                    show_progress(self.settings.progress, run.call_counter) as bar,
                    closing(self.strategies["executor"].open()) as session,
                    dispatch_calls(session),
                    self._open_checkpoint(session) as checkpoint,
                ):
                    run.runner = TaskRunner(session, checkpoint, bar, self.settings.max_seconds)
                    try:
                        self._infer(checkpoint)
                    except OutOfTime:
                        run.limit = f"max_seconds={self.settings.max_seconds:g}"
                        run.is_overdue = True
                result = self._make_conclusion().build_result()
        except KeyboardInterrupt as interrupt:
            conclusion = copy.copy(self)._make_conclusion()
            raise Interrupted(conclusion.build_interrupted_result) from interrupt
        if unmet_goals := result.shortfalls:
            cause = f"reached {run.limit}" if run.limit else "ended"
            message = f"The run {cause} before it met its tolerance: {'; '.join(unmet_goals)}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return result

    def _infer(self, checkpoint: Checkpoint | None) -> None:
        """Raises `OutOfTime` at the deadline."""
        rng, values = self._run.create_rng("initial_values"), self.settings.initial_values
        initial_slps = [find_initial_slp(self.registry, x, rng) for x in values]
        try:
            return self._iterate(checkpoint, initial_slps)
        except SamplerChosen as signal:
            choice = signal
        starting_points = getattr(self.strategies["proposer"], "starting_points", ())
        starting_points = [*starting_points, *self._initial_points]
        run = self._run
        run.is_searching = False
        try:
            run_sampler(choice, run, self._base_request, starting_points, self.max_iterations)
        except Unsuitable:
            missed = []
        else:
            missed = (
                find_missed_slps(run, self._search) if isinstance(self._search, Refuter) else []
            )
            if not missed:
                return
        # The sampler gave up, or cannot reach an SLP, so each SLP is inferred after all.
        self._delegation, run.sampler_run, run.entries = None, None, {}
        self._iterate(checkpoint, [*missed[:1], *initial_slps])

    def _iterate(self, checkpoint: Checkpoint | None, first_slps: Sequence[SLP] = ()) -> None:
        settings, rng = self.settings, self._run.create_rng("steps")
        active: list[SLP] = []
        inactive: list[SLP] = []

        def update() -> None:
            self.update_active_slps(active, inactive, draw_jax_key(rng))

        self._search = self.strategies["proposer"].start(
            self.registry, settings.tolerance, self._run.create_rng("search")
        )
        if self._delegation:
            self._delegation.ask_before_search()
        with nullcontext() if checkpoint and checkpoint.has_visits else self._run.limit_search():
            self.initialise_active_slps(active, inactive, draw_jax_key(rng))
        round_count, waiting = (
            self._resume(checkpoint, active, update) if checkpoint else (0, active)
        )
        self._run_round([slp for slp in first_slps if slp.path not in self._run.entries])
        waiting = [slp for slp in waiting if slp not in first_slps]
        while True:
            self._run_round(waiting)
            self._run.check_deadline()
            if (round_count := round_count + 1) >= self.max_iterations:
                self._run.limit = f"max_iterations={self.max_iterations}"
                return
            with self._run.limit_search():
                update()
            if not (waiting := active):
                return
            if checkpoint:
                checkpoint.save_round(self.standings())

    def _resume(
        self, checkpoint: Checkpoint, active: list[SLP], update: Callable[[], None]
    ) -> tuple[int, list[SLP]]:
        """Restore the entries and finish the stored tasks. Return the round count and new SLPs.

        The stored rounds are shown to the search, and to a subclass, to restore their own states.
        Nothing depends on their choosing as they did before.
        """
        requested, round_count = dict.fromkeys(active), 0
        try:
            for changed in checkpoint.replay_rounds(active):
                self._run.entries |= {stored.slp.path: Entry(*stored[:5]) for stored in changed}
                update()
                requested, round_count = requested | dict.fromkeys(active), round_count + 1
        finally:
            slps, self._efforts = checkpoint.slps, {}
            self._run.entries = {path: Entry(*x[:5]) for path, x in slps.items() if not x.is_stale}
        if slps:
            self._run.extend_deadline()
        standings, tasks = self.standings(), []
        for path, (request, snapshots) in checkpoint.tasks.items():
            task = self._make_task(self.registry.follow(path), standings)
            current = ("kernel", "estimator", "needs_slp_estimates")
            request = replace(request, **{name: getattr(task.request, name) for name in current})
            tasks.append(replace(task, request=request, snapshots=snapshots))
        if tasks:
            self._visit(tasks, standings)
        requested |= dict.fromkeys(stored.slp for stored in slps.values())
        return round_count, [slp for slp in requested if slp.path not in self._run.entries]

    def _run_round(self, active: Sequence[SLP]) -> None:
        # An SLP found by a subclass may belong to another registry.
        slps = [self.registry.follow(path) for path in dict.fromkeys(slp.path for slp in active)]
        if slps:
            self._run.waiting, standings = slps, self.standings()
            tasks = [self._make_task(slp, standings) for slp in slps]
            if self._delegation:
                self._delegation.ask(standings, tasks)
            self._visit(tasks, standings)
        self._efforts, self._run.waiting = {}, []

    def _visit(self, tasks: Sequence[Task], standings: Standings) -> None:
        run, tolerance = self._run, self.settings.tolerance
        status, deadline = "first visits", run.get_deadline()
        tasks = [replace(x, request=replace(x.request, deadline=deadline)) for x in tasks]
        if standings.has_evidence:
            run.history.append(last := summarize_round(standings, tolerance, run.stopwatch))
            status = f"{last.slps} SLPs, error {last.error:.2g} (tolerance {tolerance:g})"
        if self._delegation:
            self._delegation.run_tasks(tasks, status, standings)
        else:
            run.runner.run(tasks, status, run.record_visit)
        if run.runner.unfinished:
            raise OutOfTime

    def _open_checkpoint(self, session: Session) -> AbstractContextManager[Checkpoint | None]:
        def get_strategies(slp: SLP) -> tuple[Any, ...]:
            return self.method_for(slp), self.kernel_for(slp), self.strategies.get("estimator")

        if self.settings.checkpoint is None:
            return nullcontext()
        identity = describe_run(self.model, self.settings, self.strategies, self._run.entropy)
        path = os.path.expanduser(self.settings.checkpoint)
        if is_multi_host(session):
            path = session.replicate_file(path)  # type: ignore[attr-defined]
        tolerance = float(self.settings.tolerance)
        return open_checkpoint(path, self.registry, identity, tolerance, get_strategies)

    def _make_conclusion(self) -> Conclusion:
        return Conclusion(self._run, self.strategies["combiner"], self.standings, self.method_for)

    def _make_base_request(self) -> Request:
        """The request to a `Delegator` and its sampler."""
        kernel = self.strategies.get("kernel")
        is_per_slp = _is_chooser("kernel", kernel) or type(self).kernel_for is not DCC.kernel_for
        return Request(
            entropy=self._run.get_entropy("sampler"),
            tolerance=self.settings.tolerance,
            kernel=None if is_per_slp else kernel,
            choose_kernel=self.kernel_for if is_per_slp else None,
            estimator=self.strategies.get("estimator"),
            needs_slp_estimates=self.needs_slp_estimates,
        )

    def _make_task(self, slp: SLP, standings: Standings) -> Task:
        entry, tolerance = self._run.entries.get(slp.path), self.settings.tolerance
        doubled = Effort(*[entry.estimate.effort] * 2) if entry else Effort()
        effort = self._efforts.get(slp.path, doubled)
        threshold = standings.log_evidence + math.log(tolerance * _NEGLIGIBLE_FRACTION)
        request = Request(
            entropy=(*self._run.entropy, slp.digest, entry.visits if entry else 0),
            tolerance=tolerance,
            effort=effort.now,
            expected_remaining_cost=effort.expected_remaining_cost,
            log_evidence_threshold=-math.inf if entry or slp.failure else threshold,
            needs_evidence=bool(slp.path or slp.failure) or "estimator" in self.strategies,
            kernel=self.kernel_for(slp),
            estimator=self.strategies.get("estimator"),
            context=self._initial_points or None,
            needs_slp_estimates=self._base_request.needs_slp_estimates or not self._delegation,
        )
        method = entry.method if entry else self.method_for(slp)
        return Task(method, slp, entry.state if entry else None, request)

    def _propose(self, standings: Standings) -> list[SLP]:
        capacity = self.settings.max_slps - len(standings)
        if capacity <= 0 and self._run.limit:
            return []
        self._run.is_searching = True
        proposed = {
            slp.path: slp for slp in self._search.propose(standings) if slp.ending != "truncated"
        }
        new_slps = [slp for path, slp in proposed.items() if path not in standings]
        self._run.is_searching = bool(new_slps)
        if len(new_slps) > capacity:
            self._run.limit = f"max_slps={self.settings.max_slps}"
        return new_slps[: max(capacity, 0)]

    def _choose_strategy(self, kind: str, slp: SLP) -> Any:
        choice = self.strategies.get(kind)
        if _is_chooser(kind, choice):
            choice = choice(slp)  # type: ignore[misc]
            return (
                None
                if choice is None and kind == "kernel"
                else get_plugin_registry().resolve(kind, choice)
            )
        return choice


def _is_chooser(kind: str, choice: Any) -> bool:
    function = callable(choice) and not isinstance(choice, type | KINDS[kind])
    return kind in ("method", "kernel") and function
