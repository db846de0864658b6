"""The sweeps as one compiled loop, and what that costs.

A CPU runs blocks of ladders in threads. An accelerator runs one block, where that is cheaper.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from upix.api import (
    TracedBackend,
    compiled,
    fetch,
    on_accelerator,
    place_on_host,
    run_cache,
    split_mix,
)
from upix_jumps.tempered.family import Traceable
from upix_jumps.tempered.kernel import STEPS_PER_SWEEP, Chains, Kernel, Statistics

# In nominal nanoseconds: compiling the moves, and those of each count besides; and the cost of a
# compiled step, fixed and for each column of each row.
MOVES_COST, _BLOCK_COST, _STEP_COST, _ELEMENT_COST = 1.2e9, 8e8, 1e4, 5.0
# On an accelerator a step is some tens of kernel launches, and arithmetic is far cheaper.
_ACCELERATOR_STEP_COST, _ACCELERATOR_ELEMENT_COST = 1e5, 0.1
#: Threads gain nothing on calls of a few milliseconds, so each call does this many strides.
BATCH_LENGTH = 16
_MIN_BLOCK_ROWS, _MAX_BLOCK_COUNT = 96, 8


def estimate_compile_cost(kernel: Kernel, traceable: Traceable) -> float:
    return MOVES_COST + _BLOCK_COST * len(kernel.layout.blocks) + traceable.compile_cost


def estimate_sweep_cost(traceable: Traceable, chains: Chains) -> float:
    """Return the nominal nanoseconds of a compiled sweep, on the cheaper device."""
    return STEPS_PER_SWEEP * min(_estimate_step_costs(traceable, chains))


def count_accelerator_rows(traceable: Traceable, chains: Chains) -> float:
    """Return the rows whose arithmetic takes as long as a step's launches, or 0 on a CPU."""
    if not _prefers_accelerator(traceable, chains):
        return 0.0
    return _ACCELERATOR_STEP_COST / _estimate_accelerator_row_cost(traceable, chains)


def _estimate_accelerator_row_cost(traceable: Traceable, chains: Chains) -> float:
    return _ACCELERATOR_ELEMENT_COST * chains.quantiles.shape[1] + traceable.device_row_cost


def _estimate_step_costs(traceable: Traceable, chains: Chains) -> tuple[float, float]:
    """Return the cost of a compiled step on two cores, and on the accelerator if there is one."""
    row_count, width = chains.quantiles.shape
    cpu_cost = _STEP_COST + row_count * (_ELEMENT_COST * width + traceable.row_cost) / 2
    arithmetic_cost = row_count * _estimate_accelerator_row_cost(traceable, chains)
    return cpu_cost, _ACCELERATOR_STEP_COST + arithmetic_cost if on_accelerator() else math.inf


def _prefers_accelerator(traceable: Traceable, chains: Chains) -> bool:
    cpu_cost, accelerator_cost = _estimate_step_costs(traceable, chains)
    return accelerator_cost < cpu_cost


def run_compiled_sweeps(
    kernel: Kernel,
    traceable: Traceable,
    arguments: tuple[Any, Any, Any],
    chains: Chains,
    sweep_count: int,
    rng: np.random.Generator,
) -> list[tuple[Chains, Statistics]]:
    """Return what `BATCH_LENGTH` calls of `Kernel.run_sweeps` in turn would give.

    The blocks, and so the result, do not depend on the number of cores.
    """
    row_count, rung_count = len(chains.log_weight), len(arguments[1])
    max_count = int(np.clip(row_count // _MIN_BLOCK_ROWS, 2, _MAX_BLOCK_COUNT))
    is_accelerated = _prefers_accelerator(traceable, chains)
    max_count = 1 if is_accelerated else max_count
    block_count = int(np.gcd(row_count // rung_count, 1 << max_count.bit_length() - 1))
    blocks = map(Chains._make, zip(*(np.split(x, block_count) for x in chains), strict=True))
    seeds = rng.integers(2**64, size=block_count, dtype=np.uint64)
    calls = [
        (seed, *arguments, block, np.array(sweep_count))
        for seed, block in zip(seeds, blocks, strict=True)
    ]
    shapes = tuple(np.shape(x) for x in jax.tree.leaves(calls[0]))
    key = traceable.key, tuple(kernel.variant_keys), shapes, is_accelerated
    executables = _get_executables()
    if key not in executables:
        function = functools.partial(_run_traced, kernel, traceable)
        with nullcontext() if is_accelerated else place_on_host():
            executables[key] = compiled(None, function, *calls[0], sampler=not is_accelerated)
    executable = executables[key]

    def run_block(call: tuple[Any, ...]) -> Any:
        with jax.enable_x64(True):
            return fetch(executable(*call))

    with ThreadPoolExecutor(min(block_count, os.cpu_count() or 1)) as pool:
        stacked = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *pool.map(run_block, calls))
    chains, statistics = stacked
    return list(zip(map(Chains, *chains), map(Statistics, *statistics), strict=True))


def _run_traced(kernel: Kernel, traceable: Traceable, seed: Any, *arguments: Any) -> Any:
    tables, betas, step_sizes, start, sweep_count = arguments

    def run_stride(chains: Chains, index: Any) -> Any:
        backend = TracedBackend(split_mix(seed, index))
        result = kernel.run_sweeps(
            traceable.density, tables, betas, step_sizes, chains, sweep_count, backend
        )
        return result[0], result

    return jax.lax.scan(run_stride, start, np.arange(BATCH_LENGTH))[1]


@run_cache(1)
def _get_executables() -> dict[Hashable, Callable[..., Any]]:
    """The compiled loops hold the model's data, and so last for one run."""
    return {}
