"""The model's SLPs and densities at stored draws."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from upix.caching import retain_run_caches
from upix.errors import ModelError
from upix.graph import Node, rolled_sum
from upix.plugins.task import apply_numerical_settings
from upix.replay.concrete_run import UNSTAGED
from upix.results.record import SLPResult
from upix.seeds import create_generator
from upix.slp.loops import vectorize_sites
from upix.slp.pointwise import evaluate_at_draws
from upix.slp.slp import SLP, Registry
from upix.slp.traces import run_with_values
from upix.staging.statements import Site


@contextmanager
def evaluating_model() -> Iterator[None]:
    """The numerical settings of a run. Caches of the model's data are emptied on exit."""
    with retain_run_caches(), apply_numerical_settings():
        yield


def get_draw(source: SLPResult, index: int) -> dict[str, Any]:
    return {name: x[index] for name, x in source.posterior.values.items()}


def find_slp(registry: Registry, source: SLPResult) -> SLP | None:
    """Return the SLP of `source`, or None if what `keep` has excluded leaves it unknown."""
    known = get_draw(source, int(source.posterior.weights.argmax()))
    slp, trace = run_with_values(registry, known, create_generator(0))
    drawn = [name for name, x in trace.items() if name not in known or known[name].shape != x.shape]
    if drawn and drawn[0] not in source.unkept:
        raise ModelError(
            f"{registry.model} is not the fitted model: it has no SLP {source.label!r}."
        )
    if drawn:
        # The excluded sites may be pinned ones, whose values a true path implies.
        if source.path[:1] == (UNSTAGED,):
            return None
        try:
            slp = registry.follow(source.path)
        except ValueError:
            return None
        if slp.path != source.path:
            return None
    if slp.failure:
        raise slp.failure
    return slp


def has_all_latents(slp: SLP, source: SLPResult) -> bool:
    values = source.posterior.values
    return all(x.name in values and values[x.name].shape[1:] == x.value.shape for x in slp.latents)


def require_slp(registry: Registry, source: SLPResult) -> SLP:
    """Return the SLP of `source`, all of whose latents must have draws."""
    if not (slp := find_slp(registry, source)) or not has_all_latents(slp, source):
        names = ", ".join(source.unkept[:3])
        raise ValueError(f"This needs the draws of all latents, but `keep` excluded {names}.")
    return slp


def sum_log_probs(sites: Sequence[Site]) -> Node:
    return rolled_sum([site.log_prob for site in vectorize_sites(sites)])


class BestDraw(NamedTuple):
    """One draw. `log_prior` includes the probabilities of pinned sites."""

    values: dict[str, Any]
    log_likelihood: float
    log_prior: float


def find_best_draw(registry: Registry, source: SLPResult, by: str) -> BestDraw:
    if by not in ("likelihood", "posterior"):
        raise ValueError(f'by must be "likelihood" or "posterior", not {by!r}')
    with evaluating_model():
        slp = require_slp(registry, source)
        priors = [site for site in slp.sites if site.role in ("latent", "pinned")]
        others = [site for site in slp.sites if site.role in ("observed", "factor")]
        nodes = [sum_log_probs(others), sum_log_probs(priors)]
        log_likelihoods, log_priors = evaluate_at_draws(slp, nodes, source.posterior.values)
        slp.release()
    best = int(np.nanargmax(log_likelihoods + log_priors if by == "posterior" else log_likelihoods))
    return BestDraw(get_draw(source, best), float(log_likelihoods[best]), float(log_priors[best]))
