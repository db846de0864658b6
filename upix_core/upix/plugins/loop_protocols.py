"""The protocols of the strategies that see a whole run: proposers, combiners and executors."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from upix.plugins.standings import Remainder, Standings
from upix.plugins.task import Outcome, Task
from upix.slp.slp import SLP, Registry
from upix.slp.tree import Path


class Effort(NamedTuple):
    """The cost to spend on this visit, and the total expected from now on, in `Meter` units."""

    now: float = 0.0
    expected_remaining_cost: float = 0.0


class Search(Protocol):
    """One run's search for SLPs. It must be deterministic given the sequence of standings."""

    def propose(self, standings: Standings) -> Sequence[SLP]:
        """Return the SLPs to open next, or none if the search is complete."""

    def remainder(self, standings: Standings) -> Remainder:
        """Return the estimate of the SLPs that are not in `standings`."""


@runtime_checkable
class Refuter(Protocol):
    """An optional part of a `Search`, which tests the answer of a `TraceSampler`."""

    def find_missed_slps(
        self, best: SLP, known: Container[Path], log_threshold: float, effort: float
    ) -> dict[SLP, float]:
        """Return SLPs outside `known` with a log Z above `log_threshold`, and an estimate of each.

        `best` is the SLP of highest weight, and `effort` the work of the run so far.
        """


@runtime_checkable
class Proposer(Protocol):
    """Finds SLPs.

    A `TraceSampler` finds SLPs by itself. A proposer that permits one has the attribute
    `needs_slp_estimates = False`, and may have a sequence `starting_points` for it.
    """

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> Search:
        """Return the search of one run, with all of its randomness from `rng`."""


@runtime_checkable
class Combiner(Protocol):
    """Weights the SLPs.

    One that weights them as a `TraceSampler` does has the attribute `needs_slp_estimates = False`.
    """

    def combine(self, standings: Standings) -> tuple[np.ndarray, np.ndarray]:
        """Return weights that sum to one and their standard errors, in the order of `standings`."""


@runtime_checkable
class Allocator(Protocol):
    """An optional part of a `Combiner` that needs accurate draws from SLPs of negligible Z."""

    def allocate(self, standings: Standings, tolerance: float) -> dict[Path, Effort]:
        """Return the further visits to make once the tolerance is met; none if complete."""


class Session(Protocol):
    """The workers of one run."""

    def map(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Yield the result of calling each task, in order."""

    def close(self) -> None:
        """Stop the workers, including any that is running a task."""


@runtime_checkable
class Executor(Protocol):
    """Runs tasks. Each is a picklable callable whose result depends on nothing else."""

    def open(self) -> Session:
        """Return the session of one run, which closes it."""
