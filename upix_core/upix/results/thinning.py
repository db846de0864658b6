"""Reducing a large result to the draws and the precision that its tolerance needs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from upix.errors import ModelError
from upix.results.record import SLPResult
from upix.results.scoring import evaluating_model, find_slp
from upix.sampling.draws import MAX_STORED, Draws
from upix.weights import resample_systematic

_MAX_UNTHINNED_BYTES = 10**7
# An SLP keeps this many draws whatever its weight, if an equal share of the total allows it.
_MIN_DRAW_COUNT = 500
# A derived array of at least this size is stored as float32, if that rounds each element by less
# than this fraction of the sd of the array's elements over the draws.
_MIN_ROUNDED_SIZE, _MAX_ROUNDING = 16, 1e-3


def thin_slps(slps: Sequence[SLPResult], tolerance: float) -> tuple[SLPResult, ...]:
    """Keep 1 / `tolerance`² draws. That adds at most `tolerance`² / 4 to a frequency's variance."""
    arrays = (x for slp in slps for x in (slp.posterior.weights, *slp.posterior.values.values()))
    if sum(x.nbytes for x in arrays if x.strides[0]) <= _MAX_UNTHINNED_BYTES:
        return tuple(slps)
    total, rng, derived = tolerance**-2, np.random.default_rng(0), _list_derived_names(slps[0])
    # Chains that move between SLPs record the SLP of each draw, so all their draws must stay.
    total = MAX_STORED if "slp_ranks" in slps[0].diagnostics else total
    thinned = []
    for slp in slps:
        count = math.ceil(max(slp.weight * total, min(_MIN_DRAW_COUNT, total / len(slps))))
        draws, size = slp.posterior, slp.diagnostics["effective_size"]
        # An exact method's draws may be an enumeration, which has no Monte Carlo error.
        if len(draws.weights) > count and size < math.inf:
            draws = _thin_draws(draws, count, rng)
            size = 1 / (1 / max(size, 1.0) + 1 / count - 1 / len(slp.posterior.weights))
        values = {x: _round(y) if x in derived else y for x, y in draws.values.items()}
        diagnostics = {**slp.diagnostics, "effective_size": size}
        thinned.append(
            replace(slp, posterior=replace(draws, values=values), diagnostics=diagnostics)
        )
    return tuple(thinned)


def _thin_draws(draws: Draws, count: int, rng: np.random.Generator) -> Draws:
    if draws.chains:
        by_chain = np.arange(len(draws.weights)).reshape(draws.chains, -1)
        indexes = by_chain[:, :: len(draws.weights) // count].ravel()
        weights = draws.weights[indexes]
    else:
        indexes, weights = np.unique(
            resample_systematic(draws.weights, count, rng), return_counts=True
        )
    values = {
        name: x[indexes] if x.strides[0] else x[: len(indexes)] for name, x in draws.values.items()
    }
    return replace(draws, values=values, weights=weights / weights.sum())


def _list_derived_names(source: SLPResult) -> Collection[str]:
    """Latents are never rounded, as that could take them off their support or their path."""
    if source.registry is None:
        return ()
    with evaluating_model():
        try:
            slp = find_slp(source.registry, source)
        except ModelError:
            return ()
        return {output.name for output in slp.outputs} if slp else ()


def _round(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.float64 or array[0].size < _MIN_ROUNDED_SIZE or not array.strides[0]:
        return array
    with np.errstate(all="ignore"):
        rounded = array.astype(np.float32)
        errors, scales = np.abs(rounded - array).max(0), array.std(0)
    scales = np.where(np.ptp(array, axis=0) > 0, scales, scales.mean())
    return rounded if (errors <= _MAX_ROUNDING * scales).all() else array
