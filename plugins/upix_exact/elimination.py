"""Bucket elimination (Dechter 1999) in log space, vectorized over isomorphic buckets.

A *stack* holds factors of one shape. Its table has one axis per variable of a factor, then a factor
axis, and in NumPy a trailing batch axis.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from upix.api import Array
from upix_exact.grids import Variables
from upix_exact.ordering import count_entries
from upix_numerics import split_rows

#: A finite substitute for log 0, so that no difference or gradient is NaN.
LOG_ZERO = -1e200


class BucketInput(NamedTuple):
    """Factors of one stack that enter a step. `members` has one column per bucket."""

    stack: int
    #: The axis of the bucket for each axis of a factor.
    axes: tuple[int, ...]
    #: For each axis of a factor, its variable if that is sliced, else -1.
    sliced: tuple[int, ...]
    members: np.ndarray


class Step(NamedTuple):
    """Isomorphic buckets, one per row of `scopes`. Each eliminates its first variable."""

    scopes: np.ndarray
    shape: tuple[int, ...]
    sources: list[BucketInput]


def clamp_finite(table: Array, xp: Any = np) -> Array:
    """Return `table` with NaN and infinities replaced by `LOG_ZERO`."""
    return xp.where(xp.abs(table) < -LOG_ZERO, table, LOG_ZERO)


def choose_cutset(
    buckets: Sequence[Variables], sizes: Sequence[int], memory: int, max_work: float
) -> tuple[list[int], int]:
    """Return variables to condition on so that buckets fit in `memory`, and the total work."""
    sliced: list[int] = []
    sizes, slice_count = list(sizes), 1
    while True:
        entries = [count_entries(bucket, sizes) for bucket in buckets]
        # Messages are stored for the backward pass, but only one bucket is held at a time.
        stored = sum(n // sizes[b[0]] for n, b in zip(entries, buckets, strict=True) if n > 64)
        work = slice_count * sum(entries)
        if max(*entries, stored // 4, 0) <= memory or work > max_work:
            return sliced, work
        usage: Counter[int] = Counter()
        for bucket, size in zip(buckets, entries, strict=True):
            usage.update({variable: size for variable in bucket if sizes[variable] > 1})
        sliced.append(variable := usage.most_common(1)[0][0])
        slice_count, sizes[variable] = slice_count * sizes[variable], 1


class Schedule:
    """The steps that eliminate every variable of `stacks`, each a list of factor scopes.

    The `sliced` variables are conditioned on; each call takes their values in `fixed`.
    """

    def __init__(
        self,
        stacks: Sequence[Sequence[Variables]],
        buckets: list[Variables],
        sizes: Sequence[int],
        sliced: Sequence[int] = (),
    ) -> None:
        self.sliced, self._input_count = list(sliced), len(stacks)
        sizes = [1 if variable in sliced else size for variable, size in enumerate(sizes)]
        position = {bucket[0]: index for index, bucket in enumerate(buckets)}
        pending: defaultdict[int, list[tuple[int, int, Variables]]] = defaultdict(list)

        def assign_to_buckets(stack: int, scopes: Sequence[Variables]) -> None:
            for member, scope in enumerate(scopes):
                if scope:
                    pending[min(scope, key=position.__getitem__)].append((stack, member, scope))

        for stack, scopes in enumerate(stacks):
            assign_to_buckets(stack, scopes)
        self._scalar_stacks = [stack for stack, scopes in enumerate(stacks) if not scopes[0]]
        self.steps: list[Step] = []
        for level in _group_by_depth(buckets, position):
            batches: defaultdict[Any, list[tuple[Variables, list[list[int]]]]] = defaultdict(list)
            for bucket in level:
                inputs: defaultdict[Any, list[int]] = defaultdict(list)
                for stack, member, scope in pending.pop(bucket[0], ()):
                    fixed = tuple([v if v in sliced and stack < len(stacks) else -1 for v in scope])
                    inputs[stack, tuple(map(bucket.index, scope)), fixed].append(member)
                keys = sorted(inputs)
                signature = tuple([sizes[v] for v in bucket]), *((k, len(inputs[k])) for k in keys)
                batches[signature].append((bucket, [inputs[key] for key in keys]))
            for (shape, *specs), group in batches.items():
                for chunk in split_rows(len(group), math.prod(shape)):
                    scopes, members = zip(*group[chunk], strict=True)
                    columns = zip(specs, zip(*members, strict=True), strict=True)
                    sources = [BucketInput._make((*key, np.array(x).T)) for (key, _), x in columns]
                    stack = len(stacks) + len(self.steps)
                    assign_to_buckets(stack, [s[1:] for s in scopes])
                    self._scalar_stacks += [stack] * (len(shape) == 1)
                    self.steps.append(Step(np.array(scopes), shape, sources))

    def forward(
        self, tables: Sequence[Array], fixed: Mapping[int, int], xp: Any = np
    ) -> tuple[Array, list[Array]]:
        """Run the forward pass. Return log Z, and `tables` followed by each step's message.

        NumPy tables must be clamped. In JAX each bucket is clamped, where the operation fuses.
        """
        tables = list(tables)
        for step in self.steps:
            joint = _multiply_factors(step, tables, fixed)
            joint = joint if xp is np else clamp_finite(joint, xp)
            shift = (joint if xp is np else jax.lax.stop_gradient(joint)).max(axis=0)
            tables.append(xp.log(xp.exp(joint - shift).sum(axis=0)) + shift)
        total = sum((tables[stack].sum(axis=0) for stack in self._scalar_stacks), 0.0)
        return xp.where(total > LOG_ZERO / 2, total, -np.inf), tables

    def iterate_conditionals(
        self, tables: Sequence[np.ndarray], fixed: Mapping[int, int]
    ) -> Iterator[tuple[int, Step, np.ndarray]]:
        """Yield each step, last first, with its stack and p(eliminated variable | separator)."""
        for stack, step in reversed(list(enumerate(self.steps, self._input_count))):
            yield stack, step, np.exp(_multiply_factors(step, tables, fixed) - tables[stack])


def sample_step(
    step: Step, conditional: np.ndarray, states: np.ndarray, rng: np.random.Generator
) -> None:
    """Sample the variables of `step` into `states` (variables × draws) by inverse CDF.

    Later variables must be sampled already. `conditional` has a batch size of 1 or one per draw.
    """
    count, batch = conditional.shape[-2:]
    cdf = conditional.cumsum(axis=0).ravel()
    stride = len(cdf) // step.shape[0]
    column = np.zeros((count, states.shape[1]), states.dtype)
    for size, variables in zip(step.shape[1:], step.scopes.T[1:], strict=True):
        if size > 1:
            column *= size
            column += states[variables]
    column = (column.astype(np.intp) * count + np.arange(count)[:, None]) * batch + np.arange(batch)
    last = step.shape[0] - 1
    threshold = rng.random((count, states.shape[1])) * cdf[last * stride + column]
    index = np.zeros(threshold.shape, np.intp)
    for power in reversed(range(last.bit_length())):
        probe = np.minimum(index + (2**power - 1), last)
        index += (cdf[probe * stride + column] <= threshold) << power
    states[step.scopes[:, 0]] = np.minimum(index, last)


def propagate_belief(
    step: Step, belief: np.ndarray, beliefs: Mapping[int, np.ndarray], fixed: Mapping[int, int]
) -> None:
    """Marginalize `belief` onto the scope of each input factor and add it to `beliefs`."""
    for source in step.sources:
        if source.stack in beliefs:
            others = tuple(axis for axis in range(len(step.shape)) if axis not in source.axes)
            ranks = np.argsort(np.argsort(source.axes))
            marginal = belief.sum(axis=others).transpose(*ranks, -2, -1)
            index: Any = (*_get_slice_index(source, fixed), source.members)
            beliefs[source.stack][index] += marginal[..., None, :, :]


def _group_by_depth(buckets: list[Variables], position: dict[int, int]) -> list[list[Variables]]:
    """Group buckets by depth in the bucket tree, so that a group needs only earlier messages."""
    depths: defaultdict[int, int] = defaultdict(int)
    levels: defaultdict[int, list[Variables]] = defaultdict(list)
    for bucket in buckets:
        levels[depth := depths[bucket[0]]].append(bucket)
        if len(bucket) > 1:
            parent = min(bucket[1:], key=position.__getitem__)
            depths[parent] = max(depths[parent], depth + 1)
    return [levels[depth] for depth in sorted(levels)]


def _get_slice_index(source: BucketInput, fixed: Mapping[int, int]) -> list[slice]:
    return [slice(None) if v < 0 else slice(fixed[v], fixed[v] + 1) for v in source.sliced]


def _multiply_factors(step: Step, tables: Sequence[Array], fixed: Mapping[int, int]) -> Array:
    parts = []
    for source in step.sources:
        rank, (repeats, count) = len(source.axes), source.members.shape
        index = _get_slice_index(source, fixed)
        table = take_factors(tables[source.stack], index, source.members.ravel())
        batch_shape = table.shape[rank + 1 :]
        if repeats > 1:
            table = table.reshape(*table.shape[:rank], repeats, count, *batch_shape).sum(axis=rank)
        table = table.transpose(*np.argsort(source.axes).tolist(), *range(rank, table.ndim))
        shape = [size if axis in source.axes else 1 for axis, size in enumerate(step.shape)]
        parts.append(table.reshape(*shape, count, *batch_shape))
    # Add small tables first, so that few additions have the full size.
    first, *others = sorted(parts, key=lambda part: part.size)
    return sum(others, first)


def take_factors(table: Array, index: Sequence[Any], members: np.ndarray) -> Array:
    """Return `table[*index, members]`, by a slice if possible: a gather's gradient is slow."""
    first, last = int(members[0]), int(members[-1])
    stride = int(members[1]) - first if len(members) > 1 else 1
    if stride > 0 and (len(members) < 3 or (np.diff(members) == stride).all()):
        return table[(*index, slice(first, last + 1, stride))]
    table = table[tuple(index)]
    return table[(*[slice(None)] * sum(isinstance(part, slice) for part in index), members)]
