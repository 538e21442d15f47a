"""Fixes for guards: a `try` around imports, or a gate that chooses between import paths.

A guard becomes one `resolve` a name, and an `if` with the rest of the `try` and with its handler.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from compat._check.fixes.context import (
    EXITS,
    Context,
    bound_name,
    exits,
    find_bindings,
    walk_scope,
)
from compat._check.fixes.edits import Branch, Fix, Keep, Part, Write
from compat._check.fixes.gates import read_gate
from compat._check.fixes.imports import Import, read_imports, wrap, write_resolves
from compat._check.sources import last_name
from compat._registry.catalogue.queries import load

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"Exception", "BaseException"}
_SIMPLE = (ast.Assign, ast.Return, ast.Pass, ast.Name, ast.Constant, ast.expr_context)
# These can raise an ImportError, or run other code that does.
_MAY_RAISE = (
    *(ast.Import, ast.ImportFrom, ast.Raise, ast.With, ast.AsyncWith),
    *(ast.Await, ast.Yield, ast.YieldFrom),
)


class Body(NamedTuple):
    """A block that starts with imports from upstream."""

    imports: list[Import]
    rest: list[ast.stmt]

    def is_like(self, other: "Body") -> bool:
        """Whether the two differ only in the paths by which they reach the same objects."""

        def outline(body: Body) -> object:
            names = {item.name: item.identity for item in body.imports}
            return names, list(map(ast.dump, body.rest))

        return all(item.name for item in self.imports) and outline(self) == outline(other)

    def either(self, other: "Body") -> "Body":
        """This body, as working wherever one of two like bodies does."""
        works_on = {item.name: item.works_on for item in other.imports}
        imports = [i._replace(works_on=i.works_on | works_on[i.name]) for i in self.imports]
        return Body(imports, self.rest)

    def only(self, releases: int) -> "Body":
        """This body, as running on only some releases."""
        return Body([i._replace(works_on=i.works_on & releases) for i in self.imports], self.rest)


def _split(context: Context, block: list[ast.stmt]) -> Body:
    imports: list[Import] = []
    count = 0
    while count < len(block) and (more := read_imports(context, block[count])):
        imports, count = imports + more, count + 1
    return Body(imports, block[count:])


def fix_choice_of_paths(context: Context, node: ast.If) -> Fix | None:
    """For `if gate: from new import X`, with `else: from old import X`."""
    body, other = _split(context, node.body), _split(context, node.orelse)
    gate = read_gate(context, node.test) if body.imports and body.is_like(other) else None
    if gate is None or any(item.package != gate.package for item in body.imports):
        return None
    is_elif = context.source.lines[node.lineno - 1].lstrip().startswith("elif")
    if is_elif or not all(map(context.source.has_own_lines, (*node.body, *node.orelse))):
        return None
    return _require(context, node, body.only(gate.releases).either(other.only(~gate.releases)))


def fix_guard(context: Context, node: ast.Try) -> Fix | None:
    body = _split(context, node.body)
    if not (body.imports and _is_plain_guard(context, node, body)):
        return None
    fallback = node.handlers[0].body
    # A handler may try the same objects again under other paths, and so may its own.
    while len(fallback) == 1 and isinstance(inner := fallback[0], ast.Try) and not node.orelse:
        again = _split(context, inner.body)
        if inner.orelse or not (body.is_like(again) and _is_plain_guard(context, inner, again)):
            break
        body, fallback = body.either(again), inner.handlers[0].body
    ranges = context.source.scope.space.ranges
    # What no release in the range has stays a finding: it may be a typo.
    if not all(item.resolves_on & ranges[item.package] for item in body.imports):
        return None
    if not node.orelse and body.is_like(last := _split(context, fallback)):
        return _require(context, node, body.either(last))
    body = body._replace(rest=[*body.rest, *node.orelse])
    if not all(_can_become_none(context, node, item, body, fallback) for item in body.imports):
        return None
    parts = _write_guard(context, node, body, fallback)
    is_tested = len(parts) > sum(bool(item.name) for item in body.imports)
    return _describe(node, parts, body.imports, next(_risks(context, body.imports, is_tested), ""))


def _require(context: Context, node: ast.stmt, body: Body) -> Fix:
    """For paths with no fallback. Where they all fail, a guard further out may rely on that."""
    parts = [*write_resolves(body.imports, node.col_offset), *_keep(body.rest)]
    return _describe(node, parts, body.imports, next(_risks(context, body.imports, False), ""))


def _describe(node: ast.stmt, parts: list[Part], imports: list[Import], risk: str) -> Fix:
    first = imports[0]
    message = f"The guarded import of {first.path} can be a lookup."
    return Fix(
        "guard", node, parts, first.package, first.path, message, "Use compat.resolve.", risk
    )


# Which guards mean the same as a lookup


def _is_plain_guard(context: Context, node: ast.Try, body: Body) -> bool:
    """Whether its one handler runs just when the imports fail, and needs no exception."""
    if len(node.handlers) != 1 or node.finalbody:
        return False
    paths = {item.name: item.path for item in body.imports}
    if any(item.name and item.path != paths[item.name] for item in body.imports):
        return False  # the name would tell only of the last import
    handler = node.handlers[0]
    errors = set(map(last_name, getattr(handler.type, "elts", [handler.type])))
    # `except ModuleNotFoundError` catches a missing package, but not a missing name.
    may_lack_name = any(
        context.releases[item.package] & item.lacks_name_on for item in body.imports
    )
    enough = _ANY_ERROR | ({"ImportError"} if may_lack_name else _IMPORT_ERRORS)
    if handler.type and not errors & enough:
        return False
    if not all(map(context.source.has_own_lines, (*node.body, *handler.body, *node.orelse))):
        return False
    for part in ast.walk(handler):
        is_reraise = isinstance(part, ast.Raise) and part.exc is None
        name = last_name(part) if isinstance(part, ast.expr) else ""
        reads_traceback = re.fullmatch(r"exception|exc_info|(print|format)_exc", name)
        is_logged = isinstance(part, ast.keyword) and part.arg == "exc_info"
        if is_reraise or reads_traceback or is_logged or name == handler.name:
            return False
    parts = list(_run_at_once(body.rest))
    if not errors <= _IMPORT_ERRORS:
        return all(isinstance(part, _SIMPLE) for part in parts)
    lazy = {item.name for item in body.imports if item.package == "transformers"}
    return not any(_may_import(context, part, lazy) for part in parts)


def _run_at_once(nodes: list[ast.stmt] | list[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that the statements evaluate, which leaves out the bodies of functions."""
    for node in nodes:
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            children = [child for child in children if not isinstance(child, ast.stmt)]
        yield from _run_at_once(children)


def _may_import(context: Context, node: ast.AST, lazy: set[str]) -> bool:
    """`lazy` has the names of modules that import an attribute when it is first read."""
    match node:
        case ast.Attribute(ast.Name(name)):
            return name in lazy
        case ast.Call(callee, arguments):
            name = ast.unparse(callee)
            has_default = name in ("compat.resolve", "getattr") and len(arguments) > 1
            only_asks = name in ("compat.accepts", "hasattr", "inspect.signature")
            return not (has_default or only_asks or read_gate(context, node))
    return isinstance(node, _MAY_RAISE) or bool(getattr(node, "decorator_list", None))


def _can_become_none(
    context: Context, node: ast.Try, item: Import, body: Body, fallback: list[ast.stmt]
) -> bool:
    """Whether it is harmless that a failed lookup binds the name, which a failed import did not."""
    name = item.name
    is_rebound = name in find_bindings(fallback)
    if _has_earlier_value(context, node, item, is_first=item is body.imports[0]):
        uses = (part for statement in fallback for part in ast.walk(statement))
        is_read = any(
            isinstance(use, ast.Name) and use.id == name != bound_name(use) for use in uses
        )
        is_replaced = any(name in _assigned(statement) for statement in fallback)
        return not is_read and (is_replaced or isinstance(fallback[-1], ast.Raise))
    if not name or is_rebound or exits(fallback):
        return True
    # Code may go by whether the name exists, above all if the guard leaves no other trace.
    leaves_trace = body.rest or not all(isinstance(part, ast.Pass) for part in fallback)
    return bool(leaves_trace) and name not in context.source.probed


def _has_earlier_value(context: Context, node: ast.Try, item: Import, is_first: bool) -> bool:
    """Whether the name may hold something that a failed guard left there, and a lookup would not.

    That includes None, for a name that a failure keeps the guard from reaching.
    """
    for binding in (*context.bindings.get(item.name, ()), *context.bindings.get("*", ())):
        match binding:
            case _ if getattr(binding, "lineno", 0) >= node.lineno:
                pass
            case ast.Assign(_, ast.Constant(None)) if is_first:
                pass
            case ast.Assign(_, ast.Call(_, [ast.Constant(item.path), *_])):
                pass
            case ast.Import() | ast.ImportFrom() if any(
                (other.name, other.path) == (item.name, item.path)
                for other in read_imports(context, binding)
            ):
                pass
            case _:
                return bool(item.name)
    return False


def _risks(context: Context, imports: list[Import], is_tested: bool) -> Iterator[str]:
    for item in imports:
        if gained := context.releases[item.package] & item.resolves_on & ~item.works_on:
            yield f"turns on code that the guard keeps off in {load(item.package).describe(gained)}"
    for item in imports:
        if is_tested and item.may_be_none:
            yield f"takes {item.name} for missing if its value is None"


# The replacement


def _write_guard(
    context: Context, node: ast.Try, body: Body, fallback: list[ast.stmt]
) -> list[Part]:
    column, rest = node.col_offset, body.rest
    subjects = [item.name or f'compat.resolve("{item.path}", None)' for item in body.imports]
    subjects = list(dict.fromkeys(subjects))
    tests = {  # for success and for failure, in the pieces at which a long one may break
        True: [f"{'and ' * bool(i)}{name} is not None" for i, name in enumerate(subjects)],
        False: [f"{'or ' * bool(i)}{name} is None" for i, name in enumerate(subjects)],
    }
    parts: list[Part] = [*write_resolves(body.imports, column, default="None")]
    # A comment in the handler describes the failure, so it needs its branch.
    if "#" not in context.source.text(node.handlers[0].lineno + 1, fallback[-1].end_lineno):
        only = subjects[0] if len(subjects) == 1 else ""
        flag_tests, keeps_value = {}, only not in find_bindings(rest)
        for success, failure in _opposite_assignments(rest, fallback):
            match success, failure.value:
                # `HAVE_TE = True` and `HAVE_TE = False` become `HAVE_TE = te is not None`.
                case ast.Assign([ast.Name(flag)], ast.Constant(bool(on))), ast.Constant(off) if (
                    off is (not on)
                ):
                    parts.append(Write(wrap(f"{flag} = ", tests[on], "", column), success.lineno))
                    flag_tests = {on: [flag], off: [f"not {flag}"]}
                # Of `Base = Linear` and `Base = None`, the first does for both.
                case ast.Assign(_, ast.Name(name)), ast.Constant(None) if (
                    name == only and keeps_value
                ):
                    parts.append(Keep(success.lineno))
                case _:
                    continue
            rest = [statement for statement in rest if statement is not success]
            fallback = [statement for statement in fallback if statement is not failure]
        tests, fallback = flag_tests or tests, _without_implied(fallback, only)

    def test(truth: bool) -> str:
        return wrap("if ", tests[truth], ":", column).removeprefix("if ").removesuffix(":")

    if fallback and (not rest or exits(fallback)):
        return [*parts, Branch(test(False), _keep(fallback)), *_keep(rest)]
    return [*parts, Branch(test(True), _keep(rest), _keep(fallback))] if rest else parts


def _without_implied(fallback: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Without a lone `pass`, or the `name = None` that a failed lookup has done already."""
    if len(find_bindings(fallback).get(name, ())) > 1:
        return fallback
    implied = ("pass", f"{name} = None") if len(fallback) == 1 else (f"{name} = None",)
    return [statement for statement in fallback if ast.unparse(statement) not in implied]


def _opposite_assignments(
    first: list[ast.stmt], second: list[ast.stmt]
) -> Iterator[tuple[ast.Assign, ast.Assign]]:
    """The pairs of statements that are each block's only use of one name."""

    def by_name(block: list[ast.stmt]) -> dict[str, ast.Assign]:
        uses = Counter(part.id for part in _run_at_once(block) if isinstance(part, ast.Name))
        bindings = find_bindings(block)
        assignments = {}
        for statement in block:
            match statement:
                case ast.Assign([ast.Name(name)]) if uses[name] == len(bindings[name]) == 1:
                    assignments[name] = statement
            if any(isinstance(part, EXITS) for part in walk_scope([statement])):
                break
        return assignments

    ours, theirs = by_name(first), by_name(second)
    return ((ours[name], theirs[name]) for name in ours if name in theirs)


def _assigned(statement: ast.stmt) -> set[str]:
    """The names that a statement binds whenever it runs."""
    is_certain = isinstance(statement, ast.Assign | ast.Import | ast.ImportFrom | ast.FunctionDef)
    return set(find_bindings([statement])) if is_certain else set()


def _keep(block: list[ast.stmt]) -> list[Part]:
    return [Keep(statement.lineno) for statement in block]
