"""The protocols of the strategies that work on one SLP: methods, kernels and estimators.

A method's state must be made of dataclasses, named tuples, dicts, lists, NumPy arrays and plain
values, so that it can be pickled and stored in a checkpoint.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from upix.errors import ModelError
from upix.sampling.backend import Backend
from upix.sampling.draws import Draws
from upix.sampling.meter import Meter
from upix.sampling.target import Array, Particles, Target
from upix.seeds import create_generator
from upix.slp.slp import SLP

_UNREACHED = "log_unreached_bound"


@dataclass(frozen=True)
class Request:
    """What the loop asks of a method on one visit to an SLP. Effort is in a `Meter`'s units."""

    #: Seeds this visit's random stream.
    entropy: tuple[int, ...]
    tolerance: float
    #: The work to add now. Zero on the first visit, which should be a cheap pilot.
    effort: float = 0.0
    #: The work that the loop expects to ask for from now on, `effort` included.
    expected_remaining_cost: float = 0.0
    #: A log Z below which the SLP does not matter; a pilot may stop on an upper bound under it.
    log_evidence_threshold: float = -math.inf
    #: False if the model has one SLP and no estimator was named.
    needs_evidence: bool = True
    kernel: Kernel | None = None
    estimator: Estimator | None = None
    #: A value of `time.time` after which the meter stops the visit.
    deadline: float = math.inf
    #: The `StartingPoint`s of a `TraceSampler`, or for a method those from `initial_values`. For a
    #: `Delegator`, the reason for the question.
    context: Any = None
    #: Whether the run needs each SLP's own estimate, which a `TraceSampler` does not give.
    needs_slp_estimates: bool = False
    #: For a `Delegator` and its sampler, in place of `kernel` if that depends on the SLP.
    choose_kernel: Callable[[SLP], Kernel | None] | None = None

    def rng(self) -> np.random.Generator:
        """Return a new generator at the start of this visit's random stream."""
        return create_generator(*self.entropy)

    def meter(self) -> Meter:
        """Return a new meter with the deadline and the expected cost of this visit."""
        return Meter(self.expected_remaining_cost, self.deadline)


@dataclass(frozen=True)
class Estimate:
    """A method's current estimate for one SLP. Z includes the SLP's prior mass.

    `log_evidence` is log Z, or None if it was not needed. A posterior probability p from the draws
    has the standard error √(p (1 − p) / `effective_size`).
    """

    log_evidence: float | None
    log_evidence_se: float
    #: The effective sample size (ESS) of the draws; infinite if the method is exact.
    effective_size: float
    #: The cost spent so far. The loop assumes that variances are proportional to 1 / `effort`.
    effort: float
    #: Set while the errors cannot be trusted, as after a pilot: an upper bound on log Z.
    log_upper_bound: float | None = None
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    #: Warnings for the user, each with what to change.
    doubts: tuple[str, ...] = ()

    @staticmethod
    def create_unreached(log_evidence_bound: float) -> Estimate:
        """Return the estimate of an SLP in which no point of positive density was found.

        Its weight is zero, but the run converges only if `log_evidence_bound` is negligible.
        """
        return Estimate(-math.inf, 0.0, math.inf, 1.0, None, {_UNREACHED: log_evidence_bound})

    @property
    def log_unreached_bound(self) -> float:
        """The argument of `create_unreached`, or minus infinity for any other estimate."""
        return self.diagnostics.get(_UNREACHED, -math.inf)


@runtime_checkable
class Method(Protocol):
    """Infers one SLP, in steps.

    A checkpoint returns a state only to the release of UPIX that wrote it, and only while the
    method's optional `state_version` attribute and the state's classes are unchanged. Otherwise the
    run continues from the SLP's estimate and draws. Loops that run through `Meter.run_while` also
    keep their progress when a visit is stopped.
    """

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        """Continue from `state`, None at first. Do not mutate it: a task may be run again."""

    def draws(self, slp: SLP, state: Any) -> Draws:
        """Return the posterior of the SLP's latents. Not called where Z is zero."""


class Unsuitable(ModelError):
    """Raised by a method that cannot infer an SLP. Method "auto" then tries its next route."""


@dataclass(frozen=True)
class Route:
    """A method that "auto" may choose for an SLP.

    The routes that apply are tried in order of `priority`, lowest first. One whose `method` raises
    `Unsuitable`, on any visit, is replaced by the next.
    """

    priority: float
    method: Method
    #: A cheap test of the SLP and the request, made before the first visit.
    applies: Callable[[SLP, Request], bool]
    #: When it applies, in words. This goes into the SLP's diagnostics.
    condition: str


class Info(NamedTuple):
    """For each row, the fractions of a step's proposals that were accepted, exited or diverged."""

    accepted: Array
    #: Left the path or a support. This is not a divergence.
    exited: Array
    diverged: Array


@runtime_checkable
class Kernel(Protocol):
    """A Markov transition K that leaves a `Target` π invariant: ∫ π(x) K(x, ·) dx = π.

    It is applied to many particles at once, one in each row. Its state is a pytree of arrays.
    `Capabilities` lists what else it may declare.
    """

    def init(self, target: Target, particles: Particles) -> Any:
        """Return the initial state. Runs on the host."""

    def tune(self, target: Target, state: Any, positions: np.ndarray) -> Any:
        """Fit the state to rough draws from the target. Runs on the host."""

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, Any, Info]:
        """Move each row once, in `target.block` only.

        `learning` is the rate at which step sizes may adapt. At zero the step must be exact.
        """


@dataclass(frozen=True)
class Capabilities:
    """What a `Kernel` may declare, each as an attribute of that name. These are the defaults."""

    #: `step` cannot be traced, or is quicker with NumPy, so its loop is never compiled.
    prefers_host: bool = False
    #: It moves continuous coordinates only, and gets Gibbs steps for the discrete ones.
    continuous_only: bool = False
    #: It treats rows independently and takes `learning` for each, so it can move the groups of a
    #: hierarchy as rows.
    groupwise: bool = False
    #: It is a dataclass that runs the kernel in its field `kernel` on the joint density.
    wraps_kernel: bool = False
    #: The minimum number of warm-up steps.
    least_warmup: int = 0
    #: The nominal nanoseconds that it adds to compiling a loop.
    compile_cost: float = 1e8
    #: The kernel to use in SMC, if its state holds replicas that would not follow resampling.
    without_replicas: Any = None
    #: Maps its state to entries of the SLP's diagnostics.
    report: Callable[[Any], Mapping[str, Any]] = field(default_factory=lambda: lambda state: {})

    @staticmethod
    def of(kernel: Any) -> Capabilities:
        """Return what `kernel` declares."""
        names = (declared.name for declared in fields(Capabilities))
        return Capabilities(**{x: getattr(kernel, x) for x in names if hasattr(kernel, x)})


@dataclass(frozen=True)
class Posterior:
    """The input of an `Estimator`: posterior particles, with weights that sum to one.

    `groups` numbers from zero the independent group of each particle, such as its chain.
    """

    particles: Particles
    weights: np.ndarray
    groups: np.ndarray


@dataclass(frozen=True)
class Evidence:
    """An estimate of one SLP's log Z. `reliable` is false if the error fails its diagnostics."""

    log_evidence: float
    log_evidence_se: float
    reliable: bool = True
    diagnostics: Mapping[str, Any] = field(default_factory=dict)


@runtime_checkable
class Estimator(Protocol):
    """Estimates Z = ∫ prior × likelihood over an SLP's region."""

    def estimate(
        self, slp: SLP, posterior: Posterior, effort: float, meter: Meter, rng: np.random.Generator
    ) -> Evidence:
        """Spend about `effort`, or the least that gives an estimate."""


type Register = Callable[[str, str | Callable[[], Any]], None]
"""Registers `factory`, which makes a strategy with default settings, under a name.

A string such as "package.module:Class" is imported only when the name is used.
"""
