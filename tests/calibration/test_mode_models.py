"""Modes that the prior's draws miss, over several seeds."""

import pytest

from checks import assert_evidence, assert_within
from upix import infer

from .mode_models import MODE_MODELS


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", MODE_MODELS)
def test_default_finds_the_main_mode(name, seed):
    model, log_evidence = MODE_MODELS[name]()
    result = infer(model, seed=seed)
    assert result.converged
    assert_evidence(result, log_evidence)


@pytest.mark.parametrize(
    ("name", "method"),
    [("offset_regression", "anneal"), ("student_location", "auto"), ("signed_sinusoid", "auto")],
)
def test_a_found_mode_is_sampled(name, method):
    model, log_evidence = MODE_MODELS[name]()
    result = infer(model, method=method)
    assert result.converged
    assert result.slps[0].diagnostics["method"] == "modes and bridge"
    assert_evidence(result, log_evidence)


def test_a_peak_is_found_whatever_the_phases_of_the_scan():
    model, log_evidence = MODE_MODELS["sinusoid"]()
    for seed in range(100, 103):
        assert_evidence(infer(model, seed=seed), log_evidence)


def test_each_labelling_has_its_share():
    model, log_evidence = MODE_MODELS["two_sinusoids"]()
    result = infer(model)
    assert_evidence(result, log_evidence)
    assert_within(result.mean("return"), 0.5, 0.01)
