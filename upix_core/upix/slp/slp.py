"""A straight-line program: a model with all of its decisions fixed."""

from __future__ import annotations

import functools
import hashlib
import pickle
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from upix.caching import run_cache
from upix.graph import Node, evaluate
from upix.slp.densities import Densities
from upix.slp.labels import format_label
from upix.slp.space import Cuts, Space
from upix.slp.tree import DecisionTree, Leaf, Path
from upix.staging.statements import Guard, Output, Site, Statement


class SLP(Leaf):
    """A straight-line program: a model's path, with its pinned sites replaced by their values.

    Its evidence is Z = ∫ p(x) L(x) dx, where p is the prior of its latents x. The likelihood L is a
    product of the data's densities, the factors and the probabilities of the pinned sites where the
    guards hold, and zero elsewhere. The model's evidence is the sum of Z over its SLPs.

    It pickles as its model and path, and is staged again when it is unpickled.
    """

    #: The registry that found it, which also finds the other SLPs of the model.
    registry: Registry
    #: Where `space` cuts the circles of angles, if not at their bounds.
    cuts: Cuts = ()

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        """The sites, guards and outputs, in program order."""
        forks = self.forks
        pins = dict([pin for fork in forks for pin in fork.pins] + list(self._last_pins))
        recorded = [*(s for fork in forks for s in fork.statements), *self.last_statements]
        return tuple([statement.given(pins) for statement in recorded] if pins else recorded)

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """The `sample` and `factor` statements."""
        return tuple(s for s in self.statements if isinstance(s, Site))

    @cached_property
    def latents(self) -> tuple[Site, ...]:
        """The sites left to infer."""
        return tuple(site for site in self.sites if site.role == "latent")

    @property
    def pinned(self) -> dict[str, int]:
        """The discrete sites that the path determines, with their values."""
        return {site.name: int(site.value.value) for site in self.sites if site.role == "pinned"}

    @property
    def guards(self) -> list[Guard]:
        """The conditions that the latents must meet."""
        return [
            s
            for s in self.statements
            if isinstance(s, Guard)
            and not (s.condition.is_constant and s.condition.value == s.outcome)
        ]

    @property
    def outputs(self) -> list[Output]:
        """The deterministics and the return value."""
        return [s for s in self.statements if isinstance(s, Output)]

    @cached_property
    def space(self) -> Space:
        """The latents as one unconstrained vector."""
        return Space(self.latents, self.cuts)

    @cached_property
    def densities(self) -> Densities:
        """The programs of log p and log L. `joint` maps a position to both."""
        return Densities(self.sites, self.guards, lambda: self.space, self.registry.dtype)

    @property
    def label(self) -> str:
        """The pinned sites and the outcomes of the other decisions, as text."""
        return format_label(self.statements)

    @property
    def digest(self) -> int:
        """A hash of `path` that is the same in every process, used to seed random streams."""
        return hash_path(self.path)

    def path_indicator(self, trace: Mapping[str, Any]) -> bool:
        """Return whether a run with these values of the sites takes this path."""
        values: dict[Node, Any] = {}
        for statement in self.statements:
            if isinstance(statement, Guard):
                if not evaluate([statement.holds], values)[0].item():
                    return False
            elif isinstance(statement, Site) and statement.role in ("latent", "pinned"):
                node, given = statement.value, trace.get(statement.name)
                if given is None or np.shape(given) != node.shape:
                    return False
                if node.is_constant and given != node.value:
                    return False
                values[node] = np.asarray(given, node.dtype)[..., None]
        return True

    def release(self) -> None:
        """Clear the cached properties, which are rebuilt on demand."""
        for name in ("statements", "sites", "latents", "space", "densities"):
            vars(self).pop(name, None)

    def __repr__(self) -> str:
        return f"SLP({self.label})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.cuts:
            return move_cuts, (self.registry.follow(self.path), self.cuts)
        import cloudpickle

        return _restage, (cloudpickle.dumps(self.registry.model), self.registry.options, self.path)


class Registry(DecisionTree[SLP]):
    """Finds the SLPs of a model by running it, and keeps each once.

    `Registry(model).follow(path, choose)` returns the SLP at `path`, where `choose(fork)` gives the
    outcome of any further decision. `slps()` yields those found so far.
    """

    leaf_type = SLP


def _restage(model: bytes, options: tuple[int, str], path: Path) -> SLP:
    return _load_registry(model, options).follow(path)


@functools.lru_cache(maxsize=2)
def _load_registry(model: bytes, options: tuple[int, str]) -> Registry:
    return Registry(pickle.loads(model), *options)


@run_cache(256)
def _create_view(slp: SLP, cuts: Cuts) -> SLP:
    parts = slp.last_statements, slp._last_pins, slp.ending, slp.failure
    view = SLP(slp.registry, slp.parent, slp.path, *parts)
    view.cuts = cuts
    return view


def move_cuts(slp: SLP, cuts: Cuts) -> SLP:
    """Return `slp`, as its registry gives it, with the same values but positions from `cuts`."""
    return _create_view(slp, cuts) if cuts else slp


def hash_path(path: Path) -> int:
    return int.from_bytes(hashlib.sha256(repr(path).encode()).digest()[:8])
