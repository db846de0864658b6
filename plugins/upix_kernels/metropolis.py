"""The Metropolis-Hastings acceptance test (Metropolis et al. 1953; Hastings 1970)."""

from __future__ import annotations

import numpy as np

from upix.api import Array, Backend, Info, Particles, Target


def metropolis(
    target: Target,
    current: Particles,
    proposed: Particles,
    backend: Backend,
    correction: Array = 0.0,
) -> tuple[Particles, Info]:
    """Accept each chain with probability min(1, π(proposed) / π(current) · exp(correction))."""
    xp = backend.xp
    log_density = target.log_density(proposed)
    log_ratio = log_density - target.log_density(current) + correction
    accepted = xp.log(backend.uniform(len(log_ratio))) < log_ratio
    info = Info(accepted * 1.0, (log_density == -np.inf) * 1.0, xp.zeros(len(log_ratio)))
    return proposed.where(accepted, current), info
