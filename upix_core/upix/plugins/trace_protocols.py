"""The protocols for inference over whole traces, by chains that move between SLPs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from upix.plugins.protocols import Estimate, Request, Unsuitable
from upix.plugins.standings import Standings
from upix.slp.slp import SLP
from upix.slp.trace_group import Traces

type StartingPoint = tuple[Mapping[str, Any], float]
"""A trace, which maps some or all latent and pinned sites to values, and its weight."""


class TraceSampler(Protocol):
    """Infers all SLPs of a model at once, in steps. Its state follows the rules of a `Method`'s.

    `slp` is any SLP of the model, the same throughout a run. Its `registry` finds the others.
    """

    def sample(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        """Do about a second of work from `state`, None at first, and leave `state` unchanged.

        With no state, `request.context` is a sequence of `StartingPoint`s, possibly empty.

        The estimate is of the whole model. Its `effective_size` is the least over the structure and
        the stored draws, and its `log_upper_bound` is set, possibly to infinity, during warm-up.
        Calls go on until warm-up is over, 0.5 / √`effective_size` ≤ `tolerance`, and
        `log_evidence_se` ≤ 5 × `tolerance`. A message in `diagnostics["failure"]` ends the run
        unconverged. `diagnostics["log_weight_se"]` is any error of the log ratio of two weights
        that all chains share. After `Unsuitable`, each SLP is inferred by itself.
        """

    def get_traces(self, slp: SLP, state: Any) -> Traces:
        """Return the stored draws. During warm-up, these may be the chains' current traces."""


@runtime_checkable
class Delegator(Protocol):
    """An optional part of a `Method`, by which a `TraceSampler` takes over the run."""

    def choose_sampler(
        self, standings: Standings, waiting: Sequence[SLP], request: Request
    ) -> TraceSampler | None:
        """Return a sampler to end per-SLP inference, or None to go on with the SLPs in `waiting`.

        It is called before the search for SLPs, with empty `standings` and the SLP of one prior
        run, and then before each batch of visits. `request.context` is "forced" if a visit has
        raised `Handover`, which is the run's error if the answer is None, or if a checkpoint holds
        a sampler's progress. `request.effort` and `request.expected_remaining_cost` are the sums
        over the waiting visits. The answer must depend on the arguments alone.
        """


class Handover(Unsuitable):
    """Raised by `Method.advance` to end per-SLP inference, in favour of a `TraceSampler`.

    A method should not raise it where `Request.needs_slp_estimates` is set.
    """
