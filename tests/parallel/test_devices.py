"""Sharding, on CPU devices that stand in for accelerators, and single precision."""

import ipaddress
import os
import socket
import threading

import jax
import numpy as np
import pytest
from scipy import special

import upix
from checks import assert_evidence, assert_pmf, assert_within
from parallel.subjects import (
    DATA,
    METHODS,
    HookedMethod,
    digest_result,
    ignore_convergence_warnings,
    log_evidence,
    log_joint,
    read_output,
    run_inference,
    start_process,
    summands,
)
from upix import dist, model, plate, sample
from upix.api import Meter, Registry, Target, compiled_blocks, create_generator
from upix.devices.placement import Placement, get_placement, use_placement
from upix.executors import Devices, Plates
from upix.graph import ancestors, xla
from upix_kernels import RW
from upix_mcmc import Chains

THREE_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}


def list_executables(count):
    """The text of each program that was compiled for `count` devices."""
    texts = [executable.as_text() for executable in xla.executable_cache.values()]
    return [text for text in texts if f"num_partitions={count}" in text]


def run_on_each_placement(method):
    for executor in (Devices(jax.devices()[2:]), "devices", "serial"):
        print(digest_result(run_inference(method, executor=executor)))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_number_of_devices_changes_no_answer(method):
    with start_process(run_on_each_placement, method, **THREE_DEVICES) as process:
        assert len(set(read_output(process))) == 1


@model
def schools(y):
    mean = sample("mean", dist.Normal(0.0, 2.0))
    with plate("schools", len(y)):
        effects = sample("effects", dist.Normal(mean, 0.5))
        sample("y", dist.Normal(effects, 1.0), observed=y)


def use_three_devices():
    program = Registry(summands(DATA)).follow((2,)).densities.gradient
    rows = np.random.default_rng(0).normal(size=(2000, 2)), np.ones(2000)
    for is_accelerator, rounding in (("1", 1e-9), ("0", 0.0)):
        os.environ["UPIX_ACCELERATOR"] = is_accelerator
        # More blocks than devices, so that the last group is short.
        blocks = [(np.arange(4.0) + index, np.asarray(index)) for index in range(5)]
        doubled = compiled_blocks("double", lambda two, x: (two * x[0], x[1]), np.float64(2))
        np.testing.assert_equal(list(doubled(blocks)), [(2 * x, index) for x, index in blocks])

        xla.executable_cache.clear()
        spread = program(*rows, compiled=True)
        assert len(list_executables(3)) == 1 if rounding else len(xla.executable_cache) == 3
        with jax.default_device(jax.devices()[1]):
            for together, alone in zip(spread, program(*rows, compiled=True), strict=True):
                np.testing.assert_allclose(together, alone, rtol=0, atol=rounding)

    # SLPs: each on a device of its own.
    seen, barrier = set(), threading.Barrier(3)

    def record_device(slp, state, request):
        if not state:
            barrier.wait(60)
            seen.add(get_placement().devices)

    assert digest_result(
        run_inference(HookedMethod(record_device), executor="devices")
    ) == digest_result(run_inference("importance"))
    assert seen == {(device,) for device in jax.devices()}

    # Plates, of a size that the devices divide and of one that they do not.
    for y in (DATA, DATA[:11]):
        xla.executable_cache.clear()
        result = upix.infer(summands(y), executor="plates", method="importance", tolerance=0.04)
        assert_evidence(result, log_evidence(y))
        assert any("all-reduce" in text for text in list_executables(3))
    print("done")


def test_rows_slps_and_plates_on_three_devices():
    with start_process(use_three_devices, **THREE_DEVICES) as process:
        assert read_output(process) == ["done"]


def shard_plate(method):
    result = run_inference(method, executor="plates")
    assert_pmf(result, "count", dict(enumerate(special.softmax(log_joint(DATA)), 1)), 0.04)
    assert any("all-reduce" in text for text in list_executables(3))
    print("done")


@pytest.mark.slow
@pytest.mark.parametrize("method", [case for case in METHODS if case.values != ("exact",)])
def test_every_method_over_a_plate(method):
    with start_process(shard_plate, method, **THREE_DEVICES) as process:
        assert read_output(process) == ["done"]


def shard_chains():
    slp = Registry(summands(DATA)).follow((1,))

    def ends(count, where):
        rng, meter = create_generator(0), Meter()
        target = Target.of(slp, meter)
        start = target.evaluate(rng.uniform(1.7, 2.5, (count, 1)))
        with use_placement(where), jax.enable_x64(True):
            chains = Chains(RW(), target, start, meter, rng, expected_step_count=np.inf)
            chains.run(1)
            chains.run(200, thin=200)
        return chains.particles.position

    # Five blocks, the last with a spare row.
    count, devices = 4999, tuple(jax.devices())
    together = ends(count, Placement(devices))
    assert sum("while" in each.as_text() for each in xla.executable_cache.values()) == 3
    np.testing.assert_array_equal(together, ends(count, Placement(devices[:1])))
    assert len(np.unique(together)) == count
    precision = len(DATA) + 1.5**-2
    assert_within(together.mean(), DATA.sum() / precision, (count * precision) ** -0.5)
    assert_within(together.var() * precision, 1.0, (2 / count) ** 0.5)

    xla.executable_cache.clear()
    np.testing.assert_allclose(ends(8, Placement(devices, len(DATA))), ends(8, Placement(devices)))
    assert any("while" in text and "all-reduce" in text for text in list_executables(3))
    print("done")


@pytest.mark.slow
def test_compiled_chains_on_three_devices():
    with start_process(shard_chains, **THREE_DEVICES) as process:
        assert read_output(process) == ["done"]


def shard_restarts():
    from upix_vi.gradient_steps import GradientStepper
    from upix_vi.guides import AffineMap, Gaussian
    from upix_vi.staging import stage_family
    from upix_vi.training import Trainer

    os.environ["UPIX_ACCELERATOR"] = "1"

    def trained(restarts, y=DATA):
        stage_family.cache_clear()
        slp = Registry(summands(y)).follow((1,))
        trainer = Trainer(slp, Gaussian(1, False), Meter(), create_generator(0))
        starts = np.linspace(1.5, 2.5, restarts)[:, None]
        with jax.enable_x64(True):
            return trainer.train(
                trainer.init_guides(AffineMap(starts, starts / 5)), 200, 8, None
            ).affine_map

    precision = len(DATA) + 1.5**-2
    for y in (DATA, DATA + 0.3):
        # Two spare rows, and enough for the loop to be worth compiling.
        centres, scales = trained(10_000, y)
        assert sum("while" in text for text in list_executables(3)) == 1
        # A normal guide fits this posterior exactly, so its gradient has no noise at the end.
        np.testing.assert_allclose(centres, y.sum() / precision, atol=0.01 * precision**-0.5)
        np.testing.assert_allclose(scales, precision**-0.5, rtol=0.01)

    on_host = trained(7)
    GradientStepper.should_compile = lambda *_: True
    np.testing.assert_allclose(trained(7), on_host, rtol=1e-6)
    print("done")


@pytest.mark.slow
def test_restarts_on_three_devices():
    with start_process(shard_restarts, **THREE_DEVICES) as process:
        assert read_output(process) == ["done"]


def run_host(port, index, checkpoint):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    options = {"executor": Plates("schools"), "tolerance": 0.05}
    result = upix.infer(schools(DATA), checkpoint=checkpoint, **options)
    assert any("all-reduce" in text for text in list_executables(2))
    assert upix.infer(schools(DATA), checkpoint=checkpoint, **options).mean("mean") == result.mean(
        "mean"
    )
    # One host's clock ends the run for both.
    with ignore_convergence_warnings():
        limit = {"max_seconds": [1e-3, 600][int(index)], "tolerance": 1e-3}
        assert not upix.infer(schools(DATA), **options | limit).converged
    with pytest.raises(upix.ModelError, match="out of step"):
        upix.infer(schools(DATA), seed=int(index), **options)
    print(float(result.mean("mean")))


def test_a_plate_over_two_hosts(tmp_path):
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("JAX's collectives would listen on this host's network address")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        start_process(run_host, port, 0, tmp_path / "run", JAX_PLATFORMS="cpu") as first,
        start_process(run_host, port, 1, tmp_path / "run", JAX_PLATFORMS="cpu") as second,
    ):
        means = [float(read_output(host)[-1]) for host in (first, second)]
    precision = 1 / 4 + len(DATA) / 1.25
    assert means[0] == means[1]
    assert_within(means[0], DATA.sum() / 1.25 / precision, 2 * 0.05 * precision**-0.5)


def test_a_missing_plate_is_named():
    with pytest.raises(upix.ModelError, match="plate named 'pupils'"):
        run_inference(executor=Plates("pupils"))


def test_the_accelerator_path_matches_the_closed_form(monkeypatch):
    monkeypatch.setenv("UPIX_ACCELERATOR", "1")
    assert_evidence(run_inference(executor="auto", dtype="float32"), log_evidence(DATA))


def test_batches_fit_the_memory_budget(monkeypatch):
    monkeypatch.setenv("UPIX_ACCELERATOR", "1")
    monkeypatch.setenv("UPIX_BATCH_MB", "4")
    program = Registry(summands(np.tile(DATA, 83))).follow((2,)).densities.gradient
    rows = np.random.default_rng(0).normal(size=(3000, 2)), np.ones(3000)
    before = set(xla.executable_cache)
    np.testing.assert_allclose(program(*rows, compiled=True)[2], program(*rows)[2], rtol=1e-9)
    (key,) = set(xla.executable_cache) - before
    memory = xla.executable_cache[key].memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4 * 2**20

    monkeypatch.setenv("UPIX_BATCH_MB", "a lot")
    with pytest.raises(ValueError, match="UPIX_BATCH_MB"):
        program(*rows, compiled=True)


def test_single_precision_computes_in_float32_and_sums_in_float64():
    y = np.random.default_rng(1).normal(size=200_000)
    positions = np.random.default_rng(2).normal(size=(4, 2)) / 10
    narrow, wide = (
        Registry(summands(y), dtype=dtype).follow((2,)).densities
        for dtype in ("float32", "float64")
    )
    products = [node for node in ancestors(narrow.joint.outputs) if node.kind in ("mul", "square")]
    assert {node.dtype for node in products} == {np.dtype("float32")}
    for compiled in (False, True):
        # A float32 total of 300,000 would be off by up to 0.016 from its last rounding alone.
        got, expected = (
            d.gradient(positions, np.ones(4), compiled=compiled) for d in (narrow, wide)
        )
        np.testing.assert_allclose(got[1], expected[1], atol=0.002, rtol=0)
        np.testing.assert_allclose(got[2], expected[2], rtol=1e-3)


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match="dtype must be"):
        run_inference(dtype="float16")
