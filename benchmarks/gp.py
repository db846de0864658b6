"""Gaussian-process structure discovery on the airline series, by SMC or by variational inference.

The target is a log Z or ELBO of one SLP. Two steps are not timed: the joint log density of the
held-out months, and an independent, larger estimate of the best SLP, which must meet the target.
"""

import pkgutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import upix
from upix.api import Request, Task
from upix_proposers import Distinct

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gp_structure import (
    LEAVES,
    POSITIVE,
    PROBABILITIES,
    generate_forecasts,
    load_passengers,
    periodic,
    series,
)


def rational_quadratic(t, length, alpha):
    return (1 + (t[:, None] - t) ** 2 / (2 * alpha * length**2)) ** -alpha


VI_LEAVES = {
    "RQ": (rational_quadratic, [POSITIVE] * 2),
    "Poly": (lambda t, offset: offset + np.outer(t, t), [POSITIVE]),
    "SE": (lambda t, length: jnp.exp(-((t[:, None] - t) ** 2) / (2 * length**2)), [POSITIVE]),
    "Per": (lambda t, length, period: periodic(t, 1.0, length, period), [POSITIVE] * 2),
}
VI_PROBABILITIES = np.array([2, 2, 2, 2, 1, 1]) / 10
MAX_SLP_COUNT = 120


def load_smc_data():
    counts = load_passengers()
    return np.arange(144) / 125, (counts - counts[:126].mean()) / np.ptp(counts[:126]), 126


def load_vi_data():
    counts = load_passengers()
    return np.arange(144) / 143, 4 * (counts - counts.mean()) / np.ptp(counts), 130


@dataclass(frozen=True)
class Workload:
    load_data: Callable
    grammar: tuple
    #: The name of the class, which is imported on use, and its keywords.
    subclass: str
    keywords: dict
    kernel: str | None
    estimator: str | None
    target: float

    def create_run(self, max_seconds):
        target = self.target

        class Config(pkgutil.resolve_name(self.subclass)):
            def update_active_slps(self, active_slps, inactive_slps, rng_key):
                if find_best_slp(self.standings()).log_evidence >= target:
                    active_slps.clear()
                else:
                    super().update_active_slps(active_slps, inactive_slps, rng_key)

        t, y, n = self.load_data()
        return Config(
            series(t[:n], y[:n], *self.grammar),
            proposer=Distinct("kernel", "edit"),
            scheduler=upix.Halving(survivors=3),
            max_slps=MAX_SLP_COUNT,
            max_seconds=max_seconds,
            kernel=self.kernel,
            estimator=self.estimator,
            **self.keywords,
        )

    def compute_held_out_density(self, result):
        t, y, n = self.load_data()
        moments = generate_forecasts(result, t, y[:n], *self.grammar, count=400)
        densities = [stats.multivariate_normal.logpdf(y[n:], *pair) for pair in moments]
        return special.logsumexp(densities) - np.log(len(densities))


WORKLOADS = {
    "smc": Workload(
        load_smc_data,
        (LEAVES, PROBABILITIES),
        "upix_smc:SMCDCC",
        {"particles": 32, "islands": 4, "data_stages": 4, "max_steps": 4, "reference": "laplace"},
        kernel="rw",
        estimator=None,
        target=215.0,
    ),
    "vi": Workload(
        load_vi_data,
        (VI_LEAVES, VI_PROBABILITIES),
        "upix_vi:VIDCC",
        {"guide": "meanfield", "steps": 50, "draws_per_step": 2, "restarts": 4},
        kernel=None,
        estimator="elbo",
        target=90.0,
    ),
}


def run_to_target(name, seed, max_seconds):
    """Stop after the first round in which an SLP reaches the target."""
    workload = WORKLOADS[name]
    run = workload.create_run(max_seconds)
    result = run.run(seed)
    end_time, best = time.time(), find_best_slp(result.slps)
    yield {
        "end_time": end_time,
        "phase_seconds": dict(result.seconds),
        "slp_count": len(result.slps),
        "best_kernel": str(best.draws("kernel")[0][0]),
    }
    log_evidence = reestimate(find_best_slp(run.standings()), run.strategies, seed).log_evidence
    score = f"{'ELBO' if workload.estimator else 'log Z'} {log_evidence:.1f}"
    yield {
        "is_converged": bool(log_evidence >= workload.target),
        "score": f"{score}; held-out {workload.compute_held_out_density(result):.1f}",
    }


def find_best_slp(slps):
    return max(slps, key=lambda slp: slp.log_evidence)


def reestimate(entry, strategies, seed):
    """Return an SLP's log Z from eight times the particles, or its ELBO from new draws."""
    estimator = strategies.get("estimator")
    request = Request((seed, 1), 0.01, kernel=strategies.get("kernel"), estimator=estimator)
    if estimator:
        state = type(entry.state)(entry.state.guide_state, entry.state.multistart, is_trained=True)
        task = Task(entry.method, entry.slp, state, replace(request, effort=5e8))
    else:
        task = Task(replace(entry.method, particles=256, islands=16), entry.slp, None, request)
    return task().estimate
