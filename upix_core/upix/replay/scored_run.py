"""A run at stored values that also keeps each latent's log prior, and each name's plates."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from upix.caching import run_cache
from upix.graph import rolled_sum
from upix.graph.eager import Concrete
from upix.graph.eager.host_function import HostFunction
from upix.replay.concrete_run import Abort
from upix.replay.constructors import DistributionCache
from upix.replay.predictive_run import PredictiveRun
from upix.replay.site_function import SiteFunction
from upix.slp.pointwise import build_checked_log_prob
from upix.staging.statements import Site


class ScoredRun(PredictiveRun):
    """Draws no latent, and is "impossible" from the first site that has zero density."""

    def __init__(
        self,
        distributions: DistributionCache,
        max_decisions: int,
        given: Mapping[str, Any],
        rng: np.random.Generator,
    ) -> None:
        super().__init__(distributions, max_decisions, given, (), rng)
        self.log_priors: dict[str, float] = {}
        #: The name, size and negative axis of each plate around a site or deterministic.
        self.plates: dict[str, list[tuple[str, int, int]]] = {}

    @property
    def log_density(self) -> float:
        return sum(self.log_priors.values()) + sum(x.sum() for x in self.terms.values())

    def sample(self, name: str, distribution: dist.Distribution, observed: Any) -> Any:
        value = super().sample(name, distribution, observed)
        if observed is None and name not in self.log_priors:
            form = self._find_closed_form(distribution)
            self._add_prior(name, form.compute_log_prior(value.value) if form else 0.0)
        return value

    def process_message(self, msg: Any) -> None:
        if msg["type"] in ("sample", "deterministic"):
            event_dim = msg["fn"].event_dim if msg["type"] == "sample" else 0
            frames = msg.get("cond_indep_stack", ())
            self.plates[msg["name"]] = [(x.name, x.size, x.dim - event_dim) for x in frames]
        super().process_message(msg)

    def _get_latent(
        self, name: str, site: Site, function: SiteFunction, operands: Sequence[Concrete]
    ) -> np.ndarray:
        if name not in self._given:
            raise Abort("unsupported")
        return super()._get_latent(name, site, function, operands)

    def _add_results(
        self,
        message: Any,
        function: SiteFunction,
        operands: list[Concrete],
        results: list[np.ndarray],
        is_uncertain: bool,
    ) -> Concrete:
        if function.latents or function.outputs:
            arrays = [x.value for x in operands] + results[1 : 1 + len(function.latents)]
            log_prior, masked_count = _create_prior_function(function)(arrays)
            self._add_prior(message["name"], math.nan if masked_count else float(log_prior))
        return super()._add_results(message, function, operands, results, is_uncertain)

    def _add_prior(self, name: str, log_prior: float) -> None:
        if not math.isfinite(log_prior):
            raise Abort("impossible" if log_prior == -math.inf else "unsupported")
        self.log_priors[name] = log_prior

    def _add_term(self, name: str, term: np.ndarray) -> None:
        super()._add_term(name, term)
        if term.sum() == -np.inf:
            raise Abort("impossible")


@run_cache(2048)
def _create_prior_function(function: SiteFunction) -> HostFunction:
    total = rolled_sum(list(map(build_checked_log_prob, function.sites)))
    inputs = [*function.inputs, *(site.value for site in function.latents)]
    return HostFunction(inputs, [total, function.masked_count])
