"""Reversible jumps by the user's own involutions and kernels."""

from upix_jumps.involutive.involution import Involution
from upix_jumps.involutive.sampler import MIN_CHAIN_COUNT, InvolutiveChains

__all__ = ["MIN_CHAIN_COUNT", "Involution", "InvolutiveChains"]
