"""Executor "processes": workers on this machine, started by loky."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
from dataclasses import dataclass
from typing import Any

import jax
import loky
import psutil
from loky.backend import get_context

from upix.parallel.pool import Job, Pool, WorkerLost, check_count
from upix.parallel.remote import run_remotely, serve_task

# A worker takes accelerator memory only as it needs it, and has no use for BLAS's threads.
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Processes:
    """One task at a time in each of `workers` processes; by default, one for each core.

    The main module is not imported again, so a script needs no `__main__` guard.
    """

    workers: int | None = None

    def __post_init__(self) -> None:
        check_count("workers", self.workers)

    def open(self) -> Pool:
        return Pool([ProcessWorker() for _ in range(self.workers or loky.cpu_count())])


class ProcessWorker:
    """A process behind a pipe.

    Not loky's executor, which restarts a worker whose memory grows, and so drops its executables.
    """

    def __init__(self) -> None:
        self._process: Any = None
        self._stopped, self._lock = False, threading.Lock()

    def start(self) -> None:
        with self._lock:
            self._kill_process()
            if self._stopped:
                raise WorkerLost("The worker was stopped.")
            context = get_context("loky")
            self._pipe, child_pipe = context.Pipe()
            with child_pipe:
                process = context.Process(
                    target=_run_worker, args=(child_pipe,), env=_ENVIRONMENT, daemon=True
                )
                process.start()
            self._process = process
        self._exchange(b"")

    def run(self, task: Job) -> Any:
        return run_remotely(task, self._exchange)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._kill_process()

    def _kill_process(self) -> None:
        if self._process:
            if self._process.is_alive():
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(self._process.pid).kill()
            self._process.join()
            self._process = None

    def _exchange(self, message: bytes) -> bytes:
        try:
            self._pipe.send_bytes(message)
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise WorkerLost(
                "A worker process died. It may have run out of memory: try fewer workers."
            ) from None


def _run_worker(pipe: Any) -> None:
    # Ctrl-C reaches the whole process group, and is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def receive_messages() -> None:
        # The pipe closes when the parent ends, however it does, even in the middle of a task.
        with contextlib.suppress(EOFError, OSError):
            while True:
                messages.put(pipe.recv_bytes())
        os._exit(0)

    threading.Thread(target=receive_messages, daemon=True).start()
    jax.devices()
    with contextlib.suppress(OSError):
        pipe.send_bytes(messages.get())
        while True:
            pipe.send_bytes(serve_task(messages.get()))
