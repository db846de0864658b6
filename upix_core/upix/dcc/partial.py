"""What a run gives that has found no posterior: rough draws if it was stopped, else an error."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from upix.checkpoint.continuation import Continuation, ContinuationState
from upix.errors import ModelError
from upix.plugins.protocols import Estimate, Method
from upix.plugins.standings import Entry
from upix.sampling.draws import Draws
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP
from upix.slp.tree import Path
from upix.slp.validation import explain_zero_density
from upix.weights import log_sum

_MAX_ELEMENTS, _MAX_SECONDS = 2**15, 0.3
_DOUBT = "its first visit did not finish, so these are not posterior draws and log Z is unknown"


def make_partial_entries(
    slps: Sequence[SLP],
    offered: Mapping[Path, tuple[Draws, float]],
    get_method: Callable[[SLP], Method],
    rng: np.random.Generator,
) -> dict[Path, Entry]:
    """Entries with no visits and unbounded errors, from `offered` results or else prior draws."""
    slps = [slp for slp in slps if slp.ending == "returned"]
    found = [(slp, *offered[slp.path]) for slp in slps if slp.path in offered]
    entries = {}
    for slp, draws, log_evidence in found or _draw_feasible(slps, rng):
        diagnostics = {"method": "unfinished"}
        estimate = Estimate(log_evidence, math.inf, 1.0, 1.0, math.inf, diagnostics, (_DOUBT,))
        state = ContinuationState(estimate, draws)
        entries[slp.path] = Entry(slp, Continuation(get_method(slp)), state, estimate, 0)
    return entries


def explain_no_posterior(slps: Sequence[SLP], rng: np.random.Generator) -> ModelError:
    for slp in slps:
        if reason := explain_zero_density(slp, draw_prior(slp.latents, 256, rng)):
            return ModelError(
                f"No run of the model was found with positive probability, in {len(slps)} "
                f"SLP(s): {reason}"
            )
    return ModelError("No SLP was found that a run of the model can take to its end.")


def _draw_feasible(slps: Sequence[SLP], rng: np.random.Generator) -> list[tuple[SLP, Draws, float]]:
    """Prior draws with positive likelihood, and log Z from them, of the first SLP that has any."""
    found: list[tuple[SLP, Draws, float]] = []
    deadline = time.time() + _MAX_SECONDS
    for slp in slps:
        size = sum(site.value.size for site in slp.latents)
        for count in (1, 4, 32, 256):
            start, values = time.time(), draw_prior(slp.latents, count, rng)
            (log_weights,) = slp.densities.likelihood(*values.values())
            if (rows := np.flatnonzero(np.isfinite(log_weights))).size:
                feasible = {name: array[rows] for name, array in values.items()}
                log_mean = float(log_sum(log_weights[rows])) - math.log(len(log_weights))
                found = [(slp, Draws(feasible, np.full(rows.size, 1 / rows.size)), log_mean)]
            if time.time() + 8 * (time.time() - start) > deadline or count * size > _MAX_ELEMENTS:
                break
        if found or time.time() > deadline:
            break
    return found
