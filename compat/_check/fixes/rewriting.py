"""Applies fixes with LibCST, which keeps a file's comments, layout, encoding and line ends."""

import ast
import sys
from collections.abc import Iterable, Sequence

import libcst as cst
import libcst.matchers as m
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider

from compat._check.fixes.edits import Branch, Fix, Keep, KeepImport, Part, Write
from compat._check.fixes.pruning import (
    Pruner,
    Statement,
    as_lines,
    comments_in,
    count_blank,
    dedent_docstrings,
)
from compat._check.sources import Unreadable

_BLANK = cst.EmptyLine(indent=False)
_IMPORT_OF_COMPAT = m.SimpleStatementLine([m.Import([m.ImportAlias(m.Name("compat"), None)])])


def rewrite(content: bytes, lines: list[str], fixes: list[Fix]) -> bytes:
    """The file's new bytes. `lines` is its text, in which the fixes were planned."""
    try:
        original = cst.parse_module(content)
    except cst.ParserSyntaxError as error:
        raise Unreadable("LibCST cannot parse it", error.raw_line) from error
    if original.bytes != content:
        raise Unreadable("LibCST would change some of its white space")
    rewriter = _Rewriter(original, lines, fixes)
    try:
        module = MetadataWrapper(original, unsafe_skip_copy=True).visit(rewriter)
        module = module.visit(Pruner(rewriter.gates, rewriter.untouched, original.default_indent))
    except cst.CSTValidationError as error:  # as for `if(gate)and x:`, which would become `ifx:`
        raise Unreadable("the result would not be valid Python") from error
    return (_import_compat(module) if _lacks_import(module, rewriter.calls) else module).bytes


def _lacks_import(module: cst.Module, calls: set[str]) -> bool:
    """Whether one of the calls has survived the pruning, with no `import compat` above it."""
    for statement in module.body if calls else ():
        if m.matches(statement, _IMPORT_OF_COMPAT):
            return False
        code = module.code_for_node(statement)
        if any(call in code for call in calls):
            return True
    return False


def _import_compat(module: cst.Module) -> cst.Module:
    """Add the import after the standard library's."""
    body = list(module.body)
    start = int(module.get_docstring() is not None)
    tops = []
    for statement in body[start:]:
        match statement:
            case cst.SimpleStatementLine([cst.Import([alias, *_]), *_]):
                tops.append(alias.evaluated_name.partition(".")[0])
            case cst.SimpleStatementLine([cst.ImportFrom(module=name, relative=dots), *_]):
                path = "" if dots or name is None else str(get_full_name_for_node(name))
                tops.append(path.partition(".")[0])
            case _:
                break
    count = next((i for i, top in enumerate(tops) if top not in sys.stdlib_module_names), len(tops))
    index = start + count
    lines = list(body[index].leading_lines)
    if count < len(tops):  # it joins the other imports
        body[index] = _without_blank_lines(body[index])
    elif not count_blank(lines):
        body[index] = body[index].with_changes(leading_lines=[_BLANK, *lines])
    new = cst.parse_statement("import compat").with_changes(leading_lines=[_BLANK] * bool(index))
    return module.with_changes(body=[*body[:index], new, *body[index:]])


class _Rewriter(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, module: cst.Module, lines: list[str], fixes: list[Fix]) -> None:
        super().__init__()
        self._indent = module.default_indent
        self._expressions: dict[tuple[int, ...], str] = {}  # by span
        self._statements: dict[int, Sequence[Part]] = {}  # by first line
        for fix in fixes:
            if isinstance(fix.replacement, str):
                self._expressions[_span(fix.node, lines)] = fix.replacement
            else:
                self._statements[fix.node.lineno] = fix.replacement
        self._fixed_lines = {fix.node.lineno for fix in fixes}
        self._done: dict[int, list[Statement]] = {}  # what each statement became, by first line
        self.gates: set[cst.CSTNode] = set()  # what stands in their places
        self.untouched: set[cst.CSTNode] = set()  # the statements that hold no fix
        self.calls: set[str] = set()  # the first line of each new call of te-compat

    def on_visit(self, node: cst.CSTNode) -> bool:
        if not isinstance(node, cst.BaseStatement):
            return True
        place = self.get_metadata(PositionProvider, node)
        has_decorators = bool(getattr(node, "decorators", None))  # they precede its position
        lines = range(place.start.line, place.end.line + 1)
        if not has_decorators and self._fixed_lines.isdisjoint(lines):
            self.untouched.add(node)
        return node not in self.untouched

    def on_leave(  # type: ignore[override]
        self, original_node: cst.CSTNode, updated_node: cst.CSTNode
    ) -> cst.CSTNode | cst.FlattenSentinel[Statement]:
        if isinstance(updated_node, cst.Call | cst.Comparison | cst.UnaryOperation):
            place = self.get_metadata(PositionProvider, original_node)
            span = (place.start.line, place.start.column, place.end.line, place.end.column)
            if code := self._expressions.get(span):
                return self._expression(code, updated_node)
        elif isinstance(updated_node, cst.SimpleStatementLine | cst.BaseCompoundStatement):
            line = self.get_metadata(PositionProvider, original_node).start.line
            self._done[line] = [updated_node]
            if parts := self._statements.get(line):
                self._done[line] = _in_place_of(updated_node, self._build(parts))
                return cst.FlattenSentinel(self._done[line])
        return updated_node

    def _expression(self, code: str, old: cst.BaseExpression) -> cst.BaseExpression:
        new = cst.parse_expression(code).with_changes(lpar=old.lpar, rpar=old.rpar)
        self.gates.add(new)
        if not isinstance(new, cst.Name):
            self.calls.add(code)
        return new

    def _build(self, parts: Iterable[Part], is_indented: bool = False) -> list[Statement]:
        statements: list[Statement] = []
        for part in parts:
            match part:
                case Keep(line):
                    kept = self._done[line]
                    statements += kept if is_indented else dedent_docstrings(kept, self._indent)
                case KeepImport(line, positions):
                    statements.append(_with_only(self._done[line][0], positions))
                case Write(code, line):
                    new = cst.parse_statement(code)
                    self.calls.add(code.partition("\n")[0])
                    statements.append(_with_comments(new, self._done[line][0]) if line else new)
                case Branch(test, body, orelse):
                    otherwise = cst.Else(self._block(orelse)) if orelse else None
                    statements.append(
                        cst.If(cst.parse_expression(test), self._block(body), otherwise)
                    )
        return statements

    def _block(self, parts: Iterable[Part]) -> cst.IndentedBlock:
        first, *others = self._build(parts, is_indented=True)
        return cst.IndentedBlock([_without_blank_lines(first), *others])


def _without_blank_lines(statement: Statement) -> Statement:
    lines = statement.leading_lines
    return statement.with_changes(leading_lines=lines[count_blank(lines) :])


def _span(node: ast.stmt | ast.expr, lines: list[str]) -> tuple[int, ...]:
    """LibCST counts columns in characters, and `ast` in bytes."""
    ends = ((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset))
    return tuple(
        n for line, at in ends for n in (line, len(lines[line - 1].encode()[:at].decode()))
    )


def _with_comments(new: Statement, old: Statement) -> Statement:
    """The new statement, with the comments that are above, inside and after the old one."""
    new = _without_blank_lines(new.with_changes(leading_lines=old.leading_lines))
    if isinstance(old, cst.SimpleStatementLine):
        new = new.with_changes(trailing_whitespace=old.trailing_whitespace)
    return new.with_changes(leading_lines=[*new.leading_lines, *_lost_comments(old, [new])])


def _in_place_of(old: Statement, new: list[Statement]) -> list[Statement]:
    """Put what was above the old statement, and its comments that have no other place, on top."""
    first, *others = new
    above = [line for line in first.leading_lines if line.comment and line not in old.leading_lines]
    first = first.with_changes(leading_lines=old.leading_lines)
    lost = _lost_comments(old, [first, *others, *above])
    return [first.with_changes(leading_lines=[*old.leading_lines, *lost, *above]), *others]


def _lost_comments(old: Statement, new: Sequence[cst.CSTNode]) -> list[cst.EmptyLine]:
    kept = [comment.value for comment in comments_in(*new)]
    lost = []
    for comment in comments_in(old):
        if comment.value in kept:
            kept.remove(comment.value)
        else:
            lost.append(comment)
    return as_lines(lost)


def _with_only(line: Statement, positions: list[int]) -> Statement:
    """An import statement without its other names."""
    statement = cst.ensure_type(line, cst.SimpleStatementLine).body[0]
    names = statement.names  # type: ignore[attr-defined]
    *kept, last = (names[position] for position in positions)
    comma = names[-1].comma  # it holds the layout of the statement's end
    own, end = (getattr(c, "whitespace_after", None) for c in (last.comma, comma))
    if isinstance(own, cst.ParenthesizedWhitespace) and isinstance(end, type(own)):
        comma = comma.with_changes(whitespace_after=end.with_changes(first_line=own.first_line))
    last = last.with_changes(comma=comma)
    return line.with_changes(body=[statement.with_changes(names=[*kept, last])])
