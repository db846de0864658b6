"""Measure the cost model's prices on JAX's default device, and compare `infer` there with a CPU.

    python benchmarks/accelerator.py [--rows 1000000] [--points 300] [--seconds 300]

Each measurement is a new process. Without an accelerator, the CPU runs the accelerator's code path.
"""

import argparse
import os
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import upix
from cold_start import ProcessError, measure_cold_start
from tables import format_header, format_row
from upix import dist, model, sample
from upix.api import Registry
from upix.graph import Program, record, variable

METHODS = ("anneal", "smc", "mcmc", "vi", "rjmcmc")
CPU_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "UPIX_ACCELERATOR": "0"}
CPU_CORE_COUNT = 2


@model
def logistic(x, y):
    weights = sample("weights", dist.Normal(jnp.zeros(x.shape[1]), 1.0))
    sample("y", dist.Bernoulli(logits=x @ weights), observed=y)


@model
def gaussian_process(x, y):
    amplitude, length, noise = sample("scales", dist.LogNormal(jnp.zeros(3), 1.0))
    kernel = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    covariance = kernel + noise**2 * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), observed=y)


def create_model(name: str, size: int) -> Any:
    rng = np.random.default_rng(0)
    if name == "logistic":
        x = rng.normal(size=(size, 10))
        return logistic(x, 1.0 * (rng.logistic(size=size) < x @ np.linspace(-1, 1, 10)))
    x = np.linspace(0, 10, size)
    return gaussian_process(x, np.sin(x) + 0.3 * rng.normal(size=size))


def time_calls(function: Callable[[], Any]) -> tuple[float, float]:
    """Return the nanoseconds of a first call, and the least of some later ones."""
    first, *later = timeit.repeat(function, number=1, repeat=4)
    return 1e9 * first, 1e9 * min(later)


def create_chain(length: int, width: int) -> Program:
    """Return a program of about `length` operations on a vector of `width` elements."""

    def iterate(x: Any) -> Any:
        for index in range(length // 2):
            x = jnp.tanh(x + (index + 3.0))
        return x

    position = variable(("position",), (width,), np.float64)
    return Program([position], [record(iterate, position)])


def measure_prices(sizes: dict[str, int]) -> Iterator[dict[str, tuple[float, float]]]:
    """Yield measured nanoseconds by name, each with the cost model's figure."""

    def time_program(program: Program, row_count: int) -> tuple[float, float]:
        rows = np.zeros((row_count, *program.inputs[0].shape))
        return time_calls(lambda: program(rows, compiled=True))

    with jax.enable_x64(True):
        yield {"start of JAX": (time_calls(lambda: jnp.zeros(1).block_until_ready())[0], 0.0)}
        for length in (2, 20, 200):
            program = create_chain(length, 1)
            first, dispatch = time_program(program, 1)
            yield {
                f"compiling {length} operations": (first - dispatch, program.compile_cost),
                f"dispatch of {length} operations": (dispatch, program.cost(1, True)),
            }
        program = create_chain(2, 1024)
        byte_count = 2 * 8 * 1024 * 1024
        costs = time_program(program, 1024)[1], program.estimate_transfer_cost(1024)
        yield {"a byte to or from the device": (costs[0] / byte_count, costs[1] / byte_count)}
        for name, size in sizes.items():
            program = Registry(create_model(name, size)).follow(()).densities.joint
            element_count = program._xla_work
            for row_count in (4, 256):
                first, call = time_program(program, row_count)
                costs = call, program.cost(row_count, True)
                label = f"{name}, batch of {row_count}"
                yield {
                    f"{label}: compiling and upload": (first - call, program.compile_cost),
                    f"{label}: call": costs,
                    f"{label}: element": tuple(x / row_count / element_count for x in costs),
                }


def run_inference(name: str, size: int, method: str, max_seconds: float) -> dict[str, Any]:
    if os.environ["UPIX_ACCELERATOR"] == "0" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CPU_CORE_COUNT])
    program, device = create_model(name, size), jax.devices()[0].device_kind
    start = time.perf_counter()
    result = upix.infer(program, method=method, max_seconds=max_seconds)
    seconds = time.perf_counter() - start
    evidence = result.log_evidence
    return {
        "Device": device,
        "Seconds": f"{seconds:.2f}",
        "Compiling": f"{result.seconds['compile']:.2f}",
        "Converged": result.converged,
        "log Z": "" if evidence is None else f"{evidence:.3f} ± {result.log_evidence_se:.2g}",
    }


def run_child(
    function: str, arguments: Any, timeout: float, is_cpu: bool = False
) -> dict[str, Any]:
    """Return what `function` reports within `timeout` seconds. A failure is printed, not raised."""
    saved = os.environ.copy()
    os.environ.update(CPU_ENVIRONMENT if is_cpu else {"UPIX_ACCELERATOR": "1"})
    try:
        if timeout <= 0:
            return {}
        return measure_cold_start(f"accelerator:{function}", *arguments, timeout=timeout).report
    except ProcessError as error:
        print(error)
        return {}
    finally:
        os.environ.clear()
        os.environ.update(saved)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=10**6, help="of the logistic regression")
    parser.add_argument("--points", type=int, default=300, help="of the Gaussian process")
    parser.add_argument("--seconds", type=float, default=300, help="the timeout of the command")
    parser.add_argument("--methods", nargs="*", default=METHODS, help="also run on the device")
    options = parser.parse_args(arguments)
    sizes = {"logistic": options.rows, "gp": options.points}
    deadline, max_child_seconds = time.time() + 0.98 * options.seconds, options.seconds / 6

    print("## Prices\n")
    print(format_header("Nanoseconds", "Measured", "Cost model"), flush=True)
    for name, costs in run_child("measure_prices", [sizes], max_child_seconds).items():
        print(format_row(name, *(f"{cost:.3g}" for cost in costs)), flush=True)

    print("\n## Inference\n")
    columns = "Device", "Seconds", "Compiling", "Converged", "log Z"
    print(format_header("Model", "Method", *columns), flush=True)
    cases = [*sizes.items(), ("logistic", 200)]
    runs = [(*case, "auto", is_cpu) for case in cases for is_cpu in (False, True)]
    runs += [("logistic", options.rows // 50, method, False) for method in options.methods]
    for name, size, method, is_cpu in runs:
        timeout = min(max_child_seconds / (1 if method == "auto" else 2), deadline - time.time())
        report = run_child("run_inference", [name, size, method, 0.8 * timeout], timeout, is_cpu)
        print(
            format_row(f"{name} {size}", method, *(report.get(x, "no result") for x in columns)),
            flush=True,
        )


if __name__ == "__main__":
    main()
