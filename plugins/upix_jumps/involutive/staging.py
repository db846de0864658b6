"""An involution from one SLP, staged as a model whose SLPs are the branches of the move."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro

from upix import Model, ModelError, deterministic
from upix.analysis import draw_site
from upix.api import SLP, Path, Registry, Site, run_cache
from upix.graph import (
    Node,
    Program,
    Symbol,
    apply,
    constant,
    record,
    rolled_sum,
    substitute,
    variable,
)
from upix_jumps.involutive.charts import Chart, compute_jacobian
from upix_jumps.involutive.routing import (
    Bindings,
    OutOfSupport,
    Run,
    SymbolicRoute,
    Undecided,
    create_bindings,
    create_program,
    draw_runs,
    run_program,
    split_by_outcome,
)

type Trace = dict[str, Any]
#: A site of the model ("trace") or of the auxiliary program ("auxiliary"), and its name.
type Address = tuple[str, str]

_ROUND_TRIP_TOLERANCE = 1e-4
_OUTPUT_PREFIX = "->"


class Proposal(NamedTuple):
    """The proposed positions of the chains at `indexes`, all of which lie in `slp`."""

    slp: SLP
    indexes: np.ndarray
    position: np.ndarray
    #: The log acceptance ratio, less the log ratio of the densities of the two positions.
    log_correction: np.ndarray


class _Jump(NamedTuple):
    """One branch of a move, with one new `slp` and one branch of the reverse move.

    Its programs take the old trace and the auxiliary draws.
    """

    slp: SLP
    #: Gives the new position, the Jacobian matrix, and the other terms of the log correction.
    program: Program
    #: Gives the log density of the reverse draws, and the values at `addresses` after two moves.
    inverse: Program
    addresses: list[Address]


@run_cache(1024)
def stage_move(auxiliary: Callable[..., Any], function: Callable[..., Any], slp: SLP) -> StagedMove:
    return StagedMove(auxiliary, function, slp)


class StagedMove:
    """The programs of an involution from `slp`, each built when a proposal first needs it."""

    def __init__(
        self, auxiliary: Callable[..., Any], function: Callable[..., Any], slp: SLP
    ) -> None:
        self._auxiliary, self._function, self._slp = auxiliary, function, slp
        self._inputs = tuple(
            variable(("trace", site.name), site.value.shape, site.value.dtype)
            for site in slp.latents
        )
        space = slp.space
        self._constrainer = Program(
            [space.position], [*space.constrainer.outputs, *space.log_jacobian.outputs]
        )
        self._branches = Registry(Model(self._run_move))
        self._get_jump = functools.cache(self._resolve_jump)

    def propose(
        self, position: np.ndarray, run: Run, rng: np.random.Generator, checks_inverse: bool
    ) -> Iterator[Proposal]:
        """See `Involution.propose`."""
        *values, log_jacobian = run(self._constrainer, position)
        start, draw = create_bindings(self._inputs, values), functools.partial(draw_site, rng=rng)
        for branch, rows, drawn in draw_runs(self._branches, start, len(position), draw, run):
            for jump, indexes, bindings in self._route_jumps(branch, (), rows, drawn, run):
                if checks_inverse:
                    outputs = run_program(jump.inverse, bindings, len(indexes), run)
                    restored = dict(zip(jump.addresses, outputs[1:], strict=True))
                    self._check_inverse(branch, bindings, restored, outputs[0] > -np.inf)
                moved, matrices, log_ratio = run_program(jump.program, bindings, len(indexes), run)
                # The matrices are those of values, and the densities are those of positions.
                log_ratio = log_ratio + np.linalg.slogdet(matrices)[1] + log_jacobian[indexes]
                if (is_valid := np.isfinite(log_ratio)).any():
                    yield Proposal(jump.slp, *(x[is_valid] for x in (indexes, moved, log_ratio)))

    def _route_jumps(
        self, branch: SLP, outcomes: Path, indexes: np.ndarray, bindings: Bindings, run: Run
    ) -> Iterator[tuple[_Jump, np.ndarray, Bindings]]:
        """Yield the jumps that follow `outcomes`, each with its part of the batch."""
        match self._get_jump(branch, outcomes):
            case _Jump() as jump:
                yield jump, indexes, bindings
            case Program() as program:
                for outcome, rows, subset in split_by_outcome(program, indexes, bindings, run):
                    yield from self._route_jumps(branch, (*outcomes, outcome), rows, subset, run)

    def _resolve_jump(self, branch: SLP, outcomes: Path) -> _Jump | Program | None:
        """Return the jump, the program for the next outcome, or None if a support is left.

        `outcomes` are those that depend on sampled values. Most moves have none, because they
        give constants to the sites on which the model and the auxiliary program branch.
        """
        route = SymbolicRoute(outcomes)
        try:
            try:
                return self._build_jump(branch, route)
            except ModelError:
                # Values outside a support are rejected, whatever error they would lead to.
                route.decide(route.is_supported)
                raise
        except Undecided as undecided:
            return undecided.program
        except OutOfSupport:
            return None

    def _build_jump(self, branch: SLP, route: SymbolicRoute) -> _Jump | None:
        outputs, trace = _get_outputs(branch), dict[Node, Node]()
        read_output = functools.partial(self._read_output, outputs, route)
        other = route.follow(self._slp.registry, trace, functools.partial(read_output, "trace"))
        if other.failure:
            (log_likelihood,) = substitute(other.densities.likelihood.outputs, trace)
            if route.decide(apply(jnp.greater, log_likelihood, constant(-np.inf))):
                raise other.failure
        if other.ending != "returned":
            return None
        reverse = stage_move(self._auxiliary, self._function, other)
        memo = {
            x: trace[site.value] for x, site in zip(reverse._inputs, other.latents, strict=True)
        }
        back = route.follow(reverse._branches, memo, functools.partial(read_output, "auxiliary"))
        restored = _get_outputs(back)
        matrix, log_volume_ratio = self._build_jacobian(branch, outputs, _index_sites(other, back))
        space, position = other.space, constant(np.empty(0))
        if space.dimension:
            (position,) = substitute(space.unconstrainer.outputs, trace)
        (log_jacobian,) = substitute(space.log_jacobian.outputs, {space.position: position})
        log_reverse, *values = substitute([_sum_log_probs(back), *restored.values()], memo)
        log_reverse = apply(jnp.where, route.is_supported, log_reverse, constant(-np.inf))
        log_numerator = apply(jnp.add, log_reverse, log_volume_ratio)
        log_denominator = apply(jnp.add, _sum_log_probs(branch), log_jacobian)
        log_ratio = apply(jnp.subtract, log_numerator, log_denominator)
        program = create_program([position, matrix, log_ratio])
        return _Jump(other, program, create_program([log_reverse, *values]), list(restored))

    def _run_move(self) -> None:
        latents = zip(self._slp.latents, self._inputs, strict=True)
        trace = self._slp.pinned | {site.name: Symbol(node) for site, node in latents}
        with numpyro.handlers.trace() as sites:
            self._auxiliary(dict(trace))
        if observed := [name for name, site in sites.items() if site.get("is_observed")]:
            raise self._create_error(
                f"has data or a factor at {observed[0]!r}. It may only sample."
            )
        drawn = {name: site["value"] for name, site in sites.items() if site["type"] == "sample"}
        result = self._function(trace, drawn)
        if not isinstance(result, tuple) or [isinstance(x, Mapping) for x in result] != [True] * 2:
            raise self._create_error(
                "must return two dicts: the new trace and the new auxiliary draws."
            )
        for part, values in zip(("trace", "auxiliary"), result, strict=True):
            for name, value in values.items():
                if jnp.size(value := jnp.asarray(value)):
                    deterministic(f"{_OUTPUT_PREFIX}{part} {name}", value)

    def _create_error(self, problem: str) -> ModelError:
        code = getattr(self._function, "__code__", None)
        location = f"\n  at {code.co_filename}:{code.co_firstlineno}" if code else ""
        name = getattr(self._function, "__name__", "function")
        return ModelError(f"The move {name}, tried from {self._slp}, {problem}{location}")

    def _read_output(
        self, outputs: Mapping[Address, Node], route: SymbolicRoute, part: str, site: Site
    ) -> Node:
        """Return the move's output for `site` of `part`, validated and in the site's dtype."""
        value = outputs.get((part, site.name))
        if value is None or value.shape != site.value.shape:
            actual = "nothing" if value is None else f"shape {value.shape}"
            raise self._create_error(
                f"gives {actual} for {part} address {site.name!r}, which needs shape "
                f"{site.value.shape}."
            )
        needs_rounding = site.is_discrete and value.dtype.kind == "f"
        if needs_rounding and route.decide(record(lambda x: (x != jnp.round(x)).any(), value)):
            raise self._create_error(f"gives a fraction for discrete {part} address {site.name!r}.")
        return record(lambda x: x.astype(site.value.dtype), value)

    def _build_jacobian(
        self, branch: SLP, outputs: Mapping[Address, Node], sites: Mapping[Address, Site]
    ) -> list[Node]:
        """Return `compute_jacobian` of `outputs`, which are the values of the new `sites`."""
        if unknown := [address for address in outputs if address not in sites]:
            part, name = unknown[0]
            raise self._create_error(
                f"gives {part} address {name!r}, which the new SLP and its move lack."
            )
        before = [_create_chart(site) for site in (*self._slp.latents, *branch.latents)]
        after = [_create_chart(sites[address]) for address in outputs]
        input_count, output_count = (sum(c.dimension for c in x if c) for x in (before, after))
        if input_count != output_count:
            raise self._create_error(
                f"takes {input_count} continuous numbers "
                f"({_format_dimensions(_index_sites(self._slp, branch))}) to {output_count} "
                f"({_format_dimensions(sites)}). The two counts must be equal."
            )
        inputs = [*self._inputs, *(site.value for site in branch.latents)]
        function = Program(inputs, list(outputs.values())).trace
        return record(functools.partial(compute_jacobian, function, before, after), *inputs)

    def _check_inverse(
        self, branch: SLP, before: Bindings, restored: Mapping[Address, Any], mask: np.ndarray
    ) -> None:
        """Raise `ModelError` unless `restored` equals `before` for the elements in `mask`."""
        inputs = {x.value: node for x, node in zip(self._slp.latents, self._inputs, strict=True)}
        for (part, name), site in _index_sites(self._slp, branch).items():
            if site.role == "pinned":
                expected = np.full(len(mask), site.value.value)
            else:
                node = inputs[site.value] if part == "trace" else site.value
                expected = np.moveaxis(before[node], -1, 0)
            if change := _describe_change(expected, restored.get((part, name)), mask):
                raise self._create_error(
                    f"is not its own inverse: applied twice, {part} address {name!r} {change}."
                )


def _get_outputs(branch: SLP) -> dict[Address, Node]:
    """Return the new trace and the reverse draws of one branch of a move."""
    if branch.failure:
        raise branch.failure
    return {
        (part.removeprefix(_OUTPUT_PREFIX), name): node
        for output in branch.outputs
        for node in output.nodes
        for part, _, name in [output.name.partition(" ")]
        if part.startswith(_OUTPUT_PREFIX)
    }


def _describe_change(expected: np.ndarray, actual: np.ndarray | None, mask: np.ndarray) -> str:
    """Return how `actual` differs from `expected` in `mask`, or "" if only by rounding."""
    if actual is None or actual.shape != expected.shape:
        return "is missing" if actual is None else f"has shape {actual.shape[1:]}"
    scale = np.abs(expected) + np.abs(expected).mean() + 1e-6 if expected.dtype.kind == "f" else 0
    is_close = np.abs(actual * 1.0 - expected) <= _ROUND_TRIP_TOLERANCE * scale
    is_wrong = ~is_close.reshape(len(mask), -1).all(axis=1) & mask
    if not is_wrong.any():
        return ""
    with np.printoptions(precision=4, threshold=8):
        return f"goes from {expected[is_wrong.argmax()]} to {actual[is_wrong.argmax()]}"


def _sum_log_probs(branch: SLP) -> Node:
    return rolled_sum([site.log_prob for site in branch.sites])


def _index_sites(slp: SLP, branch: SLP) -> dict[Address, Site]:
    return {
        (part, site.name): site
        for part, program in (("trace", slp), ("auxiliary", branch))
        for site in program.sites
        if site.role in ("latent", "pinned")
    }


def _create_chart(site: Site) -> Chart | None:
    return None if site.is_discrete else Chart(site)


def _format_dimensions(sites: Mapping[Address, Site]) -> str:
    charts = {name: _create_chart(site) for (_, name), site in sites.items()}
    return ", ".join(f"{name!r}: {chart.dimension}" for name, chart in charts.items() if chart)
