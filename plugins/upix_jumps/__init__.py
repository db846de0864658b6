"""Reversible jumps between SLPs: derived for the user, or written as checked involutions."""

from upix_jumps.dcc import RJMCMCDCC
from upix_jumps.handover import AutoJumps, HandoverThresholds
from upix_jumps.involutive import Involution
from upix_jumps.method import RJMCMC

__all__ = ["RJMCMC", "RJMCMCDCC", "AutoJumps", "HandoverThresholds", "Involution"]
