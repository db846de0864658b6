"""Collapsed densities and restored draws equal the closed forms of linear-Gaussian models."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from upix import dist, factor, model, sample
from upix.api import Registry, Unsuitable, draw_prior, run_with_values
from upix.graph import ancestors
from upix_collapse import collapse_latents, restore_latents
from upix_exact import summed_out

RNG = np.random.default_rng(0)
TIMES, POINTS = RNG.uniform(0, 10, 40), RNG.random((40, 2))
Y, WEIGHTS, COUNTS = RNG.normal(3, 2, 40), RNG.uniform(0.5, 2, 40), RNG.poisson(3.0, 40)


def stage(function, *arguments):
    return run_with_values(Registry(model(function)(*arguments)), {}, np.random.default_rng(0))[0]


def compute_log_likelihoods(slp, count=3):
    """Return prior draws and their log likelihoods."""
    values = draw_prior(slp.latents, count, np.random.default_rng(1))
    positions = slp.space.unconstrain(values) if values else np.zeros((count, 0))
    return values, slp.densities.joint(positions)[1]


def sample_changes(k):
    return sample("changes", dist.Uniform(0.0, 10.0).expand([k]))


#: Each maps `jnp` or `np` and k changes to the segment of each time; there are k + 1 segments.
INDEXES = {
    "sorted": lambda xp, changes: xp.searchsorted(xp.sort(changes), TIMES),
    "right": lambda xp, changes: xp.searchsorted(xp.sort(changes), TIMES, side="right"),
    "with ends": lambda xp, changes: (
        xp.searchsorted(xp.concatenate([xp.zeros(1), xp.sort(changes)]), TIMES) - 1
    ),
    "counted": lambda xp, changes: (TIMES[:, None] > changes).sum(1),
    "permuted": lambda xp, changes: xp.argsort(xp.append(changes, 5.0))[
        xp.searchsorted(xp.sort(changes), TIMES)
    ],
    "nearest": lambda xp, changes: xp.abs(TIMES[:, None] - xp.append(changes, 5.0)).argmin(1),
}


@pytest.mark.parametrize("k", [0, 1, 5])
@pytest.mark.parametrize("index_name", INDEXES)
def test_normal_levels_with_hierarchical_prior_offset_and_noise(index_name, k):
    def program():
        index = INDEXES[index_name](jnp, sample_changes(k))
        centre, noise = sample("centre", dist.Normal()), sample("noise", dist.LogNormal(0.0, 0.3))
        spread = sample("spread", dist.LogNormal(0.0, 0.3))
        levels = sample("levels", dist.Normal(centre, spread).expand([k + 1]))
        mean = WEIGHTS * levels[index] + centre * TIMES
        sample("y", dist.Normal(mean, noise / WEIGHTS), observed=Y)

    collapsed = collapse_latents(stage(program), ["levels"])
    assert collapsed.treatments == {"levels": "integrated"}
    values, actual = compute_log_likelihoods(collapsed)
    for row in range(3):
        centre, noise, spread = (values[name][row] for name in ("centre", "noise", "spread"))
        index = INDEXES[index_name](np, values["changes"][row] if k else np.zeros(0))
        basis = WEIGHTS[:, None] * np.eye(k + 1)[index]
        covariance = spread**2 * basis @ basis.T + np.diag((noise / WEIGHTS) ** 2)
        expected = stats.multivariate_normal(centre * (WEIGHTS + TIMES), covariance).logpdf(Y)
        assert actual[row] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("k", [0, 1, 2, 6])
def test_separately_named_levels_are_one_block(k):
    def program(is_named):
        index = jnp.searchsorted(jnp.sort(sample_changes(k)), TIMES)
        if is_named:
            levels = jnp.array([sample(f"level_{i}", dist.Normal(i, 2.0)) for i in range(k + 1)])
        else:
            levels = sample("levels", dist.Normal(np.arange(k + 1.0), 2.0))
        sample("y", dist.Normal(levels[index], 1.0), observed=Y)

    named, joined = collapse_latents(stage(program, True)), collapse_latents(stage(program, False))
    assert set(named.treatments) == {f"level_{i}" for i in range(k + 1)}
    assert collapse_latents(stage(program, True), ["level_0"]).treatments == named.treatments
    actual, expected = (compute_log_likelihoods(slp)[1] for slp in (named, joined))
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def sample_rates(k):
    changes = jnp.sort(sample_changes(k))
    rates = sample("rates", dist.Gamma(2.0, 0.5).expand([k + 1]))
    lengths = jnp.diff(changes, prepend=0.0, append=10.0)
    factor("events", jnp.log(rates)[jnp.searchsorted(changes, TIMES)].sum() - rates @ lengths)


@pytest.mark.parametrize("k", [0, 1, 5])
def test_gamma_rates_of_a_poisson_process(k):
    values, actual = compute_log_likelihoods(collapse_latents(stage(sample_rates, k)))
    for row in range(3):
        edges = np.concatenate([[0], np.sort(values["changes"][row]) if k else [], [10]])
        shapes, rates = 2 + np.histogram(TIMES, edges)[0], 0.5 + np.diff(edges)
        expected = special.gammaln(shapes) - shapes * np.log(rates) + 2 * np.log(0.5)
        assert actual[row] == pytest.approx(expected.sum(), rel=1e-10)


def sample_steps(k=2):
    index = jnp.searchsorted(jnp.sort(sample_changes(k)), TIMES)
    levels = sample("levels", dist.Normal(0.0, 2.0).expand([k + 1]))
    sample("y", dist.Normal(levels[index], 1.0), observed=Y)


def test_restored_levels_follow_their_conditional():
    collapsed, count = collapse_latents(stage(sample_steps)), 4000
    values = {"changes": np.tile([6.0, 2.0], (count, 1))}
    levels = restore_latents(collapsed, values, np.random.default_rng(0))["levels"]
    index = np.searchsorted([2.0, 6.0], TIMES)
    precision = 0.25 + np.bincount(index)
    scores = (levels - np.bincount(index, Y) / precision) * np.sqrt(precision)
    assert stats.kstest(scores.ravel(), "norm").pvalue > 1e-3


def test_a_collapsed_slp_pickles():
    collapsed = collapse_latents(stage(sample_steps))
    copy = pickle.loads(pickle.dumps(collapsed))
    assert (copy.path, copy.treatments) == (collapsed.path, collapsed.treatments)


def test_a_site_that_cannot_be_collapsed_is_kept_or_refused():
    def program():
        means = sample("means", dist.Normal().expand([3]))
        parts = dist.MixtureSameFamily(dist.Categorical(np.ones(3) / 3), dist.Normal(means))
        sample("y", parts, observed=Y)

    slp = stage(program)
    assert collapse_latents(slp) is slp
    with pytest.raises(Unsuitable, match="'means' cannot be collapsed"):
        collapse_latents(slp, ["means"])


def test_collapsing_after_discrete_sites_are_summed_out():
    def program():
        sample_steps()
        sample("other", dist.Normal(sample("shift", dist.Bernoulli(0.3))), observed=0.2)

    actual = compute_log_likelihoods(collapse_latents(summed_out(stage(program))))[1]
    expected = compute_log_likelihoods(collapse_latents(stage(sample_steps)))[1]
    expected = expected + np.log(stats.norm.pdf(0.2, [0, 1]) @ [0.7, 0.3])
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_a_test_for_missing_data_is_kept():
    data = np.where(WEIGHTS > 1.5, np.nan, Y)

    def program(uses_mask):
        levels = sample("levels", dist.Normal(0.0, 2.0).expand([3]))
        squares = (data - levels[jnp.searchsorted(jnp.sort(sample_changes(2)), TIMES)]) ** 2
        kept = jnp.where(np.isnan(data), 0, squares).sum() if uses_mask else jnp.nansum(squares)
        factor("y", -0.5 * kept)

    masked, inspected = (collapse_latents(stage(program, flag)) for flag in (True, False))
    assert masked.treatments == {"levels": "integrated"}
    for slp in masked, inspected:
        assert np.isfinite(compute_log_likelihoods(slp)[1]).all()


def test_the_density_has_no_array_as_long_as_the_data():
    joint = collapse_latents(stage(sample_steps)).densities.joint
    assert max(node.size for node in ancestors(joint.outputs) if node.op) < len(TIMES) / 4


def test_gradient_equals_finite_differences():
    slp = collapse_latents(stage(sample_rates, 3))
    position = np.array([[0.3, -1.1, 0.9]])
    gradient = slp.densities.gradient(position, np.ones(1))[2][0]
    above, below = (sum(slp.densities.joint(position + h * np.eye(3))) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(gradient, (above - below) / 2e-6, rtol=1e-5)
