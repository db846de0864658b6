"""The result of a run that has ended, was stopped, or has found no posterior."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from upix.caching import retain_run_caches
from upix.dcc.accuracy import (
    UNFINISHED_SEARCH,
    allocate_for_combiner,
    has_unknown_weights,
    list_sampler_shortfalls,
    list_shortfalls,
)
from upix.dcc.assembly import assemble
from upix.dcc.partial import explain_no_posterior, make_partial_entries
from upix.dcc.run_state import MIN_SECONDS, RunState
from upix.dcc.sampler_run import SamplerRun
from upix.dcc.trace_assembly import assemble_traces
from upix.plugins.loop_protocols import Combiner
from upix.plugins.protocols import Method
from upix.plugins.standings import Remainder, Standings
from upix.plugins.task import apply_numerical_settings
from upix.results.result import Result
from upix.slp.slp import SLP
from upix.timing import OutOfTime, limit_time_to


@dataclass(frozen=True)
class Conclusion:
    run: RunState
    combiner: Combiner
    #: `DCC.standings` and `DCC.method_for`.
    get_standings: Callable[[bool], Standings]
    get_method: Callable[[SLP], Method]

    def build_result(self, *faults: str) -> Result:
        """`faults` are shortfalls that have stopped the run."""
        sampler_run = self.run.sampler_run
        result = (
            self._build_from_traces(sampler_run, faults)
            if sampler_run
            else self._build_from_slps(faults)
        )
        if not (count := self.run.call_counter.count) or not result.slps:
            return result
        first, *others = result.slps
        first = replace(first, diagnostics={**first.diagnostics, "external_call_count": count})
        return replace(result, slps=(first, *others))

    def build_interrupted_result(self) -> Result | None:
        run = self.run
        has_traces = run.sampler_run and run.sampler_run.has_answer
        is_open = hasattr(run, "runner")
        if not is_open or not (has_traces or run.runner.partial_results or run.has_posterior):
            return None
        with retain_run_caches(), apply_numerical_settings(), run.call_counter.activate():
            return self.build_result("the run was interrupted")

    def _build_from_traces(self, sampler_run: SamplerRun, faults: tuple[str, ...]) -> Result:
        run, estimate = self.run, sampler_run.progress.estimate
        if estimate and estimate.log_evidence == -math.inf:
            raise explain_no_posterior([sampler_run.slp], run.create_rng("error"))
        if not (answer := sampler_run.get_answer()):
            result = self._build_from_slps(
                (*faults, "the chains have not finished their first steps")
            )
            return replace(result, log_evidence=None, log_evidence_se=None)
        estimate, traces = answer
        if run.is_searching and not list_sampler_shortfalls(estimate, run.settings.tolerance):
            faults = (*faults, UNFINISHED_SEARCH)
        provenance = run.settings, run.entropy, faults, run.stopwatch, run.history
        return assemble_traces(estimate, traces, run.registry, *provenance)

    def _build_from_slps(self, faults: tuple[str, ...]) -> Result:
        run, tolerance = self.run, self.run.settings.tolerance
        is_stopped = run.is_overdue or bool(faults)
        waiting = [*run.waiting, *(task.slp for task in run.runner.unfinished.values())]
        unvisited = {slp.path: slp for slp in waiting if slp.path not in run.entries}
        is_partial = is_stopped and not run.has_posterior
        if is_partial:
            candidates = [*unvisited.values(), *run.registry.slps()]
            run.entries = run.entries | make_partial_entries(
                [slp for slp in dict.fromkeys(candidates) if slp.path not in run.entries],
                run.runner.partial_results,
                self.get_method,
                run.create_rng("partial"),
            )
        is_search_cut = run.is_searching and bool(run.limit or faults)
        standings = self._measure_remainder(is_stopped, is_search_cut)
        if not standings.has_evidence and not is_stopped:
            raise explain_no_posterior([x.slp for x in standings], run.create_rng("error"))
        unmet_goals, remainder = list(faults), standings.remainder
        if is_partial:
            unmet_goals.append(
                "no visit finished, so any draws and log Z are not those of the posterior"
            )
        else:
            unmet_goals += list_shortfalls(standings, tolerance)
            if unvisited:
                unmet_goals.append(f"{len(unvisited)} SLP(s) were found but not inferred")
            elif is_search_cut and remainder.settled and remainder.prior_mass:
                unmet_goals.append("the search for SLPs was not finished")
            if visits := allocate_for_combiner(self.combiner, standings, tolerance):
                unmet_goals.append(f"the combiner needs more draws from {len(visits)} SLP(s)")
        is_incomplete = is_partial or has_unknown_weights(standings, tolerance)
        provenance = run.settings, run.entropy, unmet_goals, run.stopwatch, run.history
        result = assemble(standings, self.combiner, *provenance, is_incomplete)
        is_unknown = remainder.is_unknown or (is_partial and bool(remainder.prior_mass))
        return replace(result, unexplored=math.nan) if is_unknown else result

    def _measure_remainder(self, is_stopped: bool, is_search_cut: bool) -> Standings:
        """The final standings, with no estimate of the unopened SLPs unless it can be trusted."""
        deadline = time.time() + MIN_SECONDS / 2 if is_stopped else math.inf
        standings = Standings(
            self.get_standings(False).entries, Remainder(prior_mass=math.nan, settled=False)
        )
        if not self.run.sampler_run:
            with suppress(OutOfTime), limit_time_to(deadline):
                standings = self.get_standings(True)
        remainder = standings.remainder
        is_open = bool(remainder.prior_mass) and (is_search_cut or not remainder.settled)
        # An error above the opened evidence leaves even the order of magnitude unknown.
        if is_open and (remainder.is_extrapolated or standings.remainder_error > 1):
            unknown = Remainder(prior_mass=remainder.prior_mass, settled=False)
            copies = remainder.copies
            return Standings(
                standings.entries, replace(unknown, multiplicities=copies, copies=copies)
            )
        return standings
