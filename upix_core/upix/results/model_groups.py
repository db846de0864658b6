"""The groups of an ArviZ export that need the model: densities, data and replicated data."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from upix.errors import ModelError
from upix.graph import Node, rolled_sum
from upix.replay.grouping import stack_values
from upix.replay.runner import Runner
from upix.replay.scored_run import ScoredRun
from upix.results.record import SLPResult
from upix.results.scoring import find_slp, get_draw, has_all_latents
from upix.slp.forward import Population
from upix.slp.pointwise import evaluate_at_draws, pointwise_log_likelihood
from upix.slp.replicas import create_replica
from upix.slp.slp import Registry
from upix.slp.space import Values

type Sources = Sequence[tuple[SLPResult, np.ndarray]]


class _Scores(NamedTuple):
    """Arrays for the draws of one SLP, by site."""

    #: The pointwise terms of the observed sites, or else of the factors.
    log_likelihoods: Values
    log_priors: Values
    replicas: Values


def compute_model_groups(
    registry: Registry, sources: Sources, is_replayed: bool, rng: np.random.Generator
) -> dict[str, Values]:
    """Return the groups by name. All but "observed_data" have the draws of `sources` first."""
    runner, parts = Runner(registry.model, registry.max_decisions), []
    for source, indexes in sources:
        scores = _score_by_replay(runner, source, indexes, rng) if is_replayed else None
        if not (scores := scores or _score_by_staging(registry, source, indexes, rng)):
            return _warn_omitted(f"`keep` excluded the draws of {', '.join(source.unkept[:3])}")
        parts.append(scores)
    # A site that a draw lacks adds nothing to its log prior.
    ends = np.cumsum([len(indexes) for _, indexes in sources])
    log_priors: Values = defaultdict(lambda: np.zeros(ends[-1]))
    for part, end in zip(parts, ends, strict=True):
        for name, terms in part.log_priors.items():
            log_priors[name][end - len(terms) : end] = terms
    replicas = _concatenate_shared([part.replicas for part in parts])
    slp = find_slp(registry, sources[0][0])
    observed = [site for site in (slp.sites if slp else ()) if site.role == "observed"]
    return {
        "log_likelihood": _join_log_likelihoods([part.log_likelihoods for part in parts]),
        "log_prior": dict(log_priors),
        "posterior_predictive": replicas,
        "observed_data": {
            site.name: np.broadcast_to(site.value.value, create_replica(site).value.shape)
            if site.name in replicas
            else site.value.value
            for site in observed
            if site.value.is_constant
        },
    }


def find_plates(
    registry: Registry, source: SLPResult, index: int
) -> dict[str, list[tuple[str, int, int]]]:
    """Return `ScoredRun.plates` at one draw."""
    runner = Runner(registry.model, registry.max_decisions)
    return runner.execute(ScoredRun, get_draw(source, index), np.random.default_rng(0)).plates


def _score_by_replay(
    runner: Runner, source: SLPResult, indexes: np.ndarray, rng: np.random.Generator
) -> _Scores | None:
    """Return None if a draw needs staging."""
    rows = []
    for index in indexes:
        if (run := runner.execute(ScoredRun, get_draw(source, index), rng)).ending != "returned":
            return None
        observed = {name: x for name, x in run.terms.items() if name not in run.factor_names}
        rows.append((observed or run.terms, run.log_priors, run.replicas))
    return _Scores(*map(stack_values, zip(*rows, strict=True)))


def _score_by_staging(
    registry: Registry, source: SLPResult, indexes: np.ndarray, rng: np.random.Generator
) -> _Scores | None:
    """Return None if `keep` has excluded a latent."""
    if not (slp := find_slp(registry, source)) or not has_all_latents(slp, source):
        return None
    latents = {site.name: source.posterior.values[site.name][indexes] for site in slp.latents}
    terms = pointwise_log_likelihood(slp, latents)
    terms = terms or pointwise_log_likelihood(slp, latents, ("factor",))
    # A masked or scaled latent has a factor of its own name, which is a part of its prior.
    nodes: dict[str, list[Node]] = {x.name: [] for x in slp.sites if x.role in ("latent", "pinned")}
    replicas, population = {}, Population(np.arange(len(indexes)), latents)
    for site in slp.sites:
        if site.name in nodes:
            nodes[site.name].append(site.log_prob)
        elif site.role == "observed":
            with contextlib.suppress(ModelError):
                replicas[site.name] = population.draw(create_replica(site), rng)
    totals = evaluate_at_draws(slp, list(map(rolled_sum, nodes.values())), latents) if nodes else []
    slp.release()
    return _Scores(
        {name: np.broadcast_to(x, (len(indexes), *x.shape[1:])) for name, x in terms.items()},
        {name: np.broadcast_to(x, len(indexes)) for name, x in zip(nodes, totals, strict=True)},
        replicas,
    )


def _concatenate_shared(parts: Sequence[Values]) -> Values:
    """Return the arrays that all of `parts` have in one shape."""
    return {
        name: np.concatenate([part[name] for part in parts])
        for name, first in parts[0].items()
        if all(name in part and part[name].shape[1:] == first.shape[1:] for part in parts)
    }


def _join_log_likelihoods(parts: Sequence[Values]) -> Values:
    """Return the pointwise log likelihoods as one variable, as `arviz.loo` requires."""
    terms = _concatenate_shared(parts)
    if len(terms) < max(map(len, parts)):
        return _warn_omitted("the SLPs' observed sites differ in name or shape")
    if len(terms) < 2:
        return {name: x if x.ndim > 1 else x[:, None] for name, x in terms.items()}
    flat = [term.reshape(len(term), math.prod(term.shape[1:])) for term in terms.values()]
    return {"observations": np.concatenate(flat, axis=1)}


def _warn_omitted(reason: str) -> dict:
    warnings.warn(f"There are no pointwise log likelihoods, as {reason}.", stacklevel=5)
    return {}
