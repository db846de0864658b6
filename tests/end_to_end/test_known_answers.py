"""The default method on models with exact answers, and the calibration of its errors."""

import numpy as np
import pytest
from scipy import stats

import known
import upix
from checks import SIGMAS, assert_evidence, assert_pmf


def get_name(case):
    return case.__name__


@pytest.mark.parametrize("case", known.MODELS, ids=get_name)
def test_the_default_finds_the_answer(case):
    model, log_evidence, pmf = case()
    tolerance = 0.04 if case is known.many_small_slps else 0.01
    result = upix.infer(model, tolerance=tolerance)
    assert result.converged
    assert_evidence(result, log_evidence)
    assert_pmf(result, "return", pmf, tolerance)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (known.change_point, {"method": "importance"}),
        (known.funnel, {"method": "anneal"}),
        (known.label_switching, {"method": "anneal"}),
        (known.free_discrete_latents, {"method": "anneal"}),
        (known.nested_rare_regions, {"method": "anneal", "kernel": "hmc"}),
        (known.change_point, {"method": "anneal", "kernel": "rw"}),
        (known.separated_modes, {"method": "anneal", "kernel": "pcn"}),
        (known.polynomial_degree, {"estimator": "importance"}),
        (known.separated_modes, {"estimator": "bridge"}),
        (known.branching_process, {"proposer": "prior"}),
    ],
    ids=lambda value: get_name(value) if callable(value) else "-".join(value.values()),
)
def test_named_strategies_find_the_answer(case, options):
    model, log_evidence, pmf = case()
    result = upix.infer(model, tolerance=0.02, **options)
    assert_evidence(result, log_evidence)
    assert_pmf(result, "return", pmf, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("case", known.MODELS, ids=get_name)
def test_stated_errors_cover_the_truth(case):
    model, log_evidence, _ = case()
    # At the finer tolerance the tree takes thousands of SLPs for each seed.
    seeds, tolerance = 40, 0.04 if case is known.many_small_slps else 0.02
    results = (upix.infer(model, seed=seed, tolerance=tolerance) for seed in range(seeds))
    misses = sum(
        abs(r.log_evidence - log_evidence) > 1.96 * r.log_evidence_se + 1e-9 for r in results
    )
    assert misses <= stats.binom.isf(stats.norm.sf(SIGMAS), seeds, 0.05)


def test_weight_errors_are_calibrated_over_seeds():
    model, _, pmf = known.label_switching()
    scores = [
        (slp.weight - pmf[int(slp.label.removeprefix("k="))]) / slp.weight_se
        for slp in (upix.infer(model, seed=seed, tolerance=0.03).slps[0] for seed in range(24))
    ]
    low, high = stats.chi2.ppf(stats.norm.cdf([-SIGMAS, SIGMAS]), len(scores))
    assert low < np.sum(np.square(scores)) < high
