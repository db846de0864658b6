"""An SLP's latents as one vector of unconstrained numbers, its position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from upix.errors import ModelError
from upix.graph import (
    MIN_ROLLED,
    Node,
    Program,
    apply,
    constant,
    record,
    roll,
    rolled_sum,
    substitute,
    take_row,
    take_rows,
    variable,
)
from upix.graph.recording.broadcasting import reshape_node
from upix.slp.bijections import constrain, unconstrain
from upix.staging.distribution import StagedDistribution
from upix.staging.statements import Site
from upix.staging.supports import get_element_support, unwrap

type Values = dict[str, np.ndarray]
"""Values of sites by name, each with the batch axis first."""

type Cuts = tuple[tuple[str, tuple[float, ...]], ...]
"""Names from `Space.circles`, each with the fraction of its range at which each element is cut."""


class Space:
    """The layout of a position, and the maps between positions and the sites' values.

    A bijection T maps a position u to values, so its log prior is log p(T(u)) + log |det T′(u)|.
    A discrete element is one coordinate that holds its value. `lower` and `upper` bound those.

    With `cuts`, a site's range is closed to a circle, and its coordinate runs once around it from
    the cut. That is a bijection with the same Jacobian, whether or not the density is periodic.
    """

    def __init__(self, latents: Sequence[Site], cuts: Cuts = ()) -> None:
        self.latents, self._cuts = latents, dict(cuts)
        self._unconstrained = [
            _call_bijection(x, x.prior, unconstrain, self._rotate(x, x.value, -1)) for x in latents
        ]
        sizes = [node.size for node in self._unconstrained]
        ends = np.cumsum([0, *sizes]).tolist()
        self.dimension: int = ends[-1]
        #: The slice of a position that holds each site's coordinates.
        self.slices = {s.name: slice(*ends[i : i + 2]) for i, s in enumerate(latents)}
        self.is_discrete = np.repeat([site.is_discrete for site in latents], sizes).astype(bool)
        self.lower = np.full(self.dimension, -np.inf)
        self.upper = np.full(self.dimension, np.inf)
        for site in latents:
            if site.is_discrete:
                span = self.slices[site.name]
                self.lower[span], self.upper[span] = (side.ravel() for side in site.bounds)
        self.position = variable(("position",), (self.dimension,), np.float64)

    @cached_property
    def mapping(self) -> tuple[dict[Node, Node], list[Node]]:
        """Each latent as a function of the position (a `substitute` memo), and log Jacobians."""
        values: dict[Node, Node] = {}
        jacobians: list[Node] = []
        parts = {
            site: self._slice_position(site, unconstrained)
            for site, unconstrained in zip(self.latents, self._unconstrained, strict=True)
        }
        groups: defaultdict[Hashable, list[Site]] = defaultdict(list)
        for site in self.latents:
            if site.prior.is_constant and not site.is_discrete:
                groups[site.prior.form, site.value.shape].append(site)
        for group in (group for group in groups.values() if len(group) >= MIN_ROLLED):
            pairs = [_call_bijection(x, x.prior, constrain, parts.pop(x)) for x in group]
            stacked = roll([self._rotate(x, pair[0]) for x, pair in zip(group, pairs, strict=True)])
            values |= {site.value: take_row(stacked, i) for i, site in enumerate(group)}
            jacobians += [jacobian for _, jacobian in pairs]
        for site, part in parts.items():
            # Given the earlier latents, on which the support may depend.
            prior = StagedDistribution(
                site.prior.form, tuple(substitute(site.prior.parameters, values))
            )
            value, jacobian = _call_bijection(site, prior, constrain, part)
            values[site.value] = self._rotate(site, value)
            jacobians.append(jacobian)
        return values, jacobians

    @cached_property
    def simplices(self) -> list[np.ndarray]:
        """The coordinates of each simplex: the logs of its entries over its last."""
        return [
            columns
            for site, unconstrained in zip(self.latents, self._unconstrained, strict=True)
            if unconstrained.shape
            and unconstrained.size
            and get_element_support(site.prior.build()) is constraints.simplex
            for columns in np.arange(self.dimension)[self.slices[site.name]].reshape(
                -1, unconstrained.shape[-1]
            )
        ]

    @cached_property
    def circles(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The fixed bounds of each site that may be an angle: a uniform or a circular one."""
        return {
            site.name: site.bounds
            for site in self.latents
            if site.prior.call(_is_uniform_or_circular).value
            and np.isfinite(np.stack(site.bounds)).all()
        }

    def _rotate(self, site: Site, value: Node, sign: int = 1) -> Node:
        if site.name not in self._cuts:
            return value
        turns = (sign * np.reshape(self._cuts[site.name], value.shape)) % 1
        return apply(_rotate_in_interval, value, *map(constant, (turns, *site.bounds)))

    def constrain(self, positions: np.ndarray) -> Values:
        """Return each latent's values at `positions`. Untransformed ones are views of it."""
        names, program = self._transformed
        mapped = dict(zip(names, program(positions) if names else (), strict=True))
        return {
            site.name: mapped[site.name]
            if site.name in mapped
            else positions[:, self.slices[site.name]].reshape(len(positions), *site.value.shape)
            for site in self.latents
        }

    def unconstrain(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the positions of `values`: the inverse of `constrain`."""
        (positions,) = self.unconstrainer(*(values[name] for name in self.slices))
        # A draw that rounded onto the edge of its support would have an infinite coordinate.
        return np.nan_to_num(positions, posinf=36.0, neginf=-700.0)

    def _slice_position(self, site: Site, unconstrained: Node) -> Node:
        span = self.slices[site.name]
        if not unconstrained.shape:
            return take_row(self.position, span.start)
        if not unconstrained.size:
            return record(lambda: jnp.zeros(unconstrained.shape))
        part = take_rows(self.position, np.arange(span.start, span.stop))
        return reshape_node(part, unconstrained.shape)

    @cached_property
    def constrainer(self) -> Program:
        """Position → each latent's value."""
        return Program([self.position], [self.mapping[0][site.value] for site in self.latents])

    @cached_property
    def _transformed(self) -> tuple[list[str], Program]:
        pairs = zip(self.latents, self._unconstrained, strict=True)
        sites = [site for site, unconstrained in pairs if unconstrained is not site.value]
        values = [self.mapping[0][site.value] for site in sites]
        return [site.name for site in sites], Program([self.position], values)

    @cached_property
    def unconstrainer(self) -> Program:
        """Each latent's value → position, which is NaN outside a support."""
        flat = [reshape_node(node, (node.size,)) for node in self._unconstrained]
        return Program([site.value for site in self.latents], [record(jnp.concatenate, flat)])

    @cached_property
    def log_jacobian(self) -> Program:
        """Position → log |d values / d position|."""
        return Program([self.position], [rolled_sum(self.mapping[1])])


def _call_bijection(site: Site, prior: StagedDistribution, function: Any, argument: Node) -> Any:
    try:
        return prior.call(function, argument)
    except NotImplementedError:
        raise ModelError(
            f"Site {site.name!r} has a support that cannot be mapped to unconstrained numbers. "
            f"Build it from simpler variables.{site.source}"
        ) from None


def _is_uniform_or_circular(distribution: dist.Distribution) -> bool:
    base = unwrap(distribution)
    return type(base) is dist.Uniform or get_element_support(base) is constraints.circular


def _rotate_in_interval(value: Any, turns: Any, low: Any, high: Any) -> Any:
    """Add `turns` of the interval, with wraparound. A `value` outside it stays outside."""
    shifted = value + turns * (high - low)
    wrapped = jnp.clip(jnp.where(shifted > high, shifted - (high - low), shifted), low, high)
    return jnp.where((value < low) | (value > high), value, wrapped)
