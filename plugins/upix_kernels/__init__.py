"""The standard MCMC kernels. Each runs on the host and inside compiled code."""

from upix_kernels.agess import AGESS
from upix_kernels.auto import AutoKernel, is_smooth
from upix_kernels.chains import Chains, ChainState, Run, advance_chains, get_compile_cost
from upix_kernels.dhmc import DHMC
from upix_kernels.gibbs import Gibbs
from upix_kernels.hmc import HMC, diagnose_gradient, fit_preconditioner
from upix_kernels.metropolis import metropolis
from upix_kernels.mh import MH
from upix_kernels.pcn import PCN
from upix_kernels.rw import RW
from upix_kernels.tempering import Tempering
from upix_kernels.tuning import PreconditionedKernel, Tuning

__all__ = [
    "AGESS",
    "DHMC",
    "HMC",
    "MH",
    "PCN",
    "RW",
    "AutoKernel",
    "ChainState",
    "Chains",
    "Gibbs",
    "PreconditionedKernel",
    "Run",
    "Tempering",
    "Tuning",
    "advance_chains",
    "diagnose_gradient",
    "fit_preconditioner",
    "get_compile_cost",
    "is_smooth",
    "metropolis",
]
