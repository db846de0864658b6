"""Likelihood weighting of whole runs (Fung and Chang 1989), for loops that end at random.

A run from the prior takes its own path, so one sample serves all SLPs, and no run is lost to a
guard. With N runs and a likelihood of at most B, a region that no run has hit holds about
B / (N Z) of the posterior at most. The estimate counts once that is small, so it needs no search
for modes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from upix.analysis import Fork, add_outputs, run_forward, vectorize_sites
from upix.api import (
    SLP,
    Draws,
    Estimate,
    Meter,
    Path,
    Registry,
    Request,
    TraceGroup,
    Traces,
    Unsuitable,
    Values,
    resample_systematic,
    run_cache,
    validate_slp,
)
from upix.graph import Program, rolled_sum
from upix_estimators import WeightedSample

_FIRST_RUN_COUNT, _MAX_BATCH_ELEMENTS = 4096, 2**22
# The most that one run may contribute to Z, as a fraction of the tolerance.
_MAX_RUN_FRACTION = 1 / 8
# A loop has one path of each length, or a few if branches follow it. A tree has far more.
_MAX_PATHS_PER_LENGTH = 4
# In nominal nanoseconds: one call, one NumPy call on a population, and one element that it draws.
_CALL_COST, _SITE_COST, _ELEMENT_COST = 1e9, 20_000.0, 20.0
_CHAIN_COUNT, _RUN = 4, "run"


class _Runs(NamedTuple):
    """The runs of one batch that ended in `path`: their indexes among all runs, and latents."""

    path: Path
    indexes: np.ndarray
    values: Values


@dataclass(frozen=True)
class ForwardState:
    #: The weights of all runs. Its only value is the index of each stored run.
    sample: WeightedSample = field(default_factory=WeightedSample)
    runs: tuple[_Runs, ...] = field(default=(), repr=False)
    #: The highest bound on the log likelihood, of the paths taken and those one decision away.
    log_bound: float = -math.inf
    validated_names: frozenset[str] = frozenset()
    element_count: int = 0
    effort: float = 0.0

    def count_required_runs(self, tolerance: float) -> float:
        """Return the number of runs at which the bound is small enough to trust the estimate."""
        log_ratio = self.log_bound - self.sample.log_mean_weight
        return float(np.exp(log_ratio)) / (_MAX_RUN_FRACTION * tolerance)

    def estimate_total_runs(self, tolerance: float) -> float:
        for_draws = self.sample.count * 0.25 / tolerance**2 / self.sample.effective_size
        return max(for_draws, self.count_required_runs(tolerance))

    def estimate_total_cost(self, tolerance: float) -> float:
        run_cost = _ELEMENT_COST * self.element_count / self.sample.count
        return run_cost * self.estimate_total_runs(tolerance)


@dataclass(frozen=True)
class LikelihoodWeighting:
    """A `TraceSampler` of independent runs from the prior.

    It raises `Unsuitable` once it expects to cost more than `max_cost` nominal nanoseconds, or if a
    run fails or is cut, or the paths form a tree.
    """

    max_cost: float = math.inf

    def sample(
        self, slp: SLP, state: ForwardState | None, request: Request
    ) -> tuple[ForwardState, Estimate]:
        meter, rng, tolerance = request.meter(), request.rng(), request.tolerance
        state = self._add_runs(slp.registry, state or ForwardState(), tolerance, meter, rng)
        while meter.cost < _CALL_COST and state.sample.count < state.estimate_total_runs(tolerance):
            state = self._add_runs(slp.registry, state, tolerance, meter, rng)
        state = replace(state, effort=state.effort + meter.cost)
        evidence, sample = state.sample.estimate_evidence(), state.sample
        is_trusted = sample.count >= state.count_required_runs(tolerance)
        # Systematic resampling adds a variance of at most 1/4 to the count of each stored run.
        size = 1 / (1 / sample.effective_size + 1 / (16 * len(sample.log_weights)))
        return state, Estimate(
            evidence.log_evidence,
            evidence.log_evidence_se,
            size,
            state.effort,
            None if is_trusted else state.log_bound,
            {"method": "likelihood weighting", "run_count": sample.count},
        )

    def is_suitable(self, registry: Registry, request: Request) -> bool:
        """Return whether a first batch of runs predicts a cost of at most `max_cost`."""
        arguments = request.tolerance, request.meter(), request.rng()
        try:
            self._add_runs(registry, ForwardState(), *arguments)
        except Unsuitable:
            return False
        return True

    def get_traces(self, slp: SLP, state: ForwardState) -> Traces:
        stored = state.sample.draws()
        draw_count = _CHAIN_COUNT * math.ceil(2 * len(stored.weights) / _CHAIN_COUNT)
        rows = resample_systematic(
            stored.weights, draw_count, np.random.default_rng(state.sample.count)
        )
        # In the order of the runs, so that copies are adjacent and batches are independent.
        drawn = np.sort(stored.values[_RUN][rows])
        by_path: defaultdict[Path, list[_Runs]] = defaultdict(list)
        for runs in state.runs:
            by_path[runs.path].append(runs)
        groups = []
        for path, parts in by_path.items():
            indexes = np.concatenate([part.indexes for part in parts])
            if (positions := np.flatnonzero(np.isin(drawn, indexes))).size:
                rows, leaf = np.searchsorted(indexes, drawn[positions]), slp.registry.follow(path)
                values = {
                    name: np.concatenate([part.values[name] for part in parts])[rows]
                    for name in parts[0].values
                }
                draws = add_outputs(leaf, Draws(values, np.full(len(rows), 1 / len(rows))))
                groups.append(TraceGroup(path, leaf.label, positions, draws.values))
        return Traces(groups, _CHAIN_COUNT, draw_count)

    def _add_runs(
        self,
        registry: Registry,
        state: ForwardState,
        tolerance: float,
        meter: Meter,
        rng: np.random.Generator,
    ) -> ForwardState:
        run_count, offset = _FIRST_RUN_COUNT, state.sample.count
        if offset:
            missing_count = state.estimate_total_runs(tolerance) - offset
            max_count = min(8 * offset, _MAX_BATCH_ELEMENTS * offset / state.element_count)
            run_count = max(run_count, int(min(1.1 * missing_count, max_count)))
        batch = dict(_run_paths(registry, run_count, rng))
        log_weights, element_count = np.empty(run_count), state.element_count
        for slp, runs in batch.items():
            log_weights[runs.indexes] = _compute_log_likelihood(slp, runs, meter)
            size = len(runs.indexes) + sum(x.size for x in runs.values.values())
            meter.charge(_SITE_COST * len(runs.values) + _ELEMENT_COST * size)
            element_count += size
        sample = state.sample.extend({_RUN: offset + np.arange(run_count)}, log_weights, rng)
        if not sample.effective_size:
            raise Unsuitable("no run from the prior has weight")
        is_stored = np.isin(offset + np.arange(run_count), sample.draws().values[_RUN])
        stored = [
            _Runs(path, offset + indexes[rows], {name: x[rows] for name, x in values.items()})
            for path, indexes, values in batch.values()
            if (rows := np.flatnonzero(is_stored[indexes])).size
        ]
        bounds = map(_bound_log_likelihood, [*batch, *_find_neighbours(list(batch))])
        state = replace(
            state,
            sample=sample,
            runs=(*state.runs, *stored),
            log_bound=max(state.log_bound, *bounds),
            element_count=element_count,
        )
        if not state.estimate_total_cost(tolerance) <= self.max_cost:
            raise Unsuitable("too few runs from the prior have weight")
        return replace(state, validated_names=_validate_runs(batch, state.validated_names))


def _run_paths(
    registry: Registry, run_count: int, rng: np.random.Generator
) -> Iterator[tuple[SLP, _Runs]]:
    lengths = []
    for slp, population in run_forward(registry, run_count, lambda _: None, rng):
        lengths.append(len(slp.path))
        if slp.ending == "truncated" or slp.failure:
            raise Unsuitable(f"a run from the prior fails or is cut in {slp}")
        if len(lengths) > _MAX_PATHS_PER_LENGTH * len(set(lengths)):
            raise Unsuitable("the paths are too many to stage")
        values = {site.name: population.values[site.name] for site in slp.latents}
        yield slp, _Runs(slp.path, population.runs, values)


@run_cache(4096)
def _build_data_likelihood(slp: SLP) -> Program:
    """The guards hold in a run that ends in `slp`, and its pinned sites have been sampled."""
    sites = vectorize_sites([site for site in slp.sites if site.role in ("observed", "factor")])
    return Program([site.value for site in slp.latents], [rolled_sum([x.log_prob for x in sites])])


def _compute_log_likelihood(slp: SLP, runs: _Runs, meter: Meter) -> np.ndarray:
    (log_values,) = meter.run(_build_data_likelihood(slp), *runs.values.values())
    if not log_values.max() < np.inf:
        raise Unsuitable(f"the log likelihood is NaN or +inf in {slp}")
    return log_values


def _bound_log_likelihood(slp: SLP) -> float:
    """Return a bound on `_build_data_likelihood`."""
    pinned = [site.log_prob for site in slp.sites if site.role == "pinned"]
    log_pinned = sum(float(term.value.sum()) for term in pinned if term.is_constant)
    return slp.densities.log_likelihood_bound - log_pinned if log_pinned > -math.inf else -math.inf


def _find_neighbours(slps: list[SLP]) -> Iterator[SLP]:
    """Yield SLPs that leave one of `slps` by an adjacent outcome which none of them takes.

    Of the trips of a loop, only the first and the last with such an outcome are tried.
    """
    taken = {(fork, slp.path[len(fork.path)]): slp for slp in slps for fork in slp.forks}
    branches: defaultdict[object, list[tuple[Path, SLP]]] = defaultdict(list)
    for (fork, outcome), slp in taken.items():
        decision = fork.decision
        for other in (
            [1 - outcome] if decision.condition.dtype == bool else [outcome - 1, outcome + 1]
        ):
            is_possible = decision.outcomes is None or other in decision.outcomes
            if is_possible and (fork, other) not in taken:
                branches[_get_location(fork), other].append(((*fork.path, other), slp))
    for trips in branches.values():
        trips.sort(key=lambda trip: len(trip[0]))
        neighbours = _follow_like(*trips[0]), _follow_like(*trips[-1])
        yield from (slp for slp in neighbours if slp.ending == "returned")


def _follow_like(prefix: Path, template: SLP) -> SLP:
    """Take `prefix`, then the last outcome of `template` at each location, which ends a loop."""
    last = {_get_location(fork): template.path[len(fork.path)] for fork in template.forks}

    def choose(fork: Fork) -> int:
        outcomes, preferred = fork.decision.outcomes, last.get(_get_location(fork), 0)
        return preferred if outcomes is None or preferred in outcomes else int(outcomes[0])

    return template.registry.follow(prefix, choose)


def _get_location(fork: Fork) -> object:
    return fork.decision.source.code, fork.decision.source.offset


def _validate_runs(batch: dict[SLP, _Runs], names: frozenset[str]) -> frozenset[str]:
    """Validate the commonest path, and the longest ones with sites that are not among `names`.

    Paths share most of their statements, so validating each would take quadratic time.
    """
    commonest = max(batch, key=lambda slp: len(batch[slp].indexes))
    for slp in [commonest, *sorted(batch, key=lambda slp: -len(slp.path))]:
        if not (own := {site.name for site in slp.sites}) <= names:
            validate_slp(slp, batch[slp].values)
            names |= own
    return names
