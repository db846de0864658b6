"""Method "vi" against closed forms."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.distributions import constraints
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from closed_forms import KINKED_LOG_EVIDENCES, check_polynomial, create_polynomial, kinked
from upix import dist, factor, model, sample
from upix.api import Registry, Request, Task
from upix_estimators import WeightedSample
from upix_vi import VI, VIDCC, Flow, elbo_weights, param
from upix_vi.evidence import ELBOEstimate, estimate_evidence_with_tail


@pytest.mark.parametrize(
    "method",
    [
        "vi",
        VI(guide="meanfield"),
        VI(
            optimiser=optax.chain(
                optax.clip(1.0), optax.adam(optax.exponential_decay(0.1, 50, 0.5))
            )
        ),
        VI(restarts=1, draws_per_step=1),
    ],
)
def test_regression_of_unknown_degree(method):
    check_polynomial(upix.infer(create_polynomial(), method=method))


OPTIMISERS = {
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15)),
    "polyak_sgd": optax.polyak_sgd(0.1),
    "reduce_on_plateau": optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau(0.8)),
    "noisy_sgd": optax.noisy_sgd(0.05, key=0),
    "lookahead": optax.lookahead(optax.adam(0.1), 3, 0.5),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_kind_of_optimiser_closes_the_gap_of_a_mean_field_guide(name):
    result = upix.infer(correlated(), method=VI(optimiser=OPTIMISERS[name]), tolerance=0.03)
    assert_evidence(result, 0.0)
    assert result.slps[0].diagnostics["elbo"] > np.log(1 - 0.9**2) / 4


@pytest.mark.slow
def test_a_line_search_works_on_a_truncated_guide():
    result = upix.infer(kinked(), method=VI(optimiser=optax.lbfgs()), tolerance=0.03)
    assert_evidence(result, special.logsumexp(list(KINKED_LOG_EVIDENCES.values())))


def test_a_full_rank_guide_closes_the_gap_on_a_gaussian_posterior():
    result = upix.infer(create_polynomial(), method="vi", estimator="elbo")
    for slp in result.slps:
        assert slp.log_evidence == slp.diagnostics["elbo"]
        assert abs(slp.diagnostics["importance_log_evidence"] - slp.log_evidence) < 0.02
    np.testing.assert_allclose(elbo_weights(result), [slp.weight for slp in result.slps])


@model
def correlated():
    covariance = np.array([[1.0, 0.9], [0.9, 1.0]])
    sample("x", dist.MultivariateNormal(jnp.zeros(2), covariance))


def test_a_mean_field_elbo_has_its_known_gap_and_the_evidence_has_none():
    result = upix.infer(correlated(), method=VI(guide="meanfield"))
    diagnostics = result.slps[0].diagnostics
    # The 0.02 is the rise at which training stops.
    assert_within(diagnostics["elbo"], np.log(1 - 0.9**2) / 2, diagnostics["elbo_se"] + 0.02)
    assert_evidence(result, 0.0)


def test_a_guide_is_truncated_to_its_path():
    for slp in upix.infer(kinked(), method="vi").slps:
        expected, diagnostics = KINKED_LOG_EVIDENCES[slp.path], slp.diagnostics
        assert_within(slp.log_evidence, expected, slp.log_evidence_se)
        # The posterior is a truncated normal, which the truncated guide can match.
        assert_within(diagnostics["elbo"], expected, diagnostics["elbo_se"] + 0.02)
        assert diagnostics["guide_inside"] < 0.9
        assert np.all((slp.draws("x")[0] > 0) == slp.path[0])


def test_the_pedestrian_agrees_with_forward_simulation():
    @model
    def walk():
        position, walked, steps = sample("start", dist.Uniform(0.0, 3.0)), 0.0, 0
        while (position > 0) & (walked < 10):
            steps += 1
            stride = sample(f"step_{steps}", dist.Uniform(-1.0, 1.0))
            position, walked = position + stride, walked + jnp.abs(stride)
        sample("obs", dist.Normal(walked, 0.1), observed=1.1)

    rng = np.random.default_rng(0)
    strides = rng.uniform(-1, 1, (400_000, 3))
    has_returned = rng.uniform(0, 3, (len(strides), 1)) + strides.cumsum(axis=1) <= 0
    terms = (
        stats.norm.pdf(1.1, abs(strides).cumsum(axis=1), 0.1)
        * has_returned
        * (has_returned.cumsum(axis=1) == 1)
    )
    with pytest.warns(upix.ConvergenceWarning, match="max_slps"):
        result = upix.infer(walk(), method="vi", tolerance=0.02, max_slps=3)
    for steps, column in enumerate(terms.T, 1):
        (slp,) = (slp for slp in result.slps if len(slp.path) == steps + 1)
        error = np.hypot(slp.log_evidence_se, stats.sem(column) / column.mean())
        assert_within(slp.log_evidence, np.log(column.mean()), error)
        assert -np.inf < slp.diagnostics["elbo"] < slp.log_evidence


def test_modes_that_other_restarts_find_are_counted():
    @model
    def squared():
        x = sample("x", dist.Normal(0.0, 3.0))
        factor("modes", jnp.logaddexp(*(dist.Normal(m, 0.2).log_prob(x) for m in (-3.0, 3.0))))

    result = upix.infer(squared(), method="vi")
    assert_evidence(result, np.log(2) + stats.norm.logpdf(3, 0, np.hypot(3, 0.2)))
    values, weights = result.draws("x")
    assert_within(weights @ (values > 0), 0.5, 0.01)


def test_a_posterior_far_narrower_than_its_prior():
    @model
    def sharp():
        sample("y", dist.Normal(sample("x", dist.Normal(jnp.zeros(5), 1e3)), 1e-3), observed=700.0)

    assert_evidence(upix.infer(sharp(), method="vi"), 5 * stats.norm.logpdf(700, 0, 1e3))


@model
def banana():
    sample("b", dist.Normal(sample("a", dist.Normal(0.0, 1.0)) ** 2, 0.5))


@pytest.mark.parametrize("seed", range(3))
def test_the_mixture_that_replaces_a_guide_is_efficient_in_twenty_dimensions(seed):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 20))
    y = x @ rng.normal(size=20) + 0.3 * rng.normal(size=60)

    @model
    def regression():
        slopes = sample("slopes", dist.Normal(0, 1).expand([20]))
        sample("y", dist.Normal(x @ slopes, 0.3), observed=y)

    slp, method, state = Registry(regression()).follow(()), VI(guide="meanfield"), None
    for visit, effort in enumerate([0.0, 5e7]):
        outcome = Task(method, slp, state, Request((seed, visit), 0.02, effort=effort))()
        state, estimate = outcome.state, outcome.estimate
    assert estimate.effective_size > state.mixture_sample.count / 4 > 0
    expected = stats.multivariate_normal(cov=x @ x.T + 0.09 * np.eye(60)).logpdf(y)
    assert_within(estimate.log_evidence, expected, estimate.log_evidence_se)


def test_intervals_hold_where_the_weights_have_a_heavy_tail():
    # The weights are U^(-1/2) / 2, with a mean of one and a Pareto shape of 1/2.
    rng, count = np.random.default_rng(0), 1000
    scores = []
    for _ in range(count):
        log_weights = rng.exponential(size=1024) / 2 - np.log(2)
        evidence = estimate_evidence_with_tail(WeightedSample().extend({}, log_weights, rng))
        scores.append(evidence.log_evidence / evidence.log_evidence_se)
    assert_within(np.mean(np.abs(scores) < 1.96), 0.95, np.sqrt(0.95 * 0.05 / count))


def test_a_flow_gives_the_evidence():
    method = VI(guide=Flow(layers=2, width=4), restarts=1, steps=30)
    assert_evidence(upix.infer(banana(), method=method, tolerance=0.05), 0.0)


@pytest.mark.slow
def test_a_flow_fits_a_curve_that_no_gaussian_can():
    flow, gaussian = (
        upix.infer(banana(), method=VI(guide=guide, steps=steps, draws_per_step=16), tolerance=0.05)
        for guide, steps in ((Flow(layers=2, width=8), 600), ("fullrank", 100))
    )
    assert flow.slps[0].diagnostics["elbo"] > gaussian.slps[0].diagnostics["elbo"] / 2
    assert_evidence(flow, 0.0)


@model
def rates(count):
    shape = 5.0 if sample("busy", dist.Bernoulli(0.5)) else 2.0
    sample("count", dist.Poisson(sample("rate", dist.Gamma(shape, 1.0))), observed=count)


def test_a_guide_written_as_a_program():
    def guide(count):
        centre = param("centre", 1.0 if sample("busy", dist.Bernoulli(0.5)) else 0.0)
        sample(
            "rate", dist.LogNormal(centre, param("spread", 1.0, constraint=constraints.positive))
        )

    class Config(VIDCC):
        def get_guide(self, slp):
            return guide

    result = Config(rates(4), restarts=2, tolerance=0.02).run(0)
    logs = stats.nbinom.logpmf(4, [2, 5], 0.5) - np.log(2)
    assert_evidence(result, special.logsumexp(logs))
    for slp in result.slps:
        assert_within(slp.diagnostics["elbo"], logs[slp.path[0]], slp.diagnostics["elbo_se"] + 0.02)


@pytest.mark.slow
def test_a_guide_with_too_small_a_support_does_not_shrink_the_evidence():
    @model
    def plain():
        sample("x", dist.Normal(0.0, 1.0))

    def half():
        sample("x", dist.HalfNormal(param("scale", 1.0, constraint=constraints.positive)))

    assert_evidence(upix.infer(plain(), method=VI(guide=half, restarts=1)), 0.0)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda count: param("a", 0.0), "does not sample site 'rate'"),
        (lambda count: sample("rat", dist.Exponential(1.0)), "samples 'rat'"),
        (lambda count: sample("rate", dist.Exponential(np.ones(2))), "shape"),
        (lambda count: sample("rate", dist.Delta(param("a", 1.0))), "no density"),
        (lambda count: sample("rate", dist.Exponential(1.0)), "no param"),
    ],
)
def test_an_invalid_guide_raises(guide, message):
    with pytest.raises(upix.ModelError, match=message):
        upix.infer(rates(4), method=VI(guide=guide, restarts=1))


def test_discrete_sites_are_marginalized():
    ys = np.array([0.1, 1.9, 2.3])

    @model
    def labelled():
        shift = (
            sample("shift", dist.Normal(1.0, 1.0)) if sample("free", dist.Bernoulli(0.5)) else 2.0
        )
        labels = sample("labels", dist.Bernoulli(jnp.full(3, 0.5)))
        sample("y", dist.Normal(labels * shift, 1.0), observed=ys)

    rows = np.indices((2, 2, 2)).reshape(3, -1).T
    fixed = [stats.multivariate_normal.pdf(ys, 2 * z) for z in rows]
    free = [stats.multivariate_normal.pdf(ys, z, np.eye(3) + np.outer(z, z)) for z in rows]
    joint = np.add(fixed, free) / 16
    result = upix.infer(labelled(), method="vi")
    assert_evidence(result, np.log(joint.sum()))
    assert_within(result.mean("labels"), joint @ rows / joint.sum(), 0.01)


def test_an_unbounded_count_raises_with_its_name():
    @model
    def counted():
        mean = sample("n", dist.Poisson(3.0)) + sample("x", dist.Normal(0.0, 1.0))
        sample("y", dist.Normal(mean, 1.0), observed=2.0)

    with pytest.raises(upix.ModelError, match="discrete site 'n'"):
        upix.infer(counted(), method="vi")


def test_the_elbo_needs_a_guide():
    with pytest.raises(upix.PluginError, match='method="vi"'):
        upix.infer(create_polynomial(), method="smc", estimator="elbo")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.floats(-50, 50), min_size=1, max_size=20), st.integers(0, 20), st.integers(0, 5))
def test_the_running_elbo_does_not_depend_on_the_batches(inside, split_index, outside):
    log_weights = np.array([*[-np.inf] * outside, *inside])
    elbo = ELBOEstimate().extend(log_weights[:split_index]).extend(log_weights[split_index:])
    assert elbo.value == pytest.approx(np.mean(inside) + np.log(len(inside) / len(log_weights)))
    assert elbo.squared_deviations == pytest.approx(len(inside) * np.var(inside), abs=1e-8)


@pytest.mark.parametrize(
    "options", [{"guide": "dense"}, {"guide": Flow}, {"optimiser": optax.adam}, {"restarts": 0}]
)
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        VI(**options)
