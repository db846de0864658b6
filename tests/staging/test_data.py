"""Data as users hold it gives the clean result, or an error that names the cause."""

import collections
import datetime
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import upix
from checks import assert_pmf
from upix import ModelError, dist, factor, model, plate, sample
from upix.api import Registry

X = np.array([0.5, -1.0, 2.0, 1.5])
Y = np.array([1.0, -2.5, 3.5, 3.0])
GROUPS = np.array([1, 2, 3, 3])


def compute_log_joint(program, *data):
    slp = Registry(model(program)(*data)).follow(())
    if slp.failure:
        raise slp.failure
    return sum(slp.densities.joint(np.linspace(0.3, 1, slp.space.dimension)[None]))


def regress(predict):
    def program(x, y):
        slope = sample("slope", dist.Normal())
        with plate("rows", len(y)):
            sample("y", dist.Normal(predict(slope, x), 1.0), observed=y)

    return program


PREDICTORS = {
    "left": lambda slope, x: slope * x,
    "right": lambda slope, x: x * slope,
    "function": lambda slope, x: slope * jnp.sin(x),
    "centered": lambda slope, x: (x - x.mean()) * slope,
    "parameter": lambda slope, x: x,
}
COLUMNS = {
    "pandas": pd.Series,
    "polars": pl.Series,
    "xarray": xr.DataArray,
    "masked array with nothing masked": lambda x: np.ma.masked_equal(x, -999),
}


@pytest.mark.parametrize("predictor", PREDICTORS)
@pytest.mark.parametrize("column", COLUMNS)
def test_a_column_gives_the_result_of_an_array(column, predictor):
    program = regress(PREDICTORS[predictor])
    actual = compute_log_joint(program, COLUMNS[column](X), COLUMNS[column](Y))
    assert actual == pytest.approx(compute_log_joint(program, X, Y))


TABLES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "xarray": lambda columns: xr.Dataset({name: ("row", x) for name, x in columns.items()}),
    "dict of columns": lambda columns: {name: pl.Series(x) for name, x in columns.items()},
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_the_result_of_arrays(table):
    def program(data):
        effects = sample("effects", dist.Normal().expand([4]))
        loc = data["x"] * effects[0] + effects[data["group"]] * jnp.cos(data["x"])
        sample("y", dist.Normal(loc), observed=data["y"])

    columns = {"x": X, "y": Y, "group": GROUPS}
    actual = compute_log_joint(program, TABLES[table](columns))
    assert actual == pytest.approx(compute_log_joint(program, columns))


POLARS_X = pl.Series(X)


def predict_from_global(slope):
    return POLARS_X * slope + jnp.sin(POLARS_X)


@pytest.mark.parametrize("table", ["pandas", "polars", "xarray"])
def test_globals_and_closures_give_the_result_of_arrays(table):
    data = TABLES[table]({"x": X, "y": Y})

    def program():
        loc = predict_from_global(sample("slope", dist.Normal())) * jnp.cos(data["x"])
        sample("y", dist.Normal(loc), observed=data["y"])

    reference = regress(lambda slope, x: (x * slope + jnp.sin(x)) * jnp.cos(x))
    assert compute_log_joint(program) == pytest.approx(compute_log_joint(reference, X, Y))
    assert upix.simulate(model(program)(), draws=2)[0]["y"].shape == (4,)
    assert isinstance(POLARS_X, pl.Series)


@pytest.mark.parametrize("record", [types.SimpleNamespace, collections.namedtuple("Data", "x y")])
def test_a_record_of_columns_gives_the_result_of_arrays(record):
    program = regress(PREDICTORS["function"])
    data = record(x=pd.Series(X), y=pd.Series(Y))
    actual = compute_log_joint(lambda data: program(data.x, data.y), data)
    assert actual == pytest.approx(compute_log_joint(program, X, Y))


@pytest.mark.parametrize("is_argument", [True, False])
@pytest.mark.parametrize("data", [X, np.array([1, 2, 3, 4])])
@pytest.mark.parametrize(
    "convert", [jnp.array, lambda x: jnp.asarray(x, float), lambda x: jnp.stack([x, x])[0]]
)
def test_a_mask_that_jax_drops_is_refused(convert, data, is_argument):
    x, program = np.ma.masked_equal(data, 2), regress(lambda slope, x: slope * convert(x))
    bound = model(program)(x, Y) if is_argument else model(lambda: program(x, Y))()
    with pytest.raises(ModelError, match=r"'y'.*mask"):
        upix.infer(bound)


DAYS = np.array([3, 5, 8, 9], "timedelta64[D]")
UNREADABLE = {
    "masked": (np.ma.masked_equal(X, 2.0), "mask"),
    "timedelta": (DAYS.astype("timedelta64[ns]"), "unit"),
    "dates": (np.datetime64("2020-01-01") + DAYS, "unit"),
    "pandas timedelta": (pd.Series(DAYS), "unit"),
    "polars duration": (pl.Series(DAYS.astype("timedelta64[ms]")), "unit"),
    "list of timedelta": ([datetime.timedelta(days) for days in range(4)], "unit"),
    "polars null": (pl.Series([1, None, 2, 3]), "NaN"),
    "pandas NA": (pd.Series([True, None, False, True], dtype="boolean"), "NaN"),
}


@pytest.mark.parametrize("use", ["left", "right", "function", "parameter", "observed"])
@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_data_are_refused(name, use):
    data, word = UNREADABLE[name]
    arguments = (X, data) if use == "observed" else (data, Y)
    with pytest.raises(ModelError, match=f"{word}(.|\n)*test_data.py"):
        upix.infer(model(regress(PREDICTORS.get(use, PREDICTORS["left"])))(*arguments))


def test_masked_observations_may_be_masked_in_the_distribution():
    def program(y):
        normal = dist.Normal(sample("mean", dist.Normal()))
        sample("y", normal.mask(~np.ma.getmaskarray(y)), observed=y)

    actual = compute_log_joint(program, np.ma.masked_equal(Y, 3.0))
    assert actual == pytest.approx(compute_log_joint(program, Y[:3]))


def test_an_infinite_predictor_names_its_site_even_in_one_slp_of_several():
    x = np.array([1.0, 2.0, -np.inf, 3.0])

    def program():
        loc = sample("slope", dist.Normal()) * x if sample("on", dist.Bernoulli(0.5)) else 0.0
        sample("response", dist.Normal(loc), observed=Y)

    with pytest.raises(ModelError, match=r"'response'.*infinite"):
        upix.infer(model(program)())


@pytest.mark.parametrize(
    "family", [lambda x: dist.Bernoulli(logits=x), lambda x: dist.Poisson(jnp.exp(x))]
)
def test_an_infinite_predictor_does_not_silently_fix_the_sign_of_its_slope(family):
    x = np.array([1.0, -np.inf])
    with pytest.raises(ModelError, match=r"'y'.*infinite"):
        upix.infer(model(lambda: sample("y", family(sample("b", dist.Normal()) * x), [1, 0]))())


def test_an_infinite_offset_is_not_blamed_for_the_overflow_of_another_parameter():
    def program():
        loc = jax.nn.logsumexp(sample("b", dist.Normal()) + np.array([0.0, -np.inf]))
        sample("y", dist.Normal(loc, jnp.exp(sample("s", dist.Normal(0, 1e3)))), observed=Y)

    assert len(upix.simulate(model(program)(), draws=50)) == 50


def in_plate(statement):
    def program():
        slope = sample("slope", dist.Normal())
        with plate("rows", 4):
            statement(slope)

    return program


COLUMN = X[:, None]
BROADCASTS = {
    "predictor": in_plate(lambda slope: sample("y", dist.Normal(slope * COLUMN), observed=Y)),
    "both": in_plate(lambda slope: sample("y", dist.Normal(slope * COLUMN), observed=Y[:, None])),
    "response": in_plate(lambda slope: sample("y", dist.Normal(slope), observed=Y[:, None])),
    "residual": in_plate(lambda slope: sample("y", dist.Normal(), observed=Y - slope * COLUMN)),
    "factor": in_plate(lambda slope: factor("y", -((Y - slope * COLUMN) ** 2))),
    "latent": in_plate(lambda slope: sample("y", dist.Normal(slope * COLUMN))),
    "no plate": lambda: sample("y", dist.Normal(sample("b", dist.Normal()) * COLUMN + X), Y),
    "mask": lambda: sample("y", dist.Normal(X).mask(COLUMN > 0), observed=Y),
    "event": lambda: sample("y", dist.Normal(COLUMN, jnp.exp(X)).to_event(1), observed=Y),
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_a_column_vector_that_broadcasts_is_refused(name):
    with pytest.raises(ModelError, match=r"'y'.*\(4, 1\)"):
        compute_log_joint(BROADCASTS[name])


def test_a_square_table_is_accepted():
    def program():
        means = sample("means", dist.Normal(X))
        with plate("columns", 4):
            sample("whole", dist.Normal(means[:, None] * COLUMN), observed=np.outer(Y, Y))
            with plate("rows", 4):
                sample("repeated", dist.Normal(means[:, None]), observed=Y)

    assert np.isfinite(compute_log_joint(program))


def infer_effects(index, groups):
    def program():
        effects = sample("effects", dist.Normal().expand([3]))
        sample("y", dist.Normal(index(effects, groups)), observed=Y)

    return upix.infer(model(program)(), tolerance=0.1)


INDEXINGS = {
    "array": lambda effects, groups: effects[groups],
    "loop": lambda effects, groups: jnp.stack([effects[int(group)] for group in groups]),
    "column": lambda effects, groups: effects[pd.Series(groups)],
    "take": lambda effects, groups: jnp.take(effects, groups),
    "jit": lambda effects, groups: jax.jit(lambda a, i: a[i])(effects, groups),
    "vmap": lambda effects, groups: jax.vmap(lambda group: effects[group])(groups),
    "data": lambda effects, groups: effects[0] * jnp.asarray(X[:3])[groups],
    "add": lambda effects, groups: effects @ jnp.zeros(3).at[groups].add(X),
    "segment_sum": lambda effects, groups: effects @ jax.ops.segment_sum(X, groups, 3),
    "jit of vmap": lambda effects, groups: jax.jit(jax.vmap(lambda group: effects[group]))(groups),
    "vmap of jit": lambda effects, groups: jax.vmap(jax.jit(lambda group: effects[group]))(groups),
    "checkpoint": lambda effects, groups: jax.checkpoint(lambda a, i: a[i])(effects, groups),
    "scan": lambda effects, groups: jax.lax.scan(lambda c, i: (c, effects[i]), 0, groups)[1],
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_groups_numbered_from_one_are_refused(name):
    assert infer_effects(INDEXINGS[name], GROUPS - 1).converged
    pattern = "out of bounds" if name in ("scan", "checkpoint") else "index 3 of an axis of size 3"
    with pytest.raises(ModelError, match=f"'y'.*{pattern}(.|\n)*test_data.py"):
        infer_effects(INDEXINGS[name], GROUPS)


@pytest.mark.parametrize(
    "index",
    [
        lambda effects, groups: effects.at[groups].get(mode="clip"),
        lambda effects, groups: effects.at[groups].get(mode="fill", fill_value=0.0),
        lambda effects, groups: effects.at[jnp.asarray(groups)[-1]].get(mode="clip"),
        lambda effects, groups: jnp.take(effects, groups, mode="clip"),
        lambda effects, groups: effects @ jnp.zeros(3).at[groups].add(X, mode="drop"),
        lambda effects, groups: jnp.where(groups < 3, effects[groups], 0.0),
        lambda effects, groups: effects[groups] * (groups < 3),
        lambda effects, groups: effects[-groups],
        lambda effects, groups: jax.jit(lambda i: effects.at[i].get(mode="clip"))(3),
        lambda effects, groups: jax.lax.map(lambda i: effects.at[i].get(mode="clip"), groups),
        lambda effects, groups: jax.nn.one_hot(groups - 1, 2) @ effects[:2],
    ],
)
def test_an_index_out_of_bounds_is_allowed_if_explicit_or_unused(index):
    assert infer_effects(index, GROUPS).converged


def test_one_hot_of_groups_numbered_from_one_is_refused():
    with pytest.raises(ModelError, match=r"index 3.*one_hot(.|\n)*test_data.py"):
        infer_effects(lambda effects, groups: jax.nn.one_hot(groups, 3) @ effects, GROUPS)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_sampled_index_must_be_in_bounds_wherever_it_is_possible(is_pinned):
    def program(limit):
        k = sample("k", dist.DiscreteUniform(1, 4))
        sample("y", dist.Normal(jnp.asarray(X)[k]), observed=1.75)
        factor("limit", jnp.where(k <= limit, 0.0, -jnp.inf))
        return int(k) if is_pinned else None

    assert_pmf(upix.infer(model(program)(3)), "k", {2: 0.494, 3: 0.494})
    with pytest.raises(ModelError, match=r"'y'.*index 4"):
        upix.infer(model(program)(4))
