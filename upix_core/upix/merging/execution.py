"""One run of a model that executes both arms of each branch on a sampled condition."""

from __future__ import annotations

import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from upix.graph import Symbol, ancestors, apply, constant
from upix.graph.primitives.callbacks import CALLBACKS
from upix.graph.recording.tracer import as_node, is_recording
from upix.merging.activity import (
    Activity,
    CannotMerge,
    Literal,
    are_exclusive,
    build_conjunction,
    create_literal,
)
from upix.merging.functions import rewrite_function
from upix.merging.joins import Branch, Flow, Join
from upix.merging.side_effects import is_constructor, mutates_argument, mutates_owner
from upix.modelling import model as mark_model
from upix.staging.interpreter import Decision, Run, Stop
from upix.staging.model import Model
from upix.staging.source import Source, is_user_module
from upix.staging.statements import Output, Site

_MAX_STATEMENTS = 4096
# These may raise an error, or never end, on values that no path gives them.
_UNSAFE_KINDS = {*CALLBACKS, "while"}
_MODEL_WRAPPER_CODE = mark_model(print).__code__
_OPERATOR_NAMES = {
    "Add": "add", "Sub": "sub", "Mult": "mul", "MatMult": "matmul", "Div": "truediv",
    "FloorDiv": "floordiv", "Mod": "mod", "Pow": "pow", "LShift": "lshift", "RShift": "rshift",
    "BitAnd": "and", "BitOr": "or", "BitXor": "xor",
}  # fmt: skip


@dataclass(frozen=True)
class Predicated[T]:
    """A statement or decision that is executed where `activity` holds."""

    statement: T
    activity: Activity = ()
    #: The name that the user gave. A second statement with this name has another as its own.
    name: str = ""


class MergingRun(Run):
    """The handler of a merged run. Code from `rewrite_function` calls its public methods."""

    def __init__(self) -> None:
        super().__init__(_refuse_decision)
        self.flow = Flow()
        self.predicated: list[Predicated[Site | Output]] = []
        self.decisions: list[Predicated[Decision]] = []
        self.register_object = self.flow.register_object
        self.prepare_mutation = self.flow.prepare_mutation
        self._activities_by_name: defaultdict[str, list[Activity]] = defaultdict(list)
        self._rewritten: dict[FunctionType, FunctionType | None] = {}

    def execute(self, model: Model) -> MergingRun:
        """Run all paths of `model`.

        Raises:
            CannotMerge: The model is unsupported. An error that it raised is the `__cause__`.
        """
        super().execute(replace(model, function=self.convert_callee(model.function)))
        if self.ending != "returned":
            raise CannotMerge(f"the run ended as {self.ending!r}") from self.failure
        if self.masked_latents:
            raise CannotMerge("a latent is masked")
        returned: list[Any] = self.statements[len(self.predicated) :]
        self.predicated += [Predicated(output, (), output.name) for output in returned]
        nodes = ancestors(node for statement in self.statements for node in statement.nodes)
        if unsafe := _UNSAFE_KINDS.intersection(node.kind for node in nodes):
            raise CannotMerge(f"{min(unsafe)} would run on the values of arms that are not taken")
        return self

    def process_message(self, msg: Any) -> None:
        if msg["type"] not in ("sample", "deterministic"):
            return super().process_message(msg)
        name, activity = msg["name"], self.flow.activity
        earlier = self._activities_by_name[name]
        if not all(are_exclusive(activity, other) for other in earlier):
            raise CannotMerge(f"site {name!r} may occur twice in one run")
        if len(self.statements) >= _MAX_STATEMENTS:
            raise CannotMerge(f"the paths have more than {_MAX_STATEMENTS} statements")
        msg["name"] = unique_name = f"{name}#{len(earlier)}" if earlier else name
        earlier.append(activity)
        try:
            super().process_message(msg)
        except Stop:
            # A factor of zero weight ends only the paths on which it is active.
            if not activity:
                raise
        msg["name"] = name
        added: list[Any] = self.statements[len(self.predicated) :]
        self.predicated += [
            Predicated(x, activity, name + x.name.removeprefix(unique_name)) for x in added
        ]

    def record_test(self, value: Any) -> Symbol | bool:
        """Return the truth value of `value`, and record the decision if it is sampled."""
        if not isinstance(value, Symbol) or value.size != 1 or not is_recording():
            return bool(value)
        truth: Any = value if value.dtype == bool else value != 0
        condition = as_node(truth.reshape(()) if truth.shape else truth)
        if condition.is_constant:
            return bool(condition.value)
        decision = self._create_decision(condition)
        literal = create_literal(condition)
        if (site := decision.site) and (candidates := decision.candidates):
            outcomes = np.asarray(decision.outcomes)
            is_possible = np.ones(len(outcomes), bool)
            for atom, outcome in self.flow.activity:
                if atom.sole == site.name:
                    is_possible &= candidates.outcomes(site, atom) == outcome
            if candidates.where(is_possible).is_complete and not np.ptp(outcomes[is_possible]):
                return bool(outcomes[is_possible][0])
            if candidates.values.tolist() == [0, 1]:
                # Every test of a binary site has the same atom.
                literal = Literal(apply(jnp.not_equal, site.value, constant(0)), bool(outcomes[1]))
        if literal in self.flow.activity or literal.negate() in self.flow.activity:
            return literal in self.flow.activity
        self.decisions.append(Predicated(decision, self.flow.activity))
        return Symbol(build_conjunction((literal,)))

    def create_join(self, names: Sequence[str]) -> Join:
        return Join(self.flow, names)

    def create_branch(
        self, test: Symbol | bool, names: Sequence[str], variables: Mapping[str, Any]
    ) -> Branch:
        condition = create_literal(test.node) if isinstance(test, Symbol) else test
        return Branch(self.flow, condition, names, variables)

    def choose_value(
        self, test: Symbol | bool, on_true: Callable[[], Any], on_false: Callable[[], Any]
    ) -> Any:
        """Return `on_true() if test else on_false()`."""
        branch = self.create_branch(test, ["value"], {})
        for outcome in branch.outcomes:
            branch.enter(outcome)
            with branch:
                branch.arrive({"value": on_true() if outcome else on_false()})
        return branch.merge_value()

    def apply_augmented(self, operator_name: str, target: Any, operand: Any) -> Any:
        """Return the result of an augmented assignment. The other arm may share a NumPy array."""
        if isinstance(target, np.ndarray) and self.flow.activity:
            target = target.copy()
        method_name = f"__i{_OPERATOR_NAMES[operator_name]}__"
        if hasattr(target, method_name) and not isinstance(target, np.ndarray | Symbol):
            self.prepare_mutation(target)
        return getattr(operator, method_name)(target, operand)

    def require_unconditional(self) -> None:
        if self.flow.activity:
            raise CannotMerge(f"a side effect is under a sampled condition.{Source.of_caller()}")

    def convert_callee(self, callee: Any) -> Any:
        """Return what to call instead of `callee`: a user's function is rewritten."""
        if isinstance(callee, FunctionType):
            return self._convert_function(callee)
        if isinstance(callee, MethodType):
            return MethodType(self.convert_callee(callee.__func__), callee.__self__)
        if type(callee) is functools.partial:
            function = self.convert_callee(callee.func)
            return functools.partial(function, *callee.args, **callee.keywords)
        if is_constructor(callee):
            return lambda *args, **kwargs: self.register_object(callee(*args, **kwargs))
        if mutates_argument(callee):
            return lambda first, *args, **kwargs: callee(
                self.prepare_mutation(first), *args, **kwargs
            )
        if mutates_owner(callee):
            self.prepare_mutation(callee.__self__)
        if isinstance(callee, Messenger) and callee.fn:
            callee = copy.copy(callee)
            callee.fn = self.convert_callee(callee.fn)
        method = type(callee).__call__
        if isinstance(method, FunctionType) and is_user_module(method.__module__):
            return MethodType(self._convert_function(method), callee)
        return callee

    def _convert_function(self, function: FunctionType) -> Any:
        if function.__code__ is _MODEL_WRAPPER_CODE:
            return self.convert_callee(function.__wrapped__)  # type: ignore[attr-defined]
        if not is_user_module(function.__globals__.get("__name__", "")):
            return function
        if function not in self._rewritten:
            self._rewritten[function] = rewrite_function(function, self)
        if self._rewritten[function] is None:
            # Its side effects cannot be checked.
            self.require_unconditional()
        return self._rewritten[function] or function


def _refuse_decision(run: Run, decision: Decision) -> int:
    raise CannotMerge(f"a decision is not a two-way branch.{decision.source}")
