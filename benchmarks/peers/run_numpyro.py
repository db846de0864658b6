"""NumPyro. Its DCC and SDVI give no standard errors, so each has one run of a customary length."""

import jax
import numpy as np
from numpyro.contrib.stochastic_support.dcc import DCC
from numpyro.contrib.stochastic_support.sdvi import SDVI
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.optim import Adam

# A tenth of the default, which saves NumPyro time and still finds the paths that the prior shows.
PRIOR_RUN_COUNT = 100


def run_dcc(program, data, seed):
    mcmc_options = {"num_warmup": 500, "num_samples": 1000, "progress_bar": False}
    return estimate_weights(DCC(program, mcmc_options, num_slp_samples=PRIOR_RUN_COUNT), data, seed)


def run_sdvi(program, data, seed):
    method = SDVI(program, Adam(0.01), svi_num_steps=2000, num_slp_samples=PRIOR_RUN_COUNT)
    return estimate_weights(method, data, seed)


def estimate_weights(method, data, seed):
    weights = method.run(jax.random.key(seed), *data).slp_weights
    estimate = {int(path): float(weight) for path, weight in weights.items()}
    return {"estimate": estimate, "is_converged": True, "slp_count": len(estimate)}


def run_nuts(program, data, query, tolerance, seed):
    required_size = round(0.25 / tolerance**2)
    chain = MCMC(NUTS(program), num_warmup=1000, num_samples=required_size, progress_bar=False)
    key, draws, is_converged = jax.random.key(seed), np.empty(0), False
    while not is_converged:
        chain.run(key, *data)
        chain.post_warmup_state, key = chain.last_state, chain.last_state.rng_key
        draws = np.append(draws, chain.get_samples()[query.name])
        size = effective_sample_size(draws[None])
        is_converged = bool(size >= required_size)
        yield {"estimate": query.compute_cdf(draws), "is_converged": is_converged}
