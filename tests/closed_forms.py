"""Models whose posterior is known in closed form, shared by the tests of several methods."""

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from checks import assert_evidence, assert_within
from upix import dist, factor, model, sample

X = np.linspace(0, 1, 30)
Y = 0.3 + 0.5 * X + 0.25 * np.random.default_rng(0).standard_normal(30)


@model
def polynomial(x, y, layout="array"):
    """A regression of degree 0, 1 or 2, its data laid out in one of several ways."""
    size = int(sample("degree", dist.DiscreteUniform(0, 2))) + 1
    mean = np.vander(x, size) @ sample("beta", dist.Normal(jnp.zeros(size), 1.0))
    if layout == "sites":
        for index, value in enumerate(y):
            sample(f"y_{index}", dist.Normal(mean[index], 0.25), observed=value)
    elif layout == "joint":
        sample("y", dist.MultivariateNormal(mean, 0.25**2 * np.eye(len(x))), observed=y)
    else:
        sample("y", dist.Normal(mean, 0.25).to_event(int(layout == "event")), observed=y)


def check_polynomial(result, count=30):
    designs = [np.vander(X[:count], size) for size in (1, 2, 3)]
    covariances = [a @ a.T + 0.25**2 * np.eye(count) for a in designs]
    log_evidences = [
        stats.multivariate_normal.logpdf(Y[:count], cov=c) - np.log(3) for c in covariances
    ]
    assert_evidence(result, special.logsumexp(log_evidences))
    assert len(result.slps) == 3
    for slp in result.slps:
        degree = slp.draws("degree")[0][0]
        assert_within(slp.log_evidence, log_evidences[degree], slp.log_evidence_se)
        gain = np.linalg.solve(covariances[degree], designs[degree]).T
        sd = np.sqrt(np.diag(np.eye(degree + 1) - gain @ designs[degree]))
        size = slp.diagnostics["effective_size"]
        assert_within(slp.mean("beta"), gain @ Y[:count], sd / np.sqrt(size))


@model
def kinked():
    """A branch on a continuous value, with the data near the kink."""
    x = sample("x", dist.Normal(0.0, 1.0))
    sample("y", dist.Normal(x, 0.5 if x > 0 else 1.0), observed=0.2)


#: By path: x ≤ 0, then x > 0.
KINKED_LOG_EVIDENCES = {
    (above,): stats.norm.logpdf(0.2, 0, np.hypot(1, sd))
    + stats.norm.logcdf((2 * above - 1) * 0.2 / sd / np.hypot(1, sd))
    for above, sd in enumerate([1.0, 0.5])
}


def create_polynomial(layout="array", count=30):
    return polynomial(X[:count], Y[:count], layout)


def compute_bimodal_log_density(x):
    return 12 * jnp.log(jnp.exp(-((x - 0.5) ** 2) / 0.08) + 1.3 * jnp.exp(-((x + 0.5) ** 2) / 0.18))


@model
def bimodal():
    factor("modes", compute_bimodal_log_density(sample("x", dist.Uniform(-1.0, 1.0))))
