"""A proposal for components that are nearly independent, and each far from normal."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from upix_numerics import StudentMixture


@dataclass(frozen=True)
class ProductMixture:
    """In equal shares `joint`, and the product of one mixture for each block of coordinates.

    With m terms for each of k blocks, the product has m^k terms. With no blocks, this is `joint`.
    It has the part of the interface of `StudentMixture` that importance sampling uses.
    """

    joint: StudentMixture
    blocks: tuple[tuple[np.ndarray, StudentMixture], ...] = ()

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        points = self.joint.sample(count, rng)
        rows = np.flatnonzero(rng.random(count) < 0.5)
        for columns, mixture in self.blocks:
            points[rows[:, None], columns] = rng.permutation(mixture.sample(len(rows), rng))
        return points

    def log_density(self, points: np.ndarray) -> np.ndarray:
        log_joint = self.joint.log_density(points)
        if not self.blocks:
            return log_joint
        log_product = sum(x.log_density(points[:, columns]) for columns, x in self.blocks)
        return np.logaddexp(log_joint, log_product) - math.log(2)

    @property
    def cost_per_row(self) -> float:
        return self.joint.cost_per_row + sum(x.cost_per_row for _, x in self.blocks)
