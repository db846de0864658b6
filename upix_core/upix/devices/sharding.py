"""Compiling for the current `Placement`: blocks of rows, or a plate's groups, over its devices."""

from __future__ import annotations

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from itertools import cycle, islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from upix.devices.placement import Placement, get_placement, on_accelerator, use_placement
from upix.devices.uploads import upload
from upix.timing import check_deadline

#: `compile(key, function, shardings, *arguments)`, with `shardings` as keywords of `jax.jit`.
type Compile = Callable[..., Callable[..., Any]]

_AXIS = "shards"
# Enough asynchronous calls to keep a device busy, and few enough to fit its memory.
_MAX_IN_FLIGHT = 4
_plate_sharding: ContextVar[Callable[[Any], NamedSharding] | None] = ContextVar(
    "plate_sharding", default=None
)


def compile_for_placement(
    compile: Compile, key: Hashable, function: Callable[..., Any], *arguments: Any
) -> Callable[..., Any]:
    """An executable on the first device, or on all if a plate is sharded over them."""
    placement = get_placement()
    if placement.plate_size:
        return _PlateExecutable(compile, key, function, arguments, placement)
    with jax.default_device(first := _get_first_local_device(placement)):
        return compile((key, first), function, {}, *arguments)


def shard_along_plate(data: Any) -> Any:
    """The same data. In a program that is compiled over a plate, they are sharded along it."""
    get_sharding = _plate_sharding.get()
    return (
        jax.lax.with_sharding_constraint(data, jax.tree.map(get_sharding, data))
        if get_sharding
        else data
    )


class BlockMap:
    """`function(shared, block)` for any number of blocks of one shape, one to a device at a time.

    Accelerators run one sharded program. XLA may round its last bit differently from a program for
    one device, so CPU devices, whose results must repeat exactly, each get the latter instead.
    `shared` is sent to the devices once.
    """

    def __init__(
        self, compile: Compile, key: Hashable, function: Callable[..., Any], shared: Any
    ) -> None:
        self._compile, self._key, self._function, self._shared = compile, key, function, shared
        self._runners: dict[tuple[Placement, bool], Callable[[list[Any]], Any]] = {}

    def __call__(self, blocks: Iterable[Any]) -> Iterator[Any]:
        """Each block's result, as NumPy arrays."""
        placement, blocks = get_placement(), iter(blocks)
        if len(placement.devices) == 1 or placement.plate_size:
            placements, count = [placement], 1
        elif on_accelerator():
            placements, count = [placement], len(placement.devices)
        else:
            placements, count = [Placement((device,)) for device in placement.devices], 1
        running: deque[tuple[int, int, Any]] = deque()
        for current in cycle(placements):
            if not (group := list(islice(blocks, count))):
                break
            check_deadline()
            with use_placement(current), jax.enable_x64(True), jax.core.eval_context():
                running.append((len(group), count, self._get_runner(current, group)(group)))
            if len(running) == _MAX_IN_FLIGHT * len(placements):
                yield from _fetch_results(*running.popleft())
        for started in running:
            yield from _fetch_results(*started)

    def run_resident(self, block: Any) -> Any:
        """Return the result for one block, which may be on the device, and leave it there."""
        check_deadline()
        with jax.enable_x64(True), jax.core.eval_context():
            return self._get_runner(get_placement(), [block])([block])

    def over_rows(self, arrays: Any, max_rows: int) -> Any:
        """The result for arrays whose first axes run over independent rows, as its own do.

        Each device gets an equal share of the rows, in blocks of at most `max_rows`.
        """
        placement, rows = get_placement(), len(jax.tree.leaves(arrays)[0])
        devices = 1 if placement.plate_size else len(placement.devices)
        width = math.ceil(rows / (devices * math.ceil(rows / (devices * max_rows))))
        indices = np.arange(math.ceil(rows / width) * width).reshape(-1, width) % rows
        blocks = [jax.tree.map(operator.itemgetter(own), arrays) for own in indices]
        key = self._key, tuple(leaf.shape for leaf in jax.tree.leaves(blocks[0]))
        results = BlockMap(self._compile, key, self._function, self._shared)(blocks)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *results)

    def _get_runner(self, placement: Placement, group: list[Any]) -> Callable[[list[Any]], Any]:
        if (kind := (placement, len(group) > 1)) not in self._runners:
            self._runners[kind] = (self._compile_for_all if kind[1] else self._compile_for_one)(
                placement, group[0]
            )
        return self._runners[kind]

    def _compile_for_one(self, placement: Placement, block: Any) -> Callable[[list[Any]], Any]:
        executable = compile_for_placement(
            self._compile, self._key, self._function, self._shared, block
        )
        if isinstance(executable, _PlateExecutable):
            shared = executable.put(self._shared)
        else:
            shared = upload(self._shared, _get_first_local_device(placement))
        return lambda group: executable(shared, group[0])

    def _compile_for_all(self, placement: Placement, block: Any) -> Callable[[list[Any]], Any]:
        mesh, count = _get_mesh(placement.devices), len(placement.devices)
        replicated, split = PartitionSpec(), PartitionSpec(_AXIS)

        # Blocks are joined on their own first axis, so that each device sees a block as it is.
        def on_device(shared: Any, own: Any) -> Any:
            return _expand_scalars(self._function(shared, _squeeze_scalars(own)))

        def stack_blocks(group: list[Any]) -> Any:
            padded = map(_expand_scalars, group + group[-1:] * (count - len(group)))
            return jax.tree.map(lambda *parts: np.concatenate(parts), *padded)

        function = jax.shard_map(
            on_device, mesh=mesh, in_specs=(replicated, split), out_specs=split, check_vma=False
        )
        shardings = {"in_shardings": (NamedSharding(mesh, replicated), NamedSharding(mesh, split))}
        shared = upload(self._shared, NamedSharding(mesh, replicated))
        executable = self._compile(
            (self._key, mesh), function, shardings, shared, stack_blocks([block])
        )
        return lambda group: executable(shared, stack_blocks(group))


def _fetch_results(count: int, device_count: int, results: Any) -> list[Any]:
    """The results of `count` blocks that were run together on `device_count` devices."""
    arrays, structure = jax.tree.flatten(jax.tree.map(np.asarray, results))
    if count == 1:
        return [jax.tree.unflatten(structure, arrays)]
    parts = [np.split(array, device_count) for array in arrays]
    return [
        _squeeze_scalars(jax.tree.unflatten(structure, [part[i] for part in parts]))
        for i in range(count)
    ]


class _Scalar(NamedTuple):
    """A scalar with an axis of length one, along which it can be joined to others."""

    array: Any


def _expand_scalars(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if x.ndim else _Scalar(x[None]), tree)


def _squeeze_scalars(tree: Any) -> Any:
    def is_scalar(part: Any) -> bool:
        return isinstance(part, _Scalar)

    return jax.tree.map(
        lambda x: x.array.reshape(()) if is_scalar(x) else x, tree, is_leaf=is_scalar
    )


class _PlateExecutable:
    """An executable whose data are sharded along a plate. XLA propagates the sharding.

    All hosts call it in step with the same values, and each gets all of the results.
    """

    def __init__(
        self,
        compile: Compile,
        key: Hashable,
        function: Callable[..., Any],
        arguments: Any,
        placement: Placement,
    ) -> None:
        self._mesh, self._size = _get_mesh(placement.devices), placement.plate_size

        def constrained_function(*given: Any) -> Any:
            token = _plate_sharding.set(self._get_sharding)
            try:
                return function(*shard_along_plate(given))
            finally:
                _plate_sharding.reset(token)

        shardings = {"out_shardings": NamedSharding(self._mesh, PartitionSpec())}
        self._executable = compile(
            (key, placement), constrained_function, shardings, *self.put(arguments)
        )

    def __call__(self, *arguments: Any) -> Any:
        results = self._executable(*self.put(arguments))
        return jax.tree.map(lambda x: x.addressable_data(0), results)

    def put(self, arrays: Any) -> Any:
        """Send each device its part of the arrays."""
        return jax.tree.map(self._put, arrays)

    def _put(self, array: Any) -> jax.Array:
        # Only inside a program can an axis be split into unequal parts.
        is_even = self._size is not None and self._size % self._mesh.size == 0
        sharding = (
            self._get_sharding(array) if is_even else NamedSharding(self._mesh, PartitionSpec())
        )
        if isinstance(array, jax.Array) and array.sharding == sharding:
            return array
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        parts = sharding.addressable_devices_indices_map(array.shape).items()
        shards = [jax.device_put(array[index or ()], device) for device, index in parts]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)

    def _get_sharding(self, array: Any) -> NamedSharding:
        shape = array.shape
        axes = [*[None] * shape.index(self._size), _AXIS] if self._size in shape else []
        return NamedSharding(self._mesh, PartitionSpec(*axes))


def _get_first_local_device(placement: Placement) -> Any:
    return next(d for d in placement.devices if d.process_index == d.client.process_index())


@functools.cache
def _get_mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,))
