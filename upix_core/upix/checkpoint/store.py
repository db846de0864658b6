"""What a checkpoint holds, and how it is checked against the run that resumes it.

Format 2 has these kinds of record. All but "state" and "task" are plain dicts, lists and arrays.

- "run": what identifies the run.
- "visit", "draws", "fingerprint": by path, the latest estimate, the draws, and log densities.
- "state": by path, the method's state, which is read only by the version that wrote it.
- "task": by path, an unfinished visit's request and progress, versioned in the same way.
- "round": by number, the estimates that the search saw, to bring a new search to the same point.

`sampler_store` describes the records of a `TraceSampler`.
"""

from __future__ import annotations

import contextlib
import math
import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from upix.checkpoint.continuation import Continuation, ContinuationState
from upix.checkpoint.database import OTHER_MODEL, Database
from upix.checkpoint.fingerprint import compute_fingerprint, matches_fingerprint
from upix.checkpoint.format_1 import Format1Reader, recover_paths
from upix.checkpoint.identity import find_differences
from upix.checkpoint.neutral import ESTIMATE_NUMBERS, export_draws, export_estimate, import_draws
from upix.digest import digest
from upix.errors import CheckpointError
from upix.plugins.protocols import Estimate, Method, Request
from upix.plugins.task import Task
from upix.sampling.draws import Draws
from upix.sampling.progress import Snapshot
from upix.slp.slp import SLP, Registry
from upix.slp.tree import Path
from upix.versions import get_versions


class StoredSLP(NamedTuple):
    slp: SLP
    method: Method
    state: Any
    estimate: Estimate
    visits: int
    #: Whether it must be inferred again. Its estimate then serves only to restore the search.
    is_stale: bool = False


@contextlib.contextmanager
def open_checkpoint(path: str, *arguments: Any) -> Iterator[Checkpoint]:
    """`Checkpoint(database, *arguments)` for the file at `path`."""
    with contextlib.closing(Database(path)) as database:
        yield Checkpoint(database, *arguments)


class Checkpoint:
    """The checkpoint of one run.

    `identity` is from `describe_run`. `get_strategies(slp)` returns a method, kernel and estimator.
    """

    def __init__(
        self,
        database: Database,
        registry: Registry,
        identity: Mapping[str, Any],
        tolerance: float,
        get_strategies: Callable[[SLP], tuple[Any, ...]],
    ) -> None:
        self._database, self._registry, self._identity = database, registry, identity
        self._tolerance, self._get_strategies = tolerance, get_strategies
        self._has_warned = False
        #: The arguments of `Database.write` that are still to be written, by kind and key.
        self._queue: dict[tuple[str, tuple[int, ...]], tuple[Any, ...]] = {("run", ()): (identity,)}
        self.slps: dict[Path, StoredSLP] = {}
        #: The unfinished visits, with no strategies or deadline in their requests.
        self.tasks: dict[Path, tuple[Request, tuple[Snapshot, ...]]] = {}
        self._logged: dict[Path, tuple[Any, ...]] = {}
        self._round_count, self._fingerprinted = 0, set[Path]()
        self._format_1: Format1Reader | None = None
        with database.report_errors("is damaged"):
            if database.version == 1 and (reader := Format1Reader(database)).visits:
                self._check_identity(reader.identity)
                self._format_1 = reader
            elif database.version > 1 and database.list_keys("fingerprint"):
                self._load()
            else:
                # A run that failed before it saved any work has no claim on the file.
                with database.rewrite():
                    self._write_queue()

    @property
    def has_visits(self) -> bool:
        return bool(self.slps or self._format_1)

    def replay_rounds(self, active: Sequence[SLP]) -> Iterator[list[StoredSLP]]:
        """Yield the SLPs that each stored round changed, with their estimates at that time.

        The caller updates `active` after each. Format 1 needs that to find the paths.
        """
        with self._database.report_errors("is damaged"):
            if self._format_1:
                yield from self._migrate(self._format_1, active)
                return
            for key in self._database.list_keys("round"):
                self._logged |= (rows := self._database.read("round", key))
                yield [_rewind(self.slps[path], *row) for path, row in rows.items()]

    def save_round(self, entries: Iterable[Any]) -> None:
        """Log the estimates from which the next round's SLPs were chosen."""
        self._queue_round(entries)
        self._flush()

    def save_tasks(self, tasks: Iterable[Task]) -> None:
        """Store visits that are about to start, or were suspended."""
        for task in tasks:
            if task.snapshots:
                self.ensure_fingerprint(task.slp, None)
            request = replace(task.request, kernel=None, estimator=None, deadline=math.inf)
            self._queue["task", task.slp.path] = (request, task.snapshots), _get_version(task)
        self._flush()

    def save_visit(self, task: Task, entry: Any) -> None:
        """Store a finished visit. `entry` has the attributes of a `StoredSLP`."""
        is_possible = entry.estimate.log_evidence != -math.inf
        draws = entry.method.draws(entry.slp, entry.state) if is_possible else None
        self._queue_visit(entry, draws, task.request.tolerance)
        self._queue["state", entry.slp.path] = [entry.state], _get_version(task)
        self._queue["task", entry.slp.path] = (None,)
        self._flush()

    def read_record(self, kind: str, version: str = "") -> Any:
        """Return the only record of `kind`, or None.

        With a `version`, raises `ValueError` unless the record is of that version and intact.
        """
        if version:
            return self._database.read(kind, (), version)
        with self._database.report_errors("is damaged"):
            is_stored = self._database.version > 1 and self._database.list_keys(kind)
            return self._database.read(kind, ()) if is_stored else None

    def write_records(self, **records: tuple[Any, ...]) -> None:
        """Replace the only record of each kind by a value, with its version if it has one."""
        self._queue |= {(kind, ()): arguments for kind, arguments in records.items()}
        self._flush()

    def ensure_fingerprint(self, slp: SLP, draws: Draws | None) -> None:
        """Add a fingerprint of `slp` to the next write, unless one of equal use is stored."""
        if slp.path not in self._fingerprinted or draws:
            self._queue_fingerprint(slp, draws)

    def follow(self, path: Path) -> SLP:
        with contextlib.suppress(ValueError):
            if (slp := self._registry.follow(path)).path == path:
                return slp
        raise self._database.make_error(OTHER_MODEL)

    def _check_identity(self, stored: Mapping[str, Any]) -> None:
        if names := " and ".join(find_differences(stored, self._identity)):
            raise self._database.make_error(f"is from a run that differs in its {names}")

    def _load(self) -> None:
        database = self._database
        self._check_identity(database.read("run", ()))
        for path in database.list_keys("fingerprint"):
            if not matches_fingerprint(
                slp := self.follow(path), database.read("fingerprint", path)
            ):
                raise database.make_error(OTHER_MODEL)
            self._fingerprinted.add(path)
            slp.release()
        try:
            states = {
                path: self._read_versioned("state", path)[0] for path in database.list_keys("state")
            }
            task_paths = database.list_keys("task")
        except ValueError:
            # States may refer to one another, so they are used all together or not at all.
            states, task_paths = {}, []
        for path in database.list_keys("visit"):
            record = database.read("visit", path)
            estimate, draws = Estimate(**record["estimate"]), None
            if record["has_draws"] and path not in states:
                draws, size = import_draws(database.read("draws", path))
                estimate = replace(estimate, effective_size=size)
            state = ContinuationState(estimate, draws) if draws else states.get(path)
            slp, tolerance = self.follow(path), record["tolerance"]
            self._add_slp(
                slp, state, estimate, record["visits"], tolerance, bool(draws) or path in states
            )
        for path in task_paths:
            with contextlib.suppress(ValueError):
                request, snapshots = self._read_versioned("task", path)
                stored = self.slps.get(path)
                visits = stored.visits if stored and not stored.is_stale else 0
                if request.entropy[-1] == visits and request.tolerance >= self._tolerance:
                    self.tasks[path] = request, snapshots
        self._round_count = len(database.list_keys("round"))
        for kind, usable in (("state", states), ("task", self.tasks)):
            self._queue |= {(kind, x): (None,) for x in database.list_keys(kind) if x not in usable}

    def _migrate(self, reader: Format1Reader, active: Sequence[SLP]) -> Iterator[list[StoredSLP]]:
        """Follow the search as the stored run did: first on pilots, and then on final estimates."""
        linked_count, has_recovered = 0, False
        while True:
            paths = [x.path for x in active if reader.count_visits(x) and x.path not in self.slps]
            changed = [_rewind(self._convert(reader, path), 1) for path in dict.fromkeys(paths)]
            changed = [x._replace(estimate=reader.read_estimate(x.slp, 0)) for x in changed]
            if not changed:
                for slp in list(self._registry.slps()):
                    if reader.count_visits(slp) and slp.path not in self.slps:
                        self._convert(reader, slp.path)
                if linked_count < (linked_count := len(self.slps)):
                    self._link(reader)
                changed = list(self.slps.values())
            if self._queue_round(changed):
                yield changed
            elif has_recovered:
                break
            else:
                # Only now, since the search would draw other random paths if it saw these.
                has_recovered = True
                known = [slp.path for slp in self._registry.slps()]
                for path in recover_paths(reader.visits.keys(), known):
                    self._convert(reader, path)
        if not self.slps:
            raise self._database.make_error(OTHER_MODEL)
        with self._database.rewrite():
            self._write_queue()
        self._queue.clear()

    def _link(self, reader: Format1Reader) -> None:
        for path, linked in reader.link_estimates([x.slp for x in self.slps.values()]).items():
            if (stored := self.slps[path]).is_stale:
                continue
            draws, (record,) = (
                stored.method.draws(stored.slp, stored.state),
                self._queue["visit", path],
            )
            estimate = replace(linked, effective_size=stored.estimate.effective_size)
            state = ContinuationState(estimate, draws)
            self._add_slp(stored.slp, state, estimate, stored.visits, record["tolerance"], True)
            record["estimate"] = export_estimate(estimate)

    def _convert(self, reader: Format1Reader, path: Path) -> StoredSLP:
        visits = reader.count_visits(slp := self.follow(path))
        method, kernel, estimator = self._get_strategies(slp)
        entropy = *reader.seed, slp.digest, 0
        pilot = Request(
            entropy, self._tolerance, kernel=kernel, estimator=estimator, needs_slp_estimates=True
        )
        estimate, draws = reader.read_last_visit(slp, method, pilot)
        is_same = reader.identity["tolerance"] == digest(self._tolerance)
        tolerance = self._tolerance if is_same else math.inf
        state = ContinuationState(estimate, draws) if draws else None
        self._add_slp(slp, state, estimate, visits, tolerance, bool(draws))
        self._queue_visit(self.slps[path], draws, tolerance)
        return self.slps[path]

    def _add_slp(
        self,
        slp: SLP,
        state: Any,
        estimate: Estimate,
        visits: int,
        tolerance: float,
        is_usable: bool,
    ) -> None:
        method = self._get_strategies(slp)[0]
        if isinstance(state, ContinuationState):
            method = Continuation(method)
        # A method that claims to be exact gets no further visit, yet draws to suit the tolerance.
        is_exact = estimate.effective_size == math.inf and estimate.log_evidence != -math.inf
        lacks_draws = is_exact and tolerance > self._tolerance and bool(slp.latents)
        self.slps[slp.path] = StoredSLP(
            slp, method, state, estimate, visits, lacks_draws or not is_usable
        )

    def _read_versioned(self, kind: str, path: Path) -> Any:
        version = digest_strategies(*self._get_strategies(self.follow(path)))
        return self._database.read(kind, path, version)

    def _queue_round(self, entries: Iterable[Any]) -> bool:
        """Return whether any estimate has changed."""
        rows = {
            entry.slp.path: (entry.visits, *(getattr(entry.estimate, x) for x in ESTIMATE_NUMBERS))
            for entry in entries
        }
        changed = {path: row for path, row in rows.items() if self._logged.get(path) != row}
        if changed:
            self._logged |= changed
            self._queue["round", (self._round_count,)] = (changed,)
            self._round_count += 1
        return bool(changed)

    def _queue_visit(self, entry: Any, draws: Draws | None, tolerance: float) -> None:
        path, estimate = entry.slp.path, entry.estimate
        record = {"estimate": export_estimate(estimate), "visits": entry.visits}
        self._queue["visit", path] = (record | {"tolerance": tolerance, "has_draws": bool(draws)},)
        self._queue["draws", path] = (draws and export_draws(draws, estimate.effective_size),)
        self._queue_fingerprint(entry.slp, draws)

    def _queue_fingerprint(self, slp: SLP, draws: Draws | None) -> None:
        self._queue["fingerprint", slp.path] = (compute_fingerprint(slp, draws),)
        self._fingerprinted.add(slp.path)

    def _flush(self) -> None:
        """Write the queue in one transaction. After a failure it is kept for the next attempt."""
        try:
            with self._database.transaction():
                self._write_queue()
            self._queue.clear()
        except (TypeError, ValueError) as error:
            raise CheckpointError(
                f"The method's state cannot go into a checkpoint: {error}. Make it of module-level "
                "dataclasses and named tuples, dicts, lists, arrays and plain values."
            ) from error
        except sqlite3.OperationalError as error:
            # To stop would lose the very work that cannot be saved.
            if not self._has_warned:
                message = (
                    f"The checkpoint {self._database.path!r} could not be written ({error}). The "
                    "run goes on; the file is intact, and a resumed run computes the rest again."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._has_warned = True

    def _write_queue(self) -> None:
        for (kind, key), arguments in self._queue.items():
            self._database.write(kind, key, *arguments)


def _rewind(stored: StoredSLP, visits: int, *numbers: Any) -> StoredSLP:
    estimate = replace(stored.estimate, **dict(zip(ESTIMATE_NUMBERS, numbers, strict=False)))
    return stored._replace(visits=visits, estimate=estimate)


def _get_version(task: Task) -> str:
    method = task.method.method if isinstance(task.method, Continuation) else task.method
    return digest_strategies(method, task.request.kernel, task.request.estimator)


def digest_strategies(method: object, kernel: Any, estimator: Any) -> str:
    """The version of the states that these strategies produce."""
    versions = get_versions()["upix"], getattr(method, "state_version", 0)
    return digest((versions, method, kernel, estimator))
