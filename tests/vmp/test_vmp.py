"""VMP against closed forms: exact where the posterior factorizes, a lower bound elsewhere."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import upix
from upix import dist, model, plate, sample
from upix_vmp import VMP, cavi, marginal

Y = np.random.default_rng(0).normal(2.0, 0.5, 40)


def run_vmp(function, *arguments, **options):
    return upix.infer(model(function)(*arguments), **({"method": "vmp"} | options))


def get_params(result, name):
    return result.slps[0].diagnostics["marginals"][name]


def gaussian(looped=False):
    precision = sample("precision", dist.Gamma(2.0, 3.0))
    mean = sample("mean", dist.Normal(0.0, 10.0 / jnp.sqrt(precision)))
    for index, y in enumerate(Y if looped else [Y]):
        sample(f"y_{index}", dist.Normal(mean, precision**-0.5), observed=y)


@pytest.mark.parametrize("looped", [False, True])
def test_mean_and_precision_reach_the_known_fixed_point(looped):
    result = run_vmp(gaussian, looped)
    n, weight = len(Y), len(Y) + 0.01
    shape = 2 + n / 2
    rate = 3 + (n * Y.var() + 0.01 * n * Y.mean() ** 2 / weight) / 2
    assert get_params(result, "mean")["loc"] == pytest.approx(Y.sum() / weight)
    assert get_params(result, "mean")["scale"] ** -2 == pytest.approx(weight * shape / rate, 1e-4)
    assert get_params(result, "precision")["concentration"] == pytest.approx(shape + 0.5)
    assert marginal(result, "precision").mean == pytest.approx(shape / rate, 1e-4)
    assert result.mean("precision") == pytest.approx(shape / rate, 1e-3)
    log_z = special.gammaln(shape) - shape * np.log(rate) + 2 * np.log(3)
    log_z += np.log(0.01 / weight) / 2 - n / 2 * np.log(2 * np.pi)
    # The KL divergence of the mean-field optimum from a normal-gamma is about 1 / (4 shape).
    assert log_z - result.log_evidence == pytest.approx(1 / (4 * shape), 0.05)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(1, 3))
def test_linear_gaussian_models_are_exact(seed, columns):
    rng = np.random.default_rng(seed)
    design, y, group = rng.normal(size=(7, columns)), rng.normal(size=7), rng.integers(3, size=7)

    def regression():
        slopes = sample("slopes", dist.Normal(jnp.zeros(columns), 2.0).to_event(1))
        with plate("groups", 3):
            offsets = sample("offsets", dist.Normal(slopes.sum() / 2, 1.0))
        sample("y", dist.Normal(design @ slopes - offsets[group] + 1, 0.5), observed=y)

    result = run_vmp(regression)
    loading, one_hot = design - 0.5, np.eye(3)[group]
    covariance = 4 * loading @ loading.T + one_hot @ one_hot.T + np.eye(7) / 4
    assert result.log_evidence == pytest.approx(
        stats.multivariate_normal(np.ones(7), covariance).logpdf(y)
    )
    gain = 4 * loading.T @ np.linalg.inv(covariance)
    assert result.mean("slopes") == pytest.approx(gain @ (y - 1))
    assert result.sd("slopes") == pytest.approx(np.sqrt(4 - 4 * np.diag(gain @ loading)), 0.03)


def test_independent_conjugate_pairs_are_exact():
    flips, rolls, counts = np.array([1, 0, 1, 1]), np.array([0, 2, 2, 1, 2]), np.array([3, 0, 5])

    def pairs():
        bias = sample("bias", dist.Beta(2.0, 3.0))
        sample("flips", dist.Bernoulli(bias), observed=flips)
        sample("misses", dist.Binomial(5, 1 - bias), observed=1)
        die = sample("die", dist.Dirichlet(jnp.ones(3)))
        sample("rolls", dist.Categorical(die), observed=rolls)
        rate = sample("rate", dist.Exponential(0.5))
        sample("counts", dist.Poisson(2 * rate), observed=counts)
        variance = sample("variance", dist.InverseGamma(3.0, 2.0))
        sample("y", dist.Normal(0.0, jnp.sqrt(variance)), observed=1.5)

    result = run_vmp(pairs)
    log_z = special.betaln(9, 5) - special.betaln(2, 3) + np.log(5)
    log_z += special.gammaln([2, 2, 4]).sum() - special.gammaln(8) + np.log(2)
    log_z += np.log(0.5 * 2**8 / 6.5**9) + special.gammaln(9) - special.gammaln(counts + 1).sum()
    log_z += stats.t(6, scale=np.sqrt(2 / 3)).logpdf(1.5)
    assert result.log_evidence == pytest.approx(log_z)
    assert get_params(result, "die")["concentration"] == pytest.approx([2, 2, 4])
    assert result.quantile("bias", 0.1) == pytest.approx(stats.beta(9, 5).ppf(0.1), 1e-3)
    assert result.mean("rate") == pytest.approx(9 / 6.5, 1e-3)
    assert result.quantile("variance", 0.5) == pytest.approx(
        stats.invgamma(3.5, scale=3.125).median(), 1e-3
    )


def test_masks_scales_and_correlated_priors_are_applied():
    covariance = np.array([[2.0, 1.0], [1.0, 2.0]])

    def partial():
        x = sample("x", dist.MultivariateNormal(np.zeros(2), covariance))
        with numpyro.handlers.scale(scale=2.0):
            sample("y", dist.Normal(x, 1.0).mask(np.array([True, False])), observed=[1.0, np.nan])

    assert run_vmp(partial).mean("x") == pytest.approx([0.8, 0.4])


def test_separated_mixture_gives_evidence_of_one_labelling():
    rng = np.random.default_rng(1)
    labels = np.repeat([0, 1, 2], [30, 20, 10])
    y = rng.normal(np.array([-10.0, 0.0, 12.0])[labels])

    def mixture(observed):
        weights = sample("weights", dist.Dirichlet(jnp.ones(3)))
        with plate("components", 3):
            means = sample("means", dist.Normal(0.0, 10.0))
            precisions = sample("precisions", dist.Gamma(2.0, 2.0))
        with plate("points", len(y)):
            z = sample("z", dist.Categorical(weights), observed=observed)
            sample("y", dist.Normal(means[z], 1 / jnp.sqrt(precisions[z])), observed=y)

    result = run_vmp(mixture, None)
    assert result.log_evidence == pytest.approx(run_vmp(mixture, labels).log_evidence, abs=1e-3)
    assert np.sort(result.mean("means")) == pytest.approx(
        [y[labels == k].mean() for k in range(3)], abs=0.03
    )


def test_hmm_reaches_mean_field_optimum():
    transitions, y = np.array([[0.7, 0.3], [0.2, 0.8]]), [0.1, 1.2, 0.4, 0.9, -0.3]

    def chain():
        state = 0
        for t, value in enumerate(y):
            state = sample(f"z_{t}", dist.Categorical(jnp.asarray(transitions)[state]))
            sample(f"y_{t}", dist.Normal(state * 1.0, 0.7), observed=value)

    result = run_vmp(chain)
    paths = np.array(list(itertools.product([0, 1], repeat=5)))
    joint = np.log(transitions[np.c_[0 * paths[:, 0], paths[:, :-1]], paths]).sum(axis=1)
    joint += stats.norm(paths, 0.7).logpdf(y).sum(axis=1)
    ones = np.array([result.pmf(f"z_{t}")[1] for t in range(5)])
    probs = np.where(paths, ones, 1 - ones)
    q = probs.prod(axis=1)
    assert result.log_evidence == pytest.approx(q @ (joint - np.log(q)))
    optimum = special.expit((q * joint) @ ((2 * paths - 1) / probs))
    assert ones == pytest.approx(optimum, abs=1e-4)


def test_slps_are_weighted_by_elbo():
    def choice():
        if sample("fair", dist.Bernoulli(0.5)):
            sample("heads", dist.Binomial(10, 0.5), observed=8)
        else:
            sample("heads", dist.Binomial(10, sample("bias", dist.Beta(1.0, 1.0))), observed=8)

    fair = stats.binom(10, 0.5).pmf(8)
    assert run_vmp(choice).pmf("fair")[1] == pytest.approx(fair / (fair + 1 / 11))


def test_large_hierarchy_has_exact_means():
    y = np.random.default_rng(2).normal(0.3, 1.0, 3000)

    def hierarchy():
        shared = sample("shared", dist.Normal(0.0, 1.0))
        sample("y", dist.Normal(sample("x", dist.Normal(shared, 1.0).expand([3000]))), observed=y)

    assert run_vmp(hierarchy).mean("shared") == pytest.approx(y.sum() / 3002)


NORMAL, GAMMA = dist.Normal(), dist.Gamma(2.0, 2.0)


@pytest.mark.parametrize(
    ("prior", "likelihood", "message"),
    [
        (dist.HalfNormal(), lambda x: dist.Normal(0.0, x), "'x'.*HalfNormal"),
        (dist.Poisson(2.0), lambda x: dist.Normal(x * 1.0), "'x'.*range"),
        (GAMMA, lambda x: dist.Normal(0.0, x), "'y_5'.*'x'"),
        (GAMMA, lambda x: dist.Normal(x), "'y_5'.*'x'"),
        (GAMMA, lambda x: dist.Gamma(x, 1.0), "'y_5'.*'x'"),
        (NORMAL, lambda x: dist.Normal(x * x), "'y_5'.*'x'"),
        (NORMAL, lambda x: dist.Normal(0.0, jnp.abs(x) ** -0.5), "'y_5'.*'x'"),
        (NORMAL, lambda x: dist.Bernoulli(logits=x), "'y_5'.*'x'"),
        (dist.Beta(1.0, 1.0), lambda x: dist.Bernoulli(x / 2), "'y_5'.*'x'"),
        (NORMAL, lambda x: dist.Normal(1.0 if x > 0 else 0.0), "branches on 'x'"),
    ],
)
def test_non_conjugate_site_is_named_in_error(prior, likelihood, message):
    def non_conjugate():
        x = sample("x", prior)
        for index in range(7):
            sample(f"y_{index}", likelihood(x) if index == 5 else NORMAL, observed=1.0)

    with pytest.raises(upix.ModelError, match=f"(?s){message}.*test_vmp.py"):
        run_vmp(non_conjugate)


def test_data_outside_support_raise():
    def counts():
        sample("y", dist.Poisson(sample("rate", GAMMA)), observed=np.array([1.0, 2.5]))

    with pytest.raises(upix.ModelError, match="'y' are outside its support"):
        run_vmp(counts)


def test_non_convergence_is_reported():
    assert "max_sweeps" in run_vmp(gaussian, method=VMP(max_sweeps=2)).slps[0].doubts[-1]


@settings(max_examples=4, derandomize=True, deadline=None)
@given(seed=st.integers(0, 100))
def test_extrapolation_and_dense_algebra_reach_the_optimum_of_plain_sweeps(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(rng.choice([-1.5, 1.5], 100))

    def mixture():
        weights = sample("weights", dist.Dirichlet(np.ones(2)))
        means = sample("means", dist.Normal(np.array([-1.0, 1.0]), 0.5))
        scale = sample("precision", dist.Gamma(10.0, 10.0)) ** -0.5
        with plate("points", len(y)):
            label = sample("label", dist.Categorical(weights))
            sample("y", dist.Normal(means[label], scale), observed=y)

    def get_diagnostics():
        return run_vmp(mixture, method=VMP(starts=1), tolerance=0.1).slps[0].diagnostics

    accelerated = get_diagnostics()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cavi, "_SPARSE_COST", 0)
        patch.setattr(cavi.CAVI, "extrapolate", lambda self, fit, iterates: fit)
        plain = get_diagnostics()
    assert accelerated["elbo"] == pytest.approx(plain["elbo"], abs=1e-6)
    assert accelerated["sweeps"] < plain["sweeps"]
