"""One live line for each run on a terminal or in a notebook, and nothing when output is piped."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from upix.graph.external.counting import CallCounter
from upix.shared_context import SharedContext


class _CallCount:
    """Formats as the number of external calls so far, so each refresh updates it."""

    def __init__(self, counter: CallCounter) -> None:
        self._counter = counter

    def __str__(self) -> str:
        count = self._counter.count
        return f", {count:,} external calls" if count else ""


class ProgressBar:
    """Shows the completed fraction of the current round, and the status of the run."""

    def __init__(self, display: Any = None, line: Any = None) -> None:
        self._display, self._line = display, line

    def begin_round(self, status: str, task_count: int) -> None:
        if self._display:
            self._display.update(self._line, description=status, total=task_count + 1, completed=0)

    def finish_task(self) -> None:
        if self._display:
            self._display.advance(self._line)


@contextmanager
def show_progress(is_enabled: bool, call_counter: CallCounter) -> Iterator[ProgressBar]:
    # Checked before rich is imported, which would slow a short piped run.
    if not is_enabled or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield ProgressBar()
        return
    with _open_display() as display:
        line = display.add_task("finding paths", total=None, calls=_CallCount(call_counter))
        try:
            yield ProgressBar(display, line)
        finally:
            display.refresh()
            display.remove_task(line)


@SharedContext
def _open_display() -> Any:
    """Concurrent runs share one display, since it replaces `sys.stderr`."""
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}{task.fields[calls]}", markup=False),
        progress.BarColumn(20),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
