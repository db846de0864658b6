"""Executors "devices" and "threads", whose workers share this process and its executables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from upix.devices.placement import Placement, get_placement, use_placement
from upix.parallel.pool import Job, Pool, check_count
from upix.plugins.task import Outcome, Task, apply_numerical_settings


@dataclass(frozen=True)
class Devices:
    """One SLP on each of `devices`, all local ones by default. A lone SLP is spread over them."""

    devices: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        given = self.devices
        is_device_list = isinstance(given, Sequence) and all(
            isinstance(d, jax.Device) for d in given
        )
        if given is not None and not (is_device_list and given):
            raise ValueError(f"devices must be a list such as jax.devices(), not {given!r}")

    def open(self) -> Pool:
        return _DevicePool(tuple(self.devices or get_placement().devices))


@dataclass(frozen=True)
class Threads:
    """`workers` threads, one for each core by default. They help if compiled code dominates."""

    workers: int | None = None

    def __post_init__(self) -> None:
        check_count("workers", self.workers)

    def open(self) -> Pool:
        return Pool([_LocalWorker(get_placement())] * (self.workers or os.cpu_count() or 1))


class _DevicePool(Pool):
    def __init__(self, devices: tuple[Any, ...]) -> None:
        super().__init__([_LocalWorker(Placement((device,))) for device in devices])
        self._all = _LocalWorker(Placement(devices))

    def map(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        is_single = len(tasks) == 1 or len(self.workers) == 1 or self.has_external_function
        return map(self._all.run, tasks) if is_single else super().map(tasks)


@dataclass(frozen=True)
class _LocalWorker:
    """A worker that is the calling thread itself."""

    placement: Placement

    def start(self) -> None:
        pass

    def run(self, task: Job) -> Any:
        with (
            use_placement(self.placement),
            jax.default_device(self.placement.devices[0]),
            apply_numerical_settings(),
        ):
            return task()

    def stop(self) -> None:
        pass
