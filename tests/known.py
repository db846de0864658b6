"""Models with exact answers. Each function gives the model, log Z, and one variable's pmf."""

import jax.numpy as jnp
import numpy as np
from scipy import integrate, special, stats

from upix import dist, factor, model, sample


def create_case(program, log_joint, values=None):
    """Return the model, log Z and the pmf, from the log joint probability of each return value."""
    log_joint = np.asarray(log_joint, float)
    values = range(len(log_joint)) if values is None else values
    pmf = dict(zip(values, special.softmax(log_joint), strict=True))
    return model(program)(), special.logsumexp(log_joint), pmf


def compute_gaussian_log_evidence(y, design, prior_sd, noise_sd):
    covariance = prior_sd**2 * design @ design.T + noise_sd**2 * np.eye(len(y))
    return stats.multivariate_normal(cov=covariance).logpdf(y)


def polynomial_degree():
    """The posterior is concentrated and strongly correlated."""
    x = np.linspace(0, 2, 40)
    y = 1 - x + 0.25 * x**2 + 0.05 * np.random.default_rng(0).normal(size=40)

    def program():
        terms = sample("degree", dist.DiscreteUniform(0, 5)) + 1
        weights = sample("weights", dist.Normal(jnp.zeros(terms), 1.0))
        sample("y", dist.Normal(np.vander(x, int(terms)) @ weights, 0.05), observed=y)
        return terms - 1

    return create_case(
        program,
        [
            compute_gaussian_log_evidence(y, np.vander(x, k + 1), 1, 0.05) - np.log(6)
            for k in range(6)
        ],
    )


def tail_count():
    """The posterior is at a count whose prior probability is about 1e-45."""

    def program():
        k = sample("k", dist.Poisson(2.0))
        sample("y", dist.Normal(sample("x", dist.Normal(float(k), 0.3)), 0.4), observed=50.0)
        return k

    ks = np.arange(80)
    return create_case(program, stats.poisson.logpmf(ks, 2) + stats.norm.logpdf(50, ks, 0.5))


def count_with_a_random_rate():
    def program():
        k = sample("k", dist.Poisson(sample("rate", dist.Gamma(4.0, 4.0))))
        sample("y", dist.Normal(len(range(k)), 0.7), observed=12.0)
        return k

    ks = np.arange(40)
    return create_case(program, stats.nbinom.logpmf(ks, 4, 0.8) + stats.norm.logpdf(12, ks, 0.7))


def impossible_prior_paths():
    """Every path that prior draws reach has zero likelihood."""

    def program():
        n = int(sample("n", dist.Poisson(3.0)))
        sample("hits", dist.Binomial(n, 0.8), observed=25)
        return n

    ns = np.arange(60)
    return create_case(program, stats.poisson.logpmf(ns, 3) + stats.binom.logpmf(25, ns, 0.8))


def long_loop():
    """A loop on continuous values, with more iterations in the posterior than in any prior draw."""

    def program():
        iterations = 0
        while sample(f"u_{iterations}", dist.Uniform()) < 0.3:
            iterations += 1
        sample("y", dist.Normal(iterations, 0.6), observed=9.0)
        return iterations

    ns = np.arange(30)
    return create_case(program, np.log(0.7 * 0.3**ns) + stats.norm.logpdf(9, ns, 0.6))


def isolated_period():
    """One of forty equally probable periods has a high likelihood, and its neighbours do not."""
    y = np.tile(np.random.default_rng(1).normal(size=17), 3)

    def log_weight(period):
        return -2.0 * np.mean((y[period:] - y[:-period]) ** 2) * 4

    def program():
        period = int(sample("period", dist.DiscreteUniform(1, 40)))
        factor("repeats", log_weight(period))
        return period

    return create_case(program, [log_weight(p) - np.log(40) for p in range(1, 41)], range(1, 41))


def nested_rare_regions():
    def program():
        x = sample("x", dist.Normal())
        level = (2 if x > 5.3 else 1) if x > 5 else 0
        factor("boost", [0.0, 15.0, 16.0][level])
        return level

    masses = -np.diff(stats.norm.sf([-np.inf, 5, 5.3, np.inf]))
    return create_case(program, np.log(masses) + np.array([0, 15, 16]))


def strict_order():
    """A hard constraint that the prior meets once in 40,320 draws."""

    def program():
        if sample("ordered", dist.Bernoulli(1 - 2e-5)):
            x = sample("x", dist.Uniform(jnp.zeros(8), 1.0))
            factor("order", jnp.where(jnp.all(jnp.diff(x) > 0), 0.0, -jnp.inf))
            return 1
        return 0

    return create_case(program, np.log([2e-5, (1 - 2e-5) / 40320]))


def separated_modes():
    """Four sharp modes, far apart."""

    def program():
        x = sample("x", dist.Normal(jnp.array([0.2, 0.0]), 1.0))
        sample("y", dist.Normal(jnp.abs(x), 0.01), observed=1.5)
        return x[0] > 0

    sides = stats.norm.logpdf([-1.5, 1.5], 0.2, np.hypot(1, 0.01))
    return create_case(program, sides + np.log(2) + stats.norm.logpdf(1.5, 0, np.hypot(1, 0.01)))


def change_point():
    """A discontinuous likelihood."""
    times = np.arange(1, 50) / 50
    y = 1.2 * (times > 0.4) + np.random.default_rng(2).normal(size=49)

    def program():
        change, rise = sample("change", dist.Uniform()), sample("rise", dist.Normal(0, 2))
        sample("y", dist.Normal(jnp.where(times > change, rise, 0), 1), observed=y)
        return change < 0.4

    log_terms = [
        compute_gaussian_log_evidence(y, 1.0 * (times > (i + 0.5) / 50)[:, None], 2, 1) - np.log(50)
        for i in range(50)
    ]
    return create_case(
        program, [special.logsumexp(log_terms[20:]), special.logsumexp(log_terms[:20])]
    )


def free_discrete_latents():
    """A count and labels that no decision pins, beside a continuous latent."""
    y = np.array([6.1, 6.9, 6.0])

    def program():
        n, z = sample("n", dist.Poisson(2.0)), sample("z", dist.Bernoulli(0.3).expand([3]))
        sample("y", dist.Normal(n + z + sample("x", dist.Normal(0, 0.5)), 0.1), observed=y)
        return n

    labels = np.array(list(np.ndindex(2, 2, 2)))
    density = stats.multivariate_normal(cov=0.25 + 0.01 * np.eye(3))
    priors = stats.bernoulli.logpmf(labels, 0.3).sum(1)
    joint = [
        stats.poisson.logpmf(n, 2) + special.logsumexp(priors + density.logpdf(y - n - labels))
        for n in range(20)
    ]
    return create_case(program, joint)


def funnel():
    y = np.array([0.1, -0.3, 0.4, 1.9, -0.2, 0.0])

    def program():
        log_scale = sample("log_scale", dist.Normal(0, 1.5))
        x = sample("x", dist.Normal(0, jnp.exp(log_scale)).expand([6]))
        sample("y", dist.Normal(x, 0.3), observed=y)
        return log_scale > -0.5

    def density(s):
        return stats.norm.pdf(s, 0, 1.5) * stats.norm.pdf(y, 0, np.hypot(np.exp(s), 0.3)).prod()

    return create_case(
        program, np.log([integrate.quad(density, *span)[0] for span in ((-12, -0.5), (-0.5, 12))])
    )


def heavy_tails():
    def program():
        x = sample("x", dist.Cauchy(0, 1))
        sample("y", dist.Cauchy(x, 0.01), observed=300.0)
        return x > 150

    def density(x):
        return stats.cauchy.pdf(x) * stats.cauchy.pdf(300, x, 0.01)

    total, near = stats.cauchy.pdf(300, 0, 1.01), integrate.quad(density, -1e4, 150, points=[0])[0]
    return create_case(program, np.log([near, total - near]))


def weak_sinusoid():
    """The posterior has a broad mode with no signal, and a narrow one at the true frequency."""
    rng = np.random.default_rng(4)
    times = np.sort(rng.uniform(0, 100, 80))
    y = 0.8 * np.sin(2.1 * times) + rng.normal(size=80)

    def program():
        rate, size = sample("rate", dist.Uniform(0.1, 10)), sample("size", dist.Normal(0, 0.5))
        sample("y", dist.Normal(size * jnp.sin(rate * times), 1), observed=y)
        return abs(rate - 2.1) < 0.05

    rates = np.linspace(0.1, 10, 40_000)
    basis = np.sin(np.outer(rates, times))
    precision = (basis**2).sum(1) + 4
    log_terms = (basis @ y) ** 2 / precision / 2 - np.log(precision / 4) / 2
    log_terms += stats.norm.logpdf(y).sum() - np.log(len(rates))
    near = abs(rates - 2.1) < 0.05
    return create_case(
        program, [special.logsumexp(log_terms[~near]), special.logsumexp(log_terms[near])]
    )


def high_dimensional_regression():
    rng = np.random.default_rng(3)
    design = rng.normal(size=(60, 30))
    y = design[:, :29] @ rng.normal(size=29) + 0.1 * design[:, 29] + 0.3 * rng.normal(size=60)

    def program():
        extra = int(sample("extra", dist.Bernoulli(0.5)))
        weights = sample("weights", dist.Normal(jnp.zeros(29 + extra), 1))
        sample("y", dist.Normal(design[:, : 29 + extra] @ weights, 0.3), observed=y)
        return extra

    return create_case(
        program,
        [compute_gaussian_log_evidence(y, design[:, :k], 1, 0.3) - np.log(2) for k in (29, 30)],
    )


def label_switching():
    """A mixture of one to three components, whose evidence is a sum over all labellings."""
    y = np.array([-3.2, -2.8, 0.1, 0.3, 2.9, 3.1, 3.4])

    def program():
        k = sample("k", dist.DiscreteUniform(1, 3))
        means = sample("means", dist.Normal(jnp.zeros(k), 3))
        shares = dist.Categorical(sample("shares", dist.Dirichlet(jnp.ones(k))))
        sample("y", dist.MixtureSameFamily(shares, dist.Normal(means, 0.9)), observed=y)
        return k

    def evidence(k):
        members = np.eye(k)[np.array(list(np.ndindex(*[k] * len(y))))]
        counts, sums = members.sum(1), y @ members
        terms = special.gammaln(counts + 1) - np.log1p(counts * 9 / 0.81) / 2
        terms += sums**2 / 0.81 / (counts + 0.09) / 2
        common = (
            special.gammaln(k) - special.gammaln(k + len(y)) + stats.norm.logpdf(y, 0, 0.9).sum()
        )
        return special.logsumexp(terms.sum(1)) + common - np.log(3)

    return create_case(program, [evidence(k) for k in (1, 2, 3)], (1, 2, 3))


def many_small_slps():
    """There are 65,536 paths, each with negligible weight."""
    log_factors = np.linspace(-1.5, 1.5, 16)

    def program():
        used = [j for j in range(16) if sample(f"use_{j}", dist.Bernoulli(0.5))]
        factor("pull", log_factors[used].sum())
        return 12 in used

    total = np.log((1 + np.exp(log_factors)) / 2).sum()
    return create_case(program, total + special.log_expit([-log_factors[12], log_factors[12]]))


def branching_process():
    """A recursion whose size has a Catalan law."""

    def size(name):
        return size(name + "l") + size(name + "r") if sample(name, dist.Bernoulli(0.3)) else 1

    def program():
        leaves = size("root")
        sample("y", dist.Poisson(leaves), observed=4)
        return leaves

    ns = np.arange(1, 60)
    prior = special.comb(2 * ns - 2, ns - 1) / ns * 0.3 ** (ns - 1) * 0.7**ns
    return create_case(program, np.log(prior) + stats.poisson.logpmf(4, ns), ns.tolist())


MODELS = [
    polynomial_degree,
    tail_count,
    count_with_a_random_rate,
    impossible_prior_paths,
    long_loop,
    isolated_period,
    nested_rare_regions,
    strict_order,
    separated_modes,
    change_point,
    free_discrete_latents,
    funnel,
    heavy_tails,
    weak_sinusoid,
    high_dimensional_regression,
    label_switching,
    many_small_slps,
    branching_process,
]
