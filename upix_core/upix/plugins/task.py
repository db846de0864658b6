"""The unit of work: one visit of a method to an SLP."""

from __future__ import annotations

import copy
import dataclasses
import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from upix.devices.blas import limit_blas_threads
from upix.devices.placement import cancellation
from upix.graph.external.function import memoize_external_calls
from upix.plugins.protocols import Estimate, Method, Request
from upix.plugins.trace_protocols import Handover, TraceSampler
from upix.sampling.draws import Draws
from upix.sampling.progress import Progress, Snapshot, current_progress
from upix.slp.slp import SLP
from upix.timing import OutOfTime, limit_time, limit_time_to

# A task whose progress is saved has this long after its deadline to finish the current step.
_STEP_GRACE_SECONDS = 0.3


class Suspension(NamedTuple):
    """What remains of a task that stopped before its end."""

    snapshots: tuple[Snapshot, ...]
    #: Whether it finished a step that the task did not already have, and how long it ran.
    has_advanced: bool
    seconds: float
    #: Rough draws and log Z, if this was a first visit and its method offered them.
    partial: tuple[Draws, float] | None


class Outcome(NamedTuple):
    """A method's new state and estimate.

    With no estimate, `state` is a `Suspension`, a `Handover`, or None if the task did not start.
    """

    state: Any
    estimate: Estimate | None


class TaskInterrupted(KeyboardInterrupt):
    """Ctrl-C inside a task."""

    def __init__(self, task: Task, suspension: Suspension) -> None:
        self.task, self.suspension = task, suspension


@dataclass(frozen=True)
class SamplerMethod:
    """Adapts a `TraceSampler`, so that a `Task` can hold a call of it."""

    sampler: TraceSampler

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        return self.sampler.sample(slp, state, request)


@dataclass(frozen=True)
class Task:
    """One visit: calling it runs `method.advance(slp, state, request)` and returns an `Outcome`.

    It pickles with cloudpickle, and gives the same outcome in any process.
    """

    method: Method | SamplerMethod
    slp: SLP
    state: Any
    request: Request
    #: The progress of an earlier call, and the seconds of work after which to return new progress.
    #: With None, no progress is recorded.
    snapshots: tuple[Snapshot, ...] = ()
    save_interval: float | None = None

    def __call__(self) -> Outcome:
        start, request = time.time(), self.request
        if start > request.deadline or cancellation.get().is_set():
            return Outcome(None, None)
        progress = Progress(self.snapshots, self.save_interval, request.deadline)
        if progress.is_recording:
            request = dataclasses.replace(request, deadline=request.deadline + _STEP_GRACE_SECONDS)
        with apply_numerical_settings():
            token = current_progress.set(progress)
            try:
                with limit_time_to(request.deadline):
                    state, estimate = self.method.advance(self.slp, self.state, request)
            except OutOfTime:
                return Outcome(self._suspend(progress, start), None)
            except Handover as handover:
                # As an error, it would overtake the outcomes of earlier tasks in some executors.
                return Outcome(Handover(*handover.args), None)
            except KeyboardInterrupt as interrupt:
                raise TaskInterrupted(self, self._suspend(progress, start)) from interrupt
            finally:
                current_progress.reset(token)
            return Outcome(_make_contiguous(state), estimate)

    def _suspend(self, progress: Progress, start: float) -> Suspension:
        with limit_time(lambda _: False):
            partial = progress.compute_partial() if self.state is None else None
        seconds = time.time() - start
        return Suspension(tuple(progress.snapshots), progress.has_advanced, seconds, partial)


@contextmanager
def apply_numerical_settings() -> Iterator[None]:
    """Apply the numerical settings of a run, which are the same in every worker."""
    # Minus infinity is a valid log density, and invalid models are found by `validate_slp`.
    with (
        jax.enable_x64(True),
        np.errstate(all="ignore"),
        limit_blas_threads(),
        memoize_external_calls(),
    ):
        yield


def _make_contiguous(state: Any) -> Any:
    """`state` with each array laid out as a pickle would leave it.

    NumPy's sums round differently on different layouts, so a state that stayed in this process
    must look like one that was unpickled.
    """
    if isinstance(state, np.ndarray):
        return state if state.flags.forc else np.ascontiguousarray(state)
    if dataclasses.is_dataclass(state) and not isinstance(state, type):
        keys = [field.name for field in dataclasses.fields(state)]
        old = [getattr(state, key) for key in keys]
    elif isinstance(state, dict):
        keys, old = list(state), list(state.values())
    elif isinstance(state, list | tuple):
        keys, old = [], list(state)
    else:
        return state
    new = [_make_contiguous(part) for part in old]
    if all(map(operator.is_, new, old)):
        return state
    if isinstance(state, list | tuple):
        return getattr(state, "_make", type(state))(new)
    state = copy.copy(state)
    assign = operator.setitem if isinstance(state, dict) else object.__setattr__
    for key, part in zip(keys, new, strict=True):
        assign(state, key, part)
    return state
