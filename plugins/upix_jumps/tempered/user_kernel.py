"""The user's kernel, as a further move of the chains at β = 1.

A step draws the removed latents from their conditional, applies the kernel to the whole SLP, and
removes them again. Each of the three leaves the posterior invariant.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from upix.api import SLP, Kernel, Meter, Target, Values, create_generator
from upix_jumps.kernels import SLPKernels
from upix_jumps.tempered.ensemble import Ensemble
from upix_jumps.tempered.selection import Choice, choose_family
from upix_jumps.tempered.slp_family import SLPFamily
from upix_jumps.tempered.state import TemperedState

UNUSED_KERNEL_DOUBT = "the chains met too many SLPs to stage each, so they did not use the kernel"


def supports_user_kernel(slp: SLP) -> bool:
    """Return whether the model has a count, and its chains stage each SLP, as a kernel needs."""
    choice = choose_family(slp, create_generator(slp.digest))
    return choice.kind == "slps" and bool(choice.growth.counts)


def drop_reparameterization(choice: Choice) -> Choice:
    """A kernel moves a latent's own value, from which its standardized value is not computed."""
    return replace(choice, treatments=tuple(x for x in choice.treatments if x[1] == "integrated"))


class UserKernel:
    """Applies `kernel` to `ensemble`, and updates `state.kernel_states` in place."""

    def __init__(
        self, kernel: Kernel, ensemble: Ensemble, state: TemperedState, meter: Meter
    ) -> None:
        self._ensemble, self._meter = ensemble, meter
        self._kernels = SLPKernels(lambda _: kernel, state.kernel_states, meter, ensemble.rng)

    def advance(self, state: TemperedState) -> TemperedState:
        """Tune the kernel at the start of a round, and step while it has under half of all work."""
        ensemble, start_cost = self._ensemble, self._meter.cost
        family = ensemble.family
        assert isinstance(family, SLPFamily)

        def tune_kernel(slp: SLP, latents: Values) -> Values:
            self._kernels.tune(slp, slp.space.unconstrain(latents))
            return latents

        if state.history.records and not state.round.sweep_count:
            draws = np.concatenate(state.history.convert(family.layout).stack_values())
            family.update_traces(ensemble.kernel.round_values(np.nan_to_num(draws)), tune_kernel)
        if 2 * state.kernel_cost <= state.cost + start_cost:
            self._step_chains(family, float(state.round.sweep_count < state.round.min_length))
        return replace(state, kernel_cost=state.kernel_cost + self._meter.cost - start_cost)

    def _step_chains(self, family: SLPFamily, learning: float) -> None:
        ensemble, population = self._ensemble, self._ensemble.population
        reference = population.tables.reference

        def apply_kernel(slp: SLP, latents: Values) -> Values:
            particles = Target.of(slp, self._meter).evaluate(slp.space.unconstrain(latents))
            return slp.space.constrain(self._kernels.apply(slp, particles, learning)[0].position)

        chains, fields = population.chains, population.layout.column_fields
        is_cold = np.tile(population.betas == 1, ensemble.ladder_count)
        rows = np.flatnonzero(is_cold & (chains.log_weight > -np.inf))
        values = reference.decode(chains.quantiles[rows], fields)[0]
        changes = family.update_traces(ensemble.kernel.round_values(values), apply_kernel)
        quantiles, log_weight = chains.quantiles.copy(), chains.log_weight.copy()
        indexes, columns = np.nonzero(changes)
        moved = reference.encode((values + changes)[indexes, columns], fields[columns])
        # A step that takes a discrete column beyond its window is rejected.
        decoded = reference.decode(moved, fields[columns])[0]
        is_outside = np.floor(decoded) != np.floor((values + changes)[indexes, columns])
        is_kept = ~np.isin(indexes, indexes[is_outside & reference.has_cells[fields[columns]]])
        quantiles[rows[indexes[is_kept]], columns[is_kept]] = moved[is_kept]
        log_weight[rows], _ = ensemble.kernel.weigh(
            family.evaluate, reference, quantiles[rows], np.ones(len(rows), bool), np
        )
        chains = chains._replace(quantiles=quantiles, log_weight=log_weight)
        ensemble.population = replace(population, chains=chains)
