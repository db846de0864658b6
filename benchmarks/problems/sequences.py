"""Profiles and time series with change points or hidden states."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import integrate_around_mode, log_integral, problem
from upix import dist, factor, model, sample


def layered_profile(scale=1):
    """Piecewise constant, with a Poisson number of interfaces at continuous depths."""
    depth, noise = np.linspace(0, 1, 60 * scale), 0.5 * scale**0.5
    y = np.array([0.0, 1.5, 0.6])[np.searchsorted([0.3, 0.7], depth)]
    y += noise * np.random.default_rng(12).normal(size=len(depth))

    @model
    def profile():
        count = sample("interfaces", dist.Poisson(2.0))
        locations = sample("places", dist.Uniform(0, 1).expand([count]))
        values = sample("values", dist.Normal(0, 2).expand([count + 1]))
        layer = jnp.sum(depth[:, None] > locations, axis=1)
        sample("y", dist.Normal(values[layer], noise), observed=y)

    # The evidence of a layer that holds the points from i up to j.
    sums, ends = np.r_[0, np.cumsum(y)], np.arange(len(y) + 1)
    size, ridge = np.maximum(ends - ends[:, None], 0), noise**2 / 4
    layer = (sums - sums[:, None]) ** 2 / (size + ridge) / noise**2 - np.log1p(size / ridge)
    layer = np.where(size > 0, layer / 2, -np.inf)
    reached, by_gaps = layer[0] + stats.norm.logpdf(y, 0, noise).sum(), []
    counts = np.arange(18)
    for _ in counts:
        by_gaps.append(reached[-1])
        reached = special.logsumexp(reached[:, None] + layer, axis=0)
    # Several interfaces may share the gap between two points.
    surjection_counts = special.stirling2(counts[:, None], counts) * special.factorial(counts)
    joint = special.logsumexp(by_gaps, b=surjection_counts, axis=1) - counts * np.log(len(y) - 1)
    return problem(profile(), "interfaces", joint + stats.poisson.logpmf(counts, 2))


def switch_year(scale=1):
    """The data are sliced at the change, so each year is a path."""
    years = 40 * scale
    rates = np.where(np.arange(years) < 0.4 * years, 3 + 2 / scale**0.5, 3)
    y = np.random.default_rng(13).poisson(rates)

    @model
    def accidents():
        year = sample("year", dist.DiscreteUniform(1, years - 1))
        sample("before", dist.Poisson(sample("early", dist.Gamma(2, 0.5))), observed=y[:year])
        sample("after", dist.Poisson(sample("late", dist.Gamma(2, 0.5))), observed=y[year:])

    def evidence(part):
        shape = 2 + part.sum()
        return special.gammaln(shape) - shape * np.log(0.5 + len(part)) + 2 * np.log(0.5)

    joint = np.array([evidence(y[:year]) + evidence(y[year:]) for year in range(1, years)])
    return problem(accidents(), "year", joint - special.gammaln(y + 1).sum() - np.log(years - 1), 1)


def _sticky_series(length, seed):
    """Noisy levels 0, 1 and 2, which are redrawn at one step in five."""
    rng = np.random.default_rng(seed)
    levels = rng.integers(3, size=length)[np.cumsum(rng.uniform(size=length) < 0.2)]
    return levels + 0.6 * rng.normal(size=length)


def _forward(y, count, span, redraw):
    """log p(y) under `count` levels from 0 to `span`, for columns of spans and redraw rates."""
    belief, total = np.ones((len(span), count)) / count, 0.0
    for value in y:
        belief = (1 - redraw) * belief + redraw / count
        belief = belief * np.exp(-(((value - span * np.linspace(0, 1, count)) / 0.6) ** 2) / 2)
        mass = belief.sum(1, keepdims=True) + 1e-300
        belief, total = belief / mass, total + np.log(mass[:, 0] / 0.6 / np.sqrt(2 * np.pi))
    return total


def hidden_state_count(scale=1):
    """A hidden Markov model whose likelihood is the forward algorithm, in a scan."""
    y = _sticky_series(120 * scale, 14)

    @model
    def channel():
        count = int(sample("states", dist.DiscreteUniform(2, 5)))
        levels = sample("span", dist.LogNormal(0.5, 0.5)) * jnp.linspace(0, 1, count)
        redraw = sample("redraw", dist.Beta(2, 6))

        def step(belief, likelihoods):
            joint = ((1 - redraw) * belief + redraw / count) * likelihoods
            return joint / joint.sum(), jnp.log(joint.sum())

        likelihoods = jnp.exp(dist.Normal(levels, 0.6).log_prob(y[:, None]))
        factor("y", jax.lax.scan(step, jnp.ones(count) / count, likelihoods)[1].sum())

    def evidence(count):
        def log_density(rows):
            redraw = special.expit(rows[:, 1:])
            prior = stats.norm.logpdf(rows[:, :1], 0.5, 0.5) + stats.beta.logpdf(redraw, 2, 6)
            prior += np.log(redraw * (1 - redraw))
            return prior[:, 0] + _forward(y, count, np.exp(rows[:, :1]), redraw)

        return integrate_around_mode(log_density, [0.6, -1.4], 14) - np.log(4)

    return problem(channel(), "states", [evidence(count) for count in range(2, 6)], 2)


def hidden_states(scale=1):
    """The same chain with its states as sites, drawn in a Python loop."""
    y = _sticky_series(30 * scale, 15)

    @model
    def channel():
        count = int(sample("states", dist.DiscreteUniform(2, 4)))
        levels = sample("span", dist.LogNormal(0.5, 0.5)) * jnp.linspace(0, 1, count)
        probabilities, transition_matrix = (
            jnp.ones(count) / count,
            0.8 * jnp.eye(count) + 0.2 / count,
        )
        for t, value in enumerate(y):
            state = sample(f"state_{t}", dist.Categorical(probabilities))
            sample(f"y_{t}", dist.Normal(levels[state], 0.6), observed=value)
            probabilities = transition_matrix[state]

    def evidence(count):
        def log_density(logs):
            return _forward(y, count, np.exp(logs)[:, None], 0.2) + stats.norm.logpdf(
                logs, 0.5, 0.5
            )

        return log_integral(log_density, -2.5, 3.5) - np.log(3)

    return problem(channel(), "states", [evidence(count) for count in range(2, 5)], 2)


def markov_order(scale=1):
    """How many bases back does a DNA sequence remember? Order two has 48 dimensions."""
    rng = np.random.default_rng(16)
    table, bases = rng.dirichlet(np.full(4, 10.0 * scale), 4), [0, 1]
    for _ in range(400 * scale):
        bases.append(rng.choice(4, p=table[bases[-1]]))
    bases = np.array(bases)
    contexts = [0 * bases[2:], bases[1:-1], 4 * bases[:-2] + bases[1:-1]]

    @model
    def sequence():
        order = int(sample("order", dist.DiscreteUniform(0, 2)))
        table = sample("table", dist.Dirichlet(jnp.ones(4)).expand([4**order]))
        sample("bases", dist.Categorical(table[contexts[order]]), observed=bases[2:])

    def evidence(order):
        counts = np.bincount(4 * contexts[order] + bases[2:], minlength=4 ** (order + 1))
        rows = special.gammaln(4) - special.gammaln(4 + counts.reshape(-1, 4).sum(1))
        return rows.sum() + special.gammaln(1 + counts).sum() - np.log(3)

    return problem(sequence(), "order", [evidence(order) for order in range(3)])


def drifting_level(scale=1):
    """A constant, or a random walk with one latent for each time."""
    rng, length = np.random.default_rng(17), 25 * scale
    y = np.cumsum(0.2 / scale * rng.normal(size=length)) + 0.5 * rng.normal(size=length)

    @model
    def level():
        mean = sample("start", dist.Normal(0, 2))
        if sample("drifts", dist.Bernoulli(0.5)):
            step = sample("step", dist.HalfNormal(0.5 / scale))
            mean += step * jnp.cumsum(sample("shocks", dist.Normal(0, 1).expand([length])))
        sample("y", dist.Normal(mean, 0.5), observed=y)

    times = np.arange(1, length + 1)

    def evidence(step):
        covariance = 4 + step**2 * np.minimum.outer(times, times) + 0.25 * np.eye(length)
        return stats.multivariate_normal(cov=covariance).logpdf(y)

    def log_density(steps):
        return [evidence(step) for step in steps] + stats.halfnorm.logpdf(steps, 0, 0.5 / scale)

    joint = [evidence(0), log_integral(log_density, 0, 3 / scale, 80)]
    return problem(level(), "drifts", joint - np.log(2))


PROBLEMS = [
    layered_profile,
    switch_year,
    hidden_state_count,
    hidden_states,
    markov_order,
    drifting_level,
]
