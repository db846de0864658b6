"""Curves with nonlinear parameters, whose linear ones can be integrated out."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import gram_evidence, linear_evidence, log_integral, nodes, problem
from upix import dist, model, sample


def _evidence_of_pairs(bases, y, prior_sd, noise_sd):
    """For each two of `bases`, which are (grid, columns, data), with the columns of both."""
    count, columns, _ = bases.shape
    flat = bases.reshape(-1, len(y))
    gram, projection = flat @ flat.T, flat @ y
    column_indexes = np.arange(len(flat)).reshape(count, columns)
    pair_indexes = np.concatenate(
        np.broadcast_arrays(column_indexes[:, None], column_indexes[None]), axis=-1
    )
    grams = gram[pair_indexes[..., None], pair_indexes[..., None, :]]
    return gram_evidence(grams, projection[pair_indexes], y, prior_sd, noise_sd)


def _up_to_two_terms(bases, log_weights, y, prior_sd, noise_sd):
    """The evidence of no, one and two terms, each drawn from `bases` with `log_weights`."""
    one = linear_evidence(bases.swapaxes(1, 2), y, prior_sd, noise_sd) + log_weights
    two = _evidence_of_pairs(bases, y, prior_sd, noise_sd) + np.add.outer(log_weights, log_weights)
    none = stats.norm.logpdf(y, 0, noise_sd).sum()
    return np.array([none, special.logsumexp(one), special.logsumexp(two)])


def sinusoids(scale=1):
    """A strong line and a doubtful one, in unevenly spaced data."""
    rng = np.random.default_rng(7)
    t, noise = np.sort(rng.uniform(0, 50, 100 * scale)), scale**0.5
    y = np.sin(0.9 * t + 1) + 0.55 * np.cos(1.6 * t) + noise * rng.normal(size=len(t))

    @model
    def spectrum():
        signal = jnp.zeros(len(t))
        for i in range(sample("lines", dist.DiscreteUniform(0, 2))):
            rate = sample(f"rate_{i}", dist.Uniform(0.2, 2.2))
            a, b = sample(f"amplitudes_{i}", dist.Normal(0, 1).expand([2]))
            signal += a * jnp.sin(rate * t) + b * jnp.cos(rate * t)
        sample("y", dist.Normal(signal, noise), observed=y)

    rates, log_weights = nodes(0.2, 2.2, 400)
    bases = np.stack([np.sin(np.outer(rates, t)), np.cos(np.outer(rates, t))], axis=1)
    joint = _up_to_two_terms(bases, log_weights - np.log(2), y, 1, noise)
    return problem(spectrum(), "lines", joint - np.log(3))


def light_curve(scale=1):
    """An unknown period and number of harmonics. Half the true frequency fits too."""
    rng = np.random.default_rng(8)
    t, noise = np.sort(rng.uniform(0, 30, 60 * scale)), 0.5 * scale**0.5
    y = np.sin(2 * t) + 0.3 * np.cos(4 * t) + noise * rng.normal(size=len(t))

    def build_basis(rate, count, xp):
        phases = rate * t[:, None] * np.arange(1, count + 1)
        return xp.concatenate([xp.sin(phases), xp.cos(phases)], axis=-1)

    @model
    def star():
        count = int(sample("harmonics", dist.DiscreteUniform(1, 4)))
        rate = sample("rate", dist.Uniform(0.5, 3.5))
        weights = sample("weights", dist.Normal(0, 0.5).expand([2 * count]))
        sample("y", dist.Normal(build_basis(rate, count, jnp) @ weights, noise), observed=y)

    def evidence(count):
        def log_density(rates):
            return linear_evidence(build_basis(rates[:, None, None], count, np), y, 0.5, noise)

        return log_integral(log_density, 0.5, 3.5, 2500) - np.log(3 * 4)

    return problem(star(), "harmonics", [evidence(count) for count in range(1, 5)], 1)


def decay_rates(scale=1):
    """One exponential or two: a thin, curved ridge."""
    t, noise = np.linspace(0, 8, 60 * scale), 0.07 * scale**0.5
    y = np.exp(-1.5 * t) + 0.8 * np.exp(-0.5 * t)
    y += noise * np.random.default_rng(9).normal(size=len(t))

    @model
    def decay():
        pools = sample("pools", dist.DiscreteUniform(1, 2))
        rates = sample("rates", dist.LogNormal(0, 1).expand([pools]))
        sizes = sample("sizes", dist.Normal(0, 2).expand([pools]))
        sample("y", dist.Normal(jnp.exp(-t[:, None] * rates) @ sizes, noise), observed=y)

    logs, log_weights = nodes(-4.5, 5.5, 900)
    bases = np.exp(-np.outer(np.exp(logs), t))[:, None]
    joint = _up_to_two_terms(bases, log_weights + stats.norm.logpdf(logs), y, 2, noise)
    return problem(decay(), "pools", joint[1:] - np.log(2), 1)


def dose_response(scale=1):
    """No effect, a line, or a saturating curve."""
    dose, noise = np.repeat([0, 5, 25, 50, 100.0], 12 * scale), scale**0.5
    y = 1 + 1.5 * dose / (dose + 30) + noise * np.random.default_rng(10).normal(size=len(dose))

    @model
    def trial():
        shape = sample("shape", dist.Categorical(jnp.ones(3) / 3))
        mean = sample("placebo", dist.Normal(0, 3))
        if shape == 1:
            mean += sample("slope", dist.Normal(0, 3)) * dose / 100
        elif shape == 2:
            half = sample("half", dist.LogNormal(3, 1.5))
            mean += sample("most", dist.Normal(0, 3)) * dose / (dose + half)
        sample("y", dist.Normal(mean, noise), observed=y)

    def evidence(effect):
        return linear_evidence(np.stack(np.broadcast_arrays(1.0, effect), -1), y, 3, noise)

    def saturating(logs):
        return evidence(dose / (dose + np.exp(logs)[:, None])) + stats.norm.logpdf(logs, 3, 1.5)

    joint = [evidence(0 * dose), evidence(dose / 100), log_integral(saturating, -8, 14)]
    return problem(trial(), "shape", joint - np.log(3))


def broken_stick(scale=1):
    """A trend that may bend once or twice."""
    t, noise = np.linspace(0, 1, 70 * scale), 0.15 * scale**0.5
    y = 2 * np.maximum(t - 0.6, 0) + noise * np.random.default_rng(11).normal(size=len(t))

    @model
    def trend():
        bends = sample("bends", dist.DiscreteUniform(1, 2))
        knots = sample("places", dist.Uniform(0, 1).expand([bends]))
        slope_changes = sample("turns", dist.Normal(0, 3).expand([bends]))
        sample(
            "y", dist.Normal(jnp.maximum(t[:, None] - knots, 0) @ slope_changes, noise), observed=y
        )

    knots, log_weights = nodes(0, 1, 700)
    bases = np.maximum(t - knots[:, None], 0)[:, None]
    joint = _up_to_two_terms(bases, log_weights, y, 3, noise)
    return problem(trend(), "bends", joint[1:] - np.log(2), 1)


PROBLEMS = [sinusoids, light_curve, decay_rates, dose_response, broken_stick]
