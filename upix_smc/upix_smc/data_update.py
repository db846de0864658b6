"""Updating an SLP's particles to the same model with more data (Chopin 2002)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from upix.analysis import draw_site
from upix.api import SLP, Draws, Estimate, Request, validate_slp
from upix_estimators import get_trivial_estimate, validate_posterior
from upix_smc.method import SMC, Run, SMCState, Visit
from upix_smc.paths import create_update_segment
from upix_tempering import SMCSampler


@dataclass(frozen=True)
class DataUpdate:
    """`method`, with a first visit that tempers the new data into the runs of `state`."""

    method: SMC
    earlier: SLP
    state: SMCState
    #: The number of earlier runs, which gives each its own random stream under one seed.
    generation: int

    def advance(
        self, slp: SLP, state: SMCState | None, request: Request
    ) -> tuple[SMCState | None, Estimate]:
        request = replace(request, entropy=(*request.entropy, self.generation))
        if not state and not get_trivial_estimate(slp) and _is_extension(slp, self.earlier):
            visit = Visit(self.method, slp, request)
            updated_runs = [self._update_run(visit, run) for run in self.state.runs]
            if all(updated_runs):
                runs = tuple(filter(None, updated_runs))
                state = replace(self.state, runs=runs, schedule=None, modes=())
                validate_posterior(slp, state.posterior, visit.rng)
                return state, state.estimate()
        return self.method.advance(slp, state, request)

    def draws(self, slp: SLP, state: SMCState | None) -> Draws:
        return self.method.draws(slp, state)

    def _update_run(self, visit: Visit, run: Run) -> Run | None:
        slp, start_cost = visit.slp, visit.meter.cost
        values = self.earlier.space.constrain(run.particles.position)
        node_values = {s.value: np.moveaxis(values[s.name], 0, -1) for s in self.earlier.latents}
        for site in (site for site in slp.latents if site.name not in values):
            particle_count = len(run.particles.position)
            node_values[site.value] = draw_site(site, node_values, particle_count, visit.rng)
            values[site.name] = np.moveaxis(node_values[site.value], -1, 0)
        validate_slp(slp, values)
        config = replace(
            visit.config, island_count=len(run.log_evidences), chain_count=run.chain_count
        )
        path = [create_update_segment(slp, self.earlier, visit.meter)]
        sampler = SMCSampler(slp, visit.request.kernel, config, visit.meter, visit.rng, path)
        result = sampler.resume(slp.space.unconstrain(values), run.log_evidences)
        updated = visit.summarize(result, config, start_cost, len(run.particles.position))
        return updated and replace(
            updated, effort=updated.effort + run.effort, updates=run.updates + 1
        )


def _is_extension(slp: SLP, earlier: SLP) -> bool:
    """Return whether `slp` has all the latents, guards and data of `earlier`."""
    sites = {site.name: site for site in slp.sites}
    for old in earlier.sites:
        if not (new := sites.get(old.name)) or new.role != old.role:
            return False
        if old.role == "latent" and (old.value, old.prior) != (new.value, new.prior):
            return False
        if old.role == "observed" and old.value is not new.value:
            old_data, new_data = old.value.value, new.value.value
            if np.ndim(old_data) != np.ndim(new_data) or not np.ndim(new_data):
                return False
            if not np.array_equal(new_data[tuple(map(slice, old_data.shape))], old_data):
                return False
    return {guard.holds for guard in earlier.guards} <= {guard.holds for guard in slp.guards}
