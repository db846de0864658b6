"""Two separated modes: chains that start in the minor one leave it only by tempering."""

import jax.numpy as jnp
import numpy as np

import upix
from upix import dist, factor, model, sample
from upix_kernels import Tempering
from upix_mcmc import MCMC


def compute_log_weight(x):
    return 12 * jnp.log(jnp.exp(-((x - 0.5) ** 2) / 0.08) + 1.3 * jnp.exp(-((x + 0.5) ** 2) / 0.18))


@model
def wells():
    factor("wells", compute_log_weight(sample("x", dist.Uniform(-1.0, 1.0))))


def compute_total_variation(result, bins: int = 40) -> float:
    """Return the distance between the histogram of the draws and that from quadrature."""
    grid = np.linspace(-1, 1, 20_001)
    exact = np.histogram(grid, bins, (-1, 1), weights=np.exp(np.asarray(compute_log_weight(grid))))[
        0
    ]
    values, weights = result.draws("x")
    sampled = np.histogram(values, bins, (-1, 1), weights=weights)[0]
    return np.abs(sampled - exact / exact.sum()).sum() / 2


def main(quick: bool = False):
    method = MCMC(Tempering("rw", levels=5), start={"x": 0.5})
    result = upix.infer(wells(), method=method, tolerance=0.02 if quick else 0.003)
    diagnostics = result.slps[0].diagnostics
    print(
        "temperatures",
        np.round(diagnostics["betas"], 3),
        "swap rates",
        np.round(diagnostics["swap_rates"], 2),
    )
    print(f"total variation {compute_total_variation(result):.4f}")
    return result


if __name__ == "__main__":
    main()
