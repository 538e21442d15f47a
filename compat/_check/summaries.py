"""Interprets the body of a function once, and caches the effect of calling it."""

import ast
import re
from collections.abc import Hashable, Iterator
from itertools import chain

from compat._check.references import get_member
from compat._check.scope import Environment, Scope, Summary, add_gates, join
from compat._check.sources import is_wrapped, parameters_of
from compat._check.statements import visit_block
from compat._check.values import (
    ANY,
    Class,
    Constant,
    Function,
    Instance,
    Value,
    depends_on_install,
    union,
)

_MAX_CALL_DEPTH = 6
_MEMBER = re.compile(r"\b(self|cls|super\(\))\.(\w+)")
_WORD = re.compile(r"\w+")


def summarize(
    caller: Scope, function: Function, arguments: tuple[Hashable, ...] = ()
) -> Summary | None:
    """The function's summary, with these atoms as its first arguments.

    None if the function cannot reach upstream, is being summarized already, or is called too deep.
    """
    is_due = arguments not in function.summaries and caller.call_depth < _MAX_CALL_DEPTH
    if is_due and _is_relevant(function):
        function.summaries[arguments] = None  # for a recursive call
        function.summaries[arguments] = _interpret(function, arguments, caller.call_depth + 1)
    return function.summaries.get(arguments)


def _interpret(function: Function, arguments: tuple[Hashable, ...], call_depth: int) -> Summary:
    node, cls, parent = function.node, function.cls, function.scope
    start = Environment(function.defined_on, {}, function.gates)
    scope = Scope(parent.module, start, parent, cls or parent.cls, call_depth)
    parameters = [parameter.arg for parameter in parameters_of(node.args)]
    start.names = dict.fromkeys(parameters, scope.unknown())
    if cls and parameters[:1] == ["self"]:
        start.names[parameters.pop(0)] = scope.value(Instance(cls))
        # A method starts where its constructor ends: it runs only where an instance can be made.
        if constructor := _summarize_constructor(scope, cls):
            start.reachable = scope.space.meet(start.reachable, constructor.returns_on)
            start.gates = add_gates(start.gates, constructor.gates)
            start.names |= constructor.attributes
            scope.rejected |= constructor.rejected
    start.names |= zip(parameters, map(scope.value, arguments), strict=False)
    visit_block(scope, node.body)

    returns = [*scope.returns, (scope.value(Constant(None)), scope.env)]
    end = join(scope.space, start, *(env for _, env in returns))
    result = union(value for value, env in returns if env.reachable)
    if is_wrapped(node) or isinstance(node, ast.AsyncFunctionDef) or not depends_on_install(result):
        result = {ANY: end.reachable}
    gates = dict(end.gates.items() - function.gates.items())
    return Summary(
        result=result,
        # One that always raises, and not because of a version, is abstract: an override runs.
        returns_on=end.reachable if end.reachable or gates else function.defined_on,
        gates=gates,
        failures=scope.failures,
        rejected=scope.rejected,
        attributes={
            name: value
            for name, value in end.names.items()
            if name.startswith("self.") and depends_on_install(value)
        },
    )


def _summarize_constructor(scope: Scope, cls: Class) -> Summary | None:
    for name in ("__init__", "__post_init__"):
        for atom in cls.members.get(name, ()):
            if isinstance(atom, Function):
                return summarize(scope, atom)
    bases = (atom for base in cls.bases[:1] for atom in base if isinstance(atom, Class))
    return next((_summarize_constructor(scope, base) for base in bases), None)


def _is_relevant(function: Function) -> bool:
    """Whether any word in its text may reach upstream. Most have none, and are never visited."""
    if function.is_relevant is None:
        function.is_relevant = False  # for a recursive call
        node, scope = function.node, function.scope
        has_docstring = len(node.body) > 1 and ast.get_docstring(node, clean=False) is not None
        first_line = node.body[1 if has_docstring else 0].lineno
        text = "\n".join(scope.module.lines[first_line - 1 : node.end_lineno])
        words = set(_WORD.findall(text))
        values = chain(_values_named(scope, words), _members_used(scope, text, function.cls))
        function.is_relevant = not words.isdisjoint(scope.module.relevant_words) or any(
            _is_relevant_value(scope, value) for value in values
        )
    return function.is_relevant


def _is_relevant_value(scope: Scope, value: Value) -> bool:
    value = scope.follow_imports(value)
    for atom in value:
        if isinstance(atom, Function) and atom.scope.module is scope.module:
            return _is_relevant(atom)
        if isinstance(atom, Class):
            return atom.has_upstream_init or any(map(depends_on_install, atom.members.values()))
    return depends_on_install(value)


def _values_named(scope: Scope | None, words: set[str]) -> Iterator[Value]:
    while scope:
        yield from (scope.env.names[name] for name in words & scope.env.names.keys())
        scope = scope.parent


def _members_used(scope: Scope, text: str, cls: Class | None) -> Iterator[Value]:
    if cls is None:
        return
    summary = _summarize_constructor(scope, cls)
    for receiver, name in set(_MEMBER.findall(text)):
        classes = cls.bases if receiver == "super()" else [{cls: scope.space.all}]
        yield get_member(scope, classes, name, scope.space.all)
        yield summary.attributes.get(f"self.{name}", {}) if summary else {}
