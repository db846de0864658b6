"""Markov chains that use a fitted mixture to move within modes and to jump between them."""

from __future__ import annotations

import functools
import math

import numpy as np

from upix.api import Meter, Particles, log_sum
from upix_importance.multimodal.product import ProductMixture
from upix_importance.search.domain import FundamentalDomain
from upix_importance.search.optimizer import Optimizer
from upix_kernels import HMC, Chains, Tuning
from upix_numerics import LOW_DIMENSION, Preconditioner, StudentMixture, dequantize


class JumpingChains:
    """Metropolis-Hastings steps for all rows at once, inside `domain`.

    A sweep redraws all coordinates from `proposal`, then each of its blocks, then one coordinate,
    and ends in a random walk with the covariance of a nearby term of the mixture. In many
    dimensions HMC is added.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        proposal: ProductMixture,
        domain: FundamentalDomain | None,
        meter: Meter,
    ) -> None:
        self._optimizer, self._proposal, self._domain = optimizer, proposal, domain
        self._mixture = proposal.joint
        self._target, self._rng, self._meter = optimizer.target, optimizer.rng, meter
        self._slp, self._columns = self._target.slp, np.arange(proposal.joint.means.shape[1])

    def run(self, particles: Particles, draw_count: int) -> Particles:
        """Return `draw_count` states [chain, draw], two sweeps apart, that follow `particles`."""
        recorded = []
        for _ in range(draw_count):
            for _ in range(2):
                particles = self._redraw(particles, self._columns, self._proposal)
                for columns, mixture in self._proposal.blocks or [self._choose_coordinate()]:
                    particles = self._redraw(particles, columns, mixture)
                particles = self._walk(self._redraw(particles, *self._choose_coordinate()))
            if len(self._columns) > LOW_DIMENSION and self._optimizer.has_gradient:
                particles = self._run_hmc(particles)
            recorded.append(particles)
        return Particles(*(np.stack(field, axis=1) for field in zip(*recorded, strict=True)))

    def _choose_coordinate(self) -> tuple[np.ndarray, StudentMixture]:
        columns = self._rng.choice(self._columns, 1)
        prior = self._optimizer.fit_prior(columns)
        return columns, self._mixture.marginalize(columns).mix(prior, 0.5)

    def _redraw(
        self, particles: Particles, columns: np.ndarray, proposal: StudentMixture | ProductMixture
    ) -> Particles:
        rng = self._rng
        old = dequantize(particles.position, self._slp.space.is_discrete, rng)
        new = old.copy()
        new[:, columns] = rng.permutation(proposal.sample(len(old), rng))
        log_ratio = proposal.log_density(old[:, columns]) - proposal.log_density(new[:, columns])
        self._meter.charge(2 * len(old) * proposal.cost_per_row)
        return self._accept(particles, new, log_ratio)

    def _walk(self, particles: Particles) -> Particles:
        """The component is an auxiliary variable, drawn by its responsibility for the row."""
        mixture, rng = self._mixture, self._rng
        old = dequantize(particles.position, self._slp.space.is_discrete, rng)
        old_terms, rows = mixture.compute_log_terms(old), np.arange(len(old))
        components = (old_terms + rng.gumbel(size=old_terms.shape)).argmax(axis=0)
        # Around the optimal scale (Roberts, Gelman and Gilks 1997), and mostly below it.
        steps = rng.standard_normal(old.shape) * 2.38 / math.sqrt(old.shape[1])
        steps *= np.exp(rng.uniform(-1.5, 0.3, (len(old), 1)))
        for index in np.unique(components):
            steps[components == index] @= mixture.factors[index]
        new_terms = mixture.compute_log_terms(old + steps)
        log_ratios = new_terms - log_sum(new_terms, axis=0) - old_terms + log_sum(old_terms, axis=0)
        self._meter.charge(2 * len(old) * mixture.cost_per_row)
        return self._accept(particles, old + steps, log_ratios[components, rows])

    def _accept(self, particles: Particles, points: np.ndarray, log_ratio: np.ndarray) -> Particles:
        target = self._target
        proposed = target.evaluate(np.where(self._slp.space.is_discrete, points.round(), points))
        log_ratio = log_ratio + target.log_density(proposed) - target.log_density(particles)
        is_accepted = log_ratio > -self._rng.exponential(size=len(points))
        return self._restrict(proposed, is_accepted, particles)

    def _restrict(self, proposed: Particles, is_accepted: np.ndarray, old: Particles) -> Particles:
        if self._domain and (rows := np.flatnonzero(is_accepted)).size:
            self._meter.charge(rows.size * self._domain.cost_per_row)
            is_accepted[rows] = self._domain.contains(self._slp, proposed.position[rows])
        return proposed.where(is_accepted, old)

    def _run_hmc(self, particles: Particles) -> Particles:
        target, kernel = self._target.on(np.flatnonzero(~self._slp.space.is_discrete)), HMC()
        log_step = math.log(kernel.get_initial_step(len(target.block))) - self._rng.exponential()
        tuning = Tuning(self._preconditioner, np.float64(log_step))
        chains = Chains(kernel, target, particles, self._meter, self._rng, tuning)
        chains.run(1)
        return self._restrict(chains.particles, np.ones(len(particles.position), bool), particles)

    @functools.cached_property
    def _preconditioner(self) -> Preconditioner:
        """That of the mixture's component of highest weight."""
        index, is_kept = self._mixture.log_weights.argmax(), ~self._slp.space.is_discrete
        mean, factor = self._mixture.means[index], self._mixture.factors[index]
        return Preconditioner.from_factor(mean[is_kept], factor[:, is_kept])
