"""The log predictive density: an average over posterior draws, or else a plugin's estimate."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from upix.errors import ConvergenceWarning, ModelError
from upix.pareto import estimate_pareto_k
from upix.plugins.protocols import Evidence
from upix.plugins.registry import get_plugin_registry
from upix.results.record import RunRecord, SLPResult
from upix.results.scoring import evaluating_model
from upix.slp.slp import Registry
from upix.staging.model import Model
from upix.weights import compute_log_mean, normalised

# Vehtari et al. (2024). With a lower ESS, the tail that k is fitted to may all have underflowed.
_MAX_PARETO_K, _MIN_ESS = 0.7, 20
# An unbiased estimate is this many nats too high less than once in 1,000 (Markov's inequality).
_MAX_EXCESS = 7.0


def average_densities(
    log_densities: np.ndarray, result: RunRecord, sources: Sequence[tuple[SLPResult, np.ndarray]]
) -> Evidence:
    """Return the log of the mean density over the draws `sources` of `result`."""
    count = len(log_densities)
    # The relative deviation of each run's density from the mean.
    deviations = count * normalised(log_densities) - 1
    variance = np.mean(deviations**2) * (1 / count + 1 / result.effective_size)
    ends = np.cumsum([len(indices) for _, indices in sources])
    for (source, _), part in zip(sources, np.split(deviations, ends[:-1]), strict=True):
        variance += (source.weight_se * part.mean()) ** 2
    log_density = compute_log_mean(log_densities)
    ess = count / (1 + np.mean(deviations**2))
    is_reliable = log_density > -math.inf and (
        ess > count / 2 or (ess > _MIN_ESS and estimate_pareto_k(log_densities) <= _MAX_PARETO_K)
    )
    return Evidence(log_density, math.sqrt(variance), bool(is_reliable))


def replace_average(
    average: Evidence,
    result: RunRecord,
    fitted: Model | None,
    new: Registry,
    is_fresh: Callable[[str], bool],
    seed: int,
) -> Evidence:
    """Return a plugin's estimate, or else warn and return `average` with an infinite error."""
    try:
        estimate = _ask_plugins(result, fitted, new, is_fresh, seed)
    except ModelError as error:
        estimate = f"inference with the fitted and the new data failed: {error}"
    if isinstance(estimate, Evidence):
        if average.log_evidence < estimate.log_evidence + estimate.log_evidence_se + _MAX_EXCESS:
            return estimate
        estimate = "inference with the fitted and the new data has missed a mode"
    message = (
        "log_density is unreliable, and probably too low: few posterior draws explain the new "
        f"data, and {estimate}."
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=5)
    return Evidence(average.log_evidence, math.inf, False)


def _ask_plugins(
    result: RunRecord,
    fitted: Model | None,
    new: Registry,
    is_fresh: Callable[[str], bool],
    seed: int,
) -> Evidence | str:
    registries = [new]
    if fitted is None:
        if result.registry is None:
            return "a loaded result does not hold its model. Pass it to predict as fitted_model"
        fitted, registries = result.registry.model, [new, result.registry]
    if any(map(_has_changed, registries)):
        return "the data of the fitted or the new model have changed since it was run"
    estimate = get_plugin_registry().manager.hook.upix_estimate_predictive_density(
        result=result, fitted=fitted, new=new.model, is_fresh=is_fresh, seed=seed
    )
    return estimate or "no plugin offers another estimate"


def _has_changed(registry: Registry) -> bool:
    """Return whether a staged path of the model now gives another graph."""
    if not (slp := next((x for x in registry.slps() if x.ending == "returned"), None)):
        return False
    with evaluating_model():
        restaged = Registry(registry.model, *registry.options).follow(slp.path, lambda _: 0)
        old, new = ([n.fingerprint for x in y.sites for n in x.nodes] for y in (slp, restaged))
    return old != new
