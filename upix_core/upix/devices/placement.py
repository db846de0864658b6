"""The devices that this thread's compiled programs run on."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Placement:
    """The batch axis is sharded over `devices`, or with `plate_size` the axis of a plate."""

    devices: tuple[Any, ...]
    #: The length of the array axes that are sharded instead of the batch axis.
    plate_size: int | None = None
    #: Whether a CPU's defaults apply even if `UPIX_ACCELERATOR` is set.
    is_host: bool = False


_placement: ContextVar[Placement | None] = ContextVar("placement", default=None)
#: Once this is set, the thread's task is abandoned at its next step.
cancellation: ContextVar[threading.Event] = ContextVar("cancellation", default=threading.Event())  # noqa: B039


def get_placement() -> Placement:
    """What the executor chose; else JAX's default device if one is set, or all local ones."""
    if chosen := _placement.get():
        return chosen
    return _get_default_placement(jax.default_device.value)


@functools.cache
def _get_default_placement(default: Any) -> Placement:
    if default is None or isinstance(default, str):
        return Placement(tuple(jax.local_devices(backend=default)))
    return Placement((default,))


@contextmanager
def use_placement(placement: Placement) -> Iterator[None]:
    token = _placement.set(placement)
    try:
        yield
    finally:
        _placement.reset(token)


def place_on_host() -> AbstractContextManager[None]:
    """Return a context that compiles and prices for the CPU instead of an accelerator.

    It has no effect if `JAX_PLATFORMS` excludes the CPU.
    """
    try:
        host = Placement((jax.local_devices(backend="cpu")[0],), is_host=True)
    except RuntimeError:
        return nullcontext()
    return use_placement(host) if on_accelerator() else nullcontext()


def on_accelerator() -> bool:
    """Whether to prefer large populations and compiled loops.

    `UPIX_ACCELERATOR=1` says so on a CPU too, which is how that path is tested without one.
    """
    placement = get_placement()
    is_simulated = os.environ.get("UPIX_ACCELERATOR") == "1" and not placement.is_host
    return placement.devices[0].platform != "cpu" or is_simulated


def batch_bytes() -> int:
    """The memory that one batch of rows may take on a device.

    It is `UPIX_BATCH_MB` if set; else a quarter of an accelerator's memory, or 1 GiB on a CPU.
    """
    if given := os.environ.get("UPIX_BATCH_MB"):
        if not given.isdecimal() or not int(given):
            raise ValueError(f"UPIX_BATCH_MB must be a positive integer, not {given!r}")
        return int(given) * 2**20
    platform = get_placement().devices[0].platform
    return _get_default_batch_bytes(jax.local_devices(backend=platform)[0])


@functools.cache
def _get_default_batch_bytes(device: Any) -> int:
    return (device.memory_stats() or {}).get("bytes_limit", 2**32) // 4
