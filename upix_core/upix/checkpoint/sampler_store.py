"""The records of a `TraceSampler` in a checkpoint.

- "sampler": the path of its SLP, its number of calls, and before the first its starting points.
- "sampler_state": its state and estimate, which are read only by the version that wrote them.
- "traces": its estimate and thinned traces, as plain dicts, lists and arrays.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix.checkpoint.neutral import export_estimate, export_traces, import_traces
from upix.checkpoint.store import Checkpoint, digest_strategies
from upix.plugins.protocols import Estimate, Request
from upix.plugins.trace_protocols import StartingPoint, TraceSampler
from upix.sampling.draws import Draws
from upix.slp.slp import SLP
from upix.slp.trace_group import Traces

# Until the end of a run, at most one over this of its time goes into writing each kind of record.
_WORK_PER_SAVE = 20
# Each starting point and fingerprint takes a run of the model.
_START_COUNT, _FINGERPRINT_COUNT = 64, 8


@dataclass(frozen=True)
class SamplerProgress:
    state: Any = None
    estimate: Estimate | None = None
    call_count: int = 0
    #: Whether the latest run has finished no call within its `max_seconds`.
    is_stalled: bool = False
    #: For the call that has no state.
    starting_points: Sequence[StartingPoint] = ()


def find_sampler_slp(checkpoint: Checkpoint) -> SLP | None:
    """Return the SLP that a stored sampler was given, or None if there is no such sampler."""
    record = checkpoint.read_record("sampler")
    return record and checkpoint.follow(record["path"])


class SamplerStore:
    def __init__(
        self, checkpoint: Checkpoint, sampler: TraceSampler, slp: SLP, request: Request
    ) -> None:
        self._checkpoint, self._slp = checkpoint, slp
        kernel = request.choose_kernel(slp) if request.choose_kernel else request.kernel
        self._version = digest_strategies(sampler, kernel, request.estimator)
        self._record = checkpoint.read_record("sampler")
        #: By kind of record: the call whose outcome it holds, and when it may be written again.
        self._saved_calls: dict[str, int] = {}
        self._due_times: dict[str, float] = {}
        self._fingerprint_count = 0

    @property
    def has_progress(self) -> bool:
        return self._record is not None

    def load(self) -> tuple[SamplerProgress, tuple[Estimate, Traces] | None]:
        """Return the progress, and the estimate and traces that were stored in neutral form."""
        record, checkpoint = self._record, self._checkpoint
        progress = SamplerProgress(
            None, None, record["call_count"], record["is_stalled"], record["starting_points"]
        )
        self._saved_calls = dict.fromkeys(("sampler_state", "traces"), progress.call_count)
        with contextlib.suppress(ValueError):
            state, estimate = checkpoint.read_record("sampler_state", self._version)
            progress = replace(progress, state=state, estimate=estimate)
        if not (stored := checkpoint.read_record("traces")):
            return progress, None
        self._fingerprint_count, traces = stored["fingerprint_count"], import_traces(stored)
        if not progress.estimate:
            progress = replace(progress, starting_points=self._select_starting_points(traces))
        return progress, (Estimate(**stored["estimate"]), traces)

    def save(
        self,
        progress: SamplerProgress,
        get_answer: Callable[[], tuple[Estimate, Traces] | None],
        is_final: bool,
    ) -> None:
        """Write the records that are out of date, if that is cheap by now or `is_final`."""

        def write_state() -> None:
            state = (progress.state, progress.estimate) if progress.estimate else None
            self._write_progress(progress, sampler_state=(state, self._version))

        def write_traces() -> None:
            if (answer := get_answer()) and answer[0].log_evidence != -math.inf:
                estimate, traces = answer
                record, size = export_traces(traces, estimate.effective_size)
                record["estimate"] = export_estimate(replace(estimate, effective_size=size))
                self._queue_fingerprints(traces, estimate.log_upper_bound is None)
                self._checkpoint.write_records(
                    traces=(record | {"fingerprint_count": self._fingerprint_count},)
                )

        for kind, write in (("sampler_state", write_state), ("traces", write_traces)):
            is_due = is_final or time.monotonic() >= self._due_times.get(kind, 0.0)
            if is_due and self._saved_calls.get(kind) != progress.call_count:
                start = time.monotonic()
                write()
                self._saved_calls[kind] = progress.call_count
                self._due_times[kind] = start + _WORK_PER_SAVE * (time.monotonic() - start)
        if is_final and self._record["is_stalled"] != progress.is_stalled:
            self._write_progress(progress)

    def _write_progress(self, progress: SamplerProgress, **others: tuple[Any, ...]) -> None:
        self._record = {
            "path": self._slp.path,
            "call_count": progress.call_count,
            "is_stalled": progress.is_stalled,
            "starting_points": list(progress.starting_points),
        }
        self._checkpoint.ensure_fingerprint(self._slp, None)
        self._checkpoint.write_records(sampler=(self._record,), **others)

    def _queue_fingerprints(self, traces: Traces, is_trusted: bool) -> None:
        """Recognise the model by the leading SLPs at the end of warm-up, and before that by one."""
        if self._fingerprint_count >= (needed := _FINGERPRINT_COUNT if is_trusted else 1):
            return
        self._fingerprint_count = needed
        groups = sorted(traces.groups, key=lambda group: -len(group.indexes))
        for group in groups[:needed]:
            if count := len(group.indexes):
                draws = Draws(group.values, np.full(count, 1 / count))
                self._checkpoint.ensure_fingerprint(self._checkpoint.follow(group.path), draws)

    def _select_starting_points(self, traces: Traces) -> list[StartingPoint]:
        indexes = np.unique(np.linspace(0, traces.draw_count - 1, _START_COUNT).astype(int))
        is_chosen = np.isin(np.arange(traces.draw_count), indexes)
        points: list[StartingPoint] = []
        for group in traces.groups:
            for row in np.flatnonzero(is_chosen[group.indexes]):
                slp = self._checkpoint.follow(group.path)
                trace = {site.name: group.values[site.name][row] for site in slp.latents}
                points.append((slp.pinned | trace, 1 / len(indexes)))
        return points
