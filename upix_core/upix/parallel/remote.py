"""Running a task in another process, which stages the SLP again and checks that it is the same."""

from __future__ import annotations

import functools
import hashlib
import io
import marshal
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import jax
from cachetools import LRUCache

from upix.caching import empty_run_caches, run_cache
from upix.digest import digest_slp
from upix.errors import ModelError
from upix.graph.external.batch import BoundFunction, CallBatch
from upix.graph.external.counting import CallCounter, count_calls
from upix.parallel.module_state import collect_module_globals, restore_module_globals
from upix.parallel.pool import Job
from upix.plugins.task import Task, apply_numerical_settings
from upix.slp.slp import SLP, Registry

# The options of JAX that change what a model computes, and where executables are kept.
_OPTIONS = (
    "jax_compilation_cache_dir",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)
_VARIABLES = ("UPIX_ACCELERATOR", "UPIX_BATCH_MB")
_run_specs: WeakKeyDictionary[Registry, bytes] = WeakKeyDictionary()
#: Each function's digest and pickle.
_function_specs: WeakKeyDictionary[BoundFunction, tuple[bytes, bytes]] = WeakKeyDictionary()
#: In a worker, the functions that it has been sent, by digest.
_loaded_functions: LRUCache[bytes, BoundFunction] = LRUCache(maxsize=64)


class RemoteTraceback(Exception):
    """The traceback of an error in a worker, shown as that error's cause."""


def run_remotely(task: Job, send: Callable[[bytes], bytes]) -> Any:
    """Return `task()`, given a function that has `serve_task` called in another process."""
    if isinstance(task, CallBatch):
        return _run_batch(task, send)
    registry, request = task.slp.registry, task.request
    with _explain_pickling_error("The model or a strategy"):
        if registry not in _run_specs:
            options = {name: getattr(jax.config, name) for name in _OPTIONS}
            variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
            model = _dumps(registry.model, registry)
            _run_specs[registry] = pickle.dumps((options, variables, model, registry.options))
        body = _dumps(task, registry, (task.method, request.kernel, request.estimator))
    reply = _call_worker(send, _serve_visit, _run_specs[registry], digest_slp(task.slp), body)
    return _loads(reply, registry)


def serve_task(message: bytes) -> bytes:
    """Run the job in a `message` from `run_remotely`, and return the reply to send back."""
    counter, trace = CallCounter(), None
    try:
        serve, arguments = pickle.loads(message)
        with counter.activate():
            reply = serve(*arguments)
    except Exception as error:
        trace, reply = traceback.format_exc(), _pickle_error(error)
    return pickle.dumps((trace, reply, counter.count))


def _call_worker(send: Callable[[bytes], bytes], serve: Callable[..., Any], *arguments: Any) -> Any:
    """Return `serve(*arguments)`, computed by the worker behind `send`."""
    trace, reply, call_count = pickle.loads(send(pickle.dumps((serve, arguments))))
    count_calls(call_count)
    if trace is None:
        return reply
    raise pickle.loads(reply) from RemoteTraceback(f"\n{trace}")


@contextmanager
def _explain_pickling_error(subject: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise ModelError(
            f"{subject} cannot be sent to another process: {error}. Pass it only what pickles, "
            'or use executor="serial".'
        ) from error


def _serve_visit(run_spec: bytes, expected_digest: object, body: bytes) -> bytes:
    registry = _load_registry(run_spec)
    task: Task = _loads(body, registry)
    _cached_slps[task.slp] = None
    if digest_slp(task.slp) != expected_digest:
        raise ModelError(
            "The model computes something else in a worker than it does here. It may read a "
            "global variable that was changed after its module was imported; pass such values "
            "to the model as arguments."
        )
    return _dumps(task(), registry)


def _run_batch(batch: CallBatch, send: Callable[[bytes], bytes]) -> list[Any]:
    """The function, whose fixed arguments may be large, is sent only if the worker lacks it."""
    function = batch.function
    if function not in _function_specs:
        with _explain_pickling_error(f"The external function {function.name}"):
            state = collect_module_globals([function.function, *function.leaves])
            pickled = _dumps((function, state), None)
        _function_specs[function] = hashlib.sha256(pickled).digest(), pickled
    digest, pickled = _function_specs[function]
    call = functools.partial(_call_worker, send, _serve_batch, batch.arrays, batch.size, digest)
    return call(None) or call(pickled)


def _serve_batch(arrays: Any, size: int, digest: bytes, pickled: bytes | None) -> list[Any]:
    if pickled:
        _loaded_functions[digest], state = pickle.loads(pickled)
        restore_module_globals(state)
    if digest not in _loaded_functions:
        return []
    with apply_numerical_settings():
        return CallBatch(_loaded_functions[digest], arrays, size)()


class _SLPCache(LRUCache[SLP, None]):
    """The SLPs whose programs are kept."""

    def popitem(self) -> tuple[SLP, None]:
        slp, _ = super().popitem()
        slp.release()
        return slp, None


_cached_slps = _SLPCache(maxsize=200)


@functools.lru_cache(maxsize=1)
def _load_registry(run_spec: bytes) -> Registry:
    # A new run has begun, and a worker is not told when the last one ends.
    _cached_slps.clear()
    empty_run_caches()
    options, variables, model, registry_options = pickle.loads(run_spec)
    os.environ.update(variables)
    for name, value in options.items():
        jax.config.update(name, value)
    return Registry(pickle.loads(model), *registry_options)


def _pickle_error(error: Exception) -> bytes:
    try:
        pickle.loads(pickled := cloudpickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return pickled


def _dumps(value: Any, registry: Registry | None, strategies: tuple[Any, ...] = ()) -> bytes:
    """SLPs are pickled as their paths, and `strategies` as pickles of their own."""
    strategy_ids = {id(strategy) for strategy in strategies if strategy is not None}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            is_registered = type(part) is SLP and part.registry is registry and not part.cuts
            if is_registered and part.ending != "truncated":
                return part.path
            return _dumps(part, registry) if id(part) in strategy_ids else None

        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, CodeType):
                # With its file's name, which cloudpickle drops and error messages need.
                return marshal.loads, (marshal.dumps(part),)
            if isinstance(part, type | FunctionType):
                _send_unless_importable(part.__module__)
            return super().reducer_override(part)

    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


@functools.cache
def _send_unless_importable(name: str | None) -> None:
    """A module that was loaded from its file, as pytest may do, cannot be imported by name."""
    if name and name != "__main__" and name in sys.modules and not _is_importable(name):
        cloudpickle.register_pickle_by_value(sys.modules[name])


def _is_importable(name: str) -> bool:
    """Another package of the same name may be the one that a fresh import finds."""
    package, _, rest = name.partition(".")
    spec = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    return spec is not None and not (rest and loaded and loaded.origin != spec.origin)


@run_cache(256)
def _load_strategy(pickled: bytes, registry: Registry) -> Any:
    """The same object as last time, because executables are kept by its functions' identity."""
    return _loads(pickled, registry)


def _loads(pickled: bytes, registry: Registry) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return (
                _load_strategy(name, registry) if isinstance(name, bytes) else registry.follow(name)
            )

    with jax.enable_x64(True):
        return Unpickler(io.BytesIO(pickled)).load()
