"""What a fix changes, as plain data. A statement is identified by its first line."""

import ast
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

# The findings that are no failures. Each has a fix.
STYLE_KINDS = ("guard", "constant-gate", "keyword-gate")


class Keep(NamedTuple):
    line: int


class KeepImport(NamedTuple):
    """An import statement, with only some of its names."""

    line: int
    positions: list[int]


class Write(NamedTuple):
    code: str
    comments_of: int | None = None  # the statement that it replaces


class Branch(NamedTuple):
    """An `if` statement."""

    test: str
    body: "Sequence[Part]"
    orelse: "Sequence[Part]" = ()


Part: TypeAlias = Keep | KeepImport | Write | Branch


class Fix(NamedTuple):
    kind: str
    node: ast.stmt | ast.expr
    replacement: Sequence[Part] | str  # for a statement, or for an expression
    package: str
    name: str
    message: str = ""
    advice: str = ""
    risk: str = ""  # why it needs `--unsafe-fixes`, if it does
