"""Marginalization of unbounded counts, up to a limit that the posterior draws must confirm."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix.analysis import compute_bounds, draw_site
from upix.api import (
    SLP,
    Draws,
    Estimate,
    Method,
    Request,
    Site,
    Unsuitable,
    Values,
    draw_prior,
    normalised,
    resample_systematic,
)
from upix_exact.marginalization import MarginalizedSLP, drawn_back, summed_out

_PRIOR_DRAW_COUNT, _CHECKED_DRAW_COUNT = 64, 256
# The prior alone raises the limit only while the tables have at most this many entries.
_MIN_LIMIT, _MAX_INITIAL_ENTRIES = 16, 2**14
# The limit must be `_MARGIN` times the counts. If their survival function falls as n⁻² or faster,
# less mass then lies beyond the limit than within the margin. A new limit is `_GROWTH` times them.
_MARGIN, _GROWTH = 1.5, 2.0


@dataclass(frozen=True)
class TruncatedCountsState:
    limit: int
    method_state: Any


@dataclass(frozen=True)
class TruncatedCounts:
    """Runs `method` with the discrete sites summed out, and unbounded ones up to a limit.

    At draws of the other latents, two probabilities must be below the tolerance: that any count is
    in the top third of the range, and that the prior puts a count above the limit. Otherwise
    `method` starts again with a higher limit. Raises `Unsuitable` if the tables get too large.
    """

    method: Method

    def advance(
        self, slp: SLP, state: TruncatedCountsState | None, request: Request
    ) -> tuple[TruncatedCountsState, Estimate]:
        rng = request.rng()
        state = state or TruncatedCountsState(_choose_initial_limit(slp, request), None)
        while True:
            marginal = _marginalize_up_to(slp, state.limit)
            method_state, estimate = self.method.advance(marginal, state.method_state, request)
            draws = self.method.draws(marginal, method_state)
            count = max(_CHECKED_DRAW_COUNT, round(4 / request.tolerance))
            rows = resample_systematic(draws.weights, count, rng)
            values = {name: array[rows] for name, array in draws.values.items()}
            limit = _revise_limit(marginal, values, request.tolerance, rng)
            if limit == state.limit:
                break
            state, request = TruncatedCountsState(limit, None), replace(request, effort=0.0)
        summed_count = len(slp.latents) - len(marginal.latents)
        diagnostics = {**estimate.diagnostics, "summed_out": summed_count, "count_limit": limit}
        return TruncatedCountsState(limit, method_state), replace(estimate, diagnostics=diagnostics)

    def draws(self, slp: SLP, state: TruncatedCountsState) -> Draws:
        draws = self.method.draws(summed_out(slp, state.limit), state.method_state)
        return drawn_back(slp, draws, state.limit)


def list_unbounded_counts(slp: SLP) -> list[Site]:
    """A site such as `Binomial(n, p)` is not among them, since n bounds it."""
    highs = ((x, x.prior.call(compute_bounds)[1]) for x in slp.latents if x.is_discrete)
    return [site for site, high in highs if high.is_constant and np.isinf(high.value).any()]


def _marginalize_up_to(slp: SLP, limit: int) -> MarginalizedSLP:
    marginal = summed_out(slp, limit)
    if not isinstance(marginal, MarginalizedSLP) or list_unbounded_counts(marginal):
        raise Unsuitable(f"its counts cannot be summed out up to {limit}")
    return marginal


def _choose_initial_limit(slp: SLP, request: Request) -> int:
    """Return a limit that suits the likeliest of a few prior draws, and the others if cheap."""
    meter, rng, sites = request.meter(), request.rng(), list_unbounded_counts(slp)
    values = draw_prior(slp.latents, _PRIOR_DRAW_COUNT, rng)
    affordable = _MAX_INITIAL_ENTRIES / sum(site.value.size for site in sites)
    limit = int(max(_MIN_LIMIT, min(_MARGIN * _stack_counts(sites, values).max(), affordable)))
    while True:
        marginal = _marginalize_up_to(slp, limit)
        arrays = [values[site.name] for site in marginal.latents]
        log_weights = np.nan_to_num(
            meter.run(marginal.densities.likelihood, *arrays)[0], nan=-np.inf, neginf=-np.inf
        )
        if log_weights.max() == -np.inf:
            limit = int(_GROWTH * limit)
            continue
        rows = resample_systematic(normalised(log_weights), _PRIOR_DRAW_COUNT, rng)
        best = {site.name: values[site.name][rows] for site in marginal.latents}
        if (revised := _revise_limit(marginal, best, 0.5, rng)) == limit:
            return limit
        limit = revised


def _revise_limit(
    marginal: MarginalizedSLP, values: Values, probability: float, rng: np.random.Generator
) -> int:
    """Return the limit of `marginal` if it passes both tests at `values`, or else a higher one."""
    sites, limit = list_unbounded_counts(marginal.original), marginal.count_limit
    assert limit
    counts = _stack_counts(sites, marginal.sample_discrete(values, rng))
    # The prior of all summed sites shows where a second, distant mode of a count could lie.
    known = {x.value: np.moveaxis(values[x.name], 0, -1) for x in marginal.latents}
    for site in marginal.domains.sites:
        known[site.value] = draw_site(site, known, len(counts), rng)
    replicates = _stack_counts(sites, {x.name: np.moveaxis(known[x.value], -1, 0) for x in sites})
    required = max(
        np.quantile(counts.max(1), 1 - probability),
        np.quantile(replicates, 1 - probability, axis=0).max() / _MARGIN,
    )
    return limit if _MARGIN * required <= limit else int(_GROWTH * required)


def _stack_counts(sites: list[Site], values: Values) -> np.ndarray:
    """Return draws × elements."""
    return np.hstack([values[x.name].reshape(len(values[x.name]), -1) for x in sites])
