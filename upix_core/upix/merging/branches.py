"""The merged program of all paths of a model."""

from __future__ import annotations

import logging
from functools import cached_property

import numpy as np

from upix.merging.activity import CannotMerge
from upix.merging.execution import MergingRun
from upix.merging.paths import PathFinder, PathTable
from upix.merging.program import MergedProgram
from upix.slp.arguments import DataForms
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP, Registry
from upix.slp.space import Space, Values
from upix.slp.traces import run_with_values
from upix.staging.model import Model
from upix.staging.statements import Site

_logger = logging.getLogger(__name__)
_DRAW_COUNT, _VERIFIED_COUNT = 64, 2


def merge_paths(registry: Registry, rng: np.random.Generator) -> MergedProgram | None:
    """Return all paths of the model as one program, by running both arms of each branch.

    Return None if the model has other decisions than two-way branches, if its arms cannot be
    merged, or if the program differs from ordinary staging at a few prior draws, which `rng`
    gives. The reason is logged at level DEBUG. `registry` gains no SLP.
    """
    try:
        program = _MergedPaths(_execute_merged(registry.model), registry)
        if not program.verify(_draw_test_positions(program, rng)):
            raise CannotMerge("the merged program differs from ordinary staging")
    except (CannotMerge, Exception) as reason:
        # A user's distribution may raise anything when sites are stacked.
        _logger.debug("The paths of %r cannot be merged: %s", registry.model, reason)
        return None
    return program


class _MergedPaths(MergedProgram):
    def __init__(self, run: MergingRun, registry: Registry) -> None:
        latents = [x for x in run.predicated if getattr(x.statement, "role", "") == "latent"]
        space = Space([x.statement for x in latents if isinstance(x.statement, Site)])
        if not space.dimension:
            raise CannotMerge("the model has no latent")
        spans = (space.slices[latent.statement.name] for latent in latents)
        activities = [
            latent.activity
            for latent, span in zip(latents, spans, strict=True)
            for _ in range(span.start, span.stop)
        ]
        super().__init__(run.predicated, space, activities, zeroes_inactive=False)
        self._run, self._registry = run, Registry(registry.model, *registry.options)

    def _stage_trace(self, trace: Values) -> SLP:
        return run_with_values(self._registry, trace, None)[0]

    @cached_property
    def _path_finder(self) -> PathFinder:
        return PathFinder(self._run, self.space, self._builder)

    def _find_paths(self, positions: np.ndarray) -> PathTable:
        return self._path_finder.find_paths(positions)


def _execute_merged(model: Model) -> MergingRun:
    """Run `model` with the first form of its data that it can use."""
    for form in DataForms(model):
        try:
            return MergingRun().execute(form)
        except CannotMerge as error:
            if not error.__cause__:
                raise
            failure = error
    raise CannotMerge(str(failure.__cause__))


def _draw_test_positions(program: MergedProgram, rng: np.random.Generator) -> np.ndarray:
    """Return the prior draws with the most active coordinates, and one with each indicator off.

    That one takes the arms in which a sum is still a scalar, which the prior may rarely do.
    """
    space = program.space
    positions = space.unconstrain(draw_prior(program.latents, _DRAW_COUNT, rng))
    log_joints, is_active = program.density(positions)
    order = np.lexsort((is_active.sum(axis=1), log_joints > -np.inf))
    chosen = positions[order[-_VERIFIED_COUNT:]]
    is_binary = (space.lower == 0) & (space.upper == 1)
    return np.vstack([chosen, np.where(is_binary, 0.0, chosen[-1])])
