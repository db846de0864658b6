"""Equally likely runs of a model, and their assembly from populations of each SLP."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix.errors import ModelError
from upix.replay.grouping import group_runs, stack_values
from upix.replay.predictive_run import PredictiveRun
from upix.results.outputs import add_outputs
from upix.results.plottable import PlottableMixture
from upix.results.posterior import Component
from upix.results.summary import Summary, make_variable_table
from upix.results.tables import pluralize
from upix.sampling.draws import Draws
from upix.slp.forward import Population
from upix.slp.pointwise import pointwise_log_likelihood
from upix.slp.replicas import create_replica
from upix.slp.slp import SLP, Registry
from upix.slp.traces import run_with_values
from upix.slp.tree import Path
from upix.slp.validation import validate_slp
from upix.staging.statements import Site

_MAX_TRUNCATED = 0.01
# Where each draw is replayed, this many of the most frequent SLPs are still staged and validated.
_VALIDATED_SLP_COUNT = 8


@dataclass(frozen=True, repr=False, eq=False)
class Runs(PlottableMixture[Component]):
    """Equally likely runs of a model, grouped by SLP. `runs[i]` is one run's values by name."""

    #: The rank of each run's SLP and its draw index there, in random order.
    indexes: np.ndarray
    #: The sites that were not drawn: those taken from the posterior, or given.
    fixed: frozenset[str]

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if isinstance(index, str):
            raise TypeError(f"Runs are numbered. For a variable, ask for draws({index!r}).")
        rank, draw = self.indexes[index]
        return {name: values[draw] for name, values in self.slps[rank].posterior.values.items()}

    def summary(self, names: Collection[str] | None = None) -> Summary:
        """Return a table of as many variables as fit a screen, or of `names` in full."""
        names = [names] if isinstance(names, str) else names
        return Summary([self._format_headline(), *make_variable_table(self, names, self.fixed)])

    def _format_headline(self) -> str:
        return f"{pluralize(len(self), 'run')} in {pluralize(len(self.slps), 'SLP')}."

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def check_draw_count(draws: Any) -> None:
    if not isinstance(draws, int | np.integer) or draws < 1:
        raise ValueError(f"draws must be a positive integer, not {draws!r}")


def merge_by_slp(
    populations: Iterable[tuple[SLP, Population]], count: int
) -> Iterator[tuple[SLP, Population]]:
    """Yield one population per SLP, without the runs that `max_decisions` truncated."""
    by_slp, truncated, limit = defaultdict(list), 0, 0
    for slp, population in populations:
        if slp.ending != "truncated":
            by_slp[slp].append(population)
            continue
        truncated, limit = truncated + len(population.runs), slp.registry.max_decisions
        if truncated > _MAX_TRUNCATED * count:
            raise ModelError(
                f"Over {_MAX_TRUNCATED:.0%} of the runs exceed max_decisions={limit} or Python's "
                "recursion limit. Make sure that the loop or recursion ends, or raise the limit."
                f"{slp.parent.decision.source if slp.parent else ''}"
            )
    if truncated:
        message = f"{pluralize(truncated, 'run')} exceeded max_decisions={limit} and were dropped."
        warnings.warn(message, stacklevel=3)
    for slp, parts in by_slp.items():
        values = {x: np.concatenate([part.values[x] for part in parts]) for x in parts[0].values}
        yield slp, Population(np.concatenate([part.runs for part in parts]), values)


@dataclass(frozen=True)
class Batch:
    """The log densities of all runs in one SLP, and the draws of those that no factor rejects."""

    label: str
    path: Path
    #: The names of the latents and pinned sites.
    sampled: Sequence[str]
    runs: np.ndarray
    terms: dict[str, np.ndarray]
    draws: Draws | None


def score_population(slp: SLP, population: Population, rng: np.random.Generator) -> Batch:
    count = len(population.runs)
    sampled = [site.name for site in slp.sites if site.role in ("latent", "pinned")]
    validate_slp(slp, population.values)
    terms = pointwise_log_likelihood(slp, population.values, ("observed", "factor"))
    terms = {name: np.broadcast_to(x, (count, *x.shape[1:])) for name, x in terms.items()}
    observed = {site.name: site for site in slp.sites if site.role == "observed"}
    allowed = np.ones(count, bool)
    for name in terms.keys() - observed.keys():
        allowed &= ~np.isneginf(terms[name]).reshape(count, -1).any(1)
    if not allowed.any():
        return Batch(slp.label, slp.path, sampled, population.runs, terms, None)
    if slp.failure:
        raise slp.failure
    kept = population.take(allowed)
    draws = add_outputs(slp, Draws(kept.values, np.full(len(kept.runs), 1 / len(kept.runs))))
    replicas = {name: _replicate(site, kept, rng) for name, site in observed.items()}
    values = {name: x for name, x in replicas.items() if x is not None} | draws.values
    draws = replace(draws, values=values)
    return Batch(slp.label, slp.path, sampled, population.runs, terms, draws)


def _replicate(site: Site, population: Population, rng: np.random.Generator) -> np.ndarray | None:
    """Return replicated data for an observed site, or None if it cannot be sampled."""
    latent = create_replica(site)
    try:
        return population.draw(latent, rng)
    except ModelError:
        return None


def batch_replays(registry: Registry, replays: Iterable[PredictiveRun]) -> list[Batch]:
    """Group concrete runs by SLP. Return no batches as soon as one of them needs staging."""
    runs = []
    for run in replays:
        if run.ending != "returned":
            return []
        runs.append(run)

    def stage(index: int) -> SLP:
        return run_with_values(registry, runs[index].values, None)[0]

    paths, labels = [run.path for run in runs], [run.label for run in runs]
    groups = group_runs(paths, labels, [run.replicas | run.values for run in runs], stage)
    for group in sorted(groups, key=lambda x: -len(x.indexes))[:_VALIDATED_SLP_COUNT]:
        slp = stage(group.indexes[0])
        validate_slp(slp, {site.name: group.values[site.name] for site in slp.latents})
    batches = []
    for group in groups:
        members = [runs[index] for index in group.indexes]
        allowed, draws = np.array([not run.is_rejected for run in members]), None
        if count := allowed.sum():
            values = group.values
            values = values if allowed.all() else {name: x[allowed] for name, x in values.items()}
            draws = Draws(values, np.full(count, 1 / count))
        terms, sampled = stack_values([run.terms for run in members]), members[0].latent_names
        batches.append(Batch(group.label, group.path, sampled, group.indexes, terms, draws))
    return batches


def list_sampled_names(batches: Iterable[Batch]) -> Collection[str]:
    return dict.fromkeys(name for batch in batches for name in batch.sampled)


def gather_batches(
    batches: list[Batch], rng: np.random.Generator
) -> tuple[tuple[Component, ...], np.ndarray]:
    """Return the `slps` and `indexes` of `Runs`."""
    groups = [(batch, batch.draws) for batch in batches if batch.draws]
    if not groups:
        raise ModelError("In every run, a factor of the model is minus infinity.")
    groups.sort(key=lambda group: -len(group[1].weights))
    counts = np.array([len(draws.weights) for _, draws in groups])
    weights = counts / counts.sum()
    errors = np.sqrt(weights * (1 - weights) / counts.sum())
    slps = tuple(
        Component(batch.label, batch.path, float(weight), float(error), draws)
        for (batch, draws), weight, error in zip(groups, weights, errors, strict=True)
    )
    indexes = [(rank, draw) for rank, count in enumerate(counts) for draw in range(count)]
    return slps, rng.permutation(np.array(indexes))
