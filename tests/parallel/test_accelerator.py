"""The accelerator's defaults, on whatever devices are present. A CPU stands in if there is none."""

import jax
import numpy as np
import pytest
from scipy import stats

from checks import assert_pmf, assert_within
from parallel.subjects import (
    DATA,
    METHODS,
    digest_result,
    interrupt_after,
    log_joint,
    run_inference,
)
from upix.executors import Devices
from upix.graph import xla
from upix.graph.runtime import costs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setenv("UPIX_ACCELERATOR", "1")


def compute_count_pmf(method):
    counts = np.arange(1, 4)
    if method == "exact":
        heads = np.arange(4)[:, None]
        joint = (stats.binom.pmf(heads, counts, 0.4) * stats.poisson.pmf(2, 0.5 + heads)).sum(0)
    else:
        joint = np.exp(log_joint(DATA))
    return dict(zip(counts, joint / joint.sum(), strict=True))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("method", METHODS)
def test_the_posterior_matches_its_closed_form(method, dtype, monkeypatch):
    # So small a model would otherwise be interpreted on the host, and test no device.
    monkeypatch.setattr(costs, "COMPILE", 0.0)
    monkeypatch.setattr(costs, "COMPILE_PER_OP", 0.0)
    monkeypatch.setattr(costs, "ACCELERATOR_PER_CALL", 0.0)
    monkeypatch.setattr(costs, "COMPILE_LOOP", 0.0)
    xla.executable_cache.clear()
    result = run_inference(method, dtype=dtype, executor="auto", tolerance=0.02)
    assert_pmf(result, "count", compute_count_pmf(method), 0.02)
    # These two work on the host whatever the size.
    assert xla.executable_cache or method in ("exact", "vmp")


@pytest.mark.parametrize("method", METHODS)
def test_one_device_agrees_with_all_and_resuming_changes_nothing(method, tmp_path):
    on_all, on_one = (
        run_inference(method),
        run_inference(method, executor=Devices(jax.local_devices()[-1:])),
    )
    assert_within(on_one.pmf("count")[2], on_all.pmf("count")[2], 0.04 * 2**0.5)
    with pytest.raises(KeyboardInterrupt):
        run_inference(method, checkpoint=tmp_path / "run", executor=interrupt_after(2))
    assert digest_result(run_inference(method, checkpoint=tmp_path / "run")) == digest_result(
        on_all
    )
