"""Estimator "anneal": Z from annealed islands alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from upix.api import SLP, Evidence, Kernel, Meter, Posterior
from upix_estimators import average_evidences
from upix_tempering import SMCSampler, TemperingConfig


@dataclass(frozen=True)
class AnnealedEvidence:
    """The mean Z of independent islands, each annealed from the prior with `kernel`.

    It does not look at the posterior draws, so it holds where chains have missed a mode. A pilot
    chooses the temperatures and tunes the kernel, and is not counted.
    """

    kernel: Kernel | None = None

    def estimate(
        self, slp: SLP, posterior: Posterior, effort: float, meter: Meter, rng: np.random.Generator
    ) -> Evidence:
        start_cost, config = meter.cost, TemperingConfig(8, 64).scale(1.0, slp.space.dimension)
        pilot = SMCSampler(slp, self.kernel, config, meter, rng).run_adaptively()
        if pilot.log_evidence == -math.inf:
            return Evidence(-math.inf, math.inf, False)
        factor = max(2.0, effort / (meter.cost - start_cost) - 1)
        config = config.scale(factor, slp.space.dimension, island_count=16)
        config = replace(config, chain_length_factor=min(config.chain_length_factor, 16.0))
        sampler, runs = SMCSampler(slp, self.kernel, config, meter, rng), list[np.ndarray]()
        while not runs or (meter.cost - start_cost) * (1 + 0.5 / len(runs)) < effort:
            runs.append(sampler.follow(pilot.schedule).log_evidences)
        log_evidences = np.concatenate(runs)
        diagnostics = {"islands": len(log_evidences), "temperatures": len(pilot.schedule.stages)}
        return replace(average_evidences(log_evidences), diagnostics=diagnostics)
