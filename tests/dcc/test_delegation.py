"""When the loop hands a run to a sampler over whole traces, and how that run ends."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

import upix
from checks import assert_evidence, assert_pmf, assert_within
from parallel.subjects import DATA, CountingExecutor, digest_result, interrupt_after, summands
from traces.samplers import LOG_EVIDENCE, PROBABILITIES, Delegating, LazySampler, run_chains
from upix import ConvergenceWarning, ModelError, dist, model, sample
from upix.api import Handover
from upix.executors import Processes
from upix_proposers import StartAt

EXPECTED_PMF = dict(enumerate(PROBABILITIES, 1))


def get_starts(result):
    return result.slps[0].diagnostics["starts"]


def test_a_sampler_runs_until_it_meets_the_tolerance():
    result = run_chains(method := Delegating(), executor=(executor := CountingExecutor()))
    assert result.converged
    assert [question[:2] for question in method.questions] == [(0, 1)]
    # One call of warm-up, and then 400 / 3 effective draws for each call, of the 625 needed.
    assert executor.count == len(result.history) == 6
    assert result.effective_size == pytest.approx(5 * 400 / 3)
    assert_evidence(result, LOG_EVIDENCE)
    assert_pmf(result, "count", EXPECTED_PMF, 0.02)
    assert not get_starts(result)


def test_start_at_gives_the_starting_points():
    result = run_chains(proposer=StartAt([{"count": 3}, {"count": 1}]))
    assert get_starts(result) == [({"count": 3}, 0.5), ({"count": 1}, 0.5)]
    with pytest.raises(ValueError, match="probability zero"):
        run_chains(proposer=StartAt({"count": 9}))


def test_inferred_slps_give_the_starting_points():
    traces, weights = zip(
        *get_starts(run_chains(Delegating(min_slps=3), tolerance=0.005)), strict=True
    )
    assert sum(weights) == pytest.approx(1)
    assert all(trace["terms"].shape == (trace["count"],) for trace in traces)
    counts = np.bincount([trace["count"] for trace in traces], weights)[1:]
    assert_within(counts, PROBABILITIES, 0.5 / math.sqrt(len(traces)))


def test_first_visits_pause_at_powers_of_two_and_give_the_same_answer():
    @model
    def wide():
        sample("y", dist.Normal(int(sample("k", dist.DiscreteUniform(1, 40))), 30.0), observed=0.0)

    result = run_chains(method := Delegating(min_slps=math.inf), wide())
    assert [count for count, _, _ in method.questions[:6]] == [0, 0, 4, 8, 16, 32]
    assert result.pmf("k") == upix.infer(wide(), method="importance", tolerance=0.02).pmf("k")


def test_a_handover_gives_one_answer_on_every_executor():
    method = Delegating(min_slps=math.inf, handover_path=(2,))
    first, second = (
        run_chains(method, tolerance=0.005, executor=executor)
        for executor in ("serial", Processes(2))
    )
    assert method.questions[-1][2].context == "forced"
    assert first.slps[0].diagnostics["method"] == "lazy"
    assert digest_result(first) == digest_result(second)
    np.testing.assert_equal(get_starts(first), get_starts(second))


def test_a_declined_handover_is_the_error():
    with pytest.raises(Handover, match="needs chains"):
        run_chains(Delegating(handover_path=(2,)), tolerance=0.005, scheduler="halving")


@dataclass(frozen=True)
class Uniform:
    def combine(self, standings):
        return np.full(len(standings), 1 / len(standings)), np.zeros(len(standings))


@pytest.mark.parametrize(
    "options",
    [
        {"combiner": Uniform()},
        {"scheduler": "halving"},
        {"proposer": "enumerate"},
        {"proposer": StartAt({"count": 2}, then=None)},
        {"kernel": lambda slp: None},
    ],
)
def test_other_strategies_need_slp_estimates(options):
    result = run_chains(method := Delegating(), **options)
    assert all(request.needs_slp_estimates for _, _, request in method.questions)
    assert result.slp_ranks is None


def test_an_overridden_step_needs_slp_estimates():
    class Subclass(upix.DCC):
        def allocate(self, standings):
            return super().allocate(standings)

    assert Subclass(summands(DATA)).needs_slp_estimates
    assert not upix.DCC(summands(DATA)).needs_slp_estimates


def test_a_timeout_in_warmup_gives_no_evidence():
    method = Delegating(LazySampler(warmup_calls=10**6, seconds=0.05))
    with pytest.warns(ConvergenceWarning, match="max_seconds=0.7.*warm-up"):
        result = run_chains(method, max_seconds=0.7)
    assert result.log_evidence is None
    assert all(slp.log_evidence is None and slp.weight_se > 0.2 for slp in result.slps)
    assert "NOT converged" in repr(result)


@pytest.mark.parametrize("min_slps", [0, 3])
def test_a_timeout_in_the_first_call_gives_a_partial_result(min_slps):
    method = Delegating(LazySampler(seconds=1.0), min_slps)
    with pytest.warns(ConvergenceWarning, match="chains have not finished"):
        result = run_chains(method, max_seconds=0.8, tolerance=0.005)
    assert result.log_evidence is None
    assert len(result.slps) == max(min_slps, 1)


def test_ctrl_c_keeps_the_traces():
    with pytest.raises(KeyboardInterrupt) as caught:
        run_chains(executor=interrupt_after(3))
    assert not caught.value.result.converged
    assert caught.value.result.slp_ranks.shape == (8, 100)


def test_max_iterations_counts_the_calls_after_warmup():
    run = upix.DCC(summands(DATA), method=Delegating(), executor="serial")
    run.max_iterations = 2
    with pytest.warns(ConvergenceWarning, match="max_iterations=2"):
        assert run.run().slp_ranks.shape == (8, 100)


@dataclass(frozen=True)
class Infeasible(LazySampler):
    def sample(self, slp, state, request):
        state, estimate = super().sample(slp, state, request)
        return state, replace(estimate, log_evidence=-math.inf)


def test_errors_of_the_model_keep_their_messages():
    @model
    def impossible():
        sample("y", dist.Exponential(sample("rate", dist.Exponential())), observed=-1.0)

    @model
    def failing():
        raise KeyError("missing column")

    with pytest.raises(ModelError, match="'y' are outside its support"):
        run_chains(Delegating(Infeasible()), impossible())
    with pytest.raises(ModelError, match="missing column"):
        run_chains(Delegating(min_slps=1), failing())
