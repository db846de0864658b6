"""The prior probability of an SLP, which turns posterior odds into Bayes factors."""

from __future__ import annotations

import math

import numpy as np

from upix.graph import Node, Program, ancestors, rolled_sum
from upix.seeds import create_generator
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP
from upix.staging.statements import Site
from upix.weights import compute_log_mean, normalised

_DRAW_COUNT, _MAX_COST, _MAX_ELEMENTS, _MIN_ESS = 8192, 3e7, 2**22, 16


def estimate_log_prior_mass(slp: SLP) -> tuple[float, float] | None:
    """Return the log prior mass and its standard error; None if too rare or too expensive."""
    pinned = rolled_sum([site.log_prob for site in slp.sites if site.role == "pinned"])
    nodes = [pinned, *(guard.holds for guard in slp.guards)]
    latents = _list_dependencies(slp, nodes)
    if not latents:
        return float(pinned.value), 0.0
    program = Program([site.value for site in latents], nodes)
    draw_size = sum(x.size for x in ancestors(x for site in latents for x in site.nodes))
    is_expensive = (
        program.cost(_DRAW_COUNT, False) > _MAX_COST or draw_size * _DRAW_COUNT > _MAX_ELEMENTS
    )
    if is_expensive or not program.interpretable:
        return None
    log_terms, *holds = program(
        *draw_prior(latents, _DRAW_COUNT, create_generator(slp.digest)).values()
    )
    is_inside = np.all([np.isfinite(log_terms), *(x.reshape(_DRAW_COUNT) for x in holds)], axis=0)
    log_terms = np.where(is_inside, log_terms, -np.inf)
    inverse_ess = float((normalised(log_terms) ** 2).sum())
    if not 0 < inverse_ess < 1 / _MIN_ESS:
        return None
    error = math.sqrt(max(inverse_ess - 1 / _DRAW_COUNT, 0.0))
    return compute_log_mean(log_terms), error


def _list_dependencies(slp: SLP, nodes: list[Node]) -> list[Site]:
    """Return the latents that `nodes` depend on, directly or through other latents' priors."""
    seen = set(ancestors(nodes))
    for site in reversed(slp.latents):
        if site.value in seen:
            seen.update(ancestors(site.nodes, seen))
    return [site for site in slp.latents if site.value in seen]
