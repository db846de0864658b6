"""Successive halving, with a method that only counts its visits and with a real one."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import upix
from closed_forms import check_polynomial, create_polynomial
from upix import dist, model, sample
from upix.api import Draws, Estimate


@dataclass(frozen=True)
class CountingMethod:
    """SLP k has log Z = -k / 10 and no error, so the tolerance asks for nothing."""

    def advance(self, slp, state, request):
        effort = (state or 1.0) + request.effort
        return effort, Estimate(-slp.path[0] / 10, 0.0, 1e9, effort, diagnostics={"work": effort})

    def draws(self, slp, state):
        return Draws({}, np.ones(1))


@model
def choice(count):
    int(sample("k", dist.DiscreteUniform(0, count - 1)))


def measure_efforts(count, scheduler):
    result = upix.infer(
        choice(count), method=CountingMethod(), scheduler=scheduler, executor="serial"
    )
    return [slp.diagnostics["work"] for slp in result.slps]


def test_each_round_doubles_the_work_on_the_better_half():
    assert measure_efforts(8, upix.Halving(survivors=1)) == [8, 4, 2, 2, 1, 1, 1, 1]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(2, 20), st.integers(1, 6), st.sampled_from([1.1, 2, 3]))
def test_the_slps_of_highest_evidence_get_the_most_effort(count, survivors, factor):
    efforts = measure_efforts(count, upix.Halving(survivors, factor))
    assert efforts == sorted(efforts, reverse=True)
    assert efforts.count(efforts[0]) == min(survivors, count)


def test_the_tolerance_still_holds():
    check_polynomial(upix.infer(create_polynomial(), scheduler=upix.Halving(survivors=1)))


def test_invalid_options_raise():
    with pytest.raises(upix.PluginError, match="halving"):
        measure_efforts(2, "thirding")
    with pytest.raises(ValueError, match="survivors"):
        upix.Halving(survivors=0)
    with pytest.raises(ValueError, match="factor"):
        upix.Halving(factor=1)
