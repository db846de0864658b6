"""Parallel tempering on a bimodal target."""

import numpy as np

import upix
from closed_forms import bimodal, compute_bimodal_log_density
from upix import dist
from upix_kernels import RW, Tempering
from upix_mcmc import MCMC

SMALL_STEPS = RW(lambda x: dist.Normal(x, 0.06))


def compute_total_variation(result):
    grid = np.linspace(-1, 1, 20_001)
    expected = np.histogram(
        grid, 20, (-1, 1), weights=np.exp(np.asarray(compute_bimodal_log_density(grid)))
    )[0]
    actual = np.histogram(result.draws("x")[0], 20, (-1, 1), weights=result.draws("x")[1])[0]
    return np.abs(actual - expected / expected.sum()).sum() / 2


def test_tempering_leaves_the_minor_mode():
    method = MCMC(Tempering("rw", levels=4), start={"x": 0.5})
    result = upix.infer(bimodal(), method=method, tolerance=0.004)
    assert compute_total_variation(result) < 0.02
    rates = result.slps[0].diagnostics["swap_rates"]
    assert len(rates) == 3
    assert np.ptp(rates) < 0.15


def test_small_steps_alone_stay_in_the_minor_mode():
    method = MCMC(SMALL_STEPS, start={"x": 0.5})
    assert compute_total_variation(upix.infer(bimodal(), method=method, tolerance=0.05)) > 0.9


def test_smc_rejuvenates_with_the_inner_kernel_of_tempering():
    runs = [
        upix.infer(bimodal(), method="anneal", kernel=kernel, tolerance=0.05)
        for kernel in (Tempering("rw"), "rw")
    ]
    assert runs[0].log_evidence == runs[1].log_evidence
