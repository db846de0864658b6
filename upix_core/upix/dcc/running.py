"""What surrounds the loop of a run: Ctrl-C, and the deadline across hosts."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from upix.plugins.loop_protocols import Session

if TYPE_CHECKING:
    from upix.results.result import Result


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run. At a prompt, the answer so far is `sys.last_value.result`."""

    def __init__(self, conclude: Callable[[], Result | None]) -> None:
        super().__init__("the work so far is this exception's `result`")
        self._conclude = conclude

    @functools.cached_property
    def result(self) -> Result | None:
        """What the work so far gives, or None if it found no posterior yet."""
        return self._conclude()


def is_multi_host(session: Session) -> bool:
    """Whether the hosts of `session` run in step, so that none may act on its own clock."""
    return hasattr(session, "is_unanimous") and jax.process_count() > 1


def is_overdue(session: Any, deadline: float) -> bool:
    """Whether `deadline` has passed on any host."""
    is_in_time = time.time() <= deadline
    return not (session.is_unanimous(is_in_time) if is_multi_host(session) else is_in_time)
