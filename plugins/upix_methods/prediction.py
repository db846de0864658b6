"""A predictive density as a ratio of evidences: p(new | fitted) = Z(fitted, new) / Z(fitted).

The numerator is a run of its own, so the new data may move the posterior to any SLP.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpyro.primitives import Messenger

from upix import Model, Result, infer
from upix.api import Evidence

# A tighter tolerance of the fit serves its probabilities. This one gives log Z to 0.05.
_MIN_TOLERANCE = 0.01
# Two estimates of one log Z agree within this many standard errors.
_MAX_SCORE = 5


def estimate_predictive_density(
    result: Result, fitted: Model, new: Model, is_fresh: Callable[[str], bool], seed: int
) -> Evidence | str:
    """Implement the hook `upix_estimate_predictive_density`."""
    settings = result.settings
    if settings["combiner"] != "evidence":
        return f"with combiner={settings['combiner']} it is no ratio of evidences"
    options = {name: settings[name] for name in ("max_seconds", "max_slps", "progress")}
    options |= {"tolerance": max(settings["tolerance"], _MIN_TOLERANCE), "keep": ()}
    options |= {"max_decisions": 2 * settings["max_decisions"]}
    # Other strategies may give a bound on log Z, or that of some SLPs only.
    strategies = [settings[kind] for kind in ("method", "proposer", "estimator")]
    is_reusable = strategies == ["auto", "frontier", None] and result.converged
    is_reusable &= bool(result.registry and result.registry.model is fitted)
    own = _get_evidence(result)
    denominator = (is_reusable and own) or _get_evidence(infer(fitted, seed=seed + 1, **options))
    if (
        own
        and denominator
        and abs((gap := _divide(own, denominator)).log_evidence)
        > (_MAX_SCORE * gap.log_evidence_se + 1e-6)
    ):
        return (
            f"a new run of the fitted model has log Z = {denominator.log_evidence:.2f}, and the "
            f"result {own.log_evidence:.2f}, so they are not the same posterior"
        )
    numerator = _get_evidence(infer(_concatenate(fitted, new, is_fresh), seed=seed, **options))
    if not numerator or not denominator:
        return "a run of the model with the fitted and the new data gave no estimate of log Z"
    return _divide(numerator, denominator)


def _get_evidence(result: Result) -> Evidence | None:
    value, error = result.log_evidence, result.log_evidence_se
    return None if value is None or error is None or error == math.inf else Evidence(value, error)


def _divide(numerator: Evidence, denominator: Evidence) -> Evidence:
    error = math.hypot(numerator.log_evidence_se, denominator.log_evidence_se)
    return Evidence(numerator.log_evidence - denominator.log_evidence, error)


def _concatenate(fitted: Model, new: Model, is_fresh: Callable[[str], bool]) -> Model:
    """Return the model that runs `fitted`, and then `new` with the latents that they share."""

    def run_both(*arguments: dict[Any, Any]) -> None:
        fitted_args, fitted_kwargs, new_args, new_kwargs = arguments
        with _Record() as record:
            fitted.function(*fitted_args.values(), **fitted_kwargs)
        with _Share({name: x for name, x in record.values.items() if not is_fresh(name)}):
            new.function(*new_args.values(), **new_kwargs)

    # Data in dicts are converted as a model's own arguments are.
    parts = (part for x in (fitted, new) for part in (dict(enumerate(x.args)), dict(x.kwargs)))
    return Model(run_both, tuple(parts))


class _Record(Messenger):
    """Collects the values that a posterior has: those of latents and of deterministics."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}

    def postprocess_message(self, msg: Any) -> None:
        if msg["type"] == "deterministic" or _is_latent(msg):
            self.values[msg["name"]] = msg["value"]

    def __enter__(self) -> _Record:
        super().__enter__()
        return self


class _Share(Messenger):
    """Gives latents their `values`, with no density, and prefixes the names of the other sites."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        self._values = values

    def process_message(self, msg: Any) -> None:
        if _is_latent(msg) and msg["name"] in self._values:
            msg.update(value=self._values[msg["name"]], stop=True)
        elif msg["type"] in ("sample", "deterministic"):
            msg["name"] = f"predicted/{msg['name']}"


def _is_latent(msg: Any) -> bool:
    return msg["type"] == "sample" and not msg["is_observed"]
