"""Psychometrics, concept learning and econometrics."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import integrate_around_mode, problem
from problems.quadrature import integrate_box
from upix import deterministic, dist, model, plate, sample


def create_item_bias(person_count=80):
    """A Rasch model with calibrated items. Is one of them harder for this group, and which?"""
    rng, difficulty = np.random.default_rng(108), np.linspace(-1.2, 1.2, 5)
    logits = rng.normal(0.3, 1, (person_count, 1)) - difficulty - [0, 0.6, 0, 0, 0]
    answers = rng.binomial(1, special.expit(logits))

    @model
    def examination():
        mean, sd = sample("mean", dist.Normal(0, 1)), sample("sd", dist.LogNormal(0, 0.3))
        shifted = jnp.asarray(difficulty)
        item = int(sample("biased_item", dist.Categorical(jnp.array([0.5] + [0.1] * 5))))
        if item > 0:
            shifted = shifted.at[item - 1].add(sample("bias", dist.Normal(0, 1)))
        with plate("persons", person_count):
            ability = sample("ability", dist.Normal(mean, sd))
        sample("answers", dist.Bernoulli(logits=ability[:, None] - shifted), observed=answers)

    patterns, counts = np.unique(answers, axis=0, return_counts=True)
    abilities, weights = special.roots_hermitenorm(40)

    def log_density(item, rows):
        logits = (rows[:, :1] + np.exp(rows[:, 1:2]) * abilities)[..., None] - difficulty
        if item:
            logits[..., item - 1] -= rows[:, 2:]
        terms = logits @ patterns.T + special.log_expit(-logits).sum(-1, keepdims=True)
        log_prior = stats.norm.logpdf(rows, 0, [1, 0.3, 1][: rows.shape[1]]).sum(1)
        return np.log(weights / weights.sum() @ np.exp(terms)) @ counts + log_prior

    joint = [
        integrate_around_mode(functools.partial(log_density, item), np.zeros(2 + bool(item)), 12)
        for item in range(6)
    ]
    return problem(examination(), "biased_item", joint + np.log([0.5] + [0.1] * 5))


def create_ordinal_link():
    """Ratings on a four-point scale, with ordered cutpoints and one of three link functions."""
    rng = np.random.default_rng(109)
    x = rng.normal(size=120)
    ratings = np.searchsorted([-1.0, 0.2, 1.5], 0.9 * x + rng.logistic(size=len(x)))

    @model
    def questionnaire():
        links = [jax.nn.sigmoid, jax.scipy.stats.norm.cdf, lambda z: -jnp.expm1(-jnp.exp(z))]
        inverse_link = links[sample("link", dist.DiscreteUniform(0, 2))]
        ordered = dist.TransformedDistribution(
            dist.Normal(0, 1).expand([3]), dist.transforms.OrderedTransform()
        )
        cutpoints, slope = sample("cutpoints", ordered), sample("slope", dist.Normal(0, 1))
        cumulative = inverse_link(cutpoints - slope * x[:, None])
        probabilities = jnp.diff(cumulative, prepend=0.0, append=1.0)
        sample("ratings", dist.Categorical(probabilities), observed=ratings)

    def log_density(inverse_link, rows):
        cutpoints = np.cumsum(np.c_[rows[:, :1], np.exp(rows[:, 1:3])], axis=1)
        edges = np.pad(cutpoints, [(0, 0), (1, 1)], constant_values=(-100, 100))
        lower, upper = (inverse_link(edges[:, ratings + j] - rows[:, 3:] * x) for j in (0, 1))
        return np.log(upper - lower + 1e-300).sum(1) + stats.norm.logpdf(rows).sum(1)

    joint = [
        integrate_around_mode(functools.partial(log_density, link), [-1, 0, 0, 0.5], 8)
        for link in (special.expit, special.ndtr, lambda z: -np.expm1(-np.exp(z)))
    ]
    return problem(questionnaire(), "link", joint - np.log(3))


def create_boolean_concept():
    """Rational rules: a grammar of conjunctions and disjunctions, learned from noisy labels."""
    objects = np.array(list(itertools.product((False, True), repeat=3)))
    shown = np.tile(np.arange(8), 2)
    labels = (objects[:, 0] & ~objects[:, 2])[shown]
    labels ^= np.random.default_rng(110).uniform(size=len(shown)) < 0.15

    def generate_rule(name):
        production = sample(f"{name}_production", dist.Categorical(jnp.array([0.7, 0.15, 0.15])))
        if production == 0:
            feature = sample(f"{name}_feature", dist.DiscreteUniform(0, 2))
            value = sample(f"{name}_value", dist.Bernoulli(0.5))
            return jnp.asarray(objects)[:, feature] == value, 1
        (left, left_size), (right, right_size) = (generate_rule(name + side) for side in "lr")
        return (left & right if production == 1 else left | right), left_size + right_size

    @model
    def learner():
        extension, literal_count = generate_rule("rule")
        noise = sample("noise", dist.Beta(1, 9))
        probability = jnp.where(extension[shown], 1 - noise, noise)
        sample("labels", dist.Bernoulli(probability), observed=labels.astype(int))
        deterministic("literal_count", literal_count)

    # The prior of each of the 256 truth tables, by the number of literals.
    tables, bits = np.arange(256), 1 << np.arange(8)
    priors = [np.bincount(bits @ np.c_[objects, ~objects], minlength=256) * 0.7 / 6]
    for _ in range(59):
        pairs = (np.transpose(priors) @ priors[::-1]).ravel()
        combined = (op.outer(tables, tables).ravel() for op in (np.bitwise_and, np.bitwise_or))
        priors.append(0.15 * sum(np.bincount(table, pairs) for table in combined))
    errors = np.sum(((tables[:, None] & bits) > 0)[:, shown] != labels, axis=1)
    likelihood = special.beta(1 + errors, 9 + len(shown) - errors) / special.beta(1, 9)
    return problem(learner(), "literal_count", np.log(priors @ likelihood), 1)


def create_volatility_clustering():
    """Constant variance, ARCH(1) or GARCH(1, 1). The support of beta depends on alpha."""
    returns, variance = np.random.default_rng(111).normal(size=200), 1.0
    for t in range(len(returns)):
        returns[t] *= variance**0.5
        variance = 0.3 + 0.2 * returns[t] ** 2 + 0.5 * variance

    @model
    def market():
        order = sample("order", dist.DiscreteUniform(0, 2))
        level = sample("level", dist.LogNormal(0, 1))
        alpha = sample("alpha", dist.Uniform(0, 1)) if order > 0 else 0.0
        beta = sample("beta", dist.Uniform(0, 1 - alpha)) if order > 1 else 0.0

        def update_variance(variance, value):
            return level * (1 - alpha - beta) + alpha * value**2 + beta * variance, variance

        _, variances = jax.lax.scan(update_variance, level, returns)
        sample("returns", dist.Normal(0, jnp.sqrt(variances)), observed=returns)

    def log_density(log_level, alpha=0.0, beta_fraction=0.0):
        beta, variance, total = beta_fraction * (1 - alpha), np.exp(log_level), 0.0
        intercept = variance * (1 - alpha - beta)
        for value in returns:
            total -= (np.log(2 * np.pi * variance) + value**2 / variance) / 2
            variance = intercept + alpha * value**2 + beta * variance
        return total, stats.norm.logpdf(log_level)

    bounds = [(-2, 3.5), (0, 1), (0, 1)]
    joint = [integrate_box(log_density, bounds[:size], 70) for size in (1, 2, 3)]
    return problem(market(), "order", joint - np.log(3))


def create_production_frontier(firm_count=50):
    """A stochastic frontier whose firms have no, half-normal or exponential inefficiency."""
    rng = np.random.default_rng(112)
    productivity = 1 + rng.normal(0, 0.15, firm_count) - rng.exponential(0.2, firm_count)

    @model
    def industry():
        output = sample("frontier", dist.Normal(1, 0.5))
        noise = sample("noise", dist.LogNormal(-1.7, 0.5))
        law = sample("law", dist.DiscreteUniform(0, 2))
        if law > 0:
            scale = sample("scale", dist.LogNormal(-1.5, 0.5))
            prior = dist.HalfNormal(scale) if law == 1 else dist.Exponential(1 / scale)
            with plate("firms", firm_count):
                output -= sample("inefficiency", prior)
        sample("productivity", dist.Normal(output, noise), observed=productivity)

    def log_density(law, frontier, log_noise, *log_scale):
        gap, noise = frontier - productivity, np.exp(log_noise)
        if law == 0:
            log_likelihood = stats.norm.logpdf(gap, 0, noise)
        elif law == 1:
            scale = np.exp(log_scale[0])
            log_likelihood = stats.skewnorm.logpdf(gap, scale / noise, 0, np.hypot(scale, noise))
        else:
            log_likelihood = stats.exponnorm.logpdf(gap, np.exp(log_scale[0]) / noise, 0, noise)
        return (
            log_likelihood,
            stats.norm.logpdf(frontier, 1, 0.5) + stats.norm.logpdf(log_noise, -1.7, 0.5),
            *(stats.norm.logpdf(value, -1.5, 0.5) for value in log_scale),
        )

    bounds = [(0.4, 1.6), (-4, -0.3), (-4, 0.3)]
    joint = [
        integrate_box(functools.partial(log_density, law), bounds[: 2 + bool(law)], 50)
        for law in range(3)
    ]
    return problem(industry(), "law", joint - np.log(3))


PROBLEMS = [
    create_item_bias,
    create_ordinal_link,
    create_boolean_concept,
    create_volatility_clustering,
    create_production_frontier,
]
