"""Small runs that answer one question: is Z negligible, or where is a rare region?"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from upix.api import SLP, Meter, Target, Values
from upix_tempering.sampler import SMCSampler
from upix_tempering.schedule import TemperingConfig, TemperingResult

#: This far above the threshold, an upper bound on log Z is still too low to matter by itself.
SCREENING_MARGIN = 3.0
_SCREENING = TemperingConfig(1, 256, target_ess=0.15, max_steps=9, max_stages=8, is_screening=True)


def screen_negligible_slp(
    slp: SLP, log_evidence_threshold: float, meter: Meter, rng: np.random.Generator
) -> TemperingResult | None:
    """Run SMC with 256 chains for at most 8 stages, and return the run if it shows Z negligible.

    That is if its upper bound on log Z is under `log_evidence_threshold` + `SCREENING_MARGIN`. So
    small a run underestimates Z. It is tried only where the likelihood's maximum is within 25 nats
    of the threshold, a distance over which that bias stays within the bound's allowance.
    """
    if not slp.densities.log_likelihood_bound - log_evidence_threshold < 25:
        return None
    path = [replace(Target.of(slp, meter), density_gradient=None)]
    run = SMCSampler(slp, None, _SCREENING, meter, rng, path).run_adaptively(log_evidence_threshold)
    bound = run.log_upper_bound
    return run if bound is not None and bound < log_evidence_threshold + SCREENING_MARGIN else None


def leave_plateaus(
    slp: SLP, positions: np.ndarray, meter: Meter, rng: np.random.Generator
) -> np.ndarray:
    """Return points beyond the plateaus of the likelihood, if nearly all `positions` are on one.

    On a plateau, as from `where(inside, fit, -1000)`, nothing leads a sampler or an optimizer off.
    """
    if slp.densities.joint.external_call_count or not (program := slp.densities.plateau_approach):
        return positions[:0]
    if np.mean(meter.run(program, positions[:: 1 + len(positions) // 32])[1] < 0) < 0.9:
        return positions[:0]
    path = [Target.of(slp, meter, program)]
    run = SMCSampler(slp, None, TemperingConfig(1, 64), meter, rng, path).approach_region()
    particles = run.posterior.particles
    return rng.permutation(particles.position[particles.log_likelihood == 0])[:32]


def sample_region(region: SLP, rng: np.random.Generator) -> tuple[Values, float] | None:
    """Return prior draws that meet the guards of `region`, however rare, and its log prior mass."""
    if not region.densities.guard_approach:
        return None
    path = [Target.of(region, meter := Meter(), region.densities.guard_approach)]
    run = SMCSampler(region, None, TemperingConfig(1, 256), meter, rng, path).approach_region()
    particles = run.posterior.particles
    is_inside = (particles.log_likelihood == 0) & (particles.log_prior > -np.inf)
    if not is_inside.any():
        return None
    values = region.space.constrain(particles.position[is_inside])
    return values, run.log_evidence + math.log(is_inside.mean())
