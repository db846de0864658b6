"""Stacking of SLPs (Reichelt, Ong and Rainforth 2024)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import scipy  # `scipy.optimize` is slow to import, and loads on first use

from upix import ConvergenceWarning, ModelError
from upix.api import (
    SLP,
    Effort,
    Entry,
    Path,
    Standings,
    Values,
    create_generator,
    pointwise_log_likelihood,
    resample_systematic,
)
from upix_numerics import split_rows, validate_counts
from upix_stacking.loo import LeaveOneOut, leave_one_out

_REPLICATES, _MAX_GROWTH = 24, 30.0
_MAX_PARETO_K = 0.7


@dataclass(frozen=True)
class Stacking:
    """The weights w that maximize Σ_i log Σ_k w_k p_k(y_i | the other observations).

    If no SLP is true, weighting by Z still concentrates on one as the data grow. These weights give
    the best predictive mixture. Their standard errors cover only Monte Carlo error.

    Args:
        sites: The observed sites or factors to predict, each element as one observation. By
            default, all observed sites. They must be the same in every SLP.
        candidates: The maximum number of SLPs to stack, in order of Z. The others get no weight.
        draws: The number of posterior draws to use from each SLP.
    """

    sites: Collection[str] | None = None
    candidates: int = 64
    draws: int = 4000

    def __post_init__(self) -> None:
        validate_counts(vars(self), candidates=1, draws=100)
        if self.sites is not None:
            sites = (self.sites,) if isinstance(self.sites, str) else tuple(self.sites)
            object.__setattr__(self, "sites", sites)

    def allocate(self, standings: Standings, tolerance: float) -> dict[Path, Effort]:
        """Give each candidate draws that meet `tolerance`, since any may get all of the weight."""
        visits = {}
        for entry in (standings.entries[i] for i in self._select_candidates(standings)):
            estimate = entry.estimate
            growth = 0.25 / tolerance**2 / max(estimate.effective_size, 1.0)
            if estimate.log_upper_bound is not None:
                visits[entry.slp.path] = Effort(estimate.effort, estimate.effort)
            elif growth > 1:
                remaining = estimate.effort * (1.25 * growth - 1)
                now = min(remaining, _MAX_GROWTH * estimate.effort)
                visits[entry.slp.path] = Effort(now, remaining)
        return visits

    def combine(self, standings: Standings) -> tuple[np.ndarray, np.ndarray]:
        weights, errors = np.zeros((2, len(standings)))
        chosen = self._select_candidates(standings)
        if len(chosen) == 1:
            weights[chosen] = 1.0
            return weights, errors
        entries = [standings.entries[index] for index in chosen]
        by_site = [self._compute_loo(entry) for entry in entries]
        _check_same_observations(entries, by_site)
        predictions = [_concatenate([sites[name] for name in sorted(sites)]) for sites in by_site]

        log_densities = np.stack([loo.log_densities for loo in predictions], axis=-1)
        replicates = np.array([stacking_weights(replicate) for replicate in log_densities])
        weights[chosen], errors[chosen] = replicates[0], replicates[1:].std(axis=0, ddof=1)
        for entry, loo, weight in zip(entries, predictions, replicates[0], strict=True):
            if weight > 0.01 and (count := int((loo.pareto_k > _MAX_PARETO_K).sum())):
                warnings.warn(
                    f"The leave-one-out predictions of {entry.slp} are unreliable for "
                    f"{count} of {len(loo.pareto_k)} observations (Pareto k up to "
                    f"{loo.pareto_k.max():.2g}): each is too influential. Use a likelihood "
                    "with heavier tails, or integrate out latents that only one observation has.",
                    ConvergenceWarning,
                    stacklevel=2,
                )
        return weights, errors

    def _select_candidates(self, standings: Standings) -> np.ndarray:
        log_evidences = np.array([entry.log_evidence for entry in standings])
        best = np.argsort(-log_evidences, kind="stable")[: self.candidates]
        return best[log_evidences[best] > -math.inf]

    def _compute_loo(self, entry: Entry) -> dict[str, LeaveOneOut]:
        """Return each site's PSIS-LOO, for the draws and for each bootstrap replicate."""
        slp, rng, draws = entry.slp, create_generator(entry.slp.digest), entry.draws()
        indices = resample_systematic(draws.weights, self.draws if slp.latents else 1, rng)
        # A Bayesian bootstrap, with the variance implied by the ESS and by this resampling.
        concentration = 1 / (1 + len(indices) / max(entry.estimate.effective_size, 1.0))
        counts = rng.standard_gamma(concentration, (1 + _REPLICATES, len(indices))) + 1e-300
        counts[0] = 1.0

        values = {site.name: draws.values[site.name][indices] for site in slp.latents}
        by_site = {}
        for name, terms in self._get_pointwise(slp, values).items():
            columns = terms.reshape(len(indices), -1)
            chunks = split_rows(columns.shape[1], len(indices))
            by_site[name] = _concatenate([leave_one_out(columns[:, x], counts) for x in chunks])
        return by_site

    def _get_pointwise(self, slp: SLP, values: Values) -> Values:
        if self.sites is None:
            terms = pointwise_log_likelihood(slp, values)
        else:
            terms = pointwise_log_likelihood(slp, values, ("observed", "factor"))
            if missing := [name for name in self.sites if name not in terms]:
                raise ModelError(f"{slp} has no observed site or factor {missing[0]!r} to stack.")
            terms = {name: terms[name] for name in self.sites}
        terms = {name: term for name, term in terms.items() if term.size}
        if not terms:
            raise ModelError(
                f"Stacking needs observations to predict, and {slp} has none. To count the "
                "elements of a factor as such, name it: Stacking(sites=[...])."
            )
        return terms


def stacking_weights(log_densities: np.ndarray) -> np.ndarray:
    """Return the mixture weights over columns that maximize the mean log density over rows."""
    densities = np.exp(log_densities - log_densities.max(axis=1, keepdims=True))
    count = densities.shape[1]

    # The minimizer of this convex function sums to one, so it needs no equality constraint.
    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixture = densities @ weights
        return weights.sum() - np.log(mixture).mean(), 1 - (1 / mixture) @ densities / len(mixture)

    start, bounds = np.full(count, 1 / count), [(1e-12, None)] * count
    options = {"ftol": 1e-15, "gtol": 1e-10}
    weights = scipy.optimize.minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    return weights / weights.sum()


def _concatenate(parts: list[LeaveOneOut]) -> LeaveOneOut:
    return LeaveOneOut(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))


def _check_same_observations(entries: list[Entry], by_site: list[dict[str, LeaveOneOut]]) -> None:
    sizes = [{name: len(actual.pareto_k) for name, actual in sites.items()} for sites in by_site]
    for entry, actual in zip(entries, sizes, strict=True):
        if actual != sizes[0]:
            name = min(actual.items() ^ sizes[0].items())[0]
            raise ModelError(
                f"Stacking needs the same observations in every SLP, but site {name!r} has "
                f"{sizes[0].get(name, 0)} in {entries[0].slp} and {actual.get(name, 0)} in "
                f"{entry.slp}. Observe them under the same names, or name the shared ones with "
                "Stacking(sites=[...])."
            )
