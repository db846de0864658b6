"""Inference on one representative SLP per equivalence class."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from upix import ModelError
from upix.api import (
    SLP,
    Draws,
    Entry,
    Estimate,
    Path,
    Proposer,
    Registry,
    Remainder,
    Request,
    Search,
    Standings,
    create_generator,
    draw_prior,
    get_plugin_registry,
)
from upix_proposers.pinned import find_impossible_sites, sum_fixed_log_probs

# Duplicates cost no inference, so the run's limits would not stop a search that finds only them.
_MAX_DUPLICATES = 50_000


@dataclass(frozen=True)
class Distinct:
    """Searches as `proposer` does, but infers only the first SLP found with each `key`.

    `key` is a function of an SLP, or the name of a `deterministic` that the path fixes, such as a
    canonical formula. SLPs with one key must differ only in the names of their sites and in the
    fixed probabilities of their pinned ones. The representative of a class gets the weight of every
    member that the search finds; members that it does not find count as unopened.
    """

    key: str | Callable[[SLP], Hashable]
    proposer: str | Proposer = "frontier"

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> _Search:
        inner = (
            get_plugin_registry().resolve("proposer", self.proposer).start(registry, tolerance, rng)
        )
        return _Search(inner, self._get_key)

    def _get_key(self, slp: SLP) -> Hashable:
        if not isinstance(self.key, str):
            return self.key(slp)
        output = next((output for output in slp.outputs if output.name == self.key), None)
        if output is None:
            raise ModelError(f"Distinct needs a deterministic {self.key!r}, which {slp} lacks.")
        if isinstance(output.value, str):
            return output.value
        if not output.value.is_constant:
            raise ModelError(
                f"Distinct needs a key that the path fixes, but {self.key!r} varies within {slp}. "
                f"Build it from Python values, as with int(k).{output.source}"
            )
        return output.value.shape, tuple(output.value.value.ravel().tolist())


class _Duplicate(NamedTuple):
    slp: SLP
    representative: SLP
    #: The log of its Z divided by the representative's.
    log_ratio: float


class _Search:
    """Wraps a search, and reports duplicates to it as opened SLPs."""

    def __init__(self, inner: Search, get_key: Callable[[SLP], Hashable]) -> None:
        self._inner, self._get_key = inner, get_key
        self._representatives: dict[Hashable, SLP] = {}
        self._duplicates: dict[Path, _Duplicate] = {}

    def propose(self, standings: Standings) -> Sequence[SLP]:
        while len(self._duplicates) < _MAX_DUPLICATES:
            previous_count = len(self._duplicates)
            proposed = self._inner.propose(self._add_duplicates(standings))
            distinct = dict.fromkeys(self._find_representative(slp, standings) for slp in proposed)
            unopened = [slp for slp in distinct if slp.path not in standings]
            if unopened or len(self._duplicates) == previous_count:
                return unopened
        return []

    def remainder(self, standings: Standings) -> Remainder:
        inner = self._inner.remainder(self._add_duplicates(standings))
        counts = defaultdict(lambda: 1.0, inner.multiplicities)
        copies = defaultdict(lambda: 1.0, inner.copies)
        for path, duplicate in self._duplicates.items():
            if path in standings:
                # A checkpoint has restored it, with an estimate of its own.
                continue
            for totals in (counts, copies):
                ratio = math.exp(duplicate.log_ratio)
                totals[duplicate.representative.path] += totals.pop(path, 1.0) * ratio
        return replace(inner, multiplicities=dict(counts), copies=dict(copies))

    def _find_representative(self, slp: SLP, standings: Standings) -> SLP:
        if slp.path in self._duplicates:
            return self._duplicates[slp.path].representative
        if slp.ending != "returned" or find_impossible_sites(slp) or slp.path in standings:
            return slp
        key = self._get_key(slp)
        representative = self._representatives.setdefault(key, slp)
        if representative is not slp:
            if (sizes := (_count_latents(representative), _count_latents(slp)))[0] != sizes[1]:
                raise ModelError(
                    f"{representative} and {slp} share key {key!r} but cannot be equivalent: "
                    f"they have {sizes[0]} and {sizes[1]} latent elements."
                )
            log_ratio = sum_fixed_log_probs(slp) - sum_fixed_log_probs(representative)
            self._duplicates[slp.path] = _Duplicate(slp, representative, log_ratio)
            slp.release()
        return representative

    def _add_duplicates(self, standings: Standings) -> Standings:
        entries = [
            _make_entry(duplicate, standings[duplicate.representative.path])
            for path, duplicate in self._duplicates.items()
            if duplicate.representative.path in standings and path not in standings
        ]
        return Standings([*standings, *entries])


def _count_latents(slp: SLP) -> int:
    return sum(site.value.size for site in slp.latents)


def _make_entry(duplicate: _Duplicate, representative: Entry) -> Entry:
    bound = representative.estimate.log_upper_bound
    estimate = replace(
        representative.estimate,
        log_evidence=representative.log_evidence + duplicate.log_ratio,
        log_upper_bound=None if bound is None else bound + duplicate.log_ratio,
    )
    return Entry(duplicate.slp, _PlaceholderMethod(), estimate, estimate, representative.visits)


class _PlaceholderMethod:
    """The method of a duplicate. Its draws come from the prior."""

    def advance(self, slp: SLP, state: Estimate, request: Request) -> tuple[Any, Estimate]:
        return state, state

    def draws(self, slp: SLP, state: Estimate) -> Draws:
        return Draws(draw_prior(slp.latents, 32, create_generator(slp.digest)), np.full(32, 1 / 32))
