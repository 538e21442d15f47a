"""One scope of a file: what its assignments and imports bind."""

import ast
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from compat._check.flow import Flow
from compat._check.space import Space
from compat._check.state import Mistake, State, Unchecked, add_gates
from compat._check.values import (
    Class,
    Constant,
    Function,
    Imported,
    Skip,
    Upstream,
    Value,
    depends_on_install,
    restrict,
    union,
)


@dataclass(eq=False)
class File:
    """What all scopes of one file share."""

    path: Path
    lines: list[str]
    space: Space
    elsewhere: Callable[[Imported], Value | None]  # a name's value in another file
    telling_words: frozenset[str]  # a function with one of these may reach upstream
    rebound: set[str]  # named by `global` or `nonlocal`
    bindings: Counter[str] = field(default_factory=Counter)  # how often each name is assigned
    functions: list[Function] = field(default_factory=list)
    patched: set[tuple[str, str]] = field(default_factory=set)
    mistakes: set[Mistake] = field(default_factory=set)
    unchecked: set[Unchecked] = field(default_factory=set)
    evaluates_annotations: bool = True


class Scope(Flow):
    file: File
    outer: "Scope | None"

    def __init__(
        self, file: File, state: State, outer: "Scope | None" = None, owner: Class | None = None
    ) -> None:
        super().__init__(file.space, state, file.patched)
        self.file, self.outer, self.owner = file, outer, owner
        self.returns, self.loop_exits = [], []

    def lookup(self, name: str) -> Value | None:
        scope: Scope | None = self
        while scope and name not in scope.state.names:
            scope = scope.outer
        if scope is None:
            return None
        value = restrict(self.space, scope.state.names[name], self.state.live)
        is_setting = scope is not self and self.file.bindings[name] == 1 and _is_switch(value)
        if is_setting or name in self.file.rebound:
            value |= self.here()
        return value or self.here()

    def follow(self, value: Value) -> Value:
        for each in [each for each in value if isinstance(each, Imported)]:
            if there := restrict(self.space, self.file.elsewhere(each) or {}, value[each]):
                value = union(({k: v for k, v in value.items() if k != each}, there))
        return value

    def note_mistake(self, node: ast.Call, message: str, remedy: str) -> None:
        if not any(each.expects_errors for each in self.catchers):
            self.file.mistakes.add(Mistake(node, self.statement, message, remedy))

    def note_unchecked(self, node: ast.AST, why: str) -> None:
        self.file.unchecked.add(Unchecked(node, self.statement, why))

    def bind(self, target: ast.expr, value: Value) -> None:
        value = self.behind_gates(value)
        match target:
            case ast.Name(name):
                self.state.names[name] = value
                self.file.bindings[name] += 1
            case ast.Attribute(ast.Name("self"), name):
                self.state.names[f"self.{name}"] = value | (
                    self.here() if _is_switch(value) else {}
                )
            case ast.Attribute(owner, name):
                owners = (each for each in self.evaluate(owner) if isinstance(each, Upstream))
                self.patched.update((each.key, name) for each in owners)
            case ast.Subscript(ast.Name(name), ast.Constant() as key):
                self.set_key(name, key)
            case ast.Starred(inner):
                self.bind(inner, self.here())
            case ast.Tuple(parts) | ast.List(parts):
                for at, part in enumerate(parts):
                    self.bind(part, self.compute(operator.itemgetter(at), value))
            case _:
                self._other(target)

    def _run_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.bind(target, value)
            if isinstance(target, ast.Name) and target.id == "pytestmark":
                self.state.live, self.state.gates = self._marked([value])

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if self.outer is None:
            self._annotations([node.annotation])
        if node.value:
            self.bind(node.target, self.evaluate(node.value))

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        value = self.evaluate(node.value)
        if isinstance(node.target, ast.Name) and isinstance(node.op, ast.BitOr):
            self.add_keywords(node.target.id, value)
        elif not isinstance(node.target, ast.Subscript):
            self.bind(node.target, self.here())

    def _run_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
                self.remove_key(target.value.id, target.slice)

    def _run_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top, value = alias.name.partition(".")[0], self._import(alias.name, alias)
            if not alias.asname and top != alias.name:
                value = self._import(top, alias)
            self.state.names[alias.asname or top] = value

    def _run_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            if module == "__future__" and alias.name == "annotations":
                self.file.evaluates_annotations = False
            name = "" if alias.name == "*" else alias.name
            if not name and module.partition(".")[0] in self.space.ranges:
                self.note_unchecked(
                    alias, f"the names that `from {module} import *` brings are not checked"
                )
            self.state.names[alias.asname or alias.name] = self._import(module, alias, name)

    def _import(self, module: str, node: ast.alias, name: str = "") -> Value:
        if not self.state.live:
            return {}
        if module.partition(".")[0] not in self.space.ranges:
            path = f"{module}{'' if module.endswith('.') or not name else '.'}{name}"
            return self.imported(path, str(self.file.path.parent), self.state.live)
        if name == "__version__":
            return self.get_attribute(self.import_module(module, node), name, node)
        return self.import_module(module, node, name)

    def _marked(self, markers: list[Value]) -> tuple[int, dict[str, int]]:
        """Where a test with these markers runs, and the gates among them."""
        live, gates = self.state.live, self.state.gates
        for each in (each for value in markers for each in self.follow(value)):
            if isinstance(each, Skip):
                live = self.space.meet(live, each.runs_on)
                gates = add_gates(gates, dict(each.gates))
        return live, gates

    def _annotations(self, nodes: Iterable[ast.expr | None]) -> None:
        for node in filter(None, nodes) if self.file.evaluates_annotations else ():
            self.evaluate(node)


def _is_switch(value: Value) -> bool:
    """A plain constant, which other code may well set."""
    return any(
        isinstance(each, Constant) and not isinstance(each.value, str | tuple | Version)
        for each in value
    ) and not depends_on_install(value)
