"""Abbreviation of SLP labels for tables and plots, keeping them distinguishable."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from upix.results.tables import truncate

_ACTIVE_INDICATOR = re.compile(r"(\S*[_/])(\w+)=1")


def abbreviate(labels: Sequence[str], width: int) -> list[str]:
    """Return `labels`, abbreviated step by step until each has at most `width` characters."""
    result = list(labels)
    for step in (_drop_zeros, _drop_common_prefix):
        if any(len(label) > width for label in result):
            result = step(result)
    return [truncate(label, width) for label in result]


def _drop_zeros(labels: Sequence[str]) -> list[str]:
    """`use_a=1, use_b=0, use_c=1` becomes `use_{a,c}=1, others 0`."""
    result = []
    for label in labels:
        parts = label.split(", ")
        kept = [part for part in parts if not re.fullmatch(r"\S+=0", part)]
        merged = []
        for stem, run in itertools.groupby(kept, _get_stem):
            members = list(run)
            if stem and len(members) > 1:
                members = [f"{stem}{{{','.join(x[len(stem) : -2] for x in members)}}}=1"]
            merged += members
        zeros = ["others 0" if kept else "all 0"] if len(kept) < len(parts) else []
        result.append(", ".join(merged + zeros))
    return result


def _get_stem(part: str) -> str:
    match = _ACTIVE_INDICATOR.fullmatch(part)
    return match[1] if match else ""


def _drop_common_prefix(labels: Sequence[str]) -> list[str]:
    split = [label.split(", ") for label in labels]
    columns = zip(*(parts[:-1] for parts in split), strict=False)
    is_common = (len(set(column)) == 1 for column in columns)
    common = sum(itertools.takewhile(bool, is_common)) if len(labels) > 1 else 0
    return [", ".join(["…"] * bool(common) + parts[common:]) for parts in split]
