"""Small models with known answers, and exact draws from their SLPs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
import numpyro.distributions as dist
from scipy import special

from upix.modelling import factor, model, sample
from upix.plugins.registry import get_plugin_registry
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP
from upix.staging.model import Model
from upix.weights import log_sum

#: A calibrated estimate is this many standard errors from the truth once in 1.7 million.
SIGMAS = 5.0
_BATCH_SIZE, _MAX_BATCH_COUNT = 2**16, 400


class ConformanceError(AssertionError):
    """A strategy violates its protocol."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ConformanceError(message)


@contextlib.contextmanager
def load_strategy(kind: str, choice: Any) -> Iterator[Any]:
    """Yield the strategy after a pickle round trip, under the numerical settings of a run."""
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield cloudpickle.loads(cloudpickle.dumps(get_plugin_registry().resolve(kind, choice)))


def draw_exact_positions(
    slp: SLP, beta: float, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return independent draws from prior × likelihood^β on the SLP, by rejection sampling."""
    bound = slp.densities.log_likelihood_bound
    if bound == math.inf:
        raise ValueError(
            f"Exact draws need a known bound on the likelihood, and {slp} gives none. Observe "
            "only discrete sites, or normal ones with a fixed scale."
        )
    batches: list[np.ndarray] = []
    while sum(map(len, batches)) < draw_count:
        if len(batches) == _MAX_BATCH_COUNT:
            raise ValueError(f"Rejection sampling of {slp} accepts too few draws. Use fewer data.")
        values = draw_prior(slp.latents, _BATCH_SIZE, rng)
        (log_likelihood,) = slp.densities.likelihood(*values.values())
        accepted = np.log(rng.random(_BATCH_SIZE)) < beta * (log_likelihood - bound)
        batches.append(slp.space.unconstrain({name: x[accepted] for name, x in values.items()}))
    return np.concatenate(batches)[:draw_count]


class Problem(NamedTuple):
    name: str
    model: Model
    #: The log Z of the model's SLPs, each at the index that `get_index` gives.
    log_evidences: np.ndarray
    get_index: Callable[[SLP], int]

    def get_log_evidence(self, slp: SLP) -> float:
        index = self.get_index(slp)
        is_known = 0 <= index < len(self.log_evidences)
        return float(self.log_evidences[index]) if is_known else -math.inf

    @property
    def total_log_evidence(self) -> float:
        return float(log_sum(self.log_evidences))


def _compute_normal_log_density(x: Any, mean: Any, variance: Any) -> Any:
    return -((x - mean) ** 2 / variance + np.log(2 * math.pi * variance)) / 2


def create_assorted_problem() -> Problem:
    """Correlated latents; a positive and a discrete one; either side of a guard; and Z = 0."""
    probabilities = np.array([0.2, 0.1, 0.6, 0.1])

    @model
    def program() -> None:
        kind = int(sample("kind", dist.Categorical(probabilities)))
        if kind == 0:
            x = sample("x", dist.Normal(0.0, 1.0).expand([3]))
            sample("y", dist.Normal(x.sum(), 0.5), observed=1.0)
        elif kind == 1:
            rate, shift = sample("rate", dist.Exponential(1.0)), sample("n", dist.Binomial(2, 0.5))
            sample("y", dist.Poisson(rate * (1 + shift)), observed=1)
        elif kind == 2:
            x = sample("x", dist.Normal(0.0, 1.0))
            sample("y", dist.Normal(x if x > 0 else -2 * x, 1.0), observed=1.0)
        else:
            factor("never", -np.inf)

    def compute_half_log_evidence(slope: float) -> float:
        variance = 1 + slope**2
        return _compute_normal_log_density(1.0, 0.0, variance) + special.log_ndtr(
            slope / math.sqrt(variance)
        )

    rates = np.array([1.0, 2.0, 3.0])
    count_log_evidence = math.log(np.array([0.25, 0.5, 0.25]) @ (rates / (1 + rates) ** 2))
    log_marginals = np.array(
        [
            _compute_normal_log_density(1.0, 0.0, 3.25),
            count_log_evidence,
            compute_half_log_evidence(2.0),
            compute_half_log_evidence(1.0),
            -math.inf,
        ]
    )
    order = {(0,): 0, (1,): 1, (2, 0): 2, (2, 1): 3}
    log_evidences = np.log(probabilities[[0, 1, 2, 2, 3]]) + log_marginals
    return Problem("a few SLPs", program(), log_evidences, lambda slp: order.get(slp.path, 4))


def create_count_problem() -> Problem:
    @model
    def program() -> None:
        count = int(sample("count", dist.Poisson(3.0)))
        sample("y", dist.Normal(sample("x", dist.Normal(count, 1.0)), 1.0), observed=7.0)

    counts = np.arange(200)
    log_priors = counts * math.log(3.0) - 3.0 - special.gammaln(counts + 1)
    log_evidences = log_priors + _compute_normal_log_density(7.0, counts, 2.0)
    return Problem("a count without bound", program(), log_evidences, lambda slp: slp.path[0])


def create_loop_problem() -> Problem:
    @model
    def program() -> None:
        iterations = 0
        while sample(f"u_{iterations}", dist.Uniform(0.0, 1.0)) < 0.4:
            iterations += 1
        sample("y", dist.Normal(sample("x", dist.Normal(iterations, 1.0)), 1.0), observed=3.0)

    iterations = np.arange(200)
    log_evidences = (
        math.log(0.6)
        + iterations * math.log(0.4)
        + _compute_normal_log_density(3.0, iterations, 2.0)
    )
    return Problem("a loop without bound", program(), log_evidences, lambda slp: sum(slp.path))


def create_means_problem() -> Problem:
    """Return three competing priors for one mean, and an impossible SLP."""
    data, centres = np.array([-1.6, -1.1, -0.7, -0.2, 0.9, 1.3, 1.8]), np.array([-1.0, 0.0, 1.5])

    @model
    def program() -> None:
        choice = int(sample("choice", dist.DiscreteUniform(0, 3)))
        if choice == 3:
            factor("never", -np.inf)
        mean = sample("mean", dist.Normal(centres[choice], 0.2))
        sample("y", dist.Normal(mean, 1.0), observed=data)

    # The likelihood is that of the data's mean, times a factor in which no latent takes part.
    log_constant = _compute_normal_log_density(
        data, data.mean(), 1.0
    ).sum() - _compute_normal_log_density(0.0, 0.0, 1 / len(data))
    log_marginals = log_constant + _compute_normal_log_density(
        data.mean(), centres, 0.04 + 1 / len(data)
    )
    return Problem(
        "competing means", program(), log_marginals - math.log(4), lambda slp: slp.path[0]
    )
