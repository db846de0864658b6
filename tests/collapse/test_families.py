"""Each way to collapse a block agrees with the density of the original SLP."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from upix import dist, factor, model, sample
from upix.api import Registry, Unsuitable, draw_prior, run_with_values
from upix_collapse import collapse_latents, restore_latents

RNG = np.random.default_rng(0)
TIMES = np.arange(60) + 0.5
SIGNAL = np.repeat([1.0, -0.5, 2.0], 20)
Y, WEIGHTS = SIGNAL + RNG.normal(size=60), RNG.uniform(0.5, 2, 60)
COUNTS, BITS = RNG.poisson(np.exp(1 + SIGNAL)), RNG.binomial(1, special.expit(SIGNAL))
WITH_OUTLIER, WITH_NAN = np.where(TIMES == 7.5, 500.0, Y), np.where(WEIGHTS > 1.8, np.nan, Y)
COVARIANCE = 0.6 ** np.abs(TIMES[:, None] - TIMES)


def sample_normal(count, name="x"):
    return sample(name, dist.Normal(0.3, 2.0).expand([count]))


def observe_normal(mean, noise):
    sample("y", dist.Normal(mean, noise), observed=Y)


def stage(observe, k):
    """Return the SLP with k changes that ends in `observe(size, index, changes, noise)`."""

    def program():
        noise = sample("noise", dist.LogNormal(0.0, 0.1))
        changes = jnp.sort(sample("changes", dist.Uniform(0.0, 60.0).expand([k])))
        observe(k + 1, jnp.searchsorted(changes, TIMES), changes, noise)

    return run_with_values(Registry(model(program)()), {}, np.random.default_rng(0))[0]


def compute_log_joint(slp, values):
    """Return the log density of `values` themselves, not of their unconstrained coordinates."""
    positions = slp.space.unconstrain(values)
    return sum(slp.densities.joint(positions)) - slp.space.log_jacobian(positions)[0]


def repeat_rest(changes, count):
    rest = {"noise": np.full(count, 1.1), "changes": np.tile(changes, (count, 1))}
    return {name: array for name, array in rest.items() if array.size}


def observe_chain(size, index, changes, noise):
    mean = jnp.full(60, sample("x0", dist.Normal(0.0, 2.0)))
    for i, change in enumerate(changes, 1):
        mean = jnp.where(change < TIMES, sample(f"x{i}", dist.Normal(0.0, 2.0)), mean)
    observe_normal(mean, noise)


def observe_named_walk(size, index, changes, noise):
    levels = [0.0]
    for i in range(size):
        levels.append(sample(f"x{i}", dist.Normal(0.9 * levels[-1], noise)))
    observe_normal(jnp.stack(levels[1:])[index], 1.0)


def observe_sinusoids(size, index, changes, noise):
    phases = TIMES[:, None] * jnp.append(changes, 9.0) / 60
    sines, cosines = sample_normal(size), sample_normal(size, "w")
    observe_normal(jnp.sin(phases) @ sines + jnp.cos(phases) @ cosines, noise * WEIGHTS)


def observe_interpolation(size, index, changes, noise):
    knots = jnp.concatenate([jnp.array([0.0]), changes, jnp.array([55.0])])
    observe_normal(jnp.interp(TIMES, jnp.sort(knots), sample_normal(size + 1)), noise)


def observe_masked(size, index, changes, noise):
    normal = dist.Normal(sample_normal(size)[index], noise)
    sample("y", normal.mask(~np.isnan(WITH_NAN)), observed=WITH_NAN)


def observe_correlated(covariance_of, index_of=lambda index, changes: index):
    def observe(size, index, changes, noise):
        mean = WEIGHTS * sample_normal(size)[index_of(index, changes)]
        sample("y", dist.MultivariateNormal(mean, covariance_of(noise)), observed=Y + 100)

    return observe


def observe_paired(size, index, changes, noise):
    first, others = sample("w", dist.Normal()), sample_normal(size - 1)
    levels = jnp.concatenate([first[None], others[jnp.argsort(-changes)]])
    factor("y", -0.5 * jnp.sum((Y - levels[index]) ** 2) / noise**2)


GAUSSIAN = {
    "with a fixed level": lambda size, index, changes, noise: observe_normal(
        jnp.append(noise, sample_normal(size))[index + (TIMES > 5)], noise
    ),
    "concatenated, in a factor": observe_paired,
    "chain of selections": observe_chain,
    "masked data": observe_masked,
    "lines": lambda size, index, changes, noise: observe_normal(
        sample_normal(size)[index] + sample_normal(size, "w")[index] * TIMES / 60, noise
    ),
    "cumulative sum": lambda size, index, changes, noise: observe_normal(
        (noise + jnp.cumsum(sample_normal(size)))[index], noise
    ),
    "random walk prior": lambda size, index, changes, noise: observe_normal(
        sample("x", dist.GaussianRandomWalk(noise, size))[index], 1.0
    ),
    "correlated prior": lambda size, index, changes, noise: observe_normal(
        sample("x", dist.MultivariateNormal(1.0, noise + np.eye(size)))[index], 1.0
    ),
    "named walk": observe_named_walk,
    "sinusoids": observe_sinusoids,
    "interpolation": observe_interpolation,
    "scaled covariance": observe_correlated(lambda noise: noise**2 * COVARIANCE),
    "random covariance": observe_correlated(lambda noise: COVARIANCE + noise * np.eye(60)),
    "covariance and nearest": observe_correlated(
        lambda noise: COVARIANCE,
        lambda index, changes: jnp.abs(TIMES[:, None] - jnp.append(changes, 30.0)).argmin(1),
    ),
}


@pytest.mark.parametrize("changes", [[], [41.0, 20.2, 20.3]], ids=len)
@pytest.mark.parametrize("name", GAUSSIAN)
def test_linear_gaussian_blocks(name, changes):
    slp = stage(GAUSSIAN[name], len(changes))
    sites = [site for site in slp.latents if site.name[0] in "xw"]
    collapsed = collapse_latents(slp, [site.name for site in sites])
    assert collapsed.treatments == {site.name: "integrated" for site in sites}
    ends = np.cumsum([site.value.size for site in sites])

    def evaluate_original(vectors):
        parts = zip(sites, np.split(vectors, ends[:-1], axis=1), strict=True)
        values = {site.name: part.reshape(-1, *site.value.shape) for site, part in parts}
        return compute_log_joint(slp, repeat_rest(changes, len(vectors)) | values)

    # Finite differences of a quadratic are exact.
    size, basis = ends[-1], np.eye(ends[-1])
    origin, upper, lower = map(evaluate_original, (0 * basis[:1], basis, -basis))
    pairs = evaluate_original((basis[:, None] + basis).reshape(-1, size)).reshape(size, size)
    precision = upper[:, None] + upper - pairs - origin
    mean = np.linalg.solve(precision, (upper - lower) / 2)
    expected = evaluate_original(mean[None]) - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    assert compute_log_joint(collapsed, repeat_rest(changes, 1)) == pytest.approx(
        expected, abs=1e-6
    )

    draws = restore_latents(collapsed, repeat_rest(changes, 500), np.random.default_rng(0))
    vectors = np.column_stack([draws[site.name] for site in sites])
    scores = (vectors - mean) @ np.linalg.cholesky(precision)
    assert stats.kstest(scores.ravel(), "norm").pvalue > 1e-4


def observe_levels(prior, likelihood_of, data):
    def observe(size, index, changes, noise):
        sample("y", likelihood_of(sample("x", prior.expand([size]))[index], noise), observed=data)

    return observe


#: For each, the model and an interval that holds nearly all of each conditional.
CONJUGATE = {
    "uniform": (observe_levels(dist.Uniform(-3.0, 1.5), dist.Normal, Y), -3, 1.5),
    "uniform, far": (observe_levels(dist.Uniform(-15.0, -14.5), dist.Normal, Y), -15, -14.5),
    "gamma": (
        observe_levels(dist.Gamma(2.0, 0.5), lambda x, s: dist.Poisson(x * s * WEIGHTS), COUNTS),
        0,
        50,
    ),
    "beta": (observe_levels(dist.Beta(2.0, 3.0), lambda x, s: dist.Bernoulli(x), BITS), 0, 1),
}


@pytest.mark.parametrize("name", CONJUGATE)
def test_conjugate_blocks_against_quadrature(name):
    observe, low, high = CONJUGATE[name]
    changes, count = [41.0, 20.2, 20.3], 20_000
    slp = stage(observe, 3)
    collapsed = collapse_latents(slp)
    assert collapsed.treatments == {"x": "integrated"}
    draws = restore_latents(collapsed, repeat_rest(changes, 500), np.random.default_rng(0))["x"]
    grid = low + (high - low) * (np.arange(count) + 0.5) / count
    expected = reference = compute_log_joint(slp, repeat_rest(changes, 1) | {"x": draws[:1]})
    for element in range(4):
        values = np.where(np.arange(4) == element, grid[:, None], draws[0])
        section = compute_log_joint(slp, repeat_rest(changes, count) | {"x": values}) - reference
        expected = expected + special.logsumexp(section) + np.log((high - low) / count)
        quantiles = np.interp(draws[:, element], grid, np.cumsum(special.softmax(section)))
        assert stats.kstest(quantiles, "uniform").pvalue > 1e-4
    assert compute_log_joint(collapsed, repeat_rest(changes, 1)) == pytest.approx(
        expected, abs=1e-4
    )


NORMAL = dist.Normal(0.0, 2.0)
NONCONJUGATE = {
    "log rate": observe_levels(NORMAL, lambda x, s: dist.Poisson(jnp.exp(x + s + WEIGHTS)), COUNTS),
    "uniform rate": observe_levels(dist.Uniform(0.0, 90.0), lambda x, s: dist.Poisson(x), COUNTS),
    "overdispersed": observe_levels(
        dist.LogNormal(1.0, 2.0), lambda x, s: dist.NegativeBinomial2(x, 9 * s), COUNTS
    ),
    "logit": observe_levels(NORMAL, lambda x, s: dist.Bernoulli(logits=x), BITS),
    "logit with covariate": observe_levels(
        NORMAL, lambda x, s: dist.Bernoulli(jax.nn.sigmoid(x + s * WEIGHTS)), BITS
    ),
    "scale": observe_levels(dist.LogNormal(0.0, 1.0), lambda x, s: dist.Normal(s, x), Y),
    "outlier": observe_levels(NORMAL, lambda x, s: dist.StudentT(4.0, x, s), WITH_OUTLIER),
    "laplace": observe_levels(NORMAL, dist.Laplace, Y),
}


@pytest.mark.parametrize("name", NONCONJUGATE)
def test_reparameterization_is_exact_and_nearly_standard_normal(name):
    slp = stage(NONCONJUGATE[name], 3)
    collapsed = collapse_latents(slp)
    assert collapsed.treatments == {"x": "reparameterized"}
    rng = np.random.default_rng(0)
    values = draw_prior(collapsed.latents, 200, rng) | repeat_rest([40.0, 20.2, 20.3], 200)
    restored, above, below = (
        restore_latents(collapsed, values | {"x": values["x"] + shift}, rng)
        for shift in (0, 1e-5, -1e-5)
    )
    log_jacobian = np.log((above["x"] - below["x"]) / 2e-5).sum(1)
    expected = compute_log_joint(slp, restored) + log_jacobian
    np.testing.assert_allclose(compute_log_joint(collapsed, values), expected, atol=1e-6)
    # The prior of z is a good proposal: the effective sample size is over a third of the draws.
    weights = special.softmax(collapsed.densities.joint(collapsed.space.unconstrain(values))[1])
    assert 1 / (weights**2).sum() > 200 / 3


@pytest.mark.parametrize("k", [0, 1])
def test_treatments_carry_over_to_the_smallest_slps(k):
    def observe(size, index, changes, noise):
        scales = sample("w", dist.LogNormal(0.0, 1.0).expand([size]))
        observe_normal(sample_normal(size)[index], scales[index])

    treatments = collapse_latents(stage(observe, 3)).treatments
    assert treatments == {"x": "integrated", "w": "reparameterized"}
    assert collapse_latents(stage(observe, k), treatments).treatments == treatments


@pytest.mark.parametrize(
    "transform",
    [jnp.sort, lambda x: x * x[::-1], lambda x: x - x.max()],
    ids=["sort", "mul", "max"],
)
def test_nonlinear_coupling_is_refused(transform):
    def observe(size, index, changes, noise):
        observe_normal(transform(sample_normal(size))[index], noise)

    with pytest.raises(Unsuitable, match="'x' cannot be collapsed"):
        collapse_latents(stage(observe, 3), ["x"])
