"""nautilus, to the effective sample size that the tolerance needs.

It has a quarter of the default live points and keeps its exploration points, which both save time.
"""

import numpy as np
from nautilus import Sampler
from scipy import special

from peers import regressions

LIVE_POINT_COUNT = 500


def run_sampler(transform_prior, log_likelihood, dimension, effective_size, seed):
    sampler = Sampler(
        transform_prior, log_likelihood, dimension, LIVE_POINT_COUNT, vectorized=True, seed=seed
    )
    sampler.run(n_eff=effective_size)
    return sampler


def sample_simulator(simulator, query, tolerance, seed):
    functions = simulator.transform_prior, simulator.create_log_likelihood()
    sampler = run_sampler(*functions, len(simulator.lower), 0.25 / tolerance**2, seed)
    points, log_weights, _ = sampler.posterior()
    return {
        "estimate": query.compute_cdf(points[:, 0], np.exp(log_weights)),
        "is_converged": True,
        "call_count": int(sampler.n_like),
        "log_evidence": float(sampler.log_z),
    }


def sample_two_regressions(columns, y, tolerance, seed):
    """One run for each model. The variance of log Z is 1 / ESS."""
    log_evidences = []
    for x in columns:
        functions = regressions.transform_prior, regressions.create_log_likelihood(x, y)
        log_evidences.append(run_sampler(*functions, 3, 0.125 / tolerance**2, seed).log_z)
    return {"estimate": dict(enumerate(special.softmax(log_evidences))), "is_converged": True}
