"""User-directed proposers: values to start at, or a function that suggests them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.api import (
    SLP,
    Proposer,
    Refuter,
    Registry,
    Remainder,
    Search,
    Standings,
    StartingPoint,
    get_plugin_registry,
    run_with_values,
)
from upix_proposers.pinned import find_impossible_sites
from upix_proposers.prior import is_unopened
from upix_proposers.tree import PriorTree
from upix_proposers.unopened import Unopened

#: Values of some sites by name, such as `{"k": 3}`.
type Choices = Mapping[str, Any]

_MAX_RUNS = 200


@dataclass(frozen=True)
class Suggest:
    """Opens the SLPs at the values that `function(standings)` returns, in each round.

    Omitted sites are drawn from the prior, and values of probability zero are skipped. Once
    `function` yields no new SLP, the proposer `then` continues. With `then=None` the search ends,
    and the result is conditional on the suggested SLPs.
    """

    function: Callable[[Standings], Iterable[Choices]]
    then: str | Proposer | None = "frontier"

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> _Search:
        then = self.then and get_plugin_registry().resolve("proposer", self.then)
        fallback = then.start(registry, tolerance, rng) if then else None
        return _Search(self.function, PriorTree(registry, rng), fallback)


@dataclass(frozen=True)
class StartAt:
    """Opens the SLPs at `values` first: `{"k": 3}`, or a list. `then` is as for `Suggest`.

    Chains that move between SLPs start at `values`.
    """

    values: Choices | Sequence[Choices]
    then: str | Proposer | None = "frontier"

    @property
    def needs_slp_estimates(self) -> bool:
        then = self.then and get_plugin_registry().resolve("proposer", self.then)
        return getattr(then, "needs_slp_estimates", True)

    @property
    def starting_points(self) -> list[StartingPoint]:
        starts = [self.values] if isinstance(self.values, Mapping) else self.values
        return [({k: np.asarray(x)[()] for k, x in y.items()}, 1 / len(starts)) for y in starts]

    def start(self, registry: Registry, tolerance: float, rng: np.random.Generator) -> _Search:
        starts = [self.values] if isinstance(self.values, Mapping) else list(self.values)
        for choices in starts:
            if impossible := find_impossible_sites(_find_slp(registry, choices, rng)):
                raise ValueError(
                    f"Cannot start at {choices}: site {impossible[0]!r} has probability zero there."
                )
        return Suggest(lambda _: starts, self.then).start(registry, tolerance, rng)


class _Search:
    def __init__(
        self,
        function: Callable[[Standings], Iterable[Choices]],
        tree: PriorTree,
        fallback: Search | None,
    ) -> None:
        self._function, self._tree, self._fallback = function, tree, fallback
        self._is_suggesting = True
        if isinstance(fallback, Refuter):
            self.find_missed_slps = fallback.find_missed_slps
        # Run each suggestion once, or its random completions would yield new SLPs forever.
        self._seen: set[Any] = set()

    def propose(self, standings: Standings) -> Sequence[SLP]:
        proposed = self._run_suggestions(standings) if self._is_suggesting else []
        self._is_suggesting = bool(proposed)
        return proposed or (self._fallback.propose(standings) if self._fallback else [])

    def remainder(self, standings: Standings) -> Remainder:
        if self._fallback:
            return self._fallback.remainder(standings)
        log_masses = Unopened(self._tree, standings).log_masses
        mass = min(1.0, float(np.exp(log_masses).sum()))
        return Remainder(prior_mass=mass, settled=not self._is_suggesting)

    def _run_suggestions(self, standings: Standings) -> list[SLP]:
        proposed: dict[SLP, None] = {}
        for choices in self._function(standings):
            key = frozenset((n, x.shape, x.tobytes()) for n, x in _convert_choices(choices).items())
            if key not in self._seen:
                self._seen.add(key)
                slp = _find_slp(self._tree.registry, choices, self._tree.rng)
                if is_unopened(slp, standings) and not find_impossible_sites(slp):
                    proposed[slp] = None
        return list(proposed)


def _convert_choices(choices: Choices) -> dict[str, np.ndarray]:
    if not isinstance(choices, Mapping):
        raise TypeError(f'Expected values by name, such as {{"k": 3}}, not {choices!r}.')
    return {name: np.asarray(value, float) for name, value in choices.items()}


def _find_slp(registry: Registry, choices: Choices, rng: np.random.Generator) -> SLP:
    """Return the SLP of the first run that uses all of `choices`, or that they make impossible."""
    requested = _convert_choices(choices)
    seen: dict[str, np.ndarray] = {}
    for _ in range(_MAX_RUNS):
        slp, trace = run_with_values(registry, requested, rng)
        unused = [n for n, x in requested.items() if not np.array_equal(trace.get(n, np.nan), x)]
        if not unused or find_impossible_sites(slp):
            return slp
        seen |= trace
    name = unused[0]
    if name in seen:
        cause = f"site {name!r} takes values like {seen[name].tolist()!r}, or is not always reached"
    else:
        cause = f"no latent site {name!r} was seen, only {', '.join(list(seen)[:20]) or 'none'}"
    raise ValueError(f"No run of the model was found with the values {choices}: {cause}.")
