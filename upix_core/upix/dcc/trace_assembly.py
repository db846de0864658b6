"""Building a `Result` from draws of whole traces."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from upix.dcc.accuracy import UNFINISHED_SEARCH, describe_shortfalls, list_sampler_shortfalls
from upix.dcc.assembly import COMPARED_SLP_COUNT, check_keep, describe_provenance
from upix.dcc.sampler_run import summarize_call
from upix.dcc.settings import Settings
from upix.plugins.protocols import Estimate
from upix.results.outputs import is_part_of
from upix.results.record import Round, SLPResult
from upix.results.result import Result
from upix.sampling.draws import Draws
from upix.slp.prior_mass import estimate_log_prior_mass
from upix.slp.slp import Registry
from upix.slp.trace_group import TraceGroup, Traces
from upix.timing import Stopwatch

# Batch means need about this many batches for a usable variance (Schmeiser 1982).
_BATCH_COUNT = 30


def assemble_traces(
    estimate: Estimate,
    traces: Traces,
    registry: Registry,
    settings: Settings,
    seed: Sequence[int],
    faults: Sequence[str],
    stopwatch: Stopwatch,
    history: Sequence[Round],
) -> Result:
    """`history` ends with the round of `estimate`, unless that came from a checkpoint."""
    log_evidence = estimate.log_evidence if estimate.log_upper_bound is None else None
    estimate = replace(estimate, log_evidence=None if log_evidence is None else float(log_evidence))
    shortfalls = (
        *faults,
        *_describe_cut_paths(traces, settings),
        *list_sampler_shortfalls(estimate, settings.tolerance),
    )
    # A run that was stopped has no time to stage SLPs for their prior masses.
    slps = _make_slp_results(estimate, traces, registry, settings.keep, not shortfalls)
    last_round = summarize_call(estimate, 0, stopwatch)._replace(slps=len(slps))
    is_known = estimate.log_upper_bound is None and UNFINISHED_SEARCH not in faults
    return Result(
        slps=tuple(slps),
        log_evidence=estimate.log_evidence,
        log_evidence_se=None if log_evidence is None else float(estimate.log_evidence_se),
        unexplored=float(estimate.diagnostics.get("unexplored", 0.0)) if is_known else math.nan,
        unopened_prior_mass=math.nan,
        history=(*history[:-1], last_round),
        **describe_shortfalls(shortfalls),
        **describe_provenance(settings, seed, stopwatch),
    )


def _describe_cut_paths(traces: Traces, settings: Settings) -> list[str]:
    """Chains reject a path past `max_decisions`, which matters if their draws reach that limit."""
    lengths, limit = np.array([len(x.path) for x in traces.groups]), settings.max_decisions
    counts = np.array([len(x.indexes) for x in traces.groups])
    # A step of a recursion can add two decisions. Equal lengths show no growth at all.
    if not lengths.size or not np.ptp(lengths) or not limit - 1 <= lengths.max() <= limit:
        return []
    if counts[lengths >= limit - 1 - limit // 8].sum() < traces.draw_count * settings.tolerance / 2:
        return []
    return [f"the draws reach max_decisions={limit}, and longer paths are left out; raise it"]


def _make_slp_results(
    estimate: Estimate,
    traces: Traces,
    registry: Registry,
    keep: Collection[str] | None,
    has_bayes_factors: bool,
) -> list[SLPResult]:
    """Return one result for each group of `traces`, in descending order of weight."""
    groups = sorted((x for x in traces.groups if len(x.indexes)), key=lambda x: -len(x.indexes))
    counts = np.array([len(group.indexes) for group in groups])
    ranks = _get_ranks(groups, counts, traces)
    weights, errors = counts / traces.draw_count, compute_weight_errors(ranks)
    log_evidence, size = estimate.log_evidence, estimate.effective_size
    if shared_error := estimate.diagnostics.get("log_weight_se"):
        shared_errors = np.minimum(weights * (1 - weights) * shared_error, 0.5 / math.sqrt(size))
        errors = np.hypot(errors, shared_errors)
    if estimate.log_upper_bound is not None:
        errors = np.maximum(np.sqrt(weights * (1 - weights)), weights / 2)
        size = 1.0
    kept = _select_names(groups, keep)
    method = estimate.diagnostics.get("method", "chains")
    shared = {
        **estimate.diagnostics,
        "structure_effective_size": estimate.diagnostics.get("effective_size", size),
    }
    uniform = {count: np.full(count, 1 / count) for count in set(counts.tolist())}
    results = []
    for rank, (group, weight, error) in enumerate(
        zip(groups, weights.tolist(), errors.tolist(), strict=True)
    ):
        values, is_leading = _sort_by_index(group, kept), rank < COMPARED_SLP_COUNT
        diagnostics = {"method": method, "effective_size": weight * size}
        if is_leading:
            diagnostics = shared | diagnostics | ({} if rank else {"slp_ranks": ranks})
        log_mass = mass_error = None
        if has_bayes_factors and is_leading and error < weight / 2:
            mass = estimate_log_prior_mass(slp := registry.follow(group.path))
            log_mass, mass_error = mass or (None, None)
            slp.release()
        chains = traces.chain_count if len(groups) == 1 else None
        has_evidence = log_evidence is not None
        results.append(
            SLPResult(
                label=group.label,
                path=group.path,
                weight=weight,
                weight_se=error,
                posterior=Draws(values, uniform[len(group.indexes)], chains),
                log_evidence=None if log_evidence is None else log_evidence + math.log(weight),
                log_evidence_se=math.hypot(estimate.log_evidence_se, error / weight)
                if has_evidence
                else None,
                log_prior_mass=log_mass,
                log_prior_mass_se=mass_error,
                is_rough=False,
                diagnostics=diagnostics,
                doubts=() if rank else tuple(estimate.doubts),
                registry=registry,
                unkept=() if kept is None else tuple(x for x in group.values if x not in kept),
            )
        )
    return results


def compute_weight_errors(ranks: np.ndarray) -> np.ndarray:
    """Return the standard error of the frequency of each value in `ranks`, of chains × draws.

    It is the largest of three: the binomial one, that between chains, and that of batch means.
    These are too small for a value that had few visits by chance. So it is also at least that of
    Agresti and Coull (1998), at the effective size that all values have together.
    """
    (chain_count, length), flat = ranks.shape, ranks.ravel().astype(np.int64)
    weights = np.bincount(flat) / flat.size
    variances = weights * (1 - weights) / flat.size
    for per_chain in (1, min(length, max(2, math.ceil(_BATCH_COUNT / chain_count)))):
        if (batch_count := chain_count * per_chain) < 2:
            continue
        batches = np.arange(flat.size) * per_chain // length
        sizes = np.bincount(batches).astype(float)
        pairs, counts = np.unique(flat * batch_count + batches, return_counts=True)
        rank, batch = np.divmod(pairs, batch_count)
        # Σ over batches of (count − size × weight)², from the counts that are not zero.
        squares = np.bincount(rank, counts * (counts - 2 * sizes[batch] * weights[rank]))
        squares += weights**2 * (sizes @ sizes)
        variances = np.maximum(variances, squares / flat.size**2 * batch_count / (batch_count - 1))
    if len(weights) > 1:
        size = (weights * (1 - weights)).sum() / variances.sum()
        adjusted = (weights * size + 2) / (size + 4)
        variances = np.maximum(variances, adjusted * (1 - adjusted) / (size + 4))
    return np.sqrt(variances)


def _get_ranks(groups: list[TraceGroup], counts: np.ndarray, traces: Traces) -> np.ndarray:
    """The index in `groups` of each draw, as chains × draws."""
    indexes = np.concatenate([group.indexes for group in groups] or [np.empty(0)])
    is_partition = np.array_equal(np.sort(indexes), np.arange(traces.draw_count))
    if not groups or not is_partition or traces.draw_count % traces.chain_count:
        raise ValueError(
            f"The groups of Traces must hold each index below draw_count={traces.draw_count} once, "
            f"and draw_count must be a positive multiple of chain_count={traces.chain_count}."
        )
    ranks = np.empty(traces.draw_count, np.int32)
    ranks[indexes] = np.repeat(np.arange(len(groups)), counts)
    return ranks.reshape(traces.chain_count, -1)


def _select_names(groups: list[TraceGroup], keep: Collection[str] | None) -> set[str] | None:
    if keep is None:
        return None
    names = {name for group in groups for name in group.values}
    if check_keep(keep, [names]) is None:
        return None
    return {name for name in names if any(is_part_of(name, parent) for parent in keep)}


def _sort_by_index(group: TraceGroup, kept: set[str] | None) -> dict[str, Any]:
    values = {name: x for name, x in group.values.items() if kept is None or name in kept}
    if len(group.indexes) > 1 and (group.indexes[1:] < group.indexes[:-1]).any():
        order = np.argsort(group.indexes)
        return {name: x[order] for name, x in values.items()}
    return values
