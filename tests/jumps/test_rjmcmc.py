"""Whole runs with derived jumps, against closed forms and enumeration."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from upix import dist, factor, model, sample
from upix.plugins.task import Task
from upix_jumps import RJMCMC, AutoJumps
from upix_methods import Thresholds
from upix_proposers import StartAt

Y = np.array([-2.1, -1.6, 0.3, 1.9, 2.4])


@model
def total(max_count=5):
    k = sample("k", dist.DiscreteUniform(1, max_count))
    sample("y", dist.Normal(sample("x", dist.Normal(jnp.zeros(k))).sum()), observed=3.0)


def compute_total_evidences(max_count=5):
    return stats.norm.pdf(3.0, 0, np.sqrt(np.arange(max_count) + 2)) / max_count


@model
def mixture():
    k = sample("k", dist.DiscreteUniform(1, 4))
    weights = sample("weights", dist.Dirichlet(jnp.full(k, 2.0)))
    means = sample("means", dist.Normal(jnp.zeros(k), 3.0))
    labels = sample("labels", dist.Categorical(weights).expand([len(Y)]))
    sample("y", dist.Normal(means[labels], 0.7), observed=Y)


def compute_mixture_evidences():
    def compute_log_joint(k, labels):
        counts = np.bincount(labels, minlength=k)
        prior = (special.gammaln(2 + counts) - special.gammaln(2)).sum()
        prior += special.gammaln(2 * k) - special.gammaln(2 * k + len(Y))
        covariance = 9.0 * np.equal.outer(labels, labels) + 0.49 * np.eye(len(Y))
        return prior + stats.multivariate_normal.logpdf(Y, cov=covariance)

    labelings = (itertools.product(range(k), repeat=len(Y)) for k in range(1, 5))
    sums = [
        np.exp([compute_log_joint(k, z) for z in own]).sum() for k, own in enumerate(labelings, 1)
    ]
    return np.array(sums) / 4


def assert_weights(result, evidences):
    """`evidences` are in the order of the paths. The least probable SLPs may have no draws."""
    slps = sorted(result.slps, key=lambda slp: slp.path)
    expected = evidences / evidences.sum()
    expected = expected[np.sort(np.argsort(-expected)[: len(slps)])]
    assert_within(expected.sum(), 1.0, 1 / result.effective_size)
    errors = np.sqrt(expected * (1 - expected) / result.effective_size)
    assert_within([slp.weight for slp in slps], expected, errors)


def infer(model, method="rjmcmc", **options):
    """An estimator makes the chains go on until log Z meets the tolerance."""
    return upix.infer(model, method=method, **{"tolerance": 0.03, "estimator": "bridge"} | options)


def test_a_count_of_terms():
    result = infer(total())
    assert_weights(result, compute_total_evidences())
    assert_evidence(result, np.log(compute_total_evidences().sum()))
    assert all(slp.diagnostics["jump_rate"] > 0.2 for slp in result.slps)


@pytest.mark.parametrize("reference", [True, False])
def test_a_mixture_whose_labels_are_summed_out(reference):
    result = infer(mixture(), RJMCMC(reference=reference))
    assert_evidence(result, np.log(compute_mixture_evidences().sum()))
    assert_weights(result, compute_mixture_evidences())
    assert result.slps[0].diagnostics["method"] == "rjmcmc"
    assert result.slps[0].draws("labels")[0].shape[1:] == Y.shape


def test_change_points_that_are_drawn_in_any_order():
    times = (np.arange(len(Y)) + 0.5) / len(Y)

    @model
    def layers():
        k = sample("k", dist.DiscreteUniform(1, 4))
        borders = sample("borders", dist.Uniform().expand([k]))
        levels = sample("levels", dist.Normal(jnp.zeros(k + 1), 2.0))
        sample("y", dist.Normal(levels[(times[:, None] > borders).sum(1)], 0.7), observed=Y)

    def compute_joint(gaps):
        layer = (np.arange(len(Y))[:, None] >= gaps).sum(1)
        covariance = 4.0 * np.equal.outer(layer, layer) + 0.49 * np.eye(len(Y))
        widths = np.diff([0, *times, 1])
        return widths[list(gaps)].prod() * stats.multivariate_normal.pdf(Y, cov=covariance)

    gap_choices = (itertools.product(range(len(Y) + 1), repeat=k) for k in range(1, 5))
    expected = np.array([sum(map(compute_joint, gaps)) for gaps in gap_choices]) / 4
    result = infer(layers())
    assert_weights(result, expected)
    borders, weights = next(slp for slp in result.slps if slp.path == (3,)).draws("borders")
    error = 0.5 / np.sqrt(result.effective_size * result.pmf("k")[3])
    assert_within(weights @ (borders[:, 0] < borders[:, 1]), 0.5, error)


def compute_cluster_terms(means):
    """Likelihood terms that need one component near each of -4, 0 and 4, in any order."""
    return dist.Normal(means[:, None], 0.3).log_prob(np.array([-4.0, 0.0, 4.0]))


def compute_cluster_evidences(scales):
    def compute_joint(k, labels):
        covariance = np.equal.outer(labels, labels) * np.take(scales, labels) ** 2
        return stats.multivariate_normal.pdf([-4, 0, 4], cov=covariance + 0.09 * np.eye(3)) / k**3

    counts = range(1, len(scales) + 1)
    sums = [sum(compute_joint(k, z) for z in itertools.product(range(k), repeat=3)) for k in counts]
    return np.array(sums) / len(scales)


@pytest.mark.parametrize(
    "scales", [[3.0] * 5, [3.0, 2.0, 4.0, 5.0]], ids=["exchangeable", "not exchangeable"]
)
def test_components_that_are_separate_sites(scales):
    @model
    def named():
        k = sample("k", dist.DiscreteUniform(1, len(scales)))
        means = jnp.stack([sample(f"x_{i}", dist.Normal(0.0, scales[i])) for i in range(k)])
        factor("y", jax.nn.logsumexp(compute_cluster_terms(means), axis=0).sum() - 3 * jnp.log(k))

    result, expected = infer(named()), compute_cluster_evidences(scales)
    assert_pmf(result, "k", dict(enumerate(expected / expected.sum(), 1)), 0.03)
    assert_evidence(result, np.log(expected.sum()))


@model
def large_mixture():
    k = sample("extra", dist.Binomial(7, 0.9)) + 1
    means = sample("means", dist.Normal(jnp.zeros(k), 3.0))
    factor("y", jax.nn.logsumexp(compute_cluster_terms(means), axis=0).sum() - 3 * jnp.log(k))


def test_a_loop_whose_next_name_is_drawn_after_it():
    @model
    def chain():
        k = sample("k", dist.DiscreteUniform(1, 3))
        parts = [sample(f"x_{i}", dist.Normal()) for i in range(k)]
        sample("y", dist.Normal(sum(parts) + sample(f"x_{k}", dist.Normal())), observed=3.0)

    result = infer(chain())
    assert_weights(result, compute_total_evidences(4)[1:])


def test_the_default_hands_a_large_mixture_to_the_chains():
    method = AutoJumps(Thresholds(min_prior_ess=1e9))
    result = upix.infer(large_mixture(), method=method, tolerance=0.03)
    expected = 8 * compute_cluster_evidences([3.0] * 8) * stats.binom.pmf(range(8), 7, 0.9)
    assert all(slp.diagnostics["method"] == "rjmcmc" for slp in result.slps[:4])
    assert_pmf(result, "extra", dict(enumerate(expected / expected.sum())), 0.03)
    assert_evidence(result, np.log(expected.sum()))


def test_arrays_whose_elements_change_their_meaning():
    """Each count has knots of its own, so all jumps propose points far from the posterior."""
    x = np.linspace(0, 1, 60)
    y = 3 * np.sin(7 * x) + np.random.default_rng(0).normal(0, 0.5, len(x))

    def create_hat_basis(count):
        return np.maximum(0, 1 - abs(x[:, None] * (count - 1) - np.arange(count)))

    @model
    def spline():
        count = int(sample("count", dist.DiscreteUniform(4, 8)))
        coefficients = sample("coefficients", dist.Normal(jnp.zeros(count), 5.0))
        sample("y", dist.Normal(create_hat_basis(count) @ coefficients, 0.5), observed=y)

    covariances = (
        25 * create_hat_basis(k) @ create_hat_basis(k).T + np.eye(len(x)) / 4 for k in range(4, 9)
    )
    expected = np.array([stats.multivariate_normal.pdf(y, cov=c) for c in covariances]) / 5
    result = infer(spline())
    assert_pmf(result, "count", dict(enumerate(expected / expected.sum(), 4)), 0.03)
    assert_evidence(result, np.log(expected.sum()))


def test_a_guard_on_a_continuous_value_beside_a_count():
    @model
    def halves():
        x = sample("x", dist.Normal())
        k = sample("k", dist.DiscreteUniform(1, 2))
        scale = 1.0 if x > 0 else 2.0
        parts = sample("parts", dist.Normal(jnp.zeros(k), scale))
        sample("y", dist.Normal(parts.sum()), observed=2.5)
        return x > 0

    result = infer(halves())
    joint = stats.norm.pdf(2.5, 0, np.sqrt(1 + np.outer([4.0, 1.0], [1, 2]))) / 4
    assert_pmf(result, "return", dict(enumerate(joint.sum(1) / joint.sum())), 0.03)
    assert_pmf(result, "k", dict(enumerate(joint.sum(0) / joint.sum(), 1)), 0.03)
    assert_evidence(result, np.log(joint.sum()))


def test_a_discrete_site_on_one_branch():
    @model
    def switches():
        level = sample("base", dist.Normal())
        if sample("a", dist.Bernoulli(0.5)):
            level += sample("slope", dist.Normal(0.0, 2.0))
        if sample("b", dist.Bernoulli(0.5)):
            level += sample("count", dist.Poisson(1.5))
        sample("y", dist.Normal(level), observed=3.0)

    counts = np.arange(40)
    shifts = (counts == 0, stats.poisson.pmf(counts, 1.5))
    expected = [p @ stats.norm.pdf(3.0, counts, np.sqrt(v)) for v in (2, 6) for p in shifts]
    assert_weights(infer(switches()), np.array(expected))


def test_a_checkpoint_holds_the_chains(tmp_path, monkeypatch):
    def infer_weights():
        options = {"tolerance": 0.03, "executor": "serial", "checkpoint": tmp_path / "run"}
        return [slp.weight for slp in upix.infer(mixture(), method="rjmcmc", **options).slps]

    first = infer_weights()
    monkeypatch.setattr(Task, "__call__", None)
    assert infer_weights() == first


def test_tasks_give_the_same_answer_after_pickling(monkeypatch):
    def infer_weights():
        result = upix.infer(total(3), method="rjmcmc", tolerance=0.05, executor="serial")
        return [slp.weight for slp in result.slps]

    expected, call = infer_weights(), Task.__call__
    monkeypatch.setattr(Task, "__call__", lambda task: call(pickle.loads(pickle.dumps(task))))
    assert infer_weights() == expected


def test_the_requested_sweeps_are_run():
    result = upix.infer(total(3), method=RJMCMC(sweeps=150), tolerance=0.1)
    assert result.slps[0].diagnostics["sweeps"] >= 150


def test_a_kernel_joins_the_derived_moves():
    assert_weights(infer(total(3), kernel="auto", estimator=None), compute_total_evidences(3))


def test_a_support_that_depends_on_the_count():
    @model
    def nested():
        k = sample("k", dist.DiscreteUniform(1, 6))
        x = sample("x", dist.Cauchy(jnp.zeros(k)))
        index = sample("index", dist.DiscreteUniform(0, k - 1))
        factor("tilt", jnp.where(x[index] > 0, 0.3 * int(index), -jnp.inf) - 0.2 * k)

    k, index = np.arange(1, 7)[:, None], np.arange(6)
    joint = (index < k) * np.exp(0.3 * index - 0.2 * k) / (12 * k)
    result = infer(nested(), tolerance=0.05)
    assert_pmf(result, "index", dict(enumerate(joint.sum(0) / joint.sum())), 0.05)
    assert_evidence(result, np.log(joint.sum()))


def test_a_second_mode_at_a_distant_count():
    @model
    def two_modes():
        k = sample("k", dist.DiscreteUniform(1, 20))
        sample("x", dist.Laplace(jnp.zeros(k)))
        factor("modes", jnp.logaddexp(-2.0 * (k - 2) ** 2, 2.0 - 2.0 * (k - 18) ** 2))

    k = np.arange(1, 21)
    joint = (np.exp(-2.0 * (k - 2) ** 2) + np.exp(2.0 - 2.0 * (k - 18) ** 2)) / 20
    assert_evidence(infer(two_modes(), tolerance=0.1), np.log(joint.sum()))


def test_a_prior_that_depends_on_the_path():
    @model
    def shifted():
        k = sample("k", dist.DiscreteUniform(1, 3))
        sample("x", dist.Laplace(jnp.zeros(k)))
        sample("t", dist.Laplace(100.0 * int(k)))

    assert_weights(infer(shifted(), tolerance=0.05), np.ones(3))


def test_a_length_that_follows_two_counts():
    @model
    def summed():
        a, b = (int(sample(name, dist.DiscreteUniform(1, 3))) for name in "ab")
        sample("x", dist.Laplace(jnp.zeros(a + b)))
        factor("size", 0.5 * (a + b))

    assert_evidence(infer(summed(), tolerance=0.1), 2 * np.log(np.exp([0.5, 1.0, 1.5]).mean()))


def test_an_invalid_parameter_in_one_slp_is_an_error():
    @model
    def invalid():
        k = sample("k", dist.DiscreteUniform(1, 8))
        x = sample("x", dist.Laplace(jnp.zeros(k)))
        sample("y", dist.Normal(x[0], -1.0 if k == 7 else 1.0), observed=0.5)

    with pytest.raises(upix.ModelError, match="scale"):
        infer(invalid())


def test_chains_start_at_the_given_count():
    """No move crosses the impossible counts between the prior's mass and the posterior's."""

    @model
    def distant():
        k = sample("k", dist.Poisson(3.0))
        x = sample("x", dist.Cauchy(jnp.zeros(k)))
        factor("size", jnp.where((k >= 36) & (x > -1e9).all(), 0.0, -jnp.inf))

    result = infer(distant(), proposer=StartAt({"k": 36}), tolerance=0.05)
    assert_evidence(result, stats.poisson.logsf(35, 3.0))


@pytest.mark.parametrize("options", [{"chains": 8}, {"sweeps": -1}, {"moves": [print]}])
def test_invalid_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        RJMCMC(**options)


@pytest.mark.slow
def test_stated_errors_match_the_variance_over_seeds():
    expected, z_scores = compute_mixture_evidences() / compute_mixture_evidences().sum(), []
    for seed in range(30):
        result = upix.infer(mixture(), method="rjmcmc", tolerance=0.02, seed=seed)
        slps = sorted(result.slps, key=lambda slp: slp.path)[-3:]
        z_scores.append(
            [(s.weight - p) / s.weight_se for s, p in zip(slps, expected[1:], strict=True)]
        )
    assert_within(np.mean(z_scores, axis=0), 0.0, 30**-0.5)
    assert_within(np.std(z_scores, axis=0), 1.0, 60**-0.5)
