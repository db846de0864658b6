"""The runs on which executors and faults are tested, and helpers that inject the faults."""

import contextlib
import hashlib
import os
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from scipy import special, stats

import upix
from upix import dist, model, plate, sample
from upix.api import get_plugin_registry

DATA = np.random.default_rng(0).normal(2.0, 1.0, size=12)


@model
def summands(y, scale=1.5):
    """The mean of `y` is a sum of one to three normal terms."""
    count = int(sample("count", dist.DiscreteUniform(1, 3)))
    terms = sample("terms", dist.Normal(jnp.zeros(count), scale))
    with plate("data", len(y)):
        sample("y", dist.Normal(terms.sum(), 1.0), observed=y)


def log_joint(y, scale=1.5):
    """Of each count in `summands`. Only the data's mean depends on the terms."""
    n, mean = len(y), y.mean()
    rest = stats.norm.logpdf(y, mean).sum() - stats.norm.logpdf(0, 0, n**-0.5)
    spreads = np.sqrt(np.arange(1, 4) * scale**2 + 1 / n)
    return rest + stats.norm.logpdf(mean, 0, spreads) - np.log(3)


def log_evidence(y):
    return special.logsumexp(log_joint(y))


@model
def coins(heads):
    count = int(sample("count", dist.DiscreteUniform(1, 3)))
    flips = sample("terms", dist.Bernoulli(jnp.full(count, 0.4)))
    sample("heads", dist.Poisson(0.5 + flips.sum()), observed=heads)


#: Each installed method; the slow ones are those that compile a loop for each SLP.
METHODS = [
    pytest.param(name, marks=[pytest.mark.slow] if name == "vi" else [])
    for name in get_plugin_registry().names("method")
]


def run_inference(method="auto", **options):
    subject = coins(2) if method == "exact" else summands(DATA)
    defaults = {"tolerance": 0.04, "executor": "serial"}
    return upix.infer(subject, method=method, **defaults | options)


def digest_result(result):
    """A digest of every number in a result."""
    numbers = hashlib.sha256(repr((result.log_evidence, result.converged)).encode())
    for slp in result.slps:
        numbers.update(repr((slp.label, slp.weight, slp.weight_se, slp.log_evidence)).encode())
        for array in slp.draws("terms"):
            numbers.update(np.ascontiguousarray(array).tobytes())
    return numbers.hexdigest()


@dataclass
class CountingExecutor:
    """An executor that calls `before(number)` ahead of each outcome of `inner`, and counts them."""

    inner: object = "serial"
    before: object = None
    count: int = 0

    def open(self):
        self.session = get_plugin_registry().resolve("executor", self.inner).open()
        return self

    def map(self, tasks):
        outcomes = iter(self.session.map(tasks))
        for _ in tasks:
            if self.before:
                self.before(self.count)
            outcome = next(outcomes)
            self.count += 1
            yield outcome

    def close(self):
        self.session.close()


def interrupt_after(count):
    def press_ctrl_c(number):
        if number == count:
            raise KeyboardInterrupt

    return CountingExecutor(before=press_ctrl_c)


@dataclass(frozen=True)
class HookedMethod:
    """Importance sampling that first calls `hook(slp, state, request)`, wherever the task runs."""

    hook: object

    def advance(self, slp, state, request):
        self.hook(slp, state, request)
        return get_plugin_registry().resolve("method", "importance").advance(slp, state, request)

    def draws(self, slp, state):
        return get_plugin_registry().resolve("method", "importance").draws(slp, state)


def is_first(marker):
    """True once, in whichever process asks first."""
    with contextlib.suppress(FileExistsError):
        Path(marker).touch(exist_ok=False)
        return True
    return False


@contextlib.contextmanager
def start_process(function, *arguments, **environment):
    """A fresh Python that calls a test module's function with string arguments."""
    file = Path(function.__code__.co_filename)
    module = f"{file.parent.name}.{file.stem}"
    code = f"import sys, {module} as m; m.{function.__name__}(*sys.argv[1:])"
    with subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(file.parents[1])} | environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_output(process, seconds=300):
    output, _ = process.communicate(timeout=seconds)
    assert process.returncode == 0
    return output.splitlines()


def list_workers(pid=None):
    """Python's resource trackers last as long as the interpreter, and are not workers."""
    children = [child for child in psutil.Process(pid).children(recursive=True) if is_alive(child)]
    return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


@contextlib.contextmanager
def ignore_convergence_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", upix.ConvergenceWarning)
        yield
