"""Adds functions and classes to a scope, and works out what a call of each function does."""

import ast
import re
from collections.abc import Hashable, Iterable
from itertools import chain

from compat._check.calls import Summary
from compat._check.expressions import parameters_of
from compat._check.flow import assigned, last_name
from compat._check.scope import Scope
from compat._check.state import State, add_gates, join
from compat._check.values import (
    ANYTHING,
    Class,
    Constant,
    Function,
    Instance,
    Upstream,
    Value,
    anywhere,
    depends_on_install,
    restrict,
    union,
)

# Calls of the project's functions are followed only so deep.
_DEEPEST_CALL = 6
# Decorators that change neither what a function returns nor who calls it.
_TRANSPARENT = ("cache", "lru_cache", "cached_property", "property", "staticmethod", "classmethod")
_MEMBER = re.compile(r"\b(self|cls|super\(\))\.(\w+)")
_WORD = re.compile(r"\w+")


class Walker(Scope):
    depth = 0  # among calls
    _defining: Class | None = None

    def _run_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        live, gates = self._marked([self.evaluate(each) for each in node.decorator_list])
        for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            self.evaluate(default)
        self._annotations((node.returns, *(each.annotation for each in parameters_of(node.args))))
        function = Function(node, self, live, gates, self._defining)
        self.file.functions.append(function)
        if _is_wrapped(node):
            function.escapes_on = live
        self.state.names[node.name] = self.here(function)

    _run_AsyncFunctionDef = _run_FunctionDef

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        live, gates = self._marked([self.evaluate(each) for each in node.decorator_list])
        defined = Class([self.evaluate(base) for base in node.bases], bool(node.decorator_list))
        for base in defined.bases:
            live = self.space.meet(live, anywhere(base))
        before, outer, self._defining = self.state, self._defining, defined
        inside = self.run_from(before.branch(live, gates), node.body).names
        defined.members = {name: inside[name] for name in _bound_in(node.body) if name in inside}
        self.state, self._defining = before, outer
        self.state.names[node.name] = self.here(defined)
        constructor = self.member([self.here(defined)], "__init__", self.state.live)
        defined.shows_upstream = any(isinstance(each, Upstream) for each in constructor)

    def read_member(self, value: Value) -> Value:
        results = []
        for each, installs in value.items():
            decorators = each.node.decorator_list if isinstance(each, Function) else ()
            if any("property" in _last_word(decorator) for decorator in decorators):
                summary = self.summary(each)
                results.append(restrict(self.space, summary.result if summary else {}, installs))
            elif isinstance(each, Function) or depends_on_install(value):
                results.append({each: installs})
        return union(results) or {ANYTHING: anywhere(value)}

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
            node = function.node
            has_docstring = len(node.body) > 1 and ast.get_docstring(node, clean=False) is not None
            text = "\n".join(self.file.lines[node.body[has_docstring].lineno - 1 : node.end_lineno])
            words = set(_WORD.findall(text))
            values = chain(self._values_named(words), self._members_used(text, function.owner))
            is_named = not words.isdisjoint(self.file.telling_words)
            function.is_telling = is_named or any(map(self._is_telling, values))
        return function.is_telling

    def _values_named(self, words: set[str]) -> Iterable[Value]:
        scope: Scope | None = self
        while scope:
            yield from (scope.state.names[name] for name in words & scope.state.names.keys())
            scope = scope.outer

    def _members_used(self, text: str, owner: Class | None) -> Iterable[Value]:
        if owner is None:
            return
        constructor = _constructor(owner)
        summary = self.summary(constructor) if constructor else None
        for holder, name in set(_MEMBER.findall(text)):
            classes = owner.bases if holder == "super()" else [{owner: self.space.all}]
            yield self.member(classes, name, self.space.all)
            yield summary.attributes.get(f"self.{name}", {}) if summary else {}

    def _is_telling(self, value: Value) -> bool:
        value = self.follow(value)
        for each in value:
            if isinstance(each, Function) and each.scope.file is self.file:
                return bool(each.scope.is_telling(each))
            if isinstance(each, Class):
                return each.shows_upstream or any(map(depends_on_install, each.members.values()))
        return depends_on_install(value)

    def _summarise(self, function: Function, arguments: tuple[Hashable, ...]) -> Summary:
        node, owner = function.node, function.owner
        start = State(function.defined_on, {}, function.gates)
        inner = Walker(function.scope.file, start, function.scope, owner or function.scope.owner)
        inner.depth = self.depth + 1
        names = [each.arg for each in parameters_of(node.args)]
        start.names = dict.fromkeys(names, inner.here())
        if owner and names[:1] == ["self"]:
            start.names[names.pop(0)] = inner.here(Instance(owner))
            inner._start_from_constructor(owner)
        start.names |= zip(names, map(inner.here, arguments), strict=False)
        inner.run(node.body)
        returns = [*inner.returns, (inner.here(Constant(None)), inner.state)]
        end = join(self.space, start, *(state for _, state in returns))
        result = union(value for value, state in returns if state.live)
        is_opaque = _is_wrapped(node) or isinstance(node, ast.AsyncFunctionDef)
        if is_opaque or not depends_on_install(result):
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
        constructor = _constructor(owner)
        if constructor and (summary := self.summary(constructor)):
            self.state.live = self.space.meet(self.state.live, summary.returns_on)
            self.state.gates = add_gates(self.state.gates, summary.gates)
            self.state.names |= summary.attributes
            self.add_refused(summary.refused)


def _constructor(owner: Class) -> Function | None:
    bases = (each for base in owner.bases[:1] for each in base if isinstance(each, Class))
    own = owner.method("__init__") or owner.method("__post_init__")
    return own or next(map(_constructor, bases), None)


def _is_wrapped(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any(_last_word(each) not in _TRANSPARENT for each in node.decorator_list)


def _last_word(decorator: ast.expr) -> str:
    return last_name(getattr(decorator, "func", decorator))


def _bound_in(statements: list[ast.stmt]) -> set[str]:
    functions = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    found = set(assigned(each for each in statements if not isinstance(each, functions)))
    for node in statements:
        if isinstance(node, functions):
            found.add(node.name)
        else:
            found |= _bound_in([*getattr(node, "body", ()), *getattr(node, "orelse", ())])
    return found
