"""SLPs in which no prior draw has positive likelihood: reached, impossible, or unknown."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from checks import assert_evidence
from upix import ConvergenceWarning, call_external, dist, factor, infer, model, sample
from upix.graph import Program, record, variable
from upix.slp.margins import Margins

X = variable("x", (2,), np.float64)
# Each log weight, with its expected violation at x = (−2, −3). All are finite at (0.25, 0.5).
VIOLATIONS = {
    "maximum": (5, lambda x: jnp.log(jnp.maximum(x, 0.0)).sum()),
    "relu": (3, lambda x: dist.Poisson(jax.nn.relu(x)).log_prob(np.array([0, 4])).sum()),
    "product": (5, lambda x: jnp.log(jnp.maximum(x, 0.0).prod())),
    "sum": (2, lambda x: jnp.log(jnp.maximum(x, 0.0).sum())),
    "complement": (1, lambda x: jnp.log1p(-jnp.clip(-x[0], 0.0, 1.0))),
    "where": (3, lambda x: jnp.log(jnp.where(x[1] > 0, 2.0, 0.0))),
    "indicator": (2, lambda x: jnp.log((x[0] > 0) * jnp.cos(x[1]) ** 2)),
    "any": (2, lambda x: jnp.where(jnp.any(x > 0), 0.0, -jnp.inf)),
    "mask": (3, lambda x: jnp.where(np.array([False, True]), jnp.log(x), 0.0).sum()),
    "clamped comparison": (2.1, lambda x: jnp.where(jax.nn.relu(x[0]) > 0.1, 0.0, -jnp.inf)),
    "logaddexp": (2, lambda x: jnp.logaddexp(*jnp.log(jnp.maximum(x, 0.0)))),
    "logsumexp": (2, lambda x: jax.nn.logsumexp(jnp.log(jnp.maximum(x, 0.0)))),
    "underflow": (300, lambda x: jnp.log(jax.nn.sigmoid(500 * x[0]))),
}


@pytest.mark.parametrize("name", VIOLATIONS)
def test_violation_is_the_distance_to_a_finite_log_weight(name):
    expected, function = VIOLATIONS[name]
    program = Program([X], [Margins().build_site_violation(record(function, X))])
    (actual,) = program(np.array([[-2.0, -3.0], [0.25, 0.5]]))
    np.testing.assert_allclose(actual, [expected, 0.0], atol=1e-6)


def infer_optional(body, log_alternative=0.0, **options):
    @model
    def program():
        if sample("is_fitted", dist.Bernoulli(0.5)):
            body(sample("x", dist.Uniform(0.0, 1.0).expand([3])))
        else:
            factor("alternative", log_alternative)

    return infer(program(), **options)


def observe_summed_out(x):
    count = sample("count", dist.DiscreteUniform(0, 3))
    sample("y", dist.Uniform(0.0, 1.0 + count + x[0]), observed=7.0)


IMPOSSIBLE_BODIES = {
    "contradiction": lambda x: factor("f", jnp.where((x[0] > x[1]) & (x[1] > x[0]), 0.0, -1e300)),
    "support": lambda x: sample("y", dist.Uniform(0.0, x[0]), observed=2.0),
    "one datum": lambda x: sample("y", dist.Exponential(x), observed=np.array([1.0, -1.0, 1.0])),
    "zero rate": lambda x: sample("y", dist.Poisson(x * np.arange(3)), observed=np.ones(3, int)),
    "clipped rate": lambda x: sample("y", dist.Poisson(jnp.maximum(x[0] - 2, 0.0)), observed=1),
    "summed out": observe_summed_out,
}


@pytest.mark.parametrize("name", IMPOSSIBLE_BODIES)
def test_impossible_slp_leaves_the_run_converged(name):
    result = infer_optional(IMPOSSIBLE_BODIES[name])
    assert result.converged
    assert result.log_evidence == pytest.approx(np.log(0.5))


def is_central(x):
    return jnp.all(jnp.abs(x - 0.5) < 0.005)


# Each is constant outside a box with 1e-6 of the prior, and its mean likelihood is about one.
PLATEAU_LOG_WEIGHTS = {
    "sentinel": lambda x: jnp.where(is_central(x), dist.Normal(0.5, 1e-3).log_prob(x).sum(), -1e9),
    "cost": lambda x: -jnp.where(is_central(x), np.log(1e-6), 500.0),
    "indicator": lambda x: np.log(1e6) - 100.0 * ~is_central(x),
    "clamp": lambda x: jnp.maximum(dist.Normal(0.5, 1e-3).log_prob(x).sum(), -50.0),
}


@pytest.mark.parametrize("name", PLATEAU_LOG_WEIGHTS)
def test_mass_beyond_a_plateau_is_found(name):
    result = infer_optional(lambda x: factor("f", PLATEAU_LOG_WEIGHTS[name](x)), tolerance=0.03)
    assert_evidence(result, 0.0)


def test_count_with_a_rare_region_is_not_left_to_chains():
    @model
    def program():
        sample("x", dist.Normal(0.0, 1.0).expand([sample("count", dist.DiscreteUniform(2, 7))]))
        is_allowed = is_central(sample("u", dist.Uniform(0.0, 1.0).expand([4])))
        factor("f", jnp.where(is_allowed, 0.0, -jnp.inf))

    assert_evidence(infer(program(), tolerance=0.05), np.log(1e-8))


def observe_rounded(x):
    """The rate is positive in 1e-9 of the prior, and is zero with no slope elsewhere."""
    sample("y", dist.Poisson(jnp.floor(1e-3 / (1 - x)).prod()), observed=1)


@pytest.mark.parametrize("method", ["auto", "anneal", "smc", "mcmc"])
def test_unreached_slp_that_may_matter_is_a_shortfall(method):
    with pytest.warns(ConvergenceWarning, match="is_fitted.*unknown"):
        result = infer_optional(observe_rounded, -30.0, method=method)
    assert not result.converged


def test_sentinel_from_external_code_means_impossible():
    def compute_log_likelihood(x):
        return np.where(np.abs(x - 0.5).max(axis=1) < 5e-4, 20.0, -1e300)

    with pytest.warns(ConvergenceWarning, match="is_fitted.*unknown"):
        infer_optional(
            lambda x: factor("f", call_external(compute_log_likelihood, x, batched=True))
        )


def test_unreached_slp_with_a_negligible_bound_is_no_shortfall():
    assert infer_optional(observe_rounded).converged
