"""One labelling of exchangeable components, around a mode, that stands for all k! of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upix.analysis import ComponentSet, find_exchangeable_latents
from upix.api import SLP, Values
from upix_importance.search.optimizer import Mode, Optimizer, create_mixture
from upix_importance.search.symmetry import Symmetry


class _Reference(NamedTuple):
    """The values of a set's components at a mode, and their spread, as components × elements."""

    centers: np.ndarray
    scales: np.ndarray

    def assign(self, values: np.ndarray) -> np.ndarray:
        """Return the component that each draw in `values` assigns to each one of the reference."""
        from scipy.optimize import linear_sum_assignment

        offsets = (values[:, None] - self.centers[:, None]) / self.scales[:, None]
        costs = np.nan_to_num(np.log1p(offsets**2).sum(-1), posinf=1e4)
        return np.array([linear_sum_assignment(x)[1] for x in costs])


@dataclass(frozen=True)
class FundamentalDomain:
    """Where the assignment of least cost matches each component to the mode's of the same number.

    It holds 1 / k! of Z, whatever the mode. Unlike under sorting by a key, a diffuse component
    keeps its number when it passes a narrow one.
    """

    symmetry: Symmetry
    references: tuple[_Reference, ...]

    @staticmethod
    def find(optimizer: Optimizer, mode: Mode) -> FundamentalDomain | None:
        """Return None unless an exchange of components keeps the density and moves `mode`."""
        slp, rng = optimizer.target.slp, optimizer.rng
        points = create_mixture([mode]).sample(64, rng)
        points = np.where(slp.space.is_discrete, points.round(), points)
        # Near a mode, separated clusters of equal size can be exchanged without their weights.
        pools = points, optimizer.prior_positions
        probes = np.array([x[optimizer.evaluate(x).argmax()] for x in pools])
        probes = probes if optimizer.evaluate(probes[1]) > -np.inf else probes[[0, 0]]
        all_points = np.vstack(pools)
        radius, values = mode.compute_distances(points).max(), slp.space.constrain(points)

        def compute_log_density(positions: np.ndarray) -> np.ndarray:
            """Without the Jacobian, since angles with moved cuts have unequal volumes."""
            log_density = optimizer.evaluate(positions) - slp.space.log_jacobian(positions)[0]
            return np.fmax(log_density, -np.inf)

        def has_copies(symmetry: Symmetry) -> bool:
            is_moved = mode.compute_distances(symmetry.shuffle(slp, points, rng)).max() > 2 * radius
            # Two probes may both satisfy a constraint, or lie in a support, that one component has.
            return is_moved and symmetry.is_invariant(slp, compute_log_density, all_points, rng)

        found = find_exchangeable_latents(slp, slp.space.constrain(probes))
        candidates = (ComponentSet(x, min(x, key=lambda a: a.axis == "value")) for x in found)
        sets = tuple(x for x in candidates if has_copies(Symmetry((x,))))
        tables = [_stack_attributes(x, values) for x in sets]
        references = (_Reference(np.median(x, axis=0), x.std(axis=0) + 1e-300) for x in tables)
        return FundamentalDomain(Symmetry(sets), tuple(references)) if sets else None

    @property
    def log_copy_count(self) -> float:
        return sum(math.lgamma(len(x.centers) + 1) for x in self.references)

    @property
    def cost_per_row(self) -> float:
        """The cost of `contains`, in a meter's units."""
        return sum(2000 + 20 * len(x.centers) * x.centers.size for x in self.references)

    def contains(self, slp: SLP, positions: np.ndarray) -> np.ndarray:
        orders = self._assign(slp.space.constrain(positions))
        return np.all([(np.diff(order) > 0).all(axis=1) for order in orders], axis=0)

    def fold(self, slp: SLP, positions: np.ndarray) -> np.ndarray:
        """Return the copy of each of `positions` that lies in the domain."""
        orders = iter(self._assign(slp.space.constrain(positions)))
        return self.symmetry.permute(slp, positions, lambda *_: next(orders))

    def list_blocks(self, slp: SLP) -> list[np.ndarray]:
        """Partition the coordinates into each component's, and the rest, as of a simplex."""
        everything, columns = np.arange(slp.space.dimension), {}
        for site in slp.latents:
            span = everything[slp.space.slices[site.name]]
            span = span if span.size == site.value.size else np.full(site.value.size, -1)
            columns[site.name] = span.reshape(1, *site.value.shape)
        rows = [row[row >= 0] for row in _stack_attributes(self.symmetry.sets[0], columns)[0]]
        return [x for x in (*rows, np.setdiff1d(everything, np.concatenate(rows))) if x.size]

    def _assign(self, values: Values) -> list[np.ndarray]:
        pairs = zip(self.symmetry.sets, self.references, strict=True)
        return [reference.assign(_stack_attributes(x, values)) for x, reference in pairs]


def _stack_attributes(component_set: ComponentSet, values: Values) -> np.ndarray:
    """Return draws × components × elements."""
    arrays = (attribute.stack(values) for attribute in component_set.attributes)
    return np.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays if x is not None], axis=2)
