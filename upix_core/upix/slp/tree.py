"""The tree of decisions, whose leaves are the SLPs found so far."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upix.errors import ModelError
from upix.graph import Node
from upix.graph.recording.conversion import DataError
from upix.slp.arguments import DataForms
from upix.slp.masks import cancel_masked_priors
from upix.staging.interpreter import Decision, Ending, Run, Stop
from upix.staging.model import Model
from upix.staging.source import Source
from upix.staging.statements import Guard, Statement
from upix.timing import measure_time

MAX_DECISIONS = 1000
_MAX_REPLAYS = 4

type Path = tuple[int, ...]
"""The outcomes of a run's decisions, in order; False and True are 0 and 1."""


class Leaf:
    """The end of a path: what the model did after its last decision, and how the run ended."""

    def __init__(
        self,
        registry: Any,
        parent: Fork | None,
        path: Path,
        last_statements: tuple[Statement, ...],
        last_pins: tuple[tuple[Node, Node], ...],
        ending: Ending = "returned",
        failure: ModelError | None = None,
    ) -> None:
        self.registry, self.parent, self.path = registry, parent, path
        self.last_statements, self._last_pins = last_statements, last_pins
        self.ending, self.failure = ending, failure

    @property
    def forks(self) -> list[Fork]:
        """The decisions on the path, from the root down."""
        return self.parent.get_ancestors() if self.parent else []


@dataclass(eq=False, slots=True)
class Fork:
    """A decision in the tree. `children` has the outcomes that some run has taken."""

    decision: Decision
    parent: Fork | None
    path: Path
    #: What the model does between the decision before and this one, that decision's guard first.
    statements: tuple[Statement, ...]
    #: The sites that the decision before has pinned.
    pins: tuple[tuple[Node, Node], ...]
    #: For each outcome, the next fork or the SLP.
    children: dict[int, Any] = field(default_factory=dict)

    def get_ancestors(self) -> list[Fork]:
        """Return the forks from the root down to this one."""
        forks = [self]
        while parent := forks[-1].parent:
            forks.append(parent)
        return forks[::-1]

    def region[L: Leaf](self, registry: DecisionTree[L], outcome: int) -> L:
        """Return the model up to this decision, as an SLP whose last guard requires `outcome`."""
        guard = Guard(self.decision.condition, outcome, self.decision.source)
        return registry.leaf_type(registry, self, (*self.path, outcome), (guard,), (), "truncated")


class DecisionTree[L: Leaf]:
    """The decisions that runs of `model` have met. It grows by running the model."""

    leaf_type: type[L]

    def __init__(
        self, model: Model, max_decisions: int = MAX_DECISIONS, dtype: str = "float64"
    ) -> None:
        if not isinstance(model, Model):
            name = getattr(model, "__name__", "my_model")
            hint = f"call it with its data, as in {name}(...), and put @upix.model on it"
            raise ModelError(
                f"Expected a model with its data, but got {model!r}: {hint}.{Source.of_caller()}"
            )
        self.model, self.max_decisions, self.dtype = model, max_decisions, dtype
        #: The arguments that reconstruct this registry, after the model.
        self.options = (max_decisions, dtype)
        self.root: Fork | L | None = None
        self._data_forms = DataForms(model)

    def follow(self, path: Sequence[int], choose: Callable[[Fork], int] | None = None) -> L:
        """Return the SLP reached by taking `path`, and then the outcome of `choose` at each fork.

        The model runs only if that SLP is new.
        """
        outcomes = list(path)

        def get_outcome(fork: Fork) -> int:
            if len(fork.path) == len(outcomes):
                if choose is None:
                    raise ValueError(f"the path {tuple(path)} stops short of an SLP")
                outcomes.append(int(choose(fork)))
            return outcomes[len(fork.path)]

        node = self.root
        while isinstance(node, Fork):
            node = node.children.get(get_outcome(node))
        if node is not None:
            return node
        is_first = self.root is None
        with measure_time("stage"):
            slp = self._run(get_outcome)
            if is_first and slp.ending != "failed":
                self._check_repeatable(slp, get_outcome)
        return slp

    def is_staged(self, path: Sequence[int]) -> bool:
        """Return whether `path` leads to an SLP that has been found."""
        node = self.root
        for outcome in path:
            node = node.children.get(outcome) if isinstance(node, Fork) else None
        return isinstance(node, Leaf)

    def slps(self) -> Iterator[L]:
        stack = [self.root] if self.root else []
        while stack:
            node = stack.pop()
            if isinstance(node, Fork):
                stack += reversed(node.children.values())
            else:
                yield node

    def _run(self, get_outcome: Callable[[Fork], int]) -> L:
        attempts = []
        for model in self._data_forms:
            cursor = _TreeCursor(self, get_outcome)
            attempts.append((cursor, run := Run(cursor.answer).execute(model)))
            if not run.failure:
                break
        else:
            # The error that the most usable form of the data meets is the most informative.
            cursor, run = max(attempts, key=lambda attempt: _rank_failure(attempt[1]))
        if run.masked_latents and run.ending == "returned":
            try:
                run.statements += cancel_masked_priors(run)
            except ModelError as error:
                run.ending, run.failure = "failed", error
        return cursor.finish(run)

    def _check_repeatable(self, slp: L, get_outcome: Callable[[Fork], int]) -> None:
        # Another thread may also advance a global generator, but seldom during every replay.
        for _ in range(_MAX_REPLAYS):
            before = _get_global_random_state()
            self._run(get_outcome)
            if _get_global_random_state() == before:
                return
        raise _create_replay_error(slp.last_statements[-1] if slp.last_statements else None)


class _TreeCursor[L: Leaf]:
    """Verifies one run against the known part of the tree, and extends the tree beyond it."""

    def __init__(self, tree: DecisionTree[L], get_outcome: Callable[[Fork], int]) -> None:
        self._tree, self._get_outcome = tree, get_outcome
        self._fork: Fork | None = None
        self._statement_count = self._pin_count = 0
        self._interruption: Exception | None = None

    def answer(self, run: Run, decision: Decision) -> int:
        if len(run.path) >= self._tree.max_decisions:
            raise Stop("truncated")
        try:
            fork = self._advance(run, lambda *parts: Fork(decision, *parts))
            if not isinstance(fork, Fork) or _have_different_fingerprints(
                [fork.decision.condition], [decision.condition]
            ):
                raise _create_replay_error(decision)
            self._fork = fork
            return self._get_outcome(fork)
        except RecursionError:
            raise
        except Exception as error:
            # The error is the caller's, so it must not be recorded as the failure of this path.
            self._interruption = error
            raise Stop("failed") from None

    def finish(self, run: Run) -> L:
        if self._interruption:
            raise self._interruption
        if isinstance(known := self._get_known_child(run), Fork):
            if run.ending != "truncated":
                raise run.failure or _create_replay_error(known.decision)
            self._attach(run, None)
        ending: dict[str, Any] = {"ending": run.ending, "failure": run.failure}
        tree = self._tree
        leaf = self._advance(run, lambda *parts: tree.leaf_type(tree, *parts, **ending))
        assert not isinstance(leaf, Fork)
        return leaf

    def _get_known_child(self, run: Run) -> Fork | L | None:
        return self._fork.children.get(run.path[-1]) if self._fork else self._tree.root

    def _attach(self, run: Run, node: Fork | L | None) -> None:
        if not self._fork:
            self._tree.root = node
        elif node:
            self._fork.children[run.path[-1]] = node
        else:
            del self._fork.children[run.path[-1]]

    def _advance(self, run: Run, create_node: Callable[..., Fork | L]) -> Fork | L:
        statements = tuple(run.statements[self._statement_count :])
        pins = tuple(run.pins.items())[self._pin_count :] if len(run.pins) > self._pin_count else ()
        self._statement_count, self._pin_count = len(run.statements), len(run.pins)
        if (node := self._get_known_child(run)) is None:
            node = create_node(self._fork, tuple(run.path), statements, pins)
            self._attach(run, node)
        else:
            known = node.statements if isinstance(node, Fork) else node.last_statements
            for old, new in zip(known, statements, strict=False):
                if getattr(old, "name", 0) != getattr(
                    new, "name", 0
                ) or _have_different_fingerprints(old.nodes, new.nodes):
                    raise _create_replay_error(new)
            if len(known) != len(statements) and run.ending != "truncated":
                raise _create_replay_error(max(known, statements, key=len)[-1])
        return node


def _rank_failure(run: Run) -> tuple[int, bool]:
    """Return how far a run got, and whether UPIX itself diagnosed its failure."""
    cause = run.failure and run.failure.__cause__
    return len(run.statements), not cause or isinstance(cause, DataError)


def _have_different_fingerprints(old: Sequence[Node], new: Sequence[Node]) -> bool:
    return [node.fingerprint for node in old] != [node.fingerprint for node in new]


def _create_replay_error(statement: Statement | Decision | None) -> ModelError:
    name = getattr(statement, "name", None)
    return ModelError(
        f"The model does not replay the same way{f' at site {name!r}' if name else ''}. It draws "
        "from an outside random source or keeps state between runs; take all randomness from "
        f"sample().{statement.source if statement else ''}"
    )


def _get_global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
