"""Evaluates calls: of upstream, of known idioms, and of the project's own functions."""

import ast
from abc import abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

from compat._check import computing, idioms, upstream
from compat._check.asking import Call
from compat._check.expressions import Expressions, keywords_in
from compat._check.state import Failure, add_gates
from compat._check.values import (
    ANYTHING,
    Class,
    Constant,
    Function,
    Imported,
    Instance,
    Keyword,
    SignatureOf,
    Upstream,
    Value,
    restrict,
    union,
    version_of,
)


class Summary(NamedTuple):
    """What a call of one of the project's functions does."""

    result: Value
    returns_on: int
    gates: dict[str, int]  # those that every return has passed
    failures: list[Failure]
    refused: dict[str, int]
    attributes: dict[str, Value]  # what it stores on `self`


class Calls(Expressions):
    owner: Class | None
    file: Any

    @abstractmethod
    def summary(self, function: Function, arguments: tuple[Hashable, ...] = ()) -> Summary | None:
        """None if it tells nothing, calls itself, or is too deep among calls."""

    @abstractmethod
    def is_helper(self, function: Function) -> bool:
        """Whether only its own file calls it, so that its callers' guards are its own."""

    def _Call(self, node: ast.Call) -> Value:
        receiver, callee = self._callee(node.func)
        arguments = [self.evaluate(each) for each in node.args]
        named = {each.arg: self.evaluate(each.value) for each in node.keywords if each.arg}
        spread = [keywords_in(self.evaluate(each.value)) for each in node.keywords if not each.arg]
        if not self.state.live:
            return {}
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        paths = [each.path for each in callee if isinstance(each, Imported)]
        path = paths[0] if paths else name if isinstance(node.func, ast.Name) else f".{name}"
        if known := idioms.recognise(path):
            result = known[0](Call(self, node, arguments, named, known[1]))
            if result is not None:
                return result
        if paths == ["compat.probe"]:
            return self.here(Imported("compat.probe()", ""))
        if (result := self._on_constants(name, receiver, arguments, named)) is not None:
            return result
        if name == "dict" or (receiver is not None and name in _DICT_METHODS):
            added = union((*spread, *(self.keyword(str(k.arg), k) for k in node.keywords if k.arg)))
            return self._on_dict(node, name, union((added, *map(keywords_in, arguments))))
        if paths == ["functools.partial"] and arguments:
            rest = ast.copy_location(ast.Call(node.func, node.args[1:], node.keywords), node)
            return self._call_each(arguments[0], rest, arguments[1:], [*spread, {}]) and self.here()
        return self._call_each(callee, node, arguments, spread, receiver)

    def _call_each(
        self,
        callee: Value,
        node: ast.Call,
        arguments: list[Value],
        spread: list[Value],
        receiver: Value | None = None,
    ) -> Value:
        results = []
        for each, installs in self.follow(callee).items():
            if isinstance(each, Upstream):
                results.append(self._call_upstream(each, installs, node, spread))
            elif isinstance(each, Function):
                results.append(self._call_own(each, installs, arguments, node))
            elif isinstance(each, Class):
                inherited = self.member([{each: installs}], "__init__", installs)
                for constructor, held in inherited.items():
                    if isinstance(constructor, Upstream):
                        self._call_upstream(constructor, held, node, spread)
                results.append({Instance(each): installs})
            else:
                results.append(computing.opaque(installs, receiver or {}, *arguments))
        return union(results)

    def _callee(self, node: ast.expr) -> tuple[Value | None, Value]:
        """The object whose method it is, if it is one, and the callable."""
        match node:
            case ast.Attribute(ast.Call(ast.Name("super"))):
                return None, self.member(
                    self.owner.bases if self.owner else [], node.attr, self.state.live
                )
            case ast.Attribute():
                receiver = self.evaluate(node.value)
                return receiver, self.attribute_of(node, receiver)
            case ast.Name():
                return None, self.lookup(node.id) or self.here()
        return None, self.evaluate(node)

    def _on_constants(
        self, name: str, receiver: Value | None, arguments: list[Value], named: dict[str, Value]
    ) -> Value | None:
        if receiver is not None and name == "copy" and keywords_in(receiver):
            return receiver
        if name == "map" and len(arguments) == 2 and version_of(arguments[1]):
            return self.compute(computing.as_numbers, arguments[1])
        if receiver is not None and name == "keys":
            return receiver if any(isinstance(each, SignatureOf) for each in receiver) else None
        if name in computing.FUNCTIONS and len(arguments) == 1 and not named:
            return self.compute(computing.FUNCTIONS[name], *arguments)
        if receiver is not None and name in computing.METHODS and not named:
            return self.compute(lambda own, *rest: getattr(own, name)(*rest), receiver, *arguments)
        return None

    def _on_dict(self, node: ast.Call, method: str, given: Value) -> Value:
        match node.func, node.args:
            case ast.Name(), _:
                return union((self.here(), given))
            case ast.Attribute(ast.Name(name)), _ if method == "update":
                self.add_keywords(name, given)
            case ast.Attribute(ast.Name(name)), [key, *_] if method == "setdefault":
                self.set_key(name, key)
            case ast.Attribute(ast.Name(name)), keys:
                self.remove_key(name, keys[0] if keys else None)
        return self.here()

    def add_keywords(self, name: str, keywords: Value) -> None:
        self.state.names[name] = union((self.lookup(name) or self.here(), keywords))

    def set_key(self, name: str, key: ast.expr) -> None:
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            self.add_keywords(name, self.keyword(key.value, key))

    def remove_key(self, name: str, key: ast.expr | None) -> None:
        """A key that is not written out may be any."""
        removed = key.value if isinstance(key, ast.Constant) else None
        self.state.names[name] = {
            each: installs
            for each, installs in (self.lookup(name) or self.here()).items()
            if not isinstance(each, Keyword) or removed not in (None, each.name)
        }

    def _call_upstream(
        self, callee: Upstream, installs: int, node: ast.Call, spread: list[Value]
    ) -> Value:
        starred = [isinstance(each, ast.Starred) for each in node.args]
        written = {each.arg: each for each in node.keywords if each.arg}
        call = upstream.Call(starred.count(False), tuple(written), not (spread or any(starred)))
        keywords = union((*spread, *(self.keyword(*each) for each in written.items())))
        self.call(callee, installs, call, keywords, node)
        return {callee.instance if upstream.is_class(callee) else ANYTHING: installs}

    def _call_own(
        self, function: Function, installs: int, arguments: list[Value], node: ast.Call
    ) -> Value:
        summary = self.summary(function)
        if summary is None:
            return computing.opaque(installs, *arguments)
        if self.is_helper(function):
            function.is_called = True
            for failure in summary.failures:
                self.fail(failure._replace(installs=self.space.meet(failure.installs, installs)))
        # A gate of the project's own becomes readable once its threshold is filled in.
        given = tuple(each for value in arguments for each in value)
        is_text = all(
            isinstance(each, Constant) and isinstance(each.value, str | tuple) for each in given
        )
        if is_text and len(given) == len(arguments) and not node.keywords:
            summary = self.summary(function, given) or summary
        self.add_refused(summary.refused)
        if installs == self.state.live and summary.returns_on != function.defined_on:
            self.go_on_with(summary.returns_on)  # it raises on the others
            lines = {name: line and node.lineno for name, line in summary.gates.items()}
            self.state.gates = add_gates(self.state.gates, lines)
        result = restrict(self.space, summary.result, installs)
        if function.scope.file is not self.file:  # a finding could not point at their lines
            result = {each: held for each, held in result.items() if not isinstance(each, Keyword)}
        return computing.opaque(installs, *arguments) if version_of(*arguments) else result


_DICT_METHODS = ("update", "setdefault", "pop", "clear")
