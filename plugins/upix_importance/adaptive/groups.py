"""A proposal for a hierarchy's shared parameters, with its groups integrated out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from upix.api import SLP, Meter, Target, Values, normalised
from upix_blocks import Integrator, partition
from upix_estimators import POSITION, average_evidences, validate_posterior
from upix_importance.adaptive.laplace import has_short_tails
from upix_importance.adaptive.method import Candidate
from upix_importance.budget import COST_PER_COORDINATE, MAX_NEWTON_STEPS
from upix_numerics import Preconditioner, StudentMixture, create_defensive_mixture, fit_from_values
from upix_tempering import SMCSampler, TemperingConfig

# Enough weighted draws to fit a mixture over the few shared coordinates.
_BATCH_SIZE = 512
# A refit costs far less than annealing, which follows if no candidate is efficient.
_MAX_REFIT_COUNT = 3


@dataclass(frozen=True)
class GroupProposal:
    """The shared coordinates from `mixture`, if there are any, and the groups given those."""

    integrator: Integrator
    mixture: StudentMixture | None

    def draw(
        self, slp: SLP, count: int, meter: Meter, rng: np.random.Generator
    ) -> tuple[Values, np.ndarray]:
        shared = self.mixture.sample(count, rng) if self.mixture else np.empty((count, 0))
        positions, log_weights = self.integrator.complete(Target.of(slp, meter), shared, rng)
        meter.charge(COST_PER_COORDINATE * self.integrator.point_count * positions.size)
        log_proposal = self.mixture.log_density(shared) if self.mixture else 0.0
        return {POSITION: positions}, log_weights - log_proposal

    def get_batch_sizes(self, slp: SLP) -> tuple[int, int]:
        size = int(np.clip(2**20 // slp.space.dimension, 64, _BATCH_SIZE))
        return size, size


def has_independent_groups(slp: SLP) -> bool:
    """Return whether `slp` has many continuous groups under a few shared parameters."""
    classes, _ = partition(slp, np.arange(slp.space.dimension), default_only=True)
    return bool(classes) and not slp.space.is_discrete.any()


def fit_group_proposal(
    target: Target, positions: np.ndarray, rng: np.random.Generator
) -> GroupProposal | None:
    """Fit to `positions` from near the posterior, by Newton's method on the shared marginal."""
    shared = partition(target.slp, target.block, default_only=True).shared
    if not (integrator := Integrator.fit(target, positions, rng)):
        return None
    if not shared.size:
        return GroupProposal(integrator, None)
    fit = Preconditioner.fit(positions[:, shared])
    for _ in range(MAX_NEWTON_STEPS):
        # The estimates are noisy, so there are over twice as many as a quadratic has coefficients.
        offsets = 1.5 * rng.standard_normal((16 + (shared.size + 2) ** 2, shared.size))
        _, log_marginals = integrator.complete(target, fit.mean + fit.unwhiten(offsets), rng)
        if not np.isfinite(log_marginals).all():
            break
        newton = fit_from_values(offsets, log_marginals, fit.factor, min_curvature=0.25)
        mean = fit.mean + newton.get_displacement(max_step=3.0)
        fit = Preconditioner.from_factor(mean, newton.factor)
        if newton.has_converged(max_step=2.0):
            is_covered = has_short_tails(fit, lambda x: integrator.complete(target, x, rng)[1])
            return GroupProposal(integrator, create_defensive_mixture(fit)) if is_covered else None
    return None


def build_group_proposal(
    target: Target, meter: Meter, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Fit to a small annealed run, whose estimate of Z then checks the proposal."""
    slp = target.slp
    shared = partition(slp, target.block, default_only=True).shared
    chain_count = 8 if slp.space.dimension > 100 * max(len(shared), 1) else 16
    config = TemperingConfig(8, chain_count, target_ess=0.25, max_steps=9)
    run = SMCSampler(slp, None, config, meter, rng).run_adaptively()
    if run.log_evidence == -math.inf:
        return
    posterior = run.posterior
    validate_posterior(slp, posterior, rng)
    positions = posterior.particles.position
    if not (integrator := meter.run_once(lambda: Integrator.fit(target, positions, rng), rng)):
        return
    reference = average_evidences(run.log_evidences)
    if not shared.size:
        yield Candidate(GroupProposal(integrator, None), 0, reference=reference)
        return
    # The islands' evidences are too noisy to weight by, and each may have found another mode.
    weights, is_discrete = normalised(np.zeros(len(positions))), slp.space.is_discrete[shared]
    mixture = StudentMixture.fit(positions[:, shared], weights, posterior.groups, is_discrete, rng)
    for _ in range(_MAX_REFIT_COUNT):
        values, log_weights = GroupProposal(integrator, mixture).draw(slp, _BATCH_SIZE, meter, rng)
        if not log_weights.max() > -np.inf:
            return
        points, weights = values[POSITION][:, shared], normalised(log_weights)
        mixture = StudentMixture.fit_independent(points, weights, rng).mix(mixture)
        yield Candidate(GroupProposal(integrator, mixture), len(shared), reference=reference)
