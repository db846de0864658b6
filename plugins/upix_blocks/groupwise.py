"""Apply a groupwise kernel to all groups of a class, with one accept step per group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from upix.api import SLP, Array, Backend, Info, Kernel, Target
from upix_blocks.laplace import Conditionals, Whitener
from upix_blocks.partition import Groups

# The most pairs of a particle and a group that a kernel is tuned on.
_MAX_PAIRS = 4096


class _State(NamedTuple):
    whitener: Whitener | None
    inner: Any


@dataclass(frozen=True)
class GroupwiseUpdate:
    """Passes each (particle, group) pair to `kernel` as one particle, in whitened coordinates."""

    kernel: Kernel
    groups: Groups

    def tune(self, target: Target, state: _State | None, positions: np.ndarray) -> Any:
        groups = self.groups
        whitener = None if groups.is_discrete else Whitener.estimate(target, groups, positions)
        subset = positions[:: 1 + len(positions) * len(groups.columns) // _MAX_PAIRS]
        flat, z, _ = self._flatten_target(target.at(np.ravel(target.beta)[0]), whitener, subset)
        inner = state.inner if state else self.kernel.init(flat, flat.evaluate(z))
        if whitener:
            # Tune on standard normal draws, which z follows even before the chains converge.
            z = np.random.default_rng(0).standard_normal((_MAX_PAIRS, z.shape[1]))
        return _State(whitener, self.kernel.tune(flat, inner, z))

    def move(
        self, target: Target, position: Array, state: Any, backend: Backend, learning: Any
    ) -> tuple[Array, Any, Info]:
        flat, z, scatter = self._flatten_target(target, state.whitener, position)
        initial = flat.evaluate(z)
        moved, inner, info = self.kernel.step(flat, initial, state.inner, backend, learning)
        info = Info(*(rate.reshape(len(position), -1).mean(axis=1) for rate in info))
        return scatter(moved.position), state._replace(inner=inner), info

    def _flatten_target(
        self, target: Target, whitener: Whitener | None, position: Array
    ) -> tuple[Target, Array, Callable[[Array], Array]]:
        """Return the target of the pairs, their whitened values, and the map back to positions."""
        xp, (count, size) = position.__array_namespace__(), self.groups.columns.shape
        conditionals = Conditionals(self.groups, position, target.beta, target.run)
        fit = whitener.fit_laplace(conditionals) if whitener else None
        start = fit.whiten(conditionals.values) if fit else conditionals.values
        start = start.swapaxes(1, 2).reshape(-1, size)

        def unwhiten(z: Array) -> Array:
            z = z.reshape(-1, len(position), count, size).swapaxes(2, 3)
            return fit.unwhiten(z) if fit else z

        def density(z: Array) -> tuple[Array, Array]:
            return conditionals(unwhiten(z)).ravel(), xp.zeros(len(z))

        def scatter(z: Array) -> Array:
            # Whitening does not round-trip exactly, so keep the values of rejected groups.
            unchanged = (z == start).all(axis=1).reshape(-1, 1, count)
            return conditionals.scatter(xp.where(unchanged, conditionals.values, unwhiten(z)[0]))

        group: Any = _GroupSLP(target.slp, self.groups.columns)
        return Target(group, density, None, np.arange(size)), start, scatter


class _GroupSLP:
    """The SLP of the flattened target, with only the attributes that a groupwise kernel may use."""

    def __init__(self, slp: SLP, columns: np.ndarray) -> None:
        space, self._label = slp.space, repr(slp)
        name = next(name for name, span in space.slices.items() if span.stop > columns[0, 0])
        self.space = SimpleNamespace(
            dimension=columns.shape[1],
            slices={name: slice(0, columns.shape[1])},
            is_discrete=space.is_discrete[columns[0]],
            lower=space.lower[columns].min(axis=0),
            upper=space.upper[columns].max(axis=0),
        )

    def __repr__(self) -> str:
        return self._label
