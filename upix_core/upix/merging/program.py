"""A set of paths as one program on a fixed table of coordinates, some of which are inactive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from upix.errors import ModelError
from upix.graph import Node, Program, evaluate
from upix.merging.activity import Activity
from upix.merging.density import DensityBuilder
from upix.merging.execution import Predicated
from upix.merging.paths import PathTable
from upix.slp.bijections import constrain, unconstrain
from upix.slp.slp import SLP
from upix.slp.space import Space, Values
from upix.slp.trace_group import TraceGroup
from upix.staging.statements import Output, Site

# The array form sums in another order, and the host and XLA round differently.
_TOLERANCE = 1e-6


class MergedProgram(ABC):
    """The density of whole traces on one vector of unconstrained coordinates.

    A coordinate that the trace does not use is *inactive*, and nothing depends on its value.
    """

    #: Every latent of every path. If arms share a name, the later sites are `name#1` and so on.
    latents: Sequence[Site]
    #: The layout of the coordinates of `latents`.
    space: Space
    #: Position → log joint, and a flag for each coordinate that is active. The log joint has the
    #: prior and Jacobian of the active coordinates only, and is finite or minus infinity.
    density: Program
    #: Whether some coordinate can be inactive.
    is_masked: bool

    def __init__(
        self,
        statements: Sequence[Predicated[Site | Output]],
        space: Space,
        activities: Sequence[Activity],
        zeroes_inactive: bool,
    ) -> None:
        self.latents, self.space, self.is_masked = space.latents, space, any(activities)
        self._builder = DensityBuilder(space, activities)
        sites: list[Any] = [x for x in statements if isinstance(x.statement, Site)]
        self.density = self._builder.build_density(sites, zeroes_inactive)
        unnamed_roles = ("observed", "factor")
        self._named = [
            x for x in statements if getattr(x.statement, "role", "") not in unnamed_roles
        ]

    def group_traces(
        self, positions: np.ndarray, rng: np.random.Generator | None = None
    ) -> list[TraceGroup]:
        """Group `positions` by path, in order of first appearance, with their named values.

        `rng` draws the inactive elements of sites that exist on the path.
        """
        if not len(positions):
            return []
        positions = self._complete_positions(np.asarray(positions, float), rng)
        table = self._find_paths(positions)
        order = np.argsort(table.path_indexes, kind="stable")
        counts = np.bincount(table.path_indexes)
        starts = np.cumsum(counts) - counts
        is_present, *arrays = self._output_program(positions[order])
        is_present = is_present[starts]
        cells, columns = np.empty(is_present.shape, object), iter(arrays)
        for index, named in enumerate(self._named):
            value = named.statement.value
            array = np.full(len(order), value) if isinstance(value, str) else next(columns)
            groups = np.flatnonzero(is_present[:, index])
            cells[groups, index] = _slice_groups(array, starts[groups], counts[groups])
        names = np.array([named.name for named in self._named], object)
        return [
            TraceGroup(path, label, indexes, dict(zip(names[flags], row[flags], strict=True)))
            for path, label, indexes, flags, row in zip(
                table.paths,
                table.labels,
                np.split(order, starts[1:]),
                is_present,
                cells,
                strict=True,
            )
        ]

    def verify(self, positions: np.ndarray) -> bool:
        """Return whether ordinary staging agrees at `positions`, on density, path and values.

        Each new path runs the model. Positions of zero density here must have it there too.
        """
        is_active = self.density(positions)[1]
        log_joints = self.density(np.where(is_active, positions, np.nan))[0]
        for group in self.group_traces(positions, np.random.default_rng(0)):
            for row, index in enumerate(group.indexes):
                trace = {name: values[row] for name, values in group.values.items()}
                try:
                    slp = self._stage_trace(trace)
                except ModelError:
                    return False
                known = {x.value: np.asarray(trace[x.name])[..., None] for x in slp.latents}
                expected = self._compute_log_joint(slp, known, is_active[index])
                if not _are_close(log_joints[index], expected):
                    return False
                if expected > -np.inf and not _has_same_trace(slp, known, group, trace):
                    return False
        return True

    def find_slp(self, position: np.ndarray) -> SLP:
        """Return the SLP that ordinary staging reaches at one position."""
        (group,) = self.group_traces(position[None], np.random.default_rng(0))
        return self._stage_trace({name: values[0] for name, values in group.values.items()})

    @abstractmethod
    def _stage_trace(self, trace: Values) -> SLP:
        """Return the SLP of `trace`, from ordinary staging."""

    @abstractmethod
    def _find_paths(self, positions: np.ndarray) -> PathTable:
        """Return the distinct paths of `positions`."""

    def _complete_positions(
        self, positions: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Return `positions`, with a value for each element of each site on their paths."""
        return positions

    def _compute_log_joint(self, slp: SLP, known: dict[Node, Any], is_active: np.ndarray) -> float:
        """Return the log joint that `slp` has at the values `known` of its latents."""
        if slp.ending != "returned":
            return -np.inf if slp.ending == "impossible" else np.nan
        terms = [site.log_prob for site in slp.sites]
        terms += [
            site.prior.call(_compute_log_jacobian, site.value)
            for site in slp.latents
            if not site.is_discrete
        ]
        total = sum(float(term.sum()) for term in evaluate(terms, known))
        return total if total < np.inf else -np.inf

    @cached_property
    def _output_program(self) -> Program:
        """Position → which of the named statements exist, and the value of each numeric one."""
        is_present = self._builder.build_flags([named.activity for named in self._named])
        values = [named.statement.value for named in self._named]
        nodes = self._builder.lower([value for value in values if isinstance(value, Node)])
        return Program([self.space.position], [is_present, *nodes])


def _slice_groups(array: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return an object array of the slices of `array`. Equal single integers share one slice."""
    keys = np.arange(len(starts))
    if array.ndim == 1 and array.dtype.kind in "ib":
        codes = np.unique(array[starts], return_inverse=True)[1]
        keys = np.where(counts == 1, -1 - codes, keys)
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    array = array.copy()
    array.flags.writeable = False
    spans = zip(starts[firsts].tolist(), (starts + counts)[firsts].tolist(), strict=True)
    return np.fromiter((array[start:stop] for start, stop in spans), object, len(firsts))[inverse]


def _compute_log_jacobian(distribution: Any, value: Any) -> Any:
    return constrain(distribution, unconstrain(distribution, value))[1]


def _has_same_trace(slp: SLP, known: dict[Node, Any], group: TraceGroup, trace: Values) -> bool:
    expected: dict[str, Any] = {
        x.name: x.value for x in slp.sites if x.role in ("latent", "pinned")
    }
    expected |= {output.name: output.value for output in slp.outputs}
    if (slp.path, slp.label, expected.keys()) != (group.path, group.label, trace.keys()):
        return False
    return all(
        value == trace[name]
        if isinstance(value, str)
        else _are_close(trace[name], evaluate([value], known)[0][..., 0])
        for name, value in expected.items()
    )


def _are_close(actual: np.ndarray, expected: Any) -> bool:
    """A scalar may have been broadcast, where the other arm of a branch has an array."""
    if np.shape(expected) not in ((), actual.shape):
        return False
    return np.allclose(actual, expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
