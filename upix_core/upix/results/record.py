"""The data of a result, which the modules that summarize, plot and store it read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from upix.results.components import ComponentSet
from upix.results.posterior import Component, Mixture, suggest_name
from upix.slp.slp import Registry
from upix.weights import normalised, resample_systematic


class Round(NamedTuple):
    """A run's state after one round. `error` is the standard error that `tolerance` bounds."""

    seconds: float
    slps: int
    error: float
    log_evidence: float
    log_evidence_se: float


@dataclass(frozen=True, repr=False, eq=False)
class SLPResult(Component):
    """One SLP's component of the posterior."""

    #: The integral of prior times likelihood over the SLP, so its prior mass is included.
    log_evidence: float | None
    log_evidence_se: float | None
    #: Known for the highest-weight SLPs, unless the path's prior probability is very low.
    log_prior_mass: float | None
    log_prior_mass_se: float | None
    #: Whether it got only a pilot run, for negligible weight. Its log Z may then be biased low.
    is_rough: bool
    diagnostics: Mapping[str, Any]
    #: The warnings of its method.
    doubts: tuple[str, ...]
    #: The names whose draws `keep` excluded.
    unkept: tuple[str, ...]
    #: The model as it was staged, unaffected by later changes to its data. Never saved.
    registry: Registry | None = None

    def _get_all_names(self) -> Iterable[str]:
        return [*self.posterior.values, *self.unkept]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"registry": None}


@dataclass(frozen=True, repr=False, eq=False)
class RunRecord(Mixture[SLPResult]):
    """The fields of a `Result`, and the quantities that follow directly from them."""

    #: None if the run did not need to estimate it.
    log_evidence: float | None
    #: Infinite if SLPs of unknown evidence may outweigh the rest, so that log Z may be far higher.
    log_evidence_se: float | None
    #: The estimated posterior probability of the SLPs that were never opened; NaN if unknown.
    unexplored: float
    #: Their prior probability; NaN after chains that move between SLPs, which do not estimate it.
    unopened_prior_mass: float
    #: The accuracy goals that did not meet the tolerance.
    shortfalls: tuple[str, ...]
    seed: tuple[int, ...]
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    history: tuple[Round, ...]
    #: Seconds spent to "stage", "compile" and "run".
    seconds: Mapping[str, float]
    #: Those of `shortfalls` that are standard errors, which a looser tolerance would accept.
    precision_shortfalls: tuple[str, ...] = field(default=(), kw_only=True)
    #: The exchangeable components. With None, they are found from the model on first use.
    component_sets: tuple[ComponentSet, ...] | None = field(default=None, kw_only=True)

    @property
    def registry(self) -> Registry | None:
        return self.slps[0].registry if self.slps else None

    @property
    def converged(self) -> bool:
        """Whether the run met its tolerance."""
        return not self.shortfalls

    @property
    def effective_size(self) -> float:
        """The effective sample size (ESS) of all draws; infinite if the result is exact."""
        inverse = sum(s.weight**2 / (s.diagnostics["effective_size"] or 1.0) for s in self.slps)
        return 1 / inverse if inverse else math.inf

    @property
    def external_call_count(self) -> int:
        """The number of points at which the run evaluated functions of `call_external`."""
        return sum(slp.diagnostics.get("external_call_count", 0) for slp in self.slps)

    @property
    def slp_ranks(self) -> np.ndarray | None:
        """For chains that move between SLPs, the index in `slps` of each draw, as chains × draws.

        Each SLP's draws are in the order in which its index occurs here. None for other methods.
        """
        return self.slps[0].diagnostics.get("slp_ranks") if self.slps else None

    def slp(self, which: int | str | SLPResult) -> SLPResult:
        """Return an SLP by its rank or its label."""
        if isinstance(which, SLPResult):
            return which
        if not isinstance(which, str):
            return self.slps[which]
        for slp in self.slps:
            if slp.label == which:
                return slp
        hint = suggest_name(which, (slp.label for slp in self.slps[:1000]))
        raise KeyError(f"No SLP has the label {which!r}. {hint}")

    def log_bayes_factor(
        self, first: int | str | SLPResult, second: int | str | SLPResult
    ) -> tuple[float, float]:
        """Return log p(data | `first`) − log p(data | `second`) and its standard error."""
        logs, variance = [], 0.0
        for slp in map(self.slp, (first, second)):
            if slp.log_prior_mass is None or slp.log_prior_mass_se is None:
                raise ValueError(
                    f"The prior mass of {slp.label!r} is not known. Its log_evidence minus another "
                    "SLP's is their log posterior odds."
                )
            if slp.is_rough:
                raise ValueError(
                    f"{slp.label!r} has negligible weight and only a pilot estimate. Give it "
                    "more prior probability, or infer it as a model of its own."
                )
            # The error of the log Z that all weights of chains are scaled by cancels.
            is_relative = self.slp_ranks is not None
            if is_relative or slp.log_evidence is None or slp.log_evidence_se is None:
                with np.errstate(all="ignore"):
                    value = float(np.log(slp.weight))
                    error = float(np.divide(slp.weight_se, slp.weight))
            else:
                value, error = slp.log_evidence, slp.log_evidence_se
            logs.append(value - slp.log_prior_mass)
            variance += error**2 + slp.log_prior_mass_se**2
        return float(logs[0] - logs[1]), math.sqrt(variance)

    def holders(self, name: str) -> list[SLPResult]:
        if name not in self._holders and name in self._probs:
            raise KeyError(f"The draws of {name!r} were not stored. Add it to `keep`.")
        return super().holders(name)

    def resample(self, count: int, rng: np.random.Generator) -> list[tuple[SLPResult, np.ndarray]]:
        """Return `count` equally weighted draws, as indices into each SLP's `posterior`."""
        chosen = resample_systematic(np.array([slp.weight for slp in self.slps]), count, rng)
        return [
            (
                self.slps[rank],
                resample_systematic(self.slps[rank].posterior.weights, int(size), rng),
            )
            for rank, size in zip(*np.unique(chosen, return_counts=True), strict=True)
        ]

    def _get_weights(self, slps: Sequence[SLPResult]) -> np.ndarray:
        if any(slp.weight for slp in slps):
            return super()._get_weights(slps)
        # The weights have underflowed, but the log evidences still give their ratios.
        return normalised(np.array([slp.log_evidence or 0.0 for slp in slps]))
