"""BayesBay's reversible jumps on Voronoi tessellations, with given step sizes.

Births take their level from the nearest cell, and chains run in parallel processes.
Both are BayesBay's defaults.
"""

import random

import bayesbay as bb
import numpy as np
from joblib import cpu_count

from peers.stopping import summarize_counts

CHAIN_COUNT, STEPS_BETWEEN_CHECKS, THINNING = 8, 5000, 50


def sample_many_changes(y, level_sd, max_count, points, tolerance, seed):
    """A site is a change point, and has the level to its right."""
    times = np.arange(len(y))
    cells = bb.discretization.Voronoi1D(
        "cells",
        vmin=0,
        vmax=len(y) - 1,
        perturb_std=4.0,
        n_dimensions_min=1,
        n_dimensions_max=max_count,
        parameters=[create_level_prior(level_sd)],
    )
    first = bb.parameterization.ParameterSpace(
        "first", n_dimensions=1, parameters=[create_level_prior(level_sd)]
    )

    def predict(state):
        levels = np.concatenate([state["first"]["level"], state["cells"]["level"]])
        return levels[np.searchsorted(state["cells"]["discretization"], times)]

    inversion = create_inversion([cells, first], predict, y, seed)
    # By default the first level alone would get a third of the steps.
    inversion.set_perturbation_funcs(inversion.perturbation_funcs, [30, 1])
    return run_chains(inversion, max_count, points, tolerance)


def sample_voronoi_field(locations, y, level_sd, max_count, points, tolerance, seed):
    cells = bb.discretization.Voronoi2D(
        "cells",
        vmin=[0, 0],
        vmax=[1, 1],
        perturb_std=0.04,
        n_dimensions_min=1,
        n_dimensions_max=max_count,
        parameters=[create_level_prior(level_sd)],
    )

    def predict(state):
        nuclei = state["cells"]["discretization"]
        distances = (nuclei**2).sum(axis=1) - 2 * locations @ nuclei.T
        return state["cells"]["level"][distances.argmin(axis=1)]

    return run_chains(create_inversion([cells], predict, y, seed), max_count, points, tolerance)


def create_level_prior(sd):
    return bb.prior.GaussianPrior("level", mean=0.0, std=sd, perturb_std=0.4, perturb_std_birth=1.2)


def create_inversion(spaces, predict, y, seed):
    """The noise has unit variance."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    target = bb.likelihood.Target("y", y, covariance_mat_inv=1.0)
    return bb.BayesianInversion(
        bb.parameterization.Parameterization(spaces),
        bb.likelihood.LogLikelihood(targets=target, fwd_functions=predict),
        n_chains=CHAIN_COUNT,
        save_dpred=False,
    )


def run_chains(inversion, max_count, points, tolerance):
    while True:
        inversion.run(
            n_iterations=STEPS_BETWEEN_CHECKS,
            save_every=THINNING,
            verbose=False,
            parallel_config={"n_jobs": min(CHAIN_COUNT, cpu_count())},
        )
        key = "cells.n_dimensions"
        counts = np.array(inversion.get_results(key, concatenate_chains=False)[key])
        update = summarize_counts(counts, max_count, tolerance, points)
        yield update | {"step_count": counts.shape[1] * THINNING}
        if update["is_converged"]:
            return
