"""The summary of a result: two short tables, and its warnings."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from upix.results.labels import abbreviate
from upix.results.outputs import is_part_of
from upix.results.posterior import Component, Mixture, Weighted
from upix.results.record import RunRecord, SLPResult
from upix.results.tables import MAX_NAME_WIDTH, Table, escape_controls, pluralize, to_precision

_MAX_NAMES, _MAX_ROWS, _MAX_TEXTS, _MAX_WARNINGS, _MAX_SORTED = 16, 32, 6, 6, 100_000
# Arrays up to the first size are shown in full, and longer ones by this many elements.
_SHORT_ARRAY, _PREVIEW = 12, 3
# Names of lower probability are omitted, since their SLPs have few effective draws.
_MIN_PROB = 1e-3
# An integer that varies less is shown as a constant: only negligible SLPs differ in it.
_MIN_INTEGER_SD = 1e-4


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as text, and shows as HTML in a notebook."""

    parts: Sequence[str | Table]
    #: Warnings about the run, each with a remedy.
    doubts: Sequence[str] = ()

    def __repr__(self) -> str:
        blocks = [x.to_text() if isinstance(x, Table) else _wrap(x) for x in self.parts]
        doubts = "\n".join(_wrap(doubt, "! ") for doubt in self.doubts)
        return "\n\n".join(filter(None, [*blocks, doubts]))

    def _repr_html_(self) -> str:
        blocks = [f"<p>{escape(x)}</p>" if isinstance(x, str) else x.to_html() for x in self.parts]
        blocks += [f"<p><strong>Doubt:</strong> {escape(x)}</p>" for x in self.doubts]
        return f"<div>{''.join(blocks)}</div>"


def summarise(result: RunRecord, names: Collection[str] | None, max_slps: int) -> Summary:
    parts: list[str | Table] = [_format_headline(result)]
    if result.slp_ranks is not None:
        parts.append(_format_chains(result))
    if max_slps > 0 and any(slp.path for slp in result.slps):
        parts.append(_make_slp_table(result, max_slps))
    return Summary([*parts, *make_variable_table(result, names)], list(_list_warnings(result)))


def make_variable_table(
    mixture: Mixture[Any], names: Collection[str] | None, known: Collection[str] = ()
) -> list[Table]:
    """Return a list with the variable table, if any. Names in `known` appear only on request."""
    candidates = [name for name in mixture.names if name not in known]
    shown = _select_names(mixture, candidates) if names is None else list(names)
    sizes = [math.prod(_find_example(mixture, x).posterior.values[x].shape[1:]) for x in shown]
    if names is None:
        counts = np.array([size if size <= _SHORT_ARRAY else _PREVIEW for size in sizes], int)
        caps = (n for n in range(_SHORT_ARRAY, 2, -1) if counts.clip(max=n).sum() <= _MAX_ROWS)
        sizes = counts.clip(max=next(caps, 2)).tolist()
    pairs = zip(shown, sizes, strict=True)
    rows = [row for name, max_rows in pairs for row in _make_rows(mixture, name, max_rows)]
    if names is None and (hidden := len(candidates) - len(shown)):
        rows.append([f"… and {pluralize(hidden, 'more name')}"])
    return [Table(["variable", "exists", "mean", "sd", "5%", "95%"], rows)] if rows else []


def _format_headline(result: RunRecord) -> str:
    state = "converged" if result.converged else "NOT converged"
    text = f"{pluralize(len(result.slps), 'SLP')}, {state}."
    if _lacks_posterior(result):
        text += " log Z is unknown."
    elif result.log_evidence_se == math.inf:
        text += f" log Z is about {result.log_evidence:z.0f} or more."
    elif result.log_evidence is not None:
        text += f" log Z = {_format_estimate(result.log_evidence, result.log_evidence_se)}."
    if (combiner := result.settings["combiner"]) != "evidence":
        text += f" Weights by {combiner}."
    if result.external_call_count:
        text += f" {pluralize(result.external_call_count, 'external call')}."
    unexplored, mass = result.unexplored, result.unopened_prior_mass
    if not unexplored <= 1e-12 or mass > 1e-12:
        prior = "" if math.isnan(mass) else f", {mass:.2g} of the prior"
        posterior = f"{unexplored:.1g}" if unexplored > 1e-12 else "<1e-12"
        posterior = "an unknown share" if math.isnan(unexplored) else posterior
        text += f" Unexplored: {posterior} of the posterior{prior}."
    return text


def _lacks_posterior(result: RunRecord) -> bool:
    """Return whether the run stopped before any visit had finished, or in its chains' warm-up."""
    if result.converged or not result.slps:
        return not result.converged
    diagnostics = result.slps[0].diagnostics
    is_warming_up = result.slp_ranks is not None and math.isnan(result.unexplored)
    return diagnostics.get("method") == "unfinished" or (
        is_warming_up and result.log_evidence is None
    )


def _format_chains(result: RunRecord) -> str:
    diagnostics, ranks = result.slps[0].diagnostics, np.asarray(result.slp_ranks)
    if run_count := diagnostics.get("run_count"):
        size = diagnostics["structure_effective_size"]
        return f"{pluralize(run_count, 'weighted run')} from the prior, effective size {size:,.0f}."
    formats = {
        "r_hat": "R-hat {:.3f}",
        "structure_effective_size": "effective size {:,.0f}",
        "round_trips": "{:,.0f} round trips",
    }
    figures = [x.format(diagnostics[key]) for key, x in formats.items() if key in diagnostics]
    chains = f"{pluralize(len(ranks), 'chain')} of {pluralize(ranks.shape[1], 'draw')}"
    if _lacks_posterior(result):
        return f"{chains}, from warm-up."
    return f"{chains}. Structure: {', '.join(figures)}."


def _make_slp_table(result: RunRecord, max_slps: int) -> Table:
    shown, rest = result.slps[:max_slps], result.slps[max_slps:]
    has_errors = result.log_evidence_se != math.inf and not _lacks_posterior(result)
    columns = {
        "SLP": abbreviate([slp.label for slp in shown], MAX_NAME_WIDTH),
        "weight" if has_errors else "weight so far": [
            _format_weight(slp.weight, slp.weight_se if has_errors else None) for slp in shown
        ],
        "copies": [f"{x:g}" if (x := slp.diagnostics.get("multiplicity")) else "" for slp in shown],
        "log Z": list(map(_format_log_evidence, shown)),
        "Bayes factor": [_format_bayes_factor(result, slp) for slp in shown],
        "method": [str(slp.diagnostics.get("method", "")) for slp in shown],
    }
    columns = {head: cells for head, cells in columns.items() if any(cells)}
    rows: list[Sequence[str]] = list(zip(*columns.values(), strict=True))
    if rest:
        weight = sum(slp.weight for slp in rest)
        rows.append([f"… and {len(rest):,} more, of weight {weight:.2g} in all"])
    return Table(list(columns), rows)


def _format_weight(weight: float, error: float | None) -> str:
    value_format, error_format = (".4f", ".4f") if weight >= 5e-4 else (".1e", ".0e")
    return f"{weight:{value_format}}" + ("" if error is None else f" ± {error:{error_format}}")


def _format_estimate(value: float | None, error: float | None) -> str:
    return "" if value is None else f"{value:z.2f} ± {error:.2f}"


def _format_log_evidence(slp: SLPResult) -> str:
    if slp.diagnostics.get("method") == "unfinished":
        return "unknown"
    if slp.is_rough and slp.log_evidence is not None:
        return f"roughly {slp.log_evidence:z.0f}"
    return _format_estimate(slp.log_evidence, slp.log_evidence_se)


def _format_bayes_factor(result: RunRecord, slp: SLPResult) -> str:
    """Return the Bayes factor of `slp` against the highest-weight SLP, as text."""
    if any(x.is_rough or x.log_prior_mass is None for x in (slp, result.slps[0])):
        return ""
    log_factor = result.log_bayes_factor(slp, 0)[0]
    return f"{math.exp(log_factor):.3g}" if abs(log_factor) < 200 else f"exp({log_factor:.0f})"


def _select_names(mixture: Mixture[Any], among: Sequence[str]) -> list[str]:
    """Return the return value and the most probable names, in the model's order."""
    names = [name for name in among if mixture.exists(name) >= _MIN_PROB]
    prob = {x: round(mixture.exists(x), 2) for x in names}
    ranked = sorted(names, key=lambda x: (not is_part_of(x, "return"), -prob[x]))
    chosen = set(ranked[:_MAX_NAMES])
    return sorted((x for x in names if x in chosen), key=lambda x: is_part_of(x, "return"))


def _make_rows(mixture: Mixture[Any], name: str, max_rows: int) -> Iterator[list[str]]:
    groups, exists = mixture.by_shape(name), mixture.exists(name)
    if any(group.is_text for group in groups):
        ranked = sorted(mixture.pmf(name).items(), key=lambda item: -item[1])
        for value, prob in ranked[:_MAX_TEXTS]:
            yield [f"{name} = {value}", f"{prob * exists:.3f}", "", "", "", ""]
        if len(ranked) > _MAX_TEXTS:
            yield [f"… and {pluralize(len(ranked) - _MAX_TEXTS, 'more value')} of {name}"]
        return
    (values, weights), slp = select_sample(mixture, name, groups)
    exists, given = (slp.weight, f" | {abbreviate([slp.label], 28)[0]}") if slp else (exists, "")
    size = math.prod(values.shape[1:])
    for offset in range(min(size, max_rows)):
        index: Any = np.unravel_index(offset, values.shape[1:])
        element = f"[{','.join(map(str, index))}]" if index else ""
        column = Weighted(values[:, *index], weights[:, *index] if weights.ndim > 1 else weights)
        yield [f"{name}{element}{given}", f"{exists:.3f}", *_format_statistics(column)]
    if size > max_rows:
        yield [f"… and {pluralize(size - max_rows, 'more element')} of {name}"]


def select_sample(
    mixture: Mixture[Any], name: str, groups: Sequence[Weighted]
) -> tuple[Weighted, Component | None]:
    """Return the sample to tabulate, and the SLP it is from if `groups` has several shapes."""
    if len(groups) > 1:
        slp = _find_example(mixture, name)
        return slp.elementwise(name), slp
    has_marginals = any(name in slp.posterior.elements for slp in mixture.holders(name))
    return mixture.elementwise(name) if has_marginals else groups[0], None


def _find_example(mixture: Mixture[Any], name: str) -> Component:
    """Return the highest-weight SLP in which `name` has any elements."""
    holders = mixture.holders(name)
    return next((slp for slp in holders if slp.posterior.values[name].size), holders[0])


def _format_statistics(column: Weighted) -> list[str]:
    values, weights = column.values.astype(float), column.weights
    with np.errstate(all="ignore"):
        # Shift by one draw, so that a constant has a variance of exactly zero.
        origin = np.nan_to_num(values[weights.argmax()], posinf=0, neginf=0)
        mean = origin + weights @ (values - origin)
        sd = math.sqrt(weights @ (values - mean) ** 2)
    quantiles = column.thinned(_MAX_SORTED).quantile([0.05, 0.95])
    is_integer = column.values.dtype.kind != "f"
    if is_integer and sd < _MIN_INTEGER_SD:
        sd = 0.0
    scale = min(sd, float(quantiles[1] - quantiles[0]) or sd)
    return [
        *(to_precision(x, max(scale, sd / 1000)) for x in (mean, sd)),
        *(str(q) if is_integer else to_precision(q, scale) for q in quantiles),
    ]


def _list_warnings(result: RunRecord) -> Iterator[str]:
    tolerance = result.settings["tolerance"]
    if result.shortfalls:
        yield f"Not converged: {'; '.join(result.shortfalls)}.{_suggest_remedy(result)}"
    if result.slp_ranks is not None:
        yield from result.slps[0].doubts
        return
    if result.unexplored > 2 * tolerance and result.converged:
        yield (
            f"About {result.unexplored:.0%} of the posterior lies in SLPs that were not opened. "
            "A random sample of them stands in, so sums over SLPs hold, but the weight of a "
            "sampled SLP includes those that it stands for. Lower tolerance to open more."
        )
    labels = defaultdict(list)
    for rank, slp in enumerate(result.slps):
        if slp.weight > tolerance / 2 or not rank:
            for doubt in () if _lacks_posterior(result) else slp.doubts:
                labels[doubt].append(slp.label)
    for doubt, (first, *others) in list(labels.items())[:_MAX_WARNINGS]:
        more = f" and {pluralize(len(others), 'other SLP')}" if others else ""
        yield f"In {first}{more}: {doubt}" if len(result.slps) > 1 else doubt
    if len(labels) > _MAX_WARNINGS:
        yield f"{pluralize(len(labels) - _MAX_WARNINGS, 'more doubt')}: see result.slps[i].doubts."


def _suggest_remedy(result: RunRecord) -> str:
    settings, remedies = result.settings, []
    if result.slp_ranks is None and result.history[-1].slps >= settings["max_slps"]:
        remedies.append(f"raise max_slps (now {settings['max_slps']})")
    # A run reserves up to a quarter of its time for assembling the result.
    if sum(result.seconds.values()) >= 0.75 * settings["max_seconds"]:
        remedies.append(f"raise max_seconds (now {settings['max_seconds']:g})")
    text = " and ".join(remedies)
    # A looser tolerance accepts a larger error, but finds no missing SLP and ends no warm-up.
    if result.shortfalls == result.precision_shortfalls:
        text += f"{', or ' * bool(text)}loosen tolerance (now {settings['tolerance']:g})"
    return f" {text.capitalize()}." if text else ""


def _wrap(text: str, prefix: str = "") -> str:
    text, indent = escape_controls(text), " " * len(prefix)
    return textwrap.fill(text, 100, initial_indent=prefix, subsequent_indent=indent)
