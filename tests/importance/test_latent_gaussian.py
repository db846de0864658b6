"""Conditional Laplace fits, with and without annealing, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import dist, model, plate, sample
from upix.api import Registry, Unsuitable
from upix.plugins.task import apply_numerical_settings
from upix_importance import LatentGaussian
from upix_importance.latent.conditional import Layout
from upix_methods import Auto, Thresholds
from upix_numerics import BandedForm

TOLERANCE = 0.025


def infer_directly(program, **options):
    return upix.infer(program, method=LatentGaussian(), tolerance=TOLERANCE, **options)


def assert_marginal(result, name, grid, log_joint):
    """Compare log Z and three quantiles of `name` with a log joint density on an even `grid`."""
    assert result.converged
    assert_evidence(result, special.logsumexp(log_joint) + np.log(grid[1] - grid[0]))
    masses, (values, weights) = special.softmax(log_joint), result.draws(name)
    for level in (0.1, 0.5, 0.9):
        quantile = np.interp(level, masses.cumsum() - masses / 2, grid)
        assert_within(
            weights @ (values < quantile), level, 2 * TOLERANCE * np.sqrt(level - level**2)
        )


def test_a_shuffled_chain_has_a_narrow_band():
    order = np.random.default_rng(0).permutation(80)

    @model
    def chain():
        x = sample("x", dist.Normal().expand([80]))
        sample(
            "y", dist.Normal(jnp.diff(x[order]), sample("noise", dist.LogNormal())), observed=0.0
        )

    with apply_numerical_settings():
        layout = Layout.of(Registry(chain()).follow(()))
    assert layout.form == BandedForm(80, 1)
    assert layout.shared.tolist() == [80]


def test_the_default_infers_a_long_random_walk():
    rng, size = np.random.default_rng(1), 300
    y = rng.normal(rng.normal(0, 0.4, size).cumsum(), 0.7)

    @model
    def walk():
        scale, level = sample("scale", dist.HalfNormal()), 0.0
        for index, value in enumerate(y):
            level = sample(f"level_{index}", dist.Normal(level, scale))
            sample(f"y_{index}", dist.Normal(level, 0.7), observed=value)

    times, scales = np.arange(1.0, size + 1), np.linspace(0.1, 1.0, 400)
    eigenvalues, vectors = np.linalg.eigh(np.minimum.outer(times, times))
    sd = np.sqrt(0.49 + scales[:, None] ** 2 * eigenvalues)
    log_joint = stats.norm.logpdf(y @ vectors, 0, sd).sum(1) + stats.halfnorm.logpdf(scales)
    result = upix.infer(walk(), tolerance=TOLERANCE)
    assert result.slps[0].diagnostics["route"] == "latent Gaussian"
    assert_marginal(result, "scale", scales, log_joint)


def test_the_default_follows_a_small_funnel_with_two_scales():
    rng = np.random.default_rng(7)
    y = rng.normal(rng.normal(0, 0.05, 50).cumsum(), 0.3)

    @model
    def walk():
        levels = sample(
            "levels", dist.GaussianRandomWalk(sample("step", dist.LogNormal(-1, 2)), 50)
        )
        sample("y", dist.Normal(levels, sample("noise", dist.LogNormal(0, 2))), observed=y)

    times, (steps, noises) = np.arange(1.0, 51), np.ogrid[-11:1:0.04, -3:1:0.04]
    eigenvalues, vectors = np.linalg.eigh(np.minimum.outer(times, times))
    sd = np.sqrt(np.exp(2 * noises)[..., None] + np.exp(2 * steps)[..., None] * eigenvalues)
    log_joint = stats.norm.logpdf(y @ vectors, 0, sd).sum(2)
    log_joint += stats.norm.logpdf(steps, -1, 2) + stats.norm.logpdf(noises, 0, 2)
    # The route before it then accepts no proposal.
    method = Auto(Thresholds(min_efficiency=10.0))
    result = upix.infer(walk(), method=method, tolerance=TOLERANCE)
    assert result.slps[0].diagnostics["route"] == "funnel"
    assert_evidence(result, special.logsumexp(log_joint) + 2 * np.log(0.04))
    values, weights = result.draws("step")
    expected = special.softmax(log_joint)[steps[:, 0] < -3.02].sum()
    assert_within(weights @ (np.log(values) < -3.02), expected, TOLERANCE)


def test_a_wide_regression_with_an_unknown_prior_scale():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(40, 120)) / 8
    y = rng.normal(x @ rng.normal(size=120), 0.5)

    @model
    def ridge():
        slopes = sample("slopes", dist.Normal(0, sample("scale", dist.LogNormal())).expand([120]))
        sample("y", dist.Normal(x @ slopes, 0.5), observed=y)

    scales, (eigenvalues, vectors) = np.linspace(0.2, 3, 600), np.linalg.eigh(x @ x.T)
    sd = np.sqrt(0.25 + scales[:, None] ** 2 * eigenvalues)
    log_joint = stats.norm.logpdf(y @ vectors, 0, sd).sum(1) + stats.lognorm.logpdf(scales, 1)
    assert_marginal(infer_directly(ridge()), "scale", scales, log_joint)


@pytest.mark.parametrize("seed", range(4))
def test_the_neck_of_a_funnel_is_sampled(seed):
    y = np.random.default_rng(3).normal(0.0, 1.02, 150)

    @model
    def funnel():
        scale = sample("scale", dist.HalfNormal())
        with plate("groups", len(y)):
            sample("y", dist.Normal(sample("x", dist.Normal(0.0, scale))), observed=y)

    scales = np.arange(0.0005, 2, 0.001)
    log_likelihood = stats.norm.logpdf(y, 0, np.hypot(1, scales[:, None])).sum(1)
    log_joint = log_likelihood + stats.halfnorm.logpdf(scales)
    assert_marginal(infer_directly(funnel(), seed=seed), "scale", scales, log_joint)


def test_annealing_corrects_a_poisson_chain():
    rng, states = np.random.default_rng(4), [0.0]
    for _ in range(200):
        states.append(rng.normal(0.5 * states[-1], 1.0))
    counts = rng.poisson(np.exp(states[1:]))

    @model
    def chain():
        persistence, state = sample("persistence", dist.Uniform(-1, 1)), 0.0
        for index, count in enumerate(counts):
            state = sample(f"state_{index}", dist.Normal(persistence * state, 1.0))
            sample(f"count_{index}", dist.Poisson(jnp.exp(state)), observed=count)

    # The forward algorithm on a grid of states, for each persistence.
    grid, (nodes, step) = np.linspace(-0.1, 0.99, 110), np.linspace(-7, 7, 141, retstep=True)
    transitions = step * stats.norm.pdf(nodes, grid[:, None, None] * nodes[:, None])
    predicted, log_joint = step * stats.norm.pdf(nodes), np.log(0.5)
    for count in counts:
        joint = np.atleast_2d(predicted * stats.poisson.pmf(count, np.exp(nodes)))
        log_joint = log_joint + np.log(joint.sum(1))
        predicted = ((joint / joint.sum(1, keepdims=True))[:, None] @ transitions)[:, 0]
    result = infer_directly(chain())
    assert result.slps[0].diagnostics["method"] == "conditional Laplace fit, annealed"
    assert_marginal(result, "persistence", grid, log_joint)


@pytest.mark.parametrize(
    ("width", "label"), [(1, "tabulated conditionals"), (2, "groups integrated out")]
)
def test_groups_with_outliers(width, label):
    rng = np.random.default_rng(5)
    y = rng.normal(0, 1.2, (1000 // width, width)) + rng.standard_t(4, (1000 // width, width))

    @model
    def robust():
        scale = sample("scale", dist.HalfNormal(2.0))
        x = sample("x", dist.Normal(0.0, scale).expand(y.shape))
        # A rotation couples each group's coordinates, and leaves the evidence as it is.
        rotated = x if width == 1 else x @ np.array([[0.6, 0.8], [-0.8, 0.6]])
        sample("y", dist.StudentT(4.0, rotated), observed=y)

    scales, (nodes, step) = np.linspace(0.6, 1.9, 200), np.linspace(-12, 12, 481, retstep=True)
    likelihoods = stats.t.pdf(y.ravel() - nodes[:, None], 4)
    integrals = step * stats.norm.pdf(nodes, 0, scales[:, None]) @ likelihoods
    log_joint = np.log(integrals).sum(1) + stats.halfnorm.logpdf(scales, scale=2)
    result = upix.infer(robust(), tolerance=TOLERANCE)
    assert result.slps[0].diagnostics["route"] == "latent Gaussian"
    assert result.slps[0].diagnostics["method"] == label
    assert_marginal(result, "scale", scales, log_joint)


def test_a_latent_process_with_an_uncertain_length_scale_is_refused():
    rng = np.random.default_rng(6)
    times = rng.uniform(0, 10, 40)
    y = rng.normal(np.sin(times), 0.1)

    @model
    def process():
        distances = abs(times - times[:, None]) / sample("length", dist.LogNormal())
        curve = jnp.exp(-(distances**2)) @ sample("z", dist.Normal().expand([40]))
        sample("y", dist.Normal(curve, 0.1), observed=y)

    with pytest.raises(Unsuitable, match="axes of its local"):
        infer_directly(process())


def test_a_funnel_among_the_local_coordinates_is_refused():
    @model
    def hidden_scale():
        x = sample("x", dist.Normal().expand([60]))
        sample("slopes", dist.Normal(0.0, jnp.exp(x[0])).expand([150]))
        sample("y", dist.Normal(x.sum()), observed=0.0)

    with pytest.raises(Unsuitable):
        infer_directly(hidden_scale())


@pytest.mark.parametrize("is_shared", [False, True])
def test_several_modes_are_refused(is_shared):
    @model
    def squares():
        x, sign = sample("x", dist.Normal().expand([40])), sample("sign", dist.Normal())
        sample("y", dist.Normal(x + sign**2 if is_shared else x**2, 0.2), observed=2.0)

    with pytest.raises(Unsuitable, match="several modes"):
        infer_directly(squares())


@pytest.mark.parametrize(
    ("count", "offset", "form"),
    [(100, 21.0, "centred"), (60, 17.0, "precision"), (400, 45.0, "shifted")],
)
def test_a_group_mean_far_from_its_prior(count, offset, form):
    """A large spread between the groups explains the data too, with far less evidence."""
    y = offset + np.random.default_rng(0).normal(0, 0.5, count)

    @model
    def program():
        mean, value = sample("mean", dist.Normal()), sample("value", dist.LogNormal(0.0, 3.0))
        spread = value**-0.5 if form == "precision" else value
        with plate("groups", count):
            if form == "shifted":
                effects = mean + spread * sample("effects", dist.Normal())
            else:
                effects = sample("effects", dist.Normal(mean, spread))
            sample("y", dist.Normal(effects, 0.2), observed=y)

    grid = np.linspace(-8, 8, 4001)
    variance = 0.04 + np.exp(-grid if form == "precision" else 2 * grid)
    joint = (
        -((count - 1) * np.log(2 * np.pi * variance) + np.log(count) + count * y.var() / variance)
        / 2
    )
    joint += stats.norm.logpdf(y.mean(), 0, np.sqrt(1 + variance / count)) + stats.norm.logpdf(
        grid, 0, 3
    )
    result = upix.infer(program(), tolerance=TOLERANCE)
    assert_evidence(result, special.logsumexp(joint) + np.log(grid[1] - grid[0]))
    assert result.mean("mean") > 0.9 * offset


def test_the_neck_of_a_funnel_is_kept_whatever_the_slope_of_the_normal_fit():
    """A fit's correlations vary with the seed, and a straight line then leaves the long tail."""
    y = np.random.default_rng(23).normal(20, 1.05, 300)

    @model
    def groups():
        mean, spread = sample("mean", dist.Normal(0, 20)), sample("spread", dist.LogNormal(0, 2))
        with plate("groups", len(y)):
            sample("y", dist.Normal(sample("effect", dist.Normal(mean, spread)), 1), observed=y)

    logs = np.linspace(-16, 3, 1000)
    variances = 1 + np.exp(2 * logs)
    log_joint = stats.norm.logpdf(y[:, None], y.mean(), np.sqrt(variances)).sum(axis=0)
    log_joint += stats.norm.logpdf(y.mean(), 0, np.sqrt(400 + variances / len(y)))
    log_joint += np.log(variances) / 2 + stats.norm.logpdf(logs, 0, 2)
    expected = special.softmax(log_joint)[logs < np.log(0.05)].sum()
    for seed in range(12):
        values, weights = upix.infer(groups(), seed=seed, executor="serial").draws("spread")
        assert_within(weights @ (values < 0.05), expected, 0.02 * np.sqrt(expected - expected**2))
