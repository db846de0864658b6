"""Running tasks one after another, in this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from upix.plugins.task import Outcome, Task


@dataclass(frozen=True)
class Serial:
    def open(self) -> Serial:
        return self

    def map(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        return (task() for task in tasks)

    def close(self) -> None:
        pass
