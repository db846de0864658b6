"""Rejection on the prior, before a loop of unbounded length such as an ODE solver's can run.

Optimizers and heavy-tailed proposals try values that the prior all but rules out, and there such a
loop may not end. So the prior is truncated at a low density, and lower if draws come near that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from upix.api import (
    SLP,
    Draws,
    Estimate,
    Method,
    Request,
    Site,
    create_generator,
    draw_prior,
    run_cache,
)
from upix.graph import Op, Program, ancestors, apply, constant, rolled_sum

# In nats below the least density of 1,024 prior draws. A few latents then lose about 10⁻⁷ of mass.
_FIRST_MARGIN = 10.0
# Draws within this many nats of the truncation show that it may cut off posterior mass.
_BOUNDARY_WIDTH = 3.0


@run_cache(256)
def find_loop_inputs(slp: SLP) -> tuple[Site, ...]:
    """Return the continuous latents that a `while` loop in the density depends on."""
    nodes = ancestors(node for site in slp.sites for node in site.nodes)
    loops = [node for node in nodes if node.op and _has_while_loop(node.op)]
    sources = set(ancestors(loops))
    return tuple(site for site in slp.latents if site.value in sources and not site.is_discrete)


def _has_while_loop(op: Op) -> bool:
    return op.name == "while" or _contains_while_loop(op.params)


def _contains_while_loop(params: Mapping[str, Any]) -> bool:
    equations = (x for jaxpr in jex.jaxprs_in_params(params) for x in jaxpr.eqns)
    return any(x.primitive.name == "while" or _contains_while_loop(x.params) for x in equations)


class _TruncatedSLP(SLP):
    """`slp` with zero likelihood where its loops' inputs have a log prior under `min_log_prior`.

    The loops run on a typical prior draw there instead.
    """

    def __init__(self, slp: SLP, margin: float) -> None:
        super().__init__(slp.registry, slp.parent, slp.path, (), (), slp.ending, slp.failure)
        self._original, self._margin, inputs = slp, margin, find_loop_inputs(slp)
        self.cuts = slp.cuts
        log_prior = rolled_sum([site.log_prob for site in inputs])
        #: The latents' values → the log prior of the loops' inputs.
        self.log_prior = Program([site.value for site in slp.latents], [log_prior])
        draws = draw_prior(slp.latents, 1024, create_generator(slp.digest))
        (log_priors,) = self.log_prior(*draws.values())
        self.min_log_prior = (
            np.min(log_priors, where=np.isfinite(log_priors), initial=np.inf) - margin
        )
        typical = np.argsort(log_priors)[len(log_priors) // 2]
        is_kept = apply(jnp.greater, log_prior, constant(self.min_log_prior))
        values = {
            site.value: apply(jnp.where, is_kept, site.value, constant(draws[site.name][typical]))
            for site in inputs
        }
        variables = {site.value for site in inputs}
        statements = [
            x if isinstance(x, Site) and x.value in variables else x.given(values)
            for x in slp.statements
        ]
        log_weight = apply(jnp.where, is_kept, constant(0.0), constant(-np.inf))
        truncation = Site("truncation of the prior", "factor", log_weight, None, inputs[0].source)
        self._statements = (*statements, truncation)

    @functools.cached_property
    def statements(self) -> tuple[Any, ...]:
        return self._statements

    def __reduce__(self) -> tuple[Any, ...]:
        return _truncate, (self._original, self._margin)


@run_cache(64)
def _truncate(slp: SLP, margin: float) -> _TruncatedSLP:
    return _TruncatedSLP(slp, margin)


@dataclass(frozen=True)
class TruncatedState:
    margin: float
    method_state: Any


@dataclass(frozen=True)
class TruncatedPrior:
    """`method`, with the prior truncated if the density has a `while` loop."""

    method: Method

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        is_truncated = isinstance(state, TruncatedState) if state else bool(find_loop_inputs(slp))
        if not is_truncated:
            return self.method.advance(slp, state, request)
        state = state or TruncatedState(_FIRST_MARGIN, None)
        while True:
            truncated = _truncate(slp, state.margin)
            method_state, estimate = self.method.advance(truncated, state.method_state, request)
            state = replace(state, method_state=method_state)
            if estimate.log_evidence == -math.inf:
                return state, estimate
            draws = self.draws(slp, state)
            (log_priors,) = truncated.log_prior(*(draws.values[x.name] for x in slp.latents))
            is_near = log_priors < truncated.min_log_prior + _BOUNDARY_WIDTH
            if draws.weights @ is_near < request.tolerance / 10:
                return state, estimate
            state, request = TruncatedState(3 * state.margin, None), replace(request, effort=0.0)

    def draws(self, slp: SLP, state: Any) -> Draws:
        if not isinstance(state, TruncatedState):
            return self.method.draws(slp, state)
        return self.method.draws(_truncate(slp, state.margin), state.method_state)
