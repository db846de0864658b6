"""A sampler over whole traces whose distribution and autocorrelation are known in closed form."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
from scipy import special

import upix
from parallel.subjects import DATA, log_evidence, log_joint, summands
from upix.api import Estimate, Handover, TraceGroup, Traces, get_plugin_registry

PROBABILITIES = special.softmax(log_joint(DATA))
LOG_EVIDENCE = log_evidence(DATA)


def draw_terms(count, row_count, rng):
    """Exact posterior draws of the terms in `summands`."""
    covariance = np.linalg.inv(np.eye(count) / 1.5**2 + len(DATA))
    return rng.multivariate_normal(covariance.sum(axis=1) * DATA.sum(), covariance, row_count)


@dataclass(frozen=True)
class LazySampler:
    """Chains on `summands` that keep their count with probability `stickiness`, else redraw it."""

    stickiness: float = 0.5
    chain_count: int = 8
    steps: int = 50
    warmup_calls: int = 1
    seconds: float = field(default=0.0, compare=False)
    state_version: int = 0

    def sample(self, slp, state, request):
        time.sleep(self.seconds)
        request.meter().charge(1.0)
        rng, shape = request.rng(), (self.chain_count, self.steps)
        state = state or {"calls": 0, "starts": list(request.context)}
        counts = rng.choice([1, 2, 3], shape, p=PROBABILITIES)
        previous = state["counts"][:, -1] if state["calls"] else counts[:, 0]
        for step, stays in enumerate(rng.random(shape[::-1]) < self.stickiness):
            previous = counts[:, step] = np.where(stays, previous, counts[:, step])
        if state["calls"] > self.warmup_calls:
            counts = np.hstack([state["counts"], counts])
        state = state | {"calls": state["calls"] + 1, "counts": counts}
        size = counts.size * (1 - self.stickiness) / (1 + self.stickiness)
        diagnostics = {
            "method": "lazy",
            "r_hat": 1.002,
            "effective_size": size,
            "round_trips": 7,
            "calls": state["calls"],
            "starts": state["starts"],
        }
        bound = math.inf if state["calls"] <= self.warmup_calls else None
        value = LOG_EVIDENCE + rng.normal() * size**-0.5
        return state, Estimate(value, size**-0.5, size, counts.size, bound, diagnostics)

    def get_traces(self, slp, state):
        counts, rng, groups = state["counts"].ravel(), np.random.default_rng(state["calls"]), []
        for count in np.unique(counts).tolist():
            indexes = np.flatnonzero(counts == count)
            values = {"count": counts[indexes], "terms": draw_terms(count, len(indexes), rng)}
            groups.append(TraceGroup((count,), f"count={count}", indexes, values))
        return Traces(groups, self.chain_count, counts.size)


@dataclass(frozen=True)
class Delegating:
    """Importance sampling, until `min_slps` are inferred or a visit to `handover_path`."""

    sampler: LazySampler = field(default_factory=LazySampler, compare=False)
    min_slps: float = 0
    handover_path: tuple | None = None
    questions: list = field(default_factory=list, compare=False)

    def choose_sampler(self, standings, waiting, request):
        self.questions.append((len(standings), len(waiting), request))
        is_due = len(standings) >= self.min_slps or request.context == "forced"
        return self.sampler if is_due and not request.needs_slp_estimates else None

    def advance(self, slp, state, request):
        if slp.path == self.handover_path and state:
            raise Handover("this SLP needs chains")
        return get_plugin_registry().resolve("method", "importance").advance(slp, state, request)

    def draws(self, slp, state):
        return get_plugin_registry().resolve("method", "importance").draws(slp, state)


def run_chains(method=None, subject=None, **options):
    defaults = {"tolerance": 0.02, "executor": "serial"}
    return upix.infer(
        subject or summands(DATA), method=method or Delegating(), **defaults | options
    )
