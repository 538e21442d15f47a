"""Removes the code that a constant gate leaves dead, and the tests that it leaves idle.

It works outward from the constants that replaced gates. An author's own `if False:` stays.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

import libcst as cst
import libcst.matchers as m

Statement: TypeAlias = cst.SimpleStatementLine | cst.BaseCompoundStatement
_Block = TypeVar("_Block", cst.Module, cst.IndentedBlock)
_EXIT = m.SimpleStatementLine([m.ZeroOrMore(), m.Return() | m.Raise() | m.Continue() | m.Break()])


def comments_in(*nodes: cst.CSTNode) -> list[cst.Comment]:
    return [cst.ensure_type(c, cst.Comment) for node in nodes for c in m.findall(node, m.Comment())]


def as_lines(comments: Iterable[cst.Comment]) -> list[cst.EmptyLine]:
    return [cst.EmptyLine(comment=comment) for comment in comments]


def dedent_docstrings(statements: Sequence[Statement], indent: str) -> list[Statement]:
    """For statements that move out one level. LibCST moves all their lines but those in strings."""
    dedenter = _DocstringDedenter(indent)
    return [statement.visit(dedenter) for statement in statements]  # type: ignore[misc]


class _DocstringDedenter(cst.CSTTransformer):
    def __init__(self, indent: str) -> None:
        super().__init__()
        self._indent = indent

    def visit_SimpleStatementLine(self, node: cst.SimpleStatementLine) -> bool:
        return isinstance(node.body[0], cst.Expr)

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        return original_node  # `Pruner` knows a gate's constant by its identity

    def leave_Expr(self, original_node: cst.Expr, updated_node: cst.Expr) -> cst.Expr:
        if not isinstance(text := updated_node.value, cst.SimpleString):
            return updated_node
        dedented = text.value.replace(f"\n{self._indent}", "\n")
        return updated_node.with_changes(value=text.with_changes(value=dedented))


class Pruner(cst.CSTTransformer):
    def __init__(self, gates: set[cst.CSTNode], untouched: set[cst.CSTNode], indent: str) -> None:
        super().__init__()
        self._gates, self._untouched, self._indent = gates, untouched, indent
        self._constants: set[cst.CSTNode] = {gate for gate in gates if isinstance(gate, cst.Name)}
        self._tested: set[cst.CSTNode | None] = set()  # the expressions of which only truth counts
        self._elifs: set[cst.CSTNode | None] = set()
        self._gaps: set[cst.CSTNode] = set()  # each `pass` that stands for a removed statement
        self._exits: set[cst.CSTNode] = set()  # the exits that no longer have a condition

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.If | cst.IfExp | cst.While | cst.Assert):
            self._tested.add(node.test)
        if isinstance(node, cst.If):
            self._elifs.add(node.orelse)
        elif isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
            self._tested.add(node.expression)
        elif isinstance(node, cst.BooleanOperation) and node in self._tested:
            self._tested |= {node.left, node.right}
        return node not in self._untouched

    def _truth(self, node: cst.CSTNode) -> bool | None:
        is_constant = isinstance(node, cst.Name) and node in self._constants
        return m.matches(node, m.Name("True")) if is_constant else None

    def _constant(self, truth: bool) -> cst.Name:
        self._constants.add(node := cst.Name(str(truth)))
        return node

    # Expressions

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        return original_node  # so that a constant keeps its identity

    def leave_UnaryOperation(
        self, original_node: cst.UnaryOperation, updated_node: cst.UnaryOperation
    ) -> cst.BaseExpression:
        truth = self._truth(updated_node.expression)
        is_folded = truth is not None and isinstance(updated_node.operator, cst.Not)
        return self._instead(updated_node, self._constant(not truth)) if is_folded else updated_node

    def leave_BooleanOperation(
        self, original_node: cst.BooleanOperation, updated_node: cst.BooleanOperation
    ) -> cst.BaseExpression:
        left, right = updated_node.left, updated_node.right
        stops_if = isinstance(updated_node.operator, cst.Or)
        if (truth := self._truth(left)) is not None:
            return self._instead(updated_node, left if truth == stops_if else right)
        if (truth := self._truth(right)) is None:
            return updated_node
        if original_node in self._tested or _is_bool(left):
            if truth != stops_if:
                return self._instead(updated_node, left)
            if not m.findall(left, m.Call() | m.NamedExpr() | m.Await() | m.Yield()):
                return self._instead(updated_node, right)
        return updated_node

    def leave_IfExp(self, original_node: cst.IfExp, updated_node: cst.IfExp) -> cst.BaseExpression:
        if (truth := self._truth(updated_node.test)) is None:
            return updated_node
        return self._instead(updated_node, updated_node.body if truth else updated_node.orelse)

    def _instead(self, whole: cst.BaseExpression, part: cst.BaseExpression) -> cst.BaseExpression:
        """The part in place of the whole, unless that would lose a comment or a `yield`."""
        if (truth := self._truth(part)) is not None:
            part = self._constant(truth)
        elif not (part.lpar and whole.lpar):
            part = part.with_changes(lpar=whole.lpar or part.lpar, rpar=whole.rpar or part.rpar)
        lasting = m.Comment() | m.Yield()
        return part if len(m.findall(part, lasting)) == len(m.findall(whole, lasting)) else whole

    # Statements

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.SimpleStatementLine:
        match updated_node.body:
            case [cst.Assert(test=test)] if self._truth(test):
                return self._gap(updated_node.leading_lines)
        return updated_node

    def leave_If(  # type: ignore[override]
        self, original_node: cst.If, updated_node: cst.If
    ) -> cst.CSTNode | cst.FlattenSentinel[Statement] | cst.RemovalSentinel:
        node, truth = updated_node, self._truth(updated_node.test)
        if m.findall(original_node.test, m.MatchIfTrue(self._gates.__contains__)):
            node = _without_repeats(node)
        dead = node.orelse if truth else node.body
        if truth is None or (dead and _must_stay(dead)):
            return node
        above = [*node.leading_lines, *as_lines(comments_in(node.test) if truth else ())]
        if original_node in self._elifs:
            otherwise = cst.Else(node.body, above) if truth else node.orelse
            return otherwise or cst.RemoveFromParent()
        if truth:
            return self._inline(node.body, above)
        if node.orelse is None:
            return self._gap(above)
        above += [line for line in node.orelse.leading_lines if line.comment]
        if isinstance(node.orelse, cst.If):
            return node.orelse.with_changes(leading_lines=above)
        return self._inline(node.orelse.body, above)

    def _inline(
        self, suite: cst.BaseSuite, above: list[cst.EmptyLine]
    ) -> cst.FlattenSentinel[Statement]:
        """The statements of a branch, to stand where its `if` did."""
        if isinstance(suite, cst.SimpleStatementSuite):
            line = cst.SimpleStatementLine(suite.body, [], suite.trailing_whitespace)
            suite = cst.IndentedBlock([line])
        block = cst.ensure_type(suite, cst.IndentedBlock)
        first, *others = dedent_docstrings(block.body, self._indent)  # type: ignore[arg-type]
        own = first.leading_lines
        own = own if any(line.comment for line in own) else []
        lines = [*above, *as_lines(comments_in(block.header)), *own]
        statements = [first.with_changes(leading_lines=lines), *others]
        if m.matches(statements[-1], _EXIT):
            self._exits.add(statements[-1])
        if len(statements) == 1 and m.matches(first, m.SimpleStatementLine([m.Pass()])):
            statements = [self._gap([*lines, *as_lines(comments_in(*first.children[-1:]))])]
        return cst.FlattenSentinel([*statements, self._gap(block.footer)])

    def _gap(self, lines: Sequence[cst.EmptyLine]) -> cst.SimpleStatementLine:
        self._gaps.add(gap := cst.SimpleStatementLine([cst.Pass()], lines))
        return gap

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        body = list(updated_node.body)
        for end, statement in enumerate(body, 1):
            if statement in self._exits and not any(map(_must_stay, body[end:])):
                # What follows a new exit goes. Not so in a module, where that may be all of it.
                body[end:] = (gap for gap in body[end : end + 1] if gap in self._gaps)
                break
        return self._close_gaps(updated_node.with_changes(body=body))

    def leave_Module(self, original_node: cst.Module, updated_node: cst.Module) -> cst.Module:
        return self._close_gaps(updated_node)

    def _close_gaps(self, block: _Block) -> _Block:
        """Drop the gaps. The lines above a gap move down."""
        old: list[Statement] = list(block.body)  # type: ignore[arg-type]
        body: list[Statement] = []
        pending: list[cst.EmptyLine] = []
        for statement in old:
            lines = list(statement.leading_lines)
            is_blank = count_blank(pending) == len(pending)
            lines = pending + lines[min(len(pending), count_blank(lines)) if is_blank else 0 :]
            if statement in self._gaps:
                pending = lines
            else:
                body.append(statement.with_changes(leading_lines=lines))
                pending = []
        if not body and isinstance(block, cst.IndentedBlock):
            return block.with_changes(body=[cst.SimpleStatementLine([cst.Pass()], pending)])
        footer = pending if any(line.comment for line in pending) else []
        return block.with_changes(body=body, footer=[*footer, *block.footer])  # type: ignore[has-type]


def _must_stay(dead: cst.CSTNode) -> bool:
    """Whether the code changes its function even though it never runs."""
    return bool(m.findall(dead, m.Yield() | m.Global() | m.Nonlocal()))


def _without_repeats(node: cst.If) -> cst.If:
    """Drop each `elif` that now repeats the test, as when two gates have both become a flag."""
    calls = m.findall(node.test, m.Call(~m.Attribute(m.Name("compat"))))
    while isinstance(other := node.orelse, cst.If) and other.test.deep_equals(node.test):
        if calls or _must_stay(other.body):
            break
        node = node.with_changes(orelse=other.orelse)
    return node


def count_blank(lines: Sequence[cst.EmptyLine]) -> int:
    """How many of the lines, from the first, are blank."""
    return next((index for index, line in enumerate(lines) if line.comment), len(lines))


def _is_bool(node: cst.BaseExpression) -> bool:
    is_identity = m.Comparison(comparisons=[m.ComparisonTarget(m.Is() | m.IsNot())])
    return m.matches(node, is_identity | m.UnaryOperation(m.Not()))
