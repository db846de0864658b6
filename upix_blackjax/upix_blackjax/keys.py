"""JAX keys based on SplitMix64 (Steele, Lea and Flood 2014), which compile faster than Threefry."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from upix.api import Array, split_mix


def _generate_bits(key: Array, counters: Array) -> Array:
    return split_mix(key[0].astype(jnp.uint64) << 32 | key[1].astype(jnp.uint64), counters)


def _split_words(words: Array) -> Array:
    return jnp.stack([words >> 32, words], axis=-1).astype(jnp.uint32)


def _create_counters(shape: tuple[int, ...], offset: int) -> Array:
    """Return the counters equal to `offset` modulo 3: 0 is for split, 1 for fold_in, 2 for bits."""
    return 3 * jax.lax.iota(jnp.uint64, math.prod(shape)).reshape(shape) + offset


_SPLIT_MIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _split_words(seed.astype(jnp.uint64)),
    split=lambda key, shape: _split_words(_generate_bits(key, _create_counters(shape, 0))),
    fold_in=lambda key, data: _split_words(
        _generate_bits(key, 3 * jnp.asarray(data, jnp.uint64) + 1)
    ),
    random_bits=lambda key, bits, shape: _generate_bits(key, _create_counters(shape, 2)).astype(
        f"uint{bits}"
    ),
    name="upix_split_mix",
    tag="mix",
)


def create_key(key_data: Array) -> jax.Array:
    """Return the key for `key_data`, two random 32-bit words."""
    return jax.random.wrap_key_data(key_data, impl=_SPLIT_MIX)
