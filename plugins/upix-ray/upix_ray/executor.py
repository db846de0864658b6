"""The settings of a run on Ray."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from upix.api import Session, check_count


@dataclass(frozen=True)
class Ray:
    """Runs tasks in Ray actors, each of which reserves `cpus` cores and `gpus` GPUs.

    It uses the Ray that this process has joined, if there is one; else the cluster at `address`
    or `RAY_ADDRESS`; else a Ray of its own on this machine, which ends with the run.

        upix.infer(model, executor=Ray("head:6379", gpus=1))
    """

    address: str | None = None
    #: By default, as many as the cluster's resources allow. More make an autoscaling cluster grow.
    workers: int | None = None
    cpus: float = 1
    gpus: float = 0
    #: How long a worker may wait for its resources, on each of three attempts.
    wait_seconds: float = 100.0

    def __post_init__(self) -> None:
        check_count("workers", self.workers)
        for name in ("cpus", "gpus", "wait_seconds"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a number, zero or more, not {value!r}")
        if not self.cpus and not self.gpus:
            raise ValueError("cpus and gpus cannot both be zero")

    def open(self) -> Session:
        from upix_ray.session import RayPool

        return RayPool(self.address, self.workers, self.cpus, self.gpus, self.wait_seconds)
