"""Building a `Result` from the state of a run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from upix.dcc.accuracy import describe_shortfalls, list_goals
from upix.dcc.settings import Settings
from upix.plugins.loop_protocols import Combiner
from upix.plugins.standings import Entry, Standings
from upix.results.outputs import add_outputs, get_named_nodes, is_part_of
from upix.results.posterior import suggest_name
from upix.results.record import Round, SLPResult
from upix.results.result import Result
from upix.slp.prior_mass import estimate_log_prior_mass
from upix.timing import Stopwatch
from upix.versions import get_versions

# The SLPs that get a prior mass, and with it Bayes factors.
COMPARED_SLP_COUNT = 20


def summarize_round(standings: Standings, tolerance: float, stopwatch: Stopwatch) -> Round:
    seconds = sum(stopwatch.read().values())
    if not standings.has_evidence:
        return Round(seconds, len(standings), math.inf, -math.inf, math.inf)
    error = max(goal.error for goal in list_goals(standings, tolerance)[:2])
    return Round(seconds, len(standings), error, standings.log_evidence, standings.log_evidence_se)


def assemble(
    standings: Standings,
    combiner: Combiner,
    settings: Settings,
    seed: Sequence[int],
    shortfalls: Sequence[str],
    stopwatch: Stopwatch,
    history: Sequence[Round] = (),
    is_incomplete: bool = False,
) -> Result:
    """`is_incomplete` means that an SLP of unknown evidence may outweigh all those with one."""
    entries = standings.entries
    if any(not entry.visits for entry in entries) or not standings.has_evidence:
        weights, errors = standings.weights, standings.weight_errors if entries else np.empty(0)
    else:
        weights, errors = combiner.combine(standings)
    if is_incomplete and any(entry.slp.path for entry in entries):
        errors = np.maximum(errors, weights / 2)
    # No number between 0 and 1 has a larger standard deviation.
    errors = np.minimum(errors, 0.5)
    finite_indexes = [i for i, entry in enumerate(entries) if entry.log_evidence > -np.inf]
    finite_indexes.sort(key=lambda i: (-weights[i], -entries[i].log_evidence))
    keep = (
        check_keep(settings.keep, _iterate_names(entries[i] for i in finite_indexes))
        if finite_indexes
        else None
    )
    slps = [
        _make_slp_result(entries[i], weights[i], errors[i], keep, rank < COMPARED_SLP_COUNT)
        for rank, i in enumerate(finite_indexes)
    ]
    copies = standings.remainder.copies
    slps = [
        replace(slp, diagnostics={**slp.diagnostics, "multiplicity": copies[slp.path]})
        if slp.path in copies
        else slp
        for slp in slps
    ]
    has_evidence = bool(slps) and all(slp.log_evidence is not None for slp in slps)
    error = math.inf if is_incomplete else standings.log_evidence_se
    return Result(
        slps=tuple(slps),
        log_evidence=standings.log_evidence if has_evidence else None,
        log_evidence_se=error if has_evidence else None,
        unexplored=standings.unexplored,
        unopened_prior_mass=standings.remainder.prior_mass,
        history=(*history, summarize_round(standings, settings.tolerance, stopwatch)),
        **describe_shortfalls(shortfalls),
        **describe_provenance(settings, seed, stopwatch),
    )


def describe_provenance(
    settings: Settings, seed: Sequence[int], stopwatch: Stopwatch
) -> dict[str, Any]:
    """The fields of a `Result` that say how it was obtained."""
    return {
        "seed": tuple(seed),
        "settings": {x.name: _to_plain_value(getattr(settings, x.name)) for x in fields(settings)},
        "versions": dict(get_versions()),
        "seconds": stopwatch.read(),
    }


def _to_plain_value(value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else repr(value)


def _iterate_names(entries: Iterable[Entry]) -> Iterator[Iterable[str]]:
    for entry in entries:
        names = get_named_nodes(entry.slp)
        entry.slp.release()
        yield names


def check_keep(
    keep: Collection[str] | None, names_by_slp: Iterable[Iterable[str]]
) -> Collection[str] | None:
    """`keep`, unless a misspelled name in it would discard the requested draws."""
    missing, seen = list(keep or ()), set[str]()
    for slp_names in names_by_slp if missing else ():
        names = set(slp_names) - seen
        seen |= names
        if not (missing := [x for x in missing if not any(is_part_of(name, x) for name in names)]):
            break
    if not missing:
        return keep
    warnings.warn(
        f"keep names {missing[0]!r}, which no SLP has, so all names were kept. "
        f"{suggest_name(missing[0], sorted(seen))}",
        stacklevel=6,
    )
    return None


def _make_slp_result(
    entry: Entry, weight: float, error: float, keep: Collection[str] | None, compared: bool
) -> SLPResult:
    slp, estimate = entry.slp, entry.estimate
    posterior = add_outputs(slp, entry.draws(), keep)
    log_mass, mass_error = (compared and estimate_log_prior_mass(slp)) or (None, None)
    names = () if keep is None else get_named_nodes(slp)
    known = estimate.log_evidence is not None
    result = SLPResult(
        label=slp.label,
        path=slp.path,
        weight=float(weight),
        weight_se=float(error),
        posterior=posterior,
        log_evidence=estimate.log_evidence,
        log_evidence_se=estimate.log_evidence_se if known else None,
        log_prior_mass=log_mass,
        log_prior_mass_se=mass_error,
        is_rough=estimate.log_upper_bound is not None,
        diagnostics={"effective_size": estimate.effective_size, **estimate.diagnostics},
        doubts=tuple(estimate.doubts),
        registry=slp.registry,
        unkept=tuple(name for name in names if name not in posterior.values),
    )
    slp.release()
    return result
