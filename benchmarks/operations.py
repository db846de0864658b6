"""The time of each use of a result: printing, prediction, files, ArviZ and plots."""

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray  # noqa: F401  # Imported here to exclude it from the time of `to_arviz`.

import upix
from upix import deterministic, dist, model, sample

COLUMN_COUNT, NEW_ROW_COUNT = 30, 10


@model
def polynomial(x, y=None):
    """Six SLPs."""
    basis = np.polynomial.hermite_e.hermevander(x[:, 0], 5)
    term_count = sample("terms", dist.DiscreteUniform(1, 6))
    weights = sample("weights", dist.Normal(0.0, 0.3).expand([term_count]))
    mean = deterministic("mean", basis[:, :term_count] @ weights)
    sample("y", dist.Normal(mean, sample("noise", dist.HalfNormal(2.0))), observed=y)


@model
def selection(x, y=None):
    """2³⁰ SLPs, of which chains visit thousands."""
    mean = sample("intercept", dist.Normal(0.0, 2.0)) * np.ones(len(x))
    for index, column in enumerate(x.T):
        if sample(f"included_{index}", dist.Bernoulli(0.3)):
            mean = mean + sample(f"slope_{index}", dist.Normal(0.0, 0.3)) * column
    mean = deterministic("mean", mean)
    sample("y", dist.Normal(mean, sample("noise", dist.HalfNormal(2.0))), observed=y)


def create_operations(
    result: upix.Result, program: Callable, x: np.ndarray, y: np.ndarray, path: Path
) -> dict[str, Callable[[], Any]]:
    """Return the operations by label. `x` and `y` are new data, and `path` is for the file."""

    def render(figure: plt.Figure) -> None:
        figure.savefig(io.BytesIO())
        plt.close(figure)

    return {
        "`print`": lambda: str(result),
        "`to_dataframe`": result.to_dataframe,
        "`predict`": lambda: result.predict(program(x)).mean("y"),
        "`predict`, `log_density`": lambda: result.predict(program(x, y)).log_density,
        "`simulate`": lambda: upix.simulate(program(x)),
        "`save`": lambda: result.save(path),
        "`load`": lambda: upix.load(path),
        "`to_arviz`": result.to_arviz,
        "`plot`": lambda: render(result.plot("noise")),
        "`plot_histogram_by_slp`": lambda: render(upix.plot_histogram_by_slp(result, "noise")),
        "`plot_band`": lambda: render(result.plot_band("mean")),
        "`plot_corner`": lambda: render(result.plot_corner()),
        "`plot_weights`": lambda: render(result.plot_weights()),
    }


def simulate_data(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count + NEW_ROW_COUNT, COLUMN_COUNT))
    return x, rng.normal(0.5 + 0.5 * x[:, :3].sum(axis=1))


def time_operations(
    name: str, scale: int, seed: int, max_seconds: float, clock: Callable = time.perf_counter
) -> Iterator[dict[str, Any]]:
    """Infer the model `name` on 100 × `scale` rows, then time the first call of each operation."""
    plt.switch_backend("agg")
    program, row_count = globals()[name], 100 * scale
    x, y = simulate_data(row_count)
    start = clock()
    result = upix.infer(
        program(x[:row_count], y[:row_count]),
        method="rjmcmc" if program is selection else "auto",
        seed=seed,
        max_seconds=max_seconds,
    )
    seconds = {"`infer`": clock() - start}
    yield {"is_converged": result.converged, "slp_count": len(result.slps)}
    with tempfile.TemporaryDirectory() as directory:
        arguments = program, x[row_count:], y[row_count:], Path(directory, "result.nc")
        for label, operation in create_operations(result, *arguments).items():
            start = clock()
            operation()
            seconds[label] = clock() - start
            yield {"operation_seconds": seconds}
