"""Executor "plates": one SLP at a time, with a plate spread over every device of every host."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from upix.devices.placement import Placement, use_placement
from upix.digest import digest, digest_slp
from upix.errors import ModelError
from upix.plugins.task import Outcome, Task
from upix.slp.slp import SLP
from upix.timing import limit_time

# The nominal work between two votes of the hosts on whether the deadline has passed.
_COST_PER_VOTE = 2e7


@dataclass(frozen=True)
class Plates:
    """Shards the groups of the plate called `name`; by default, the largest that holds data.

    On a cluster, every host calls `jax.distributed.initialize` and then makes the same call to
    `infer`. They run in step, and each gets the result.
    """

    name: str | None = None

    def open(self) -> _Session:
        return _Session(self.name)


class _Session:
    def __init__(self, name: str | None) -> None:
        self._name, self._has_seen_plate = name, False

    def map(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        sizes = [self._get_plate_size(task.slp) for task in tasks]
        self._has_seen_plate |= any(sizes)
        if not self._has_seen_plate:
            which = "a plate" if self._name is None else f"a plate named {self._name!r}"
            raise ModelError(f'The executor "plates" needs observed sites in {which}.')
        if jax.process_count() > 1:
            _require_same([(digest_slp(t.slp), t.request.entropy, t.method) for t in tasks])
        return map(self._run, tasks, sizes)

    def close(self) -> None:
        pass

    def is_unanimous(self, condition: bool) -> bool:
        """Whether `condition` holds on all hosts. Each must ask, at the same point of the run."""
        return bool(multihost_utils.process_allgather(np.array(condition)).all())

    def replicate_file(self, path: str) -> str:
        """Return this host's copy of host 0's database, so that all resume from the same point."""
        own = f"{path}.host{jax.process_index()}" if jax.process_index() else path
        for suffix in ("", "-wal"):
            source = Path(path + suffix)
            content = source.read_bytes() if own == path and source.is_file() else b""
            size = int(multihost_utils.broadcast_one_to_all(np.array(len(content))))
            data = np.frombuffer(content.ljust(size + 1), np.uint8)
            content = np.asarray(multihost_utils.broadcast_one_to_all(data), np.uint8).tobytes()
            if own != path:
                Path(own + suffix).write_bytes(content[:size])
        return own

    def _run(self, task: Task, size: int | None) -> Outcome:
        with use_placement(Placement(tuple(jax.devices() if size else jax.local_devices()), size)):
            return self._run_in_step(task) if jax.process_count() > 1 else task()

    def _run_in_step(self, task: Task) -> Outcome:
        """A host that left a task by its own clock would leave the others waiting."""
        deadline, unchecked_cost = task.request.deadline, 0.0

        def is_expired(cost: float) -> bool:
            nonlocal unchecked_cost
            if (unchecked_cost := unchecked_cost + cost) < _COST_PER_VOTE:
                return False
            unchecked_cost = 0.0
            return not self.is_unanimous(time.time() <= deadline)

        if is_expired(math.inf):
            return Outcome(None, None)
        request = replace(task.request, deadline=math.inf)
        with limit_time(is_expired):
            return replace(task, request=request, save_interval=task.save_interval and math.inf)()

    def _get_plate_size(self, slp: SLP) -> int | None:
        data = (site for site in slp.sites if site.role in ("observed", "factor"))
        plates = (plate for site in data for plate in site.plates)
        return max((size for name, size in plates if self._name in (None, name)), default=None)


def _require_same(work: object) -> None:
    own = np.frombuffer(bytes.fromhex(digest(work)), np.uint8)
    if (multihost_utils.process_allgather(own) != own).any():
        raise ModelError(
            "The hosts are out of step. Give each the same model, all of the data, and the same "
            "seed and options, and run them on one kind of machine."
        )
