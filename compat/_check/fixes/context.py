"""What is known where a fix would go."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet

from compat._check.expressions import evaluate
from compat._check.scope import Environment, Scope
from compat._check.sources import DEFINITIONS
from compat._check.values import Value

EXITS = (ast.Raise, ast.Return, ast.Continue, ast.Break)
# By name, what binds it: an assignment or an import as a whole, or else the name's own node.
Bindings = dict[str, list[ast.AST]]


@dataclass(frozen=True)
class Source:
    """One version of one file."""

    scope: Scope  # its top level, as the checker left it
    specifiers: Mapping[str, SpecifierSet]  # each package's range, which may outlast the catalog
    # By the line and column of an imported name, the releases on which it fails unguarded.
    failing: Mapping[tuple[int, int], int]
    probed: set[str]  # the names whose absence this file or another may test

    @property
    def lines(self) -> list[str]:
        return self.scope.module.lines

    def text(self, first: int, last: int | None) -> str:
        return "\n".join(self.lines[first - 1 : last])

    def has_own_lines(self, node: ast.stmt) -> bool:
        """Whether no other statement shares its lines, as in `a; b` or `try: a`."""
        before = self.lines[node.lineno - 1].encode()[: node.col_offset]
        after = self.lines[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :]
        return not before.strip() and re.fullmatch(rb"\s*(#.*)?", after) is not None


@dataclass(frozen=True)
class Context:
    source: Source
    bindings: Bindings  # of the enclosing module, class or function
    names: dict[str, Value]  # what shadows or overrides the top level's values
    releases: Mapping[str, int]  # by package, those that may get here
    present: frozenset[str] = frozenset()  # the packages without which nothing gets here

    def evaluate(self, node: ast.expr) -> Value:
        top = self.source.scope
        return evaluate(Scope(top.module, Environment(top.space.all, dict(self.names)), top), node)

    def having(self, packages: Iterable[str]) -> "Context":
        return replace(self, present=self.present.union(packages))

    def only(self, package: str, releases: int) -> "Context":
        return replace(self, releases={**self.releases, package: self.releases[package] & releases})


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """As `ast.walk`, without entering functions and classes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, DEFINITIONS):
            pending += ast.iter_child_nodes(node)


def bound_name(node: ast.AST) -> str | None:
    """The name that a node binds, if any."""
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
    return getattr(node, "name", None)  # definitions, `except ... as` and patterns


def find_bindings(nodes: Iterable[ast.AST]) -> Bindings:
    """`global` and `nonlocal` count, since other code then binds the name."""
    bindings: Bindings = {}
    statements: dict[ast.AST, ast.AST] = {}
    for node in walk_scope(nodes):
        if isinstance(node, ast.Global | ast.Nonlocal):
            for declared in node.names:
                bindings.setdefault(declared, []).append(node)
        elif isinstance(node, ast.Assign | ast.Import | ast.ImportFrom):
            statements |= dict.fromkeys(ast.iter_child_nodes(node), node)
        elif name := bound_name(node):
            bindings.setdefault(name, []).append(statements.get(node, node))
    return bindings


def exits(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], EXITS)
