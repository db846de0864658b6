"""Models whose main mode is not where the prior's draws lead, each with its exact log Z."""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from upix import dist, factor, model, sample


def integrate(log_values, grid):
    """Return the log of the integral over the even `grid`, along the last axis."""
    return special.logsumexp(log_values, axis=-1) + np.log(grid[1] - grid[0])


def compute_linear_evidence(x, y, prior_sd, noise):
    """Return log p(y) where y = x b + noise, b ~ N(0, prior_sd²), for stacks of x or of noise."""
    left, singular, _ = np.linalg.svd(x, full_matrices=False)
    projected, noise = y @ left, np.asarray(noise)
    variances = (prior_sd * singular) ** 2 + noise[..., None] ** 2
    inside = stats.norm.logpdf(projected, 0, np.sqrt(variances)).sum(-1)
    rest, rest_count = y @ y - (projected**2).sum(-1), len(y) - x.shape[-1]
    return inside - rest / (2 * noise**2) - rest_count * np.log(np.sqrt(2 * np.pi) * noise)


def create_offset_regression(coefficient_count=4, row_count=120, offset=22.0, unit=1e4):
    """The intercept is `offset` prior deviations out, and the noise has a precision."""
    rng = np.random.default_rng(1)
    x = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, coefficient_count - 1))])
    signal = offset + x[:, 1:] @ rng.normal(size=coefficient_count - 1)
    y = unit * (signal + 0.3 * rng.normal(size=row_count))

    @model
    def program():
        beta = sample("beta", dist.Normal(0.0, unit).expand([coefficient_count]))
        precision = sample("precision", dist.LogNormal(-2 * np.log(10 * unit), 3.0))
        sample("y", dist.Normal(x @ beta, precision**-0.5), observed=y)

    grid = np.log(unit) + np.linspace(-4, 6, 4001)
    joint = compute_linear_evidence(x, y, unit, np.exp(grid))
    return program(), integrate(joint + stats.norm.logpdf(grid, np.log(10 * unit), 1.5), grid)


def create_wide_offset_regression():
    return create_offset_regression(60, 300, 36.0, 1.0)


def create_student_location():
    """Thirty readings near 1e5, with Student noise and a Cauchy prior at zero."""
    y = 1e5 + 0.5 * np.random.default_rng(2).standard_t(4, 30)

    @model
    def program():
        location = sample("location", dist.Cauchy(0.0, 1.0))
        scale = sample("scale", dist.LogUniform(1e-2, 1e6))
        sample("y", dist.StudentT(4.0, location, scale), observed=y)

    locations, log_scales = 1e5 + np.linspace(-2, 2, 201), np.linspace(-3, 2, 201)
    joint = stats.t.logpdf(y[:, None, None], 4, locations[:, None], np.exp(log_scales)).sum(0)
    joint += stats.cauchy.logpdf(locations)[:, None] - np.log(np.log(1e8))
    return program(), integrate(integrate(joint, log_scales), locations)


def create_overdispersed_counts():
    """A log link, where a small concentration can explain large counts under a small mean."""
    y = np.random.default_rng(3).negative_binomial(200, 200 / (200 + 22_000), 100)

    @model
    def program():
        log_mean = sample("log_mean", dist.Normal(0.0, 0.4))
        concentration = sample("concentration", dist.LogNormal(0.0, 4.0))
        sample("y", dist.NegativeBinomial2(jnp.exp(log_mean), concentration), observed=y)

    log_means, log_sizes = np.linspace(9.9, 10.1, 161), np.linspace(3.5, 7, 161)
    sizes, means = np.exp(log_sizes), np.exp(log_means)[:, None]
    joint = stats.nbinom.logpmf(y[:, None, None], sizes, sizes / (sizes + means)).sum(0)
    joint += stats.norm.logpdf(log_means, 0, 0.4)[:, None] + stats.norm.logpdf(log_sizes, 0, 4)
    return program(), integrate(integrate(joint, log_sizes), log_means)


def _create_basis(phases, xp=np):
    return xp.stack([xp.sin(phases), xp.cos(phases)], axis=-1)


def create_sinusoid():
    """One of 20,000 resolvable frequencies, in an irregular series."""
    rng = np.random.default_rng(4)
    times = rng.uniform(-1000, 1000, 100)
    y = 1.6 * np.sin(2 * np.pi * 7.31 * times + 1) + rng.normal(size=100)

    @model
    def program():
        frequency = sample("frequency", dist.Uniform(0.0, 10.0))
        weights = sample("weights", dist.Normal(0.0, 2.0).expand([2]))
        mean = _create_basis(2 * np.pi * frequency * times, jnp) @ weights
        sample("y", dist.Normal(mean, 1.0), observed=y)

    grid = 7.31 + np.linspace(-3e-4, 3e-4, 201)
    joint = compute_linear_evidence(_create_basis(2 * np.pi * grid[:, None] * times), y, 2.0, 1.0)
    return program(), integrate(joint, grid) - np.log(10)


def create_two_sinusoids(names=("frequency_0", "frequency_1")):
    """Exchangeable, so each mode has two copies."""
    rng = np.random.default_rng(5)
    times, frequencies = rng.uniform(-200, 200, 100), np.array([0.83, 3.17])
    y = np.sin(2 * np.pi * frequencies * times[:, None] + 2) @ [2.5, 1.5] + rng.normal(size=100)

    @model
    def program():
        mean, rates = 0.0, [sample(name, dist.Uniform(0.0, 5.0)) for name in names]
        for name, rate in zip(names, rates, strict=True):
            weights = sample(f"weights_of_{name}", dist.Normal(0.0, 2.0).expand([2]))
            mean += _create_basis(2 * np.pi * rate * times, jnp) @ weights
        sample("y", dist.Normal(mean, 1.0), observed=y)
        return rates[0] < rates[1]

    grid = np.linspace(-1e-3, 1e-3, 61)
    pairs = frequencies + np.array(list(itertools.product(grid, grid)))
    x = _create_basis(2 * np.pi * pairs[:, None] * times[:, None]).reshape(len(pairs), -1, 4)
    joint = compute_linear_evidence(x, y, 2.0, 1.0).reshape(len(grid), -1)
    return program(), integrate(integrate(joint, grid), grid) + np.log(2 / 25)


def create_two_named_sinusoids():
    """No number in the names shows that the components are exchangeable."""
    return create_two_sinusoids(("slow", "fast"))


def create_signed_sinusoid():
    """Both (amplitude, phase) and (−amplitude, phase + π) are modes."""
    rng = np.random.default_rng(6)
    times = rng.uniform(-300, 300, 100)
    y = 3 * np.sin(2.4 * times + 1) + 0.5 * rng.normal(size=100)

    @model
    def program():
        phases = sample("rate", dist.LogUniform(0.01, 20.0)) * times
        phases += sample("phase", dist.Uniform(0.0, 2 * np.pi))
        mean = sample("amplitude", dist.Normal(0.0, 5.0)) * jnp.sin(phases)
        sample("y", dist.Normal(mean, 0.5), observed=y)

    rates, phases = 2.4 + np.linspace(-1e-3, 1e-3, 61), 1 + np.linspace(-0.2, 0.2, 61)
    x = np.sin(rates[:, None, None] * times + phases[:, None])[..., None]
    joint = integrate(compute_linear_evidence(x, y, 5.0, 0.5), phases) - np.log(rates)
    return program(), integrate(joint, rates) + np.log(2 / (2 * np.pi) / np.log(2000))


def create_chirp():
    """Two coordinates oscillate, and neither can be scanned at a wrong value of the other."""
    rng = np.random.default_rng(7)
    times = rng.uniform(0, 1, 150)
    y = 1.5 * np.sin(310 * times + 140 * times**2) + rng.normal(size=150)

    @model
    def program():
        phases = sample("rate", dist.Uniform(0.0, 600.0)) * times
        phases += sample("sweep", dist.Uniform(-300.0, 300.0)) * times**2
        weights = sample("weights", dist.Normal(0.0, 2.0).expand([2]))
        sample("y", dist.Normal(_create_basis(phases, jnp) @ weights, 1.0), observed=y)

    rates, sweeps = np.linspace(-2.5, 2.5, 61), np.linspace(-9, 9, 61)[:, None, None]
    x = _create_basis((310 + rates[:, None] - sweeps) * times + (140 + sweeps) * times**2)
    joint = integrate(compute_linear_evidence(x, y, 2.0, 1.0), rates)
    return program(), integrate(joint, sweeps.ravel()) - 2 * np.log(600)


def create_narrow_line():
    """A line of unknown height and noise that covers a thousandth of a spectrum."""
    rng = np.random.default_rng(8)
    channels = np.arange(2000.0)
    y = 9 * np.exp(-((channels - 1234.3) ** 2) / 2) + rng.normal(size=2000)

    @model
    def program():
        profile = jnp.exp(-((channels - sample("center", dist.Uniform(0.0, 2000.0))) ** 2) / 2)
        height = sample("height", dist.Normal(0.0, 100.0))
        noise = sample("noise", dist.LogNormal(0.0, 1.0))
        sample("y", dist.Normal(height * profile, noise), observed=y)

    centers, log_noises = 1234.3 + np.linspace(-1.5, 1.5, 61), np.linspace(-0.15, 0.15, 61)
    x = np.exp(-((channels - centers[:, None]) ** 2) / 2)[:, None, :, None]
    joint = compute_linear_evidence(x, y, 100.0, np.exp(log_noises)) + stats.norm.logpdf(log_noises)
    return program(), integrate(integrate(joint, log_noises), centers) - np.log(2000)


def create_spike(dimension=20):
    """A first-order phase transition (Skilling 2006): the spike has 100 times the slab's mass."""

    @model
    def program():
        x = sample("x", dist.Normal(0.0, 1.0).expand([dimension]))
        slab, spike = (dist.Normal(x, scale).log_prob(0.03).sum() for scale in (0.1, 0.01))
        factor("fit", jnp.logaddexp(slab, np.log(100) + spike))

    slab, spike = (dimension * stats.norm.logpdf(0.03, 0, np.hypot(1, x)) for x in (0.1, 0.01))
    return program(), np.logaddexp(slab, np.log(100) + spike)


def create_plateau(dimension=30):
    """A spike that no sum of densities shows: the log likelihood is a function of the radius."""

    def compute_log_likelihood(squares, xp):
        return -squares / 0.08 + 100 * xp.exp(-squares / 0.02)

    @model
    def program():
        x = sample("x", dist.Normal(0.0, 1.0).expand([dimension]))
        factor("fit", compute_log_likelihood(x @ x, jnp))

    grid = np.linspace(-14, 4, 4001)
    joint = compute_log_likelihood(np.exp(grid), np) + stats.chi2.logpdf(np.exp(grid), dimension)
    return program(), integrate(joint + grid, grid)


def create_three_funnels():
    """Three centered hierarchies, whose scales may each be tiny."""
    y = np.random.default_rng(9).normal(size=(3, 6))

    @model
    def program():
        scales = sample("scales", dist.LogNormal(-1.0, 1.5).expand([3, 1]))
        effects = sample("effects", dist.Normal(0.0, scales).expand([3, 6]))
        sample("y", dist.Normal(effects, 1.0), observed=y)

    grid = np.linspace(-12, 6, 1001)
    joint = stats.norm.logpdf(y[..., None], 0, np.hypot(1, np.exp(grid))).sum(1)
    return program(), integrate(joint + stats.norm.logpdf(grid, -1, 1.5), grid).sum()


MODE_MODELS = {
    name.removeprefix("create_"): function
    for name, function in dict(globals()).items()
    if name.startswith("create_")
}
