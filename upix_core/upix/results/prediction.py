"""Posterior predictive sampling."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from upix.errors import ModelError
from upix.plugins.protocols import Evidence
from upix.replay.predictive_run import PredictiveRun, prefers_replay
from upix.replay.runner import Runner
from upix.results.posterior import suggest_name
from upix.results.predictive_density import average_densities, replace_average
from upix.results.record import RunRecord, SLPResult
from upix.results.runs import (
    Batch,
    Runs,
    batch_replays,
    check_draw_count,
    gather_batches,
    list_sampled_names,
    merge_by_slp,
    score_population,
)
from upix.seeds import convert_seed, create_generator
from upix.slp.forward import Population, run_forward
from upix.slp.slp import SLP, Registry
from upix.staging.model import Model
from upix.staging.statements import Site
from upix.weights import log_sum


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Runs):
    """Runs from the posterior predictive distribution."""

    #: For each observed site or factor, the log predictive density of each element on its own.
    pointwise: Mapping[str, np.ndarray]
    #: The joint density, None without observations, or a function that computes it on first use.
    _density: Evidence | Callable[[], Evidence] | None

    @property
    def log_density(self) -> float | None:
        """The log predictive density of all new observations and factors jointly, if any.

        Where the average over the draws is unreliable, the first use infers the model with both the
        fitted and the new data.
        """
        return density.log_evidence if (density := self._get_density()) else None

    @property
    def log_density_se(self) -> float | None:
        """The standard error of `log_density`; infinite if that is unreliable."""
        return density.log_evidence_se if (density := self._get_density()) else None

    def _get_density(self) -> Evidence | None:
        if callable(density := self._density):
            object.__setattr__(self, "_density", density := density())
        return density

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_density": self._get_density()}

    def _format_headline(self) -> str:
        text, density = super()._format_headline(), self._density
        if callable(density):
            return f"{text} The log predictive density needs inference: read log_density."
        if density is None:
            return text
        error = f"± {density.log_evidence_se:.2f}" if density.reliable else "or more, unreliable"
        return f"{text} Log predictive density {density.log_evidence:.2f} {error}."


def predict(
    result: RunRecord,
    model: Model,
    draws: int,
    seed: int | jax.Array,
    fresh: Collection[str],
    fitted_model: Model | None,
) -> Prediction:
    check_draw_count(draws)
    if not isinstance(fitted_model, Model | None):
        raise TypeError(f"fitted_model must be a model called with its data, not {fitted_model!r}")
    rng = create_generator(*convert_seed(seed))
    sources = result.resample(draws, rng)
    starts = np.cumsum([0, *(len(indices) for _, indices in sources)])

    def run_sources(registry: Registry) -> Iterator[tuple[SLP, Population]]:
        for (source, indices), start in zip(sources, starts, strict=False):
            given = functools.partial(_get_fitted, source, indices, fresh)
            for slp, population in run_forward(registry, len(indices), given, rng):
                yield slp, Population(population.runs + start, population.values)

    with jax.enable_x64(True), np.errstate(all="ignore"):
        registry = Registry(model, result.settings["max_decisions"])
        replays = _replay(registry, sources, fresh, rng)
        batches = prefers_replay(len(sources), draws) and batch_replays(registry, replays)
        batches = batches or [
            score_population(*pair, rng) for pair in merge_by_slp(run_sources(registry), draws)
        ]
        sampled = list_sampled_names(batches)
        _check_names(result, sampled, fresh)
        fixed = frozenset(x for x in sampled if result.exists(x) and not _matches_any(x, fresh))
        runs = *gather_batches(batches, rng), fixed
        if not any(batch.terms for batch in batches):
            return Prediction(*runs, {}, None)
        totals = np.full(draws, -np.inf)
        for batch in batches:
            totals[batch.runs] = sum(x.reshape(len(x), -1).sum(1) for x in batch.terms.values())
        average, pointwise = average_densities(totals, result, sources), _compute_pointwise(batches)
    if average.reliable:
        return Prediction(*runs, pointwise, average)
    is_fresh = functools.partial(_matches_any, patterns=fresh)
    arguments = average, result, fitted_model, registry, is_fresh, int(rng.integers(2**31))
    return Prediction(*runs, pointwise, functools.partial(replace_average, *arguments))


def _get_fitted(
    source: SLPResult, indices: np.ndarray, fresh: Collection[str], site: Site
) -> np.ndarray | None:
    name = site.name
    if _matches_any(name, fresh):
        return None
    if name in source.unkept:
        raise ValueError(f"Predicting needs the draws of {name!r}. Add it to `keep`.")
    if (values := source.posterior.values.get(name)) is None:
        return None
    if values.shape[1:] != site.value.shape:
        raise ModelError(
            f"Site {name!r} has shape {site.value.shape} here and {values.shape[1:]} in the "
            f"posterior. If it belongs to the fitted observations, pass fresh=[{name!r}] to draw "
            f"it anew; to extend it, give the new elements a site of their own.{site.source}"
        )
    return values[indices]


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Return whether `name` matches a pattern. Only `*` is special, as names have brackets."""
    return any(re.fullmatch(".*".join(map(re.escape, x.split("*"))), name) for x in patterns)


def _check_names(result: RunRecord, sampled: Collection[str], fresh: Collection[str]) -> None:
    """Raise on name mismatches that would silently give a wrong prediction."""
    for pattern in fresh:
        if not any(_matches_any(name, [pattern]) for name in (*sampled, *result.names)):
            hint = suggest_name(pattern, sampled)
            raise ValueError(f"fresh names {pattern!r}, which the model does not sample. {hint}")
    if sampled and not any(map(result.exists, sampled)):
        raise ModelError(
            "The model shares no latent with the posterior, so it would be run from its prior. "
            f"It samples {', '.join(list(sampled)[:8])}; the posterior has "
            f"{', '.join(result.names[:8])}."
        )


def _replay(
    registry: Registry,
    sources: Sequence[tuple[SLPResult, np.ndarray]],
    fresh: Collection[str],
    rng: np.random.Generator,
) -> Iterator[PredictiveRun]:
    """Run the model once for each draw of `sources`."""
    runner = Runner(registry.model, registry.max_decisions)
    for source, indices in sources:
        fitted = {k: x for k, x in source.posterior.values.items() if not _matches_any(k, fresh)}
        required = {name for name in source.unkept if not _matches_any(name, fresh)}
        for index in indices:
            given = {name: x[index] for name, x in fitted.items()}
            yield runner.execute(PredictiveRun, given, required, rng)


def _compute_pointwise(batches: Iterable[Batch]) -> dict[str, np.ndarray]:
    """Return the pointwise log predictive density of each name that has a single shape."""
    terms = defaultdict(list)
    for batch in batches:
        for name, term in batch.terms.items():
            terms[name].append(term)
    return {
        name: log_sum(np.concatenate(parts), 0) - math.log(sum(map(len, parts)))
        for name, parts in terms.items()
        if len({part.shape[1:] for part in parts}) == 1
    }
