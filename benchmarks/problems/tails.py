"""Heavy tails, and modes of unequal width."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import integrate_around_mode, log_integral, nodes, problem
from upix import deterministic, dist, factor, model, sample


def tail_weight(scale=1):
    """Are the returns normal, or Student's t with unknown degrees of freedom?"""
    y = 0.05 + 1.2 * np.random.default_rng(27).standard_t(7 * scale**0.5, 200 * scale)

    @model
    def returns():
        mean, scale_parameter = (
            sample("mean", dist.Normal(0, 1)),
            sample("spread", dist.LogNormal(0, 1)),
        )
        if sample("is_heavy", dist.Bernoulli(0.5)):
            degrees_of_freedom = sample("freedom", dist.LogNormal(2, 1))
            sample("y", dist.StudentT(degrees_of_freedom, mean, scale_parameter), observed=y)
        else:
            sample("y", dist.Normal(mean, scale_parameter), observed=y)

    def log_density(rows):
        size, mean, scale_parameter = rows.shape[1], rows[:, :1], np.exp(rows[:, 1:2])
        noise = (
            stats.t(np.exp(rows[:, 2:]), mean, scale_parameter)
            if size == 3
            else stats.norm(mean, scale_parameter)
        )
        return noise.logpdf(y).sum(1) + stats.norm.logpdf(rows, [0, 0, 2][:size]).sum(1)

    joint = [integrate_around_mode(log_density, start, 20) for start in ([0, 0.2], [0, 0.2, 2])]
    return problem(returns(), "is_heavy", joint - np.log(2))


def lighthouse(scale=1):
    """Cauchy flashes along a shore, with Cauchy priors far wider than the posterior."""
    y = 8 + 2 * np.random.default_rng(28).standard_cauchy(40 * scale)

    @model
    def coast():
        along, out = sample("along", dist.Cauchy(0, 100)), sample("out", dist.HalfCauchy(100))
        sample("y", dist.Cauchy(along, out), observed=y)
        deterministic("is_far", out > 2)

    locations, log_weights = nodes(8 - 6 / scale**0.5, 8 + 6 / scale**0.5, 150)

    def log_density(outs):
        fit = stats.cauchy.logpdf(y, locations[:, None], outs[:, None, None]).sum(-1)
        fit = special.logsumexp(fit + stats.cauchy.logpdf(locations, 0, 100) + log_weights, axis=1)
        return fit + stats.halfcauchy.logpdf(outs, 0, 100)

    joint = [log_integral(log_density, 0, 2, 100), log_integral(log_density, 2, 12, 100)]
    return problem(coast(), "is_far", joint)


def narrow_well(scale=1):
    """Half of the mass is in a well 160,000 times smaller than the other, in four dimensions."""
    width = 0.05 / scale**0.25

    @model
    def wells():
        x = sample("x", dist.Normal(0, 3).expand([4]))
        broad, narrow = (
            dist.Normal(-2, 1).log_prob(x).sum(),
            dist.Normal(2, width).log_prob(x).sum(),
        )
        factor("energy", jnp.logaddexp(broad, narrow))
        deterministic("is_narrow", narrow > broad)

    return problem(wells(), "is_narrow", 4 * stats.norm.logpdf(2, 0, np.hypot(3, [1, width])))


PROBLEMS = [tail_weight, lighthouse, narrow_well]
