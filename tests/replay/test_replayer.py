"""A replay against closed forms, and against the staged SLP of the same trace."""

import itertools
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

from upix import ModelError, deterministic, dist, factor, model, plate, sample
from upix.analysis import Replayer
from upix.api import Registry, run_with_values
from upix.replay import replayer as replayer_module
from upix.replay.concrete_run import UNSTAGED

DATA = np.array([0.3, -1.2, 0.8, 2.0])


def create_trace(**coordinates):
    return lambda address: np.atleast_1d(coordinates[address.name]).tolist()


def draw_traces(count, seed=0):
    rng, table = np.random.default_rng(seed), {}

    def get_coordinates(index, address):
        if address not in table:
            table[address] = address.draw_prior(count, rng)
        return table[address][index]

    return [lambda address, i=i: get_coordinates(i, address) for i in range(count)]


def forbid_staging(replayer):
    replayer._stage = lambda reader: pytest.fail("the trace was staged")
    return replayer


@model
def selection(x, y):
    mean = jnp.zeros(len(y))
    for j in range(x.shape[1]):
        if sample(f"use_{j}", dist.Bernoulli(0.3)):
            mean += x[:, j] * sample(f"beta_{j}", dist.Normal(0.0, 2.0))
    sample("y", dist.Normal(mean, sample("noise", dist.LogNormal(0.0, 0.5))), observed=y)
    return mean


def test_log_joint_has_prior_jacobian_and_likelihood():
    x, requested = np.arange(8.0).reshape(4, 2), []
    trace = create_trace(use_0=0, use_1=1, beta_1=0.1, noise=0.4)
    replayer = forbid_staging(Replayer(Registry(selection(x, DATA))))
    actual = replayer.run(lambda address: requested.append(address.name) or trace(address))
    expected = np.log(0.7 * 0.3) + stats.norm(0, 2).logpdf(0.1) + stats.norm(0, 0.5).logpdf(0.4)
    expected += stats.norm(0.1 * x[:, 1], np.exp(0.4)).logpdf(DATA).sum()
    assert actual == pytest.approx(expected, rel=1e-13)
    assert requested == ["use_0", "use_1", "beta_1", "noise"]


FAMILIES = {
    "normal": lambda a, b: dist.Normal(a, b),
    "log_normal": lambda a, b: dist.LogNormal(a, b),
    "half_normal": lambda a, b: dist.HalfNormal(b),
    "exponential": lambda a, b: dist.Exponential(b),
    "gamma": lambda a, b: dist.Gamma(b, a),
    "uniform": lambda a, b: dist.Uniform(a, b),
    "bernoulli": lambda a, b: dist.Bernoulli(b),
    "categorical": lambda a, b: dist.Categorical(np.array([1 - b, b, 0.0])),
    "poisson": lambda a, b: dist.Poisson(b),
    "discrete_uniform": lambda a, b: dist.DiscreteUniform(int(a), int(a) + 2),
}


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    a=st.sampled_from([-1.0, 0.0, 0.5, 2.0]),
    b=st.sampled_from([-1.0, 0.0, 0.01, 0.3, 1.0, 7.0]),
    coordinate=st.sampled_from([-40.0, -1.0, 0.0, 1.0, 2.0, 3.0, 25.0]),
    shape=st.sampled_from([(), (), (2,)]),
)
def test_closed_forms_equal_staging_at_any_argument(family, a, b, coordinate, shape):
    @model
    def program():
        sample("x", FAMILIES[family](a, b).expand(shape))

    assert Replayer(Registry(program())).verify(lambda address: [coordinate] * address.size)


def use_general_families():
    weights = sample("weights", dist.Dirichlet(np.ones(3)))
    label = sample("label", dist.Categorical(weights))
    low = sample("low", dist.Beta(2.0, 3.0))
    mean = sample("mean", dist.TruncatedNormal(0.0, 1.0, low=low))
    sample("y", dist.StudentT(1e9, mean + label, 1.0), observed=DATA)
    sample("counts", dist.Poisson(mean), observed=[1.0, 0.0, 3.0])


def use_plates_scales_and_masks():
    with plate("groups", sample("k", dist.DiscreteUniform(0, 3))), handlers.scale(scale=0.5):
        x = sample("x", dist.Normal(0.0, 1.0))
        factor("penalty", -(x**2))
    missing = np.array([1.0, np.nan, 2.0])
    sample("y", dist.Normal(x.sum(), 1.0).mask(~np.isnan(missing)), observed=missing)
    with handlers.scale(scale=3.0):
        sample("z", dist.Normal(x.sum(), 1.0), observed=0.5)
    numpyro.sample("pair", dist.Normal(0.0, 2.0), sample_shape=(2,))


def use_point_masses():
    parts, mixing = [dist.Delta(0.0), dist.Normal(0.0, 2.0)], dist.Categorical(np.ones(2) / 2)
    x = sample("x", dist.MixtureGeneral(mixing, parts, support=dist.constraints.real))
    shifted = sample("shifted", dist.Delta(x + 1))
    sample("y", dist.Normal(shifted, 1.0), observed=DATA)


def use_array_functions():
    k = sample("k", dist.DiscreteUniform(1, 2))
    edges = jnp.sort(sample("edges", dist.Uniform(-2.0, 2.0).expand([k])))
    levels = sample("levels", dist.Normal(0.0, 1.0).expand([k + 1]))
    curve = levels[jnp.searchsorted(edges, DATA)].at[0].add(jax.nn.softplus(levels[-1]))
    curve = jnp.concatenate([curve[:2] ** 2, 2 ** curve[2:]]) + jnp.zeros(k).sum()
    covariance = jnp.exp(-abs(DATA[:, None] - DATA) * edges[0] ** 2) + np.eye(4)
    sample("y", dist.MultivariateNormal(curve, covariance), observed=DATA)
    return {"first": curve[0], "parts": [levels[0], sum([1.0] * k)]}


class Shifted(dist.Distribution):
    support = dist.constraints.real

    def __init__(self, get_mean):
        self.get_mean = get_mean
        super().__init__()

    def log_prob(self, value):
        return -((value - self.get_mean()) ** 2)


def use_closures():
    x = sample("x", dist.MultivariateNormal(np.zeros(2), np.eye(2) + 0.5))
    sample("y", Shifted(lambda: jnp.sin(x[0]) * x[1]), observed=DATA)


def use_scan():
    def advance(state, y):
        state = sample("state", dist.Normal(state, 1.0))
        sample("y", dist.Normal(state, 1.0), observed=y)
        return state, state

    return scan(advance, 0.0, DATA)[1]


def use_callback():
    x = sample("x", dist.Normal(0.0, 1.0))
    mean = jax.pure_callback(np.sinh, jax.ShapeDtypeStruct((), float), x)
    sample("y", dist.Normal(mean, 1.0), observed=DATA)


def use_guards():
    total, step_count = 0.0, 0
    while total < 1:
        total += sample(f"step_{step_count}", dist.Uniform(0.0, 1.0))
        step_count += 1
    deterministic("parity", "odd" if step_count % 2 else "even")
    if sample("k", dist.Poisson(1.0)):
        factor("bonus", total)


MODELS = [
    use_general_families,
    use_plates_scales_and_masks,
    use_point_masses,
    use_array_functions,
    use_closures,
    use_scan,
    use_callback,
    use_guards,
]


@pytest.mark.parametrize("function", MODELS)
def test_density_path_and_values_equal_staging(function):
    registry, traces = Registry(model(function)()), draw_traces(6)
    replayer = Replayer(registry)
    traces = [trace for trace in traces if replayer.run(trace) > -np.inf]
    assert replayer._runner.get_registry().root is None, "a trace was staged"
    assert traces
    assert all(map(replayer.verify, traces))
    for group in replayer.group_traces(traces):
        values = {name: x[0] for name, x in group.values.items()}
        with jax.enable_x64(True):
            slp, _ = run_with_values(registry, values, None)
        assert (group.path, group.label) == (slp.path, slp.label)
        reader = replayer_module.CoordinateReader(replayer._addresses, traces[group.indexes[0]])
        expected = replayer._stage(reader).compute_values()
        assert values.keys() == expected.keys()
        for name, value in values.items():
            assert value.dtype == expected[name].dtype
            assert value.tolist() == expected[name].tolist() or np.allclose(value, expected[name])


def test_masked_latent_that_is_read_has_a_flat_prior():
    @model
    def program():
        x = sample("x", dist.Normal(5.0, 1.0).mask(False))
        sample("y", dist.Normal(x, 1.0), observed=0.0)

    actual = Replayer(Registry(program())).run(create_trace(x=0.5))
    assert actual == pytest.approx(stats.norm.logpdf(0.5))


def test_missing_observations_are_latents():
    @model
    def program():
        sample("y", dist.Normal(np.zeros(2), 1.0), DATA[:2], obs_mask=np.array([True, False]))

    replayer, trace = Replayer(Registry(program())), create_trace(y_unobserved=[0.1, 0.2])
    assert replayer.run(trace) == pytest.approx(stats.norm.logpdf([DATA[0], 0.1, 0.2]).sum())
    assert replayer.group_traces([trace])[0].values["y"].tolist() == [[DATA[0], 0.2]]


def test_table_is_converted_as_in_staging():
    @model
    def program(table):
        sample("y", dist.Normal(jnp.exp(table["x"]) * sample("b", dist.Normal()), 1.0), table["x"])

    replayer = forbid_staging(Replayer(Registry(program(pd.DataFrame({"x": DATA})))))
    expected = stats.norm.logpdf(0.5) + stats.norm(0.5 * np.exp(DATA)).logpdf(DATA).sum()
    assert replayer.run(create_trace(b=0.5)) == pytest.approx(expected)


@pytest.mark.parametrize("value", [-1, 3, np.nan, np.inf])
def test_model_never_sees_a_value_outside_the_support(value):
    @model
    def program():
        sample("k", dist.Categorical(np.ones(3) / 3))
        pytest.fail("the run went on")

    assert Replayer(Registry(program())).run(create_trace(k=value)) == -np.inf


def test_endless_runs_have_zero_density():
    def recurse(depth):
        return sample(f"stop_{depth}", dist.Bernoulli(0.5)) or recurse(depth + 1)

    for max_decisions in (20, 10**6):
        replayer = forbid_staging(Replayer(Registry(model(recurse)(0), max_decisions)))
        assert replayer.run(lambda address: [0]) == -np.inf
        assert replayer.run(lambda x: [x.name == "stop_19"]) == pytest.approx(20 * np.log(0.5))
    assert not numpyro.primitives._PYRO_STACK


def test_implied_decisions_do_not_count_towards_max_decisions():
    @model
    def program():
        x = sample("x", dist.Normal())
        factor("count", sum(1.0 for _ in range(10) if x > 0))

    actual = Replayer(Registry(program(), max_decisions=3)).run(create_trace(x=1.0))
    assert actual == pytest.approx(stats.norm.logpdf(1.0) + 10)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError after site 'x'"),
        (lambda x: math.exp(x), "turned into a Python float"),
        (lambda x: sample("x", dist.Normal()), "occurs twice"),
        (lambda x: sample("y", dist.Normal(x, 1.0), observed=np.array([np.nan])), "hold NaN"),
    ],
)
def test_errors_are_those_of_staging(action, message):
    @model
    def program():
        if sample("fails", dist.Bernoulli(0.5)):
            action(sample("x", dist.Normal()))

    replayer = Replayer(Registry(program()))
    assert replayer.run(create_trace(fails=0)) == np.log(0.5)
    with pytest.raises(ModelError, match=message):
        replayer.run(create_trace(fails=1, x=0.0))


def test_errors_of_the_caller_are_not_the_models():
    replayer = Replayer(Registry(selection(np.ones((4, 1)), DATA)))
    with pytest.raises(KeyError, match="noise"):
        replayer.run(create_trace(use_0=0))
    with pytest.raises(ValueError, match="2 coordinates for site 'use_0'"):
        replayer.run(lambda address: [0, 0])
    with pytest.raises(ValueError, match=r"runs\[0\] is a trace with zero density"):
        replayer.group_traces([create_trace(use_0=2)])


@pytest.mark.parametrize(("max_nodes", "expected_run_count"), [(1000, 8), (1, 16)])
def test_discrete_traces_are_cached_up_to_a_limit(max_nodes, expected_run_count):
    runs = []

    @model
    def program():
        runs.append(None)
        factor("size", np.log1p(sum(1 for j in range(3) if sample(f"{j}", dist.Bernoulli(0.5)))))

    replayer = Replayer(Registry(program()), max_cache_size=max_nodes)
    for flags in 2 * list(itertools.product([0, 1], repeat=3)):
        actual = replayer.run(lambda address, flags=flags: [flags[int(address.name)]])
        assert actual == pytest.approx(np.log((1 + sum(flags)) / 8))
    assert len(runs) == expected_run_count


def test_pinning_decisions_give_exact_paths_without_staging():
    registry = Registry(selection(np.arange(12.0).reshape(4, 3), DATA))
    groups = forbid_staging(Replayer(registry)).group_traces(draw_traces(40))
    assert sorted(np.concatenate([group.indexes for group in groups])) == list(range(40))
    for group in groups:
        assert group.label == registry.follow(group.path).label
        assert group.values["return"].shape == (len(group.indexes), 4)


def test_identifiers_separate_the_paths_that_are_not_staged():
    replayer, traces = Replayer(Registry(model(use_guards)())), draw_traces(60)
    expected = replayer.group_traces(traces)
    actual = replayer.group_traces(traces, max_staged_count=1)
    assert [x.indexes.tolist() for x in actual] == [x.indexes.tolist() for x in expected]
    assert sum(group.path[0] != UNSTAGED for group in actual) == 1
    assert len({group.label for group in actual}) == len(actual)


def test_addresses_are_interned_and_draw_coordinates_of_the_prior():
    @model
    def program():
        sample("scale", dist.LogNormal(1.0, 2.0))
        sample("weights", dist.Dirichlet(np.ones(3)))

    replayer, addresses = Replayer(Registry(program())), []
    for _ in range(2):
        replayer.run(lambda address: addresses.append(address) or [0.0] * address.size)
    scale, weights = addresses[:2]
    assert addresses[2:] == [scale, weights]
    assert (weights.shape, weights.size, weights.is_discrete) == ((3,), 2, False)
    draws = scale.draw_prior(2000, np.random.default_rng(0))
    assert np.array_equal(draws, scale.draw_prior(2000, np.random.default_rng(0)))
    assert stats.kstest(draws[:, 0], stats.norm(1, 2).cdf).pvalue > 1e-3
    # The log ratio of two entries of a flat Dirichlet is logistic.
    draws = weights.draw_prior(2000, np.random.default_rng(0))
    assert stats.kstest(draws[:, 1], stats.logistic.cdf).pvalue > 1e-3


def test_arrays_do_not_alias_a_buffer_that_the_model_overwrites():
    @model
    def program():
        buffer = np.ones(2)
        before = jnp.asarray(buffer)
        buffer[0] = 5.0
        factor("total", before)

    assert Replayer(Registry(program())).run(create_trace()) == 2.0


def test_other_threads_keep_plain_jax():
    results, original = [], jnp.exp

    @model
    def program():
        thread = threading.Thread(target=lambda: results.append(jnp.exp(dist.Normal(0.0).loc)))
        thread.start()
        thread.join()

    Replayer(Registry(program())).run(create_trace())
    assert not isinstance(results[0], jax.core.Tracer)
    assert jnp.exp is original
