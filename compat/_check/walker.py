"""One scope of a file: its names, its imports, and the functions and classes that it defines."""

import ast
import operator
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from compat._check.calls import Summary
from compat._check.expressions import parameters_of
from compat._check.flow import Flow
from compat._check.space import Space
from compat._check.state import State, add_gates, join
from compat._check.values import (
    ANYTHING,
    Class,
    Constant,
    Function,
    Imported,
    Self,
    Skip,
    Upstream,
    Value,
    anywhere,
    depends_on_install,
    restrict,
    union,
)

# Calls of the project's functions are followed only so deep.
_DEEPEST_CALL = 6
_WORD = re.compile(r"\w+")


@dataclass(eq=False)
class File:
    """What all scopes of one file share."""

    path: Path
    lines: list[str]
    space: Space
    elsewhere: Callable[[Imported], Value | None]  # a name's value in another file
    telling_words: frozenset[str]  # a function with one of these may reach upstream
    rebound: set[str]  # named by `global` or `nonlocal`
    functions: list[Function] = field(default_factory=list)
    patched: set[tuple[str, str]] = field(default_factory=set)
    evaluates_annotations: bool = True


class Walker(Flow):
    def __init__(
        self, file: File, state: State, outer: "Walker | None" = None, owner: Class | None = None
    ) -> None:
        super().__init__(file.space, state, file.patched)
        self.file, self.outer, self.owner = file, outer, owner
        self.returns, self.loop_exits, self.depth = [], [], 0
        self._defining: Class | None = None

    def lookup(self, name: str) -> Value | None:
        scope: Walker | None = self
        while scope and name not in scope.state.names:
            scope = scope.outer
        if scope is None:
            return None
        value = restrict(self.space, scope.state.names[name], self.state.live)
        if scope is not self and name in self.file.rebound:
            value |= self.here()
        return value or self.here()

    def follow(self, value: Value) -> Value:
        for each in [each for each in value if isinstance(each, Imported)]:
            if there := restrict(self.space, self.file.elsewhere(each) or {}, value[each]):
                value = union(({k: v for k, v in value.items() if k != each}, there))
        return value

    def bind(self, target: ast.expr, value: Value) -> None:
        value = self.behind_gates(value)
        match target:
            case ast.Name(name):
                self.state.names[name] = value
            case ast.Attribute(ast.Name("self"), name):
                self.state.names[f"self.{name}"] = value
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

    def _run_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        live, gates = self._marked([self.evaluate(each) for each in node.decorator_list])
        for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            self.evaluate(default)
        self._annotations((node.returns, *(each.annotation for each in parameters_of(node.args))))
        function = Function(node, self, live, gates, self._defining)
        self.file.functions.append(function)
        if self._defining:
            self._defining.methods[node.name] = function
        else:
            self.state.names[node.name] = self.here(function)

    _run_AsyncFunctionDef = _run_FunctionDef

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        live, gates = self._marked([self.evaluate(each) for each in node.decorator_list])
        defined = Class([self.evaluate(base) for base in node.bases])
        for base in defined.bases:
            live = self.space.meet(live, anywhere(base))
        before, outer, self._defining = self.state, self._defining, defined
        self.run_from(before.branch(live, gates), node.body)
        self.state, self._defining = before, outer
        self.state.names[node.name] = self.here(defined)

    def is_helper(self, function: Function) -> bool:
        name = function.node.name
        is_private = name.startswith("_") and not name.endswith("__")
        is_nested = function.scope.outer is not None and function.owner is None
        return function.scope.file is self.file and (is_private or is_nested)

    def summary(self, function: Function, arguments: tuple[Hashable, ...] = ()) -> Summary | None:
        is_due = arguments not in function.summaries and self.depth < _DEEPEST_CALL
        if is_due and function.scope.is_telling(function):
            function.summaries[arguments] = None
            function.summaries[arguments] = self._summarise(function, arguments)
        summary: Summary | None = function.summaries.get(arguments)
        return summary

    def is_telling(self, function: Function) -> bool:
        """Whether its words may reach upstream. If not, as is usual, it is passed over."""
        if function.is_telling is None:
            function.is_telling = False  # while it is being decided
            body = self.file.lines[function.node.body[0].lineno - 1 : function.node.end_lineno]
            words = set(_WORD.findall("\n".join(body)))
            function.is_telling = not words.isdisjoint(self.file.telling_words) or any(
                self._is_telling(value) for value in self._values_named(words, function.owner)
            )
        return function.is_telling

    def _values_named(self, words: set[str], owner: Class | None) -> Iterable[Value]:
        scope: Walker | None = self
        while scope:
            yield from (scope.state.names[name] for name in words & scope.state.names.keys())
            scope = scope.outer
        if owner:
            yield from owner.bases if "super" in words else ()
            yield from ({owner.methods[name]: 1} for name in words & owner.methods.keys())
            constructor = owner.methods.get("__init__")
            if constructor and (summary := self.summary(constructor)):
                yield from (v for name, v in summary.attributes.items() if name[5:] in words)

    def _is_telling(self, value: Value) -> bool:
        own = [each for each in value if isinstance(each, Function)]
        if own:
            return any(each.scope.is_telling(each) for each in own)
        return depends_on_install(self.follow(value))

    def _summarise(self, function: Function, arguments: tuple[Hashable, ...]) -> Summary:
        node, owner = function.node, function.owner
        start = State(function.defined_on, {}, function.gates)
        inner = Walker(function.scope.file, start, function.scope, owner or function.scope.owner)
        inner.depth = self.depth + 1
        names = [each.arg for each in parameters_of(node.args)]
        start.names = dict.fromkeys(names, inner.here())
        if owner and names[:1] == ["self"]:
            start.names[names.pop(0)] = inner.here(Self(owner))
            inner._start_from_constructor(owner)
        start.names |= zip(names, map(inner.here, arguments), strict=False)
        inner.run(node.body)
        returns = [*inner.returns, (inner.here(Constant(None)), inner.state)]
        end = join(self.space, start, *(state for _, state in returns))
        result = union(value for value, state in returns if state.live)
        is_wrapped = not all("cache" in ast.dump(each) for each in node.decorator_list)
        if is_wrapped or isinstance(node, ast.AsyncFunctionDef) or not depends_on_install(result):
            result = {ANYTHING: end.live}
        gates = dict(end.gates.items() - function.gates.items())
        stored = {name: value for name, value in end.names.items() if name.startswith("self.")}
        return Summary(
            result,
            # One that always raises, and not for a version, is abstract: an override runs.
            end.live if end.live or gates else function.defined_on,
            gates,
            inner.failures,
            inner.refused,
            {name: value for name, value in stored.items() if depends_on_install(value)},
        )

    def _start_from_constructor(self, owner: Class) -> None:
        """A method runs only where an instance could be made."""
        constructor = owner.methods.get("__init__")
        if constructor and (summary := self.summary(constructor)):
            self.state.live = self.space.meet(self.state.live, summary.returns_on)
            self.state.gates = add_gates(self.state.gates, summary.gates)
            self.state.names |= summary.attributes
            self.add_refused(summary.refused)
