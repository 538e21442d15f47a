"""Evaluates a call once its callee and arguments are known, and tracks dicts of keywords."""

import ast
from collections.abc import Callable, Iterable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from compat._check import idioms, upstream
from compat._check.idioms import Call
from compat._check.references import check_call, get_member
from compat._check.scope import Scope, add_gates
from compat._check.sources import last_name
from compat._check.values import (
    ANY,
    Class,
    Constant,
    Function,
    Imported,
    Installs,
    Instance,
    Keyword,
    SignatureOf,
    Upstream,
    Value,
    atoms_of_type,
    opaque,
    restrict,
    union,
    version_of,
)

# The pure functions and methods that version gates are made of, by the last part of their names.
_PURE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Version", "PkgVersion", "LooseVersion", "parse", "parse_version"), Version),
    **{cls.__name__: cls for cls in (SpecifierSet, bool, float, int, str, tuple)},
}
_STR_METHODS = ("split", "partition", "startswith", "endswith", "strip", "lower", "replace")
_PURE_METHODS = (*_STR_METHODS, "contains")  # the last is SpecifierSet's
_DICT_METHODS = ("update", "setdefault", "pop", "clear")


def evaluate_call(call: Call, callee: Value) -> Value:
    scope, node, arguments = call.scope, call.node, call.arguments
    name = last_name(node.func)
    paths = [atom.path for atom in callee if isinstance(atom, Imported)]
    path = paths[0] if paths else name if isinstance(node.func, ast.Name) else f".{name}"
    if (result := idioms.evaluate(call, path)) is not None:
        return result
    if paths == ["compat.probe"]:
        return scope.value(Imported("compat.probe()", ""))
    if (result := _call_pure(call, name)) is not None:
        return result
    if name == "dict" or (call.receiver is not None and name in _DICT_METHODS):
        return _call_dict(call, name)
    if paths == ["functools.partial"] and arguments:
        # Check it as a call of its first argument, with a `**` for what is passed later.
        inner = ast.copy_location(ast.Call(node.func, node.args[1:], node.keywords), node)
        partial = Call(scope, inner, arguments[1:], call.keywords, [*call.unpacked, {}])
        return _call_atoms(partial, arguments[0]) and scope.unknown()
    return _call_atoms(call, callee)


def _call_atoms(call: Call, callee: Value) -> Value:
    """Call everything that the callee may be."""
    results: list[Value] = []
    for atom, installs in call.scope.follow_imports(callee).items():
        if isinstance(atom, Upstream):
            _check_upstream_call(call, atom, installs)
            results.append({atom.instance if upstream.is_class(atom) else ANY: installs})
        elif isinstance(atom, Function):
            results.append(_call_function(call, atom, installs))
        elif isinstance(atom, Class):
            constructors = get_member(call.scope, [{atom: installs}], "__init__", installs)
            for constructor, subset in atoms_of_type(constructors, Upstream).items():
                _check_upstream_call(call, constructor, subset)
            results.append({Instance(atom): installs})
        else:
            results.append(opaque(installs, call.receiver or {}, *call.arguments))
    return union(results)


def _check_upstream_call(call: Call, callee: Upstream, installs: Installs) -> None:
    is_open = bool(call.unpacked) or any(isinstance(arg, ast.Starred) for arg in call.node.args)
    check_call(call.scope, callee, installs, call.node, _keywords_of(call), is_open)


def _call_function(call: Call, function: Function, installs: Installs) -> Value:
    """Apply the summary of one of the project's functions."""
    scope, node, arguments = call.scope, call.node, call.arguments
    summary = scope.summary(function)
    if summary is None:
        return opaque(installs, *arguments)
    if is_private_helper(scope, function):
        function.is_called = True
        for failure in summary.failures:
            scope.fail(failure._replace(installs=scope.space.meet(failure.installs, installs)))
    # A gate such as `te_at_least("2.9")` can be evaluated once its threshold is filled in.
    atoms = tuple(atom for argument in arguments for atom in argument)
    are_literals = all(
        isinstance(atom, Constant) and isinstance(atom.value, str | tuple) for atom in atoms
    )
    if are_literals and len(atoms) == len(arguments) and not node.keywords:
        summary = scope.summary(function, atoms) or summary
    scope.reject(summary.rejected)
    if installs == scope.env.reachable and summary.returns_on != function.defined_on:
        scope.narrow(summary.returns_on)  # it raises on the others
        gates = {package: line and node.lineno for package, line in summary.gates.items()}
        scope.env.gates = add_gates(scope.env.gates, gates)  # known ones move to the call's line
    if version_of(*arguments):
        return opaque(installs, *arguments)
    result = restrict(scope.space, summary.result, installs)
    if function.scope.module is scope.module:
        return result
    # A diagnostic cannot point at a keyword in another file.
    return {atom: subset for atom, subset in result.items() if not isinstance(atom, Keyword)}


def is_private_helper(scope: Scope, function: Function) -> bool:
    """Whether only this file calls the function, so that its callers' guards cover it."""
    name = function.node.name
    is_private = name.startswith("_") and not name.endswith("__")
    is_nested = function.scope.parent is not None and function.cls is None
    return function.scope.module is scope.module and (is_private or is_nested)


def _call_pure(call: Call, name: str) -> Value | None:
    """Fold a call that has no side effect. None if it is not one that we know."""
    scope, receiver, arguments = call.scope, call.receiver, call.arguments
    if name == "map" and len(arguments) == 2 and version_of(arguments[1]):
        return scope.fold(as_integers, arguments[1])
    if name in _PURE_FUNCTIONS and len(arguments) == 1 and not call.keywords:
        return scope.fold(_PURE_FUNCTIONS[name], *arguments)
    if receiver is None:
        return None
    if name == "copy" and atoms_of_type(receiver, Keyword):
        return receiver
    if name == "keys" and atoms_of_type(receiver, SignatureOf):
        return receiver
    if name in _PURE_METHODS and not call.keywords:
        return scope.fold(lambda owner, *args: getattr(owner, name)(*args), receiver, *arguments)
    return None


def as_integers(parts: Iterable[str]) -> tuple[int, ...]:
    return tuple(map(int, parts))


# A dict's abstract value is ANY, and a Keyword for each string key that it may hold.


def _call_dict(call: Call, method: str) -> Value:
    scope = call.scope
    from_arguments = (atoms_of_type(argument, Keyword) for argument in call.arguments)
    keywords = union((_keywords_of(call), *from_arguments))
    match call.node.func, call.node.args:
        case ast.Name(), _:
            return union((scope.unknown(), keywords))
        case ast.Attribute(ast.Name(name)), _ if method == "update":
            add_keywords(scope, name, keywords)
        case ast.Attribute(ast.Name(name)), [key, *_] if method == "setdefault":
            add_key(scope, name, key)
        case ast.Attribute(ast.Name(name)), keys:
            remove_key(scope, name, keys[0] if keys else None)
    return scope.unknown()


def _keywords_of(call: Call) -> Value:
    """The keywords that a call may pass, through `**` or written out."""
    written = (_keyword(call.scope, node.arg, node) for node in call.node.keywords if node.arg)
    return union((*call.unpacked, *written))


def keyword_of_key(scope: Scope, key: ast.expr) -> Value:
    """The keyword that a dict's key stands for. It is empty unless the key is a string literal."""
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        return _keyword(scope, key.value, key)
    return {}


def _keyword(scope: Scope, name: str, node: ast.AST) -> Value:
    return scope.value(Keyword(name, node, tuple(scope.env.gates.items()), scope.env.is_optional))


def add_keywords(scope: Scope, name: str, keywords: Value) -> None:
    scope.env.names[name] = union((scope.lookup(name) or scope.unknown(), keywords))


def add_key(scope: Scope, name: str, key: ast.expr) -> None:
    if keyword := keyword_of_key(scope, key):
        add_keywords(scope, name, keyword)


def remove_key(scope: Scope, name: str, key: ast.expr | None) -> None:
    """Remove a key from the named dict. One that is not a literal may be any, so all go."""
    removed = key.value if isinstance(key, ast.Constant) else None
    scope.env.names[name] = {
        atom: installs
        for atom, installs in (scope.lookup(name) or scope.unknown()).items()
        if not isinstance(atom, Keyword) or removed not in (None, atom.name)
    }
