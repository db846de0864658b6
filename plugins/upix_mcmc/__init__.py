"""Programmable MCMC: the method "mcmc", regimes of kernels, and the subclass style."""

from upix_kernels import Chains
from upix_mcmc.dcc import MCMCDCC
from upix_mcmc.defaults import complete_kernel
from upix_mcmc.diagnostics import Diagnostics, compute_r_hat_and_ess, diagnose_draws
from upix_mcmc.initialization import draw_candidates, initialize_chains
from upix_mcmc.method import MCMC, MCMCState
from upix_mcmc.regime import MCMCStep, MCMCSteps
from upix_mcmc.selectors import Complement, Selector, Variables, VariableSet, Where

__all__ = [
    "MCMC",
    "MCMCDCC",
    "Chains",
    "Complement",
    "Diagnostics",
    "MCMCState",
    "MCMCStep",
    "MCMCSteps",
    "Selector",
    "VariableSet",
    "Variables",
    "Where",
    "complete_kernel",
    "compute_r_hat_and_ess",
    "diagnose_draws",
    "draw_candidates",
    "initialize_chains",
]
