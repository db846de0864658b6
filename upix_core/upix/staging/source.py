"""Locations in the user's code, for messages and labels."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import os
import sys
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

_LIBRARIES = frozenset(
    {"upix", "jax", "jaxlib", "numpyro", "numpy", "scipy", "pandas", "polars", "xarray"}
)


def is_user_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _is_user_frame(frame: FrameType) -> bool:
    return is_user_module(frame.f_globals.get("__name__", ""))


@dataclass(frozen=True)
class Source:
    """One instruction of the user's code. It prints as the last lines of an error message."""

    code: CodeType
    offset: int
    line: int

    @staticmethod
    def of_caller() -> Source:
        frame = sys._getframe(1)
        while frame.f_back and not _is_user_frame(frame):
            frame = frame.f_back
        return Source(frame.f_code, frame.f_lasti, frame.f_lineno)

    @staticmethod
    def from_traceback(traceback: TracebackType | None) -> Source:
        """Return the innermost frame of the user's code in `traceback`."""
        source = None
        while traceback:
            if _is_user_frame(traceback.tb_frame):
                source = Source(traceback.tb_frame.f_code, traceback.tb_lasti, traceback.tb_lineno)
            traceback = traceback.tb_next
        return source or Source.of_caller()

    def __str__(self) -> str:
        text = linecache.getline(self.code.co_filename, self.line).strip()
        return f'\n  File "{self.code.co_filename}", line {self.line}' + (text and f"\n    {text}")

    @property
    def expression(self) -> str:
        """The condition or conversion that this instruction evaluates."""
        return _find_expression(self)


@functools.lru_cache(maxsize=1024)
def _find_expression(source: Source) -> str:
    file = source.code.co_filename
    span = next(itertools.islice(source.code.co_positions(), source.offset // 2, None))
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(parse_source("".join(linecache.getlines(file)))):
            if get_span(node) == span:
                return ast.unparse(getattr(node, "test", node))
    return f"{os.path.basename(file)}:{source.line}"


@functools.lru_cache(maxsize=8)
def parse_source(text: str) -> ast.AST:
    return ast.parse(text)


def get_span(node: ast.AST) -> tuple[Any, ...]:
    names = ("lineno", "end_lineno", "col_offset", "end_col_offset")
    return tuple(getattr(node, name, -1) for name in names)


def list_code_names(code: CodeType) -> set[str]:
    """Return the global, attribute and free names that `code` or any code nested in it uses."""
    inner = (list_code_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)
