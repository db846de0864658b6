"""Python's control flow on sampled values, and the SLPs that it gives."""

import math

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.contrib.control_flow import cond, scan
from scipy import stats

from upix import deterministic, dist, factor, model, plate, sample
from upix.api import Registry
from upix.core import sample_from_prior, slp_from_decision_representative


def get_slp(function, **trace):
    return slp_from_decision_representative(model(function)(), trace)


def compute_log_likelihood(slp, **values):
    arrays = [np.asarray(values[site.name])[None] for site in slp.latents]
    return float(slp.densities.likelihood(*arrays)[0][0])


USES_OF_A_COUNT = {
    "range": lambda k: len(range(k)),
    "arithmetic": lambda k: len(range(2 * k + 1)) // 2,
    "list index": lambda k: list(range(9))[k],
    "NumPy index": lambda k: np.arange(9)[k],
    "repetition": lambda k: len([0.0] * k),
    "int": int,
    "float": float,
    "item": lambda k: k.item(),
    "format": lambda k: int(f"{k}"),
    "math": lambda k: math.sqrt(k**2 * 1.0),
    "zeros": lambda k: len(jnp.zeros(k)),
    "NumPy zeros": lambda k: len(np.zeros((k, 2))),
    "arange": lambda k: len(jnp.arange(k)),
    "linspace": lambda k: len(jnp.linspace(0, 1, k)),
    "eye": lambda k: len(jnp.eye(k)),
    "slice": lambda k: len(jnp.ones(9)[:k]),
    "NumPy slice": lambda k: len(np.ones(9)[:k]),
    "repeat": lambda k: len(jnp.repeat(1.0, k)),
    "tile": lambda k: len(jnp.tile(jnp.ones(1), k)),
    "while": lambda k: next(i for i in range(99) if not i < k),
    "expand": lambda k: len(sample("x", dist.Normal().expand([k]))),
    "sample shape": lambda k: len(sample("x", dist.Normal(), sample_shape=(k,))),
    "event": lambda k: len(sample("x", dist.Normal().expand((k,)).to_event(1))),
    "plate": lambda k: _sample_in_plate(plate, k),
    "NumPyro's plate": lambda k: _sample_in_plate(numpyro.plate, k),
}


def _sample_in_plate(make_plate, size):
    with make_plate("items", size):
        return len(sample("x", dist.Normal()))


@pytest.mark.parametrize("use", USES_OF_A_COUNT)
def test_a_count_that_python_reads_is_pinned(use):
    def program():
        return USES_OF_A_COUNT[use](sample("k", dist.Poisson(2.0)))

    slp = get_slp(program, k=3, x=np.zeros(3))
    assert slp.pinned == {"k": 3}
    assert slp.label == "k=3"
    assert slp.outputs[-1].value.value == 3
    assert compute_log_likelihood(slp, x=np.zeros(3)) == pytest.approx(stats.poisson.logpmf(3, 2))


def test_array_indexing_and_where_are_not_decisions():
    def program():
        k, x = (
            sample("k", dist.Categorical(jnp.ones(3) / 3)),
            sample("x", dist.Normal().expand([3])),
        )
        return x[k] + jnp.where(k > 1, x, 0).sum() + x.at[k].set(0)[k] + jax.nn.one_hot(k, 3) @ x

    assert Registry(model(program)()).follow(()).label == "the only path"


def test_a_repeated_condition_is_one_decision():
    def program():
        x = sample("x", dist.Normal())
        return [1 if x > 0 else 2 for _ in range(3)]

    assert get_slp(program, x=1.0).path == (1,)


def test_a_site_with_several_feasible_values_stays_latent():
    def program():
        return 1 if sample("n", dist.Poisson(2.0)) else 0

    assert get_slp(program, n=0).pinned == {"n": 0}
    unpinned = get_slp(program, n=4)
    assert [site.name for site in unpinned.latents] == ["n"]
    assert unpinned.path_indicator({"n": 9})
    assert not unpinned.path_indicator({"n": 0})


def test_a_count_far_from_zero_is_pinned():
    assert get_slp(lambda: int(sample("k", dist.Poisson(5e4))), k=50_123).pinned == {"k": 50_123}


def test_labels_quote_the_source():
    def program():
        x, turns = sample("x", dist.Normal()), 0
        while x < turns:
            turns += 1 if x > -99 else 0
            x = x + 2
        return int(x)

    assert get_slp(program, x=-1.5).label == "x < turns held 2 times, x > -99: yes yes, int(x): 2"


def test_a_model_may_call_another():
    @model
    def part(name):
        return sample(name, dist.Normal())

    assert set(sample_from_prior(model(lambda: part("a") + part("b"))(), 0)) == {"a", "b"}


def test_numpyro_handlers_apply():
    data = np.array([0.5, np.nan, 2.0])

    def program():
        with numpyro.handlers.scope(prefix="group"):
            x = numpyro.sample("x", dist.Normal())
        with numpyro.handlers.mask(mask=~np.isnan(data)), numpyro.handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Normal(x, 1).expand([3]), obs=data)
        with numpyro.handlers.condition(data={"z": 0.3}):
            numpyro.sample("z", dist.Normal(numpyro.param("shift", 1.0), 1))

    expected = 2 * stats.norm.logpdf([0.5, 2.0], 0.1).sum() + stats.norm.logpdf(0.3, 1)
    values = {"group/x": 0.1}
    assert compute_log_likelihood(get_slp(program, **values), **values) == pytest.approx(expected)


def test_numpyro_scan_and_cond_run():
    def program():
        def step(previous, y):
            x = numpyro.sample("x", dist.Normal(previous, 1))
            numpyro.sample("y", dist.Normal(x, 1), obs=y)
            return x, x

        last, _ = scan(step, 0.0, jnp.array([1.0, 2.0]))
        return cond(last > 0, lambda _: 1, lambda _: 2, None)

    values = {"x[0]": 0.5, "x[1]": 0.7}
    slp = get_slp(program, **values)
    assert [output.name for output in slp.outputs] == ["x", "return"]
    assert compute_log_likelihood(slp, **values) == pytest.approx(
        stats.norm.logpdf([0.5, 1.3]).sum()
    )


def test_supports_hold_inside_other_distributions_and_in_the_users_own_calls():
    def program():
        x = sample("x", dist.Normal())
        parts, mixing = [dist.Uniform(0, 1), dist.Uniform(1, 3)], dist.Categorical(jnp.ones(2) / 2)
        sample("y", dist.MixtureGeneral(mixing, parts, support=dist.constraints.real), observed=x)
        factor("own", dist.Uniform(0.0, 2.0).log_prob(x))

    slp = get_slp(program, x=0.0)
    assert compute_log_likelihood(slp, x=1.5) == pytest.approx(math.log(0.25 * 0.5))
    assert compute_log_likelihood(slp, x=2.5) == -np.inf


def test_a_users_distribution_keeps_its_attributes():
    class Shifted(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, shift):
            self.options = {"shift": shift, "name": "mine"}
            super().__init__()

        def log_prob(self, value):
            return -((value - self.options["shift"]) ** 2)

    slp = get_slp(lambda: sample("y", Shifted(sample("x", dist.Normal())), observed=1.0), x=0.0)
    assert compute_log_likelihood(slp, x=3.0) == pytest.approx(-4.0)


def test_constants_are_plain_values():
    def program():
        grid = jnp.linspace(0, 1, 5)
        deterministic("total", np.sum(np.asarray(grid[grid > 0.5])) + float(grid[1]))

    assert get_slp(program).outputs[0].value.value == pytest.approx(2.0)


def test_an_slp_survives_pickling():
    def program():
        k = sample("k", dist.Poisson(2.0))
        sample("y", dist.Normal(sample("x", dist.Normal(jnp.zeros(k), 1)).sum(), 1), observed=1.0)

    slp = get_slp(program, k=2, x=np.zeros(2))
    copy = cloudpickle.loads(cloudpickle.dumps(slp))
    assert (copy.label, copy.digest) == (slp.label, slp.digest)
    assert compute_log_likelihood(copy, x=np.ones(2)) == compute_log_likelihood(slp, x=np.ones(2))


def test_staging_does_not_change_global_settings():
    get_slp(lambda: sample("x", dist.Normal()), x=0.0)
    assert jnp.zeros(1).dtype == jnp.float32
    with pytest.raises(ValueError, match="invalid scale"):
        dist.Normal(0.0, -1.0)
