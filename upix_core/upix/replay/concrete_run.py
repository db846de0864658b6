"""One run of a model function on concrete values, and the path that it takes."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.distribution import COERCIONS

from upix.graph import variable
from upix.graph.eager import Concrete, evaluating
from upix.graph.node import get_aval
from upix.modelling import DirectHandler
from upix.replay.constructors import DistributionCache
from upix.replay.families import ClosedForm, find_closed_form
from upix.replay.site_function import SiteFunction
from upix.slp.labels import format_decisions
from upix.slp.tree import Path
from upix.staging.control_flow import unroll
from upix.staging.model import Model
from upix.staging.patches import patch_numpyro
from upix.staging.sites import create_outputs
from upix.staging.source import Source
from upix.staging.statements import Guard, Output, Site

#: The first element of a path that only identifies its SLP, and cannot be followed in a `Registry`.
UNSTAGED = -(2**31)
#: A discrete value with a log probability below this is not the only value of its site.
MAX_UNCERTAIN_LOG_PROBABILITY = -1e-6

#: "unsupported" means that only staging can tell what the trace gives, which may be an error.
type Ending = Literal["returned", "impossible", "truncated", "failed", "unsupported"]


class Abort(BaseException):
    """Ends a run early. Not an `Exception`, so that the model cannot catch it by accident."""

    def __init__(self, ending: Ending, error: Exception | None = None) -> None:
        #: An error that is not the model's, and is raised to the caller.
        self.ending, self.error = ending, error


class ConcreteRun(DirectHandler):
    """The handler of one run. A subclass gives the sites their values.

    Each latent has one bit in the `sources` of the arrays computed from it. As in staging, Python
    reading an array is a decision unless all of those latents are pinned.

    Args:
        distributions: Shared between runs.
        max_decisions: A run with more decisions is cut.
        keeps_values: Whether to fill `values` and what `label` needs.
    """

    def __init__(
        self, distributions: DistributionCache, max_decisions: int, keeps_values: bool
    ) -> None:
        super().__init__()
        self.ending: Ending = "returned"
        #: The latents, deterministics and return value.
        self.values: dict[str, np.ndarray] = {}
        #: Whether every decision pinned a site, in which case staging makes the same decisions.
        self.is_path_exact = True
        self._distributions, self._max_decisions = distributions, max_decisions
        self._keeps_values = keeps_values
        self._names = {"return"}
        #: Each latent's name and value, and whether it has two, several or unknown alternatives.
        self._latents: list[tuple[str, Concrete, bool | None]] = []
        self._outcomes: list[int] = []
        self._guards: list[tuple[int, Guard]] = []
        self._pinned_sources = self._decided_sources = 0
        self._may_have_repeats = False

    def execute(self, model: Model) -> None:
        """Run the model and set `ending`."""
        try:
            with evaluating(self), patch_numpyro(), self:
                COERCIONS.append(self._distributions)
                try:
                    value = model.function(*model.args, **model.kwargs)
                finally:
                    COERCIONS.remove(self._distributions)
                self._add_outputs("return", value)
        except Abort as abort:
            if abort.error:
                raise abort.error from abort.error.__cause__
            self.ending = abort.ending
        except RecursionError:
            self.ending = "truncated"
        except Exception:
            self.ending = "failed"

    @property
    def path(self) -> Path:
        """The path of the run's SLP, or else `UNSTAGED` and outcomes that no other SLP has."""
        return tuple(self._outcomes) if self.is_path_exact else (UNSTAGED, *self._outcomes)

    @property
    def latent_names(self) -> list[str]:
        """The names of the latents, pinned ones included."""
        return [name for name, _, _ in self._latents]

    @property
    def label(self) -> str:
        pinned_values = {
            name: array.value
            for index, (name, array, _) in enumerate(self._latents)
            if self._pinned_sources >> index & 1
        }
        guards = [guard for sources, guard in self._guards if sources & ~self._pinned_sources]
        return format_decisions(pinned_values, guards)

    def sample_message(self, message: Any) -> Any:
        """Return the value of the site that NumPyro's `message` describes."""
        raise NotImplementedError

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample":
            self._register_name(msg["name"])
            value = self.sample_message(msg)
            msg["value"] = value if msg["value"] is None else msg["value"]
        elif msg["type"] == "deterministic":
            self._register_name(msg["name"])
            self._add_outputs(msg["name"], msg["value"])
        elif msg["type"] == "control_flow":
            msg["value"] = unroll(msg)
        elif msg["type"] == "plate" and msg["value"] is None:
            raise Abort("unsupported")

    def observe(self, array: Concrete, outcome: int | None) -> None:
        sources = array.sources & ~self._pinned_sources
        if not sources:
            return
        if outcome is None:
            self._pin_sources(sources)
            return
        self._add_outcome(int(outcome), sources)
        _, latent, is_binary = self._latents[sources.bit_length() - 1]
        is_truth = type(outcome) is bool
        if latent is array and is_binary is not None and (is_binary or not (is_truth and outcome)):
            self._pinned_sources |= sources
            return
        self.is_path_exact = False
        if not is_truth or array.dtype == bool:
            array.sources = 0
        if self._keeps_values:
            condition = variable(("condition",), (), bool if is_truth else int)
            self._guards.append((sources, Guard(condition, int(outcome), Source.of_caller())))

    def _pin_sources(self, sources: int) -> None:
        """Staging gives the value of an array only by pinning every latent that it depends on."""
        self.is_path_exact = False
        for index, (_, array, _) in enumerate(self._latents):
            if sources >> index & 1:
                if not array._is_integer_scalar:
                    raise Abort("unsupported")
                self._add_outcome(int(array.value), 1 << index)
        self._pinned_sources |= sources

    def _add_outcome(self, outcome: int, sources: int) -> None:
        # Staging does not count a decision that earlier ones imply.
        self._may_have_repeats |= not sources & ~self._decided_sources
        self._decided_sources |= sources
        if len(self._outcomes) >= self._max_decisions:
            raise Abort("unsupported" if self._may_have_repeats else "truncated")
        self._outcomes.append(outcome)

    def _find_closed_form(self, distribution: dist.Distribution) -> ClosedForm | None:
        cached = self._distributions.closed_forms.get(id(distribution))
        return cached or find_closed_form(distribution)

    def _register_name(self, name: str) -> None:
        if name in self._names or not isinstance(name, str):
            raise Abort("unsupported")
        self._names.add(name)

    def _add_latent(self, name: str, value: Any, is_binary: bool | None) -> Concrete:
        """`is_binary` is None unless the latent is a discrete scalar that has other values."""
        array = Concrete(value, get_aval(value.shape, value.dtype), 1 << len(self._latents))
        self._latents.append((name, array, is_binary))
        if self._keeps_values:
            self.values[name] = value
        return array

    def _add_results(
        self,
        message: Any,
        function: SiteFunction,
        operands: list[Concrete],
        results: list[np.ndarray],
        is_uncertain: bool,
    ) -> Concrete:
        """Return the site's value, given `results` of the form (value, *latents, *outputs).

        `is_uncertain` says that the site's value is known not to be its only one.
        """
        name, (value, *parts) = message["name"], results
        if function.latents and not function.outputs:
            can_pin = is_uncertain and value.dtype.kind == "i" and not value.ndim
            is_binary = type(message["fn"]) in (dist.BernoulliProbs, dist.BernoulliLogits)
            return self._add_latent(name, value, is_binary if can_pin else None)
        sources = 0
        for operand in operands if value.size else ():
            sources |= operand.sources
        statements: list[Site | Output] = [*function.latents, *function.outputs]
        for statement, part in zip(statements, parts, strict=True):
            if isinstance(statement, Site):
                self._register_name(name + statement.name)
                sources |= self._add_latent(name + statement.name, part, None).sources
            elif self._keeps_values:
                self.values[name + statement.name] = part
        return Concrete(value, get_aval(value.shape, value.dtype), sources)

    def _add_outputs(self, name: str, value: Any) -> None:
        if not self._keeps_values:
            return
        if type(value) is Concrete:
            self.values[name] = np.array(value.value)
            return
        for output in create_outputs(name, value, Source.of_caller()):
            node = output.value
            self.values[output.name] = np.asarray(node) if isinstance(node, str) else node.value
