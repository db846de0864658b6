"""Single runs of a model: a trace of its values, and the SLP that a trace belongs to."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from upix.errors import ModelError
from upix.graph import Node, evaluate
from upix.seeds import convert_seed, create_generator
from upix.slp.prior import draw_site
from upix.slp.slp import SLP, Registry
from upix.slp.tree import Fork
from upix.staging.model import Model
from upix.staging.statements import Site, Statement


def run_with_values(
    registry: Registry, given: Mapping[str, Any], rng: np.random.Generator | None
) -> tuple[SLP, dict[str, np.ndarray]]:
    """Return the SLP and the latents of one run, which takes the `given` values of the right shape.

    Other latents are drawn from the prior with `rng`. Without it they are a `ModelError`.
    """
    known: dict[Node, Any] = {}
    trace: dict[str, np.ndarray] = {}

    def assign_latents(statements: Iterable[Statement]) -> None:
        for site in statements:
            if isinstance(site, Site) and site.role == "latent":
                if site.name in given and np.shape(given[site.name]) == site.value.shape:
                    known[site.value] = np.asarray(given[site.name], site.value.dtype)[..., None]
                elif rng is None:
                    raise ModelError(
                        f"The trace has no value of shape {site.value.shape} "
                        f"for site {site.name!r}.{site.source}"
                    )
                else:
                    known[site.value] = draw_site(site, known, 1, rng)
                trace[site.name] = known[site.value][..., 0]

    def choose(fork: Fork) -> int:
        assign_latents(fork.statements)
        return int(evaluate([fork.decision.condition], known)[0].item())

    slp = registry.follow((), choose)
    assign_latents(slp.last_statements)
    return slp, trace


def sample_from_prior(model: Model, rng_key: int | jax.Array) -> dict[str, np.ndarray]:
    """Return the latents of one run from the prior, by name."""
    return _check_finished(
        *run_with_values(_get_registry(model), {}, create_generator(*convert_seed(rng_key)))
    )[1]


def slp_from_decision_representative(model: Model, trace: Mapping[str, Any]) -> SLP:
    """Return the SLP that a run with these values of the latents takes."""
    return _check_finished(*run_with_values(_get_registry(model), trace, None))[0]


@functools.lru_cache(maxsize=1)
def _get_registry(model: Model) -> Registry:
    """Cache the registry across calls in a loop, so that only a new path runs the model."""
    return Registry(model)


def _check_finished(slp: SLP, trace: dict[str, np.ndarray]) -> tuple[SLP, dict[str, np.ndarray]]:
    if slp.ending == "truncated":
        raise ModelError(
            f"A run took more than max_decisions={slp.registry.max_decisions} decisions."
        )
    if slp.failure:
        raise slp.failure
    return slp, trace
