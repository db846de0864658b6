"""Survival and reliability."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import problem
from problems.quadrature import integrate_box
from upix import deterministic, dist, factor, model, plate, sample


def create_hazard_family():
    """Exponential, Weibull or log-logistic survival in a two-arm trial with right censoring."""
    rng, treated = np.random.default_rng(101), np.arange(70) % 2
    event_time = 12 * np.exp(0.4 * treated) * rng.weibull(1.3, len(treated))
    follow_up = rng.uniform(10, 30, len(treated))
    time, died = np.minimum(event_time, follow_up), event_time < follow_up

    def compute_log_likelihood(family, log_scale, shape, xp):
        z = shape * (np.log(time) - log_scale)
        cumulative_hazard = xp.logaddexp(0, z) if family == 2 else xp.exp(z)
        log_hazard = xp.log(shape / time) + z - (cumulative_hazard if family == 2 else 0)
        return died * log_hazard - cumulative_hazard

    @model
    def trial():
        family = int(sample("family", dist.DiscreteUniform(0, 2)))
        log_scale = sample("baseline", dist.Normal(2, 2))
        log_scale += sample("effect", dist.Normal(0, 1)) * treated
        shape = sample("shape", dist.LogNormal(0, 0.5)) if family else 1.0
        factor("survival", compute_log_likelihood(family, log_scale, shape, jnp).sum())

    def compute_evidence(family):
        def log_density(baseline, effect, *log_shape):
            shape = np.exp(log_shape[0]) if family else 1.0
            return (
                compute_log_likelihood(family, baseline + effect * treated, shape, np),
                stats.norm.logpdf(baseline, 2, 2) + stats.norm.logpdf(effect),
                *(stats.norm.logpdf(value, 0, 0.5) for value in log_shape),
            )

        return integrate_box(
            log_density, [(1, 3.8), (-1.5, 2), (-0.6, 1.3)][: 2 + bool(family)], 40
        )

    return problem(trial(), "family", [compute_evidence(k) - np.log(3) for k in range(3)])


def create_failure_free_period():
    """Fatigue lives with two or three Weibull parameters. The third bounds the data's support."""
    cycles = 15 + 60 * np.random.default_rng(102).weibull(1.8, 25)

    @model
    def fatigue():
        shape, scale = sample("shape", dist.Uniform(1, 6)), sample("scale", dist.LogNormal(4, 1))
        life = dist.Weibull(scale, shape)
        if sample("has_threshold", dist.Bernoulli(0.5)):
            shift = dist.transforms.AffineTransform(
                sample("threshold", dist.Uniform(0, 100)), 1.0, dist.constraints.positive
            )
            life = dist.TransformedDistribution(life, shift)
        with plate("specimens", len(cycles)):
            sample("cycles", life, observed=cycles)

    def log_density(shape, log_scale, threshold=0.0):
        z = shape * (np.log(cycles - threshold) - log_scale)
        log_likelihood = np.log(shape / (cycles - threshold)) + z - np.exp(z)
        return log_likelihood, stats.norm.logpdf(log_scale, 4, 1) - np.log(5)

    bounds = [(1, 6), (2.5, 5.2), (0, cycles.min())]
    joint = [integrate_box(log_density, bounds[:size], 60) for size in (2, 3)]
    return problem(fatigue(), "has_threshold", joint - np.log([2, 200]))


def create_software_faults():
    """Jelinski–Moranda: each undetected fault has a latent detection time after the test's end."""
    duration = 100.0
    times = np.sort(np.random.default_rng(103).exponential(45, 24))
    times = times[times < duration]

    @model
    def testing():
        rate = sample("rate", dist.Gamma(2.0, 100.0))
        fault_count = sample("fault_count", dist.Poisson(25.0))
        remaining = int(fault_count) - len(times)
        if remaining < 0:
            factor("too_few", -jnp.inf)
            return
        factor("labellings", special.gammaln(remaining + len(times) + 1))
        factor("unordered", -special.gammaln(remaining + 1))
        sample("times", dist.Exponential(rate), observed=times)
        with plate("undetected", remaining):
            later_times = sample("later_times", dist.Exponential(rate))
        factor("censored", jnp.where(jnp.all(later_times > duration), 0.0, -jnp.inf))
        deterministic("remaining", remaining)

    remaining, shape = np.arange(80), 2 + len(times)
    joint = stats.poisson.logpmf(remaining + len(times), 25) + 2 * np.log(100)
    joint += special.gammaln(remaining + len(times) + 1) - special.gammaln(remaining + 1)
    joint += special.gammaln(shape) - shape * np.log(100 + times.sum() + remaining * duration)
    return problem(testing(), "remaining", joint)


PROBLEMS = [create_hazard_family, create_failure_free_period, create_software_faults]
