"""State merging: the points at which the arms of branches, and early exits, come together."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from upix.graph import apply
from upix.merging.activity import Activity, CannotMerge, Literal, build_conjunction
from upix.merging.selection import IncompatibleValuesError, Selections, select_value

# A deeper nesting of sampled conditions is taken for unbounded recursion or an unbounded loop.
_MAX_DEPTH = 64


class _Unreachable(BaseException):
    """Skips the code between a jump and the next join."""


@dataclass(frozen=True)
class _State:
    activity: Activity
    variables: dict[str, Any]
    #: A copy of each journaled list or dict, by its `id`.
    contents: dict[int, Any]
    #: How many objects had been registered.
    object_count: int


@dataclass
class Flow:
    """The activity of the code that is being executed, and the mutable objects that it made."""

    activity: Activity = ()
    selections: Selections = field(default_factory=dict)
    #: How many states have arrived at joins that are not merged yet.
    pending_count: int = 0
    #: By `id`: the object, its index in order of creation, and the activity that created it.
    _objects: dict[int, tuple[Any, int, Activity]] = field(default_factory=dict)
    #: By `id`: a copy of a list or dict from before its first conditional mutation.
    _journal: dict[int, Any] = field(default_factory=dict)

    def register_object[T](self, value: T) -> T:
        """Record that `value` is new, and so is no state of the user's outside this run."""
        self._objects.setdefault(id(value), (value, len(self._objects), self.activity))
        return value

    def prepare_mutation[T](self, value: T) -> T:
        """Return `value`, journaled if it is about to be mutated under a sampled condition."""
        _, _, creator = self._objects.get(id(value), (None, None, ()))
        if self.activity != creator and self.activity:
            if id(value) not in self._objects or type(value) not in (list, dict):
                raise CannotMerge(f"a {type(value).__name__} is mutated under a sampled condition")
            self._journal.setdefault(id(value), copy.copy(value))
        return value

    def capture_state(self, variables: dict[str, Any]) -> _State:
        contents = {key: copy.copy(self._objects[key][0]) for key in self._journal}
        return _State(self.activity, variables, contents, len(self._objects))

    def restore_state(self, state: _State) -> None:
        self.activity = state.activity
        for key, content in self._get_contents(state).items():
            container = self._objects[key][0]
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)

    def merge_states(self, first: _State, second: _State) -> _State:
        """Return the union of two exclusive states. An incompatible variable becomes unbound."""
        depth = _count_common_literals(first.activity, second.activity)
        predicate = build_conjunction(first.activity[depth:])
        activity = first.activity[:depth]
        if not _are_siblings(first.activity, second.activity):
            either = apply(jnp.logical_or, predicate, build_conjunction(second.activity[depth:]))
            activity += (Literal(either, True),)
        variables, contents = {}, self._get_contents(second)
        for name in (name for name in first.variables if name in second.variables):
            pair = first.variables[name], second.variables[name]
            try:
                variables[name] = select_value(predicate, *pair, self.selections)
            except IncompatibleValuesError:
                continue
        try:
            for key, content in self._get_contents(first).items():
                other = contents.get(key, content)
                contents[key] = select_value(predicate, content, other, self.selections)
        except IncompatibleValuesError:
            raise CannotMerge("the structure of a list or dict depends on the path") from None
        return _State(activity, variables, contents, second.object_count)

    def _get_contents(self, state: _State) -> dict[int, Any]:
        return {
            key: state.contents.get(key, original)
            for key, original in self._journal.items()
            if self._objects[key][1] < state.object_count
        }


class Join:
    """The end of a branch, loop body, loop or function. As a context, it ends a jump's skipping."""

    def __init__(self, flow: Flow, names: Sequence[str]) -> None:
        self._flow, self._names = flow, names
        self._entry_activity, self._entry_pending_count = flow.activity, flow.pending_count
        self._states: list[_State] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, Exception) and self._flow.activity != self._entry_activity:
            raise CannotMerge(f"an arm raised {type(error).__name__}: {error}") from error
        return isinstance(error, _Unreachable)

    def arrive(self, variables: Mapping[str, Any]) -> None:
        """Add the current state, whose local variables are `variables`."""
        state = self._capture_state(variables)
        while self._states and _are_siblings(self._states[-1].activity, state.activity):
            state = self._flow.merge_states(self._pop_state(), state)
        self._states.append(state)
        self._flow.pending_count += 1

    def jump(self, variables: Mapping[str, Any]) -> None:
        """Arrive, and skip the rest of the current arm."""
        self.arrive(variables)
        raise _Unreachable

    def merge(self) -> dict[str, Any]:
        """Continue in the union of the states that have arrived, and return its variables."""
        if not self._states:
            raise _Unreachable
        state = self._pop_state()
        while self._states:
            state = self._flow.merge_states(self._pop_state(), state)
        self._flow.restore_state(state)
        if self._flow.pending_count == self._entry_pending_count:
            # No state has jumped past this join.
            self._flow.activity = self._entry_activity
        return state.variables

    def merge_value(self) -> Any:
        """Merge, and return the variable "value", which is the result of an expression."""
        if "value" not in (variables := self.merge()):
            raise CannotMerge("the structure or shape of a value depends on the path")
        return variables["value"]

    def _pop_state(self) -> _State:
        self._flow.pending_count -= 1
        return self._states.pop()

    def _capture_state(self, variables: Mapping[str, Any]) -> _State:
        return self._flow.capture_state({x: variables[x] for x in self._names if x in variables})


class Branch(Join):
    """An `if`. A concrete `condition` has one of the `outcomes`, and a literal has both."""

    def __init__(
        self, flow: Flow, condition: Literal | bool, names: Sequence[str], variables: Any
    ) -> None:
        super().__init__(flow, names)
        self._condition, self._entry = condition, self._capture_state(variables)
        self.outcomes = (True, False) if isinstance(condition, Literal) else (condition,)

    def enter(self, outcome: bool) -> dict[str, Any]:
        """Start the arm of `outcome`, and return its local variables."""
        if isinstance(self._condition, Literal):
            if len(self._entry_activity) >= _MAX_DEPTH:
                raise CannotMerge(f"more than {_MAX_DEPTH} sampled conditions are nested")
            self._flow.restore_state(self._entry)
            self._flow.activity += (self._condition if outcome else self._condition.negate(),)
        return self._entry.variables


def _count_common_literals(first: Activity, second: Activity) -> int:
    differences = (i for i, pair in enumerate(zip(first, second, strict=False)) if len({*pair}) > 1)
    return next(differences, min(len(first), len(second)))


def _are_siblings(first: Activity, second: Activity) -> bool:
    return bool(first) and second == (*first[:-1], first[-1].negate())
