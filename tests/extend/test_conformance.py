"""The built-in strategies pass the checks of `upix.testing`, and broken ones fail them."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from upix import dist, model, sample
from upix.api import Info, Remainder, get_plugin_registry
from upix.testing import (
    ConformanceError,
    check_combiner,
    check_estimator,
    check_kernel,
    check_method,
    check_proposer,
)
from upix_estimators import FittedImportance
from upix_importance import Importance
from upix_kernels import MH, RW, AutoKernel, Gibbs, Tempering, metropolis
from upix_proposers import Distinct, Prior, StartAt, Suggest

MOVES = {
    "auto": "both",
    "blockwise": "both",
    "dhmc": "both",
    "gibbs": "discrete",
    "tempering": "all",
}
# These take many evaluations of the density in a step, or compile even on the host.
EXPENSIVE = {"agess", "dhmc", "tempering", "nuts", "mala", "mclmc", "slice"}


@pytest.mark.parametrize("name", sorted(get_plugin_registry().names("kernel").keys() - EXPENSIVE))
def test_kernels_on_the_host(name):
    check_kernel(name, moves=MOVES.get(name, "continuous"), modes=["host"], rows=1024)


@pytest.mark.slow
@pytest.mark.parametrize("name", get_plugin_registry().names("kernel"))
def test_kernels_in_every_mode(name):
    check_kernel(name, moves=MOVES.get(name, "continuous"), rows=256 if name in EXPENSIVE else 1024)


@pytest.mark.slow
def test_tempering_compiled():
    kernel = Tempering(AutoKernel(RW()), levels=2)
    check_kernel(kernel, moves="all", modes=["jit"], rows=256)


@model
def coin():
    sample("heads", dist.Binomial(5, sample("p", dist.Beta(2.0, 2.0))), observed=4)


def propose_towards_one_half(values):
    sample("p", dist.Beta(1 + 4 * values["p"], 5 - 4 * values["p"]))


@pytest.mark.parametrize("modes", [["host"], pytest.param(["vmap"], marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kernel",
    [
        MH(propose_towards_one_half),
        RW(lambda p: dist.Normal(p, 0.1 + p / 3)),
        Gibbs(lambda values: dist.Beta(6.0, 3.0)),
    ],
    ids=["MH", "RW", "Gibbs"],
)
def test_kernels_written_for_one_model(kernel, modes):
    check_kernel(kernel, model=coin(), modes=modes, rows=1024)


def test_the_check_under_jit_and_vmap():
    check_kernel(FaultyRandomWalk(), modes=["jit", "vmap"], rows=256)


# An ELBO is only a bound on log Z.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "nested"))
        for name in get_plugin_registry().names("estimator")
        if name != "elbo"
    ],
)
def test_estimators(name):
    check_estimator(name, effort=1e7)


@pytest.mark.parametrize(
    "proposer",
    [*get_plugin_registry().names("proposer"), Distinct(lambda slp: slp.path), StartAt({})],
    ids=lambda choice: choice if isinstance(choice, str) else type(choice).__name__,
)
def test_proposers(proposer):
    check_proposer(proposer)


@pytest.mark.parametrize("name", get_plugin_registry().names("combiner"))
def test_combiners(name):
    check_combiner(name)


@dataclass(frozen=True)
class FaultyRandomWalk:
    """A random walk, with one fault or none."""

    fault: str = ""
    #: At one, the faults that bias the walk shift a mean by about a tenth of its spread.
    size: float = 1.0

    def init(self, target, particles):
        return ()

    def tune(self, target, state, positions):
        return state

    def step(self, target, particles, state, backend, learning):
        current, fault = target.read(particles.position), self.fault
        jump = 0.7 * backend.normal(*current.shape)
        if fault == "drifts":
            jump = jump + 0.025 * self.size
        elif fault == "scales its step with no correction":
            jump = jump * (1 + 0.2 * self.size * backend.xp.tanh(current))
        elif fault == "freezes a coordinate":
            jump = jump * (np.arange(current.shape[1]) > 0)
        elif fault == "uses numpy":
            jump = np.asarray(jump)
        position = target.write(particles.position, current + jump)
        if fault == "leaves its block":
            position = particles.position + 0.4 * backend.normal(*position.shape)
        proposed = target.evaluate(position)
        if fault == "ignores the temperature":
            target = target.at(1.0)
        elif fault == "ignores the path":
            proposed = proposed._replace(log_likelihood=np.maximum(proposed.log_likelihood, -30))
        moved, info = metropolis(target, particles, proposed, backend)
        if fault == "keeps stale densities":
            moved = particles._replace(position=moved.position)
        elif fault == "counts in percent":
            info = Info(*(100 * value for value in info))
        return moved, state, info


def test_the_walk_with_no_fault_passes():
    check_kernel(FaultyRandomWalk(), modes=["host"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("drifts", "invariant"),
        ("scales its step with no correction", "invariant"),
        ("ignores the temperature", "invariant: at β = 0.2"),
        ("ignores the path", "left the path"),
        ("leaves its block", "moves 'held'"),
        ("freezes a coordinate", r"hardly ever moves 'x'\[0\]"),
        ("keeps stale densities", "log densities"),
        ("counts in percent", "Info.accepted"),
    ],
)
def test_a_wrong_kernel_fails(fault, message):
    with pytest.raises(ConformanceError, match=message):
        check_kernel(FaultyRandomWalk(fault), modes=["host"])


def test_more_chains_detect_a_smaller_bias():
    with pytest.raises(ConformanceError, match="invariant"):
        check_kernel(FaultyRandomWalk("drifts", size=0.4), modes=["host"], rows=2**15)


def test_a_kernel_that_cannot_be_traced_fails_under_jit():
    with pytest.raises(TypeError, match="in mode 'jit'"):
        check_kernel(FaultyRandomWalk("uses numpy"), modes=["host", "jit"])


def test_a_kernel_is_checked_on_a_model_of_its_own():
    check_kernel(RW(), model=coin(), sites=["p"], modes=["host"])
    with pytest.raises(ConformanceError, match="invariant"):
        check_kernel(
            FaultyRandomWalk("scales its step with no correction"), model=coin(), modes=["host"]
        )
    with pytest.raises(ValueError, match="no latent 'q'"):
        check_kernel(RW(), model=coin(), sites=["q"])


@dataclass(frozen=True)
class FaultyEstimator:
    shift: float = 0.0
    confidence: float = 1.0

    def estimate(self, *arguments):
        evidence = FittedImportance().estimate(*arguments)
        error = evidence.log_evidence_se / self.confidence
        return replace(
            evidence, log_evidence=evidence.log_evidence + self.shift, log_evidence_se=error
        )


@pytest.mark.parametrize(
    ("estimator", "message"),
    [(FaultyEstimator(shift=0.02), "biased"), (FaultyEstimator(confidence=3), "too small")],
)
def test_a_wrong_estimator_fails(estimator, message):
    with pytest.raises(ConformanceError, match=message):
        check_estimator(estimator, effort=5e6)


class IncompleteProposer:
    """Opens the first few SLPs of the prior, and reports no remainder."""

    def start(self, *arguments):
        self.first = Prior().start(*arguments)
        return self

    def propose(self, standings):
        return [] if len(standings) else self.first.propose(standings)

    def remainder(self, standings):
        return Remainder()


def test_a_proposer_that_hides_evidence_fails():
    with pytest.raises(ConformanceError, match="account for"):
        check_proposer(IncompleteProposer())


def test_a_proposer_that_proposes_nothing_fails():
    with pytest.raises(ConformanceError, match="no SLP with any evidence"):
        check_proposer(Suggest(lambda standings: [], then=None))


@dataclass(frozen=True)
class RuleCombiner:
    rule: object

    def combine(self, standings):
        weights = self.rule(np.array([entry.log_evidence for entry in standings]))
        return weights / weights.sum(), np.zeros(len(weights))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (np.exp, "not a distribution"),
        (np.ones_like, "Z is zero"),
        (
            lambda log_evidences: np.isfinite(log_evidences) * np.arange(1, len(log_evidences) + 1),
            "another order",
        ),
    ],
)
def test_a_wrong_combiner_fails(rule, message):
    with pytest.raises(ConformanceError, match=message):
        check_combiner(RuleCombiner(rule))


@pytest.mark.parametrize(
    "name", ["auto", "importance", "smc", "anneal", pytest.param("mcmc", marks=pytest.mark.slow)]
)
def test_methods(name):
    check_method(name, tolerance=0.03)


@dataclass(frozen=True)
class FaultyImportance:
    fault: str

    def advance(self, slp, state, request):
        if self.fault == "seed":
            request = replace(request, entropy=(np.random.default_rng().integers(2**32),))
        state, estimate = Importance().advance(slp, state, request)
        if self.fault == "evidence":
            estimate = replace(estimate, log_evidence=estimate.log_evidence + 0.5)
        return state, estimate

    def draws(self, slp, state):
        draws = Importance().draws(slp, state)
        if self.fault == "draws":
            return replace(draws, values={name: 1.5 * x for name, x in draws.values.items()})
        return draws


@pytest.mark.parametrize(
    ("fault", "message"), [("seed", "two estimates"), ("evidence", "log Z is"), ("draws", "CDF")]
)
def test_a_faulty_method_fails(fault, message):
    with pytest.raises(ConformanceError, match=message):
        check_method(FaultyImportance(fault))
