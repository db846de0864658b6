"""Thousands of rows or groups. The answers come from quadrature over a few shared parameters."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import gram_evidence, integrate_around_mode, nodes, problem
from upix import dist, model, plate, sample

MAX_ORDER = 12
MAX_RELEASE_SITES = 30


def build_cosine_basis(points, max_order):
    """Return products of cosines as (rows, order, order), and their weights' prior scales."""
    orders = np.arange(max_order)
    east, north = np.cos(np.pi * points.T[:, :, None] * orders)
    return east[:, :, None] * north[:, None], 1 / (1 + np.add.outer(orders**2, orders**2))


def solve_gravity_surface(points, anomaly, max_order):
    basis, prior_sds = build_cosine_basis(points, max_order)
    half_width = min(3, 10 / np.sqrt(len(anomaly)))
    log_sds, log_weights = nodes(np.log(0.5) - half_width, np.log(0.5) + half_width, 100)
    log_weights += stats.norm.logpdf(log_sds, -0.7, 0.5)
    log_evidence = np.zeros((max_order, max_order))
    for east, north in np.ndindex(log_evidence.shape):
        design = (basis * prior_sds)[:, : east + 1, : north + 1].reshape(len(anomaly), -1)
        by_noise = gram_evidence(design.T @ design, design.T @ anomaly, anomaly, 1, np.exp(log_sds))
        log_evidence[east, north] = special.logsumexp(by_noise + log_weights)
    return special.logsumexp(log_evidence, axis=1) - 2 * np.log(max_order)


def create_gravity_surface(scale=1):
    """A cosine series on a survey of 1,000 stations, with an unknown order along each axis."""
    rng = np.random.default_rng(107)
    points = rng.random((1000 * scale, 2))
    basis, prior_sds = build_cosine_basis(points, MAX_ORDER)
    field = np.tensordot(basis[:, :9, :6], rng.normal(0, prior_sds[:9, :6]))
    anomaly = rng.normal(field, 0.5)

    @model
    def surface():
        east = sample("east_order", dist.DiscreteUniform(1, MAX_ORDER))
        north = sample("north_order", dist.DiscreteUniform(1, MAX_ORDER))
        weights = sample("weights", dist.Normal(0, prior_sds[:east, :north]))
        mean = jnp.einsum("nij,ij->n", basis[:, :east, :north], weights)
        noise = sample("noise", dist.LogNormal(-0.7, 0.5))
        sample("anomaly", dist.Normal(mean, noise), observed=anomaly)

    return problem(surface(), "east_order", solve_gravity_surface(points, anomaly, MAX_ORDER), 1)


def solve_quantal_release(amplitudes, size_range, content_range, max_sites):
    """Integrate over the quantal size and the mean number of quanta, within the given ranges."""
    sizes, size_log_weights = nodes(*size_range, 40)
    size_log_weights += stats.lognorm.logpdf(sizes, 0.5, scale=10)
    log_joint = []
    for site_count in range(1, max_sites + 1):
        quanta = np.arange(site_count + 1)
        low, high = np.minimum(np.divide(content_range, site_count), 1)
        if low == high:
            log_joint.append(-np.inf)
            continue
        probabilities, log_weights = nodes(low, high, 40)
        log_weights += stats.beta.logpdf(probabilities, 2, 2)
        mixing = stats.binom.pmf(quanta[:, None], site_count, probabilities)
        log_likelihood = [
            np.log(stats.norm.pdf(amplitudes[:, None], size * quanta, 3) @ mixing + 1e-300).sum(0)
            for size in sizes
        ]
        log_joint.append(
            special.logsumexp(log_likelihood + log_weights + size_log_weights[:, None])
        )
    return np.array(log_joint) - np.log(max_sites)


def create_quantal_release(scale=1):
    """Synaptic amplitudes: a normal mixture with one component for each number of vesicles."""
    rng = np.random.default_rng(108)
    amplitudes = rng.normal(10 * rng.binomial(14, 0.25, 1000 * scale), 3)

    @model
    def synapse():
        site_count = sample("sites", dist.DiscreteUniform(1, MAX_RELEASE_SITES))
        probability = sample("probability", dist.Beta(2.0, 2.0))
        size = sample("size", dist.LogNormal(np.log(10), 0.5))
        quanta = jnp.arange(site_count + 1)
        mixing = dist.Categorical(logits=dist.Binomial(site_count, probability).log_prob(quanta))
        mixture = dist.MixtureSameFamily(mixing, dist.Normal(size * quanta, 3.0))
        sample("amplitudes", mixture, observed=amplitudes)

    # Each range spans about eight posterior standard deviations on either side.
    spread = np.array([-1, 1]) / np.sqrt(scale)
    ranges = 10 + 0.35 * spread, amplitudes.mean() / 10 + 0.45 * spread
    log_joint = solve_quantal_release(amplitudes, *ranges, MAX_RELEASE_SITES)
    return problem(synapse(), "sites", log_joint, 1)


def solve_policy_frailty(claims, years):
    cells, multiplicity = np.unique(np.c_[claims, years], axis=0, return_counts=True)
    counts, exposures = cells.T
    normal_nodes, normal_weights = special.roots_hermitenorm(60)

    def compute_log_density(family, parameters):
        log_rate, log_spread = parameters.T
        mean, spread = np.exp(log_rate)[:, None] * exposures, np.exp(log_spread)[:, None]
        if family == 0:
            pmf = stats.nbinom.pmf(counts, spread**-2, 1 / (1 + mean * spread**2))
        else:
            frailty = np.exp(spread * normal_nodes - spread**2 / 2)
            pmf = stats.poisson.pmf(counts[:, None], mean[:, :, None] * frailty[:, None])
            pmf = pmf @ normal_weights / np.sqrt(2 * np.pi)
        log_prior = stats.norm.logpdf(log_rate, -1, 1) + stats.norm.logpdf(log_spread, -0.7, 0.5)
        return log_prior + np.log(pmf + 1e-300) @ multiplicity

    return np.log(0.5) + np.array(
        [
            integrate_around_mode(lambda x, f=family: compute_log_density(f, x), [-1, -0.7], 20)
            for family in range(2)
        ]
    )


def create_policy_frailty(scale=1):
    """Claims on 2,000 policies, each with a random effect. Are the effects gamma or log-normal?"""
    rng, policy_count = np.random.default_rng(109), 2000 * scale
    years = rng.integers(1, 9, policy_count)
    claims = rng.poisson(0.4 * years * rng.gamma(4, 1 / 4, policy_count))

    @model
    def portfolio():
        rate = sample("rate", dist.LogNormal(-1, 1))
        spread = sample("spread", dist.LogNormal(-0.7, 0.5))
        if sample("is_lognormal", dist.Bernoulli(0.5)):
            population = dist.LogNormal(-(spread**2) / 2, spread)
        else:
            population = dist.Gamma(spread**-2, spread**-2)
        with plate("policy", policy_count):
            frailty = sample("frailty", population)
            sample("claims", dist.Poisson(rate * years * frailty), observed=claims)

    return problem(portfolio(), "is_lognormal", solve_policy_frailty(claims, years))
