"""One SLP as a merged program, in which indicators switch continuous elements off."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.graph import Node, apply, constant, evaluate, take_row
from upix.merging.activity import Activity, Literal
from upix.merging.density import compute_log_slopes
from upix.merging.execution import Predicated
from upix.merging.gates import find_gates
from upix.merging.paths import PathTable
from upix.merging.program import MergedProgram
from upix.slp.bijections import unconstrain
from upix.slp.prior import draw_prior, draw_site
from upix.slp.slp import SLP
from upix.staging.statements import Guard, Site
from upix.staging.supports import unwrap

_DRAW_COUNT = 8


def mask_unused(slp: SLP) -> MergedProgram:
    """Return `slp` as a merged program.

    A continuous element is inactive where the density reads it only through a product with, or a
    `where` on, a binary element that discards it, as in `x @ (use * beta)`. Without that pattern
    every coordinate is active. `group_traces` draws inactive elements from their prior.
    """
    gates = find_gates(slp)
    if (gates >= 0).any():
        program = _MaskedSLP(slp, gates)
        draws = draw_prior(slp.latents, _DRAW_COUNT, np.random.default_rng(0))
        if program.verify(slp.space.unconstrain(draws)):
            return program
    return _MaskedSLP(slp, np.full(slp.space.dimension, -1))


class _MaskedSLP(MergedProgram):
    def __init__(self, slp: SLP, gates: np.ndarray) -> None:
        self._slp = slp
        named = [x for x in slp.statements if not isinstance(x, Guard)]
        statements = [Predicated(x, (), x.name) for x in [*named, *map(_create_factor, slp.guards)]]
        activities = [self._create_activity(gate) for gate in gates.tolist()]
        is_gated = gates >= 0
        self._gated = [x for x in slp.latents if is_gated[slp.space.slices[x.name]].any()]
        super().__init__(statements, slp.space, activities, zeroes_inactive=bool(self._gated))

    def _create_activity(self, gate: int) -> Activity:
        if gate < 0:
            return ()
        coordinate, outcome = divmod(gate, 2)
        indicator = take_row(self._slp.space.position, coordinate)
        return (Literal(apply(jnp.not_equal, indicator, constant(0.0)), bool(outcome)),)

    def _find_paths(self, positions: np.ndarray) -> PathTable:
        return PathTable(np.zeros(len(positions), int), [self._slp.path], [self._slp.label])

    def _complete_positions(
        self, positions: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        if not self._gated:
            return positions
        rng, is_active = rng or np.random.default_rng(0), self.density(positions)[1]
        values = self.space.constrain(np.where(is_active, positions, 0.0))
        known = {site.value: np.moveaxis(values[site.name], 0, -1) for site in self.latents}
        for site in self._gated:
            flags = is_active[:, self.space.slices[site.name]].T.reshape(*site.value.shape, -1)
            draws = draw_site(site, known, len(positions), rng)
            known[site.value] = np.where(flags, known[site.value], draws)
            values[site.name] = np.moveaxis(known[site.value], -1, 0)
        return np.where(is_active, positions, self.space.unconstrain(values))

    def _stage_trace(self, trace: dict[str, np.ndarray]) -> SLP:
        return self._slp

    def _compute_log_joint(self, slp: SLP, known: dict[Node, Any], is_active: np.ndarray) -> float:
        if not all(flag.all() for flag in evaluate([guard.holds for guard in slp.guards], known)):
            return -np.inf
        total = super()._compute_log_joint(slp, known, is_active)
        for site in self._gated:
            (terms,) = evaluate([site.prior.call(_compute_coordinate_terms, site.value)], known)
            total -= terms.ravel()[~is_active[self.space.slices[site.name]]].sum()
        return total


def _compute_coordinate_terms(distribution: Any, value: Any) -> Any:
    """Return the log prior of each element of `value`, in unconstrained coordinates."""
    log_slopes = compute_log_slopes(distribution, unconstrain(distribution, value))
    return unwrap(distribution).log_prob(value) + log_slopes


def _create_factor(guard: Guard) -> Site:
    log_weight = apply(jnp.where, guard.holds, constant(0.0), constant(-np.inf))
    return Site("guard", "factor", log_weight, None, guard.source)
