import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from checks import assert_within
from upix import ConvergenceWarning, ModelError, dist, factor, infer, model, sample
from upix_stacking import Stacking, leave_one_out, stacking_weights

SCALES = (0.5, 3.0)


def make_data(size):
    rng = np.random.default_rng(0)
    return rng.normal(1.0, np.where(np.arange(size) % 3, 0.5, 1.5))


def exact_loo(y, scale):
    """Return the leave-one-out log densities for a normal mean with a N(0, 2²) prior."""
    precision = 1 / 4 + (len(y) - 1) / scale**2
    mean = (y.sum() - y) / scale**2 / precision
    return stats.norm.logpdf(y, mean, np.hypot(scale, precision**-0.5))


@model
def two_scales(y, as_factor=False):
    noise = SCALES[int(sample("wide", dist.Bernoulli(0.5)))]
    errors = dist.Normal(sample("mean", dist.Normal(0.0, 2.0)), noise)
    if as_factor:
        factor("y", errors.log_prob(y))
    else:
        sample("y", errors, observed=y)


def exact_wide_weight(y):
    narrow, wide = (np.exp(exact_loo(y, scale)) for scale in SCALES)
    gain = wide - narrow
    return optimize.brentq(lambda w: (gain / (narrow + w * gain)).sum(), 0.01, 1)


def get_wide_slp(result):
    return next(slp for slp in result.slps if slp.path == (1,))


@pytest.mark.parametrize("as_factor", [False, True])
def test_weights_match_exact_loo_where_evidence_concentrates(as_factor):
    y = make_data(150)
    combiner = Stacking(sites="y") if as_factor else "stacking"
    result = infer(two_scales(y, as_factor), combiner=combiner)
    wide = get_wide_slp(result)
    assert abs(result.slps[0].log_evidence - result.slps[1].log_evidence) > 20
    assert 0 < wide.weight_se < 0.01
    assert_within(wide.weight, exact_wide_weight(y), wide.weight_se)

    # The SLP whose Z is negligible has draws as good as the other's.
    for slp in result.slps:
        precision = 1 / 4 + len(y) / SCALES[slp.path[0]] ** 2
        expected = y.sum() / SCALES[slp.path[0]] ** 2 / precision
        assert slp.diagnostics["effective_size"] >= 2500
        assert_within(slp.mean("mean"), expected, (2500 * precision) ** -0.5)


@pytest.mark.slow
def test_weight_standard_errors_are_calibrated():
    y = make_data(60)
    results = (infer(two_scales(y), combiner="stacking", seed=seed) for seed in range(40))
    slps = map(get_wide_slp, results)
    scores = [(slp.weight - exact_wide_weight(y)) / slp.weight_se for slp in slps]
    assert np.sqrt(np.mean(np.square(scores))) < 1.5


def test_slps_with_no_latents_are_stacked_exactly():
    @model
    def coins(flips):
        sample("y", dist.Bernoulli((0.1, 0.9)[int(sample("c", dist.Bernoulli(0.5)))]), flips)

    result = infer(coins(np.arange(100) < 30), combiner="stacking")
    assert result.pmf("c") == pytest.approx({0: 0.75, 1: 0.25}, abs=1e-6)


def test_leave_one_out_matches_the_closed_form():
    y, rng = make_data(30), np.random.default_rng(1)
    precision = 1 / 4 + len(y)
    means = rng.normal(y.sum() / precision, precision**-0.5, (4000, 1))
    counts = np.vstack([np.ones(4000), rng.exponential(size=(200, 4000))])
    loo = leave_one_out(stats.norm.logpdf(y, means), counts)
    assert_within(loo.log_densities[0], exact_loo(y, 1.0), loo.log_densities[1:].std(axis=0))
    assert loo.pareto_k.max() < 0.7


def test_tied_weights_are_bounded_unless_a_few_draws_dominate():
    log_likelihood = np.zeros((4000, 3))
    log_likelihood[:1200, 1], log_likelihood[:2, 2] = -1.0, -1000.0
    loo = leave_one_out(log_likelihood)
    assert loo.log_densities[0, :2] == pytest.approx([0.0, -np.log(0.7 + 0.3 * np.e)])
    assert loo.pareto_k.tolist() == [0.0, 0.0, np.inf]


def test_the_pareto_shape_of_known_weights():
    shapes = np.array([0.2, 0.9])
    log_weights = shapes * np.random.default_rng(0).exponential(size=(40_000, 1))
    assert_within(leave_one_out(-log_weights).pareto_k, shapes, (1 + shapes) / np.sqrt(600))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.integers(1, 40), st.integers(1, 8), st.sampled_from([0.1, 3.0, 300.0]), st.integers(0, 99)
)
def test_weights_satisfy_optimality_conditions(rows, columns, scale, seed):
    log_densities = np.random.default_rng(seed).normal(-1000, scale, (rows, columns))
    weights = stacking_weights(log_densities)
    mixture = special.logsumexp(log_densities, b=weights, axis=1, keepdims=True)
    assert weights.sum() == pytest.approx(1)
    assert np.exp(log_densities - mixture).mean(axis=0).max() < 1 + 1e-4


def test_only_the_candidates_get_weight():
    result = infer(two_scales(make_data(30)), combiner=Stacking(candidates=1))
    assert [slp.weight for slp in result.slps] == [1, 0]


def test_high_pareto_k_warns():
    @model
    def one_latent_each(y):
        scale = (5.0, 6.0)[int(sample("c", dist.Bernoulli(0.5)))]
        sample("y", dist.Normal(sample("x", dist.Normal(0.0, scale).expand([4])), 0.1), y)

    with pytest.warns(ConvergenceWarning, match="Pareto k"):
        infer(one_latent_each(np.arange(4.0)), combiner="stacking", tolerance=0.02)


def test_mismatched_observations_raise():
    @model
    def mismatched():
        name = "a" if sample("c", dist.Bernoulli(0.5)) else "b"
        sample(name, dist.Normal(0.0, 1.0), observed=np.zeros(3))

    with pytest.raises(ModelError, match="same observations in every SLP, but site 'a'"):
        infer(mismatched(), combiner="stacking")
    with pytest.raises(ModelError, match="no observed site or factor 'y'"):
        infer(mismatched(), combiner=Stacking(sites=["y"]))
    with pytest.raises(ModelError, match="needs observations"):
        infer(two_scales(np.zeros(3), as_factor=True), combiner="stacking")
