"""Parallel tempering over whole traces, with moves that are derived from the model."""

from upix_jumps.tempered.growth import find_growth
from upix_jumps.tempered.sampler import TemperedChains
from upix_jumps.tempered.user_kernel import supports_user_kernel

__all__ = ["TemperedChains", "find_growth", "supports_user_kernel"]
