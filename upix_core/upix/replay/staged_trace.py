"""One trace evaluated by staging its SLP: the definition that a replay must equal."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from upix.graph import Node, constant, evaluate
from upix.replay.address import Address
from upix.replay.density_run import CoordinateReader
from upix.slp.bijections import constrain, unconstrain
from upix.slp.slp import SLP, Registry
from upix.slp.tree import Fork
from upix.staging.statements import Site, Statement


class _ZeroDensity(Exception):
    """A latent is outside its support."""


class StagedTrace:
    """Follows the coordinates of `reader` through `registry`.

    Raises:
        ModelError: The model fails on this trace, whose density up to there is positive.
    """

    def __init__(self, registry: Registry, reader: CoordinateReader) -> None:
        self.log_density = -math.inf
        #: None if the trace was abandoned before its end, at a density of zero.
        self.slp: SLP | None = None
        self._reader = reader
        self._known: dict[Node, Any] = {}
        self._coordinates: dict[str, np.ndarray] = {}
        with jax.enable_x64(True), np.errstate(all="ignore"), contextlib.suppress(_ZeroDensity):
            slp = registry.follow((), self._choose)
            self._assign_latents(slp.last_statements)
            self.slp = slp
            if slp.ending != "truncated":
                parts = [np.empty(0), *(self._coordinates[site.name] for site in slp.latents)]
                terms = slp.densities.joint(np.concatenate(parts)[None])
                self.log_density = sum(term.item() for term in terms)
            if slp.failure and self.log_density > -math.inf:
                raise slp.failure

    def compute_values(self) -> dict[str, np.ndarray]:
        """Return the latents, pinned sites and outputs by name."""
        assert self.slp
        nodes: dict[str, Node | str] = {
            site.name: site.value for site in self.slp.sites if site.role in ("latent", "pinned")
        }
        nodes |= {output.name: output.value for output in self.slp.outputs}
        with jax.enable_x64(True):
            return {
                name: np.asarray(x) if isinstance(x, str) else evaluate([x], self._known)[0][..., 0]
                for name, x in nodes.items()
            }

    def _choose(self, fork: Fork) -> int:
        self._assign_latents(fork.statements)
        return int(evaluate([fork.decision.condition], self._known)[0].item())

    def _assign_latents(self, statements: Iterable[Statement]) -> None:
        for site in statements:
            if isinstance(site, Site) and site.role == "latent":
                self._assign_latent(site)

    def _assign_latent(self, site: Site) -> None:
        parameters = site.prior.parameters
        arrays = evaluate(parameters, self._known)
        bound = site.given(
            {x: constant(y[..., 0]) for x, y in zip(parameters, arrays, strict=True)}
        )
        unconstrained = bound.prior.call(unconstrain, site.value)
        key = (site.name, site.value.shape, unconstrained.size, site.is_discrete, site.is_binary)
        address = self._reader.addresses.setdefault(key, Address(*key, lambda: bound))
        coordinates = self._coordinates[site.name] = np.array(self._reader.read(address), float)
        if not np.isfinite(coordinates).all():
            raise _ZeroDensity
        value, _ = bound.prior.call(constrain, constant(coordinates.reshape(unconstrained.shape)))
        (self._known[site.value],) = evaluate([value], {})
        if site.is_discrete and not evaluate([site.log_prob], self._known)[0].sum() > -math.inf:
            raise _ZeroDensity
