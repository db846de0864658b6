"""Counting the dispatches, transfers and nominal work of a run on the host and on the device."""

from dataclasses import dataclass, field

import jax
import numpy as np

from upix.devices import uploads
from upix.graph import Program, xla
from upix.sampling.driver import Driver
from upix_jumps.tempered import compilation
from upix_jumps.tempered.kernel import STEPS_PER_SWEEP
from upix_vi.gradient_steps import GradientStepper


@dataclass
class Traffic:
    """Work is in nominal nanoseconds at the device's price, wherever it is done."""

    dispatch_count: int = 0
    #: The bytes of each host array that is sent to the device.
    upload_sizes: list[int] = field(default_factory=list)
    #: An upper bound on the downloads, since some results stay on the device.
    result_bytes: int = 0
    host_work: float = 0.0
    device_work: float = 0.0
    #: The rows and the dispatches of each call of the tempered chains' compiled loop.
    sweep_calls: list[tuple[int, int]] = field(default_factory=list)

    @property
    def host_share(self) -> float:
        return self.host_work / (self.host_work + self.device_work)


def estimate_work(program, row_count):
    return program.cost(row_count, True) - program.cost(0, True)


def record_traffic(monkeypatch) -> Traffic:
    """Select the accelerator's defaults, and return counters that later runs add to."""
    traffic, compile_uncached = Traffic(), xla._compile_uncached
    run_compiled_sweeps = compilation.run_compiled_sweeps
    monkeypatch.setenv("UPIX_ACCELERATOR", "1")
    monkeypatch.setattr(xla, "executable_cache", {})
    monkeypatch.setattr(uploads, "_device_copies", {})

    def observe(owner, name, count):
        original = getattr(owner, name)

        def call(*arguments, **keywords):
            count(*arguments, **keywords)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    def count_uploads(tree, *_, **__):
        arrays = (x for x in jax.tree.leaves(tree) if not isinstance(x, jax.Array))
        traffic.upload_sizes += [np.asarray(array).nbytes for array in arrays]

    def compile_counting(*options):
        executable = compile_uncached(*options)

        def dispatch(*arguments):
            count_uploads(arguments)
            results = executable(*arguments)
            traffic.dispatch_count += 1
            traffic.result_bytes += sum(x.nbytes for x in jax.tree.leaves(results))
            return results

        return dispatch

    def count_call(program, *arrays, compiled=False):
        work = estimate_work(program, len(arrays[0]) if arrays else 1)
        if compiled or not program.interpretable:
            traffic.device_work += work
        else:
            traffic.host_work += work

    def count_batch(program, row_count):
        traffic.device_work += estimate_work(program, row_count)

    def count_loop(driver, chunk, first, length, state):
        traffic.device_work += length * state.usage.compiled_cost / state.usage.step_count

    def count_gradient_steps(stepper, slp, meter, guide_state, noise, learning_rates):
        for program, row_count in stepper._list_programs(slp):
            count_batch(program, row_count * len(noise) * len(learning_rates))

    def run_sweeps(kernel, traceable, arguments, chains, sweep_count, rng):
        step_count = compilation.BATCH_LENGTH * sweep_count * STEPS_PER_SWEEP
        traffic.device_work += step_count * len(chains.log_weight) * traceable.device_row_cost
        first_count = traffic.dispatch_count
        results = run_compiled_sweeps(kernel, traceable, arguments, chains, sweep_count, rng)
        traffic.sweep_calls.append((len(chains.log_weight), traffic.dispatch_count - first_count))
        return results

    monkeypatch.setattr(xla, "_compile_uncached", compile_counting)
    observe(jax, "device_put", count_uploads)
    observe(Program, "__call__", count_call)
    observe(Driver, "_run_compiled", count_loop)
    observe(GradientStepper, "run_on_devices", count_gradient_steps)
    monkeypatch.setattr(compilation, "run_compiled_sweeps", run_sweeps)
    return traffic
