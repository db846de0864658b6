"""Many runs of a model at once: a population that is split at each decision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.graph import Node, ancestors, evaluate
from upix.slp.prior import draw_site
from upix.slp.slp import SLP, Registry
from upix.slp.space import Values
from upix.slp.tree import Fork, Path
from upix.staging.statements import Site, Statement

#: A site's values for all runs, batch axis first, or None to draw them from its prior.
type Given = Callable[[Site], np.ndarray | None]

_MAX_CHUNK_ELEMENTS = 2**23


@dataclass
class Population:
    """The indexes of the runs that share a path prefix, and their latents, batch axis first."""

    runs: np.ndarray
    values: Values

    def take(self, indexes: Any) -> Population:
        return Population(self.runs[indexes], {name: x[indexes] for name, x in self.values.items()})

    def draw(self, site: Site, rng: np.random.Generator) -> np.ndarray:
        """Return draws of `site` from its distribution, given the latents."""
        return self._evaluate_in_chunks(
            site.nodes, lambda known, size: draw_site(site, known, size, rng)
        )

    def outcomes(self, condition: Node) -> np.ndarray:
        def compute(known: dict[Node, Any], run_count: int) -> np.ndarray:
            return np.broadcast_to(evaluate([condition], known)[0].ravel(), run_count)

        return self._evaluate_in_chunks([condition], compute).astype(int)

    def _evaluate_in_chunks(
        self, nodes: Sequence[Node], compute: Callable[..., np.ndarray]
    ) -> np.ndarray:
        """`evaluate` keeps every intermediate array, which for all runs at once may not fit."""
        needed = ancestors(nodes)
        inputs = [node for node in needed if node.name in self.values]
        chunk_size = max(
            1, _MAX_CHUNK_ELEMENTS // (1 + sum(x.size for x in needed if not x.is_constant))
        )
        parts = []
        for start in range(0, len(self.runs), chunk_size):
            indexes = slice(start, start + chunk_size)
            known = {x: np.moveaxis(self.values[str(x.name)][indexes], 0, -1) for x in inputs}
            parts.append(np.moveaxis(compute(known, len(self.runs[indexes])), -1, 0))
        return np.concatenate(parts)


def run_forward(
    registry: Registry, count: int, given: Given, rng: np.random.Generator
) -> Iterator[tuple[SLP, Population]]:
    """Yield the SLPs that `count` runs end in. The model's function runs once for each new path."""
    pending: list[tuple[Path, Population]] = [((), Population(np.arange(count), {}))]

    def draw_latents(population: Population, statements: Iterable[Statement]) -> None:
        for site in statements:
            if isinstance(site, Site) and site.role == "latent":
                fixed = given(site)
                population.values[site.name] = (
                    population.draw(site, rng)
                    if fixed is None
                    else fixed[population.runs].astype(site.value.dtype, copy=False)
                )

    def choose(population: Population, fork: Fork) -> int:
        draw_latents(population, fork.statements)
        outcomes = population.outcomes(fork.decision.condition)
        first, *others = np.unique(outcomes).tolist()
        pending.extend(
            ((*fork.path, other), population.take(outcomes == other)) for other in others
        )
        if others:
            kept = population.take(outcomes == first)
            population.runs, population.values = kept.runs, kept.values
        return first

    while pending:
        path, population = pending.pop()
        slp = registry.follow(path, functools.partial(choose, population))
        draw_latents(population, slp.last_statements)
        yield slp, population
