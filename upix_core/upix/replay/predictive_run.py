"""A run that takes its latents' values by name, and scores and replicates the observations."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from upix.errors import ModelError
from upix.graph import ancestors, evaluate
from upix.graph.eager import Concrete, as_concrete
from upix.replay.concrete_run import MAX_UNCERTAIN_LOG_PROBABILITY, Abort, ConcreteRun
from upix.replay.constructors import DistributionCache
from upix.replay.site_function import SiteFunction, create_message, find_site_function
from upix.slp.prior import draw_site
from upix.staging.statements import Site

# Staging an SLP costs about as much as this many runs.
_RUNS_PER_STAGING = 32


def prefers_replay(slp_count: int, draw_count: int) -> bool:
    """Return whether a run for each draw is cheaper than staging each SLP, where that is slow."""
    return slp_count > _RUNS_PER_STAGING and draw_count < _RUNS_PER_STAGING * slp_count


class PredictiveRun(ConcreteRun):
    """The concrete form of `pointwise_log_likelihood` and of the replicas of a prediction.

    The run is "unsupported" if a latent has no usable value, or if a term is NaN or +inf.

    Args:
        distributions: Shared between runs.
        max_decisions: A run with more decisions is cut.
        given: Values of latents. Further names are ignored.
        required: Latents that must not be drawn in place of a given value.
        rng: Draws other latents and `replicas`. With None there are neither, nor any `values`.
    """

    def __init__(
        self,
        distributions: DistributionCache,
        max_decisions: int,
        given: Mapping[str, Any],
        required: Collection[str] = (),
        rng: np.random.Generator | None = None,
    ) -> None:
        super().__init__(distributions, max_decisions, rng is not None)
        #: The log density of each batch element of each observed site and factor, in their order.
        self.terms: dict[str, np.ndarray] = {}
        self.factor_names: list[str] = []
        self.replicas: dict[str, np.ndarray] = {}
        self._given, self._required, self._rng = given, required, rng

    @property
    def is_rejected(self) -> bool:
        """Whether a factor is minus infinity."""
        return any(np.isneginf(self.terms[name]).any() for name in self.factor_names)

    def sample(self, name: str, distribution: dist.Distribution, observed: Any) -> Any:
        self._register_name(name)
        if observed is not None:
            self.sample_message(create_message(name, distribution, observed))
            return observed
        form, value = self._find_closed_form(distribution), self._given.get(name)
        if form and value is not None and value.shape == form.shape:
            if not form.is_discrete:
                return self._add_latent(name, value.astype(np.float64), None)
            result = form.evaluate_latent([value])
            if result and result[1] < MAX_UNCERTAIN_LOG_PROBABILITY:
                return self._add_latent(name, result[0], form.is_binary)
        return self.sample_message(create_message(name, distribution, None))

    def factor(self, name: str, log_weight: Any) -> None:
        self._register_name(name)
        self._add_term(name, as_concrete(log_weight).value.astype(float))
        self.factor_names.append(name)

    def sample_message(self, message: Any) -> Any:
        name = message["name"]
        function, operands = find_site_function(message)
        arrays = [x.value for x in operands]
        arrays += [self._get_latent(name + x.name, x, function, operands) for x in function.latents]
        term, *results = function.evaluate_values(arrays)
        if not function.latents and not function.outputs:
            (site,) = function.sites
            self._add_term(name, self._drop_masked(term, function, operands))
            if site.role == "factor":
                self.factor_names.append(name)
            elif self._rng:
                with contextlib.suppress(ModelError):
                    self.replicas[name] = self._draw(function.replica, function, operands)
        is_uncertain = len(function.sites) == 1 and term.sum() < MAX_UNCERTAIN_LOG_PROBABILITY
        return self._add_results(message, function, operands, results, is_uncertain)

    def _get_latent(
        self, name: str, site: Site, function: SiteFunction, operands: Sequence[Concrete]
    ) -> np.ndarray:
        value = self._given.get(name)
        if value is None and self._rng and name not in self._required:
            return self._draw(site, function, operands)
        if value is None or value.shape != site.value.shape:
            raise Abort("unsupported")
        return np.asarray(value, site.value.dtype)

    def _draw(self, site: Site, function: SiteFunction, operands: Sequence[Concrete]) -> np.ndarray:
        assert self._rng
        known = {x: y.value[..., None] for x, y in zip(function.inputs, operands, strict=True)}
        with jax.core.eval_context():
            return draw_site(site, known, 1, self._rng)[..., 0]

    def _drop_masked(
        self, term: np.ndarray, function: SiteFunction, operands: Sequence[Concrete]
    ) -> np.ndarray:
        """Return only the counted elements of `term`, if the path fixes the site's mask."""
        if (mask := function.counted_terms) is None:
            return term
        used = set(ancestors([mask]))
        known = {x: y for x, y in zip(function.inputs, operands, strict=True) if x in used}
        if any(array.sources & ~self._pinned_sources for array in known.values()):
            return term
        is_counted = evaluate([mask], {x: y.value[..., None] for x, y in known.items()})[0][..., 0]
        return term if is_counted.all() else term[np.broadcast_to(is_counted, term.shape)]

    def _add_term(self, name: str, term: np.ndarray) -> None:
        if not (term < np.inf).all():
            raise Abort("unsupported")
        self.terms[name] = term
