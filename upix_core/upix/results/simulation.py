"""Prior predictive sampling."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from upix.errors import ModelError
from upix.replay.predictive_run import prefers_replay
from upix.replay.prior_run import PriorRun
from upix.replay.runner import Runner
from upix.results.posterior import suggest_name
from upix.results.runs import (
    Runs,
    batch_replays,
    check_draw_count,
    gather_batches,
    list_sampled_names,
    merge_by_slp,
    score_population,
)
from upix.seeds import convert_seed, create_generator
from upix.slp.forward import run_forward
from upix.slp.replicas import remove_observation
from upix.slp.slp import Registry
from upix.slp.tree import MAX_DECISIONS
from upix.staging.model import Model
from upix.staging.statements import Site


def simulate(
    model: Model,
    *,
    draws: int = 1000,
    seed: int | jax.Array = 0,
    given: Mapping[str, Any] | None = None,
    max_decisions: int = MAX_DECISIONS,
) -> Runs:
    """Sample the prior predictive distribution. Observed sites are drawn in their data's shape.

    Factors are ignored, except that a run is rejected if one is -inf.

    Args:
        model: A function marked with `upix.model`, called with its inputs.
        draws: The number of runs.
        seed: An int or a JAX key.
        given: Values to fix sites at, by name: an intervention, which earlier sites do not see.
        max_decisions: Longer runs are dropped with a warning, and are an error if over 1%.
    """
    check_draw_count(draws)
    rng, given = create_generator(*convert_seed(seed)), given or {}
    with jax.enable_x64(True), np.errstate(all="ignore"):
        unobserved = model
        if isinstance(model, Model):
            unobserved = replace(model, function=_Unobserved(model.function))
        registry, batches = Registry(unobserved, max_decisions), []
        if not given and _has_many_paths(registry, draws, create_generator(*convert_seed(seed), 1)):
            runner = Runner(model, max_decisions)
            batches = batch_replays(registry, (runner.execute(PriorRun, rng) for _ in range(draws)))
        if not batches:
            fixed = functools.partial(_get_given, given, draws)
            populations = run_forward(registry, draws, fixed, rng)
            batches = [score_population(*pair, rng) for pair in merge_by_slp(populations, draws)]
        sites = list_sampled_names(batches)
        for name in given.keys() - sites:
            hint = suggest_name(name, sites)
            raise ValueError(f"{name!r} is given, but no run samples it. {hint}")
        return Runs(*gather_batches(batches, rng), frozenset(given))


class _Unobserved(Messenger):
    """Turns observed sites into latents."""

    def process_message(self, msg: Any) -> None:
        remove_observation(msg)


def _has_many_paths(registry: Registry, count: int, rng: np.random.Generator) -> bool:
    """Return whether `count` runs from the prior take so many paths that replay is cheaper.

    These runs are discarded, since keeping them only if they take few paths would bias them.
    """
    if not prefers_replay(count, count):
        return False
    slps = run_forward(registry, count, lambda _: None, rng)
    return any(prefers_replay(slp_count, count) for slp_count, _ in enumerate(slps, 1))


def _get_given(given: Mapping[str, Any], count: int, site: Site) -> np.ndarray | None:
    if site.name not in given:
        return None
    value = np.asarray(given[site.name], float)
    low, high = site.bounds
    is_valid = value.shape in ((), site.value.shape) and ((low <= value) & (value <= high)).all()
    if not is_valid or (site.is_discrete and (value % 1).any()):
        raise ModelError(
            f"The value given for site {site.name!r} is outside its support, or not of its shape "
            f"{site.value.shape}.{site.source}"
        )
    return np.broadcast_to(value, (count, *site.value.shape))
