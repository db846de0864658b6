"""The prior probability of each outcome in the decision tree.

A decision on one discrete site with a fixed distribution is split exactly. Any other is estimated
from prior particles that reach it, evaluated only on the subgraph that it depends on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from upix.analysis import Fork, draw_site
from upix.api import SLP, Registry, Site, log_sum, normalised, resample_systematic
from upix.graph import Node, ancestors, evaluate
from upix_tempering import sample_region

_PARTICLE_COUNT = 512


@dataclass(frozen=True)
class _Particles:
    """Prior samples that take a branch: `indices` into the first `count` sites of `draws`."""

    draws: dict[Node, np.ndarray]
    count: int
    indices: np.ndarray


@dataclass
class Split:
    """A fork's outcomes and their prior probabilities given that it is reached."""

    log_mass: float
    log_probs: dict[int, float]
    #: Identifies the decision across paths: its source location, and its occurrence index there.
    address: tuple[Any, int]
    particles: dict[int, _Particles] = field(default_factory=dict)
    #: The particles of every outcome, if the split is exact.
    shared: _Particles | None = None
    _possible: tuple[int, list[int]] = (0, [])

    @property
    def possible(self) -> list[int]:
        """The outcomes of positive probability, sorted. Cached, as `log_probs` only grows."""
        if self._possible[0] != len(self.log_probs):
            outcomes = sorted(outcome for outcome, p in self.log_probs.items() if p > -math.inf)
            self._possible = len(self.log_probs), outcomes
        return self._possible[1]


class PriorTree:
    """Computes the `Split` of each fork of a registry lazily."""

    def __init__(self, registry: Registry, rng: np.random.Generator) -> None:
        self.registry, self.rng = registry, rng
        self._splits: dict[Fork, Split] = {}
        self._exact: dict[Any, dict[int, float]] = {}
        # Memoized nodes of the last particle set, so that a long path takes linear time.
        self._memo: tuple[dict[Node, np.ndarray], dict[Node, Any]] = ({}, {})

    def split(self, fork: Fork) -> Split:
        if fork not in self._splits:
            known = fork.parent is None or fork.parent in self._splits
            for step in [fork] if known else fork.get_ancestors():
                if step not in self._splits:
                    self._splits[step] = self._compute_split(step)
        return self._splits[fork]

    def log_mass(self, node: Fork | SLP) -> float:
        """Return the log prior probability that a run reaches `node`."""
        if node.parent is None:
            return 0.0
        return self.split(node.parent).log_mass + self.log_prob(node.parent, node.path[-1])

    def log_prob(self, fork: Fork, outcome: int) -> float:
        """Return log p(`outcome` | `fork`), by annealing if no particle took it, or -inf."""
        split = self.split(fork)
        if outcome not in split.log_probs and not split.shared:
            split.log_probs[outcome] = -math.inf
            outcomes, region = fork.decision.outcomes, fork.region(self.registry, outcome)
            if (outcomes is None or outcome in outcomes) and (
                hit := sample_region(region, self.rng)
            ):
                draws = {s.value: np.moveaxis(hit[0][s.name], 0, -1) for s in region.latents}
                indices = np.arange(len(next(iter(hit[0].values()))))
                particles = _Particles(draws, len(draws), indices)
                split.particles[outcome] = _resample(particles, self.rng)
                split.log_probs[outcome] = min(hit[1] - split.log_mass, math.log(0.05))
        return split.log_probs.get(outcome, -math.inf)

    def draw(self, fork: Fork) -> int:
        """Sample an outcome of `fork` from the prior."""
        log_probs = self.split(fork).log_probs
        weights = normalised(np.fromiter(log_probs.values(), float))
        return next(islice(log_probs, int(resample_systematic(weights, 1, self.rng)[0]), None))

    def _compute_split(self, fork: Fork) -> Split:
        decision, parent = fork.decision, fork.parent
        log_mass, incoming = self.log_mass(fork), _Particles({}, 0, np.arange(_PARTICLE_COUNT))
        if parent:
            upstream = self._splits[parent]
            incoming = upstream.shared or upstream.particles.get(fork.path[-1], incoming)
        location = decision.source.code, decision.source.offset
        while parent and self._splits[parent].address[0] != location:
            parent = parent.parent
        address = location, self._splits[parent].address[1] + 1 if parent else 0

        site, candidates = decision.site, decision.candidates
        if site and candidates and candidates.log_probs is not None:
            drawn = site.value in islice(incoming.draws, incoming.count)
            if not drawn and not np.isnan(candidates.log_probs).any():
                log_probs = self._split_exactly(candidates.log_probs, decision.outcomes)
                return Split(log_mass, log_probs, address, shared=incoming)

        if incoming.count < len(incoming.draws) or len(incoming.indices) < _PARTICLE_COUNT / 2:
            incoming = _resample(incoming, self.rng)
        outcomes = self._evaluate_condition(fork, incoming.draws)[incoming.indices].astype(int)
        split = Split(log_mass, {}, address)
        for outcome in np.unique(outcomes).tolist():
            indices = incoming.indices[outcomes == outcome]
            split.log_probs[outcome] = math.log(len(indices) / len(outcomes))
            split.particles[outcome] = _Particles(incoming.draws, len(incoming.draws), indices)
        return split

    def _split_exactly(self, log_probs: np.ndarray, outcomes: Any) -> dict[int, float]:
        key = log_probs.tobytes(), outcomes.tobytes()
        if key not in self._exact:
            distinct, inverse = np.unique(outcomes, return_inverse=True)
            totals = np.full(len(distinct), -np.inf)
            np.logaddexp.at(totals, inverse, log_probs - log_sum(log_probs))
            self._exact[key] = dict(zip(distinct.tolist(), totals.tolist(), strict=True))
        return self._exact[key]

    def _evaluate_condition(self, fork: Fork, draws: dict[Node, np.ndarray]) -> np.ndarray:
        """Return the fork's condition for each particle, after sampling missing latents."""
        if self._memo[0] is not draws:
            self._memo = draws, dict(draws)
        known, condition = self._memo[1], fork.decision.condition
        needed = {node for node in ancestors([condition], known) if node.name is not None}
        sites: list[Site] = []
        constraints: dict[Node, Any] = {}
        step: Fork | None = fork
        while step and needed:
            for site in reversed(step.statements):
                if isinstance(site, Site) and site.role == "latent" and site.value in needed:
                    sites.append(site)
                    parents = ancestors(site.prior.parameters, known)
                    needed |= {node for node in parents if node.name is not None}
                    needed.remove(site.value)
            if (parent := step.parent) and parent.decision.site and self._splits[parent].shared:
                constraints.setdefault(parent.decision.site.value, (parent.decision, step.path[-1]))
            step = step.parent
        for site in reversed(sites):
            if site.value in constraints:
                decision, outcome = constraints[site.value]
                remaining = decision.candidates.where(decision.outcomes == outcome)
                probs = normalised(remaining.log_probs)
                values = self.rng.choice(remaining.values, _PARTICLE_COUNT, p=probs)
            else:
                values = draw_site(site, known, _PARTICLE_COUNT, self.rng)
            draws[site.value] = known[site.value] = values
        return np.broadcast_to(evaluate([condition], known)[0], _PARTICLE_COUNT)


def _resample(particles: _Particles, rng: np.random.Generator) -> _Particles:
    indices = np.resize(rng.permutation(particles.indices), _PARTICLE_COUNT)
    draws = {node: x[..., indices] for node, x in islice(particles.draws.items(), particles.count)}
    return _Particles(draws, len(draws), np.arange(_PARTICLE_COUNT))
