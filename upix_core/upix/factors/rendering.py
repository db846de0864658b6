"""Graphviz rendering of an SLP's factor graph and of a result's decision tree."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from upix.factors.dependence import Dependence
from upix.results.labels import abbreviate
from upix.results.record import SLPResult
from upix.results.result import Result
from upix.results.tables import escape_controls, pluralize, truncate
from upix.slp.slp import SLP
from upix.slp.traces import sample_from_prior, slp_from_decision_representative
from upix.slp.tree import Fork, Path
from upix.staging.model import Model
from upix.staging.statements import Guard, Output, Site, Statement
from upix.staging.supports import unwrap

if TYPE_CHECKING:
    from graphviz import Digraph

# More statements than this from one source line of a loop are drawn as one node.
_MAX_UNROLLED = 3
_WIDTH = 48
_SHADED = {"style": "filled", "fillcolor": "gray85"}
_FACTOR = {"shape": "box", "style": "filled", "fillcolor": "gray20", "fontcolor": "white"}
_SMALL = {"fontsize": "10", "height": "0.25", "margin": "0.06,0.02"}


def render(subject: SLP | SLPResult | Result | Model, *, max_slps: int = 16) -> Digraph:
    """Return a `graphviz.Digraph`. A notebook displays it, and `.render("name")` saves it.

    Args:
        subject: An SLP, or one of `result.slps`, for its factor graph. A result, for its decision
            tree with weights. A model, for the factor graph of one run from its prior.
        max_slps: How many of a result's highest-weight SLPs get a leaf. The others are merged.
    """
    if isinstance(subject, Result):
        if max_slps < 1:
            raise ValueError(f"max_slps must be at least 1, not {max_slps!r}")
        return _render_tree(subject, max_slps)
    if isinstance(subject, SLPResult):
        if subject.registry is None:
            raise ValueError("A loaded result has no model. Render the model, or the whole result.")
        subject = subject.registry.follow(subject.path)
    if isinstance(subject, Model):
        subject = slp_from_decision_representative(subject, sample_from_prior(subject, 0))
    if not isinstance(subject, SLP):
        raise TypeError(f"Expected an SLP, a result or a model with its data, not {subject!r}")
    return _render_factor_graph(subject)


def _make_digraph(title: str, **layout: str) -> Digraph:
    try:
        import graphviz
    except ImportError as error:
        raise ImportError('upix.render needs graphviz: pip install "upix[plot]"') from error
    font = {"fontname": "Helvetica"}
    attributes = {"label": _escape(title, width=2 * _WIDTH), "labelloc": "t", **font, **layout}
    edge_font = font | {"fontsize": "10"}
    return graphviz.Digraph(graph_attr=attributes, node_attr=font, edge_attr=edge_font)


def _escape(*lines: str, width: int = _WIDTH) -> str:
    """Return a label with graphviz markup, entities and escapes neutralized."""
    plain = (escape_controls(truncate(line, width)) for line in lines if line)
    codes = {ord(char): f"&#{ord(char)};" for char in '&<>"'} | {ord("\\"): "\\\\"}
    return "\\n".join(line.translate(codes) for line in plain)


def _render_factor_graph(slp: SLP) -> Digraph:
    dot = _make_digraph(slp.label)
    groups = _group_loops([*slp.sites, *slp.guards, *slp.outputs])
    dependence = Dependence([site.value for site in slp.latents])
    group_of = {s.value: i for i, group in enumerate(groups) for s in group if _is_latent(s)}
    sizes = [node.size for node in dependence.slices]
    owners = np.repeat([group_of[node] for node in dependence.slices], sizes)
    for index, group in enumerate(groups):
        first = group[0]
        plates = [f"{name} ({size})" for name, size in reversed(getattr(first, "plates", ()))]
        with contextlib.ExitStack() as stack:
            inner = dot
            for plate in [*[f"loop ({len(group)})"] * (len(group) > 1), *plates]:
                name = f"cluster_{plate.encode().hex()}_{inner.name}"
                inner = stack.enter_context(inner.subgraph(name=name))
                inner.attr(label=_escape(plate), labeljust="r", labelloc="b", fontsize="10")
            target = _add_group(inner, index, group)
        nodes = [x for s in group for x in (s.nodes[1:] if _is_latent(s) else s.nodes)]
        scope = frozenset().union(*(dependence.reads(node).whole for node in nodes))
        for source in np.unique(owners[list(scope)]).tolist():
            style = "dashed" if isinstance(first, Output) else "solid"
            # An edge from the previous iteration of a loop must not constrain the ranking.
            dot.edge(f"v{source}", target, style=style, constraint=str(source < index).lower())
    return dot


def _is_latent(statement: Statement) -> bool:
    return isinstance(statement, Site) and statement.role == "latent"


def _group_loops(statements: Sequence[Statement]) -> list[list[Any]]:
    by_line: defaultdict[Any, list[Statement]] = defaultdict(list)
    for statement in statements:
        # Compare name stems, since a helper that samples under any name is one line but no loop.
        stem = re.sub(r"\d+", "", getattr(statement, "name", ""))
        by_line[statement.source, stem, getattr(statement, "role", "")].append(statement)
    runs = ([run] if len(run) > _MAX_UNROLLED else [[s] for s in run] for run in by_line.values())
    return [group for run in runs for group in run]


def _add_group(dot: Digraph, index: int, group: Sequence[Any]) -> str:
    """Add the nodes of a group of statements. Return the node at which input edges end."""
    first, factor, variable = group[0], f"f{index}", f"v{index}"
    if isinstance(first, Guard):
        outcomes = " ".join(_format_outcome(x.condition.dtype, x.outcome) for x in group)
        dot.node(factor, _escape(first.source.expression, outcomes), shape="hexagon", **_SMALL)
        return factor
    name = first.name if len(group) == 1 else f"{first.name} … {group[-1].name}"
    if isinstance(first, Output):
        dot.node(variable, _escape(name), style="dashed")
        return variable
    if first.role == "factor":
        dot.node(factor, _escape(name), **_FACTOR, **_SMALL)
        return factor
    family = type(unwrap(first.prior.build())).__name__.removesuffix("Probs").removesuffix("Logits")
    dot.node(factor, _escape(family), **_FACTOR, **_SMALL)
    if first.role == "pinned":
        values = " ".join(str(site.value.value) for site in group)
        dot.node(variable, _escape(f"{name} = {values}"), peripheries="2")
    else:
        shape = first.value.shape
        size = f"shape {shape}" if len(shape) > len(first.plates) else ""
        dot.node(variable, _escape(name, size), **({} if _is_latent(first) else _SHADED))
    dot.edge(factor, variable)
    return factor


def _format_outcome(dtype: Any, outcome: int) -> str:
    return ("no", "yes")[outcome] if dtype is np.dtype(bool) else str(outcome)


def _render_tree(result: Result, max_slps: int) -> Digraph:
    title = pluralize(len(result.slps), "SLP")
    title += f", {result.unexplored:.2g} of the posterior unexplored" * (result.unexplored > 0)
    dot = _make_digraph(title, rankdir="LR")
    shown = result.slps[:max_slps]
    texts = abbreviate([slp.label for slp in shown], _WIDTH)
    labels = {slp.path: text for slp, text in zip(shown, texts, strict=True)}
    # A loaded result has the paths, but not the conditions of their decisions.
    root = result.registry.root if result.registry else None
    stack: list[tuple[str, Path, Any, Sequence[SLPResult]]] = [("n", (), root, result.slps)]
    while stack:
        name, path, fork, subtree = stack.pop()
        if path in labels:
            weight = f"{subtree[0].weight:.3g} ± {subtree[0].weight_se:.2g}"
            dot.node(name, _escape(labels[path], weight), shape="box", **_SHADED)
            continue
        decision = fork.decision if isinstance(fork, Fork) else None
        condition = decision.source.expression if decision else f"decision {len(path) + 1}"
        dot.node(name, _escape(condition), shape="hexagon", **_SMALL)
        branches: defaultdict[int, list[SLPResult]] = defaultdict(list)
        for slp in subtree:
            branches[slp.path[len(path)]].append(slp)
        rest = []
        for outcome, slps in sorted(branches.items()):
            if slps[0].path not in labels:
                rest += slps
                continue
            # A branch is identified by its highest-weight SLP and its depth.
            child = f"n{list(labels).index(slps[0].path)}_{len(path)}"
            text = _format_outcome(decision and decision.condition.dtype, outcome)
            _add_branch(dot, name, child, text, slps)
            stack.append((child, (*path, outcome), decision and fork.children[outcome], slps))
        if rest:
            dot.node(f"{name}_rest", pluralize(len(rest), "more SLP"), shape="plain", **_SMALL)
            _add_branch(dot, name, f"{name}_rest", "other", rest)
    return dot


def _add_branch(dot: Digraph, fork: str, child: str, label: str, slps: Sequence[SLPResult]) -> None:
    weight = sum(slp.weight for slp in slps)
    dot.edge(fork, child, f"{label}: {weight:.3g}", penwidth=f"{0.5 + 4 * weight:.2f}")
