"""Loops and recursions that stop at a random time."""

import itertools

import numpy as np
from scipy import special, stats

from problems.answers import linear_evidence, log_integral, nodes, problem
from upix import deterministic, dist, model, sample


def shocks_to_failure(scale=1):
    """Damage adds up to a limit, and some of the shocks were logged."""
    limit, logged = 3.0 * scale, 4 * scale

    @model
    def wear():
        rate, damage, shocks = sample("rate", dist.Gamma(10.0 * scale, 10.0 * scale)), 0.0, 0
        while damage < limit:
            damage += sample(f"damage_{shocks}", dist.Exponential(rate))
            shocks += 1
        sample("logged", dist.Binomial(shocks, 0.7), observed=logged)
        deterministic("shocks", shocks)

    shocks = np.arange(1, 40 * scale)
    prior = stats.nbinom.logpmf(shocks - 1, 10 * scale, 10 / 13)
    return problem(wear(), "shocks", prior + stats.binom.logpmf(logged, shocks, 0.7), 1)


def first_passage(scale=1):
    """Evidence accumulates until it leaves a band; the time and the side are seen."""
    bound, seen = 2.0 * scale**0.5, 7.0 * scale

    @model
    def decision():
        level, steps = 0.0, 0
        while abs(level) < bound:
            level = sample(f"level_{steps}", dist.Normal(level + 0.3 / scale**0.5, 1))
            steps += 1
        sample("side", dist.Bernoulli(0.95 if level > 0 else 0.05), observed=0)
        sample("time", dist.LogNormal(np.log(steps), 0.25), observed=seen)
        deterministic("steps", steps)

    levels, log_weights = nodes(-bound, bound, 100)
    means, masses, joint = np.array([0.3 / scale**0.5]), np.ones(1), []
    for steps in range(1, 40 * scale):
        exit_probability = masses @ (
            0.05 * stats.norm.sf(bound, means) + 0.95 * stats.norm.cdf(-bound, means)
        )
        joint.append(np.log(exit_probability) + stats.lognorm.logpdf(seen, 0.25, scale=steps))
        masses = stats.norm.pdf(levels[:, None], means) @ masses * np.exp(log_weights)
        means = levels + 0.3 / scale**0.5
    return problem(decision(), "steps", joint, 1)


def outbreak(scale=1):
    """A branching process by generations. Its total size has the Borel–Tanner law."""
    imported, reported = 3 * scale, 5 * scale

    @model
    def epidemic():
        reproduction = sample("reproduction", dist.Beta(4, 6))
        cases, total, generation = imported, imported, 0
        while cases > 0:
            cases = sample(f"cases_{generation}", dist.Poisson(reproduction * cases))
            total, generation = total + cases, generation + 1
        sample("reported", dist.Poisson(0.6 * total), observed=reported)
        deterministic("total", total)

    totals = np.arange(imported, 60 * scale)

    def log_density(rates):
        later = stats.poisson.logpmf(totals[:, None] - imported, totals[:, None] * rates)
        return later + stats.beta.logpdf(rates, 4, 6)

    prior = log_integral(log_density, 0, 1) + np.log(imported / totals)
    joint = prior + stats.poisson.logpmf(reported, 0.6 * totals)
    return problem(epidemic(), "total", joint, imported)


def formula_grammar(scale=1):
    """Symbolic regression: a formula is a weighted term, or the sum of two formulas."""
    x, noise = np.linspace(-2, 2, 40 * scale), 0.5 * scale**0.5
    terms = np.array([x, np.cos(2 * x), x**2 - 1])
    y = [0.8, 0.35, 0] @ terms + noise * np.random.default_rng(18).normal(size=len(x))

    def formula(name):
        if sample(f"{name}_is_sum", dist.Bernoulli(0.2)):
            (left, left_size), (right, right_size) = formula(name + "l"), formula(name + "r")
            return left + right, left_size + right_size
        kind = int(sample(f"{name}_kind", dist.DiscreteUniform(0, 2)))
        return sample(f"{name}_weight", dist.Normal(0, 1)) * terms[kind], 1

    @model
    def regression():
        mean, size = formula("f")
        sample("y", dist.Normal(mean, noise), observed=y)
        deterministic("terms", size)

    def evidence(size):
        heads = itertools.product(range(size + 1), repeat=2)
        counts = np.array([(*head, size - sum(head)) for head in heads if sum(head) <= size])
        fits = linear_evidence(terms.T * np.sqrt(counts)[:, None], y, 1, noise)
        shapes = special.comb(2 * size - 2, size - 1) / size * 0.2 ** (size - 1) * 0.8**size
        kinds = stats.multinomial.logpmf(counts, size, np.ones(3) / 3)
        return special.logsumexp(fits + kinds) + np.log(shapes)

    return problem(regression(), "terms", [evidence(size) for size in range(1, 30)], 1)


def faint_sources(scale=1):
    """How many unresolved sources make up the photons in one pixel?"""
    expected, photons = 4.0 * scale, 130 * scale

    @model
    def pixel():
        sources = sample("sources", dist.Poisson(expected)) + 1
        fluxes = sample("fluxes", dist.Gamma(2.0, 0.1).expand([sources]))
        sample("photons", dist.Poisson(fluxes.sum()), observed=photons)

    counts = np.arange(30 * scale)
    likelihood = stats.nbinom.logpmf(photons, 2 * (counts + 1), 1 / 11)
    return problem(pixel(), "sources", stats.poisson.logpmf(counts, expected) + likelihood)


PROBLEMS = [shocks_to_failure, first_passage, outbreak, formula_grammar, faint_sources]
