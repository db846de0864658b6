"""Ray's actors as the workers of the core's pool, which does the scheduling and the retries."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from upix.api import Job, Pool, SharedContext, WorkerLost, run_remotely, serve_task
from upix_ray.local import get_proxy_settings, restrict_to_loopback, set_environment

# Workers may share a GPU.
_GPU_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# By default Ray leaves all accelerators visible to an actor that reserves none.
_CPU_ENVIRONMENT = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1", "JAX_PLATFORMS": "cpu"}


class RayPool(Pool):
    """Disconnects from Ray on `close` only if it made the connection."""

    def __init__(
        self, address: str | None, count: int | None, cpus: float, gpus: float, timeout: float
    ) -> None:
        with contextlib.ExitStack() as undo:
            environment = undo.enter_context(_connect_to_ray(address))
            count = count or _count_worker_slots(cpus, gpus)
            super().__init__([_Worker(cpus, gpus, timeout, environment) for _ in range(count)])
            self._undo = undo.pop_all()

    def close(self) -> None:
        with self._undo:
            super().close()


@SharedContext
@contextlib.contextmanager
def _connect_to_ray(address: str | None) -> Iterator[Mapping[str, str | None]]:
    """Yield the environment variables that workers must restore. A process has one connection."""
    if ray.is_initialized():
        yield {}
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    try:
        if address == "local":
            with restrict_to_loopback():
                ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
        else:
            ray.init(address, logging_level=logging.WARNING)
        yield get_proxy_settings() if address == "local" else {}
    finally:
        ray.shutdown()


def _count_worker_slots(cpus: float, gpus: float) -> int:
    """Return the number of workers that the live nodes have resources for."""
    required = {"CPU": cpus, "GPU": gpus}
    count = sum(
        int(min(node["Resources"].get(kind, 0) / each for kind, each in required.items() if each))
        for node in ray.nodes()
        if node["Alive"]
    )
    if not count:
        raise ValueError(
            f"No node of the Ray cluster has {cpus} CPU(s) and {gpus} GPU(s). "
            "Ask for less, or give `workers` if the cluster will grow."
        )
    return count


@ray.remote
class _Actor:
    def prepare(self, environment: Mapping[str, str | None]) -> None:
        set_environment(environment)

    def serve(self, message: bytes) -> bytes:
        return serve_task(message)


class _Worker:
    def __init__(
        self, cpus: float, gpus: float, timeout: float, environment: Mapping[str, str | None]
    ) -> None:
        self._cpus, self._gpus, self._timeout, self._environment = cpus, gpus, timeout, environment
        self._actor: Any = None
        self._stopped, self._lock = False, threading.Lock()

    def start(self) -> None:
        cpus, gpus = self._cpus, self._gpus
        with self._lock:
            self._kill_actor()
            if self._stopped:
                raise WorkerLost("The worker was stopped.")
            self._actor = _Actor.options(  # type: ignore[attr-defined]
                num_cpus=cpus,
                num_gpus=gpus,
                scheduling_strategy="SPREAD",
                runtime_env={"env_vars": _GPU_ENVIRONMENT if gpus else _CPU_ENVIRONMENT},
            ).remote()
        try:
            _get_reply(self._actor.prepare.remote(self._environment), self._timeout)
        except ray.exceptions.GetTimeoutError:
            with self._lock:
                self._kill_actor()
            raise TimeoutError(
                f"Ray found no resources for a worker with {cpus} CPU(s) and {gpus} "
                f"GPU(s) in wait_seconds={self._timeout}."
            ) from None

    def run(self, task: Job) -> Any:
        return run_remotely(task, lambda message: _get_reply(self._actor.serve.remote(message)))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._kill_actor()

    def _kill_actor(self) -> None:
        if self._actor:
            ray.kill(self._actor)


def _get_reply(reference: Any, timeout: float | None = None) -> Any:
    exceptions = ray.exceptions
    try:
        return ray.get(reference, timeout=timeout)
    except (
        exceptions.RayActorError,
        exceptions.ObjectLostError,
        exceptions.OutOfMemoryError,
    ) as error:
        raise WorkerLost(f"A Ray worker died: {error}") from error
