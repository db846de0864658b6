"""Invalid models raise an error with the site and the user's line; data may come in many forms."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest

import upix
from upix import ModelError, dist, factor, model, sample


def sample_normal(name="mu"):
    return sample(name, dist.Normal())


def loop_endlessly():
    step = 0
    while sample(f"x_{step}", dist.Uniform()) < 2:
        step += 1


def recurse_endlessly(depth=0):
    return (
        recurse_endlessly(depth + 1) if sample(f"go_{depth}", dist.Bernoulli(1 - 1e-6)) else depth
    )


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        sample_normal()


def nan_in_the_posterior_only():
    x = sample_normal()
    factor("edge", -50 * (x - 8) ** 2 + jnp.log(7.95 - x))


INVALID_MODELS = {
    "repeated name": (lambda: [sample_normal(), sample_normal()], "'mu' occurs twice"),
    "float": (lambda: float(sample_normal()), "'mu'.*float"),
    "math": (lambda: math.exp(sample_normal()), "'mu'.*float"),
    "NumPy function": (lambda: np.exp(sample_normal()), "'mu'.*NumPy"),
    "NumPy index": (lambda: np.ones(2)[sample("z", dist.Bernoulli(0.5).expand([3]))], "'z'.*NumPy"),
    "dict key": (lambda: {0: 1}[sample("k", dist.Bernoulli(0.5))], r"'k'.*int\(value\)"),
    "truth of an array": (lambda: bool(sample_normal() > jnp.zeros(2)), "'mu'.*shape"),
    "branch under jit": (
        lambda: jax.jit(lambda x: 1 if x > 0 else 0)(sample_normal()),
        "jnp.where",
    ),
    "site under vmap": (lambda: jax.vmap(lambda x: sample_normal())(jnp.ones(2)), "'mu' is inside"),
    "no distribution": (lambda: sample("mu", dist.Normal), "'mu' needs a distribution"),
    "improper": (
        lambda: sample("mu", dist.ImproperUniform(dist.constraints.real, (), ())),
        "'mu'.*improper",
    ),
    "subsample": (subsampled, "'rows' subsamples"),
    "NaN data": (
        lambda: sample("y", dist.Normal(sample_normal()), observed=[1, None]),
        r"'y'.*NaN.*\[1\]",
    ),
    "NA data": (
        lambda: sample("y", dist.Poisson(1.0), observed=pd.Series([1, None], dtype="Int64")),
        "'y'.*NaN",
    ),
    "masked data": (
        lambda: sample("y", dist.Normal(), observed=np.ma.masked_equal([1, 9], 9)),
        "'y'.*NaN",
    ),
    "text data": (
        lambda: sample("y", dist.Normal(sample_normal()), observed=["1,5"]),
        "'y'.*numbers",
    ),
    "wrong length": (
        lambda: sample("y", dist.Normal(sample_normal() + jnp.ones(3)), observed=np.ones(4)),
        r"'y'.*\(4,\)",
    ),
    "column": (
        lambda: sample("y", dist.Normal(sample_normal() + jnp.ones(3)), observed=np.ones((3, 1))),
        r"'y'.*\(3, 1\)",
    ),
    "negative data": (
        lambda: sample("y", dist.Exponential(jnp.exp(sample_normal())), observed=[1, -1]),
        "'y'.*support",
    ),
    "fractional count": (
        lambda: sample("y", dist.Poisson(jnp.exp(sample_normal())), observed=1.5),
        "'y'.*support",
    ),
    "no such category": (
        lambda: sample("y", dist.Categorical(logits=sample_normal() * jnp.arange(2)), observed=2),
        "'y'.*support",
    ),
    "outside on every path": (
        lambda: sample("y", dist.Gamma(int(sample("k", dist.Poisson(2.0))) + 1), observed=-1),
        "'y'.*support",
    ),
    "NaN covariate": (
        lambda: sample("y", dist.Normal(sample_normal() * np.array([1, np.nan])), observed=0),
        "'y'.*loc.*NaN",
    ),
    "negative scale": (
        lambda: sample("y", dist.Normal(0, sample_normal()), observed=0.3),
        "'y'.*scale",
    ),
    "fixed zero scale": (lambda: sample("x", dist.Normal(0, 0)), "'x'.*scale"),
    "fixed probability": (lambda: 1 if sample("b", dist.Bernoulli(1.5)) else 0, "'b'.*probs"),
    "random probability": (
        lambda: sample("y", dist.Bernoulli(0.5 + sample_normal() / 4), observed=1),
        "'y'.*probs",
    ),
    "unnormalised": (lambda: int(sample("c", dist.Categorical(jnp.ones(3)))), "'c'.*sum to 1"),
    "empty range": (lambda: sample("u", dist.Uniform(sample_normal(), 1.0)), "'u'.*low"),
    "NaN factor": (lambda: factor("f", jnp.log(sample_normal())), "'f'.*NaN"),
    "NaN only where the data lead": (nan_in_the_posterior_only, "'edge'.*NaN"),
    "infinite factor": (
        lambda: factor("f", jnp.where(sample_normal() > 1, jnp.inf, 0)),
        r"'f'.*\+inf",
    ),
    "impossible": (
        lambda: factor("never", jnp.where(sample_normal() ** 2 < -1, 0, -jnp.inf)),
        "'never'",
    ),
    "fresh generator": (
        lambda: sample("x", dist.Normal(np.random.default_rng().normal())),
        "replay.*'x'",
    ),
    "global generator": (lambda: sample("x", dist.Normal(float(random.random() < 1e-9))), "replay"),
    "Python error": (lambda: [1, 2][sample("k", dist.Poisson(1.0))], "IndexError.*'k'"),
    "endless loop": (loop_endlessly, "max_decisions"),
    "endless recursion": (recurse_endlessly, "max_decisions"),
}


@pytest.mark.parametrize("name", INVALID_MODELS)
def test_an_invalid_model_raises_with_its_line(name):
    program, pattern = INVALID_MODELS[name]
    with pytest.raises(ModelError, match=pattern) as raised:
        upix.infer(model(program)())
    assert 'test_bad_input.py", line' in str(raised.value)


def test_sample_outside_a_model():
    with pytest.raises(ModelError, match=r"'mu'.*outside a model(.|\n)*test_bad_input"):
        sample_normal()


def test_an_uncalled_model():
    with pytest.raises(ModelError, match=r"normal\(\.\.\.\)(.|\n)*test_bad_input"):
        upix.infer(model(sample_normal))


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"tolerence": 0.1}, TypeError, "'tolerence'.*'tolerance'"),
        ({"tolerance": 0}, ValueError, "tolerance"),
        ({"max_slps": 1.5}, ValueError, "max_slps"),
        ({"seed": "1"}, TypeError, "seed"),
        ({"method": 3}, TypeError, "method"),
        ({"proposer": "fronteir"}, upix.PluginError, "'frontier'"),
    ],
)
def test_a_bad_option(options, error, pattern):
    with pytest.raises(error, match=pattern):
        upix.infer(model(sample_normal)(), **options)


def test_code_after_an_impossible_factor_may_fail():
    def program():
        k = sample("k", dist.Poisson(1.0))
        factor("few", jnp.where(k < 2, 0.0, -jnp.inf))
        return [10, 20][k]

    assert upix.infer(model(program)()).pmf("return") == pytest.approx({10: 0.5, 20: 0.5})


def test_a_prior_so_vague_that_it_overflows_is_valid():
    def program():
        precision = sample("precision", dist.Gamma(0.001, 0.001))
        sample("y", dist.Normal(0, precision**-0.5), observed=np.full(40, 0.5))

    assert abs(upix.infer(model(program)()).mean("precision") - 4.0) < 4 * 0.9 / 50


FORMS = {
    "list": list,
    "tuple": tuple,
    "integers": lambda values: np.array(values, np.int32),
    "float32": lambda values: np.array(values, np.float32),
    "JAX": jnp.array,
    "Series": lambda values: pd.Series(values, index=[7, 2, 5, 3]),
    "nullable Series": lambda values: pd.Series(values, dtype="Int64"),
}


@model
def regression(x, counts):
    slope = sample("slope", dist.Normal())
    curve = slope * x / 3 - 0.1 * jnp.sqrt(x) + x * slope / 7
    sample("counts", dist.Poisson(jnp.exp(curve)), observed=counts)


@pytest.mark.parametrize("form", FORMS)
def test_data_give_one_answer_in_any_form(form):
    data = [1, 2, 4, 5], [0, 1, 3, 6]
    expected = upix.infer(regression(*(np.array(column, float) for column in data)))
    actual = upix.infer(regression(*map(FORMS[form], data)))
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=1e-9)
