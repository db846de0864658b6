"""Random numbers and control flow for kernels, so that one kernel runs on the host and compiled.

A population stepped from the host needs no sampler compiled. A long chain, or an accelerator,
needs the whole loop compiled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from upix.sampling.target import Array
from upix.seeds import draw_jax_key

_SPLIT_MIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


class Backend(Protocol):
    """The operations that differ between NumPy and traced JAX code.

    A loop body or a branch gets a backend of its own, and must draw from that one.
    """

    #: The array namespace: `numpy` or `jax.numpy`.
    xp: Any

    def normal(self, *shape: int) -> Array:
        """Return independent N(0, 1) draws."""

    def uniform(self, *shape: int) -> Array:
        """Return independent draws from the unit interval."""

    def gamma(self, concentration: float, *shape: int) -> Array:
        """Return independent Gamma(`concentration`, 1) draws."""

    def key(self) -> jax.Array:
        """Return a fresh JAX key, for code that draws its own numbers."""

    def categorical(self, logits: Array) -> Array:
        """Return an index i along the first axis, with probability proportional to exp(logitsᵢ)."""
        return self.xp.argmax(logits - self.xp.log(-self.xp.log(self.uniform(*logits.shape))), 0)

    def set_item(self, array: Array, index: Any, value: Array) -> Array:
        """Return `array` with `value` at `index`. On the host it is modified in place."""

    def fori_loop[Carry](
        self, count: Any, body: Callable[[Any, Carry, Backend], Carry], carry: Carry
    ) -> Carry:
        """Return `carry` after `carry = body(index, carry, backend)` for each index < `count`."""

    def while_loop[Carry](
        self, test: Callable[[Carry], Any], body: Callable[[Carry, Backend], Carry], carry: Carry
    ) -> Carry:
        """Return `carry` after `carry = body(carry, backend)` while `test(carry)`."""

    def switch[T](self, index: Any, branches: Sequence[Callable[[Backend], T]]) -> T:
        """Return `branches[index](backend)`. All branches return arrays of the same shapes."""

    def cond[T](
        self, predicate: Any, if_true: Callable[[Backend], T], if_false: Callable[[Backend], T]
    ) -> T:
        """Return the result of the branch that the scalar `predicate` selects."""
        return self.switch(1 * predicate, [if_false, if_true])


class HostBackend(Backend):
    """NumPy arrays and Python control flow, with random numbers from `rng`."""

    xp: Any = np

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape)

    def uniform(self, *shape: int) -> Array:
        return self.rng.random(shape)

    def gamma(self, concentration: float, *shape: int) -> Array:
        return self.rng.standard_gamma(concentration, shape)

    def key(self) -> jax.Array:
        return draw_jax_key(self.rng)

    def set_item(self, array: Array, index: Any, value: Array) -> Array:
        array[index] = value
        return array

    def fori_loop(self, count: Any, body: Callable[..., Any], carry: Any) -> Any:
        for index in range(int(count)):
            carry = body(index, carry, self)
        return carry

    def while_loop(self, test: Callable[[Any], Any], body: Callable[..., Any], carry: Any) -> Any:
        while test(carry):
            carry = body(carry, self)
        return carry

    def switch(self, index: Any, branches: Sequence[Callable[..., Any]]) -> Any:
        return branches[index](self)


class TracedBackend(Backend):
    """JAX arrays and control flow, with random numbers that follow from one uint64 `seed`.

    Each use of `jax.random` compiles to a loop of its own on a CPU, which is most of a small
    sampler. The n-th number of a SplitMix64 stream is a few fused operations.
    """

    xp: Any = jnp

    def __init__(self, seed: Array) -> None:
        self._seed, self._word_count = seed, 0

    def _draw_words(self, *shape: int) -> Array:
        first, self._word_count = self._word_count, self._word_count + math.prod(shape)
        counters = jax.lax.iota(jnp.uint64, math.prod(shape)).reshape(shape) + np.uint64(first)
        return split_mix(self._seed, counters)

    def uniform(self, *shape: int) -> Array:
        return ((self._draw_words(*shape) >> 12).astype(jnp.int64) + 0.5) * 2.0**-52

    def normal(self, *shape: int) -> Array:
        radius = jnp.sqrt(-2 * jnp.log(self.uniform(*shape)))
        return radius * jnp.cos(2 * np.pi * self.uniform(*shape))

    def gamma(self, concentration: Any, *shape: int) -> Array:
        """Marsaglia and Tsang (2000) at concentration + 1, scaled back by a uniform's root."""
        center = concentration + 2 / 3

        def attempt(draws: Array, backend: Backend) -> Array:
            noise = backend.normal(*shape)
            cube = (1 + noise / jnp.sqrt(9 * center)) ** 3
            log_acceptance = noise**2 / 2 + center * (1 - cube + jnp.log(cube))
            is_accepted = jnp.log(backend.uniform(*shape)) < log_acceptance
            # An invalid concentration ends the loop with NaN.
            is_done = is_accepted | ~jnp.isfinite(cube + center)
            return jnp.where((draws == 0) & is_done, center * cube, draws)

        draws = self.while_loop(lambda draws: (draws == 0).any(), attempt, jnp.zeros(shape))
        return draws * self.uniform(*shape) ** (1 / concentration)

    def key(self) -> jax.Array:
        return jax.random.wrap_key_data(self._draw_words(2).astype(jnp.uint32), impl="threefry2x32")

    def set_item(self, array: Array, index: Any, value: Array) -> Array:
        return array.at[index].set(value)

    def fori_loop(self, count: Any, body: Callable[..., Any], carry: Any) -> Any:
        seed = self._draw_words()

        def step(index: Any, carry: Any) -> Any:
            return body(index, carry, TracedBackend(split_mix(seed, index)))

        return jax.lax.fori_loop(0, count, step, carry)

    def while_loop(self, test: Callable[[Any], Any], body: Callable[..., Any], carry: Any) -> Any:
        seed = self._draw_words()

        def step(state: tuple[Any, Array]) -> tuple[Any, Array]:
            return body(state[0], TracedBackend(split_mix(seed, state[1]))), state[1] + 1

        return jax.lax.while_loop(lambda state: test(state[0]), step, (carry, 0))[0]

    def switch(self, index: Any, branches: Sequence[Callable[..., Any]]) -> Any:
        seeded = [lambda seed, branch=branch: branch(TracedBackend(seed)) for branch in branches]
        return jax.lax.switch(index, seeded, self._draw_words())


@jax.jit
def split_mix(seed: Array, counters: Array) -> Array:
    """Return the 64-bit words at `counters` in the stream of `seed` (Steele et al. 2014)."""
    word = seed + counters.astype(jnp.uint64) * _SPLIT_MIX_INCREMENT
    word = (word ^ (word >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> 27)) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> 31)
