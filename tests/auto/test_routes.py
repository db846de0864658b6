"""The default method's table of routes can be read, configured, extended and switched off."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import upix
from checks import assert_evidence
from upix import dist, factor, model, sample
from upix.api import Route, Unsuitable, get_plugin_registry
from upix_importance import Importance
from upix_jumps import AutoJumps
from upix_jumps.handover import HandoverThresholds
from upix_methods import Auto, Thresholds


@model
def normal_mean(size, noise):
    sample("y", dist.Normal(sample("x", dist.Normal(jnp.zeros(size))), noise), observed=1.0)


@model
def coins():
    sample("y", dist.Normal(sample("heads", dist.Bernoulli(0.5).expand([12])).sum()), observed=5.0)


def get_route(program, **options):
    return upix.infer(program, tolerance=0.05, **options).slps[0].diagnostics["route"]


@pytest.fixture
def disable(monkeypatch):
    def set_disabled(names):
        monkeypatch.setenv("UPIX_DISABLE", names)
        get_plugin_registry.cache_clear()

    yield set_disabled
    get_plugin_registry.cache_clear()


@pytest.mark.parametrize(
    ("size", "noise", "route"),
    [(1, 1.0, "prior"), (10, 0.1, "laplace"), (4, 0.01, "marginal anneal")],
)
def test_the_route_and_its_reason_are_recorded(size, noise, route):
    result = upix.infer(normal_mean(size, noise), tolerance=0.05)
    diagnostics = result.slps[0].diagnostics
    assert diagnostics["route"] == route
    assert ("not prior: too few" in diagnostics["route_reason"]) == (route != "prior")
    assert_evidence(result, size * stats.norm.logpdf(1, 0, np.hypot(1, noise)))


def test_a_threshold_changes_the_route():
    assert get_route(coins()) == "exact"
    assert get_route(coins(), method=Auto(Thresholds(max_exact_work=1))) == "prior"


def test_switching_a_plugin_off_removes_its_routes(disable):
    assert isinstance(get_plugin_registry().resolve("method", "auto"), AutoJumps)
    disable("jumps,exact")
    assert type(get_plugin_registry().resolve("method", "auto")) is Auto
    assert get_route(coins()) == "prior"
    disable("jumps,importance,exact")
    assert get_route(coins()) == "anneal"
    disable("jumps,importance,exact,methods")
    with pytest.raises(upix.ModelError, match="No route"):
        get_route(coins())


@dataclass(frozen=True)
class OnlyScalars(Importance):
    def advance(self, slp, state, request):
        if slp.space.dimension > 1:
            raise Unsuitable("it has several coordinates")
        return super().advance(slp, state, request)


class RoutePlugin:
    @upix.hookimpl
    def upix_register_routes(self, register):
        register(
            "mine", lambda: Route(15, OnlyScalars(), lambda slp, request: True, "it is scalar")
        )


def test_a_plugin_adds_a_route(disable):
    disable("")
    get_plugin_registry().manager.register(RoutePlugin())
    assert get_route(normal_mean(1, 1.0)) == "mine"
    reason = upix.infer(normal_mean(2, 1.0)).slps[0].diagnostics["route_reason"]
    assert reason == "the prior covers the posterior; not mine: it has several coordinates"


@pytest.mark.parametrize(("strength", "is_handed_over"), [(0.5, True), (12.0, False)])
def test_only_diffuse_paths_without_latents_go_to_the_chains(strength, is_handed_over):
    log_odds = strength * np.array([1.0, -1.0] * 4)

    @model
    def flags():
        used = [j for j in range(8) if sample(f"use_{j}", dist.Bernoulli(0.5))]
        factor("score", np.sum(log_odds[used]))

    method = AutoJumps(handover=HandoverThresholds(min_path_count=64))
    result = upix.infer(flags(), method=method, tolerance=0.07, seed=0)
    assert result.converged
    assert (result.slp_ranks is not None) == is_handed_over
    inclusion = [result.mean(f"use_{j}") for j in range(8)]
    np.testing.assert_allclose(inclusion, 1 / (1 + np.exp(-log_odds)), atol=4 * 0.07)
