"""Sending arrays to devices, with one copy of a model's data for all programs that read them."""

from __future__ import annotations

import weakref
from typing import Any

import jax
import numpy as np

from upix.devices.placement import on_accelerator

# Below this size an upload takes less time than a dispatch.
_MIN_CACHED_BYTES = 2**16
# By the `id` of a host array and the destination. An entry is removed with its host array.
_device_copies: dict[tuple[int, Any], jax.Array] = {}


def upload(tree: Any, destination: Any) -> Any:
    """Return `jax.device_put(tree, destination)`. An accelerator gets a read-only array once."""
    if not on_accelerator():
        return jax.device_put(tree, destination)
    return jax.tree.map(lambda leaf: _upload_array(leaf, destination), tree)


def _upload_array(array: Any, destination: Any) -> jax.Array:
    is_large = isinstance(array, np.ndarray) and array.nbytes >= _MIN_CACHED_BYTES
    if not is_large or array.flags.writeable or not array.flags.owndata:
        return jax.device_put(array, destination)
    if (key := (id(array), destination)) not in _device_copies:
        # JAX may keep a reference to its argument, which would keep the entry alive.
        _device_copies[key] = jax.device_put(array.copy(), destination)
        weakref.finalize(array, _device_copies.pop, key, None)
    return _device_copies[key]
