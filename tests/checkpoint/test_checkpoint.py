"""A resumed run equals an uninterrupted one, and any other file is refused."""

import contextlib
import json
import os
import signal
import sqlite3
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import upix
from checks import assert_evidence, assert_within
from parallel.subjects import (
    DATA,
    METHODS,
    CountingExecutor,
    digest_result,
    ignore_convergence_warnings,
    interrupt_after,
    log_evidence,
    read_output,
    run_inference,
    start_process,
    summands,
)
from upix import CheckpointError, dist, model, sample
from upix.api import Draws, Effort, Estimate, draw_prior, log_sum, normalised
from upix.checkpoint.codec import build_instance, decode, encode
from upix.checkpoint.database import Database
from upix.digest import digest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run's file?.upix"


def run_and_count(method="auto", **options):
    """The answer, and how many visits were computed for it."""
    executor = CountingExecutor()
    return digest_result(run_inference(method, executor=executor, **options)), executor.count


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_equals_an_uninterrupted_one(method, path):
    expected, visits = run_and_count(method, tolerance=0.02)
    with pytest.raises(KeyboardInterrupt):
        run_inference(method, tolerance=0.02, checkpoint=path, executor=interrupt_after(visits - 1))
    assert run_and_count(method, tolerance=0.02, checkpoint=path) == (expected, 1)
    assert run_and_count(method, tolerance=0.02, checkpoint=path) == (expected, 0)
    assert os.listdir(path.parent) == [path.name]


def run_and_kill_during_write(method, path):
    executor, write = CountingExecutor(), Database.write

    def write_and_exit(*arguments):
        write(*arguments)
        if executor.count >= 3:
            os.kill(os.getpid(), signal.SIGKILL)

    Database.write = write_and_exit
    run_inference(method, checkpoint=path, executor=executor)


def run_with_full_disk(method, path):
    import resource

    def shrink(number):
        if number == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{path}-wal") + 99, -1))

    with pytest.warns(RuntimeWarning, match="could not be written"):
        print(
            digest_result(
                run_inference(method, checkpoint=path, executor=CountingExecutor(before=shrink))
            )
        )


posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
METHODS_ONE_FAST = [
    pytest.param(*case.values, marks=[] if case.values == ("auto",) else [pytest.mark.slow])
    for case in METHODS
]


@posix
@pytest.mark.parametrize("method", METHODS_ONE_FAST)
def test_resuming_after_kill_9(method, path):
    with start_process(run_and_kill_during_write, method, path) as process:
        expected, visits = run_and_count(method)
        assert process.wait(300) == -signal.SIGKILL
    assert run_and_count(method, checkpoint=path) == (expected, visits - 2)


@posix
@pytest.mark.parametrize("method", METHODS_ONE_FAST)
def test_a_full_disk_loses_neither_the_run_nor_the_file(method, path):
    with start_process(run_with_full_disk, method, path) as process:
        expected, visits = run_and_count(method)
        assert read_output(process) == [expected]
    assert run_and_count(method, checkpoint=path) == (expected, visits - 2)


def test_a_run_that_reached_a_limit_continues_with_a_higher_one(path):
    expected, visits = run_and_count(tolerance=0.005)
    slow = CountingExecutor(before=lambda number: number == 1 and time.sleep(2.5))
    with ignore_convergence_warnings():
        assert not run_inference(
            tolerance=0.005, max_seconds=2, checkpoint=path, executor=slow
        ).converged
    resumed, computed = run_and_count(tolerance=0.005, checkpoint=path)
    assert resumed == expected
    assert 0 < computed < visits


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed"),
        ({"proposer": "prior"}, "proposer"),
        ({"dtype": "float32"}, "dtype"),
        ({"method": "anneal"}, "method"),
        ({"kernel": "rw"}, "kernel"),
    ],
)
def test_another_call_is_refused(change, words, path):
    run_inference(checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=words):
        run_inference(checkpoint=path, **change)
    assert path.read_bytes() == before


def make_variant(y=DATA, family=dist.Normal, power=2, turns=3):
    @model
    def closure():
        x = sample("x", dist.Normal()) ** power
        x = jax.lax.fori_loop(0, 2, lambda _, x: x / turns, x)
        sample("y", family(x, 3.0), observed=y)

    return closure()


@pytest.mark.parametrize(
    "change", [{"y": DATA + 1e-12}, {"family": dist.Laplace}, {"power": 3}, {"turns": 4}]
)
def test_another_model_is_refused(change, path):
    upix.infer(make_variant(), tolerance=0.1, checkpoint=path)
    upix.infer(make_variant(), tolerance=0.1, checkpoint=path)
    with pytest.raises(CheckpointError, match="another model or other data"):
        upix.infer(make_variant(**change), tolerance=0.1, checkpoint=path)


GAIN = 1.0
SETTINGS = SimpleNamespace(gain=1.0)


@dataclass
class Amplifier:
    gain: float = 1.0

    def __call__(self, x):
        return self.gain * GAIN * SETTINGS.gain * np.asarray(x)


@pytest.mark.parametrize("owner", ["module", "namespace", "instance"])
def test_a_change_behind_a_callback_is_refused(owner, path, monkeypatch):
    amplifier = Amplifier()

    def amplify(x):
        return amplifier(x)

    @model
    def program():
        x, shape = sample("x", dist.Normal(0.0, 2.0)), jax.ShapeDtypeStruct((), float)
        mean = jax.pure_callback(amplify, shape, x, vmap_method="expand_dims")
        sample("y", dist.Normal(mean, 1.0), observed=2.0)

    first = upix.infer(program(), tolerance=0.1, checkpoint=path)
    assert upix.infer(program(), tolerance=0.1, checkpoint=path).mean("x") == first.mean("x")
    targets = {"module": sys.modules[__name__], "namespace": SETTINGS, "instance": amplifier}
    monkeypatch.setattr(targets[owner], "GAIN" if owner == "module" else "gain", 1.001)
    with pytest.raises(CheckpointError, match="another model"):
        upix.infer(program(), tolerance=0.1, checkpoint=path)


@pytest.mark.parametrize("method", METHODS)
def test_a_run_continues_to_a_tighter_tolerance(method, path):
    run_inference(method, tolerance=0.2, checkpoint=path)
    result = run_inference(method, tolerance=0.02, checkpoint=path)
    assert result.converged
    if method == "vmp":
        assert all(len(slp.posterior.weights) >= 0.02**-2 for slp in result.slps)
    elif method != "exact":
        assert_evidence(result, log_evidence(DATA))
    assert run_and_count(method, tolerance=0.2, checkpoint=path) == (digest_result(result), 0)


@dataclass(frozen=True)
class Sample:
    draws: Draws


@dataclass(frozen=True)
class LikelihoodWeighting:
    """A third-party method, which keeps no progress inside a visit."""

    def advance(self, slp, state, request):
        rows = int(request.effort / 200) + (len(state.draws.weights) if state else 4096)
        values = draw_prior(slp.latents, rows, request.rng())
        (log_weights,) = request.meter().run(slp.densities.likelihood, *values.values())
        weights = normalised(log_weights)
        size, log_mean = 1 / (weights @ weights), log_sum(log_weights) - np.log(rows)
        return Sample(Draws(values, weights)), Estimate(log_mean, size**-0.5, size, 200 * rows)

    def draws(self, slp, state):
        return state.draws


@pytest.mark.parametrize("change", ["version", "class", "damage"])
def test_an_unreadable_state_continues_from_the_estimate_and_draws(change, path, monkeypatch):
    first = run_inference(LikelihoodWeighting(), tolerance=0.01, checkpoint=path)
    if change == "version":
        monkeypatch.setattr(LikelihoodWeighting, "state_version", 1, raising=False)
    elif change == "class":
        monkeypatch.setattr(sys.modules[__name__], "Sample", Renamed)
    else:
        execute_sql(path, "UPDATE records SET content = '' WHERE kind = 'state'")
    assert run_and_count(LikelihoodWeighting(), tolerance=0.01, checkpoint=path) == (
        digest_result(first),
        0,
    )
    result = run_inference(LikelihoodWeighting(), tolerance=0.005, checkpoint=path)
    assert_evidence(result, log_evidence(DATA))
    single = result.slp("count=1")
    assert single.log_evidence_se < first.slp("count=1").log_evidence_se
    precision = len(DATA) + 1.5**-2
    error = (precision * single.diagnostics["effective_size"]) ** -0.5
    assert_within(single.mean("terms")[0], DATA.sum() / precision, error)
    assert run_and_count(LikelihoodWeighting(), tolerance=0.005, checkpoint=path) == (
        digest_result(result),
        0,
    )


@dataclass(frozen=True)
class Renamed:
    posterior: Draws

    @property
    def draws(self):
        return self.posterior


class Repeating(upix.DCC):
    """Visits one more SLP in each round, and counts the rounds itself."""

    max_iterations = 4

    def initialise_active_slps(self, active_slps, inactive_slps, rng_key):
        self.round_count = 1
        active_slps.append(self.registry.follow((1,)))

    def update_active_slps(self, active_slps, inactive_slps, rng_key):
        self.round_count += 1
        if self.round_count <= 3:
            active_slps.append(self.registry.follow((self.round_count,)))


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_a_subclass_with_state_of_its_own_resumes(count, path):
    def run_subclass(executor, checkpoint):
        options = {"method": "importance", "executor": executor, "checkpoint": checkpoint}
        with ignore_convergence_warnings():
            return digest_result(Repeating(summands(DATA), **options).run())

    with pytest.raises(KeyboardInterrupt):
        run_subclass(interrupt_after(count), path)
    assert run_subclass(executor := CountingExecutor(), path) == run_subclass("serial", None)
    assert executor.count == 9 - count


def test_the_file_does_not_grow_with_superseded_states(path):
    class Revisiting(upix.DCC):
        def allocate(self, standings):
            return {entry.slp.path: Effort() for entry in standings}

    sizes = []
    for Revisiting.max_iterations in (3, 30):
        with ignore_convergence_warnings():
            Revisiting(summands(DATA), method=LikelihoodWeighting(), checkpoint=path).run()
        sizes.append(path.stat().st_size)
    assert sizes[1] < 1.5 * sizes[0]


def test_the_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run_inference(checkpoint="~/run")
    assert os.listdir(tmp_path) == ["run"]


def test_other_data_are_refused(path):
    run_inference(checkpoint=path)
    with pytest.raises(CheckpointError, match="differs in its data"):
        upix.infer(summands(DATA[1:]), tolerance=0.04, checkpoint=path)


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as file:
        file.execute(statement)


def test_other_files_are_not_modified(path):
    path.write_text("a thesis\n" * 100)
    with pytest.raises(CheckpointError, match="not a database"):
        run_inference(checkpoint=path)
    assert path.read_text() == "a thesis\n" * 100
    path.unlink()
    execute_sql(path, "CREATE TABLE customers (name)")
    with pytest.raises(CheckpointError, match="did not write"):
        run_inference(checkpoint=path)
    with pytest.raises(CheckpointError, match="cannot be opened"):
        run_inference(checkpoint=path.parent / "absent" / "file")
    with pytest.raises(TypeError, match="must be a path"):
        run_inference(checkpoint=True)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("PRAGMA user_version = 99", "format 99"),
        ("UPDATE contents SET bytes = zeroblob(length(bytes))", "checksum"),
        ("UPDATE records SET content = '{}' WHERE kind = 'visit'", "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(statement, words, path):
    run_inference(checkpoint=path)
    execute_sql(path, statement)
    with pytest.raises(CheckpointError, match=words):
        run_inference(checkpoint=path)


def test_a_state_that_is_not_data_is_explained(path):
    class Opaque(LikelihoodWeighting):
        def advance(self, slp, state, request):
            state, estimate = super().advance(slp, state, request)
            return SimpleNamespace(draws=state.draws), estimate

    with pytest.raises(CheckpointError, match="not plain data"):
        run_inference(Opaque(), checkpoint=path)


class Pair(NamedTuple):
    first: object
    second: object


@dataclass(frozen=True, slots=True)
class Box:
    content: object


def round_trip(value):
    kept = []

    def store(content):
        kept.append(content)
        return len(kept) - 1

    return decode(json.loads(json.dumps(encode(value, store))), kept.__getitem__, build_instance)


numbers = st.sampled_from([bool, np.int32, np.uint64, np.float32, np.float64]).map(np.dtype)
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
states = st.recursive(
    plain
    | numbers.flatmap(arrays.from_dtype)
    | arrays.arrays(numbers, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts)
        | st.dictionaries(st.text(max_size=3) | st.tuples(st.integers()), parts, max_size=3)
        | st.builds(Pair, parts, parts)
        | st.builds(Box, parts)
    ),
    max_leaves=8,
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(states)
def test_states_survive_encoding(state):
    with np.printoptions(floatmode="unique"):
        assert repr(round_trip(state)) == repr(state)


def test_equal_numbers_have_one_digest():
    assert digest({"axes": (np.int64(1),), "scale": 2.0}) == digest({"scale": 2, "axes": (1,)})
    assert len({digest(number) for number in (1, 1.5, 2**70, 2**70 + 1, np.nan, np.inf)}) == 6


def test_jax_arrays_and_keys_survive_encoding():
    state = [jnp.arange(3), jax.random.key(5)]
    assert all(isinstance(part, jax.Array) for part in round_trip(state))
    assert digest(round_trip(state)) == digest(state)


@pytest.mark.parametrize(
    "name", ["builtins:print", "builtins:dict", "upix.__main__:main", "upix:Gone"]
)
def test_decoding_builds_only_records(name):
    with pytest.raises(ValueError, match=name):
        decode({"class": name, "fields": {}}, None, build_instance)
