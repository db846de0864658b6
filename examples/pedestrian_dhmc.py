"""The pedestrian of Mak et al. (2021), inferred in the subclass style with discontinuous HMC."""

import warnings

import jax
import jax.numpy as jnp

from upix import ConvergenceWarning, plot_histogram_by_slp
from upix.core import T, dist, model, sample, sample_from_prior, slp_from_decision_representative
from upix_kernels import DHMC, RW
from upix_mcmc import MCMCDCC, MCMCStep, MCMCSteps, Variables


@model
def walk():
    """She starts within 3 km of home, and wanders until she is there. We know how far she went."""
    start = sample("start", dist.Uniform(0.0, 3.0))
    position, distance, step_count = start, 0.0, 0
    while (position > 0) & (distance < 10):
        step_count += 1
        step = sample(f"step_{step_count}", dist.Uniform(-1.0, 1.0))
        position, distance = position + step, distance + jnp.abs(step)
    sample("obs", dist.Normal(distance, 0.1), observed=1.1)
    return start


class Config(MCMCDCC[T]):
    max_step_count = 6

    def get_MCMC_inference_regime(self, slp):
        return MCMCSteps(
            MCMCStep(Variables("start"), RW(lambda x: dist.Uniform(jnp.zeros_like(x), 3))),
            MCMCStep(Variables(r"step_\d+"), DHMC(50, 0.05, 0.15)),
        )

    def initialise_active_slps(self, active_slps, inactive_slps, rng_key):
        for key in jax.random.split(rng_key, self.init_n_samples):
            trace = sample_from_prior(self.model, key)
            is_new = not any(slp.path_indicator(trace) for slp in active_slps)
            if is_new and len(trace) <= 1 + self.max_step_count:
                active_slps.append(slp_from_decision_representative(self.model, trace))

    def update_active_slps(self, active_slps, inactive_slps, rng_key):
        inactive_slps.extend(active_slps)
        active_slps.clear()


def main(quick: bool = False):
    config = Config(
        walk(),
        verbose=2,
        init_n_samples=250,
        init_estimate_weight_n_samples=2**20,
        mcmc_n_chains=8,
        mcmc_n_samples_per_chain=2_000 if quick else 25_000,
        estimate_weight_n_samples=2**17 if quick else 2**23,
        max_iterations=1,
    )
    config.max_step_count = 2 if quick else 6
    # The quick run leaves SLPs of material weight unopened, and its summary reports that.
    with warnings.catch_warnings(
        action="ignore" if quick else "default", category=ConvergenceWarning
    ):
        result = config.run(jax.random.key(0))
    print(result)
    return result, plot_histogram_by_slp(result, "start")


if __name__ == "__main__":
    main()[1].savefig("pedestrian.png")
