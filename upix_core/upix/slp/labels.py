"""Readable default labels for SLPs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from upix.staging.statements import Guard, Site, Statement


def format_label(statements: Sequence[Statement]) -> str:
    """Format pinned sites as `k=3`, and other decisions as their source text and outcomes."""
    pinned = [x for x in statements if isinstance(x, Site) and x.role == "pinned"]
    guards = [x for x in statements if isinstance(x, Guard) and not x.condition.is_constant]
    return format_decisions({site.name: site.value.value for site in pinned}, guards)


def format_decisions(pinned_values: Mapping[str, Any], guards: Iterable[Guard]) -> str:
    """Return the label of a path with these values of its pinned sites, and other `guards`."""
    parts = [f"{name}={int(value)}" for name, value in pinned_values.items()]
    by_text: defaultdict[str, list[Guard]] = defaultdict(list)
    for guard in guards:
        by_text[guard.source.expression].append(guard)
    parts += [format_guards(*item) for item in by_text.items()]
    return ", ".join(parts) or "the only path"


def format_guards(text: str, guards: list[Guard]) -> str:
    """Format the outcomes of the decisions whose source is `text`."""
    outcomes = [guard.outcome for guard in guards]
    if any(guard.condition.dtype != bool for guard in guards):
        return f"{text}: {' '.join(map(str, outcomes))}"
    if text.startswith("not "):
        text = text.removeprefix("not ")
    if len(outcomes) == 1:
        return text if outcomes[0] else f"not {text if text.isidentifier() else f'({text})'}"
    repeats = len(outcomes) - 1
    if outcomes == [outcomes[0]] * repeats + [1 - outcomes[0]]:
        count = "once" if repeats == 1 else f"{repeats} times"
        return f"{text} {'held' if outcomes[0] else 'failed'} {count}"
    return f"{text}: {' '.join('yes' if outcome else 'no' for outcome in outcomes)}"
