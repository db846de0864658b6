"""The default kernel and the default number of chains."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from upix.api import SLP, Capabilities, Kernel, Meter, Target, on_accelerator
from upix_blocks import structured
from upix_importance import is_laplace_applicable
from upix_kernels import HMC, AutoKernel, diagnose_gradient, is_smooth
from upix_mcmc.initialization import MAX_GRADIENT_FREE_DIMENSION, Initialization
from upix_mcmc.regime import MCMCSteps

# Above this relative ESS of the Laplace fit, pCN steps are more efficient than HMC.
_MIN_LAPLACE_ESS_FRACTION = 0.3
# The fixed overhead of a step in `Meter` units. Chains are added until they cost as much.
_STEP_OVERHEAD = 4e5
# On an accelerator, the time of a step is about constant up to this many bytes.
_ACCELERATOR_BYTES = 2**25


def choose_chain_count(slp: SLP) -> int:
    """Return many chains if the density is cheap, and few if each one's warm-up is expensive."""
    joint = slp.densities.joint
    if on_accelerator():
        return 2 ** int(np.clip(math.log2(_ACCELERATOR_BYTES / joint.row_bytes), 2, 12))
    chain_cost = (joint.cost(1024, False) - joint.cost(0, False)) / 1024 + 15 * slp.space.dimension
    return 2 ** int(
        np.clip(math.log2(_STEP_OVERHEAD / chain_cost), 6 if is_laplace_applicable(slp) else 2, 7)
    )


def should_use_hmc(target: Target, start: Initialization) -> bool:
    if start.laplace_ess_fraction is not None:
        return start.laplace_ess_fraction < _MIN_LAPLACE_ESS_FRACTION
    continuous = target.block[~target.slp.space.is_discrete[target.block]]
    return (
        len(continuous) >= MAX_GRADIENT_FREE_DIMENSION
        and not structured(None, target.slp)
        and is_smooth(target.slp)
        and not diagnose_gradient(target.on(continuous), start.particles.position)
    )


def complete_kernel(kernel: Kernel | None, slp: SLP, with_gradients: bool) -> Kernel:
    """Return a kernel for all of `slp`, adding Gibbs steps to a continuous-only `kernel`."""
    kernel = kernel or (HMC() if with_gradients else AutoKernel())
    if Capabilities.of(kernel).continuous_only and slp.space.is_discrete.any():
        kernel = AutoKernel(kernel)
    return _add_block_updates(kernel, Target.of(slp, Meter()))


def _add_block_updates(kernel: Any, target: Target) -> Kernel:
    """Return `kernel` with block and group updates where the factor graph allows them."""
    if Capabilities.of(kernel).wraps_kernel:
        return replace(kernel, kernel=_add_block_updates(kernel.kernel, target))
    if not isinstance(kernel, MCMCSteps):
        return structured(kernel, target.slp, target.block)
    steps = [
        replace(step, kernel=_add_block_updates(step.kernel, target.on(block)))
        if (block := step.select_block(target)).size
        else step
        for step in kernel.steps
    ]
    return MCMCSteps(*steps)
