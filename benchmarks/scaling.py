"""Time and error as chains and particles grow.

    python benchmarks/scaling.py [--max-power 20] [--plot scaling.png]

It runs on JAX's default devices, in the two-step SLP of the pedestrian (Mak et al. 2021), and
scores the posterior of the start against quadrature.
"""

import argparse
import functools
import time
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

from cases.case import load_example
from tables import format_header, format_row
from upix.api import (
    SLP,
    Meter,
    Registry,
    Target,
    create_generator,
    draw_prior,
    normalised,
    resample_systematic,
)
from upix_kernels import DHMC
from upix_mcmc import Chains

KERNEL, STEP_COUNT = DHMC(50, 0.05, 0.15), 4
GRID = np.linspace(0, 2, 201)


def compute_reference_cdf() -> np.ndarray:
    """Return the cdf of the start, given two steps. The second is integrated in closed form."""
    start, first = (np.arange(1000)[:, None] + 0.5) / 500, (np.arange(1000) + 0.5) / 500 - 1
    position, distance = start + first, np.abs(first)
    likelihoods = stats.norm.cdf(distance + 1, 1.1, 0.1) - stats.norm.cdf(
        distance + position, 1.1, 0.1
    )
    masses = np.where((position > 0) & (position < 1), likelihoods, 0.0).sum(axis=1)
    return np.interp(GRID, np.arange(1001) / 500, np.cumsum([0, *masses]) / masses.sum())


def draw_weighted_prior(slp: SLP, count: int, rng: np.random.Generator) -> tuple[dict, np.ndarray]:
    values = draw_prior(slp.latents, count, rng)
    (log_weights,) = slp.densities.likelihood(*values.values(), compiled=True)
    return values, normalised(log_weights)


class Point(NamedTuple):
    count: int
    #: The seconds of the first run, which compiles, and of a second.
    cold_seconds: float
    warm_seconds: float
    error: float


def measure_point(count: int, draw, reference: np.ndarray) -> Point:
    """`draw()` gives values of the start and their weights."""
    seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        starts, weights = draw()
        seconds.append(time.perf_counter() - start_time)
    cdf = np.cumsum([0, *np.histogram(starts, GRID, weights=weights)[0]])
    return Point(count, *seconds, float(np.abs(cdf - reference).max()))


def measure_scaling(max_power: int, stride: int) -> dict[str, list[Point]]:
    slp = Registry(load_example("pedestrian").walk(1.1)).follow((1, 1, 0))
    rng, reference = create_generator(0), compute_reference_cdf()
    # Chains start from few points, so that a small error needs them to mix.
    values, weights = draw_weighted_prior(slp, 2**16, rng)
    initial_positions = slp.space.unconstrain(values)[resample_systematic(weights, 256, rng)]

    def sample_particles(count: int):
        values, weights = draw_weighted_prior(slp, count, rng)
        return values["start"], weights

    def sample_chains(count: int):
        meter = Meter()
        target = Target.of(slp, meter)
        particles = target.evaluate(initial_positions).take(
            rng.integers(len(initial_positions), size=count)
        )
        chains = Chains(KERNEL, target, particles, meter, rng, expected_step_count=np.inf)
        # The first step shows what a step costs.
        chains.run(1)
        chains.run(STEP_COUNT - 1, thin=STEP_COUNT - 1)
        return slp.space.constrain(chains.particles.position)["start"], np.full(count, 1 / count)

    runs = {
        "importance particles": sample_particles,
        f"DHMC chains of {STEP_COUNT} steps": sample_chains,
    }
    table: dict[str, list[Point]] = {}
    for name, run in runs.items():
        print(f"\n## {name}\n")
        print(
            format_header("Count", "Cold seconds", "Warm seconds", "Per second", "Error"),
            flush=True,
        )
        for count in (2**power for power in sorted({*range(0, max_power, stride), max_power})):
            point = measure_point(count, functools.partial(run, count), reference)
            table.setdefault(name, []).append(point)
            values = point.cold_seconds, point.warm_seconds, count / point.warm_seconds, point.error
            print(format_row(count, *(f"{value:.3g}" for value in values)), flush=True)
    return table


def plot_scaling(table: dict[str, list[Point]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    times, errors = figure.subplots(1, 2)
    for name, points in table.items():
        counts, _, warm, error = zip(*points, strict=True)
        times.loglog(counts, warm, "o-", label=name)
        errors.loglog(counts, error, "o-")
    times.set(xlabel="chains or particles", ylabel="seconds, once compiled")
    errors.set(xlabel="chains or particles", ylabel="largest error in the cdf")
    times.legend()
    figure.suptitle(f"{jax.device_count()} × {jax.devices()[0].device_kind}")
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--max-power", type=int, default=20, help="go up to 2^MAX_POWER")
    parser.add_argument("--stride", type=int, default=4, help="in steps of 2^STRIDE")
    parser.add_argument("--plot", help="the file for a plot")
    options = parser.parse_args(arguments)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        table = measure_scaling(options.max_power, options.stride)
    if options.plot:
        plot_scaling(table, options.plot)


if __name__ == "__main__":
    main()
