"""The posterior under another model, by importance weights on the stored draws."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from upix.errors import ModelError, ReweightingError
from upix.graph import Program, rolled_sum
from upix.pareto import estimate_pareto_k
from upix.replay.grouping import stack_values
from upix.replay.predictive_run import prefers_replay
from upix.replay.runner import Runner
from upix.replay.scored_run import ScoredRun
from upix.results.outputs import add_outputs, get_named_nodes
from upix.results.record import RunRecord, SLPResult
from upix.results.scoring import get_draw, require_slp, sum_log_probs
from upix.results.support_changes import check_widened_supports
from upix.sampling.draws import Draws
from upix.seeds import create_generator
from upix.slp.pointwise import build_checked_log_prob, evaluate_at_draws
from upix.slp.prior_mass import estimate_log_prior_mass
from upix.slp.slp import SLP, Registry
from upix.slp.space import Values
from upix.slp.traces import run_with_values
from upix.staging.statements import Site
from upix.weights import log_sum, normalised

_MAX_PARETO_K = 0.7
# The highest-weight SLPs are always staged, as that shows their supports and prior masses.
_MIN_STAGED_COUNT = 8


class _Ratios(NamedTuple):
    """For the draws of one SLP: log new density − log old density, and the new model's values."""

    log_ratios: np.ndarray
    values: Values
    #: Whether the draws are an enumeration, which has no Monte Carlo error.
    is_exact: bool
    #: The SLP in the old and in the new model, if they were staged.
    staged: tuple[SLP, SLP] | None = None


def reweight[R: RunRecord](result: R, old: Registry, new: Registry) -> R:
    if (combiner := result.settings["combiner"]) != "evidence" or not result.slps:
        raise ValueError(f"reweight needs SLPs weighted by their evidence, not by {combiner}.")
    ratios, tolerance = list(_iterate_ratios(result.slps, old, new)), result.settings["tolerance"]
    pairs = list(zip(result.slps, ratios, strict=True))
    log_weights = [np.log(slp.posterior.weights) + x.log_ratios for slp, x in pairs]
    log_factors = np.array(list(map(log_sum, log_weights)))
    old_weights = np.array([slp.weight for slp in result.slps])
    if (log_factor := float(log_sum(np.log(old_weights) + log_factors))) == -math.inf:
        raise ReweightingError(f"{new.model} gives zero density to every draw. Infer it anew.")
    weights = normalised(np.log(old_weights) + log_factors)
    # The factor by which each SLP's weight changes.
    gains = np.exp(log_factors - log_factor)

    variances = np.array(list(map(_compute_variance, result.slps, ratios, log_weights)))
    if result.slp_ranks is not None:
        # Chains weight an SLP by its number of draws, so all draws are one sample.
        shifted = [math.log(w) + x for w, x in zip(old_weights, log_weights, strict=True)]
        bases = [math.log(x.weight) + np.log(x.posterior.weights) for x in result.slps]
        _check_pareto_k("the draws", *map(np.concatenate, (bases, shifted)))
        between = old_weights @ (gains - 1) ** 2 / result.effective_size
    else:
        for (slp, x), own, weight in zip(pairs, log_weights, weights, strict=True):
            if max(slp.weight, weight) > tolerance / 2 and not x.is_exact:
                _check_slp(slp, own, weight, tolerance)
        # Weights sum to one, so their errors are negatively correlated: at worst that doubles this.
        between = 2 * np.nansum(((gains - 1) * [slp.weight_se for slp in result.slps]) ** 2)

    # The odds of an SLP keep their relative error, and gain that of the mean ratios.
    parts = weights**2 * variances
    scales = np.nan_to_num(weights * (1 - weights) / (old_weights * (1 - old_weights)), posinf=1.0)
    inherited = scales * [slp.weight_se for slp in result.slps]
    errors = np.sqrt(inherited**2 + (1 - weights) ** 2 * parts + weights**2 * (parts.sum() - parts))
    slps = []
    for i in np.lexsort((-log_factors, -weights)):
        if log_factors[i] > -np.inf:
            slp = _reweight_slp(result.slps[i], ratios[i], log_weights[i], new)
            slp = replace(slp, weight=float(weights[i]), weight_se=float(errors[i]))
            slps.append(_shift_evidence(slp, log_factors[i], variances[i]))
    reweighted = replace(
        _shift_evidence(result, log_factor, between + parts.sum()),
        slps=tuple(slps),
        unexplored=_scale_unexplored(result, gains),
        unopened_prior_mass=math.nan if result.unopened_prior_mass else 0.0,
        component_sets=None,
    )
    doubts = check_widened_supports([x.staged for x in ratios if x.staged], reweighted, tolerance)
    if (error := max(errors.max(), 0.5 / math.sqrt(reweighted.effective_size))) > 2 * tolerance:
        doubts.append(
            f"After reweighting a probability has a standard error of {error:.2g}. Infer the new "
            f"model for {tolerance:g}."
        )
    first = replace(slps[0], doubts=(*slps[0].doubts, *doubts))
    return replace(reweighted, slps=(first, *slps[1:]))


def _iterate_ratios(slps: Sequence[SLPResult], old: Registry, new: Registry) -> Iterator[_Ratios]:
    runners = [Runner(x.model, x.max_decisions) for x in (old, new)]
    for rank, source in enumerate(slps):
        draw_count = len(source.posterior.weights)
        is_replayed = rank >= _MIN_STAGED_COUNT and prefers_replay(
            len(slps), len(slps) * draw_count
        )
        ratios = _compute_by_replay(source, *runners) if is_replayed else None
        yield ratios or _compute_by_staging(source, old, new)


def _compute_by_replay(source: SLPResult, old: Runner, new: Runner) -> _Ratios | None:
    """Return None if a draw needs staging."""
    rng, log_densities, rows = create_generator(0), [], []
    for index in range(len(source.posterior.weights)):
        draw = get_draw(source, index)
        before, after = (runner.execute(ScoredRun, draw, rng) for runner in (old, new))
        is_same = after.ending == "returned" and after.log_priors.keys() == before.log_priors.keys()
        if before.ending != "returned" or not (is_same or after.ending == "impossible"):
            return None
        log_densities.append((before.log_density, after.log_density if is_same else -math.inf))
        rows.append(after.values if is_same else None)
    # Draws of zero density are dropped later, so any values will do for them.
    filler = next(filter(None, rows), {})
    values = stack_values([row or filler for row in rows])
    log_old, log_new = np.transpose(log_densities)
    values = {name: x for name, x in values.items() if name not in source.unkept}
    return _Ratios(log_new - log_old, values, _is_enumeration(source, log_old))


def _compute_by_staging(source: SLPResult, old: Registry, new: Registry) -> _Ratios:
    before, weights = require_slp(old, source), source.posterior.weights
    pins = {name: np.full(len(weights), value) for name, value in before.pinned.items()}
    values = pins | source.posterior.values
    known = {name: x[weights.argmax()] for name, x in values.items()}
    after = run_with_values(new, known, create_generator(0))[0]
    shapes = [{x.name: x.value.shape for x in _list_sampled(slp)} for slp in (before, after)]

    def evaluate(slp: SLP, sites: Sequence[Site]) -> np.ndarray:
        total = rolled_sum(list(map(build_checked_log_prob, sites)))
        return np.broadcast_to(evaluate_at_draws(slp, [total], values)[0], weights.shape)

    if after.ending != "returned" or shapes[0] != shapes[1]:
        if after.ending == "impossible" or _is_excluded(after, shapes[0], values):
            return _Ratios(np.full(len(weights), -np.inf), {}, True)
        names = sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()})
        raise after.failure or ModelError(
            f"reweight needs the same latents in both models, but in {source.label!r} they differ "
            f"in {', '.join(names[:5])}."
        )
    guards = list({x.holds for x in after.guards} - {x.holds for x in before.guards})
    if guards and not all(x.all() for x in evaluate_at_draws(after, guards, values)):
        raise ModelError(f"reweight needs the same decisions, but {source.label!r} is split.")
    # Terms that both models share cancel, so a change of priors evaluates no likelihood.
    old_terms, new_terms = ({build_checked_log_prob(x) for x in s.sites} for s in (before, after))
    log_ratios = evaluate(
        after, [x for x in after.sites if build_checked_log_prob(x) not in old_terms]
    ) - evaluate(before, [x for x in before.sites if build_checked_log_prob(x) not in new_terms])
    if np.isnan(log_ratios[weights > 0]).any():
        raise ModelError(f"{new.model} has a log density of NaN at draws of {source.label!r}.")

    old_nodes, new_nodes = get_named_nodes(before), get_named_nodes(after)
    names = [name for name in new_nodes if name not in source.unkept]
    changed = [name for name in names if new_nodes[name] != old_nodes.get(name)]
    values |= add_outputs(after, Draws(values, weights), changed).values
    is_exact = source.diagnostics["effective_size"] == math.inf and _is_enumeration(
        source, evaluate_at_draws(before, [sum_log_probs(before.sites)], values)[0]
    )
    log_ratios = np.where(weights > 0, log_ratios, -np.inf)
    return _Ratios(log_ratios, {name: values[name] for name in names}, is_exact, (before, after))


def _list_sampled(slp: SLP) -> list[Site]:
    return [site for site in slp.sites if site.role in ("latent", "pinned")]


def _is_excluded(slp: SLP, shapes: dict[str, tuple[int, ...]], values: Values) -> bool:
    """Return whether the first sites of `slp`, as far as they have draws, rule out every draw."""
    sites = []
    for site in _list_sampled(slp):
        if shapes.get(site.name) != site.value.shape:
            break
        sites.append(site)
    latents = [site for site in sites if site.role == "latent"]
    program = Program(
        [x.value for x in latents], [rolled_sum(list(map(build_checked_log_prob, sites)))]
    )
    return not (program(*(values[site.name] for site in latents))[0] > -np.inf).any()


def _is_enumeration(source: SLPResult, log_densities: np.ndarray) -> bool:
    return source.diagnostics["effective_size"] == math.inf and np.allclose(
        normalised(log_densities), source.posterior.weights, rtol=1e-6, atol=0
    )


def _reweight_slp(
    source: SLPResult, ratios: _Ratios, log_weights: np.ndarray, registry: Registry
) -> SLPResult:
    draws, weights = source.posterior, normalised(log_weights)
    size = source.diagnostics["effective_size"]
    if np.ptp(ratios.log_ratios) < 1e-12:
        unchanged = {x for x, y in ratios.values.items() if y is draws.values.get(x)}
        exact = ({x: y[x] for x in unchanged & y.keys()} for y in (draws.marginals, draws.elements))
        draws = Draws(ratios.values, draws.weights, draws.chains, *exact)
    else:
        size = size if ratios.is_exact else 1 / (_get_inflation(source) * (weights @ weights))
        kept = slice(None) if weights.all() else weights > 0
        values = {name: x[kept] for name, x in ratios.values.items()}
        draws = Draws(values, weights[kept], draws.chains if weights.all() else None)
    log_mass = None
    if ratios.staged and source.log_prior_mass is not None:
        log_mass = estimate_log_prior_mass(ratios.staged[1])
    diagnostics = {name: x for name, x in source.diagnostics.items() if name != "slp_ranks"}
    return replace(
        source,
        posterior=draws,
        log_prior_mass=log_mass and log_mass[0],
        log_prior_mass_se=log_mass and log_mass[1],
        diagnostics=diagnostics | {"effective_size": size},
        registry=registry,
    )


def _get_inflation(source: SLPResult) -> float:
    """Return the factor on a variance that autocorrelation adds to that from the weights."""
    weights, size = source.posterior.weights, source.diagnostics["effective_size"] or 1.0
    return max(1.0, 1 / (weights @ weights) / size)


def _compute_variance(source: SLPResult, ratios: _Ratios, log_weights: np.ndarray) -> float:
    """Return the variance of the log of the SLP's mean ratio, by the delta method."""
    deviations = normalised(log_weights) - source.posterior.weights
    return 0.0 if ratios.is_exact else _get_inflation(source) * float(deviations @ deviations)


def _check_slp(source: SLPResult, log_weights: np.ndarray, weight: float, tolerance: float) -> None:
    if source.is_rough and weight > max(2 * source.weight, tolerance):
        raise ReweightingError(
            f"{source.label!r} got only a pilot run, but would have weight {weight:.2g}. Infer "
            "the new model instead."
        )
    _check_pareto_k(repr(source.label), np.log(source.posterior.weights), log_weights)


def _check_pareto_k(subject: str, old: np.ndarray, new: np.ndarray) -> None:
    """Refuse log weights `new` whose tail is too heavy, unless that of `old` is as heavy."""
    old, new = old[new > -np.inf], new[new > -np.inf]
    if not new.size or np.ptp(new - old) < 1e-12:
        return
    k = estimate_pareto_k(new)
    if k == math.inf or k > max(_MAX_PARETO_K, estimate_pareto_k(old)):
        raise ReweightingError(
            f"The weights of {subject} under the new model have Pareto k = {k:.2f}, above "
            f"{_MAX_PARETO_K}: too few draws lie where its posterior does. Infer it instead."
        )


def _scale_unexplored(result: RunRecord, gains: np.ndarray) -> float:
    """The unopened SLPs are taken to gain as much as any opened SLP that outweighs them."""
    if result.slp_ranks is not None or math.isnan(result.unexplored):
        return result.unexplored
    weights = np.array([slp.weight for slp in result.slps])
    unexplored = min(1.0, result.unexplored * gains[weights >= result.unexplored].max(initial=1.0))
    if unexplored > 2 * max(result.settings["tolerance"], result.unexplored):
        raise ReweightingError(
            f"Under the new model, SLPs that were not opened may hold {unexplored:.0%} of the "
            "posterior. Infer it instead."
        )
    return float(unexplored)


def _shift_evidence(record: Any, log_factor: float, variance: float) -> Any:
    if record.log_evidence is None:
        return record
    log_evidence, error = record.log_evidence + log_factor, record.log_evidence_se
    return replace(
        record, log_evidence=float(log_evidence), log_evidence_se=math.sqrt(error**2 + variance)
    )
