import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import upix
from checks import assert_within
from upix import ModelError, dist, factor, model, plate, sample

NEW_X, NEW_Y = np.array([3.0, -2.0]), np.array([1.0, 0.5])


def compute_exact_log_density(regression, x, y):
    joint = regression.log_evidence(np.append(regression.x, x), np.append(regression.y, y))
    return joint - regression.log_evidence(regression.x, regression.y)


def test_log_density_is_the_ratio_of_evidences(result, regression):
    prediction = result.predict(regression.model(NEW_X, NEW_Y))
    exact = compute_exact_log_density(regression, NEW_X, NEW_Y)
    assert_within(prediction.log_density, exact, prediction.log_density_se)
    assert prediction.log_density_se < 0.05
    for x, y, actual in zip(NEW_X, NEW_Y, prediction.pointwise["y"], strict=True):
        single = result.predict(regression.model(np.array([x]), np.array([y])))
        assert actual == pytest.approx(single.log_density)
        assert_within(actual, compute_exact_log_density(regression, x, y), single.log_density_se)


@pytest.mark.parametrize("outcomes", [None, NEW_Y])
def test_draws_follow_the_predictive_density(result, regression, outcomes):
    grid = np.linspace(-9, 11, 81)
    density = np.exp([compute_exact_log_density(regression, NEW_X[0], y) for y in grid])
    mean = np.average(grid, weights=density)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=density))
    prediction = result.predict(regression.model(NEW_X, outcomes), seed=1)
    error = sd * np.sqrt(1 / len(prediction) + 1 / result.effective_size)
    assert_within([prediction.mean("y")[0], prediction.sd("y")[0]], [mean, sd], error)
    assert "y[1]" in str(prediction)
    assert "level" not in str(prediction)
    assert (prediction.log_density is None) == (outcomes is None)


def test_new_inputs_may_add_decisions():
    @model
    def tosses(seen, more):
        p = sample("p", dist.Beta(2, 2))
        sample("seen", dist.Bernoulli(p), observed=seen)
        run = 0
        while run < more and sample(f"toss_{run}", dist.Bernoulli(p)):
            run += 1
        return run

    seen = np.array([1, 1, 0])
    prediction = upix.infer(tosses(seen, 0)).predict(tosses(seen, 2))
    exact = [3 / 7, 4 / 7 * 3 / 8, 4 / 7 * 5 / 8]
    assert_within(list(prediction.pmf("return").values()), exact, 0.012)


@model
def noisy(n, y=None):
    centre = sample("centre", dist.Normal(0, 1))
    with plate("points", n):
        sample("y", dist.Normal(sample("own", dist.Normal(centre, 1)), 1), observed=y)


def test_local_latents_must_be_resampled():
    result = upix.infer(noisy(2, np.array([1.0, 2.0])))
    with pytest.raises(ModelError, match=r"fresh=\['own'\]"):
        result.predict(noisy(3))
    with pytest.raises(ValueError, match="Did you mean 'own'"):
        result.predict(noisy(2), fresh=["owm"])
    prediction = result.predict(noisy(3), fresh="ow*")
    assert_within(prediction.mean("y"), 0.75, np.sqrt(2.5 * (1 / 4000 + 1 / 2500)))


def test_unrelated_model_raises(result):
    with pytest.raises(ModelError, match="shares no latent"):
        result.predict(noisy(1))


def test_latent_excluded_by_keep_raises():
    result = upix.infer(noisy(1, np.ones(1)), keep=["own"], tolerance=0.05)
    with pytest.raises(ValueError, match="'centre'"):
        result.predict(noisy(1))


def test_a_site_with_only_a_density_is_scored_but_not_drawn():
    class Bump(dist.Normal):
        def sample(self, key, sample_shape=()):
            raise NotImplementedError

    @model
    def bump(y):
        sample("y", Bump(sample("x", dist.Normal(0, 1)), 1), observed=y)

    prediction = upix.infer(bump(0.0)).predict(bump(1.0))
    assert prediction.names == ["x"]
    exact = stats.norm(0, np.sqrt(1.5)).logpdf(1)
    assert_within(prediction.log_density, exact, prediction.log_density_se)


def test_simulation_samples_and_branches_on_observed_sites():
    @model
    def alarm(y):
        y = sample("y", dist.Gumbel(sample("x", dist.Normal(0, 1e-6)), 1), observed=y)
        return "loud" if y.max() > 1 else "quiet"

    runs = upix.simulate(alarm(np.zeros(3)), draws=4000)
    assert_within(runs.pmf("return")["quiet"], stats.gumbel_r.cdf(1) ** 3, 0.5 / np.sqrt(4000))
    assert all((run["y"].max() > 1) == (run["return"] == "loud") for run in runs)
    assert "4,000 runs in 2 SLPs" in str(runs)


def test_recursive_simulation_is_correct_and_reproducible():
    @model
    def geometric(depth=0):
        return depth if sample(f"stop_{depth}", dist.Bernoulli(0.5)) else geometric(depth + 1)

    runs, repeated = (upix.simulate(geometric(), seed=3) for _ in range(2))
    pmf = runs.pmf("return")
    assert_within([pmf[n] for n in range(3)], [0.5, 0.25, 0.125], 0.5 / np.sqrt(1000))
    assert list(runs) == list(repeated)
    with pytest.raises(ModelError, match="max_decisions=2"):
        upix.simulate(geometric(), max_decisions=2)


def test_simulation_obeys_hard_constraints_only():
    @model
    def positive():
        x = sample("x", dist.Normal(0, 1))
        factor("rule", jnp.where(x > 0, -50 * x, -jnp.inf))

    runs = upix.simulate(positive(), draws=4000)
    assert_within(runs.mean("x"), np.sqrt(2 / np.pi), stats.halfnorm.std() / np.sqrt(len(runs)))


def test_simulation_reports_model_errors():
    @model
    def broken():
        sample("y", dist.Normal(0, sample("scale", dist.Normal(0, 1))), observed=0.0)

    with pytest.raises(ModelError, match="'y' has an invalid scale"):
        upix.simulate(broken())
    with pytest.raises(ModelError, match="call it with its data"):
        upix.simulate(broken)
    with pytest.raises(ValueError, match="draws"):
        upix.simulate(broken(), draws=0)


def test_simulation_takes_given_values(regression):
    line = regression.model(NEW_X)
    runs = upix.simulate(line, given={"sloped": 1, "slope": 2.0, "level": 0.5})
    assert_within(runs.mean("y"), 0.5 + 2 * NEW_X, 1 / np.sqrt(len(runs)))
    with pytest.raises(ValueError, match="Did you mean 'level'"):
        upix.simulate(line, given={"levl": 0.5})
    for invalid in (2, 0.5, [1, 1]):
        with pytest.raises(ModelError, match="given for site 'sloped'"):
            upix.simulate(line, given={"sloped": invalid})


@pytest.mark.slow
def test_the_error_of_the_log_density_is_calibrated(regression):
    exact, scores = compute_exact_log_density(regression, NEW_X, NEW_Y), []
    for seed in range(100):
        result = upix.infer(regression.model(regression.x, regression.y), seed=seed)
        actual = result.predict(regression.model(NEW_X, NEW_Y), seed=seed)
        scores.append((actual.log_density - exact) / actual.log_density_se)
    assert_within(np.mean(scores), 0, 0.1)
    # Systematic resampling has less variance than the error assumes, so it is conservative.
    assert 0.5 < np.std(scores) < 1 + 4 / np.sqrt(200)
