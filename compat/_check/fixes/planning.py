"""Walks a file, and collects the fixes that apply to it."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from operator import or_

from compat._check.fixes.context import Context, Source, exits, find_bindings, walk_scope
from compat._check.fixes.edits import Branch, Fix, Keep, Part
from compat._check.fixes.gates import assume, fix_constant_gate, fix_keyword_gate, read_gate
from compat._check.fixes.guards import fix_choice_of_paths, fix_guard
from compat._check.fixes.imports import fix_moved_import, read_imports
from compat._check.sources import last_name, parameters_of
from compat._check.values import Upstream

_MAY_NEED_A_FIX = re.compile(r"version|VERSION|import |compat\.resolve")
# A replacement would need parentheses in these, and positions in an f-string are unreliable.
_LEFT_ALONE = (ast.JoinedStr, ast.BinOp, ast.Compare)
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def plan(source: Source, tree: ast.Module) -> list[Fix]:
    # The checker kept only the last value of a name that the top level assigns twice.
    bindings, names = find_bindings(tree.body), {}
    for name, nodes in bindings.items():
        if sum(not isinstance(node, ast.Import | ast.ImportFrom) for node in nodes) > 1:
            names[name] = source.scope.unknown()
    # A project that is one of the packages, or has a copy of it, imports its own code.
    ranges, own = source.scope.space.ranges, source.scope.module.own_packages
    releases = {package: ranges[package] for package in ranges if package not in own}
    return list(_visit_block(Context(source, bindings, names, releases), tree.body))


def _visit_block(context: Context, block: list[ast.stmt]) -> Iterator[Fix]:
    for index, node in enumerate(block):
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if _MAY_NEED_A_FIX.search(context.source.text(first, node.end_lineno)):
            yield from _visit(context, node, following=block[index + 1 : index + 2])
        context = _after(context, node)


def _after(context: Context, node: ast.stmt) -> Context:
    """What is known once the statement has run."""
    match node:
        case ast.Assert(test):
            return assume(context, test, True)
        case ast.If(test, body, orelse) if exits(body) != exits(orelse):
            return assume(context, test, exits(orelse))
        case ast.Assign([ast.Name(name)], value) if "version" in name.lower():
            if name in context.names and len(context.bindings[name]) == 1:
                return replace(context, names=context.names | {name: context.evaluate(value)})
    return context.having(item.package for item in read_imports(context, node))


def _visit(context: Context, node: ast.stmt, following: list[ast.stmt]) -> Iterator[Fix]:
    match node:
        case ast.Import() | ast.ImportFrom():
            yield from filter(None, [fix_moved_import(context, node)])
        case ast.If(test) if last_name(test) == "TYPE_CHECKING":
            yield from _visit_block(context, node.orelse)
        case ast.If() if fix := fix_choice_of_paths(context, node):
            yield fix
        case ast.If(test, body, orelse):
            guarded = [*body, *orelse, *(following if exits(body) else ())]
            yield from _visit_expression(context, test, guarded)
            yield from _visit_block(assume(context, test, True), body)
            yield from _visit_block(assume(context, test, False), orelse)
        case ast.Assert(test):
            yield from _visit_expression(context, test, following)
        case ast.Try():
            yield from _visit_try(context, node)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            for decorator in node.decorator_list:
                yield from _visit_expression(context, decorator, [])
            yield from _visit_block(_inside(context, node), node.body)
        case _:
            yield from _visit_children(context, node, [node])


def _visit_try(context: Context, node: ast.Try) -> Iterator[Fix]:
    fix, failed = fix_guard(context, node), context
    imports = [item for statement in node.body for item in read_imports(context, statement)]
    if fix and all(item.package == fix.package for item in imports):
        failed = context.only(fix.package, reduce(or_, (~item.works_on for item in imports)))
    inner = [
        *_visit_block(context, [*node.body, *node.orelse]),
        *_visit_block(context, node.finalbody),
    ]
    for handler in node.handlers:
        inner += _visit_block(failed, handler.body)
    if fix is None or isinstance(fix.replacement, str):
        yield from inner
        return
    # What the guard's fix writes anew needs no fix of its own.
    lines = set(_kept_lines(fix.replacement))
    statements = (part for part in walk_scope([node]) if isinstance(part, ast.stmt))
    kept = {
        part
        for statement in statements
        if statement.lineno in lines
        for part in ast.walk(statement)
    }
    yield fix
    yield from (other for other in inner if other.node in kept)


def _kept_lines(parts: Iterable[Part]) -> Iterator[int]:
    for part in parts:
        if isinstance(part, Branch):
            yield from _kept_lines((*part.body, *part.orelse))
        elif isinstance(part, Keep):
            yield part.line


def _inside(
    context: Context, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
) -> Context:
    parameters = [] if isinstance(node, ast.ClassDef) else parameters_of(node.args)
    # A plain name may be a stand-in where the package is absent; `te.pytorch.Linear` is not.
    for base in getattr(node, "bases", ()):
        value = replace(context, names={}).evaluate(base) if isinstance(base, ast.Attribute) else {}
        context = context.having(atom.package for atom in value if isinstance(atom, Upstream))
    bindings = find_bindings([*parameters, *node.body])
    local = dict.fromkeys(bindings, context.source.scope.unknown())
    return replace(context, bindings=bindings, names=context.names | local)


def _visit_children(context: Context, node: ast.AST, guarded: list[ast.stmt]) -> Iterator[Fix]:
    for _, field in ast.iter_fields(node):
        children = field if isinstance(field, list) else [field]
        if children and isinstance(children[0], ast.stmt):
            yield from _visit_block(context, children)
            continue
        for child in children:
            if isinstance(child, ast.expr):
                yield from _visit_expression(context, child, guarded)
            elif isinstance(child, ast.AST):
                yield from _visit_children(context, child, guarded)


def _visit_expression(context: Context, node: ast.expr, guarded: list[ast.stmt]) -> Iterator[Fix]:
    """`guarded` has the statements that a gate in the expression would be about."""
    if gate := read_gate(context, node):
        if "#" in context.source.text(node.lineno, (node.end_lineno or 0) - 1):
            return  # a comment inside it would have no place
        fix = fix_constant_gate(context, node, gate)
        yield from filter(None, [fix or fix_keyword_gate(context, node, gate, guarded)])
    elif isinstance(node, ast.BoolOp):
        for operand in node.values:
            yield from _visit_expression(context, operand, guarded)
            context = assume(context, operand, isinstance(node.op, ast.And))
    elif not isinstance(node, _LEFT_ALONE + _OWN_SCOPES):
        yield from _visit_children(context, node, guarded)
