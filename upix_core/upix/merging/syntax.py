"""Rewriting the syntax tree of a function, so that a `MergingRun` drives its control flow.

Nested functions, lambdas and classes stay as they are: each is rewritten when it is called, so a
callback that outlives the run does not refer to it.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

#: The free variables of rewritten code: the run, and its method `record_test`.
RUN_NAME, TEST_NAME = "_upix_run", "_upix_test"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)

_FUNCTION = """
_upix_return = _upix_run.create_join(["value"])
with _upix_return:
    BODY
    _upix_return.arrive({"value": None})
return _upix_return.merge_value()
"""
_IF = """
{join} = _upix_run.create_branch(TEST, {names}, locals())
for {join}_outcome in {join}.outcomes:
    _upix_values = {join}.enter({join}_outcome)
    RESTORE
    with {join}:
        if {join}_outcome:
            BODY
        else:
            ORELSE
        {join}.arrive(locals())
_upix_values = {join}.merge()
RESTORE
"""
_JOIN = """
{join} = _upix_run.create_join({names})
with {join}:
    BODY
    {join}.arrive(locals())
_upix_values = {join}.merge()
RESTORE
"""
_RESTORE = """
{name} = _upix_values.get("{name}")
if "{name}" not in _upix_values:
    del {name}
"""
_UPDATE_ITEM = """
_upix_owner, _upix_key = OWNER, KEY
_upix_owner[_upix_key] = _upix_run.apply_augmented(NAME, _upix_owner[_upix_key], VALUE)
"""


class UnsupportedSyntaxError(Exception):
    """The function has a construct whose meaning the rewriting would change."""


def rewrite_body(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements of a function, rewritten.

    Raises:
        UnsupportedSyntaxError: The function is a generator, or could intercept a jump.
    """
    nodes = list(_walk_scope(body))
    if any(map(_is_unsupported, nodes)):
        raise UnsupportedSyntaxError
    declarations = [x for x in nodes if isinstance(x, ast.Global | ast.Nonlocal)]
    rewriter = _Rewriter({name for declaration in declarations for name in declaration.names})
    return [*declarations, *_fill(_FUNCTION, BODY=rewriter.rewrite_block(copy.deepcopy(body)))]


def _is_unsupported(node: ast.AST) -> bool:
    if isinstance(node, ast.ExceptHandler):
        return node.type is None or "BaseException" in ast.unparse(node.type)
    if isinstance(node, ast.BoolOp | ast.IfExp):
        # These operands move into lambdas, where an assignment would be local.
        lazy = node.values[1:] if isinstance(node, ast.BoolOp) else [node.body, node.orelse]
        return any(isinstance(x, ast.NamedExpr) for x in _walk_scope(lazy))
    if isinstance(node, ast.While):
        return bool(node.orelse)
    return isinstance(node, ast.Yield | ast.YieldFrom) or bool(getattr(node, "finalbody", None))


def _walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants, except nested scopes and comprehension targets."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _walk_scope([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from _walk_scope(ast.iter_child_nodes(node))


def _list_assigned_names(statement: ast.AST) -> list[str]:
    names = set()
    for node in _walk_scope([statement]):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None), str):
            names.add(name)
    return sorted(names)


def _fill(template: str, **parts: Any) -> list[Any]:
    """Parse `template`, and replace each name in `parts` by that expression or block."""

    class Filler(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> Any:
            block = parts.get(getattr(node.value, "id", ""))
            return (block or ast.Pass()) if isinstance(block, list) else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

    module = ast.parse(template)
    # Generated code takes the location of the user's code around it.
    for node in ast.walk(module):
        for attribute in node._attributes:
            delattr(node, attribute)
    return Filler().visit(module).body


def _fill_expression(template: str, location: ast.AST, **parts: Any) -> ast.expr:
    return ast.copy_location(_fill(template, **parts)[0].value, location)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, outer_names: set[str]) -> None:
        #: The names that are declared `global` or `nonlocal`.
        self._outer_names = outer_names
        self._loops: list[str] = []
        self._join_names = (f"_upix_join_{index}" for index in itertools.count())

    def rewrite_block(self, statements: Iterable[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(list(statements), [])).body  # type: ignore[attr-defined]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.Pass()
        checks = []
        is_simple = isinstance(node, ast.stmt) and not hasattr(node, "body")
        if is_simple and self._outer_names.intersection(_list_assigned_names(node)):
            checks = _fill("_upix_run.require_unconditional()")
        new = node if isinstance(node, _SCOPES) else super().visit(node)
        if not isinstance(node, ast.stmt):
            return new
        block = [*checks, *(new if isinstance(new, list) else [new])]
        return [x if hasattr(x, "lineno") else ast.copy_location(x, node) for x in block]

    def _fill_join(self, template: str, join: str, names: list[str], **parts: Any) -> list[Any]:
        names = [name for name in names if name not in self._outer_names]
        restore = _fill("".join(_RESTORE.format(name=name) for name in names))
        return _fill(template.format(join=join, names=names), RESTORE=restore, **parts)

    def visit_If(self, node: ast.If) -> Any:
        names = _list_assigned_names(node)
        parts = {"BODY": self.rewrite_block(node.body), "ORELSE": self.rewrite_block(node.orelse)}
        test = self._rewrite_test(node.test)
        return self._fill_join(_IF, next(self._join_names), names, TEST=test, **parts)

    def visit_For(self, node: ast.For | ast.While) -> Any:
        jumps = (ast.Break, ast.Continue)
        if not any(isinstance(x, jumps) for x in _walk_scope(node.body)):
            return self.generic_visit(node)
        names, join = _list_assigned_names(node), next(self._join_names)
        self._loops.append(join)
        body, node.body = self.rewrite_block(node.body), []
        self._loops.pop()
        self.generic_visit(node)
        node.body = self._fill_join(_JOIN, f"{join}_continue", names, BODY=body)
        return self._fill_join(_JOIN, f"{join}_break", names, BODY=[node])

    def visit_While(self, node: ast.While) -> Any:
        condition = ast.copy_location(ast.If(node.test, [ast.Pass()], [ast.Break()]), node)
        node.test, node.body = ast.Constant(True), [condition, *node.body]
        return self.visit_For(node)

    def visit_Break(self, node: ast.Break) -> Any:
        return _fill(f"{self._loops[-1]}_break.jump(locals())")

    def visit_Continue(self, node: ast.Continue) -> Any:
        return _fill(f"{self._loops[-1]}_continue.jump(locals())")

    def visit_Return(self, node: ast.Return) -> Any:
        value = self.visit(node.value or ast.Constant(None))
        return _fill('_upix_return.jump({"value": VALUE})', VALUE=value)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target = self.visit(node.target)
        parts = {"NAME": ast.Constant(type(node.op).__name__), "VALUE": self.visit(node.value)}
        if isinstance(target, ast.Subscript):
            return _fill(_UPDATE_ITEM, OWNER=target.value, KEY=target.slice, **parts)
        if isinstance(target, ast.Name):
            template = f"{target.id} = _upix_run.apply_augmented(NAME, {target.id}, VALUE)"
            return _fill(template, **parts)
        return ast.AugAssign(target, node.op, parts["VALUE"])

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _fill_expression("_upix_run.prepare_mutation(X)", node, X=node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.visit_Subscript(node)

    def visit_Call(self, node: ast.Call) -> Any:
        name, arguments = getattr(node.func, "id", None), node.args
        if len(arguments) == 1 and not node.keywords:
            if name == "bool" and not isinstance(arguments[0], ast.Starred):
                return _fill_expression("_upix_test(X)", node, X=self.visit(arguments[0]))
            if name == "sum" and isinstance(arguments[0], ast.GeneratorExp | ast.ListComp):
                _replace_filter_by_zero(arguments[0])
        self.generic_visit(node)
        for keyword in (keyword for keyword in node.keywords if keyword.arg == "out"):
            keyword.value = _fill_expression("_upix_run.prepare_mutation(X)", node, X=keyword.value)
        node.func = _fill_expression("_upix_run.convert_callee(X)", node, X=node.func)
        return node

    def _register_container(self, node: ast.expr) -> Any:
        self.generic_visit(node)
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            return node
        return _fill_expression("_upix_run.register_object(X)", node, X=node)

    visit_List = visit_ListComp = visit_Dict = visit_DictComp = _register_container

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        is_list = isinstance(node.left, ast.List) or isinstance(node.right, ast.List)
        return self._register_container(node) if is_list else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test = self._rewrite_test(node.test)
        return _build_choice(node, test, self.visit(node.body), self.visit(node.orelse))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        test = _fill_expression("_upix_test(X)", node, X=self.visit(node.operand))
        return _build_choice(node, test, ast.Constant(False), ast.Constant(True))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        *operands, result = map(self.visit, node.values)
        for operand in reversed(operands):
            arms = [result, ast.Name("_upix_operand", ast.Load())]
            test = _fill_expression("_upix_test(_upix_operand)", node)
            choice = _build_choice(node, test, *(arms if _is_and(node) else arms[::-1]))
            result = _fill_expression("(lambda _upix_operand: X)(Y)", node, X=choice, Y=operand)
        return result

    def visit_Compare(self, node: ast.Compare) -> Any:
        split = _split_comparison(node)
        return self.generic_visit(node) if split is node else self.visit(split)

    def _rewrite_test(self, node: ast.expr) -> ast.expr:
        """Return the truth value of `node`, with one test where Python would call `bool`."""
        node = _split_comparison(node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            test = self._rewrite_test(node.operand)
            return _build_choice(node, test, ast.Constant(False), ast.Constant(True))
        if not isinstance(node, ast.BoolOp):
            return _fill_expression("_upix_test(X)", node, X=self.visit(node))
        *tests, result = map(self._rewrite_test, node.values)
        for test in reversed(tests):
            arms = (result, ast.Constant(False)) if _is_and(node) else (ast.Constant(True), result)
            result = _build_choice(node, test, *arms)
        return result


def _is_and(node: ast.BoolOp) -> bool:
    return isinstance(node.op, ast.And)


def _build_choice(location: ast.AST, test: ast.expr, body: ast.expr, orelse: ast.expr) -> ast.expr:
    template = "_upix_run.choose_value(TEST, lambda: BODY, lambda: ORELSE)"
    return _fill_expression(template, location, TEST=test, BODY=body, ORELSE=orelse)


def _split_comparison(node: ast.expr) -> ast.expr:
    """Return `a < b < c` as `a < b and b < c`, if `b` can be evaluated twice."""
    if not isinstance(node, ast.Compare) or len(node.ops) == 1:
        return node
    if not all(isinstance(x, ast.Name) for x in node.comparators[:-1]):
        return node
    triples = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
    pairs: list[ast.expr] = [ast.Compare(left, [op], [right]) for left, op, right in triples]
    conjunction = ast.BoolOp(ast.And(), [ast.copy_location(pair, node) for pair in pairs])
    return ast.copy_location(conjunction, node)


def _replace_filter_by_zero(terms: ast.GeneratorExp | ast.ListComp) -> None:
    """Turn the terms `x for ... if c` of a sum into `x if c else 0 for ...`."""
    filters = terms.generators[-1].ifs
    while filters:
        terms.elt = ast.copy_location(ast.IfExp(filters.pop(), terms.elt, ast.Constant(0)), terms)
