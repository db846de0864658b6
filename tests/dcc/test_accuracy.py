"""The errors of weights, and the allocation of work."""

import itertools
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from upix.api import Entry, Estimate, Standings
from upix.dcc.accuracy import Goal, allocate, list_goals, list_shortfalls

few = settings(max_examples=40, deadline=None, derandomize=True)
slps = st.lists(st.tuples(st.floats(-6, 0), st.floats(0.005, 0.05)), min_size=2, max_size=7)


def create_standings(*estimates):
    return Standings(
        [Entry(SimpleNamespace(path=(i,)), None, None, e, 1) for i, e in enumerate(estimates)]
    )


@few
@given(slps)
def test_errors_of_weights_and_their_sums_match_simulation(figures):
    log_evidences, errors = np.transpose(figures)
    standings = create_standings(*(Estimate(z, se, np.inf, 1.0) for z, se in figures))
    noisy = np.exp(
        log_evidences + errors * np.random.default_rng(0).normal(size=(4000, len(errors)))
    )
    weights = noisy / noisy.sum(axis=1, keepdims=True)
    # The spread of 4,000 draws is itself good to 1.1%.
    np.testing.assert_allclose(standings.weight_errors, weights.std(axis=0), rtol=0.06)
    subsets = np.array(list(itertools.product([0, 1], repeat=len(errors))))
    worst = (weights @ subsets.T).std(axis=0).max()
    np.testing.assert_allclose(list_goals(standings, 0.01)[0].error, worst, rtol=0.1)


@few
@given(st.lists(st.tuples(st.floats(1e-4, 1), st.floats(1, 100)), min_size=1, max_size=6))
def test_growth_meets_a_goal_more_cheaply_than_growing_evenly(figures):
    parts, efforts = np.transpose(figures)
    goal = Goal("", parts, 0.0, np.sqrt(parts.sum()) / 2)
    growth = goal.compute_growth(efforts)
    left = (parts / growth).sum()
    assert growth.min() >= 1
    assert left <= goal.allowed**2
    assert growth @ efforts <= parts.sum() / left * efforts.sum() * (1 + 1e-9)


def test_a_provisional_slp_is_dropped_only_on_its_upper_bound():
    settled = [Estimate(0.0, 1e-3, 1e6, 1.0)] * 5
    negligible, uncertain = (Estimate(-30.0, 0.01, 1.0, 1.0, bound) for bound in (-20.0, -1.0))
    assert not list_shortfalls(create_standings(*settled, negligible), 0.01)
    assert list(allocate(create_standings(*settled, negligible, uncertain), 0.01)) == [(6,)]


def test_top_ranked_slps_of_low_weight_get_a_log_evidence_for_bayes_factors():
    standings = create_standings(Estimate(0.0, 1e-3, 1e6, 1.0), Estimate(-50.0, 0.5, 4.0, 1.0))
    assert list(allocate(standings, 0.01)) == [(1,)]
