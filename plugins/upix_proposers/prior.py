"""Proposer "prior": the paths of high prior mass, and random probes for the rest."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from upix import ModelError
from upix.analysis import Fork
from upix.api import SLP, Entry, Path, Registry, Remainder, Standings, log_sum
from upix_proposers.forward import estimate_unopened
from upix_proposers.probes import draw_probes
from upix_proposers.tree import PriorTree
from upix_proposers.unopened import Unopened

_LOG_MIN_MASS = math.log(1 / 500)
_FIRST_BATCH, _MAX_COMMON, _MAX_RARE = 4, 500, 48


@dataclass(frozen=True)
class Prior:
    """Opens the paths that prior sampling finds. It misses those of very low prior probability."""

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> PriorSearch:
        return PriorSearch(PriorTree(registry, rng), tolerance)


class PriorSearch:
    """Opens paths of high prior mass, then those of `extend`, then probes until convergence."""

    def __init__(self, tree: PriorTree, tolerance: float) -> None:
        self.tree, self.tolerance = tree, tolerance
        self._pending: list[SLP] | None = None
        self._probes: dict[SLP, float] = {}
        self._probe_count, self._is_finished = 0, False
        #: By the number of opened SLPs, the likelihood-weighting estimate of the rest.
        self._measured: dict[int, tuple[float, float] | None] = {}
        self._cache: tuple[list[float], Unopened] | None = None

    def extend(self, standings: Standings) -> Sequence[SLP]:
        """Return further SLPs to open. A subclass overrides this with its own search."""
        return ()

    def propose(self, standings: Standings) -> Sequence[SLP]:
        self._is_finished = False
        if self._pending is None:
            # Open a few first, so that later pilots have a threshold for negligible evidence.
            common = self._find_common_paths()
            self._pending = common[_FIRST_BATCH:]
            if slps := _select_unopened(common[:_FIRST_BATCH], standings):
                return slps
        pending, self._pending = self._pending, []
        slps = _select_unopened(pending, standings)
        if slps := slps or _select_unopened(self.extend(standings), standings):
            self._probes = {}
            return slps
        self._check_truncated_paths(standings)
        while not self._infer_remainder(standings).settled:
            self._probe_count = max(2 * self._probe_count, 8, len(standings) // 4)
            unopened = self._get_unopened(standings)
            self._probes = draw_probes(self.tree, standings, unopened, self._probe_count)
            self._check_truncated_paths(standings)
            if slps := _select_unopened(list(self._probes), standings):
                return slps
        self._is_finished = True
        return []

    def remainder(self, standings: Standings) -> Remainder:
        remainder, count = self._infer_remainder(standings), len(standings)
        if self._is_finished or not remainder.is_extrapolated or not remainder.prior_mass:
            return remainder
        # The evidence may still be rising, so the rest is measured by likelihood weighting.
        if count not in self._measured:
            arguments = self.tree.registry, standings, self.tolerance, self.tree.rng
            self._measured[count] = estimate_unopened(*arguments)
        if not (measured := self._measured[count]):
            return remainder
        log_upper = float(np.logaddexp(measured[0], measured[1] + math.log(2)))
        settled = log_upper - standings.log_evidence < math.log(self.tolerance)
        return Remainder(*measured, remainder.prior_mass, settled=settled)

    def _infer_remainder(self, standings: Standings) -> Remainder:
        """Return what the opened neighbours and the probes say of the unopened SLPs."""
        unopened, total = self._get_unopened(standings), standings.log_evidence
        prior_mass = min(1.0, float(np.exp(unopened.log_masses).sum()))
        log_estimate = float(log_sum(unopened.log_estimates))
        if not standings.has_evidence:
            settled = not prior_mass or self._probe_count > 100
            return Remainder(prior_mass=prior_mass, settled=settled)
        extrapolated = Remainder(log_estimate, log_estimate, prior_mass, is_extrapolated=True)
        is_negligible = log_estimate - total < math.log(self.tolerance / 3)
        probes = {slp.path: count for slp, count in self._probes.items() if slp.path in standings}
        if not self._probes or len(probes) < sum(slp.ending != "truncated" for slp in self._probes):
            settled = is_negligible and (prior_mass < 0.05 or self._probe_count > 0)
            return replace(extrapolated, settled=settled)

        weights = np.array([standings.weight(path) for path in probes])
        totals = weights * list(probes.values())
        rest, error = max(float((totals - weights).sum()), 0.0), float(np.linalg.norm(totals))
        if rest + 2 * error < self.tolerance and (is_negligible or self._probe_count >= 64):
            log_rest = max(np.log(rest) + total, log_estimate if is_negligible else -math.inf)
            return Remainder(log_rest, max(np.log(error) + total, log_rest - 0.7), prior_mass)
        if is_negligible and rest <= self.tolerance / 3:
            return extrapolated
        is_precise = totals.sum() ** 2 > 16 * error**2 and error < self.tolerance * (1 + rest)
        return Remainder(-math.inf, np.log(error) + total, prior_mass, probes, bool(is_precise))

    def _get_unopened(self, standings: Standings) -> Unopened:
        evidences = [entry.log_evidence for entry in standings]
        if not self._cache or self._cache[0] != evidences:
            self._cache = evidences, Unopened(self.tree, standings)
        return self._cache[1]

    def _find_common_paths(self) -> list[SLP]:
        """Return paths of high prior mass, likely and short first, and rare ones if needed."""
        tree, order = self.tree, itertools.count()
        queue: list[tuple[float, int, tuple[int, ...]]] = [(0.0, next(order), ())]
        common: list[SLP] = []
        rare: list[SLP] = []
        while queue and len(common) < _MAX_COMMON and len(rare) < _MAX_RARE:
            prefix = heapq.heappop(queue)[2]
            # Repeating the previous run's last outcomes exits a loop or recursion soonest.
            exits = get_last_outcomes(tree, common[-1]) if common else {}

            def choose(fork: Fork, exits: dict[object, int] = exits) -> int:
                split = tree.split(fork)
                if (outcome := exits.get(split.address[0])) is None:
                    return tree.draw(fork)
                log_mass = split.log_mass + split.log_probs.get(outcome, -math.inf)
                return outcome if log_mass > _LOG_MIN_MASS - 2 else tree.draw(fork)

            slp = tree.registry.follow(prefix, choose)
            if slp.ending == "truncated" and tree.log_mass(slp) > math.log(0.5):
                raise self._make_length_error(slp)
            (common if tree.log_mass(slp) > _LOG_MIN_MASS else rare).append(slp)
            for fork in slp.forks[len(prefix) :]:
                split, taken = tree.split(fork), slp.path[len(fork.path)]
                for outcome, log_prob in split.log_probs.items():
                    if outcome != taken and split.log_mass + log_prob > _LOG_MIN_MASS:
                        priority = -split.log_mass - log_prob
                        heapq.heappush(queue, (priority, next(order), (*fork.path, outcome)))
        common.sort(key=lambda slp: _score_length(slp) - tree.log_mass(slp))
        covered = sum(math.exp(tree.log_mass(slp)) for slp in common)
        return common + (rare[:16] if covered < 0.5 else [])

    def _check_truncated_paths(self, standings: Standings) -> None:
        """Raise if truncated paths hold material mass at the longest opened SLP's likelihood."""
        counts = {slp: 1.0 for slp in self.tree.registry.slps() if slp.ending == "truncated"}
        counts |= {slp: max(count, 1.0) for slp, count in self._probes.items() if slp in counts}
        if not counts:
            return
        log_masses = [self.tree.log_mass(slp) + math.log(count) for slp, count in counts.items()]
        log_mass = float(log_sum(np.array(log_masses)))
        finite = [entry for entry in standings if entry.log_evidence > -math.inf]
        if finite:
            longest = max(finite, key=lambda entry: len(entry.slp.path))
            log_likelihood = longest.log_evidence - self.tree.log_mass(longest.slp)
            log_mass += log_likelihood - standings.log_evidence
        if log_mass > math.log(self.tolerance / 3):
            raise self._make_length_error(next(iter(counts)))

    def _make_length_error(self, slp: SLP) -> ModelError:
        limit = self.tree.registry.max_decisions
        cause = "" if len(slp.path) >= limit else ", or Python's recursion limit,"
        return ModelError(
            f"Runs that exceed max_decisions={limit}{cause} hold a material fraction of the "
            "probability. Make sure that the loop or recursion ends, or raise the limit."
            f"{slp.parent.decision.source if slp.parent else ''}"
        )


def is_unopened(slp: SLP, standings: Standings) -> bool:
    return slp.path not in standings and slp.ending != "truncated"


def iterate_high_weight(standings: Standings, min_weight: float) -> Iterator[Entry]:
    """Yield the entries whose weight exceeds `min_weight`, highest first."""
    order = np.argsort(-standings.weights, kind="stable")
    return (standings.entries[index] for index in order if standings.weights[index] > min_weight)


def get_last_outcomes(tree: PriorTree, slp: SLP) -> dict[object, int]:
    """Return the last outcome at each source location on the path of `slp`."""
    return {tree.split(fork).address[0]: o for fork, o in zip(slp.forks, slp.path, strict=True)}


def follow_template(
    tree: PriorTree, template: SLP, prefix: Path, outcomes: Mapping[Any, int] | None = None
) -> SLP:
    """Return the SLP that takes `prefix`, and then decides as `template` does where it can.

    `outcomes` overrides decisions by their `Split.address`.
    """
    if tree.registry.is_staged(prefix):
        return tree.registry.follow(prefix)
    decisions = zip(template.forks, template.path, strict=True)
    by_address = {tree.split(fork).address: taken for fork, taken in decisions}
    by_address.update(outcomes or {})
    by_location = get_last_outcomes(tree, template)

    def choose(fork: Fork) -> int:
        split = tree.split(fork)
        preferred = by_address.get(split.address, by_location.get(split.address[0]))
        if preferred is None or not split.log_probs.get(preferred, -math.inf) > -math.inf:
            return tree.draw(fork)
        return preferred

    return tree.registry.follow(prefix, choose)


def _score_length(slp: SLP) -> float:
    """Return a penalty that grows with the statement count, with ties broken by latent size."""
    size = sum(site.value.size for site in slp.latents)
    return 2 * math.log(1 + len(slp.statements)) + math.log(1 + size) / 10


def _select_unopened(slps: Sequence[SLP], standings: Standings) -> list[SLP]:
    return [slp for slp in dict.fromkeys(slps) if is_unopened(slp, standings)]
