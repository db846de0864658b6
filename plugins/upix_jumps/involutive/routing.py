"""Routing values down a tree of decisions, to the SLPs that they lie in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.analysis import Fork, is_in_support
from upix.api import SLP, Path, Registry, Site, run_cache
from upix.graph import Node, Program, ancestors, apply, constant, substitute

#: The values of nodes, with the batch axis last.
type Bindings = dict[Node, np.ndarray]
#: Returns a number of draws of a latent, given its parameters and the earlier latents.
type Draw = Callable[[Site, Bindings, int], np.ndarray]
#: Applies a program to arrays with the batch axis first, as `Meter.run` does.
type Run = Callable[..., Any]

# The outcome of any decision for values of which one is outside its support.
_UNSUPPORTED = np.iinfo(np.int64).min


class OutOfSupport(Exception):
    """All values that are being routed lie outside a support."""


class Undecided(Exception):
    """The next outcome of a `SymbolicRoute` depends on variables, and `program` computes it."""

    def __init__(self, program: Program) -> None:
        self.program = program


class SymbolicRoute:
    """Follows decisions with an expression for each latent, in place of a value.

    A condition that is not constant takes the next of `outcomes`, or raises `Undecided`.
    """

    def __init__(self, outcomes: Sequence[int]) -> None:
        self._outcomes = iter(outcomes)
        #: Whether all latents so far lie in their supports.
        self.is_supported = constant(True)

    def follow(
        self, registry: Registry, memo: dict[Node, Node], get_value: Callable[[Site], Node]
    ) -> SLP:
        """Return the SLP that is reached, and add its latents to `memo`, that of `substitute`."""

        def assign_latents(node: Fork | SLP) -> None:
            for site in _list_new_latents(node):
                memo[site.value] = get_value(site)
                (test,) = substitute([site.prior.call(_is_supported, site.value)], memo)
                if not test.is_constant:
                    self.is_supported = apply(jnp.logical_and, self.is_supported, test)
                elif not test.value:
                    raise OutOfSupport

        def choose_outcome(fork: Fork) -> int:
            assign_latents(fork)
            return self.decide(*substitute([fork.decision.condition], memo))

        slp = registry.follow((), choose_outcome)
        assign_latents(slp)
        return slp

    def decide(self, condition: Node) -> int:
        """Return the value of `condition`."""
        if condition.is_constant:
            return int(condition.value)
        if (outcome := next(self._outcomes, None)) is None:
            raise Undecided(create_program([apply(_mask_outcome, condition, self.is_supported)]))
        if outcome == _UNSUPPORTED:
            raise OutOfSupport
        return outcome


def draw_runs(
    registry: Registry, bindings: Bindings, batch_size: int, draw: Draw, run: Run
) -> Iterator[tuple[SLP, np.ndarray, Bindings]]:
    """Run a model `batch_size` times. Yield each SLP, with the indexes and values of its runs.

    A run is dropped at a decision if invalid parameters gave it a draw outside the support.
    """
    pending: list[tuple[Path, np.ndarray, Bindings]] = [((), np.arange(batch_size), bindings)]
    while pending:
        prefix, indexes, bindings = pending.pop()
        cursor = _Cursor(indexes, bindings, draw, run, pending)
        try:
            slp = registry.follow(prefix, cursor.choose_outcome)
        except OutOfSupport:
            continue
        cursor.draw_latents(slp)
        yield slp, cursor.indexes, cursor.bindings


def split_by_outcome(
    program: Program, indexes: np.ndarray, bindings: Bindings, run: Run
) -> list[tuple[int, np.ndarray, Bindings]]:
    """Return each outcome of `program` within the supports, with its `indexes` and `bindings`."""
    (outcomes,) = run_program(program, bindings, len(indexes), run)
    return [
        (outcome, indexes[mask], {node: x[..., mask] for node, x in bindings.items()})
        for outcome in np.unique(outcomes[outcomes != _UNSUPPORTED]).tolist()
        for mask in [outcomes == outcome]
    ]


def run_program(program: Program, bindings: Bindings, batch_size: int, run: Run) -> list[Any]:
    """Return the outputs of `program` at `bindings`, with the batch axis first."""
    if not program.inputs:
        return [np.repeat(output, batch_size, axis=0) for output in run(program)]
    arrays = (bindings[node] for node in program.inputs)
    return run(program, *(x.transpose(-1, *range(x.ndim - 1)) for x in arrays))


def create_program(outputs: Sequence[Node]) -> Program:
    """Return the program from the variables that `outputs` depend on."""
    return Program([node for node in ancestors(outputs) if node.name is not None], outputs)


def create_bindings(nodes: Sequence[Node], arrays: Sequence[np.ndarray]) -> Bindings:
    """Return the bindings of `nodes` to `arrays`, which have the batch axis first."""
    return {node: x.transpose(*range(1, x.ndim), 0) for node, x in zip(nodes, arrays, strict=True)}


class _Cursor:
    """The runs that follow one path. Those that branch off are added to `pending`."""

    def __init__(
        self, indexes: np.ndarray, bindings: Bindings, draw: Draw, run: Run, pending: list[Any]
    ) -> None:
        self.indexes, self.bindings = indexes, dict(bindings)
        self._draw, self._run, self._pending = draw, run, pending

    def draw_latents(self, node: Fork | SLP) -> None:
        for site in _list_new_latents(node):
            known, run_count = dict(self.bindings), len(self.indexes)
            if program := _stage_parameters(site):
                parameters = run_program(program, known, run_count, self._run)
                known |= create_bindings(program.outputs, parameters)
            self.bindings[site.value] = self._draw(site, known, run_count)

    def choose_outcome(self, fork: Fork) -> int:
        self.draw_latents(fork)
        parts = split_by_outcome(_stage_outcome(fork), self.indexes, self.bindings, self._run)
        if not parts:
            raise OutOfSupport
        (first, self.indexes, self.bindings), *others = parts
        self._pending += [((*fork.path, outcome), *rest) for outcome, *rest in others]
        return first


def _list_new_latents(node: Fork | SLP) -> list[Site]:
    """Return the latents between the preceding decision and `node`."""
    statements = node.statements if isinstance(node, Fork) else node.last_statements
    return [x for x in statements if isinstance(x, Site) and x.role == "latent"]


@run_cache(4096)
def _stage_parameters(site: Site) -> Program | None:
    computed = [parameter for parameter in site.prior.parameters if parameter.op]
    return create_program(computed) if computed else None


@run_cache(4096)
def _stage_outcome(fork: Fork) -> Program:
    tests = [x.prior.call(_is_supported, x.value) for x in _list_new_latents(fork)]
    return create_program([apply(_mask_outcome, fork.decision.condition, *tests)])


def _mask_outcome(condition: Any, *support_tests: Any) -> Any:
    return jnp.where(jnp.array(support_tests).all(), condition.astype(np.int64), _UNSUPPORTED)


def _is_supported(distribution: Any, value: Any) -> Any:
    return jnp.all(is_in_support(distribution, value))
