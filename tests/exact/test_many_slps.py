"""Many SLPs need few compilations and little storage."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import upix
from upix import dist, factor, model, sample
from upix.api import Registry
from upix.graph import xla
from upix_exact import summed_out

GAINS = np.array([0.3, -0.2, 1.1, 0.7, -0.9, 0.4])


@pytest.mark.parametrize("as_array", [False, True])
def test_slps_without_latents_compile_nothing_and_store_one_draw(as_array):
    @model
    def subsets():
        coin = dist.Bernoulli(0.5)
        use = sample("use", coin.expand([6])) if as_array else [sample(c, coin) for c in "abcdef"]
        factor("gain", sum(gain for gain, used in zip(GAINS, use, strict=True) if used))

    result = upix.infer(subsets(), tolerance=1e-4, progress=False)
    assert result.log_evidence == pytest.approx(np.log((1 + np.exp(GAINS)) / 2).sum())
    assert result.seconds["compile"] == 0
    assert [len(slp.posterior.weights) for slp in result.slps] == [1] * 64


def test_marginalized_slps_that_differ_in_constants_share_an_executable():
    @model
    def shifted():
        shift = 3.3 + sum(
            gain for j, gain in enumerate(GAINS[:3]) if sample(f"{j}", dist.Bernoulli(0.4))
        )
        scale = sample("scale", dist.Exponential(1.0))
        labels = sample("labels", dist.Bernoulli(0.4).expand([20]))
        sample("y", dist.Normal(shift * labels, scale), observed=jnp.linspace(0.0, 4.0, 20))

    registry, before, log_densities = Registry(shifted()), set(xla.executable_cache), set()
    for path in itertools.product([0, 1], repeat=3):
        joint = summed_out(registry.follow(path)).densities.joint
        log_densities.add(joint(np.zeros((1, 1)), compiled=True)[1].item())
    assert len(log_densities) == 8
    assert len(set(xla.executable_cache) - before) == 1
