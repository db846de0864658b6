"""Text tables, formatted for a terminal or as HTML."""

from __future__ import annotations

import html
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MAX_NAME_WIDTH = 56


@dataclass(frozen=True)
class Table:
    """The first column names the row. A row of one cell is a remark that spans the table."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def to_text(self) -> str:
        rows = [[escape_controls(cell) for cell in row] for row in (self.header, *self.rows)]
        full = [row for row in rows if len(row) > 1]
        for row in full:
            row[0] = truncate(row[0], MAX_NAME_WIDTH)
        widths = [max(map(_get_width, column)) for column in zip(*full, strict=True)]
        for row in full:
            gaps = [" " * (n - _get_width(cell)) for cell, n in zip(row, widths, strict=True)]
            row[:] = [row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]
        return "\n".join("  ".join(row).rstrip() for row in rows)

    def to_html(self) -> str:
        def format_row(tag: str, row: Sequence[str]) -> str:
            span = len(self.header) - len(row) + 1
            first = f'<{tag} colspan="{span}" style="text-align:left">{html.escape(row[0])}</{tag}>'
            start = f'<{tag} style="text-align:right">'
            return f"<tr>{first}{''.join(f'{start}{html.escape(x)}</{tag}>' for x in row[1:])}</tr>"

        body = "".join(format_row("td", row) for row in self.rows)
        return f"<table><thead>{format_row('th', self.header)}</thead><tbody>{body}</tbody></table>"


def import_pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_dataframe needs pandas: pip install pandas") from error
    return pandas


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def escape_controls(text: str) -> str:
    """Return `text` with control characters escaped, so that they cannot affect a terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def truncate(text: str, width: int) -> str:
    """Truncate `text` in the middle, as similar labels often differ at either end."""
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[:half]}…{text[-half:]}"


def to_precision(value: float, scale: float) -> str:
    """Format `value` to three significant digits of `scale`, or four of its own if that is 0."""
    if not (0 < scale < math.inf and math.isfinite(value)):
        return f"{value:.4g}"
    decimals = 2 - math.floor(math.log10(scale))
    if -4 < decimals < 7 and abs(value) < 1e9:
        return f"{value:z.{max(decimals, 0)}f}"
    return f"{value:.{min(max(2, 2 + math.ceil(math.log10(abs(value) / scale or 1))), 12)}e}"


def _get_width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(x) in ("W", "F") for x in text)
    return len(text) + wide - sum(bool(unicodedata.combining(x)) for x in text)
