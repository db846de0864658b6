"""Random streams that follow from a seed."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np


def create_generator(*entropy: int) -> np.random.Generator:
    """Return the random generator seeded by `entropy`. Other numbers give an independent one."""
    return np.random.Generator(np.random.SFC64(entropy))


def draw_jax_key(rng: np.random.Generator) -> jax.Array:
    words: Any = rng.integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def convert_seed(seed: Any) -> tuple[int, ...]:
    """Return `seed`, an int or a JAX key, as a tuple of ints."""
    if isinstance(seed, int | np.integer) and seed >= 0:
        return (int(seed),)
    if isinstance(seed, jax.Array) and (seed.shape == (2,) or not isinstance(seed.dtype, np.dtype)):
        return tuple(np.asarray(jax.random.key_data(seed)).ravel().tolist())
    raise TypeError(f"seed must be a non-negative int or a JAX key, not {seed!r}")
