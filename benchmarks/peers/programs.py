"""Plain NumPyro programs. NumPyro needs each branching site marked; UPIX ignores the mark."""

import numpyro.distributions as dist
from numpyro import deterministic, sample


def sample_branch(distribution):
    return int(sample("k", distribution, infer={"branching": True}))


def two_regressions(columns, y):
    x = columns[sample_branch(dist.Bernoulli(0.5))]
    sd = sample("precision", dist.Gamma(3.0, 0.5)) ** -0.5
    intercept, slope = (sample(name, dist.Normal(0.0, 2 * sd)) for name in ("a", "b"))
    sample("y", dist.Normal(intercept + slope * x, sd), obs=y)


def random_length(y):
    terms = sample("terms", dist.Normal(0.0, 1.0).expand((sample_branch(dist.Poisson(3.0)),)))
    sample("y", dist.Normal(terms.sum(), 1.0), obs=y)


def rare_count(y):
    """The posterior is on paths of very low prior probability."""
    terms = sample("terms", dist.Normal(1.0, 0.1).expand((sample_branch(dist.Poisson(2.0)),)))
    sample("y", dist.Normal(terms.sum(), 0.5), obs=y)


def hierarchy(y):
    mean = sample("mean", dist.Normal(0.0, 10.0))
    sample("y", dist.Normal(sample("x", dist.Normal(mean, 0.1).expand(y.shape)), 0.1), obs=y)


def logistic(x, y):
    slopes = sample("slopes", dist.Normal(0.0, 2.0).expand(x.shape[1:]))
    deterministic("first_slope", slopes[0])
    sample("y", dist.Bernoulli(logits=x @ slopes), obs=y)
