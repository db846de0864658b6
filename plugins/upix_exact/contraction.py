"""Sliced contraction of a tensor network: its log partition function, marginals and samples."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from upix.api import Meter, log_sum, normalised
from upix_exact.elimination import Schedule, choose_cutset, propagate_belief, sample_step
from upix_exact.grids import Variables
from upix_exact.network import TensorNetwork

# Nominal nanoseconds per bucket entry and per elimination step.
_COST_PER_ENTRY, _COST_PER_STEP = 10.0, 30_000.0


class Solution(NamedTuple):
    #: Joint draws: variables × draws.
    states: np.ndarray
    #: The marginal distribution of each variable that has more than one value.
    marginals: dict[int, np.ndarray]
    #: The joint distribution of each query's variables.
    query_marginals: list[np.ndarray]


class Contraction:
    """Variable elimination with no bucket of over `memory` entries. Tables must be clamped."""

    def __init__(
        self, network: TensorNetwork, memory: int, queries: Sequence[Variables] = ()
    ) -> None:
        self.network = network
        buckets = (network.find_order(queries) if queries else network.order).buckets
        sliced, self.work = choose_cutset(buckets, network.sizes, memory, network.max_work)
        if self.work > network.max_work:
            raise network.make_size_error(self.work)
        stacks = [*network.stacks, *([query] for query in queries)]
        self._schedule = Schedule(stacks, buckets, network.sizes, sliced)
        # A query is a unit factor, whose belief is the marginal of its variables.
        self._query_tables = [np.zeros((*(network.sizes[v] for v in q), 1, 1)) for q in queries]

    def compute_log_z(self, tables: Sequence[np.ndarray], meter: Meter) -> float:
        return float(log_sum(self._compute_slice_log_z(tables, meter)))

    def solve(
        self, tables: Sequence[np.ndarray], count: int, meter: Meter, rng: np.random.Generator
    ) -> Solution:
        """Return `count` joint samples and the exact marginals. Z must be positive."""
        schedule, sizes = self._schedule, self.network.sizes
        log_z = self._compute_slice_log_z(tables, meter) if schedule.sliced else np.zeros(1)
        weights = normalised(log_z)
        offsets = np.cumsum([0, *rng.multinomial(count, weights)])
        slices, indices = list(self._iterate_slices()), np.flatnonzero(weights)

        def add_slice(totals: Any) -> Any:
            meter.charge(0.0)
            position, states, marginals, query_beliefs = copy.deepcopy(totals)
            index, fixed = indices[position], slices[indices[position]]
            _, messages = schedule.forward([*tables, *self._query_tables], fixed)
            samples = states[:, offsets[index] : offsets[index + 1]]
            # A message's belief is the marginal of its scope, times the weight of the slice.
            beliefs = query_beliefs | {
                stack: np.full(message.shape, weights[index] * (message.ndim == 2))
                for stack, message in enumerate(messages)
                if stack >= len(tables) + len(query_beliefs)
            }
            for stack, step, conditional in schedule.iterate_conditionals(messages, fixed):
                sample_step(step, conditional, samples, rng)
                belief = conditional * beliefs.pop(stack)
                propagate_belief(step, belief, beliefs, fixed)
                sums = belief.reshape(len(belief), -1, len(step.scopes)).sum(axis=1)
                for variable, column in zip(step.scopes[:, 0].tolist(), sums.T, strict=True):
                    marginals[variable][fixed.get(variable, 0) :][: len(column)] += column
            for variable, state in fixed.items():
                samples[variable] = state
            return position + 1, states, marginals, query_beliefs

        zeros = (
            np.zeros((len(sizes), count), np.int32),
            {v: np.zeros(size) for v, size in enumerate(sizes) if size > 1},
            dict(enumerate(self._query_tables, len(tables))),
        )
        _, states, marginals, query_beliefs = meter.run_while(
            lambda totals: totals[0] < len(indices), add_slice, (0, *zeros), rng
        )
        if schedule.sliced:
            states = states[:, rng.permutation(count)]
        self.network.decode(states)
        for variable, bits in self.network.bits.items():
            marginals[variable] = np.diff([marginals[bit][1] for bit in bits]).clip(0)
        return Solution(states, marginals, [x[..., 0, 0] for x in query_beliefs.values()])

    def _iterate_slices(self) -> Iterator[dict[int, int]]:
        sliced = self._schedule.sliced
        for states in itertools.product(*(range(self.network.sizes[v]) for v in sliced)):
            yield dict(zip(sliced, states, strict=True))

    def _compute_slice_log_z(self, tables: Sequence[np.ndarray], meter: Meter) -> np.ndarray:
        slices = list(self._iterate_slices())
        step_cost = _COST_PER_STEP * len(self._schedule.steps)

        def add_slice(log_z: np.ndarray) -> np.ndarray:
            meter.charge(_COST_PER_ENTRY * self.work / len(slices) + step_cost)
            value, _ = self._schedule.forward([*tables, *self._query_tables], slices[len(log_z)])
            return np.append(log_z, value)

        return meter.run_while(lambda log_z: len(log_z) < len(slices), add_slice, np.empty(0))
