"""dynesty: dynamic sampling for one posterior, and merged static runs to compare evidences."""

import numpy as np
from dynesty import DynamicNestedSampler, NestedSampler
from dynesty.utils import merge_runs
from scipy import special

from peers import regressions


def sample_simulator(simulator, query, tolerance, seed):
    compute_log_likelihood = simulator.create_log_likelihood()
    sampler = DynamicNestedSampler(
        lambda x: compute_log_likelihood(x[None])[0],
        simulator.transform_prior,
        len(simulator.lower),
        rstate=np.random.default_rng(seed),
    )
    sampler.run_nested(n_effective=0.25 / tolerance**2, print_progress=False)
    results = sampler.results
    return {
        "estimate": query.compute_cdf(results.samples[:, 0], results.importance_weights()),
        "is_converged": True,
        "call_count": int(sampler.ncall),
        "log_evidence": float(results.logz[-1]),
    }


def sample_two_regressions(columns, y, tolerance, seed):
    """Yield the models' probabilities, and add a run to the model whose log Z is less certain."""
    rng = np.random.default_rng(seed)

    def run_sampler(x):
        functions = regressions.create_log_likelihood(x, y), regressions.transform_prior
        sampler = NestedSampler(*functions, 3, rstate=rng)
        sampler.run_nested(print_progress=False)
        return sampler.results

    runs = list(map(run_sampler, columns))
    while True:
        weights = special.softmax([run.logz[-1] for run in runs])
        errors = [run.logzerr[-1] for run in runs]
        # The delta method.
        error = float(weights.prod() * np.hypot(*errors))
        yield {
            "estimate": dict(enumerate(weights.tolist())),
            "is_converged": error <= tolerance,
            "standard_error": error,
        }
        if error <= tolerance:
            return
        index = np.argmax(errors)
        runs[index] = merge_runs([runs[index], run_sampler(columns[index])], print_progress=False)
