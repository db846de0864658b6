"""Sequential Monte Carlo on islands: the one engine behind all annealing."""

from upix_tempering.population import Population, smc_step
from upix_tempering.sampler import SMCSampler
from upix_tempering.schedule import TemperingConfig, TemperingResult, TemperingSchedule
from upix_tempering.screening import (
    SCREENING_MARGIN,
    leave_plateaus,
    sample_region,
    screen_negligible_slp,
)

__all__ = [
    "SCREENING_MARGIN",
    "Population",
    "SMCSampler",
    "TemperingConfig",
    "TemperingResult",
    "TemperingSchedule",
    "leave_plateaus",
    "sample_region",
    "screen_negligible_slp",
    "smc_step",
]
