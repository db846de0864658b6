"""Surveys, with discrete latents that no branch pins, histograms and mixtures."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import nodes, problem
from upix import deterministic, dist, model, plate, sample


def repeated_counts(scale=1):
    """A population's size and the detection probability, which trade off along a ridge."""
    y = np.random.default_rng(19).binomial(60, 0.4, size=12 * scale)

    @model
    def survey():
        size = sample("size", dist.NegativeBinomial2(70.0, 4.0))
        sample("y", dist.Binomial(size, sample("seen", dist.Beta(2, 2))), observed=y)
        deterministic("is_large", size > 60)

    sizes = np.arange(y.max(), 1500)
    joint = stats.nbinom.logpmf(sizes, 4, 4 / 74) + np.log(special.comb(sizes[:, None], y)).sum(1)
    joint += special.betaln(2 + y.sum(), 2 + len(y) * sizes - y.sum()) - special.betaln(2, 2)
    sides = [special.logsumexp(joint[side]) for side in (sizes <= 60, sizes > 60)]
    return problem(survey(), "is_large", sides)


def occupancy(scale=1):
    """Is the species at every site, or absent from some? Each site has a discrete latent."""
    rng, sites = np.random.default_rng(20), 60 * scale
    y = rng.binomial(4, 0.35 * (rng.uniform(size=sites) > 0.2 / scale**0.5))

    @model
    def survey():
        detection_probability = sample("chance", dist.Uniform(0, 1))
        if sample("patchy", dist.Bernoulli(0.5)):
            occupied_fraction = sample("share", dist.Uniform(0, 1))
            with plate("sites", sites):
                detection_probability = detection_probability * sample(
                    "present", dist.Bernoulli(occupied_fraction)
                )
        sample("y", dist.Binomial(4, detection_probability), observed=y)

    grid, log_weights = nodes(0, 1, 400)
    seen, histogram = stats.binom.pmf(np.arange(5), 4, grid[:, None]), np.bincount(y, minlength=5)
    mixed = grid[:, None, None] * seen + (1 - grid[:, None, None]) * (np.arange(5) == 0)
    everywhere = special.logsumexp(np.log(seen) @ histogram + log_weights)
    patchy = special.logsumexp(np.log(mixed) @ histogram + np.add.outer(log_weights, log_weights))
    return problem(survey(), "patchy", [everywhere, patchy] - np.log(2))


def histogram_bins(scale=1):
    x = np.random.default_rng(21).beta(2, 4, size=150 * scale)

    @model
    def histogram():
        bins = int(sample("bins", dist.DiscreteUniform(2, 12)))
        weights = sample("shares", dist.Dirichlet(jnp.ones(bins)))
        cells = (x * bins).astype(int)
        sample("cell", dist.Categorical(weights), observed=cells)
        sample("x", dist.Uniform(cells / bins, (cells + 1) / bins), observed=x)

    def evidence(bins):
        counts = np.bincount((x * bins).astype(int), minlength=bins)
        weights = special.gammaln(bins) - special.gammaln(bins + len(x))
        return weights + special.gammaln(counts + 1).sum() + len(x) * np.log(bins) - np.log(11)

    return problem(histogram(), "bins", [evidence(bins) for bins in range(2, 13)], 2)


def claim_classes(scale=1):
    """A mixture of one or two Poisson classes, whose labels switch."""
    rng = np.random.default_rng(31)
    y = rng.poisson(3 + rng.choice([-1, 1], 60 * scale) / scale**0.25)

    @model
    def claims():
        classes = sample("classes", dist.DiscreteUniform(1, 2))
        rates = sample("rates", dist.Gamma(2.0, 0.5).expand([classes]))
        weights = dist.Categorical(sample("shares", dist.Dirichlet(jnp.ones(classes))))
        sample("y", dist.MixtureSameFamily(weights, dist.Poisson(rates)), observed=y)

    # The number of labellings that give the first class each size and total.
    labelling_counts = np.zeros((len(y) + 1, y.sum() + 1))
    labelling_counts[0, 0] = 1
    for count in y:
        labelling_counts[1:, count:] += labelling_counts[
            :-1, : labelling_counts.shape[1] - count
        ].copy()
    sizes, totals = np.indices(labelling_counts.shape)
    log_marginals = (
        special.gammaln(2 + totals) - (2 + totals) * np.log(0.5 + sizes) + 2 * np.log(0.5)
    )
    split = (
        log_marginals + log_marginals[::-1, ::-1] + special.betaln(1 + sizes, 1 + len(y) - sizes)
    )
    joint = np.array([log_marginals[-1, -1], special.logsumexp(split, b=labelling_counts)])
    return problem(claims(), "classes", joint - special.gammaln(y + 1).sum() - np.log(2), 1)


PROBLEMS = [repeated_counts, occupancy, histogram_bins, claim_classes]
