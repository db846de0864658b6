"""NumPyro's `scan` and `cond` under handlers, against NumPyro's own log density."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.util import log_density

import upix
from upix import ModelError, dist
from upix.api import Registry

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore:scan.reverse=True"),
]
SERIES = np.random.default_rng(0).normal(size=(3, 3))


def run_series(reverse=False, length=3):
    slope = numpyro.sample("slope", dist.Normal())

    def step(carry, x):
        loc = slope * x.at[0].set(carry[0])
        y = numpyro.sample("y", dist.Normal(loc, 1.0))
        return y, y.sum() + x.sum()

    carry, outputs = scan(step, np.ones(3), SERIES[:length], reverse=reverse)
    numpyro.factor("outputs", jnp.arange(length) @ outputs + carry.at[1].get())


def condition(function):
    return lambda: handlers.condition(function, {"y": jnp.asarray(SERIES[::-1])})()


def branch():
    slope = numpyro.sample("slope", dist.Normal())
    loc = cond(True, lambda x: x.at[0].add(slope), lambda x: x, np.zeros(3))
    numpyro.sample("y", dist.Normal(loc), obs=SERIES)


PROGRAMS = {
    "forward": condition(run_series),
    "reverse": condition(lambda: run_series(reverse=True)),
    "cond": branch,
}


def surround(handler, reverse):
    def program():
        slope = numpyro.sample("slope", dist.Normal())
        with handler():
            scan(
                lambda _, y: (None, numpyro.sample("y", dist.Normal(slope * jnp.ones(3)), obs=y)),
                None,
                SERIES,
                reverse=reverse,
            )

    return program


for reverse in (False, True):
    for name, handler in {
        "mask by step": lambda: handlers.mask(mask=np.array([[True], [True], [False]])),
        "mask by element": lambda: handlers.mask(mask=np.array([True, True, False])),
        "mask by both": lambda: handlers.mask(mask=SERIES > 0),
        "scale by step": lambda: handlers.scale(scale=np.array([[1.0], [2.0], [4.0]])),
        "scale with a further axis": lambda: handlers.scale(scale=np.exp([SERIES, SERIES.T])),
        "block": lambda: handlers.block(hide=["y"]),
    }.items():
        PROGRAMS[f"{name}, reverse={reverse}"] = surround(handler, reverse)


def stage(program):
    slp = Registry(upix.Model(program)).follow(())
    if slp.failure:
        raise slp.failure
    return slp


@pytest.mark.parametrize("name", PROGRAMS)
def test_log_density_equals_numpyros(name):
    actual = sum(stage(PROGRAMS[name]).densities.joint(np.array([[0.7]]))).item()
    assert actual == pytest.approx(log_density(PROGRAMS[name], (), {}, {"slope": 0.7})[0].item())


def test_a_scan_of_no_steps_has_empty_outputs_and_sites():
    def program():
        steps = numpyro.sample("steps", dist.Bernoulli(0.5))
        body = lambda carry, _: (carry, {"a": numpyro.sample("x", dist.Normal(jnp.zeros(2)))})  # noqa: E731
        return scan(body, 0.0, None, length=steps)[1]["a"].size

    assert upix.infer(upix.Model(program)).pmf("return") == pytest.approx({0: 0.5, 2: 0.5})


def test_nested_scans_index_a_mask_by_both_loops():
    def program():
        def inner(_, y):
            return None, numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)

        with handlers.mask(mask=SERIES > 0):
            scan(lambda _, row: scan(inner, None, row), None, SERIES)

    slp = stage(program)
    expected = dist.Normal().log_prob(SERIES[SERIES > 0]).sum()
    assert slp.densities.joint(np.zeros((1, 9)))[1] == pytest.approx(expected.item())
    assert slp.latents[1].name == "x[0][1]"


@pytest.mark.parametrize(
    ("program", "pattern"),
    [
        (condition(lambda: run_series(length=2)), "'y' is given 3 values.*2 steps"),
        (surround(lambda: handlers.mask(mask=np.ones((2, 1), bool)), False), r"'y\[0\]' has 2"),
    ],
)
def test_a_series_of_the_wrong_length_is_refused(program, pattern):
    with pytest.raises(ModelError, match=pattern):
        stage(program)


def sample_series(_, length=3):
    return None, scan(lambda *_: (None, numpyro.sample("y", dist.Normal())), None, None, length)[1]


@pytest.mark.parametrize("handler", [handlers.condition, handlers.substitute])
@pytest.mark.parametrize(
    ("program", "data"),
    [
        (handlers.scope(lambda: sample_series(None), "outer"), {"outer/y": SERIES[0]}),
        (lambda: scan(lambda carry, _: sample_series(carry), None, None, 3), {"y": SERIES}),
        (lambda: sample_series(None, 1), {"y[0]": SERIES[0, 0]}),
    ],
)
def test_a_series_is_substituted_through_scopes_and_nested_scans(handler, program, data):
    slp = stage(handler(program, data=data))
    (expected,) = data.values()
    assert not slp.latents
    np.testing.assert_array_equal([site.value.value for site in slp.sites], np.ravel(expected))
