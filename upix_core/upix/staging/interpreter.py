"""One run of a model function, with each decision taken by the caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from numpyro.primitives import Messenger

from upix.errors import ModelError
from upix.graph import Node, Symbol, ancestors, constant, substitute
from upix.graph.recording.conversion import DataError, convert_to_array
from upix.graph.recording.tracer import is_recording, recording
from upix.staging.control_flow import unroll
from upix.staging.patches import patch_numpyro
from upix.staging.pinning import Candidates
from upix.staging.sites import MaskedLatent, SiteBuilder, create_outputs
from upix.staging.source import Source
from upix.staging.statements import Guard, Site, Statement

if TYPE_CHECKING:
    from upix.staging.model import Model

#: How a run ended: by returning, at a weight of zero, at `max_decisions`, or in an error.
type Ending = Literal["returned", "impossible", "truncated", "failed"]


@dataclass(frozen=True, slots=True)
class Decision:
    """A pending decision.

    If it depends on one scalar discrete site, `outcomes` has its value at each of `candidates`.
    """

    condition: Node
    source: Source
    site: Site | None = None
    candidates: Candidates | None = None
    outcomes: np.ndarray | None = None


class Run(Messenger):
    """The handler of one run. `answer` takes the decisions, and may raise `Stop`."""

    def __init__(self, answer: Callable[[Run, Decision], int]) -> None:
        super().__init__()
        self.statements: list[Statement] = []
        self.masked_latents: list[MaskedLatent] = []
        self.path: list[int] = []
        self.pins: dict[Node, Node] = {}
        self.ending: Ending = "returned"
        self.failure: ModelError | None = None
        self._answer = answer
        self._latents: dict[Any, Site] = {}
        self._names: set[str] = set()
        self._candidates: dict[str, Candidates] = {}
        self._decided: dict[Node, Node] = {}
        self._memo: dict[Node, Node] = {}

    def execute(self, model: Model) -> Run:
        """Run the model. Its errors are kept in `failure`: the path may be an impossible one."""
        try:
            with recording(self), patch_numpyro(), self:
                value = model.function(*model.args, **model.kwargs)
                code = getattr(model.function, "__code__", None)
                source = Source(code, 0, code.co_firstlineno) if code else Source.of_caller()
                self.statements += create_outputs("return", value, source)
        except Stop as stop:
            self.ending = stop.ending
        except RecursionError:
            self.ending = "truncated"
        except Exception as error:
            self.ending, self.failure = "failed", self._wrap_error(error, model)
        return self

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "control_flow":
            msg["value"] = unroll(msg)
        elif msg["type"] == "plate" and msg["value"] is None:
            raise ModelError(
                f"Plate {msg['name']!r} subsamples, which makes the likelihood random. "
                f"Use all of the data.{Source.of_caller()}"
            )
        elif msg["type"] == "deterministic":
            self.statements += create_outputs(
                msg["name"], msg["value"], self._register_name(msg["name"])
            )
        elif msg["type"] == "sample":
            self._add_site(msg)

    def _add_site(self, msg: Any) -> None:
        built = SiteBuilder(msg, self._register_name(msg["name"]))
        self.statements += built.statements
        self.masked_latents += built.masked_latents
        sites = [statement for statement in built.statements if isinstance(statement, Site)]
        for name in {site.name for site in sites} - {msg["name"]}:
            self._register_name(name)
        self._latents |= {site.name: site for site in sites if site.role == "latent"}
        if msg["value"] is None:
            msg["value"] = Symbol(built.value)
        if any(site.role == "factor" and _is_impossible(site.value) for site in sites):
            raise Stop("impossible")

    def decide(self, node: Node) -> int:
        condition = self._resolve(node)
        if condition.is_constant:
            return int(condition.value)
        decision = self._create_decision(condition)
        site, candidates, outcomes = decision.site, decision.candidates, decision.outcomes
        if candidates and candidates.is_complete and np.ptp(outcomes) == 0:  # type: ignore[arg-type]
            self._restrict(site, candidates)  # type: ignore[arg-type]
            return int(outcomes[0])  # type: ignore[index]

        outcome = self._answer(self, decision)
        self.path.append(outcome)
        self.statements.append(Guard(condition, outcome, decision.source))
        known = constant(np.asarray(outcome, node.dtype))
        for decided_node in (node, condition):
            self._decided[decided_node] = self._memo[decided_node] = known
        if site and candidates:
            self._restrict(site, candidates.where(np.asarray(outcomes) == outcome))
        return outcome

    def _restrict(self, site: Site, candidates: Candidates) -> None:
        """Record the values that `site` can still take, and pin it if there is only one."""
        self._candidates[site.name] = candidates
        if candidates.values.size == 1 and candidates.is_complete:
            self.pins[site.value] = constant(candidates.values[0])
            self._memo = self._decided | self.pins

    def reveal(self, node: Node, use: str) -> np.ndarray:
        variables = [x for x in ancestors([self._resolve(node)]) if x.name is not None]
        if use == "float" and all(x.dtype.kind == "i" and not x.shape for x in variables):
            for discrete in variables:
                self.decide(discrete)
        if (resolved := self._resolve(node)).is_constant:
            return resolved.value
        if not variables:
            raise IndexError("an index is out of bounds. Indexes start at 0")
        names = ", ".join(repr(x.name) for x in variables[:5])
        reason = {
            "float": "was turned into a Python float, which would make every draw a path of its "
            "own. Keep it as an array, and use jax.numpy instead of float() and math.",
            "numpy": "was passed to NumPy, which cannot trace it. Use jax.numpy for it, and "
            "jnp.asarray(data)[index] to index data with it. For code that must stay in NumPy, "
            "use upix.call_external(function, *args, shape=...).",
        }[use]
        raise ModelError(f"A value that depends on site {names} {reason}{Source.of_caller()}")

    def _resolve(self, node: Node) -> Node:
        return substitute([node], self._memo)[0]

    def _create_decision(self, condition: Node) -> Decision:
        source = Source.of_caller()
        site = self._latents.get(condition.sole)
        if not site or not site.is_discrete or site.value.shape:
            return Decision(condition, source)
        candidates = self._candidates.get(site.name) or Candidates.of(site.given(self._memo))
        if not candidates.values.size:
            return Decision(condition, source)
        return Decision(condition, source, site, candidates, candidates.outcomes(site, condition))

    def _register_name(self, name: str) -> Source:
        source = Source.of_caller()
        if not isinstance(name, str) or name == "return":
            raise ModelError(
                f'A site\'s name must be a string other than "return": {name!r}{source}'
            )
        if name in self._names:
            raise ModelError(
                f"Site {name!r} occurs twice in one run. Give each its own name, "
                f'as in f"{name}_{{i}}".{source}'
            )
        if not is_recording():
            raise ModelError(
                f"Site {name!r} is inside jax.jit, vmap or scan. Sample it outside and pass its "
                f"value in, or use a plate or a Python loop.{source}"
            )
        self._names.add(name)
        return source

    def _wrap_error(self, error: Exception, model: Model) -> ModelError:
        if isinstance(error, ModelError):
            return error
        site_names = [s.name for s in self.statements if isinstance(s, Site)]
        location = f"after site {site_names[-1]!r}" if site_names else "before its first site"
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, jax.errors.ConcretizationTypeError):
            reason = "Python cannot branch on a value inside jax.jit, vmap or scan; use jnp.where."
        elif "unhashable type: 'Symbol'" in reason:
            reason = "a sampled value cannot be a key; write int(value)."
        elif isinstance(error, TypeError) and not isinstance(error, DataError):
            reason += _describe_unusable_data(str(error), [*model.args, *model.kwargs.values()])
        source = Source.from_traceback(error.__traceback__)
        action = f"raised {type(error).__name__}"
        if isinstance(error, DataError):
            action = "cannot use its data"
        wrapped = ModelError(f"The model {action} {location}: {reason}{source}")
        wrapped.__cause__ = error
        return wrapped


class Stop(BaseException):
    """Ends a run early. Not an `Exception`, so that the model cannot catch it by accident."""

    def __init__(self, ending: Ending) -> None:
        self.ending: Ending = ending


def _describe_unusable_data(message: str, arguments: Sequence[Any]) -> str:
    """Return a hint on the data that may have made JAX raise a `TypeError` with `message`."""
    for argument in arguments:
        try:
            if hasattr(argument, "dtype") or isinstance(argument, list):
                convert_to_array(argument)
        except DataError as error:
            return f" In an argument of the model, {error}."
        except ValueError:
            continue
    if any(word in message for word in ("pandas", "polars", "xarray", "Series", "DataArray")):
        return " JAX takes no pandas, polars or xarray objects; pass column.to_numpy()."
    return ""


def _is_impossible(log_weight: Node) -> bool:
    return log_weight.is_constant and log_weight.value.sum() == -np.inf
