"""Models whose posterior lies where prior draws have zero likelihood, or across a prior's bounds.

Each function returns a model and its exact log Z.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import special, stats

from upix import dist, factor, model, sample


def integrate_log(log_values, grid):
    """Return the log of the integral over the last axis, by the midpoint rule."""
    return special.logsumexp(log_values, axis=-1) + np.log(grid[1] - grid[0])


def make_optional(body, log_evidence, log_alternative):
    """Return a choice between `body` and a constant, so that dropping `body` leaves an answer."""

    @model
    def program():
        if sample("is_fitted", dist.Bernoulli(0.5)):
            body()
        else:
            factor("alternative", log_alternative)

    return program(), np.logaddexp(log_evidence, log_alternative) - np.log(2)


def make_rectified_rates():
    """Each of six rates is positive with prior probability 0.02, and is looked up by an index."""
    rng = np.random.default_rng(1)
    group, exposure = np.arange(24) % 6, rng.uniform(1, 3, 24)
    counts = 1 + rng.poisson(2 * exposure)

    def body():
        rates = jax.nn.relu(sample("levels", dist.Normal(-4.0, 2.0).expand([6])))
        sample("counts", dist.Poisson(rates[group] * exposure), observed=counts)

    grid = np.arange(0.005, 12, 0.01)
    terms = stats.poisson.logpmf(counts[:, None], exposure[:, None] * grid)
    joint = terms.reshape(4, 6, -1).sum(0) + stats.norm.logpdf(grid, -4, 2)
    expected = integrate_log(joint, grid).sum()
    return make_optional(body, expected, expected - 1)


def make_thresholded_probability():
    """One minus a clipped probability is zero unless the latent is six prior scales out."""

    def body():
        failure = jnp.clip(sample("load", dist.Normal(7.0, 1.0)), 0.0, 1.0)
        factor("survivals", 3 * jnp.log(1 - failure))

    grid = np.arange(-2.9995, 1, 0.001)
    joint = stats.norm.logpdf(grid, 7, 1) + 3 * np.log(1 - np.clip(grid, 0, 1))
    expected = integrate_log(joint, grid)
    return make_optional(body, expected, expected)


def make_product_of_densities():
    """The product of 1,500 densities underflows everywhere, even at its maximum."""
    y = np.random.default_rng(2).normal(3.0, 1.0, 1500)

    def body():
        factor("fit", jnp.log(norm.pdf(y, sample("mean", dist.Normal(0.0, 5.0))).prod()))

    grid = np.arange(2.5, 3.5, 0.002)
    joint = stats.norm.logpdf(y[:, None], grid).sum(0) + stats.norm.logpdf(grid, 0, 5)
    expected = integrate_log(joint, grid)
    return make_optional(body, expected, expected + 1)


def make_mixture_with_outlier():
    """Both components of a hand-written mixture underflow at one observation."""
    y = np.append(np.random.default_rng(3).normal(0.0, 1.0, 30), 150.0)
    weights, scales = np.array([0.7, 0.3]), np.array([1.0, 2.0])

    def body():
        mean = sample("mean", dist.Normal(0.0, 3.0))
        factor("fit", jnp.log(norm.pdf(y[:, None], mean, scales) @ weights).sum())

    grid = np.arange(-5, 12, 0.005)
    terms = stats.norm.logpdf(y[:, None, None], grid[:, None], scales) + np.log(weights)
    joint = special.logsumexp(terms, axis=2).sum(0) + stats.norm.logpdf(grid, 0, 3)
    expected = integrate_log(joint, grid)
    return make_optional(body, expected, expected)


def make_chi_square_sentinel():
    """χ² is 1e100 outside a box that holds 6e-8 of the prior."""

    def body():
        x = sample("x", dist.Uniform(0.0, 100.0).expand([4]))
        is_outside = jnp.any(x < 70.0) | jnp.any(x > 71.6)
        factor("fit", -0.5 * jnp.where(is_outside, 1e100, jnp.sum(((x - 71.0) / 0.5) ** 2)))

    mass = np.diff(stats.norm.cdf([70.0, 71.6], 71.0, 0.5))[0]
    expected = 4 * np.log(mass * 0.5 * np.sqrt(2 * np.pi) / 100)
    return make_optional(body, expected, expected)


def make_replaced_nan():
    """`nan_to_num` hides the logarithm of a negative gap, and eight values are seldom ordered."""

    def body():
        gaps = jnp.diff(sample("x", dist.Uniform(0.0, 1.0).expand([8])))
        factor("repulsion", jnp.nan_to_num(jnp.log(gaps).sum(), nan=-1e30))

    # A Dirichlet integral over the nine spacings, of which seven have exponent one.
    expected = -special.gammaln(16)
    return make_optional(body, expected, expected)


def make_second_allowed_region():
    """A tenth of the prior is allowed with a low likelihood, and 3e-7 of it with a high one."""

    @model
    def program():
        x = sample("x", dist.Uniform(0.0, 1.0).expand([6]))
        fit, rest = dist.Normal(0.7, 0.008).log_prob(x).sum(), jnp.where(x[0] < 0.1, -3.0, -jnp.inf)
        factor("fit", jnp.where(jnp.all(jnp.abs(x - 0.7) < 0.04), fit, rest))

    return program(), np.log(special.erf(5 / 2**0.5) ** 6 + 0.1 * np.exp(-3))


def make_floored_density():
    """A floor of 1e-300 under the logarithm makes the likelihood flat at every prior draw."""
    y = np.linspace(-1.0, 1.0, 6)

    @model
    def program():
        x = sample("x", dist.Normal(0.0, 10.0).expand([6]))
        factor("fit", jnp.log(norm.pdf(y, x, 0.01).prod() + 1e-300))

    return program(), stats.norm.logpdf(y, 0, np.hypot(10, 0.01)).sum()


def make_hours_near_midnight():
    """Thirty peak hours within minutes of midnight, each seen in a sinusoid of period 24."""
    rng = np.random.default_rng(4)
    hours = np.arange(0.0, 24.0, 3.0)
    y = np.cos(np.pi / 12 * (hours - rng.normal(0, 0.2, (30, 1)))) + 0.2 * rng.normal(size=(30, 8))

    @model
    def program():
        peaks = sample("peaks", dist.Uniform(0.0, 24.0).expand([30, 1]))
        sample("y", dist.Normal(jnp.cos(np.pi / 12 * (hours - peaks)), 0.2), observed=y)

    grid = np.arange(0.01, 24, 0.02)
    terms = stats.norm.logpdf(y[..., None], np.cos(np.pi / 12 * (hours[:, None] - grid)), 0.2)
    return program(), integrate_log(terms.sum(1) - np.log(24), grid).sum()


def make_headings_with_shared_noise():
    """Eight von Mises latents near ±π, one site each, beside an unknown concentration."""
    y = (np.random.default_rng(5).normal(0, 0.15, (8, 5))) % (2 * np.pi) - np.pi

    def body():
        concentration = sample("concentration", dist.LogNormal(3.0, 1.0))
        for index, row in enumerate(y):
            heading = sample(f"heading_{index}", dist.VonMises(0.0, 0.5))
            sample(f"y_{index}", dist.VonMises(heading, concentration), observed=row)

    def compute_log_bessel(x):
        return np.log(special.i0e(x)) + x

    grid = np.arange(0.0, 7.0, 0.005)
    resultants = np.abs(0.5 + np.exp(grid) * np.exp(1j * y).sum(1)[:, None])
    joint = (compute_log_bessel(resultants) - compute_log_bessel(0.5)).sum(0)
    joint += stats.norm.logpdf(grid, 3, 1) - y.size * compute_log_bessel(np.exp(grid))
    expected = integrate_log(joint, grid) - y.size * np.log(2 * np.pi)
    return make_optional(body, expected, expected)


def make_wrapped_degrees():
    """Twelve bearings near north, whose errors are wrapped by a remainder."""
    y = np.linspace(-4.0, 4.0, 12) % 360

    def body():
        bearings = sample("bearings", dist.Uniform(0.0, 360.0).expand([12]))
        factor("fit", dist.Laplace(0.0, 3.0).log_prob((y - bearings + 180) % 360 - 180))

    expected = -12 * np.log(360)
    return make_optional(body, expected, expected)


MODELS = {
    function.__name__.removeprefix("make_"): function
    for function in (
        make_rectified_rates,
        make_thresholded_probability,
        make_product_of_densities,
        make_mixture_with_outlier,
        make_chi_square_sentinel,
        make_replaced_nan,
        make_second_allowed_region,
        make_floored_density,
        make_hours_near_midnight,
        make_headings_with_shared_noise,
        make_wrapped_degrees,
    )
}
