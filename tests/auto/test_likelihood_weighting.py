"""Whole runs from the prior, which the default method takes for a long loop with guards."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

import upix
from upix import ModelError, deterministic, dist, factor, model, sample
from upix_importance import LikelihoodWeighting
from upix_jumps import AutoJumps
from upix_jumps.handover import HandoverThresholds


@model
def arrivals(duration, logged, rare_log_weight=None, scale_step=0.0):
    """The count is Poisson(`duration`), and 70% of the arrivals are logged."""
    if rare_log_weight is not None and sample("is_rare", dist.Bernoulli(1e-9)):
        factor("rare", rare_log_weight)
        deterministic("count", -1)
        return
    time, count = sample("gap_0", dist.Exponential(1.0)), 0
    while time < duration:
        count += 1
        time += sample(f"gap_{count}", dist.Exponential(1.0))
        if scale_step:
            sample(f"mark_{count}", dist.Normal(0.0, 1 - scale_step * count))
    sample("logged", dist.Binomial(count, 0.7), observed=logged)
    deterministic("count", count)


@dataclass(frozen=True)
class Forward(AutoJumps):
    """Hands over before any visit."""

    max_cost: float = 1e9

    def choose_sampler(self, standings, waiting, request):
        return LikelihoodWeighting(self.max_cost)


def get_method(result):
    return result.slps[0].diagnostics["method"]


@pytest.mark.parametrize("seed", range(3))
def test_weights_and_evidence_match_the_closed_form(seed):
    rng = np.random.default_rng(seed)
    duration = rng.uniform(4, 8)
    logged = int(rng.poisson(0.7 * duration))
    result = upix.infer(arrivals(duration, logged), method=Forward(), seed=seed)
    assert result.converged
    assert get_method(result) == "likelihood weighting"
    expected = stats.poisson.logpmf(logged, 0.7 * duration)
    assert abs(result.log_evidence - expected) < 4 * result.log_evidence_se
    for slp in result.slps[:4]:
        (count,) = slp.pmf("count")
        assert abs(slp.weight - stats.poisson.pmf(count - logged, 0.3 * duration)) < (
            4 * slp.weight_se
        )
        times = np.cumsum([slp.draws(f"gap_{i}")[0] for i in range(count + 1)], axis=0)
        assert (times[-1] >= duration).all()
        assert (times[:-1] < duration).all()


def test_the_default_hands_a_costly_loop_over():
    method = AutoJumps(handover=HandoverThresholds(min_loop_cost=1e7))
    result = upix.infer(arrivals(12.0, 12), method=method, tolerance=0.03, seed=0)
    assert result.converged
    assert get_method(result) == "likelihood weighting"
    assert abs(result.mean("count") - 15.6) < 4 * 3.6**0.5 * 2 * 0.03


def test_a_rare_branch_of_high_likelihood_returns_the_run_to_the_slps():
    rare_log_weight = stats.poisson.logpmf(1, 0.7) - np.log(1e-9)
    result = upix.infer(arrivals(1.0, 1, rare_log_weight), method=Forward(), seed=0)
    assert result.converged
    assert get_method(result) != "likelihood weighting"
    assert result.pmf("count")[-1] == pytest.approx(0.5, abs=0.04)


def test_an_invalid_parameter_in_a_late_trip_is_an_error():
    with pytest.raises(ModelError, match="invalid scale"):
        upix.infer(arrivals(4.0, 3, scale_step=0.12), method=Forward(), seed=0)
