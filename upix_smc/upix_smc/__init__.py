"""Sequential Monte Carlo on each SLP: method "smc"."""

from upix_smc.dcc import SMCDCC
from upix_smc.method import SMC

__all__ = ["SMC", "SMCDCC"]
