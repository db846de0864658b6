"""BlackJAX's samplers, against a closed form over three SLPs of different sizes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from upix import dist, factor, model, sample

pytest.importorskip("upix_blackjax")

from blackjax.mcmc import nuts

from upix_blackjax import NUTS, Nested, host_callback
from upix_blackjax.keys import create_key
from upix_mcmc import MCMC

TOLERANCE = 0.02
LOG_EVIDENCES = stats.norm.logpdf(3.0, 0, np.sqrt(np.arange(1, 4) + 0.25)) - np.log(3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@model
def random_sum():
    count = int(sample("count", dist.DiscreteUniform(1, 3)))
    parts = sample("parts", dist.Normal(0.0, 1.0).expand((count,)))
    sample("total", dist.Normal(parts.sum(), 0.5), observed=3.0)


def assert_random_sum(result):
    assert_evidence(result, special.logsumexp(LOG_EVIDENCES))
    assert_pmf(result, "count", dict(enumerate(special.softmax(LOG_EVIDENCES), 1)), TOLERANCE)
    for slp in result.slps[:2]:
        variance, size = slp.draws("parts")[0].shape[1] + 0.25, slp.diagnostics["effective_size"]
        assert_within(slp.mean("parts"), 3 / variance, size**-0.5)
        assert_within(slp.sd("parts"), np.sqrt(1 - 1 / variance), size**-0.5)


@pytest.mark.parametrize("kernel", ["nuts", slow("mala"), slow("mclmc"), slow("slice")])
def test_one_compiled_sampler_recovers_every_slp(kernel, monkeypatch):
    keys, compiled = set(), host_callback.compiled
    monkeypatch.setattr(
        host_callback, "compiled", lambda key, *a, **k: keys.add(key) or compiled(key, *a, **k)
    )
    options = {"tolerance": TOLERANCE, "executor": "serial"}
    assert_random_sum(upix.infer(random_sum(), method="mcmc", kernel=kernel, **options))
    assert len(keys) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["nuts", "mala", "mclmc", "slice"])
def test_long_chains_compiled_with_their_density(kernel):
    method = MCMC(kernel, chains=4, steps=30_000)
    assert_random_sum(upix.infer(random_sum(), method=method, tolerance=TOLERANCE))


def test_nuts_separates_path_exits_from_divergences_and_leaves_discrete_sites_to_gibbs():
    @model
    def positive():
        x = sample("x", dist.Normal(0.0, 1.0))
        factor("positive", jnp.where(x > 0, 0.0, -jnp.inf))
        sample("count", dist.Poisson(2.0))

    result = upix.infer(positive(), method="mcmc", kernel=NUTS(), tolerance=TOLERANCE)
    assert result.slps[0].diagnostics["path_exits"] > 0.2
    assert result.slps[0].diagnostics["divergences"] == 0
    assert_within(result.mean("x"), np.sqrt(2 / np.pi), 0.61 * 2 * TOLERANCE)
    assert_within(result.mean("count"), 2.0, np.sqrt(2) * 2 * TOLERANCE)


@pytest.mark.slow
def test_nested_sampling_recovers_every_slp():
    assert_random_sum(
        upix.infer(random_sum(), method="mcmc", estimator="nested", tolerance=TOLERANCE)
    )


@pytest.mark.slow
def test_nested_sampling_on_plateaus_in_a_rare_region():
    @model
    def plateaus():
        x, count = sample("x", dist.Normal(0.0, 1.0)), sample("count", dist.Poisson(2.0))
        factor("steps", jnp.where(x > 4.5, jnp.where(count > 2, 2.0, 0.0), -jnp.inf))

    result = upix.infer(plateaus(), method="mcmc", estimator=Nested(), tolerance=TOLERANCE)
    assert_evidence(result, stats.norm.logsf(4.5) + np.log1p(np.expm1(2) * stats.poisson.sf(2, 2)))


@pytest.mark.slow
def test_nuts_ends_every_trajectory_on_a_normal_within_one_period():
    def count_leapfrog_steps(key, size):
        def log_density(x):
            return -(x**2).sum() / 2

        start = nuts.init(jax.random.normal(key, (30,)), log_density)
        return nuts.build_kernel()(key, start, log_density, size, jnp.ones(30))[
            1
        ].num_integration_steps

    keys, tuned = jax.random.split(jax.random.key(0), 32), np.linspace(0.15, 1.3, 47)
    sizes = NUTS().freeze_step_size(tuned)
    counts = jax.vmap(jax.vmap(count_leapfrog_steps, (0, None)), (None, 0))(keys, sizes)
    assert np.all(counts.max(axis=1) * sizes < 2 * np.pi)
    assert np.all((sizes > 0.7 * tuned) & (sizes < 1.001 * tuned))


def test_an_error_in_the_density_keeps_its_type():
    def callback(rows):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        host_callback.run_with_callback(
            "fails", lambda call_host, x: call_host(x, 1), callback, np.zeros(2)
        )


def test_keys_give_independent_normals():
    def draw(key_data):
        key = create_key(key_data)
        split = jax.vmap(jax.random.normal)(jax.random.split(key, 4000))
        folded = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i)))(jnp.arange(4000))
        return split, folded, jax.random.normal(key, (4000,))

    with jax.enable_x64(True):
        drawn = np.array(jax.jit(draw)(np.zeros(2, np.uint32)))
    assert all(stats.kstest(x, "norm").pvalue > 1e-4 for x in drawn)
    assert_within(np.corrcoef(drawn), np.eye(3), 4000**-0.5)


def test_the_entry_point_does_not_import_blackjax():
    code = "import sys, upix_blackjax.plugin; sys.exit('blackjax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
