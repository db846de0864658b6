"""Simulation-based calibration across dimensions (Talts et al. 2018; Modrák et al. 2023).

python benchmarks/ranks.py [--replications 100] [model ...]

Where the truth is drawn from the prior and the data from the truth, the truth's rank in an exact
posterior is uniform. That needs no exact answer, and holds for a variable that only some SLPs have.
"""

import argparse
from collections import defaultdict
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

import upix
from upix import deterministic, dist, model, sample

X = np.linspace(-1, 1, 20)


@model
def polynomial(y):
    terms = int(sample("terms", dist.DiscreteUniform(1, 4)))
    weights = sample("weights", dist.Normal(0, 1).expand([terms]))
    curve = dist.Normal(np.vander(X, terms) @ weights, sample("noise", dist.LogNormal(-1, 0.5)))
    y = sample("y", curve, observed=y)
    deterministic("leading", weights[0])
    # The prior would pass for the other variables, but not for one that depends on the data.
    deterministic("log_likelihood", curve.log_prob(y).sum())


@model
def steps(y):
    """A loop on continuous values, each iteration of which adds a step to a level."""
    level, position, count = jnp.zeros(len(X)), -1.0, 0
    while (position := position + sample(f"gap_{count}", dist.Gamma(4.0, 4.0))) < 1:
        level += sample(f"rise_{count}", dist.Normal(0, 1)) * (position < X)
        count += 1
    y = sample("y", dist.Normal(level, 0.8), observed=y)
    deterministic("count", count)
    deterministic("log_likelihood", dist.Normal(level, 0.8).log_prob(y).sum())


def observe(distribution, y):
    y = sample("y", distribution, observed=y)
    deterministic("log_likelihood", distribution.log_prob(y).sum())


@model
def change_points(y):
    """The chains evaluate this by padded SLPs, with the rates integrated out."""
    count = sample("count", dist.DiscreteUniform(0, 5))
    times = jnp.sort(sample("times", dist.Uniform(-1, 1).expand([count])))
    rates = sample("rates", dist.Gamma(2.0, 0.5).expand([count + 1]))[jnp.searchsorted(times, X)]
    deterministic("first_time", jnp.min(times, initial=1.0))
    deterministic("central_rate", rates[len(X) // 2])
    observe(dist.Poisson(rates), y)


@model
def indicators(y):
    """The chains evaluate this by one merged program. Adjacent predictors are correlated."""
    logits, count = jnp.zeros(len(X)), 0
    for i, center in enumerate(np.linspace(-1, 1, 8)):
        if sample(f"use_{i}", dist.Bernoulli(0.4)):
            logits += sample(f"slope_{i}", dist.Normal(0, 2)) * np.exp(-4 * (X - center) ** 2)
            count += 1
    deterministic("count", count)
    observe(dist.Bernoulli(logits=logits), y)


@model
def tree(y):
    """The chains evaluate this by one merged program. It has up to eight leaves."""

    def grow(node, low, high):
        """Return the level at each point of `X` in [low, high), and the number of leaves."""
        if len(node) < 4 and sample(f"split_{node}", dist.Bernoulli(0.7)):
            middle = low + (high - low) * sample(f"cut_{node}", dist.Beta(2.0, 2.0))
            left, left_count = grow(f"{node}l", low, middle)
            right, right_count = grow(f"{node}r", middle, high)
            return jnp.where(middle > X, left, right), left_count + right_count
        return sample(f"level_{node}", dist.Normal(0, 1)), 1

    levels, count = grow("t", -1.0, 1.0)
    deterministic("count", count)
    observe(dist.Normal(levels + np.zeros(len(X)), 1.0), y)


class Study(NamedTuple):
    model: object
    names: list[str]
    method: str = "rjmcmc"
    tolerance: float = 0.1


STUDIES = {
    "polynomial": Study(polynomial, ["terms", "noise", "leading"], "auto", 0.03),
    "steps": Study(steps, ["count", "gap_0", "rise_1"], "auto", 0.03),
    "change_points": Study(change_points, ["count", "first_time", "central_rate"]),
    "indicators": Study(indicators, ["count", "use_0", "slope_3"]),
    "tree": Study(tree, ["count", "cut_t", "level_tl"]),
}


def compute_rank(result, name, truth, rng):
    """Ties are broken at random. A run without the variable counts as below all its values."""
    values, weights = result.draws(name) if name in result.names else (np.zeros(1), np.zeros(1))
    exists = result.exists(name) if weights.any() else 0.0
    if truth is None:
        return rng.random() * (1 - exists)
    is_tied = np.isclose(values, truth, rtol=1e-9)
    rank = weights @ (~is_tied & (values < truth)) + rng.random() * (weights @ is_tied)
    return 1 - exists + exists * rank


def compute_p_values(study, replication_count):
    """Return the Kolmogorov-Smirnov p-value for the uniformity of each variable's ranks."""
    rng, ranks = np.random.default_rng(0), defaultdict(list)
    options = {"method": study.method, "tolerance": study.tolerance, "progress": False}
    truths = upix.simulate(study.model(np.zeros(len(X))), draws=replication_count)
    for seed, truth in enumerate(truths):
        result = upix.infer(study.model(truth["y"]), seed=seed, **options)
        for name in [*study.names, "log_likelihood"]:
            ranks[name].append(compute_rank(result, name, truth.get(name), rng))
    return {name: stats.kstest(values, "uniform").pvalue for name, values in ranks.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=STUDIES)
    parser.add_argument("--replications", type=int, default=100)
    arguments = parser.parse_args()
    print("| Model | Method | Tolerance | p-values |\n|---|---|---|---|")
    for name in arguments.models or STUDIES:
        study = STUDIES[name]
        p_values = compute_p_values(study, arguments.replications)
        cell = ", ".join(f"`{key}` {value:.2g}" for key, value in p_values.items())
        print(f'| `{name}` | `"{study.method}"` | {study.tolerance} | {cell} |', flush=True)


if __name__ == "__main__":
    main()
