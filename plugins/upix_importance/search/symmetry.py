"""The permutations of exchangeable components. A position is *folded* by sorting them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from upix.analysis import ComponentSet, choose_key, find_exchangeable_latents
from upix.api import SLP, Draws, Values, normalised


@dataclass(frozen=True)
class Symmetry:
    """Sets of components, each with the key that sorts it. There may be none."""

    sets: tuple[ComponentSet, ...] = ()

    @staticmethod
    def find(slp: SLP, positions: np.ndarray, rng: np.random.Generator) -> Symmetry:
        """Return the permutations that keep the density, and volumes, at two `positions`."""
        values = slp.space.constrain(positions)
        sets: list[ComponentSet] = []
        for attributes in find_exchangeable_latents(slp, values):
            if key := choose_key(attributes, Draws(values, np.full(2, 0.5))):
                symmetry = Symmetry((ComponentSet(attributes, *key),))
                if symmetry.is_invariant(slp, slp.space.log_jacobian, positions[[0, 1] * 16], rng):
                    sets += symmetry.sets
        return Symmetry(tuple(sets))

    def choose_keys(self, slp: SLP, positions: np.ndarray, log_weights: np.ndarray) -> Symmetry:
        """Return this symmetry with the keys that best separate the components of these draws."""
        if not self.sets:
            return self
        draws = Draws(slp.space.constrain(positions), normalised(log_weights))
        keys = ((x, choose_key(x.attributes, draws)) for x in self.sets)
        return Symmetry(tuple(ComponentSet(x.attributes, *key) if key else x for x, key in keys))

    def is_invariant(
        self,
        slp: SLP,
        function: Callable[[np.ndarray], Any],
        positions: np.ndarray,
        rng: np.random.Generator,
    ) -> bool:
        """Return whether random permutations of `positions` keep the values of `function`."""
        # The identity rounds extreme positions as the permutations do.
        original, permuted = (function(x.shuffle(slp, positions, rng)) for x in (Symmetry(), self))
        return np.allclose(original, permuted, atol=1e-3)

    def permute(
        self, slp: SLP, positions: np.ndarray, get_order: Callable[[ComponentSet, Values], Any]
    ) -> np.ndarray:
        """Return `positions` with each set's components in the order that `get_order` gives."""
        values = slp.space.constrain(positions)
        for component_set in self.sets:
            values = component_set.permute(values, get_order(component_set, values))
        return slp.space.unconstrain(values)

    def fold(self, slp: SLP, positions: np.ndarray) -> np.ndarray:
        if not self.sets:
            return positions
        return self.permute(slp, positions, lambda *x: _get_keys(*x).argsort(1))

    def shuffle(self, slp: SLP, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.permute(slp, positions, lambda *x: rng.random(_get_keys(*x).shape).argsort(1))

    def is_sorted(self, slp: SLP, positions: np.ndarray) -> np.ndarray:
        values = slp.space.constrain(positions)
        return np.all([(np.diff(_get_keys(x, values)) > 0).all(1) for x in self.sets], axis=0)

    def compute_log_order(self, slp: SLP) -> float:
        """Return the log of the number of labellings."""
        values = slp.space.constrain(np.zeros((1, slp.space.dimension))) if self.sets else {}
        return sum(math.lgamma(1 + _get_keys(x, values).shape[1]) for x in self.sets)


def _get_keys(component_set: ComponentSet, values: Values) -> np.ndarray:
    """Return draws × components."""
    keys = component_set.key.stack(values)
    assert keys is not None
    return keys.reshape(*keys.shape[:2], -1)[..., component_set.element]
