"""Finding the source of a user's function, and compiling its rewritten form."""

from __future__ import annotations

import ast
import copy
import functools
import linecache
from types import CellType, CodeType, FunctionType
from typing import Any

from upix.merging.syntax import RUN_NAME, TEST_NAME, UnsupportedSyntaxError, rewrite_body
from upix.staging.source import get_span, parse_source


def rewrite_function(function: FunctionType, run: Any) -> FunctionType | None:
    """Return `function` with its control flow driven by `run`, or None if that is unsupported.

    The result shares the globals and the closure cells of `function`.
    """
    original = function.__code__
    text = "".join(linecache.getlines(original.co_filename, function.__globals__))
    if (code := _compile_rewritten(original, original.co_filename, text)) is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells |= {RUN_NAME: CellType(run), TEST_NAME: CellType(run.record_test)}
    closure = tuple(cells[name] for name in code.co_freevars)
    rewritten = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


@functools.lru_cache(maxsize=256)
def _compile_rewritten(code: CodeType, filename: str, text: str) -> CodeType | None:
    try:
        if (definition := _find_definition(code, parse_source(text))) is None:
            return None
        body = definition.body
        # The outer function only declares the free variables, and is never called.
        free_names = ", ".join([*code.co_freevars, RUN_NAME, TEST_NAME])
        module: Any = ast.parse(f"def outer({free_names}):\n def _upix_function(): pass")
        inner = ast.copy_location(module.body[0].body[0], definition)
        inner.args = copy.deepcopy(definition.args)
        inner.body = rewrite_body(body if isinstance(body, list) else [ast.Return(body)])
        compiled = compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)
    except (SyntaxError, UnsupportedSyntaxError):
        return None
    return _get_nested_code(_get_nested_code(compiled, "outer"), "_upix_function")


def _get_nested_code(code: CodeType, name: str) -> CodeType:
    return next(x for x in code.co_consts if isinstance(x, CodeType) and x.co_name == name)


def _find_definition(code: CodeType, module: ast.AST) -> ast.FunctionDef | ast.Lambda | None:
    matches: list[ast.FunctionDef | ast.Lambda] = []
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(x.lineno for x in node.decorator_list)]) == code.co_firstlineno:
                matches.append(node)
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            matches += [node] * (node.lineno == code.co_firstlineno)
    if len(matches) > 1:
        spans = set(code.co_positions())
        matches = [x for x in matches if isinstance(x, ast.Lambda) and get_span(x.body) in spans]
    return matches[0] if len(matches) == 1 else None
